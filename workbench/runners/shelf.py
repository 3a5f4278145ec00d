"""Where a large model's trace waits: a trace of every layer can outweigh the largest of them."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator, MutableMapping, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.engine.memory import check_room
from workbench.errors import WorkbenchError, explained

HELD_IN_MEMORY = 256 << 20  # bytes of one trace


class Shelf(MutableMapping[str, Tensor]):
    """Float32 tensors in a file that has no name. Each is mapped as it is asked for, and can be changed in place."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.places = dict[str, tuple[int, tuple[int, ...]]]()
        weakref.finalize(self, self.file.close)

    def __setitem__(self, name: str, x: Tensor) -> None:
        self.places[name] = self.file.seek(0, os.SEEK_END), tuple(x.shape)
        with explained(f"write a trace to {tempfile.gettempdir()}, which TMPDIR can change"):
            self.file.write(x.float().contiguous().numpy().data)
            self.file.flush()

    def __getitem__(self, name: str) -> Tensor:
        offset, shape = self.places[name]
        return torch.from_numpy(np.memmap(self.file, np.float32, "r+", offset, math.prod(shape))).view(shape)

    def __delitem__(self, name: str) -> None:
        del self.places[name]

    def __contains__(self, name: object) -> bool:
        return name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def place_for_trace(size: int) -> MutableMapping[str, Tensor]:
    return Shelf() if size > HELD_IN_MEMORY else {}


def check_room_for(tokens: int, traces: Sequence[int], besides: int) -> None:
    """Takes the bytes for each token: of each trace, and of what else is held in memory."""
    shelved = sum(size for size in traces if tokens * size > HELD_IN_MEMORY)
    check_room("A comparison", tokens, sum(traces) - shelved + besides)
    if tokens * shelved > (free := shutil.disk_usage(folder := tempfile.gettempdir()).free):
        raise WorkbenchError(
            f"The traces of {tokens:,} tokens would take {tokens * shelved / 1e9:.3g} GB in {folder}, and "
            f"{free / 1e9:.3g} GB are free. Set TMPDIR, or shorten the text to {free // shelved:,} tokens or fewer."
        )
