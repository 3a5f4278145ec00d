"""`wb.notebook`: what notebooks need beyond the library's results."""

import warnings
from collections.abc import Iterable
from pathlib import Path

from workbench.arguments import PathLike, public
from workbench.diagnose.probes import familiar, opening
from workbench.diagnose.symptoms import entropy, side_by_side
from workbench.display.checks import CheckFailed, conclude
from workbench.display.controls import explore
from workbench.display.kernel import begin
from workbench.display.markdown import WHOLE_VERDICT
from workbench.display.norm_plots import histograms
from workbench.engine.model import Model
from workbench.faults.catalogue import FAULTS, find_fault
from workbench.files.output import Kind, atomic, output_path, starts_with
from workbench.files.source import Source, packaged
from workbench.files.source import read_passage as read_text
from workbench.measure.depths import depth_curves

__all__ = [
    "CheckFailed", "applicable", "begin", "conclude", "copy", "depth_curves", "entropy", "example_log", "explore",
    "histograms", "openings", "passages", "read_text", "side_by_side", "write_text",
]  # fmt: skip


@public
def passages(model: Model) -> list[str]:
    """Returns up to three of the built-in texts: those that this model predicts best."""
    return familiar(model)


@public
def openings(model: Model) -> list[str]:
    """Returns the first few words of each of `passages`, as prompts."""
    return [opening(passage) for passage in familiar(model)]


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
def write_text(path: PathLike, text: str, inputs: Iterable[PathLike] = ()) -> None:
    """Writes the whole text or nothing. It replaces only a verdict's Markdown or the same text, and no input."""
    kind = Kind(
        "a verdict in Markdown", lambda old: starts_with(WHOLE_VERDICT)(old) or old.read_bytes() == text.encode()
    )
    with atomic(output_path(path, kind, inputs)) as stream:
        stream.write(text.encode())


@public
def copy(folder: PathLike, source: Source | None = None) -> list[str]:
    """Copies the notebooks to a folder, all pointed at a source. Returns those that were there, and are left alone."""
    from workbench.report import copy_notebooks  # which takes seconds to import

    return copy_notebooks(folder, source)
