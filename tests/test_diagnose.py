"""The front door: each kind of evidence, broken and sound, in Python, in the command and in a report."""

import json
import shlex
import shutil
import sys

import pytest
import torch
from servers import serve
from stand_ins import ENGINE, PROMPT, SPECIMEN, write_checkpoint
from support import edited, norm_names, peer
from test_check_servers import server

import workbench as wb
from workbench.cli import app
from workbench.files.source import resolve
from workbench.report.page import Page
from workbench.report.write import write_report
from workbench.result import Advice, Skipped

ENGINE_AT_FAULT = "The engine is at fault: "
UNKNOWN = wb.Fault("unknown", "", lambda parts: parts.at("blk.3.attn_out", lambda x: 1.15 * x))
UNSUPPORTED = {"gemma2.rope.scaling.type": "longrope"}


def sample(model):
    return {"prompt": PROMPT, "output": model.generate(PROMPT, 16).text}


def never(chunks):
    raise AssertionError("The engine was asked.")


@pytest.fixture(scope="module")
def exact():
    return wb.load(SPECIMEN, "reference")


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    path = tmp_path_factory.mktemp("my files") / "damaged.gguf"
    return edited(path, tensors=dict.fromkeys(norm_names(), lambda w: w + 1))


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory, exact):
    pytest.importorskip("transformers", reason="needs the compare extra")
    write_checkpoint(folder := tmp_path_factory.mktemp("checkpoint"), exact)
    return folder


def test_a_sound_file_alone_clears_no_engine():
    found = wb.diagnose(SPECIMEN)
    assert found.ok and found.doctor.ok and found.outcome == "Partial" and (found.cause, found.evidence) == ("", None)
    assert "Not checked: any engine" in found.summary and all(each in repr(found) for each in found.bring)
    assert [word for word in ("printed", "URL", "activations", "checkpoint") if word not in str(found.bring)] == []


def test_a_damaged_file_is_the_cause_and_its_engine_is_not_asked(damaged, tmp_path, monkeypatch):
    found = wb.diagnose(damaged, never)
    assert not (found or found.undecided) and found.summary == "damaged.gguf is damaged: all 17 norms"
    assert "+1 was added twice" in found.cause and found.evidence is found.doctor and found.check is None
    assert found.unused == ["never"] and "Not used" in repr(found) and found.bring == []
    monkeypatch.chdir(tmp_path)
    app(shlex.split(found.command)[1:], standalone_mode=False)
    assert wb.doctor("damaged-mended.gguf").ok


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lambda data: data[:700_000], "cut off"), (lambda _: b'{"error": "gone"}', "JSON text"), (lambda _: b"", "empty")],
)
def test_a_file_that_does_not_load_is_a_finding(tmp_path, spoil, words):
    (path := tmp_path / "m.gguf").write_bytes(spoil(resolve(SPECIMEN).read_bytes()))
    found = wb.diagnose(path, never)
    assert found.outcome == "Fail" and found.summary.startswith("m.gguf does not load") and words in found.summary
    assert words in found.cause and "ownload" in found.remedy


def test_samples(gemma2, tmp_path):
    (path := tmp_path / "printed.txt").write_text(json.dumps(sample(gemma2.with_fault("norm_plus_one"))))
    found = wb.diagnose(path, SPECIMEN)
    assert found.summary == ENGINE_AT_FAULT + "norm_plus_one" and found.faults == ["norm_plus_one"]
    assert found.remedy == wb.FAULTS["norm_plus_one"].fix and found.evidence is found.blame
    sound = wb.diagnose(gemma2, sample(gemma2))
    assert sound.ok and sound.blame.ok and "URL" in str(sound.bring) and "printed" not in str(sound.bring)


def test_a_verdict_on_an_engine_says_that_it_takes_the_file_on_trust(gemma2, tmp_path):
    swapped = {
        f"blk.1.ffn_{a}.weight": gemma2.tensors[f"blk.1.ffn_{b}.weight"] for a, b in [("up", "gate"), ("gate", "up")]
    }
    path = edited(tmp_path / "m.gguf", tensors=swapped)
    faithful = wb.diagnose(path, sample(wb.load(path)))
    assert "Not checked: the file's conversion" in faithful.summary and "checkpoint" in faithful.bring[-1]
    assert "the mistake may be the file's" in repr(wb.diagnose(path, gemma2.on("reference").trace(PROMPT)))
    assert wb.diagnose(path, gemma2.trace(PROMPT), SPECIMEN).summary.startswith("gemma2.gguf differs from m.gguf")


def test_a_finding_names_what_it_hangs_on(gemma2):
    assert "Not checked: an empty output" in wb.diagnose(gemma2, {"prompt": PROMPT, "output": ""}).summary


