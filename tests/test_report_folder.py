"""A report's folder holds one whole report, and loses nothing else. The notebooks themselves are not run here."""

import re
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import workbench as wb
from workbench.report.page import Page
from workbench.report.write import write_report

RELEASED_PAGE = Path(__file__).with_name("stored") / "page.html"
MINE = "<!doctype html><title>My own page</title>"


@pytest.fixture(autouse=True)
def ran(monkeypatch):
    """The notebooks that were run. Each passes at once."""
    names = []

    def run_notebook(name, *_):
        names.append(name)
        return Page(name, "Fine", name=name, _body=".")

    monkeypatch.setattr("workbench.report.write.run_notebook", run_notebook)
    return names


def models(folder):
    """The model that each file in the folder is about."""
    return {path.stem: "".join(set(re.findall(r"(gemma\d)\.gguf", path.read_text()))) for path in folder.iterdir()}


def test_a_second_report_leaves_no_page_of_the_first_and_every_other_file(tmp_path):
    write_report("specimen:gemma2", tmp_path, ["doctor", "norms"])
    shutil.copy(RELEASED_PAGE, tmp_path / "quants.html")
    shutil.copy(tmp_path / "norms.html", tmp_path / "kept.html")
    (tmp_path / "validation.html").write_text(MINE)
    write_report("specimen:gemma3", tmp_path, ["doctor"])
    assert models(tmp_path) == {"index": "gemma3", "doctor": "gemma3", "kept": "gemma2", "validation": ""}


def test_a_file_that_does_not_open_leaves_no_page_of_the_first(tmp_path):
    write_report("specimen:gemma2", tmp_path, ["doctor", "norms"])
    with pytest.raises(wb.WorkbenchError, match="No such file"):
        write_report("typo.gguf", tmp_path, ["doctor"])
    assert models(tmp_path) == {"index": "", "doctor": ""}


@pytest.mark.parametrize("name", ["index", "norms"])
def test_a_users_own_page_stops_the_report_before_it_starts(tmp_path, ran, name):
    shutil.copy(RELEASED_PAGE, tmp_path / "doctor.html")
    (tmp_path / f"{name}.html").write_text(MINE)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    with pytest.raises(wb.WorkbenchError, match=f"{name}.html is not a page of a report"):
        write_report("specimen:gemma2", tmp_path)
    assert ran == [] and {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_two_reports_at_once_take_turns(tmp_path):
    second_has_spoken, seen = threading.Event(), []

    def start_the_second(_):
        seen.append(pool.submit(write_report, "specimen:gemma3", tmp_path, ["norms"], {}, second_speaks))
        second_has_spoken.wait(60)

    def second_speaks(text):
        seen.append((text, models(tmp_path)))
        second_has_spoken.set()

    with ThreadPoolExecutor() as pool:
        assert write_report("specimen:gemma2", tmp_path, ["doctor"], announce=start_the_second).ok
    (waiting, first), (_, second) = (each for each in seen if isinstance(each, tuple))
    assert waiting.startswith("Waiting") and first == {"index": "gemma2", "doctor": "gemma2"}
    assert second == models(tmp_path) == {"index": "gemma3", "norms": "gemma3"}


@pytest.mark.parametrize("step", ["write_bytes", "unlink", "replace"])
def test_a_report_that_is_stopped_between_two_pages_leaves_no_mixture(tmp_path, monkeypatch, step):
    write_report("specimen:gemma2", tmp_path, ["doctor", "norms"])
    real, calls = getattr(Path, step), []

    def second_call_is_interrupted(path, *arguments, **options):
        calls.extend([path] if step != "unlink" or path.suffix == ".html" else [])
        if calls[1:] == [path]:
            calls.append(None)
            raise KeyboardInterrupt
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, step, second_call_is_interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_report("specimen:gemma3", tmp_path, ["doctor", "norms"])
    left = models(tmp_path)
    assert len(set(left.values())) == 1 and ("index" not in left or left.keys() == {"index", "doctor", "norms"})
