"""What a bisection found, in plain values."""

from collections.abc import Sequence
from dataclasses import dataclass

from workbench.display.document import Table


@dataclass(frozen=True)
class Load:
    """One launch of the engine."""

    name: str
    live: Sequence[int]  # the places of the blocks that were not muted
    level: float  # its error over its tolerance


@dataclass(frozen=True)
class Bisection:
    why: str
    place: str | None  # the wrong block, in words
    part: str | None  # of that block: some heads, an expert, the shared expert, the routed experts or the router
    later_blocks: bool | None  # whether those of its kind are wrong as well
    read: str  # the code that is left
    loads: Sequence[Load]
    _layers: Sequence[int]  # of each block
    _index: int | None  # of the wrong one

    @property
    def where(self) -> str:
        return f"{self.place} ({self.part})" if self.part else self.place or ""

    @property
    def finding(self) -> str:
        return f"The bug is in {self.where}. {self.why}" if self.place else f"No block can be named. {self.why}"

    @property
    def table(self) -> Table:
        rows = [
            {"live": load.name, "result": "fails" if load.level > 1 else "passes", "error / tolerance": load.level}
            for load in self.loads
        ]
        return Table(f"The {len(rows)} loads of the engine", rows, folded=True)
