"""The report's verdict, on right models and wrong ones. test_browser.py has how its pages look."""

import json
import re
import shlex
import shutil
import subprocess

import numpy as np
import pytest
from servers import serve
from support import ROOT, edited, norm_names, run

import workbench as wb
from workbench.diagnostics.probes import probe
from workbench.report.notebooks import USUAL, share_out
from workbench.report.page import Page
from workbench.report.paths import redactor, spellings
from workbench.report.verdict import Report
from workbench.report.write import write_report
from workbench.result import Advice

NASTY = '"]\nraise SystemExit <script>alert(1)</script> {x}'
RELEASED_PAGE = ROOT / "tests/stored/page.html"
QUICK = {"depths": "[0, 64]", "seconds": "1"}


@pytest.mark.slow
def test_a_healthy_model_passes(tmp_path):
    report = write_report("specimen:gemma3", tmp_path, parameters=QUICK)
    assert [(page.name, page.failed) for page in report.pages if not page.ok] == []
    index = report.index.read_text()
    assert index.index(report.sha256) < index.index(report.pages[0].verdict)
    for name in USUAL:
        page = (tmp_path / f"{name}.html").read_text()
        assert f'href="{name}.html"' in index and "<script" not in page and not re.search(r'(src|href)="http', page)
        assert ("<img" in page) == (name != "doctor")
    gemma4 = (tmp_path / "norms.html").read_text().partition("Gemma 4 dropped the +1")[2]
    assert gemma4.count("free and equal") == 1 and "x * (1 + w)" in gemma4
    assert len(report.to_markdown().encode()) < 4000 and str(tmp_path) not in report.to_markdown()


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
    assert "&lt;script&gt;" in pages and "<script" not in pages and "<b>{x}" not in pages and str(tmp_path) not in pages


@pytest.mark.parametrize(("change", "words"), [(None, "is missing"), (lambda w: w * np.nan, "are NaN")])
@pytest.mark.slow
def test_a_broken_model_gets_a_report(tmp_path, change, words):
    path = edited(tmp_path / "m.gguf", tensors={"blk.1.ffn_norm.weight": change})
    report = write_report(path, tmp_path, ["norms"])
    assert not report.ok and words in report.index.read_text()


@pytest.mark.slow
def test_a_file_that_predicts_nothing_leaves_norms_undecided_and_the_doctors_lead_on_the_index(tmp_path, shared):
    report = write_report(shared / "cases/odd/norms-without-one.gguf", tmp_path, ["norms", "doctor"])
    assert [page.outcome for page in report.pages] == ["Undecided", "Fail"]
    assert "+1 is probably missing" in report.cause and "+1 is probably missing" in report.pages[0].said
    assert "99,456 weights" in report.index.read_text()


@pytest.mark.slow
def test_no_page_accuses_an_instruct_model_that_cannot_predict_raw_text(tmp_path, instruct):
    report = write_report(
        instruct, tmp_path, ["gibberish", "norms", "doctor", "throughput"], QUICK | {"prompts": probe("story")[:40]}
    )
    assert [page.outcome for page in report.pages] == ["Pass"] * 4, report


@pytest.mark.parametrize(
    ("names", "title", "scope"),
    [
        (["doctor"], "gemma2.gguf passes the checks of doctor", "Not run: gibberish, norms, throughput."),
        (["gibberish", "norms", "doctor", "throughput"], "gemma2.gguf passes every check", ""),
    ],
)
def test_a_pass_claims_only_the_notebooks_that_ran(tmp_path, monkeypatch, names, title, scope):
    monkeypatch.setattr("workbench.report.write.run_notebook", lambda name, *_: Page(name, "", name=name))
    report = write_report("specimen:gemma2", tmp_path, names)
    assert (report.title, report.scope) == (title, scope) and scope in report.index.read_text()


