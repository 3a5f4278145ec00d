"""Tokens a second, with the ceiling that memory sets: at one depth of the context, or at several on each back end."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import median
from typing import Annotated, Any

import numpy as np
from more_itertools import consume

from workbench.arguments import Count, PathLike, Positive, Within, as_path, public
from workbench.display.document import Part, Row, Table, cell
from workbench.engine.cache import Cache, check_fits
from workbench.engine.generation import greedy
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.kernels.reference import BATCH
from workbench.kernels.select import make_backend, offers_card, usable_backends
from workbench.measure.llama_bench import LlamaBench, Round, own_peak
from workbench.model import Model, as_model
from workbench.numerics import statistics
from workbench.numerics.statistics import Estimate
from workbench.progress import progress
from workbench.result import Result, result

PROMPT_TOKENS, NEW_TOKENS = 64, 16  # of a short run
REFERENCE_TOKENS = 2  # that back end dequantizes every weight for each, so more would only take longer
REFERENCE_BYTES = 400e6  # and it takes many seconds a token on a larger file


@dataclass(frozen=True)
class Speeds:
    """One program's tokens a second in each round."""

    prefill: list[float]
    decode: list[float]
    batch: list[float]  # of all its sequences together, if one was timed
    peak_memory: int  # resident bytes of the whole process, mapped pages included

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Speeds":
        prefill, decode, batch, memory = map(list, zip(*rounds, strict=True))
        return cls(prefill, decode, list(filter(None, batch)), max(memory))

    @property
    def phases(self) -> dict[str, list[float]]:
        return {"prefill": self.prefill, "decode": self.decode} | ({"batch": self.batch} if self.batch else {})

    def row(self) -> Row:
        row: dict[str, Any] = {}
        for phase, rates in self.phases.items():
            half_range = (max(rates) - min(rates)) / 2
            row |= {f"{phase} tok/s": median(rates), f"{phase} spread": f"±{half_range / median(rates):.0%}"}
        return row | {"peak MB": round(self.peak_memory / 1e6) or None}


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> Estimate:
    """Round by round, so that a change of load falls on both alike."""
    return statistics.median([a / b for a, b in zip(ours, theirs, strict=True)])


def ratio_row(what: str, found: Estimate) -> Row:
    if not math.isfinite(found.high):
        return {"ratio": what, "median": f"{found.value:.2f}", "95% interval": "", "shows": "too few rounds to tell"}
    shows = "faster" if found.low > 1 else "slower" if found.high < 1 else "no clear difference"
    interval = f"{found.low:.2f} to {found.high:.2f}"
    return {"ratio": what, "median": f"{found.value:.2f}", "95% interval": interval, "shows": shows}


