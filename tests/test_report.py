"""The notebooks, run by papermill, on a right model and a wrong one."""

import json
import re

import nbformat
import numpy as np
import pytest
from support import edited, norm_names, run

from workbench.report import NOTEBOOKS, USUAL, copy_notebooks, notebook_path, share_out, write_report

NASTY = '"]\nraise SystemExit <script>alert(1)</script> {x}'
QUICK = {"depths": "[0, 64]", "seconds": "1"}


@pytest.mark.slow
def test_a_healthy_model_passes(tmp_path):
    report = write_report("specimen:gemma3", tmp_path, parameters=QUICK)
    assert [(page.name, page.failed) for page in report.pages if not page.ok] == []
    index = report.index.read_text()
    assert index.index(report.pages[0].verdict) < index.index(report.sha256)
    for name in USUAL:
        page = (tmp_path / f"{name}.html").read_text()
        assert f'href="{name}.html"' in index and "<script" not in page and not re.search(r'(src|href)="http', page)
        assert ("<img" in page) == (name != "doctor")
    gemma4 = (tmp_path / "norms.html").read_text().partition("Gemma 4 dropped the +1")[2]
    assert gemma4.count(" free and equal") == 1 and "x * (1 + w): " in gemma4


@pytest.mark.slow
def test_a_wrong_model_fails_its_checks_and_still_gets_a_report(tmp_path):
    path = edited(tmp_path / "<b>{x}.gguf", tensors=dict.fromkeys(norm_names(), lambda w: w + 1))
    (tmp_path / "s.jsonl").write_text(
        json.dumps({"prompt": "All human beings are", "output": " born free and equal in dignity and rights."})
    )
    parameters = QUICK | {
        "other": "specimen:gemma2",
        "samples": tmp_path / "s.jsonl",
        "prompts": json.dumps([NASTY, "All human"]),
    }
    done = run(
        "report",
        path,
        "-o",
        tmp_path / "out",
        "--json",
        *(word for pair in parameters.items() for word in ("-p", *pair)),
    )
    assert done.returncode == 1, done.stderr
    assert [page["name"] for page in json.loads(done.stdout)["pages"] if page["failed"]] == list(USUAL)
    pages = "".join(page.read_text() for page in (tmp_path / "out").iterdir())
    assert "&lt;script&gt;" in pages and "<script" not in pages and "<b>{x}" not in pages


@pytest.mark.parametrize(("change", "words"), [(None, "is missing"), (lambda w: w * np.nan, "finite")])
@pytest.mark.slow
def test_a_broken_model_gets_a_report(tmp_path, change, words):
    path = edited(tmp_path / "m.gguf", tensors={"blk.1.ffn_norm.weight": change})
    report = write_report(path, tmp_path, ["norms"])
    assert not report.ok and words in report.index.read_text()


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_notebooks_are_stored_clean(name):
    cells = nbformat.read(notebook_path(name), 4).cells
    assert not any(cell.get("outputs") for cell in cells) and "conclude(" in cells[-1].source


def test_parameters_take_the_type_of_their_default():
    given = share_out(["gibberish"], {"prompts": "12", "chat": "True", "max_tokens": "3", "source": "1"})
    assert given["gibberish"] == {"prompts": ["12"], "chat": True, "max_tokens": 3, "source": "1"}


def test_lab_keeps_an_edited_notebook(tmp_path):
    (tmp_path / "norms.ipynb").write_text("mine")
    assert copy_notebooks(tmp_path) == ["norms"]
    assert (tmp_path / "norms.ipynb").read_text() == "mine" and len(list(tmp_path.iterdir())) == len(NOTEBOOKS)


@pytest.mark.slow
def test_the_notebooks_run_in_this_python(tmp_path, monkeypatch):
    (spec := tmp_path / "kernels/python3").mkdir(parents=True)
    (spec / "kernel.json").write_text(json.dumps({"argv": [str(tmp_path / "gone")], "display_name": "Stale"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    assert write_report("specimen:gemma2", tmp_path, ["doctor"]).ok


@pytest.mark.slow
def test_a_model_that_cannot_be_run_here_neither_passes_nor_fails(tmp_path):
    path = edited(tmp_path / "m.gguf", keys={"gemma2.rope.scaling.type": "longrope"})
    report = write_report(path, tmp_path, ["doctor", "blame"])
    assert report.undecided and [page.outcome for page in report.pages] == ["Partial", "Undecided"]
    assert "Not checked: blame; part of doctor" in report.summary
    assert "longrope" in report.index.read_text() and "Fail" not in report.index.read_text()