@pytest.mark.slow
def test_a_trace(exact, tmp_path):
    exact.with_fault("rope_pairing").trace(PROMPT).save(tmp_path / "mine.npz")
    found = wb.diagnose(exact, [sample(exact)], tmp_path / "mine.npz")
    assert found.summary.startswith(ENGINE_AT_FAULT + "rope_pairing") and "layer 0, at blk.0.q" in found.summary
    assert found.unused == ["the samples"] and found.compare.first_mismatch == "blk.0.q"
    assert wb.diagnose(exact, dict(exact.trace(PROMPT)), text=PROMPT).ok


def test_a_log(gemma2):
    found = wb.diagnose(gemma2, wb.notebook.example_log())
    assert not found.ok and "blk.2.ffn_norm.weight" in found.summary and "layer 2" in found.summary


def test_a_log_of_the_file_that_was_run_clears_its_engine(tmp_path):
    path = edited(tmp_path / "m.gguf", tensors={"blk.2.ffn_norm.weight": lambda w: w + 1})
    found = wb.diagnose(path, wb.notebook.example_log())
    assert not found.summary.startswith(ENGINE_AT_FAULT) and found.compare.first_mismatch is None


@pytest.mark.slow
def test_a_tool_that_cannot_name_the_cause_is_followed_by_the_next(gemma2, exact):
    located = wb.diagnose(gemma2, exact.with_fault(UNKNOWN).trace(PROMPT))
    assert located.summary == ENGINE_AT_FAULT + "it first goes wrong in layer 3, at blk.3.attn_out"
    assert located.faults == [] and "URL" in str(located.bring) and "activations" not in str(located.bring)
    named = wb.diagnose(gemma2, exact.with_fault(UNKNOWN).trace(PROMPT), sample(gemma2.with_fault("norm_plus_one")))
    assert named.faults == ["norm_plus_one"] and list(named.table.result) == ["Pass", "Fail", "Fail"]


@pytest.mark.slow
def test_text_that_no_fault_explains_accuses_nobody_and_gives_a_command_that_runs(gemma2):
    text = {"prompt": PROMPT, "output": " in a barn and like cheese a lot"}
    unstated, greedy = wb.diagnose(gemma2, text), wb.diagnose(gemma2, text | {"temperature": 0})
    assert unstated.undecided and not unstated.ok and "temperature" in unstated.bring[0]
    assert greedy.outcome == "Fail" and not greedy.summary.startswith(ENGINE_AT_FAULT)
    assert shlex.split(greedy.command)[2:4] == [str(resolve(SPECIMEN)), "--engine"]


@pytest.mark.slow
def test_a_function_in_the_command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    shutil.copy(resolve(SPECIMEN), "model.gguf")
    (tmp_path / "sound.py").write_text(ENGINE + "print('loaded')")
    (tmp_path / "wrong.py").write_text(ENGINE + "model = model.with_fault('attention_scale:0.5')")
    assert app(["diagnose", "model.gguf", "wrong.py:run", "--markdown"], standalone_mode=False) == 1
    assert capsys.readouterr().out.startswith(f"**{ENGINE_AT_FAULT}attention_scale:0.5, at the attention stage**")
    assert app(["diagnose", "model.gguf", "sound:run", "--json"], standalone_mode=False) == 0
    printed = json.loads(capsys.readouterr().out)
    assert (
        printed["ok"] and printed["check"]["ok"] and [step["tool"] for step in printed["steps"]] == ["doctor", "check"]
    )


@pytest.mark.slow
def test_a_server(tmp_path):
    model = wb.load(edited(tmp_path / "m.gguf", keys={"gemma2.context_length": 128}), "cpu")
    with serve(server(model.with_fault("bos_doubled"))) as url:
        assert wb.diagnose(url, model).summary.startswith(ENGINE_AT_FAULT + "bos_doubled")
    with serve(server(model)) as url:
        assert wb.diagnose(model, url).ok


@pytest.mark.slow
def test_a_model_whose_trace_agrees_is_still_checked_on_long_prompts(exact):
    late = wb.Fault("late", "", lambda parts: parts.at("blk.1.ffn_out", lambda x: -x if len(x) > 150 else x))
    found = wb.diagnose(SPECIMEN, exact.with_fault(late), text=PROMPT)
    assert found.compare.ok and found.check.stage == "long_context" and found.summary.startswith(ENGINE_AT_FAULT)
    assert wb.diagnose(SPECIMEN, exact).ok