@result
class Throughput(Result):
    model: str
    backend: str
    device: str
    threads: int
    prompt_tokens: int
    new_tokens: int
    depth: int
    speeds: Speeds
    bytes_per_token: int  # the weights and the cache that one decoding step reads
    cache_bytes: int
    bandwidth: float = math.nan  # bytes a second, measured
    peer: Speeds | None = None
    peer_name: str = "llama.cpp"
    batch: int | None = None  # sequences
    _derived = (
        "prefill_tokens_per_second", "decode_tokens_per_second", "bandwidth_share", "ratios", "prefill_ratio",
        "decode_ratio", "batch_gain",
    )  # fmt: skip

    @property
    def ratios(self) -> dict[str, Estimate]:
        """To the peer, by phase."""
        theirs = self.peer.phases if self.peer else {}
        return {phase: ratio(self.speeds.phases[phase], rates) for phase, rates in theirs.items()}

    @property
    def prefill_ratio(self) -> float | None:
        return self.ratios["prefill"].value if self.peer else None

    @property
    def decode_ratio(self) -> float | None:
        return self.ratios["decode"].value if self.peer else None

    @property
    def batch_gain(self) -> Estimate | None:
        """A batch's tokens a second, over one sequence's."""
        return ratio(self.speeds.batch, self.speeds.decode) if self.batch else None

    @property
    def prefill_tokens_per_second(self) -> float:
        return median(self.speeds.prefill)

    @property
    def decode_tokens_per_second(self) -> float:
        return median(self.speeds.decode)

    @property
    def bandwidth_share(self) -> float:
        return self.decode_tokens_per_second * self.bytes_per_token / self.bandwidth

    @property
    def summary(self) -> str:
        against = f"; {self.prefill_ratio:.2f} and {self.decode_ratio:.2f} times {self.peer_name}" if self.peer else ""
        return (
            f"Prefill {cell(self.prefill_tokens_per_second)} and decode {cell(self.decode_tokens_per_second)} tokens a "
            f"second for {self.model} on {self.device}{against}"
        )

    def programs(self) -> dict[str, Speeds]:
        return {self.backend: self.speeds} | ({self.peer_name: self.peer} if self.peer else {})

    def plot(self) -> Any:
        from workbench.display.measure_plots import speed_bars

        return speed_bars({name: speeds.phases for name, speeds in self.programs().items()})

    def _rows(self) -> Sequence[Row]:
        sizes = {"cache MB": self.cache_bytes / 1e6, "MB read per token": self.bytes_per_token / 1e6}
        rows = list[Row]()
        for name, speeds in self.programs().items():
            share = f"{median(speeds.decode) * self.bytes_per_token / self.bandwidth:.1%}"
            rows.append({"program": name, "depth": self.depth, **speeds.row(), **sizes, "share of bandwidth": share})
        return rows

    def _parts(self) -> Sequence[Part]:
        method = (
            f"Medians of {len(self.speeds.decode)} rounds, each a prefill of {self.prompt_tokens} tokens and "
            f"a decode of {self.new_tokens}{f', alone and in a batch of {self.batch}' if self.batch else ''}. "
            f"Memory was read at {self.bandwidth / 1e9:.1f} GB/s at best."
        )
        ratios = [ratio_row(f"{phase}, to {self.peer_name}", found) for phase, found in self.ratios.items()]
        ratios += [ratio_row("batch, to one sequence", gain)] if (gain := self.batch_gain) else []
        return [Table("Speeds", self._rows()), Table("Ratios", ratios) if ratios else "", method]


def weight_bytes_per_token(model: Model) -> int:
    """Returns the size of all of them, but for the experts that are not chosen and tables that are only looked up."""
    tensors, experts = model.parts.tensors, model.config.mixture
    looked_up = ["per_layer_token_embd.weight", *(["token_embd.weight"] if "output.weight" in tensors else [])]
    return sum(
        tensor.data.size * experts.used // experts.count if experts and "_exps." in name else tensor.data.size
        for name, tensor in tensors.items()
        if name not in looked_up
    )


def state_bytes(cache: Cache) -> int:
    return sum(x.nbytes for state in cache.states.values() for x in state)


def cache_bytes_per_token(cache: Cache, length: int) -> int:
    read = state_bytes(cache)
    for layer, spec in cache.config.attention.items():
        keys = cache.kv[layer if spec.kv_layer is None else spec.kv_layer].keys
        read += 2 * keys[:, 0].nbytes * min(length, spec.window or length)
    return read


def time_decoding(model: Model, caches: Sequence[Cache], tokens: Sequence[Sequence[int]]) -> float:
    """`tokens` has each step's. The time includes a greedy choice, and on a CPU the recording of the first step."""
    step, at_depth = model.decoder.stepper(*caches), [cache.save() for cache in caches]
    for timed in [tokens] if model.backend.device.type == "cpu" else [tokens[:1], tokens]:  # a card captures a graph
        began = time.perf_counter()
        for each in timed:
            consume(map(greedy, step(*each)))
        seconds = time.perf_counter() - began
        consume(map(Cache.restore, caches, at_depth))
    return len(caches) * len(tokens) / seconds


def time_round(model: Model, cache: Cache, prompt_tokens: int, new_tokens: int, batch: int | None) -> Round:
    """As llama-bench does it: random tokens, and each phase from the same depth."""
    decoder, at_depth = model.decoder, cache.save()
    prompt, began = random_ids(model, prompt_tokens), time.perf_counter()
    decoder.logits(decoder.prefill([(cache, prompt)]))
    model.backend.synchronize()
    prefill = prompt_tokens / (time.perf_counter() - began)
    cache.restore(at_depth)
    decode, peak = time_decoding(model, [cache], random_ids(model, new_tokens, 1)), own_peak()
    forks = [cache.fork() for _ in range(batch or 0)]
    return Round(prefill, decode, batch and time_decoding(model, forks, random_ids(model, new_tokens, batch)), peak)


