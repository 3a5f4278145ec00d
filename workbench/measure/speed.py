"""Tokens a second, with the ceiling that memory sets."""

import math
import statistics
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.arguments import Count, PathLike, Positive, as_path, public
from workbench.display.document import Part, Row, Table, cell
from workbench.display.progress import progress
from workbench.engine.cache import Cache, check_fits
from workbench.engine.generation import greedy
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.measure.llama_bench import Peer, Round, find_peer, own_peak, run_round
from workbench.model import Model, as_model
from workbench.result import Result, result


@dataclass(frozen=True)
class Speeds:
    """One program's tokens a second in each round."""

    prefill: list[float]
    decode: list[float]
    peak_memory: int  # resident bytes of the whole process, mapped pages included

    @classmethod
    def of(cls, rounds: Sequence[Round]) -> "Speeds":
        prefill, decode, memory = map(list, zip(*rounds, strict=True))
        return cls(prefill, decode, max(memory))

    def row(self) -> Row:
        row: dict[str, Any] = {}
        for phase, rates in ("prefill", self.prefill), ("decode", self.decode):
            row |= {f"{phase} tok/s": statistics.median(rates), f"{phase} spread": f"±{spread(rates):.0%}"}
        return row | {"peak MB": round(self.peak_memory / 1e6) or None}


def spread(rates: Sequence[float]) -> float:
    """Half the range, as a share of the median."""
    return (max(rates) - min(rates)) / 2 / statistics.median(rates)


def ratio(ours: Sequence[float], theirs: Sequence[float]) -> float:
    """Round by round, so that a change in the machine's load falls on both alike."""
    return statistics.median(a / b for a, b in zip(ours, theirs, strict=True))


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
    peer: Speeds | None
    bytes_per_token: int  # the weights and the cache that one decoding step reads
    cache_bytes: int
    bandwidth: float  # bytes a second, measured
    peer_name: str = "llama.cpp"
    _derived = (
        "prefill_tokens_per_second",
        "decode_tokens_per_second",
        "bandwidth_share",
        "prefill_ratio",
        "decode_ratio",
    )

    @property
    def prefill_tokens_per_second(self) -> float:
        return statistics.median(self.speeds.prefill)

    @property
    def decode_tokens_per_second(self) -> float:
        return statistics.median(self.speeds.decode)

    @property
    def bandwidth_share(self) -> float:
        return self.decode_tokens_per_second * self.bytes_per_token / self.bandwidth

    @property
    def prefill_ratio(self) -> float | None:
        return ratio(self.speeds.prefill, self.peer.prefill) if self.peer else None

    @property
    def decode_ratio(self) -> float | None:
        return ratio(self.speeds.decode, self.peer.decode) if self.peer else None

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
        from workbench.display.speed_plots import speed_bars

        return speed_bars({name: (speeds.prefill, speeds.decode) for name, speeds in self.programs().items()})

    def _rows(self) -> Sequence[Row]:
        return [
            {"program": name, "depth": self.depth, **speeds.row(), "cache MB": self.cache_bytes / 1e6,
             "MB read per token": self.bytes_per_token / 1e6,
             "share of bandwidth": f"{statistics.median(speeds.decode) * self.bytes_per_token / self.bandwidth:.1%}"}
            for name, speeds in self.programs().items()
        ]  # fmt: skip

    def _parts(self) -> Sequence[Part]:
        method = (
            f"Medians of {len(self.speeds.decode)} rounds, each a prefill of {self.prompt_tokens} tokens and "
            f"a decode of {self.new_tokens}. Memory was read at {self.bandwidth / 1e9:.1f} GB/s at best."
        )
        return [Table("Speeds", self._rows()), method]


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


def time_round(model: Model, cache: Cache, prompt: list[int], new: list[int]) -> Round:
    """As llama-bench does it: random tokens, and both phases from the same depth. Decoding includes a greedy choice."""
    decoder, at_depth = model.decoder, cache.save()
    began = time.perf_counter()
    decoder.logits(decoder.prefill([(cache, prompt)]))
    model.backend.synchronize()
    prefill = len(prompt) / (time.perf_counter() - began)
    cache.restore(at_depth)
    step = decoder.stepper(cache)
    if model.backend.device.type != "cpu":  # the first step captures a graph
        step(new[0])
        cache.restore(at_depth)
    began = time.perf_counter()
    for token in new:
        greedy(step(token)[0])
    decode = len(new) / (time.perf_counter() - began)
    cache.restore(at_depth)
    return Round(prefill, decode, own_peak())


def time_rounds(
    model: Model, prompt_tokens: int, new_tokens: int, depth: int, repeats: int, peer: Peer | None = None
) -> Throughput:
    """All but the bandwidth, whose test array would count in the peak memory of any later run."""
    backend, length = model.backend, depth + max(prompt_tokens, new_tokens)
    check_fits(length, model.config)
    ids = np.random.default_rng(0).integers(model.config.vocab_size, size=length).tolist()
    cache = model.decoder.new_cache(length)
    cache.reserve(length)
    if depth:
        model.decoder.prefill([(cache, ids[:depth])])
    time_round(model, cache, ids[: prompt_tokens if backend.device.type != "cpu" else min(8, prompt_tokens)], ids[:1])
    ours, theirs = [], []
    for _ in progress(range(repeats), "Timing"):
        ours.append(time_round(model, cache, ids[:prompt_tokens], ids[:new_tokens]))
        if peer:
            theirs.append(run_round(peer, model.file.paths[0], prompt_tokens, new_tokens, backend.threads))
    return Throughput(
        model.name, backend.name, backend.describe(), backend.threads, prompt_tokens, new_tokens, depth,
        Speeds.of(ours), Speeds.of(theirs) if theirs else None,
        bytes_per_token=weight_bytes_per_token(model) + cache_bytes_per_token(cache, depth + math.ceil(new_tokens / 2)),
        cache_bytes=sum(2 * kv.keys.nbytes for kv in cache.kv.values()) + state_bytes(cache),
        bandwidth=math.nan,
    )  # fmt: skip


@public
def benchmark(
    model: Model | Source = DEFAULT_SOURCE,
    prompt_tokens: Positive = 256,
    new_tokens: Positive = 64,
    *,
    depth: Count = 0,
    repeats: Positive = 3,
    against: PathLike | None = None,
) -> Throughput:
    """Times prefill and decode with `depth` tokens in the cache. `against` is a llama-bench to take turns with."""
    peer = find_peer(as_path(against), depth) if against else None
    model = as_model(model)
    timed = time_rounds(model, prompt_tokens, new_tokens, depth, repeats, peer)
    return replace(timed, bandwidth=model.backend.bandwidth(), peer_name=peer.name if peer else timed.peer_name)
