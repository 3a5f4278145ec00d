"""Named places in the forward pass, where a trace records and a fault may interfere."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from torch import Tensor

from workbench.arguments import PathLike, public
from workbench.files.output import atomic, output_path

Hook = Callable[[Tensor], Tensor]
LAYER_TAPS = ("attn_norm", "q", "k", "v", "attn_heads", "attn_out", "ffn_norm", "ffn_act", "ffn_out", "out")
TRACE_FORMAT_KEY, TRACE_FORMAT = "format_version", 1
UNTRACED = "attn_query"  # the queries on their way into attention, after the tap `q`


def tap_names(layers: int) -> list[str]:
    """In the order of the forward pass."""
    return ["embed", *(f"blk.{layer}.{tap}" for layer in range(layers) for tap in LAYER_TAPS), "output_norm", "logits"]


def hook_points(layers: int) -> list[str]:
    return tap_names(layers) + [f"blk.{layer}.{UNTRACED}" for layer in range(layers)]


class Taps:
    """Applies hooks, then records if asked to. With neither to do, it is false and costs next to nothing."""

    def __init__(self, hooks: Iterable[tuple[str, Hook]], *, recording: bool = False) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        for name, hook in hooks:
            self.hooks.setdefault(name, []).append(hook)
        self.recording = recording
        self.records: dict[str, list[Tensor]] = {}

    def __bool__(self) -> bool:
        return self.recording or bool(self.hooks)

    def __call__(self, prefix: str, tap: str, x: Tensor) -> Tensor:
        if self.hooks:
            for hook in self.hooks.get(prefix + tap, ()):
                x = hook(x).to(x.dtype).expand_as(x).contiguous()
        if self.recording and tap != UNTRACED:
            self.records.setdefault(prefix + tap, []).append(x.to("cpu", copy=True))
        return x

    def trace(self, ids: list[int]) -> "Trace":
        return Trace(ids, {name: torch.cat(chunks) for name, chunks in self.records.items()})


@dataclass(frozen=True, repr=False, eq=False)
class Trace(Mapping[str, Tensor]):
    """From tap name to float32 [tokens, features]."""

    ids: list[int]
    _tensors: dict[str, Tensor]

    def __getitem__(self, tap: str) -> Tensor:
        return self._tensors[tap]

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    @public
    def save(self, path: PathLike) -> None:
        """Writes the taps, `ids` and the format's version, for `compare`: as .safetensors if so named, or else .npz."""
        target = output_path(path)
        arrays: dict[str, Any] = {tap: x.numpy() for tap, x in self.items()}
        arrays |= {"ids": np.array(self.ids), TRACE_FORMAT_KEY: np.array(TRACE_FORMAT)}
        with atomic(target) as stream:
            if target.suffix.lower() == ".safetensors":
                stream.write(safetensors.numpy.save(arrays))
            else:
                np.savez(stream, **arrays)

    def __repr__(self) -> str:
        return f"Trace({len(self)} taps, {len(self.ids)} tokens)"
