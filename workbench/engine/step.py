"""The tokens of one forward pass: which sequences they continue, and from where."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.engine.cache import Cache
from workbench.engine.rope import RotaryEmbedding
from workbench.engine.taps import Taps


class Run(NamedTuple):
    """The rows that continue one sequence."""

    cache: Cache
    rows: slice
    start: Tensor  # the position of the first row, as a tensor so that a captured pass can be replayed

    @property
    def tokens(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def positions(self) -> Tensor:
        return self.start if self.tokens == 1 else self.start + torch.arange(self.tokens, device=self.start.device)


class Step:
    """What every layer needs beside its input."""

    def __init__(self, runs: Sequence[Run], ropes: Iterable[RotaryEmbedding], tap: Taps) -> None:
        self.runs, self.tap = runs, tap
        self.positions = positions = torch.cat([run.positions for run in runs])
        caches = [(run.tokens, run.cache) for run in runs]
        self.cos_sin = {rope: rope.cos_sin(positions, caches) for rope in ropes}
        self.temperatures = {rope: rope.temperature(positions) for rope in self.cos_sin}

    def last_rows(self) -> tuple["Step", list[int]]:
        """Returns the step of each sequence's last token alone, and the rows of those."""
        runs = [Run(run.cache, slice(i, i + 1), run.start + run.tokens - 1) for i, run in enumerate(self.runs)]
        return Step(runs, self.cos_sin, self.tap), [run.rows.stop - 1 for run in self.runs]
