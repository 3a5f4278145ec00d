import sys
import time

import pytest

from workbench.measure.evaluation import programs
from workbench.measure.evaluation.programs import pass_at_k, passes


@pytest.mark.parametrize("program", ["assert 1 == 2", "def (", "import sys; sys.exit(0)", "input()", "'\0'"])
def test_a_program_that_does_not_reach_its_end_fails(program):
    assert not passes(program)


def test_a_program_has_its_own_folder_and_none_of_our_environment(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PRIVATE", "1")
    assert passes("import os; open('left', 'w'); print('é'); assert 'PRIVATE' not in os.environ")
    assert not list(tmp_path.iterdir()) and capfd.readouterr().out == ""


@pytest.mark.parametrize(
    ("limit", "program"), [("CPU_SECONDS", "while True: pass"), ("WALL_SECONDS", "import time; time.sleep(60)")]
)
def test_time_is_limited(monkeypatch, limit, program):
    monkeypatch.setattr(programs, limit, 1)
    began = time.monotonic()
    assert not passes(program)
    assert time.monotonic() - began < 12


def test_a_program_that_works_or_waits_for_a_processor_is_not_timed_by_the_clock(monkeypatch):
    monkeypatch.setattr(programs, "WALL_SECONDS", 0.3)
    assert passes("import time\nend = time.monotonic() + 1.2\nwhile time.monotonic() < end: pass")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
def test_memory_is_limited():
    assert passes("bytes(100 << 20)") and not passes("bytes(2 << 30)")


def test_pass_at_k():
    scores = pass_at_k(["assert x"], [["x = 1", "x = 0", "x = 0", "x = 0"]], k=[1, 2, 5])
    assert scores == pytest.approx({"pass@1": 1 / 4, "pass@2": 1 / 2})
