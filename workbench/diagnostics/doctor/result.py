"""What the doctor found in a file, and the copy in which that is mended."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from workbench.arguments import PathLike, public
from workbench.display.document import Part, Row, cell, some
from workbench.errors import Unsupported, WorkbenchError
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.edit import Edit, write_gguf
from workbench.files.header import alignment_of
from workbench.files.tensors import beside_the_model
from workbench.output import Kind, output_path
from workbench.result import Advice, Result, Verdict, result

FORMAT_KEY, FORMAT_VERSION = "workbench.repair.version", 1
CHANGES_KEY = "workbench.repair.changes"
QUIRKY = "needs mending for other engines"
NO_OFFSET = "The weights all centre on zero, so the converter's +1 is probably missing. No run confirmed it."


def is_repaired(path: Path) -> bool:
    try:
        return FORMAT_KEY in open_gguf(path).metadata
    except WorkbenchError:
        return False


REPAIRED = Kind("a file that the doctor repaired", is_repaired)


@dataclass(frozen=True)
class Finding:
    severity: Literal["error", "warning", "note"]
    subject: str  # a tensor, a key or a token
    message: str
    _edit: Edit | None = field(default=None, repr=False, compare=False)
    perplexity_before: float | None = None  # of the probe, where a run of the model decided
    perplexity_after: float | None = None

    def __str__(self) -> str:
        return f"{self.severity.capitalize()} in {self.subject}: {self.message}"

    def _row(self) -> Row:
        repair = self._edit and self._edit.description
        return {"severity": self.severity, "subject": self.subject, "message": self.message, "repair": repair}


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


@result
class Checkup(Verdict):
    file: str
    findings: list[Finding]  # the worst first
    perplexity: float | None  # of the probe on the file as it is, if the model could be run
    _file: GGUFFile
    chat: bool = False  # whether the probe was framed as the model's own turn

    @property
    def _faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity != "note"]

    @property
    def _found(self) -> bool:
        return bool(self._faults)

    @property
    def _only_quirks(self) -> bool:
        """Whether the faults are all its publisher's ways, for which the loader allows."""
        return {finding._edit for finding in self._faults} <= {change.edit for _, change in self._file.adaptations}

    @property
    def _headline(self) -> str:
        if self.undecided:
            return f"The header and values of {self.file} look sound"
        if not (subjects := [finding.subject for finding in self._faults]):
            return f"No damage found in {self.file}"
        if subjects == ["probe"]:
            return f"{self.file} cannot predict plain text, and no cause was found"
        mendable = sum(finding._edit is not None for finding in self._faults)
        what = f"{self.file} {QUIRKY}" if self._only_quirks else f"Damage in {self.file}"
        return f"{what}: {some(subjects, 2)} ({mendable} of {len(subjects)} repairable)"

    def _advice(self) -> Advice | None:
        if not (faults := self._faults):
            return None
        first = min(faults, key=lambda f: (f.severity != "error", f.subject != "probe"))
        lead = next((finding for finding in faults if finding.message == NO_OFFSET and finding is not first), None)
        certain, others = first.severity == "error", [f.subject for f in faults if f not in (first, lead)]
        state = "is damaged" if certain else "may be damaged"
        headline = f"{self.file} {QUIRKY if self._only_quirks else state}"
        one_name = " " not in first.subject  # and otherwise a list, which would bury the message
        cause = f"{first.subject}: {first.message}" if one_name else f"{first.message} Found in: {first.subject}."
        cause = f"In {lead.subject}: {lead.message} {first.message}" if lead and not certain else cause
        cause += f" Also wrong: {some(others)}." if others else ""
        left = [finding.subject for finding in faults if not finding._edit]
        if len(left) == len(faults) or self._file.opaque:
            remedy = "No edit can mend it." if certain else "No edit is known to mend it."
            remedy += " Download or convert it again. To see where it diverges from its checkpoint:"
            command = ["workbench", "compare", "CHECKPOINT", self.file]
        else:
            in_part = f"No edit can mend {some(left)}: download or convert the file again. To mend the rest:"
            remedy = in_part if left else "Write a mended copy:"
            command = ["workbench", "doctor", self.file, "--repair", f"{self.file.removesuffix('.gguf')}-mended.gguf"]
        culprit = some([f.subject.partition(" (")[0] for f in faults if f.subject != "probe"], 2)
        return Advice(headline, cause, remedy, command, certain, culprit or "it predicts no text", named=certain)

    @public
    def repair(self, out_path: PathLike, *, text_only: bool = True) -> Repair:
        """Writes a new file with every edit that the findings call for. All else is copied byte for byte.

        `text_only` leaves out the encoders and draft heads that ollama packs in, with which llama.cpp refuses a file.
        """
        file, path = self._file, output_path(out_path, REPAIRED, self._file.paths)
        if opaque := some(list(file.opaque)):
            raise Unsupported(f"{opaque} is of an unknown type and size, so the file cannot be copied.")
        file.check_unchanged()
        # The other edits are in terms of the adapted file, so these come first.
        adapting = [change.edit for quirk, change in file.adaptations if quirk.harm]
        edits = list(dict.fromkeys([*adapting, *(finding._edit for finding in self.findings if finding._edit)]))
        if text_only and (others := beside_the_model(file)):
            description = f"Left out {len(others)} tensors of an encoder or a draft head: {some(others)}."
            edits.append(Edit(description, tensors=dict.fromkeys(others)))
        mended = file.original or file
        for edit in edits:
            mended = edit.apply(mended)
        changes, earlier = [edit.description for edit in edits], file.metadata.get(CHANGES_KEY)
        history = [*map(str, earlier if isinstance(earlier, list) else []), *changes]
        record = {FORMAT_KEY: FORMAT_VERSION, CHANGES_KEY: history}
        keys = {key: value for key, value in mended.encoded.items() if not key.startswith("split.")}
        write_gguf(path, {**keys, **record}, mended.tensors, alignment_of(file.metadata))
        return Repair(path, changes, [finding for finding in self._faults if not finding._edit])

    def _rows(self) -> Sequence[Row]:
        return [finding._row() for finding in self.findings]

    def _parts(self) -> Sequence[Part]:
        reasons = {skipped.reason for skipped in self.unchecked}  # these are shown already
        where = ", in the model's own turn" if self.chat else ""
        probed = f"The probe's perplexity is {cell(self.perplexity)}{where}." if self.perplexity else ""
        return [*(str(finding) for finding in self.findings if finding.message not in reasons), probed]
