import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from typer.testing import CliRunner
from validation_samples import INSTRUCTIONS, script, write_data

import workbench as wb
from workbench.cli import app
from workbench.measure.evaluation.validate import PUBLISHED, published_as, validate
from workbench.measure.options import default_text

SHORT = {"text": default_text()[:3000], "context": 128}


@pytest.fixture(scope="module")
def model():
    return wb.load("specimen:gemma2")


@pytest.fixture
def data(tmp_path):
    pytest.importorskip("lm_eval", reason="needs the eval extra")
    return write_data(tmp_path / "data")


def named(model, name):
    return replace(model, file=replace(model.file, metadata=model.file.metadata | {"general.name": name}))


def test_a_copy_matches_and_the_norm_fault_is_worse(model, tmp_path):
    copy = shutil.copy(model.file.paths[0], tmp_path)
    validation = validate(model, [copy], ["norm_plus_one"], **SHORT)
    assert list(validation.table.verdict) == ["baseline", "matches", "worse"]
    assert validation.table.model.is_unique
    assert validation.table.score[0] == pytest.approx(wb.perplexity(model, **SHORT).value)
    assert not validation.ok and validation.summary.endswith("gemma2.gguf + norm_plus_one on perplexity")
    assert validate(model.with_fault("norm_plus_one"), [model], **SHORT).table.verdict[1] == "better"
    by_size, _ = validation.plot_costs().axes
    assert [points.lines[0].get_xdata()[0] for points in by_size.containers] == [model.file.size / 1e6] * 2


def test_perplexities_of_other_tokens_are_not_compared_and_nan_is_worse(model):
    nan = wb.Fault("nan", "Overflows.", lambda parts: parts.at("output_norm", lambda x: x * np.nan))
    validation = validate(model, faults=["space_prefix", nan], **SHORT)
    assert list(validation.table.verdict) == ["baseline", "not comparable", "worse"]
    assert validation.plot()._repr_png_()[0].startswith(b"\x89PNG")
    json.dumps(validation.to_dict(), allow_nan=False)


def test_four_of_ten_against_five_is_too_few_to_tell(model, data, monkeypatch):
    def reply(model, request):
        knows = request.doc_id in (range(4) if model.faults else range(1, 6))
        return -float((request.idx == request.doc["answer"]) != knows), False

    script(monkeypatch, reply)
    validation = validate(model, faults="norm_plus_one", tasks="mmlu_anatomy", data=data)
    assert validation.undecided and "too few items to tell" in validation.summary
    assert "| 40.0% | 4/10 | 16.8% to 68.7% | too few items to tell |" in validation.to_markdown()
    flips = dict(zip(validation.flips["item"], validation.flips.flip, strict=True))
    assert flips == {"mmlu_anatomy/0": "gained", "mmlu_anatomy/4": "lost", "mmlu_anatomy/5": "lost"}


def test_likelihoods_of_nan_earn_no_marks(model, data, monkeypatch):
    script(monkeypatch, lambda model, request: (np.nan if model.faults else -float(request.idx), False))
    table = validate(model, faults="norm_plus_one", tasks="mmlu_anatomy", data=data).table
    assert table.score[0] == 0.7 and np.isnan(table.score[1]) and list(table.verdict) == ["baseline", "worse"]


def test_a_task_with_nothing_to_score_is_no_pass(model, data, monkeypatch):
    monkeypatch.setattr("workbench.measure.evaluation.harness.has_sentence_data", lambda: False)
    (data / "input_data.jsonl").write_text(json.dumps(INSTRUCTIONS[2]))
    validation = validate(model, faults="norm_plus_one", tasks="ifeval", data=data)
    assert validation.undecided and "Not checked: ifeval" in validation.summary


def test_gibberish_is_counted_and_outputs_stay_text(model, data, monkeypatch):
    script(monkeypatch, lambda model, _: "<b>|, " * 30 if model.faults else "A walrus likes rain.")
    validation = validate(model, faults="norm_plus_one", tasks="ifeval", limit=2, data=data)
    assert list(validation.table.gibberish) == [0, 2] and len(validation.flips) == 2
    assert "<b>" not in validation._repr_html_() + validation.to_markdown()


def test_noise_that_obeys_the_instructions_is_still_worse(model, data, monkeypatch):
    (data / "input_data.jsonl").write_text(f"{json.dumps(INSTRUCTIONS[0])}\n" * 6)
    script(monkeypatch, lambda model, _: "rain " * 30 if model.faults else "Rain is wet.")
    validation = validate(model, faults="norm_plus_one", tasks="ifeval", data=data)
    assert list(validation.table.correct) == [6, 6] and list(validation.table.verdict) == ["baseline", "worse"]
    assert "worse (gibberish)" in repr(validation)
    assert validate(model, faults="norm_plus_one", tasks="ifeval", data=data, limit=5).undecided


@pytest.mark.parametrize(
    ("name", "tasks"),
    [
        ("Gemma 2 2b It", ["mmlu", "humaneval", "ifeval"]),
        ("google_gemma-3-1b-it-Q4_K_M", ["humaneval"]),
        ("Gemma 2 2b", []),
        ("gemma-2-2b-it-abliterated", []),
        ("gemma-3-1b-pt", []),
        ("gemma-3-12b-it", []),
        ("gemma2 specimen", []),
    ],
)
def test_published_figures_belong_to_their_models(model, name, tasks):
    assert list(PUBLISHED.get(published_as(named(model, name).file), ())) == tasks


def test_an_architecture_alone_earns_no_published_figure():
    file = SimpleNamespace(architecture="qwen3moe", metadata={"general.name": "Qwen3 30B A3B"})
    assert published_as(file) is None


def test_a_published_figure_is_a_credited_mark(model, data):
    marked, bare = (
        validate(m, tasks="ifeval", max_tokens=1, data=data) for m in (named(model, "gemma-2-2b-it"), model)
    )
    assert "65.6% (355/541)" in repr(marked) and "31464" not in repr(bare)
    assert "vllm-project/vllm#31464" in marked.plot().legends[0].texts[0].get_text() and not bare.plot().legends


def test_a_missing_extra_is_explained(model, monkeypatch):
    monkeypatch.delitem(sys.modules, "workbench.measure.evaluation.harness", raising=False)
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(wb.WorkbenchError, match=r"pip install '\.\[eval\]'"):
        validate(model, tasks="mmlu")


def test_commands(data, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = ["--tasks", "mmlu_anatomy,ifeval", "--limit", "2", "--max-tokens", "2", "--data", str(data), "--json"]
    evaluated = CliRunner().invoke(app, ["eval", "specimen:gemma2", *words])
    assert [(s["task"], s["total"]) for s in json.loads(evaluated.stdout)["scores"]] == [
        ("mmlu_anatomy", 2),
        ("ifeval", 2),
    ]
    assert evaluated.exit_code == 0 and len((tmp_path / "workbench-results.jsonl").read_text().splitlines()) == 4
    validated = CliRunner().invoke(app, ["validate", "--fault", "norm_plus_one", "--markdown"])
    assert validated.exit_code == 1 and validated.stdout.startswith("**Worse than gemma2.gguf")


@pytest.mark.slow
def test_the_notebook_saves_its_table(tmp_path):
    from workbench.report.page import run_notebook

    page = run_notebook("validation", {"markdown_file": str(tmp_path / "table.md")})
    assert page.ok and "norm_plus_one on perplexity" in page.verdict
    assert "| worse |" in (tmp_path / "table.md").read_text()
