"""What users stored with a release opens whole. Releases wrote every file in stored/: never write one again."""

import json
import shutil
from importlib.metadata import version
from pathlib import Path

import pytest
from validation.validation_samples import write_data

import workbench as wb
from workbench.measure.evaluation.journal import Journal

STORED = Path(__file__).with_name("stored")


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