def test_a_page_about_the_file_is_not_given_an_engines_fault_as_its_cause(tmp_path, monkeypatch):
    def failed(name, *_):
        advice = Advice("Wrong engine", "rope_pairing", "Pair them.") if name == "blame" else None
        return Page(name, "", advice, {"mark": "Junk"}, name=name)

    monkeypatch.setattr("workbench.report.write.run_notebook", failed)
    write_report("specimen:gemma2", tmp_path, ["gibberish", "blame"])
    gibberish, blame = ((tmp_path / f"{name}.html").read_text() for name in ("gibberish", "blame"))
    assert "workbench doctor" in gibberish and "rope_pairing" not in gibberish and "Pair them." in blame


@pytest.mark.parametrize(
    ("count", "words"),
    [(99_456, "99,456"), (1_640_000, "1.64 million"), (999_885_952, "1 billion"), (1_026 * 10**9, "1.03 trillion")],
)
def test_weights_are_counted_as_people_would(tmp_path, count, words):
    assert Report("m.gguf", [], tmp_path, {}, "", parameters=count).facts == [f"{words} weights"]


def test_parameters_take_the_type_of_their_default():
    given = share_out(["gibberish"], {"prompts": "12", "chat": "True", "max_tokens": "3", "source": "1"})
    assert given["gibberish"] == {"prompts": ["12"], "chat": True, "max_tokens": 3, "source": "1"}


@pytest.mark.slow
def test_the_notebooks_run_in_this_python(tmp_path, monkeypatch):
    (spec := tmp_path / "kernels/python3").mkdir(parents=True)
    (spec / "kernel.json").write_text(json.dumps({"argv": [str(tmp_path / "gone")], "display_name": "Stale"}))
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path))
    assert write_report("specimen:gemma2", tmp_path, ["doctor"]).ok


@pytest.mark.slow
def test_a_model_that_cannot_be_run_here_neither_passes_nor_fails(tmp_path):
    path = edited(tmp_path / "m.gguf", keys={"gemma2.rope.scaling.type": "longrope"})
    report = write_report(path, tmp_path, ["doctor", "norms"])
    assert report.undecided and [page.outcome for page in report.pages] == ["Undecided", "Undecided"]
    assert "Not checked: doctor; norms" in report.summary and "--llama-cpp" in report.pages[0].said
    assert "longrope" in report.index.read_text() and "Fail" not in report.index.read_text()


@pytest.mark.slow
def test_a_wrong_engine_is_the_cause_rather_than_a_warning_about_the_file(tmp_path, gemma2):
    output = gemma2.with_fault("norm_plus_one").generate("All human beings are", 24).text
    (tmp_path / "s.jsonl").write_text(json.dumps({"prompt": "All human beings are", "output": output}))
    path = edited(tmp_path / "m.gguf", keys={"gemma2.attn_logit_softcapping": None})
    report = write_report(path, tmp_path, ["doctor", "blame"], {"samples": str(tmp_path / "s.jsonl")})
    assert [page.outcome for page in report.pages] == ["Fail", "Fail"] and "subtract 1" in report.remedy
    assert report.title.startswith("The engine's text") and report.cause.startswith("norm_plus_one")


@pytest.mark.slow
def test_samples_that_cannot_clear_the_engine_leave_its_page_undecided(tmp_path):
    sample = {"prompt": "All human beings are", "output": " born free and", "temprature": 1}
    (tmp_path / "s.jsonl").write_text(json.dumps(sample))
    report = write_report("specimen:gemma2", tmp_path, ["blame"], {"samples": str(tmp_path / "s.jsonl")})
    (page,) = report.pages
    assert report.outcome == page.outcome == "Undecided" and not page.stopped and "temperature" in page.said


