"""Weights that stay on disk. Each is read for the operation that needs it, and then let go.

A `Deferred` passes for a float32 tensor, so transformers renames, splits and fuses it as it would any other. An
operation that only rearranges values is noted, and done on the stored type each time that the result is read.
"""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from workbench.errors import Unsupported
from workbench.kernels.quantized import SLICE_WEIGHTS, Quant, QuantizedTensor

Reader = Callable[[], Tensor]
Recall = Callable[[Reader], Tensor]  # calls a reader, unless that was done just now
aten, CPU = torch.ops.aten, torch.device("cpu")
COPYING = {aten.cat, aten.stack, aten.clone, aten.index, aten.index_select, aten._unsafe_view}
MAPPED_BY_SLICE = 1 << 27  # weights. A larger matrix is mapped anew for each slice, so that its pages do not pile up.
KEPT_COPIES = 4  # a layer's fused experts and their halves, which are asked for one expert at a time


def new_recall() -> Recall:
    return lru_cache(KEPT_COPIES)(lambda read: read())


class Deferred(Tensor):
    layout_: Tensor  # on the meta device
    stored: Reader  # gives its values, in any type of float
    recall: Recall
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, layout: Tensor, stored: Reader, recall: Recall) -> Self:
        self = Tensor._make_wrapper_subclass(cls, layout.shape, layout.stride(), dtype=torch.float32, device=CPU)
        self.layout_, self.stored, self.recall = layout, stored, recall
        return self

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred({list(self.shape)})"

    def numpy(self, **_: Any) -> np.ndarray:
        return self.stored().float().numpy()

    def data_ptr(self) -> int:
        """Tied weights are known by having the same."""
        return id(self.stored)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kind, kwargs, first = func.overloadpacket, kwargs or {}, args[0]
        if func._schema.is_mutable and isinstance(first, Deferred):
            raise Unsupported("This model changes its weights as it runs. Load it yourself, and give that model.")
        if kind is aten.detach:
            return Deferred(first.layout_, first.stored, first.recall)
        sources = first if isinstance(first, list) else [first]
        if (func.is_view or kind in COPYING) and all(isinstance(each, Deferred) for each in sources):
            return rearranged(func, args, kwargs, sources[0].recall)
        # The embedding and the head can be larger than any layer, so neither is ever in float32 whole.
        if kind is aten.embedding and isinstance(first, Deferred):
            return func(first.stored(), *args[1:], **kwargs).float()
        if func is aten.mm.default and not isinstance(first, Deferred):
            parts = args[1].stored().split(max(1, SLICE_WEIGHTS // first.shape[1]), 1)
            return torch.cat([first @ part.float() for part in parts], 1)
        args, kwargs = tree_map_only(Deferred, lambda x: x.stored().float(), (args, kwargs))
        return func(*args, **kwargs)


def rearranged(func: Any, args: Any, kwargs: Any, recall: Recall) -> Deferred | list[Deferred]:
    def read() -> Any:
        return func(*tree_map_only(Deferred, lambda x: x.stored(), args), **kwargs)

    def read_part(index: int) -> Tensor:
        return read()[index]

    layouts = tree_map_only(Tensor, lambda x: x.layout_ if isinstance(x, Deferred) else x.to("meta"), args)
    layout = func(*layouts, **kwargs)
    if isinstance(layout, Tensor):
        return Deferred(layout, read if func.is_view else partial(recall, read), recall)
    return [Deferred(part, partial(read_part, index), recall) for index, part in enumerate(layout)]


class DeferredRows(QuantizedTensor):
    """Some rows of a Deferred, as an F32 tensor of a GGUF. Only those that are read become float32."""

    matrix: Reader  # all its rows
    first: int

    def __init__(self, shape: Sequence[int], matrix: Reader, first: int = 0) -> None:
        vars(self).update(quant=Quant.F32, shape=tuple(shape), matrix=matrix, first=first)

    @property
    def data(self) -> np.ndarray:
        return self.matrix()[self.first : self.first + self.rows].float().contiguous().numpy().view(np.uint8)

    def take(self, rows: np.ndarray) -> QuantizedTensor:
        return QuantizedTensor.of(self.matrix()[self.first + torch.as_tensor(rows)].float().numpy())

    def view(self, start: int, stop: int) -> QuantizedTensor:
        return DeferredRows((min(stop, self.rows) - start, self.columns), self.matrix, self.first + start)


def as_gguf_tensor(weight: Tensor) -> QuantizedTensor:
    """Returns it as F32. One that is deferred stays so."""
    if not isinstance(weight, Deferred):
        return QuantizedTensor.of(weight.detach().float().cpu().numpy())
    if weight.ndim == 2 and weight.numel() > MAPPED_BY_SLICE:
        return DeferredRows(weight.shape, weight.stored)
    rows = math.prod(weight.shape[:-1])
    return DeferredRows(weight.shape, partial(weight.recall, lambda: weight.stored().reshape(rows, -1)))
