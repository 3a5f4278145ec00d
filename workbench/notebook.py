"""`wb.notebook`: what notebooks need beyond the library's results."""

import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from IPython.display import display

from workbench.arguments import PathLike, public
from workbench.diagnostics.check.baseline import BASELINE
from workbench.diagnostics.check.experiments.example import example_server
from workbench.diagnostics.check.experiments.script import SCRIPT
from workbench.diagnostics.doctor.norm_check import check_norms
from workbench.diagnostics.doctor.result import REPAIRED
from workbench.diagnostics.probes import openings, passage_ids, passages
from workbench.diagnostics.symptoms import entropy, side_by_side, symptoms
from workbench.display.controls import explore
from workbench.display.document import Table, to_html, to_text
from workbench.display.document import cell as rounded
from workbench.display.kernel import begin
from workbench.display.markdown import WHOLE_VERDICT
from workbench.display.norm_plots import histograms
from workbench.errors import OneLine, unknown
from workbench.faults.catalogue import FAULTS, find_fault
from workbench.files.source import Source, packaged
from workbench.files.source import read_passage as read_text
from workbench.measure.speed import depth_curves
from workbench.model import Model
from workbench.output import Kind, atomic, output_path, starts_with
from workbench.result import Conclusion, Verdict

__all__ = [
    "CheckFailed", "applicable", "begin", "check_norms", "check_output", "conclude", "copy", "depth_curves", "entropy",
    "example_log", "example_server", "explore", "histograms", "openings", "passage_ids", "passages", "read_text",
    "rounded", "side_by_side", "symptoms", "write_text",
]  # fmt: skip
MARKDOWN = Kind("a verdict in Markdown", starts_with(WHOLE_VERDICT))
KINDS = {"baseline": BASELINE, "script": SCRIPT, "repair": REPAIRED, "markdown": MARKDOWN}
NO_FINDING = "The demonstration did not work on this model, which is no finding"


class CheckFailed(OneLine, AssertionError):
    def __init__(self, found: str, label: str = "Failed") -> None:
        super().__init__(found)
        self.label = label


def conclude(
    verdict: str, checks: Mapping[str, object], *, demonstration: bool = False, of: Verdict | None = None
) -> None:
    """Shows the checks, and fails the notebook with what was found if one does not hold.

    `checks` maps each pass mark to whether it holds, or to a pair of that and what was found. A demonstration is kept
    apart in a report. `of` is the result that the checks are about: if it is undecided, so is the notebook.
    """
    of = Conclusion("", verdict) if of is None else of
    unsaid = [skipped.reason for skipped in of.unchecked if skipped.essential and skipped.reason not in verdict]
    if of.undecided and unsaid:
        verdict = " ".join([f"{verdict.removesuffix('.')}.", *dict.fromkeys(unsaid)])  # they say what to run next
    rows, failed = [], {}
    for mark, given in () if of.undecided else checks.items():
        holds, found = given if isinstance(given, tuple) else (given, "")
        if not holds:
            found = failed[mark] = found or verdict
        found = "See above" if found == verdict else found
        rows.append({"result": "pass" if holds else "FAIL", "found": found, "needed": mark})
    unchecked = [replace(skipped, essential=of.undecided) for skipped in of.unchecked]
    record = Conclusion("", verdict, of._advice() if failed and of._found else None, failed, unchecked=unchecked)
    parts = [Table("Checks", rows)]
    shown = {"text/plain": to_text(verdict, parts), "text/html": to_html(verdict, parts)}
    display(shown | {record.MEDIA_TYPE: record.to_dict()}, raw=True)
    if of.undecided:
        raise CheckFailed(verdict.removeprefix("Undecided. "), "Undecided")
    if failed:
        raise CheckFailed("; ".join(dict.fromkeys(failed.values())), NO_FINDING if demonstration else "Failed")


@public
def applicable(model: Model, faults: Iterable[str] | None = None) -> list[str]:
    """Returns the faults that this model can have: of all, or of those given, with a notice for each that it cannot."""
    if faults is None:
        return [name for name, fault in FAULTS.items() if not fault.why_not(model.parts)]
    kept = []
    for name in faults:
        fault, value = find_fault(name)
        if reason := fault.why_not(model.parts, value):
            warnings.warn(f"The fault {name} is left out: {reason}.", stacklevel=3)
        else:
            kept.append(name)
    return kept


def example_log() -> Path:
    """Returns what llama-eval-callback printed for specimen:gemma2 with 1 added to blk.2.ffn_norm.weight."""
    return packaged("data/shifted-norm.log")


@public
def check_output(path: PathLike, kind: str, inputs: Iterable[object] = ()) -> None:
    """Refuses, before the work, a path to which no "baseline", "script", "repair" or "markdown" could be written."""
    if kind not in KINDS:
        raise unknown("kind of output", kind, KINDS)
    if path:
        output_path(path, KINDS[kind], [each for each in inputs if isinstance(each, str | os.PathLike)])


@public
def write_text(path: PathLike, text: str, inputs: Iterable[PathLike] = ()) -> None:
    """Writes the whole text or nothing. It replaces only a verdict's Markdown or the same text, and no input."""
    kind = Kind(MARKDOWN.name, lambda old: MARKDOWN.recognizes(old) or old.read_bytes() == text.encode())
    with atomic(output_path(path, kind, inputs)) as stream:
        stream.write(text.encode())


@public
def copy(folder: PathLike, source: Source | None = None) -> list[str]:
    """Copies the notebooks to a folder, all pointed at a source. Returns those that were there, and are left alone."""
    from workbench.report.notebooks import copy_notebooks  # nbformat takes a second to import

    return copy_notebooks(folder, source)