def test_another_gguf(damaged, tmp_path):
    assert wb.diagnose(SPECIMEN, damaged).summary.startswith("damaged.gguf is damaged")
    found = wb.diagnose(SPECIMEN, edited(tmp_path / "m.gguf", tensors={"blk.1.ffn_up.weight": lambda w: 1.1 * w}))
    assert found.summary == "m.gguf differs from gemma2.gguf: blk.1.ffn_up.weight"
    twin = wb.diagnose(SPECIMEN, edited(tmp_path / "twin.gguf"))
    assert twin.ok and twin.compare.ok and "any engine" in twin.summary


@pytest.mark.slow
def test_a_checkpoint_either_way_round(checkpoint, tmp_path):
    path = edited(tmp_path / "m.gguf", keys={"gemma2.attention.layer_norm_rms_epsilon": 1e-3})
    for given in (path, checkpoint, never), (checkpoint, path):
        assert wb.diagnose(*given).summary == "m.gguf differs from its checkpoint: norm_eps"
    assert wb.diagnose(SPECIMEN, checkpoint).ok


@pytest.mark.slow
def test_a_model_of_transformers_is_not_blamed_for_the_files_settings(checkpoint, tmp_path):
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager")
    wrong_file = wb.diagnose(
        edited(tmp_path / "m.gguf", keys={"gemma2.attention.layer_norm_rms_epsilon": 1e-3}), module
    )
    assert "norm_eps" in wrong_file.summary and not wrong_file.summary.startswith(ENGINE_AT_FAULT)
    assert wb.diagnose(SPECIMEN, module).ok
    module.model.layers[2].mlp.act_fn.register_forward_hook(lambda _, __, x: x + 0.1)
    found = wb.diagnose(module, SPECIMEN)
    assert found.summary.startswith(ENGINE_AT_FAULT) and "layer 2" in found.summary


