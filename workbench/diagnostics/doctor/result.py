"""What is wrong with a file, and the copy in which it is mended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from workbench.display.document import Part, Row, some
from workbench.errors import Unsupported, WorkbenchError
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.edit import Edit
from workbench.files.header import alignment_of
from workbench.files.tensors import beside_the_model
from workbench.files.writer import write_gguf
from workbench.output import Kind
from workbench.result import Result, result

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")

FORMAT_KEY, FORMAT_VERSION = "workbench.repair.version", 1
CHANGES_KEY = "workbench.repair.changes"


@dataclass(frozen=True)
class Finding:
    severity: Severity
    subject: str  # a tensor, a key or a token
    message: str
    _edit: Edit | None = field(default=None, repr=False, compare=False)
    perplexity_before: float | None = None  # of the probe, where a run of the model decided
    perplexity_after: float | None = None

    def __str__(self) -> str:
        return f"{self.severity.capitalize()} in {self.subject}: {self.message}"


def is_repaired(path: Path) -> bool:
    try:
        return FORMAT_KEY in open_gguf(path).metadata
    except WorkbenchError:
        return False


REPAIRED = Kind("a file that the doctor repaired", is_repaired)


@result
class Repair(Result):
    path: Path
    changes: list[str]
    unrepaired: list[Finding]

    def __fspath__(self) -> str:
        return str(self.path)

    @property
    def summary(self) -> str:
        return f"Wrote {self.path}: {len(self.changes)} changes made, {len(self.unrepaired)} faults left"

    def _rows(self) -> Sequence[Row]:
        left = [{"repaired": False, "what": str(finding)} for finding in self.unrepaired]
        return [*({"repaired": True, "what": change} for change in self.changes), *left]

    def _parts(self) -> Sequence[Part]:
        return [*self.changes, *(f"Cannot be repaired. {finding}" for finding in self.unrepaired)]


def write_repaired(file: GGUFFile, findings: Sequence[Finding], path: Path, text_only: bool) -> Repair:
    if file.opaque:
        raise Unsupported(f"{some(list(file.opaque))} is of an unknown type and size, so the file cannot be copied.")
    file.check_unchanged()
    # The other edits are in terms of the adapted file, so these come first.
    adapting = [change.edit for quirk, change in file.adaptations if quirk.harm]
    edits = list(dict.fromkeys([*adapting, *(finding._edit for finding in findings if finding._edit)]))
    if text_only and (others := beside_the_model(file)):
        description = f"Left out {len(others)} tensors of an encoder or a draft head: {some(others)}."
        edits.append(Edit(description, tensors=dict.fromkeys(others)))
    mended = file.original or file
    for edit in edits:
        mended = edit.apply(mended)
    changes, earlier = [edit.description for edit in edits], file.metadata.get(CHANGES_KEY)
    record = {
        FORMAT_KEY: FORMAT_VERSION,
        CHANGES_KEY: [*map(str, earlier if isinstance(earlier, list) else []), *changes],
    }
    keys = {key: value for key, value in mended.encoded.items() if not key.startswith("split.")}
    write_gguf(path, {**keys, **record}, mended.tensors, alignment_of(file.metadata))
    return Repair(path, changes, [finding for finding in findings if finding.severity != "note" and not finding._edit])
