"""What releases promised. They wrote every file in released/: never write one again."""

import importlib
import json
import shutil
from importlib.metadata import version
from pathlib import Path

import interface
import papermill
import pytest
from validation.validation_samples import write_data

import workbench as wb
from workbench.files.families import ARCHITECTURES
from workbench.measure.evaluation.journal import Journal

STORED = Path(__file__).with_name("stored")
RELEASED = Path(__file__).with_name("released")
# A fault's default is to apply to every family, however many there are.
FIRST_FAMILIES = ("gemma", "gemma2", "gemma3", "llama", "qwen2", "qwen3", "qwen3moe")
PROMISED = json.loads((RELEASED / "interface.json").read_text().replace(repr(FIRST_FAMILIES), repr(ARCHITECTURES)))
BY_POSITION = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


@pytest.fixture(scope="module")
def today():
    return json.loads(json.dumps(interface.describe()))


@pytest.mark.parametrize("name", PROMISED["signatures"])
def test_a_call_that_worked_still_binds(today, name):
    before, now = PROMISED["signatures"][name], today["signatures"][name]
    positional = [parameter for parameter in before if parameter[1] in BY_POSITION]
    assert now[: len(positional)] == positional
    assert [parameter for parameter in before if parameter not in now] == []
    assert [new for new, _, default in now if default is None] == [old for old, _, default in before if default is None]


@pytest.mark.parametrize("kind", ["flags", "parameters"])
def test_flags_and_notebook_parameters_keep_their_defaults(today, kind):
    for name, before in PROMISED[kind].items():
        assert {key: today[kind][name].get(key) for key in before} == before


def test_no_attribute_or_fault_is_gone(today):
    assert set(PROMISED["faults"]) <= set(today["faults"]) and set(FIRST_FAMILIES) <= set(ARCHITECTURES)
    for name, before in PROMISED["attributes"].items():
        assert set(before) <= set(today["attributes"][name])


def test_a_stored_trace_opens_whole():
    comparison = wb.compare("specimen:gemma2", STORED / "trace.npz")
    assert comparison.ok and [each.tap for each in comparison.taps] == list(wb.load().trace("All"))
    assert wb.compare(wb.load().with_fault("rope_pairing"), STORED / "trace.npz").first_mismatch == "blk.0.q"


def test_a_repaired_file_opens_whole_and_keeps_its_history(tmp_path):
    path = STORED / "repaired.gguf"
    logits = wb.load(path, "reference").logits([2, 270, 280])[-1, :3]
    assert logits.tolist() == pytest.approx([1.8626, 0.4024, -0.1939], abs=1e-4)
    diagnosis = wb.doctor(path, probe=False)
    assert diagnosis.undecided  # nothing is found in it, and it was not run
    again = wb.load(diagnosis.repair(tmp_path / "again.gguf"))
    assert len(again.file.metadata["workbench.repair.changes"]) == 3


def test_every_stored_result_is_read(tmp_path):
    path = shutil.copy(STORED / "results.jsonl", tmp_path / "results.jsonl")
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert len(records) == 4
    for record in records:
        key = {name: record[name] for name in ("sha256", "faults", "task", "settings")}
        item = Journal(path, key).read()[record["id"], record["digest"]]
        assert (item.responses, item.metrics) == (record["responses"], record["metrics"])


def test_an_evaluation_resumes_from_stored_results(tmp_path, gemma2):
    pytest.importorskip("lm_eval", reason="needs the eval extra")
    if version("lm_eval") != "0.4.13":
        pytest.skip("results are kept apart by the version of lm-eval, and these are of 0.4.13")
    path = shutil.copy(STORED / "results.jsonl", tmp_path / "results.jsonl")
    options = {"data": write_data(tmp_path / "data"), "results": path, "max_tokens": 8, "shots": 0}
    (score,) = wb.evaluate(gemma2, "mmlu_anatomy", 2, **options).scores
    assert score.resumed == 2 and path.read_bytes() == (STORED / "results.jsonl").read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("name", PROMISED["parameters"])
def test_a_users_copy_of_a_notebook_still_runs(tmp_path, name):
    quick = {"depths": [0, 64], "seconds": 1.0} if name == "throughput" else {}
    ran = papermill.execute_notebook(RELEASED / f"notebooks/{name}.ipynb", tmp_path / "out.ipynb", quick)
    assert "pass" in ran.cells[-1].outputs[0].data["text/plain"]


@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("engine.catalogue", "FAULTS"), ("engine.fault", "Fault"), ("diagnose.blame.verdict", "blame"),
        ("diagnose.compare.comparison", "compare"), ("diagnose.doctor.examination", "doctor"),
        ("diagnose.inspection", "inspect"), ("measure.throughput", "benchmark"),
    ],
)  # fmt: skip
def test_a_name_can_be_imported_from_where_it_was(module, name):
    assert getattr(importlib.import_module(f"workbench.{module}"), name) is getattr(wb, name)


def test_each_public_function_lives_in_the_file_of_its_name():
    functions = interface.FUNCTIONS
    assert [getattr(wb, name).__module__.rpartition(".")[2] for name in functions] == functions
