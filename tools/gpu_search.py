"""The search for a card's tile sizes: halve and double each in turn, keep what is faster, and go round again."""

import math
import multiprocessing
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
from gpu_workloads import WORKLOADS, forward_pass, microseconds

import workbench as wb
from workbench.engine.decoder import Decoder
from workbench.kernels.gpu.backend import TOO_LARGE, TritonBackend
from workbench.kernels.gpu.tiles import Tiles

ROUNDS = 4
LEAST_GAIN = 0.005  # two timings of the same tiles differ by up to this much
WORKER_BYTES = 4 << 30  # of GPU memory, for a process that compiles: the model, its caches and a CUDA context


class Group(NamedTuple):
    """The sizes of one kernel, which affect no other."""

    workload: str
    choices: dict[str, Sequence[int]]


def doublings(least: int, most: int) -> list[int]:
    return [least << i for i in range((most // least).bit_length())]


GROUPS = [
    Group("decode", {"matvec_rows": doublings(4, 16), "matvec_warps": doublings(1024, 32768), "matvec_steps": [1, 2, 4],
                     "matvec_registers": [48, 64, 96, 128], "matvec_unroll": [1, 2, 3]}),
    Group("decode", {"splits": doublings(8, 64), "decode_keys": doublings(16, 64), "decode_warps": doublings(2, 16)}),
    Group("decode", {"norm_warps": doublings(4, 16)}),
    Group("batch", {"batch_rows": doublings(16, 128), "batch_columns": doublings(64, 256), "batch_warps": [2, 4, 8]}),
    Group("prefill", {"matmul_tokens": doublings(32, 256), "matmul_rows": doublings(32, 128), "matmul_warps": [4, 8],
                      "matmul_columns": doublings(32, 256), "matmul_stages": [2, 3, 4]}),
    Group("prefill", {"queries": doublings(16, 64), "keys": doublings(16, 128), "prefill_warps": [4, 8]}),
]  # fmt: skip
Trial = tuple[str, Tiles]  # a workload, and the tiles to run it with


def neighbours(tiles: Tiles, group: Group) -> Iterator[Tiles]:
    for field, choices in group.choices.items():
        now = getattr(tiles, field)
        for value in [c for c in choices if c < now][-1:] + [c for c in choices if c > now][:1]:
            yield tiles._replace(**{field: value})


def descend(tiles: Tiles, time_all: Callable[[list[Trial]], dict[Trial, float]]) -> Tiles:
    """Each round takes, for each kernel, the one change that gains most. A kernel with none to gain is done."""
    groups = GROUPS
    for _ in range(ROUNDS):
        trials = [[(group.workload, each) for each in (tiles, *neighbours(tiles, group))] for group in groups]
        times, unsettled = time_all(list(dict.fromkeys(trial for own in trials for trial in own))), []
        for group, own in zip(groups, trials, strict=True):
            if times[best := min(own, key=times.__getitem__)] < (1 - LEAST_GAIN) * times[own[0]]:
                tiles = tiles._replace(**{field: getattr(best[1], field) for field in group.choices})
                unsettled.append(group)
        groups = unsettled
    return tiles


@cache
def loaded(path: Path) -> Decoder:
    return wb.load(path, TritonBackend(threads=1, tiles=Tiles())).decoder


def with_tiles(path: Path, tiles: Tiles) -> Decoder:
    loaded(path).ops.tiles = tiles
    return loaded(path)


def compile_trial(path: Path, trial: Trial) -> None:
    """Leaves its kernels in Triton's cache on disk."""
    with suppress(*TOO_LARGE):
        forward_pass(with_tiles(path, trial[1]), WORKLOADS[trial[0]])()
    torch.cuda.synchronize()


def time_trial(path: Path, trial: Trial) -> float:
    try:
        return microseconds(with_tiles(path, trial[1]), WORKLOADS[trial[0]])
    except TOO_LARGE:
        return math.inf


def search(path: Path) -> Tiles:
    """Compiling takes nearly all the time, so every core does that. Then one process times, with the GPU to itself."""
    workers = max(1, min(len(os.sched_getaffinity(0)), torch.cuda.mem_get_info()[0] // WORKER_BYTES - 1))
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:

        def time_all(trials: list[Trial]) -> dict[Trial, float]:
            list(pool.map(partial(compile_trial, path), trials))
            return {trial: time_trial(path, trial) for trial in trials}

        return descend(Tiles(), time_all)
