"""`wb.notebook`: what notebooks need beyond the library's results."""

import os
import warnings
from collections.abc import Iterable
from pathlib import Path

from workbench.arguments import PathLike, public
from workbench.diagnostics.check.baseline import BASELINE
from workbench.diagnostics.doctor.norm_check import check_norms
from workbench.diagnostics.doctor.result import REPAIRED
from workbench.diagnostics.probes import openings, passage_ids, passages
from workbench.diagnostics.symptoms import entropy, side_by_side, symptoms
from workbench.display.checks import CheckFailed, conclude
from workbench.display.controls import explore
from workbench.display.document import cell as rounded
from workbench.display.kernel import begin
from workbench.display.markdown import WHOLE_VERDICT
from workbench.display.norm_plots import histograms
from workbench.errors import unknown
from workbench.faults.catalogue import FAULTS, find_fault
from workbench.files.source import Source, packaged
from workbench.files.source import read_passage as read_text
from workbench.measure.speed import depth_curves
from workbench.model import Model
from workbench.output import Kind, atomic, output_path, starts_with

__all__ = [
    "CheckFailed", "applicable", "begin", "check_norms", "check_output", "conclude", "copy", "depth_curves", "entropy",
    "example_log", "explore", "histograms", "openings", "passage_ids", "passages", "read_text", "rounded",
    "side_by_side", "symptoms", "write_text",
]  # fmt: skip
MARKDOWN = Kind("a verdict in Markdown", starts_with(WHOLE_VERDICT))
KINDS = {"baseline": BASELINE, "repair": REPAIRED, "markdown": MARKDOWN}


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
    """Refuses, before the work, a path to which a "baseline", a "repair" or "markdown" could not be written."""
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
    from workbench.report import copy_notebooks  # which takes seconds to import

    return copy_notebooks(folder, source)