@pytest.mark.slow
def test_a_mistyped_parameter_is_no_finding_and_no_pass(tmp_path):
    parameters = {"other": str(tmp_path / "typo.npz"), "fault": "typo"}
    report = write_report("specimen:gemma2", tmp_path, ["doctor", "compare", "blame"], parameters)
    assert report.undecided and [gap.check for gap in report.unchecked] == ["compare", "blame"]
    assert "typo.npz" in report.index.read_text() and str(tmp_path) not in report.index.read_text()


def test_a_demonstration_decides_nothing(tmp_path, monkeypatch):
    def ran(name, *_):
        return Page(name, "said", None, {"x": ""} if name == "blame" else {}, name, "?", name == "blame", _body=".")

    monkeypatch.setattr("workbench.report.write.run_notebook", ran)
    report = write_report("specimen:gemma2", tmp_path, ["doctor", "blame"])
    assert report.ok and report.checked == ["doctor"] and "It did not work on this model" in report.index.read_text()
    assert "passes" not in write_report("specimen:gemma2", tmp_path, ["blame"]).summary


def test_a_run_that_is_interrupted_leaves_no_earlier_verdict(tmp_path, monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr("workbench.report.write.run_notebook", interrupted)
    for name in "index", "doctor", "norms":
        shutil.copy(RELEASED_PAGE, tmp_path / f"{name}.html")
    with pytest.raises(KeyboardInterrupt):
        write_report("specimen:gemma2", tmp_path, ["doctor"])
    assert all("has not finished" in page.read_text() for page in tmp_path.iterdir())


@pytest.mark.parametrize("name", ["typo.gguf", "<b> & 'folder'/typo.gguf"])
def test_a_mistyped_path_replaces_the_index(tmp_path, name):
    shutil.copy(RELEASED_PAGE, tmp_path / "index.html")
    with pytest.raises(wb.WorkbenchError, match="No such file"):
        write_report(tmp_path / name, tmp_path)
    index = (tmp_path / "index.html").read_text()
    assert "typo.gguf does not load" in index and "absent" not in index and tmp_path.name not in index


@pytest.mark.parametrize("folder", ["plain", 'it\'s <b> & $x \\ "q"', "модели"])
def test_a_path_is_cut_to_its_name_however_it_is_spelt(tmp_path, folder):
    redact = redactor([str(tmp_path / folder / "m.gguf"), "owner/repo:Q4_0"])
    for name in "m.gguf", "beside.gguf":
        assert {redact(text) for text in spellings(str(tmp_path / folder / name))} == {name}
    assert redact("owner/repo:Q4_0 and/or") == "owner/repo:Q4_0 and/or"


def test_a_command_in_a_page_names_no_folder(tmp_path):
    path = str(tmp_path / "it's" / "m.gguf")
    assert redactor([path])(shlex.join(["llama-quantize", path])) == "llama-quantize 'm.gguf'"


@pytest.mark.slow
def test_a_key_in_an_engines_url_reaches_no_page(tmp_path):
    with serve(lambda request: (404, b"", {})) as url:
        engine = url.replace("://", "://me:secret-1@") + "/v1?key=secret-2"
        write_report("specimen:gemma2", tmp_path, ["check"], {"engine": engine})
    page = (tmp_path / "check.html").read_text()
    assert f"{url}/v1" in page and "secret-" not in page


def test_the_command_is_safe_to_paste(tmp_path):
    file = "-x $(a) 'b'.gguf"
    advice = Advice("", "", "", ["workbench", "doctor", file, "--repair", "out.gguf"])
    report = Report(file, [Page("doctor", "", advice)], tmp_path, {}, "")
    words = subprocess.check_output(["sh", "-c", f"printf '%s\\n' {report.command}"], text=True).splitlines()
    assert words == ["workbench", "doctor", f"./{file}", "--repair", "out.gguf"]


def test_make_says_that_it_is_installing():
    plan = subprocess.check_output(["make", "--dry-run", "--always-make", "report"], cwd=ROOT, text=True)
    assert 'echo "Installing' in plan and "--quiet" not in plan
