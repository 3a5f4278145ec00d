"""Throughput against context length, on every back end that this machine has."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.arguments import Count, public
from workbench.display.document import Part, Row, Table
from workbench.kernels.select import make_backend, offers_card, usable_backends
from workbench.measure.speed import Throughput, time_rounds
from workbench.model import Model
from workbench.result import Result, result

PROMPT_TOKENS, NEW_TOKENS = 64, 16
REFERENCE_TOKENS = 2  # it dequantizes every weight for each, so more would only take longer
REFERENCE_BYTES = 400e6  # the reference back end takes many seconds a token on a larger file


@result
class DepthCurves(Result):
    runs: list[Throughput]
    skipped: list[str]

    @property
    def summary(self) -> str:
        depths, backends = sorted({run.depth for run in self.runs}), dict.fromkeys(run.backend for run in self.runs)
        return f"{self.runs[0].model} on {' and '.join(backends)}, with up to {depths[-1]:,} tokens in the context"

    def plot(self) -> Any:
        from workbench.display.speed_plots import Point, speed_curves

        curves: dict[str, list[Point]] = {}
        for run in self.runs:
            point = Point(run.depth, run.speeds.prefill, run.speeds.decode, run.bandwidth_share, run.cache_bytes)
            curves.setdefault(run.backend, []).append(point)
        return speed_curves(curves)

    def _rows(self) -> Sequence[Row]:
        return [row for run in self.runs for row in run._rows()]

    def _parts(self) -> Sequence[Part]:
        return [
            Table("Runs", self._rows(), folded=True),
            f"Not timed, to save time: {', '.join(self.skipped)}." if self.skipped else "",
        ]


@public
def depth_curves(
    model: Model, depths: Sequence[Count], seconds: float, repeats: int = 3, *, start: Throughput | None = None
) -> DepthCurves:
    """Each back end takes the depths in turn, for as long as the next is likely to fit in its `seconds`.

    `start` is a benchmark of the model. It sets the token counts, and its own depth is not timed again.
    """
    prompt_tokens = start.prompt_tokens if start else min(PROMPT_TOKENS, model.config.context_length // 2)
    most_new = start.new_tokens if start else min(NEW_TOKENS, prompt_tokens)
    room = model.config.context_length - max(prompt_tokens, most_new)
    runs, skipped = list[Throughput](), list[str]()
    twins = {model.backend.name: model}
    if offers_card() and "triton" not in twins and (chosen := model.on("auto")).backend.name == "triton":
        twins["triton"] = chosen
    for name in dict.fromkeys([*twins, *usable_backends()]):
        if name == "reference" and runs and model.file.size > REFERENCE_BYTES:
            skipped.append(name)
            continue
        deadline, twin, last = time.perf_counter() + seconds, twins.get(name) or model.on(name), None
        new_tokens = min(REFERENCE_TOKENS, most_new) if name == "reference" else most_new
        for depth in sorted({min(depth, room) for depth in depths} or {0}):
            if last and time.perf_counter() + expected_seconds(last, depth) > deadline:
                skipped.append(f"{name} at depth {depth}")
                continue
            timed = start and (start.backend, start.depth) == (name, depth)
            last = start if start and timed else time_rounds(twin, prompt_tokens, new_tokens, depth, repeats)
            runs.append(last)
    bandwidths = {
        name: (twins[name].backend if name in twins else make_backend(name)).bandwidth()
        for name in {run.backend for run in runs}
    }
    return DepthCurves(
        [run if run is start else replace(run, bandwidth=bandwidths[run.backend]) for run in runs], skipped
    )


def expected_seconds(run: Throughput, depth: int) -> float:
    rounds = len(run.speeds.decode)
    prefill = (depth + rounds * run.prompt_tokens) / run.prefill_tokens_per_second
    return prefill + rounds * run.new_tokens / run.decode_tokens_per_second
