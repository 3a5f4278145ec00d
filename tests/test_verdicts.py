"""What could not be checked is neither a pass nor a finding, and NaN is never a score."""

import itertools

import numpy as np
import pytest
from support import edited, run
from validation.validation_samples import write_data

import workbench as wb
from workbench.diagnostics.probes import probe
from workbench.measure.evaluation.validate import validate
from workbench.report.verdict import Report
from workbench.result import Outcome, Skipped, Verdict, result


@result
class Example(Verdict):
    wrong: bool
    _headline = "Looked"

    @property
    def _found(self):
        return self.wrong

    def _rows(self):
        return []


@pytest.mark.parametrize(
    ("wrong", "essential", "ok", "summary"),
    [
        (False, False, True, "Looked. Not checked: the roof"),
        (False, True, False, "Undecided. Not checked: the roof. As for the rest: Looked"),
        (True, True, False, "Looked. Not checked: the roof"),
    ],
)
def test_a_gap_is_in_the_headline_and_in_every_rendering(wrong, essential, ok, summary):
    verdict = Example(wrong, checked=["the walls"], unchecked=[Skipped("the roof", "No ladder.", essential)])
    assert (verdict.ok, verdict.summary, verdict.to_dict()["ok"]) == (ok, summary, ok)
    for shown in repr(verdict), verdict.to_markdown(), verdict._repr_html_(), str(verdict.to_dict()):
        assert "No ladder." in shown and "the walls" in shown


@pytest.fixture(scope="module")
def nan_file(tmp_path_factory):
    return edited(tmp_path_factory.mktemp("nan") / "m.gguf", tensors={"blk.1.ffn_norm.weight": lambda w: w * np.nan})


def test_a_nan_perplexity_fails(nan_file, tmp_path):
    (tmp_path / "t.txt").write_text(probe("rights"))
    done = run("perplexity", nan_file, tmp_path / "t.txt", "--context", 16)
    assert (done.returncode, done.stderr) == (1, "") and done.stdout.startswith("No perplexity")
    swept = wb.sweep(nan_file, jobs="perplexity", text=probe("rights"), context=16)
    assert not swept.ok and "1 gave NaN" in swept.summary


def test_nothing_matches_a_baseline_of_nan(nan_file):
    validation = validate(nan_file, [nan_file], text=probe("rights"), context=16)
    assert validation.undecided and not validation.ok


def test_nan_likelihoods_are_no_score(nan_file, tmp_path):
    pytest.importorskip("lm_eval", reason="needs the eval extra")
    options = {"limit": 3, "data": write_data(tmp_path), "shots": 0}
    evaluation = wb.evaluate(nan_file, "mmlu_anatomy", **options)
    assert not evaluation.ok and "not numbers" in evaluation.summary and "%" not in evaluation.summary
    assert validate("specimen:gemma2", [nan_file], tasks="mmlu_anatomy", **options).summary.startswith("Worse")


def test_an_assert_on_any_verdict_can_fail(nan_file):
    sound, text = "specimen:gemma2", probe("rights")
    for make in wb.doctor, lambda file: wb.compare(sound, file), lambda file: wb.perplexity(file, text, 16):
        assert (bool(make(sound)), bool(make(nan_file))) == (True, False)
    assert wb.judge(text) and not wb.judge("the " * 60)
    assert not Example(False, unchecked=[Skipped("the roof", "No ladder.", essential=True)])


def descendants(kind):
    return [each for child in kind.__subclasses__() for each in (child, *descendants(child))]


def test_every_verdict_is_as_true_as_it_is_ok(monkeypatch):
    for name in wb.__all__:
        getattr(wb, name)
    kinds = descendants(Verdict)
    assert Report in kinds and len(kinds) >= 14
    for kind, ok in itertools.product(kinds, (True, False)):
        with monkeypatch.context() as patch:
            patch.setattr(kind, "ok", ok)
            patch.setattr(kind, "__abstractmethods__", frozenset())
            assert bool(object.__new__(kind)) is ok, kind


@pytest.mark.parametrize(
    ("wrong", "essential", "outcome"),
    [(False, [], "Pass"), (False, [False], "Partial"), (False, [False, True], "Undecided"), (True, [True], "Fail")],
)
def test_a_verdict_has_one_outcome(wrong, essential, outcome):
    verdict = Example(wrong, unchecked=[Skipped("the roof", "No ladder.", each) for each in essential])
    assert verdict.outcome is Outcome(outcome) and verdict.to_dict()["outcome"] == outcome
    assert bool(verdict) == verdict.ok == (outcome in ("Pass", "Partial"))


def test_a_notebook_ends_undecided_with_an_undecided_verdict():
    with pytest.raises(wb.notebook.CheckFailed, match="the roof") as raised:
        verdict = Example(False, unchecked=[Skipped("the roof", "No ladder.", essential=True)])
        wb.notebook.conclude(verdict.summary, {"Nothing is found": True}, of=verdict)
    assert raised.value.label == "Undecided"


def test_the_back_end_is_in_every_rendering():
    verdict = Example(False, backend="triton")
    assert verdict.to_dict()["backend"] == "triton"
    assert all("Back end: triton." in shown for shown in (repr(verdict), verdict.to_markdown(), verdict._repr_html_()))