def random_ids(model: Model, *shape: int) -> list:
    return np.random.default_rng(0).integers(model.config.vocab_size, size=shape).tolist()


def time_rounds(
    model: Model, prompt_tokens: int, new_tokens: int, depth: int, repeats: int, peer: LlamaBench | None = None,
    batch: int | None = None,
) -> Throughput:  # fmt: skip
    """All but the bandwidth, whose test array would count in the peak memory of any later run."""
    backend, length = model.backend, depth + max(prompt_tokens, new_tokens)
    check_fits(length, model.config)
    cache = model.decoder.new_cache(length)
    cache.reserve(length)
    if depth:
        model.decoder.prefill([(cache, random_ids(model, depth))])
    time_round(model, cache, prompt_tokens if backend.device.type != "cpu" else min(8, prompt_tokens), 1, batch)
    ours, theirs = [], []
    for _ in progress(range(repeats), "Timing"):
        ours.append(time_round(model, cache, prompt_tokens, new_tokens, batch))
        if peer:
            theirs.append(peer.time_round(model.file.paths[0], prompt_tokens, new_tokens, backend.threads))
    read = weight_bytes_per_token(model) + cache_bytes_per_token(cache, depth + math.ceil(new_tokens / 2))
    held = sum(2 * kv.keys.nbytes for kv in cache.kv.values()) + state_bytes(cache)
    about = model.name, backend.name, backend.describe(), backend.threads
    timed = Throughput(*about, prompt_tokens, new_tokens, depth, Speeds.of(ours), read, held, batch=batch)
    return replace(timed, peer=Speeds.of(theirs), peer_name=peer.name) if peer else timed


def decode_speed(model: Model) -> float:
    return time_rounds(model, 1, min(NEW_TOKENS, model.config.context_length), 0, 3).decode_tokens_per_second


@public
def benchmark(
    model: Model | Source = DEFAULT_SOURCE,
    prompt_tokens: Positive = 256,
    new_tokens: Positive = 64,
    *,
    depth: Count = 0,
    repeats: Positive = 3,
    against: PathLike | None = None,
    batch: Annotated[int, Within(2, BATCH)] | None = None,
) -> Throughput:
    """Times prefill and decode with `depth` tokens in the cache, and the decoding of a `batch` of sequences.

    `against` is a llama-bench to take turns with. From six `repeats` on, each ratio has an interval.
    """
    peer = LlamaBench(as_path(against), depth, batch) if against else None
    model = as_model(model)
    timed = time_rounds(model, prompt_tokens, new_tokens, depth, repeats, peer, batch)
    return replace(timed, bandwidth=model.backend.bandwidth())


@result
class DepthCurves(Result):
    runs: list[Throughput]
    skipped: list[str]

    @property
    def summary(self) -> str:
        depths, backends = sorted({run.depth for run in self.runs}), dict.fromkeys(run.backend for run in self.runs)
        return f"{self.runs[0].model} on {' and '.join(backends)}, with up to {depths[-1]:,} tokens in the context"

    def plot(self) -> Any:
        from workbench.display.measure_plots import speed_curves

        return speed_curves([run.to_dict() for run in self.runs])

    def _rows(self) -> Sequence[Row]:
        return [row for run in self.runs for row in run._rows()]

    def _parts(self) -> Sequence[Part]:
        skipped = f"Not timed, to save time: {', '.join(self.skipped)}." if self.skipped else ""
        return [Table("Runs", self._rows(), folded=True), skipped]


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
    backends = [twins[name].backend if name in twins else make_backend(name) for name in {run.backend for run in runs}]
    bandwidths = {backend.name: backend.bandwidth() for backend in backends}
    runs = [run if run is start else replace(run, bandwidth=bandwidths[run.backend]) for run in runs]
    return DepthCurves(runs, skipped)


def expected_seconds(run: Throughput, depth: int) -> float:
    rounds = len(run.speeds.decode)
    prefill = (depth + rounds * run.prompt_tokens) / run.prefill_tokens_per_second
    return prefill + rounds * run.new_tokens / run.decode_tokens_per_second
