"""The three kinds of forward pass that a GPU is tuned for, each as a CUDA graph, and what their time goes to."""

import json
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pandas as pd
import torch

from workbench.engine.decoder import Decoder
from workbench.engine.step import Run
from workbench.kernels.reference import BATCH

REPLAYS = 15


class Workload(NamedTuple):
    sequences: int
    tokens: int  # of each
    depth: int  # tokens that each has in its cache


WORKLOADS = {"decode": Workload(1, 1, 512), "batch": Workload(BATCH, 1, 128), "prefill": Workload(1, 256, 256)}


def forward_pass(decoder: Decoder, workload: Workload) -> Callable[[], torch.Tensor]:
    sequences, tokens, depth = workload
    ids, start = (x.to(decoder.ops.device) for x in (torch.arange(sequences * tokens), torch.tensor([depth])))
    runs = [Run(decoder.new_cache(), slice(i * tokens, (i + 1) * tokens), start) for i in range(sequences)]
    for run in runs:
        run.cache.reserve(depth + tokens)
    return lambda: decoder.logits(decoder.forward(ids, runs, decoder.taps)[tokens - 1 :: tokens])


def microseconds(decoder: Decoder, workload: Workload) -> float:
    """The median time of a replay, by the GPU's own clock."""
    replay = decoder.ops.capture(forward_pass(decoder, workload), [])
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(REPLAYS + 1)]
    for mark in marks:
        replay()
        mark.record()
    torch.cuda.synchronize()
    return statistics.median(1e3 * marks[i].elapsed_time(marks[i + 1]) for i in range(REPLAYS))


def by_kernel(events: list[dict], replays: int) -> pd.DataFrame:
    """Kernels overlap, so each is charged the time from the end of the one before it to its own end."""
    kernels = sorted((event for event in events if event.get("cat") == "kernel"), key=lambda e: e["ts"] + e["dur"])
    spent, clock = defaultdict(list), kernels[0]["ts"]
    for event in kernels:
        name, (grid, block) = event["name"], (event["args"][key] for key in ("grid", "block"))
        key = ("PyTorch's own", "", "") if "::" in name else (name, " x ".join(map(str, grid)), block[0] // 32)
        spent[key].append(event["ts"] + event["dur"] - clock)
        clock = event["ts"] + event["dur"]
    rows = [(*key, len(t) / replays, statistics.mean(t), sum(t) / replays) for key, t in spent.items()]
    table = pd.DataFrame(rows, columns=["kernel", "grid", "warps", "launches", "µs each", "µs"])
    return table.assign(share=table["µs"] / table["µs"].sum()).sort_values("µs", ascending=False)


def profile(decoder: Decoder, workload: Workload) -> pd.DataFrame:
    replay = decoder.ops.capture(forward_pass(decoder, workload), [])
    replay()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profiler:
        for _ in range(REPLAYS):
            replay()
        torch.cuda.synchronize()
    with tempfile.TemporaryDirectory() as folder:
        profiler.export_chrome_trace(f"{folder}/trace.json")
        return by_kernel(json.loads(Path(folder, "trace.json").read_bytes())["traceEvents"], REPLAYS)
