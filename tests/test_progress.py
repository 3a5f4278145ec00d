"""The line that shows long work, as a terminal gets it."""

import io
import re
import time

import pytest

import workbench as wb
from workbench import progress


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture
def slowly(gemma2, monkeypatch):
    """A model that waits in one layer, for five times as long as the line takes to move."""
    monkeypatch.setattr(progress.StatusLine.__init__, "__defaults__", (0.05,))
    monkeypatch.setattr(progress, "INTERVAL", 0.05)
    return gemma2.with_fault(wb.Fault("slow", "", lambda parts: parts.at("blk.1.out", lambda x: time.sleep(0.4) or x)))


def test_a_terminal_sees_where_a_forward_pass_waits_and_is_left_clean(slowly, monkeypatch):
    monkeypatch.setattr("sys.stderr", screen := Screen())
    slowly.logits("All human beings")
    *shown, last, after = screen.getvalue().split("\r")
    assert sum(bool(re.match(r"logits; Layer: 2 of \d+ \(\d+ s\)", line)) for line in shown) >= 2
    assert (last.strip(), after, progress.status_line.get()) == ("", "", None)


def test_a_log_gets_no_line(slowly, capsys):
    slowly.logits("All human beings")
    assert capsys.readouterr().err == ""


def test_the_short_stages_are_announced_before_a_long_probe_is_asked(gemma2, capsys):
    said_by_then = []

    def engine(chunks):
        if sum(map(len, chunks)) > 16:
            said_by_then.append(capsys.readouterr().err)
        return gemma2.run([chunks], stepwise=True)[:]

    assert wb.check("specimen:gemma2", engine, "int8", context=64).ok
    assert said_by_then[0] == "single_token: passes\nmask: passes\nattention: passes\ncache: passes\n"
