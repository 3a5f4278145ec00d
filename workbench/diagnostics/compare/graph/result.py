"""What a comparison with a graph of llama.cpp shows."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum

from workbench.diagnostics.compare.pairing import TapError
from workbench.diagnostics.compare.result import Comparison
from workbench.display.document import Part, Row, Table
from workbench.result import Advice, result


def tap_of(name: str, layer: int | None) -> str:
    """Returns a short name in the form of the workbench's taps: blk.2.mlp.up_proj for model.layers.2.mlp.up_proj."""
    if layer in (-1, None):
        return name.rpartition(".")[2]
    within = re.sub(r"^.*?\.\d+\b\.?|-\d+\b", "", name)
    return f"blk.{layer}.{within if within[:1].isalpha() else f'out{within}'}"


@dataclass(frozen=True)
class Pair(TapError):
    value: str  # the reference's name: a module, with "(input)" or the operation within it where it is not its output
    node: str  # llama.cpp's
    operation: str
    reordered: bool  # the two have their features in different orders

    def __str__(self) -> str:
        return f"{self.value} and {self.node} ({self.operation})"


@dataclass(frozen=True)
class Suspect:
    name: str  # of a tensor or a key in the GGUF
    operation: str  # that it feeds
    evidence: str


class SuspectRank(IntEnum):
    """How strongly the evidence points at a suspect. The stretch is the nodes from those that agree to the mismatch."""

    PLAIN_KEY = 0  # it bears on the stretch, and the config has its value under a like name
    DOWNSTREAM = 1  # a sound-looking matrix whose input was already in doubt
    UPSTREAM = 2  # it feeds a node that agrees, though perhaps in the wrong order or the wrong role
    UNSURE = 3  # a key that may be derived from the config
    AT_START = 4  # of the stretch
    FOREIGN = 5  # nothing on the other side is like it
    UNUSUAL = 6  # the other layers' tensors of its kind relate otherwise to the checkpoint


Accused = tuple[SuspectRank, Suspect]


@result
class GraphComparison(Comparison):
    taps: list[Pair]  # type: ignore[assignment]
    layer: int | None = None  # the first that goes wrong: 0 for the embedding too, and None for the head
    last_agreeing: Pair | None = None
    first_differing: Pair | None = None
    evidence: Sequence[Suspect] = ()
    _place: str = ""  # where the sides part, in words; empty if they do not
    _remedy: str = ""
    _derived = ("first_mismatch", "suspects")

    @property
    def suspects(self) -> list[str]:
        return [each.name for each in self.evidence]

    @property
    def first_mismatch(self) -> str | None:
        return self.first_differing.tap if self.first_differing else None

    @property
    def _found(self) -> bool:
        return bool(self._place or self.tokenizers)

    @property
    def _headline(self) -> str:
        agreeing = sum(not each.mismatch for each in self.taps)
        count = f"{agreeing} of {len(self.taps)} pairs agree"
        findings = [f"They part {self._place}" if self._place else count]
        if first := self.first_differing:
            findings[0] += f", at {first.node} (error {first.error:.2g}, floor {first.floor:.2g})"
        if self.evidence:
            findings.append(f"suspects: {', '.join(self.suspects[:3])}")
        return "; ".join([*findings, *([str(self.tokenizers)] if self.tokenizers else [])])

    def _advice(self) -> Advice:
        remedy = self._remedy or "Compare the two tokenizers' settings."
        cause = f"{self._headline}."
        if (first := self.first_differing) and self.evidence and self.evidence[0].evidence:
            suspect = self.evidence[0]
            cause = f"{first} differ, {self._place}. First suspect: {suspect.name} ({suspect.evidence})."
        return Advice(f"{self.b} differs from {self.a}", cause, remedy)

    def _rows(self) -> Sequence[Row]:
        names = "tap", "node", "operation", "reordered", "error", "floor", "mismatch"
        return [{name: getattr(each, name) for name in names} for each in self.taps]

    def _parts(self) -> Sequence[Part]:
        ends = {"last that agrees": self.last_agreeing, "first that differs": self.first_differing}
        names = "value", "node", "operation", "error", "floor"
        rows = [{"pair": end} | {name: getattr(pair, name) for name in names} for end, pair in ends.items() if pair]
        first = next((index for index, each in enumerate(self.taps) if each.mismatch), 0)
        return [
            f"A is {self.a}. B is {self.b}.",
            Table("Where they part", rows),
            *(self.inside.sentences() if self.inside else ()),
            Table("Suspects, the likeliest first", [asdict(each) for each in self.evidence]),
            self._remedy,
            *self.notes,
            Table("Error by pair", self._rows(), folded=True, focus=first),
        ]
