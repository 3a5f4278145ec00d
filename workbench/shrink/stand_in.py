"""What `tiny` wrote, and what that cannot stand in for."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from workbench.display.document import Part, Row, Table
from workbench.errors import Unsupported
from workbench.result import Result, result
from workbench.shrink.plan import DRAFT_LAYERS, KV_HEADS, MOST_BYTES, Settings, first, query_heads

VERSION = 1  # of the mark by which a stand-in is known, and may be replaced
LONGEST_SHOWN = 6  # entries of a list
VALUES = "the real weights: their outliers, their overflow in float16, and kernels that only large sizes select"


@result
class StandIn(Result):
    """A tiny random model. Whatever differs from its source is not checked by running an engine on it."""

    path: str
    source: str
    architecture: str
    size: int  # in bytes
    shrunk: dict[str, tuple[Any, Any]]  # each setting that differs: the source's value, and this model's or None
    not_checked: Sequence[str]

    def __fspath__(self) -> str:
        return self.path

    @property
    def summary(self) -> str:
        made = f"Wrote {Path(self.path).name}, a random {self.architecture} of {self.size / 1e6:.0f} MB"
        return f"{made}. Shrunk or changed, and so not checked: {', '.join(self.shrunk) or 'no setting'}"

    def _rows(self) -> Sequence[Row]:
        return [{"setting": name, "source": shown(old), "tiny": shown(new)} for name, (old, new) in self.shrunk.items()]

    def _parts(self) -> Sequence[Part]:
        others = [f"Not checked: {each}." for each in self.not_checked]
        return [Table("Every other setting is the source's", self._rows()), *others]


def shown(value: Any) -> str:
    if isinstance(value, dict) or (isinstance(value, list) and len(value) > LONGEST_SHOWN):
        return f"{len(value)} entries"
    return "none" if value is None else str(value)


class Made(NamedTuple):
    """What the writer of either format reports."""

    architecture: str
    shrunk: dict[str, tuple[Any, Any]]
    not_checked: list[str]


def losses(old: Settings, new: Settings, kinds: Sequence[str], depth: int) -> list[str]:
    """Returns, in words, what the changed settings take away beside size."""
    lost = [VALUES]
    if absent := [kinds.index(kind) for kind in dict.fromkeys(kinds) if kind not in kinds[:depth]]:
        lost.append(f"{len(absent)} kinds of layer, from layer {absent[0]} on, for which there was no room")
    if first(old, DRAFT_LAYERS):
        lost.append("the layers that draft further tokens, which are left out")
    before, after = (query_heads(each) // (first(each, KV_HEADS) or query_heads(each) or 1) for each in (old, new))
    if before != after and not old.get("attention.kv_lora_rank"):
        lost.append(f"groups of {before} heads, since there was room only for groups of {after}")
    return lost


def too_large(name: str, least: int) -> Unsupported:
    return Unsupported(
        f"The smallest stand-in for {name} would take {least / 1e6:,.0f} MB, and the limit is {MOST_BYTES / 1e6:.0f}. "
        "Some of its sizes have names that `tiny` does not know. In a copy of a config.json, you can lower them first."
    )
