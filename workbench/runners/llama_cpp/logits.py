"""Reads the logits that llama.cpp's tools save: llama-debug's --save-logits and llama-perplexity's base file."""

import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.arguments import as_path
from workbench.errors import WorkbenchError, explained
from workbench.result import Skipped
from workbench.runners.llama_cpp.log import Log
from workbench.runners.runner import Options, path_of, start_of
from workbench.runners.saved import SavedTrace

BASE_MAGIC = b"_logits_"
BASE_RANGE = 16.0  # a base file clips the logits that lie further than this below the top one
SAVED_NAME = re.compile(r"(?P<stem>.+?)(?:-tokens\.bin|-prompt\.txt|\.bin|\.txt)")


def saved_stem(path: Path) -> Path | None:
    """Returns the shared start of the names of --save-logits' four files, from any of them or from their folder."""
    if path.is_dir():
        if (found := sorted(path.glob("*-tokens.bin")))[1:]:
            raise WorkbenchError(f"{path} holds the logits of {len(found)} runs. Give one run's .bin file.")
        path = found[0] if found else path
    if not (named := SAVED_NAME.fullmatch(path.name)) or not path.is_file():
        return None
    stem = path.with_name(named["stem"])
    return stem if Path(f"{stem}-tokens.bin").exists() or stem.name.startswith("llamacpp-") else None


def read_saved_logits(stem: Path) -> dict[str, Tensor]:
    """Returns the last position's logits, and the ids if their file is there."""
    values, ids = Path(f"{stem}.bin"), Path(f"{stem}-tokens.bin")
    if not values.exists():
        raise WorkbenchError(f"The logits, {values}, are missing. Keep the files of --save-logits together.")
    arrays = {"logits": np.fromfile(values, "<f4")} | ({"ids": np.fromfile(ids, "<i4")} if ids.exists() else {})
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def read_base(path: Path) -> tuple[dict[str, Tensor], int]:
    """Returns the first chunk's ids and the log-probabilities of its second half, and the number of chunks.

    The file has the magic; the chunk's length N, the vocabulary's size and the number of chunks; every chunk's ids;
    then a row for each position from N // 2 to N - 2, of a scale, an offset and a 16-bit level for each token.
    Later chunks would need their first id replaced by BOS; the first has it already.
    """
    broken = WorkbenchError(f"{path} is cut off, or no base file. Run llama-perplexity --kl-divergence-base again.")
    header = np.fromfile(path, "<i4", 3, offset=len(BASE_MAGIC)).tolist()
    if len(header) < 3 or min(header) < 1 or header[0] < 3:
        raise broken
    (length, vocabulary, chunks), start = header, len(BASE_MAGIC) + 12
    count, padded = length - 1 - length // 2, vocabulary + vocabulary % 2
    if path.stat().st_size < start + 4 * chunks * length + count * (8 + 2 * padded):
        raise broken
    row = np.dtype([("scale", "<f4", (1,)), ("least", "<f4", (1,)), ("levels", "<u2", (padded,))])
    ids = np.fromfile(path, "<i4", length - 1, offset=start)
    rows = np.fromfile(path, row, count, offset=start + 4 * chunks * length)
    logits = rows["least"] + rows["scale"] * rows["levels"][:, :vocabulary]
    return {"ids": torch.from_numpy(ids), "logits": torch.from_numpy(logits)}, chunks


class SavedLogits(SavedTrace):
    takes = "the logits that llama-debug or llama-perplexity saved"
    finest = "float16"  # llama.cpp's cache is, unless it is told otherwise
    beside = Log.beside

    def __init__(self, given: Any, options: Options) -> None:
        path = as_path(given)
        with explained(f"read {path}"):
            stem = saved_stem(path)
            arrays, chunks = (read_saved_logits(stem), 1) if stem else read_base(path)
        super().__init__(arrays, options)
        self.name, self.tail = f"{stem.name}.bin" if stem else path.name, not stem
        if chunks > 1:
            self.skipped = [Skipped(f"{chunks - 1} of the {chunks} chunks", f"Only the first of {self.name} is run.")]

    @staticmethod
    def recognizes(given: Any) -> bool:
        return (path := path_of(given)) is not None and (start_of(path) == BASE_MAGIC or bool(saved_stem(path)))

    def kept_of(self, logits: Tensor) -> Tensor:
        """A base file keeps neither their offset nor their depths."""
        if not self.tail:
            return logits
        clipped = (logits - logits.amax(-1, keepdim=True)).clamp(min=-BASE_RANGE)
        return clipped - clipped.mean(-1, keepdim=True)
