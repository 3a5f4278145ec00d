"""Named places in the forward pass, where a trace records and a fault may interfere."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from workbench.arguments import PathLike, public
from workbench.output import Kind, atomic, holds_array, output_path

Hook = Callable[[Tensor], Tensor]
LAYER_TAPS = ("attn_norm", "q", "k", "v", "attn_heads", "attn_out", "ffn_norm", "ffn_act", "ffn_out", "out")
TRACE_FORMAT_KEY, TRACE_FORMAT = "format_version", 1
TRACE = Kind("a trace that the workbench saved", holds_array(TRACE_FORMAT_KEY))
PRECISION_KEY = "precision"
# For hooks alone: the queries on their way into attention, and the heads on their way out, before any gate.
UNTRACED = QUERIES, RESULTS = "attn_query", "attn_result"


def tap_names(layers: int) -> list[str]:
    """In the order of the forward pass."""
    return ["embed", *(f"blk.{layer}.{tap}" for layer in range(layers) for tap in LAYER_TAPS), "output_norm", "logits"]


def layer_of(name: str) -> int | None:
    """Of a tap or a tensor."""
    return int(found[1]) if (found := re.match(r"blk\.(\d+)\.", name)) else None


def hook_points(layers: int) -> list[str]:
    return tap_names(layers) + [f"blk.{layer}.{point}" for layer in range(layers) for point in UNTRACED]


class ReachedError(Exception):
    """Ends a forward pass at a tap, whose values it holds."""


class Start(NamedTuple):
    """Where a pass begins, if not at the embedding."""

    layer: int
    inputs: Tensor  # of that layer, for the tokens in the order in which they are fed


class Taps:
    """Applies hooks, records so many `tokens`, and ends a pass at `until`. With nothing to do, it is false."""

    def __init__(
        self, hooks: Iterable[tuple[str, Hook]] = (), *, tokens: int = 0, until: str = "", start: Start | None = None
    ) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        for name, hook in hooks:
            self.hooks.setdefault(name, []).append(hook)
        self.tokens, self.until, self.start = tokens, until, start
        self.records: MutableMapping[str, Tensor] = {}
        self.filled = Counter[str]()
        self.inputs: dict[int, list[Tensor]] | None = None  # if it is to keep those of each layer, pass by pass

    def __bool__(self) -> bool:
        return bool(self.tokens or self.hooks or self.until)

    def __call__(self, prefix: str, tap: str, x: Tensor) -> Tensor:
        if self.hooks:
            for hook in self.hooks.get(prefix + tap, ()):
                x = hook(x).to(x.dtype).expand_as(x).contiguous()
        if self.tokens and tap not in UNTRACED:
            self.record(prefix + tap, x)
        if self.until and self.until == prefix + tap:
            raise ReachedError(x)
        return x

    def resumed(self, embedded: Tensor) -> tuple[int, Tensor]:
        """Returns the layer at which this pass begins, and its input."""
        if not (start := self.start):
            return 0, embedded
        self.start = start._replace(inputs=start.inputs[len(embedded) :])
        return start.layer, start.inputs[: len(embedded)]

    def record(self, name: str, x: Tensor) -> None:
        if name not in self.records:
            self.records[name] = torch.empty(self.tokens, x.shape[1])
        self.records[name][self.filled[name] : self.filled[name] + len(x)] = x
        self.filled[name] += len(x)


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Mapping[str, Tensor]):
    """From tap name to float32 [tokens, features]."""

    ids: list[int]
    _tensors: dict[str, Tensor]
    precision: str | None = None  # of the arithmetic, as `compare` names it

    def __getitem__(self, tap: str) -> Tensor:
        return self._tensors[tap]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @public
    def save(self, path: PathLike) -> None:
        """Writes the taps, `ids` and the format's version, for `compare`: as .safetensors if so named, or else .npz."""
        target = output_path(path, TRACE)
        arrays: dict[str, Any] = {tap: x.numpy() for tap, x in self.items()}
        arrays |= {"ids": np.array(self.ids), TRACE_FORMAT_KEY: np.array(TRACE_FORMAT)}
        if self.precision:  # as bytes, since safetensors holds no strings
            arrays[PRECISION_KEY] = np.frombuffer(self.precision.encode(), np.uint8)
        with atomic(target) as stream:
            if target.suffix.lower() == ".safetensors":
                stream.write(safetensors.numpy.save(arrays))
            else:
                np.savez(stream, **arrays)

    def __repr__(self) -> str:
        return f"Trace({len(self)} taps, {len(self.ids)} tokens)"
