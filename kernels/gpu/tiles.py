"""How much work each program of a kernel takes, and the sizes that a search has saved for a card."""

import json
from pathlib import Path
from typing import NamedTuple

import platformdirs

from workbench.errors import WorkbenchError, explained
from workbench.output import Kind, atomic, output_path, starts_with

VERSION = 1
KIND = Kind("a file of tile sizes", starts_with(rb'\{\s*"version": \d+,\s*"tiles":'))


class Tiles(NamedTuple):
    """The defaults come from reading the machine code for sm_90. `make gpu-check` times others on a card."""

    elements: int = 1024  # of a kernel that works element by element or row by row
    norm_warps: int = 16

    matvec_rows: int = 4
    matvec_warps: int = 4096  # rows are split among warps until a launch has about this many
    matvec_steps: int = 2  # along a row, that a warp should still have to take
    matvec_registers: int = 64  # of a thread: with fewer, more warps fit on a processor and hide each other's latency
    matvec_unroll: int = 1

    matmul_tokens: int = 64
    matmul_rows: int = 64
    matmul_columns: int = 64
    matmul_warps: int = 4
    matmul_stages: int = 3

    batch_rows: int = 32  # of a product for a batch's few tokens, which needs smaller tiles to fill the processors
    batch_columns: int = 128
    batch_warps: int = 4

    queries: int = 16  # of attention in a prefill
    keys: int = 32
    prefill_warps: int = 8

    splits: int = 32  # programs that share one head's keys while decoding
    decode_keys: int = 32
    decode_warps: int = 8


# The interpreter runs programs one by one and pays for each operation, whatever its size.
INTERPRETER_TILES = Tiles(matvec_rows=1024, matmul_rows=1024, matmul_columns=256, elements=16384, queries=256, splits=1)


def path_of(card: str) -> Path:
    return platformdirs.user_cache_path("gguf-workbench") / "tiles" / f"{card.replace('/', ' ')}.json"


def output_for(card: str) -> Path:
    """Where its sizes will be saved. Ask before the search, which takes minutes."""
    with explained(f"write {(path := path_of(card))}"):
        path.parent.mkdir(parents=True, exist_ok=True)
    return output_path(path, KIND)


def save_tiles(card: str, tiles: Tiles) -> Path:
    with atomic(path := output_for(card)) as stream:
        stream.write(json.dumps({"version": VERSION, "tiles": tiles._asdict()}, indent=2).encode())
    return path


def load_tiles(card: str) -> Tiles:
    """Returns the defaults, with whatever was saved for this card in their place."""
    if not (path := path_of(card)).exists():
        return Tiles()
    with explained(f"read {path}"):
        text = path.read_bytes()
    try:
        saved = json.loads(text)
        if saved["version"] == VERSION:
            return Tiles(**saved["tiles"])
    except (ValueError, KeyError, TypeError):
        pass
    raise WorkbenchError(f"{path} does not hold tile sizes of version {VERSION}. Delete it.")