class Plain(torch.nn.Module):
    """Nothing says that it is of transformers."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, ids):
        return self.inner(ids).logits


@pytest.mark.slow
def test_any_torch_module(checkpoint):
    from transformers import AutoModelForCausalLM

    module = Plain(AutoModelForCausalLM.from_pretrained(checkpoint, dtype=torch.float32, attn_implementation="eager"))
    assert wb.diagnose(SPECIMEN, module).ok
    module.inner.model.layers[2].mlp.act_fn.register_forward_hook(lambda _, __, x: x + 0.1)
    assert wb.diagnose(SPECIMEN, module).summary.startswith(ENGINE_AT_FAULT + "it first goes wrong in layer 2")


@pytest.mark.slow
def test_a_checkpoint_stands_in_for_a_file_that_the_workbench_cannot_run(checkpoint, exact, tmp_path):
    path, wrong = edited(tmp_path / "m.gguf", keys=UNSUPPORTED), exact.with_fault(UNKNOWN).trace(PROMPT)
    sound = wb.diagnose(path, checkpoint, exact.trace(PROMPT))
    assert sound.outcome == "Partial" and sound.doctor.undecided
    for found in wb.diagnose(path, checkpoint, wrong), wb.diagnose(checkpoint, wrong):
        assert not found.ok and "layer 3" in found.summary and not found.summary.startswith(ENGINE_AT_FAULT)


@pytest.mark.slow
def test_a_build_of_llama_cpp(exact, tmp_path):
    floats = {name: lambda w: w for name in exact.tensors}
    build, path = peer("llama"), edited(tmp_path / "m.gguf", tensors=floats)
    assert wb.diagnose(path, llama_cpp=build).ok
    other = edited(tmp_path / "other.gguf", tensors=floats | {"blk.1.ffn_up.weight": lambda w: 1.1 * w})
    found = wb.diagnose(path, wb.llama_cpp(other, build))
    assert found.summary == "other.gguf differs from m.gguf: blk.1.ffn_up.weight"


def test_a_file_that_cannot_be_run_is_neither_damaged_nor_cleared(gemma2, tmp_path):
    found = wb.diagnose(edited(tmp_path / "m.gguf", keys=UNSUPPORTED), sample(gemma2))
    assert found.undecided and not found.ok and found.cause == "" and "--llama-cpp" in found.bring[0]
    assert list(found.table.result) == ["Undecided", "Undecided"]


@pytest.mark.parametrize(
    ("given", "options", "words"),
    [
        ([SPECIMEN, "typo.jsonl"], {}, "No such file: typo.jsonl.*samples.*checkpoint.*trace.*log.*URL.*function"),
        ([SPECIMEN, "typo.npz"], {}, "No such file: typo.npz"),
        (["typo.gguf"], {}, "No such file: typo.gguf"),
        ([SPECIMEN, __file__], {}, "Cannot tell what .* is.* Evidence is any of"),
        ([__file__], {}, "Cannot tell what"),
        ([SPECIMEN, 7], {}, r"7 \(int\) is of no use"),
        ([SPECIMEN, {"prompt": "a"}], {}, 'no "output"'),
        ([SPECIMEN, "absent_engine:run"], {}, "Cannot import"),
        ([{"prompt": "a", "output": "b"}], {}, "Give the GGUF too"),
        ([SPECIMEN], {"precision": "float7"}, "Unknown precision"),
        ([SPECIMEN], {"backend": "nope"}, "Unknown back end"),
    ],
)
def test_bad_input_is_refused_before_any_work(monkeypatch, given, options, words):
    monkeypatch.setattr("workbench.diagnostics.diagnose.consult", None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.diagnose(*given, **options)


def test_help_leads_with_it(capsys):
    app(["--help"], standalone_mode=False)
    assert capsys.readouterr().out.partition("Commands:")[2].split()[0] == "diagnose"


def test_evidence_picks_a_reports_notebooks_and_the_named_cause_leads(exact, tmp_path, monkeypatch):
    ran = {}

    def run_notebook(name, parameters, _):
        ran[name] = parameters
        advice = None if name == "doctor" else Advice("Differs", "", culprit=name, named=name == "blame")
        return Page(name.partition(".")[0], "", advice, name=name)

    monkeypatch.setattr("workbench.report.write.run_notebook", run_notebook)
    (tmp_path / "s.json").write_text(json.dumps(sample(exact)))
    for name in "a.npz", "b.npz":
        exact.trace(PROMPT).save(tmp_path / name)
    samples, a, b = (str(tmp_path / name) for name in ("s.json", "a.npz", "b.npz"))
    report = write_report(samples, tmp_path / "out", parameters={"precision": "int8"}, evidence=[a, SPECIMEN, b])
    assert list(ran) == ["doctor", "compare", "compare.no2", "blame"] and report.title == ENGINE_AT_FAULT + "blame"
    assert [ran["compare.no2"][key] for key in ("other", "precision")] == [b, "int8"]
    assert (ran["blame"]["samples"], ran["blame"]["source"]) == (samples, str(resolve(SPECIMEN)))
    write_report(SPECIMEN, tmp_path / "out", ["doctor"])
    assert sorted(path.stem for path in (tmp_path / "out").iterdir()) == ["doctor", "index"]


def test_a_report_lets_a_checkpoint_vouch_as_the_front_door_does(tmp_path, monkeypatch):
    def run_notebook(name, *_):
        return Page(name, "", name=name, unchecked=[Skipped("a run", "", essential=True)] * (name == "doctor"))

    monkeypatch.setattr("workbench.report.write.run_notebook", run_notebook)
    (tmp_path / "config.json").touch()
    path, log = edited(tmp_path / "m.gguf", keys=UNSUPPORTED), str(wb.notebook.example_log())
    assert write_report(path, tmp_path / "out", evidence=[log]).undecided
    assert write_report(path, tmp_path / "out", evidence=[log, str(tmp_path)]).outcome == "Partial"


@pytest.mark.slow
def test_a_report_of_the_case_against_an_engine(gemma2, tmp_path, capsys):
    (path := tmp_path / "s.jsonl").write_text(json.dumps(sample(gemma2.with_fault("norm_plus_one"))))
    assert app(["report", SPECIMEN, str(path), "-o", str(tmp_path / "out"), "--json"], standalone_mode=False) == 1
    printed, found = json.loads(capsys.readouterr().out), wb.diagnose(SPECIMEN, path).to_dict()
    assert all(printed[key] == found[key] for key in ("summary", "cause", "remedy", "faults"))
    pages = {page.stem: page.read_text() for page in (tmp_path / "out").iterdir()}
    assert sorted(pages) == ["blame", "doctor", "index"] and f"<h1>{found['summary']}</h1>" in pages["index"]
    assert "says nothing about yours" not in pages["blame"]
    assert "s.jsonl" in pages["index"] and str(tmp_path) not in "".join(pages.values())


def test_a_key_in_a_url_reaches_neither_an_error_nor_a_report(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.report.write.run_notebook", lambda name, *_: Page(name, "", name=name, _body="."))
    with serve(lambda request: (404, b"", {})) as url:
        private = url.replace("://", "://me:secret-1@") + "/v1?key=secret-2"
        with pytest.raises(wb.WorkbenchError, match="WORKBENCH_API_KEY") as raised:
            wb.diagnose(SPECIMEN, private)
        report = write_report(SPECIMEN, tmp_path, evidence=[private])
    shown = [str(raised.value), str(report.to_dict()), *(page.read_text() for page in tmp_path.iterdir())]
    assert f"{url}/v1" in report.index.read_text() and "secret-" not in "".join(shown)
