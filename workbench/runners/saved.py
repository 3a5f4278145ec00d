"""What an engine wrote to a file: its activations, or its answers to the probes of `check`."""

import difflib
import re
import zipfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from workbench.arguments import as_path
from workbench.display.document import some
from workbench.engine.run import Chunks
from workbench.engine.taps import LAYER_TAPS, PRECISION_KEY, TRACE_FORMAT, TRACE_FORMAT_KEY, Trace, tap_names
from workbench.errors import WorkbenchError, explained
from workbench.result import Skipped
from workbench.runners.runner import Activations, Can, Options, Runner, as_rows, path_of, start_of
from workbench.runners.spelling import Spellings

TAP_NAME = re.compile(rf"embed|output_norm|logits|blk\.\d{{1,3}}\.(?:{'|'.join(LAYER_TAPS)})")
NPY_MAGIC, ZIP_MAGIC = b"\x93NUMPY", b"PK\3\4"
RAW_FLOATS = {2: "float16 or bfloat16", 8: "float64", 4: "float32"}  # by bytes. Where two sizes agree, the last wins.


def is_npz(given: Any) -> bool:
    return start_of(given).startswith(ZIP_MAGIC)


def has_suffix(given: Any, *suffixes: str) -> bool:
    return (path := path_of(given)) is not None and path.suffix.lower() in suffixes


def read_arrays(path: Path) -> Mapping[str, Any]:
    try:
        with explained(f"read {path}"):
            # The first release wrote an .npz under any name, so the contents decide.
            if has_suffix(path, ".safetensors") and not is_npz(path):
                return safetensors.torch.load_file(path)
            with path.open("rb") as stream:
                return dict(np.lib.npyio.NpzFile(stream))
    except (ValueError, zipfile.BadZipFile, safetensors.SafetensorError) as error:
        raise WorkbenchError(f"Cannot read {path} as saved activations: {error}.") from None


def as_word(array: Any) -> str:
    """From a string, or from its bytes, which is how safetensors can hold one."""
    value = np.asarray(array).tolist()
    return bytes(value).decode() if isinstance(value, list) else str(value)


def is_activation(array: Any) -> bool:
    """Rather than a mask, a list of positions or a remark."""
    if isinstance(array, Tensor):
        return array.is_floating_point() and array.ndim > 0
    return isinstance(array, list) or (isinstance(array, np.ndarray) and array.dtype.kind == "f" and array.ndim > 0)


class SavedTrace(Runner):
    takes = "a trace: activations by tap, in a mapping or an .npz or .safetensors file"
    can = Can.TRACE

    def __init__(self, given: Any, options: Options) -> None:
        self.name = "activations" if isinstance(given, Mapping) else as_path(given).name
        held = given if isinstance(given, Mapping) else read_arrays(as_path(given))
        arrays = {str(key): array for key, array in held.items()}
        try:
            if int(arrays.pop(TRACE_FORMAT_KEY, TRACE_FORMAT)) > TRACE_FORMAT:
                raise WorkbenchError(f"{self.name} is a trace of a later release. Upgrade.")
            self.taps = {tap: as_rows(arrays.pop(tap)) for tap in list(arrays) if TAP_NAME.fullmatch(tap)}
            self.ids = torch.as_tensor(arrays.pop("ids")).flatten().tolist() if "ids" in arrays else None
            self.precision = as_word(arrays.pop(PRECISION_KEY)) if PRECISION_KEY in arrays else None
        except (TypeError, ValueError, RuntimeError) as error:
            raise WorkbenchError(f"{self.name} must hold arrays of numbers: {error}") from None
        if isinstance(given, Trace):
            self.ids, self.precision = given.ids, given.precision
        if empty := [tap for tap, x in self.taps.items() if not x.numel()]:
            raise WorkbenchError(f"The tap {empty[0]} of {self.name} is empty.")
        if not self.taps:
            found = ", ".join(map(repr, list(arrays)[:3])) or "nothing"
            raise WorkbenchError(f"{self.name} holds no taps, only {found}. Taps are named like blk.0.attn_out.")
        if misnamed := [name for name, array in arrays.items() if is_activation(array)]:
            close = difflib.get_close_matches(misnamed[0], tap_names(100), n=1, cutoff=0.7)
            hint = f" Did you mean {close[0]}?" if close else ""
            reason = f"No tap has such a name.{hint} Rename such arrays, or leave them out."
            self.skipped = [Skipped(some(misnamed), reason, essential=True)]
        if others := [name for name in arrays if name not in misnamed]:
            self.notes = [f"Not activations, and so not compared: {some(others, 8)}."]

    @staticmethod
    def recognizes(given: Any) -> bool:
        return isinstance(given, Mapping) or has_suffix(given, ".npz", ".safetensors") or is_npz(given)

    def trace(self, ids: list[int]) -> Activations:
        return self.taps


class Answers(Runner):
    takes = "a file of logits for the probes of `check`"
    can = Can.LOGITS

    def __init__(self, given: Any, options: Options) -> None:
        self.path, self.name = as_path(given), as_path(given).name

    @staticmethod
    def recognizes(given: Any) -> bool:
        return has_suffix(given, ".f32") or start_of(given).startswith(NPY_MAGIC)

    def expect(self, probes: Sequence[Chunks], vocab_size: int, spellings: Callable[[], Spellings]) -> None:
        """It has each probe's logits in turn: for every token, or for each chunk's last."""
        every, last = [sum(map(len, chunks)) for chunks in probes], list(map(len, probes))
        values = read_answers(self.path, [sum(every), sum(last)], vocab_size)
        counts = every if len(values) == sum(every) else last
        self.rows = dict(zip(map(str, probes), np.split(values, np.cumsum(counts)[:-1]), strict=True))

    def logits(self, chunks: Chunks) -> Tensor:
        return torch.from_numpy(np.array(self.rows[str(chunks)], np.float32))


def read_answers(path: Path, rows: Sequence[int], vocab_size: int) -> np.ndarray:
    """[rows, width], from raw little-endian float32 or from one .npy array, whatever the file is called."""
    is_array = start_of(path).startswith(NPY_MAGIC)
    try:
        with explained(f"read {path}"):
            values = np.load(path, mmap_mode="r") if is_array else np.memmap(path, np.uint8, "r")
    except (ValueError, EOFError) as error:
        raise WorkbenchError(f"Cannot read {path} as logits: {error}.") from None
    if is_npz(path):
        raise WorkbenchError(f"{path} is a zip archive, as an .npz is. Write one array, with numpy.save or .tofile.")
    if not is_array:
        sizes = {count * vocab_size * size: kind for size, kind in RAW_FLOATS.items() for count in rows}
        if (kind := sizes.get(len(values), "float32")) != "float32":
            raise WorkbenchError(
                f"{path} has the size of logits in {kind}. Write them as float32, or as an .npy array."
            )
        if len(values) % 4:
            raise WorkbenchError(f"{path} has {len(values):,} bytes, so it is cut off or holds no float32.")
        values = values.view("<f4")
    if not values.size:
        raise WorkbenchError(f"{path} holds no logits: its array has the shape {list(values.shape)}.")
    width = values.shape[-1] if values.ndim > 1 else vocab_size
    if values.size / width not in rows or values.dtype.kind != "f":
        raise WorkbenchError(
            f"{path} holds {values.size / width:,.10g} rows of {width:,} {values.dtype}. The probes need {min(rows):,} "
            f"rows of floats, one for each chunk, or {max(rows):,}, one for each token. Use the source and the "
            "context that they were written with."
        )
    return values.reshape(-1, width)
