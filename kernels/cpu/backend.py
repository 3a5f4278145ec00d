"""The `cpu` back end: integer dot products on quantized blocks, in C. The kernels are in native/."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self, get_args

import numpy as np
import torch
from torch import Tensor, from_numpy

from workbench.kernels.cpu import _native
from workbench.kernels.cpu.recording import call, recorded
from workbench.kernels.quantized import CODEBOOKS, FLOATS, Quant, QuantizedTensor, grid_ranks
from workbench.kernels.reference import KV, Activation, Backend, CosSin, Decay, KVCache, Matrix, Scoring

ACTIVATIONS = get_args(Activation)  # in the order of kernels.h
SLAB_BYTES = 64 << 20
LARGEST_REUSED = 31 << 20  # bytes; glibc's limit is 32 MB
PACK_BYTES = 16 << 20  # how much of the file is resident at once while packing


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


def aligned(size: int) -> np.ndarray:
    """Returns bytes that begin on a cache line's boundary."""
    data = np.empty(size + 64, np.uint8)
    return data[-data.ctypes.data % 64 :][:size]


def rows_at_once(tensor: QuantizedTensor) -> int:
    return round_up(1 + PACK_BYTES // tensor.data.shape[-1], _native.ROW_MULTIPLE)


class Panels(NamedTuple):
    """A matrix as native/panels.h lays it out, or a stack of them."""

    data: np.ndarray
    kind: int  # an index into _native.TYPES
    experts: int
    rows: int
    columns: int


class Chosen(NamedTuple):
    stack: Panels
    experts: Tensor  # the one that each token takes


class CpuBackend(Backend):
    name, precision = "cpu", "int8"
    tuned = frozenset(Quant[name] for name in _native.TYPES)
    most_per_expert = math.inf  # it sorts the tokens by expert itself
    holds_weights = True  # see `sparing`

    def __init__(
        self, device: torch.device | str = "cpu", threads: int | None = None, instruction_set: str | None = None
    ) -> None:
        super().__init__(device, threads)
        self.isa = _native.INSTRUCTION_SETS.index(instruction_set) if instruction_set else 0
        self._slab = np.empty(0, np.uint8)
        # glibc gives large blocks back to the system until it has seen one as large freed. Each layer of a prefill
        # would then fault its arrays in anew, which takes a tenth of the time.
        np.empty(LARGEST_REUSED, np.uint8)

    def describe(self) -> str:
        threads = f"{self.threads} thread{'s' if self.threads > 1 else ''}"
        return f"{self.name} ({_native.INSTRUCTION_SETS[self.isa]}, {threads})"

    def precise(self) -> Self:
        twin = super().precise()
        if twin is not self:
            twin._slab = np.empty(0, np.uint8)  # or both would hand out the same bytes
        return twin

    def _allocate(self, size: int) -> np.ndarray:
        """NumPy asks for huge pages for a slab, but not for a small matrix."""
        if size > len(self._slab):
            self._slab = aligned(max(size, SLAB_BYTES))
        taken, self._slab = self._slab[:size], self._slab[round_up(size, 64) :]
        return taken

    def sparing(self) -> Self:
        twin = copy.copy(self)
        twin.holds_weights = False
        return twin

    def matrix(self, tensor: QuantizedTensor) -> Matrix:
        return super().matrix(tensor) if self.holds_weights else Matrix(tensor, self._packed.get(tensor))

    def _blocks(self, tensor: QuantizedTensor, kind: int) -> np.ndarray:
        """The bytes that panels are made of: the file's own, but for a codebook type."""
        if tensor.quant not in CODEBOOKS:
            return tensor.data
        out = np.empty((tensor.rows, _native.packed_row_bytes(kind, tensor.columns)), np.uint8)
        _native.run(_native.recode_blocks(self.isa, self.threads, kind, tensor.data, grid_ranks(tensor.quant), out))
        return out

    def _panels(self, matrices: Sequence[QuantizedTensor], allocate: Callable[[int], np.ndarray]) -> Panels:
        kind, rows, columns = _native.TYPES.index(matrices[0].quant.name), matrices[0].rows, matrices[0].columns
        shape = len(matrices), round_up(rows, _native.ROW_MULTIPLE), _native.packed_row_bytes(kind, columns)
        data, at_once = allocate(math.prod(shape)).reshape(shape), rows_at_once(matrices[0])
        for matrix, panels in zip(matrices, data, strict=True):
            for index, part in enumerate(matrix.slices(at_once)):
                target = Panels(panels[index * at_once : (index + 1) * at_once], kind, 1, part.rows, columns)
                _native.run(_native.pack(self.isa, self.threads, self._blocks(part, kind), target))
                part.release()
        return Panels(data, kind, len(matrices), rows, columns)

    def pack(self, tensor: QuantizedTensor) -> Panels:
        return self._panels(tensor.matrices if tensor.shape[2:] else [tensor], self._allocate)

    def chooser(self, stack: QuantizedTensor) -> Callable[[Tensor], Matrix] | None:
        if self._overrides(CpuBackend, "pack", "linear", "gated_linear") or not (whole := self.matrix(stack).packed):
            return None
        for index, expert in enumerate(stack.matrices):  # or each would be packed again when it runs alone
            self._packed[expert] = whole._replace(data=whole.data[index], experts=1)
        return lambda chosen: Matrix(stack, Chosen(whole, chosen))

    def floats(self, tensor: QuantizedTensor) -> Tensor:
        if tensor.quant in FLOATS or tensor.quant not in self.tuned:
            return super().floats(tensor)
        out, panels = np.empty(tensor.shape, np.float32), self._panels([tensor], aligned)
        _native.run(_native.read_rows(self.isa, self.threads, panels, np.arange(tensor.rows), out))
        return from_numpy(out)

    def new_cache(self, kv_heads: int, slots: int, head_dim: int, *, exact: bool) -> KVCache:
        shape = (2, kv_heads, slots, round_up(head_dim, _native.CACHE_MULTIPLE))
        return KVCache(*from_numpy(np.zeros(shape, np.float32 if exact or self.is_precise else np.float16)))

    def _run(self, kernel: Callable[..., object], *arguments: object) -> None:
        call(kernel(self.isa, self.threads, *arguments))

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out, rows = np.empty((len(ids), table.tensor.columns), np.float32), ids.numpy()
        if table.packed is None:
            call(lambda: np.copyto(out, table.tensor.take(rows).values()))
        else:
            self._run(_native.read_rows, table.packed, rows, out)
        return from_numpy(out)

    def _multiply(self, x: Tensor, *packed: Any) -> tuple[np.ndarray, ...]:
        """Each is Panels, or each is Chosen. A precise twin multiplies in float32."""
        inputs, chosen = x.numpy(), None
        if isinstance(packed[0], Chosen):
            packed, chosen = tuple(each.stack for each in packed), packed[0].experts.numpy()
        outs = tuple([np.empty((len(inputs), panels.rows), np.float32) for panels in packed])
        self._run(_native.multiply, inputs, len(inputs), packed, outs, chosen, self.is_precise)
        return outs

    def _alone(self, x: Tensor, matrix: Matrix) -> Tensor:
        if matrix.packed:
            return from_numpy(self._multiply(x, matrix.packed)[0])
        if (tensor := matrix.tensor).quant not in self.tuned:
            return Backend.linear(self, x, matrix)[0]
        slices = (self._panels([part], aligned) for part in tensor.slices(rows_at_once(tensor)))
        return from_numpy(np.hstack([self._multiply(x, panels)[0] for panels in slices]))

    def linear(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        if all(packed := [matrix.packed for matrix in matrices]):
            return [from_numpy(out) for out in self._multiply(x, *packed)]
        return [self._alone(x, matrix) for matrix in matrices]

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = np.empty(gate.shape, np.float32)
        self._run(_native.gate, gate.numpy(), up.numpy(), out, ACTIVATIONS.index(activation))
        return from_numpy(out)

    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix, activation: Activation) -> Tensor:
        if gate.packed is None or up.packed is None:
            return super().gated_linear(x, gate, up, activation)
        gates, ups = self._multiply(x, gate.packed, up.packed)
        self._run(_native.gate, gates, ups, gates, ACTIVATIONS.index(activation))
        return from_numpy(gates)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        out = np.empty(x.shape, np.float32)
        self._run(_native.add_norm, x.numpy(), weight.numpy(), eps, out)
        return from_numpy(out)

    def add_norm(
        self, x: Tensor, branch: Tensor, branch_weight: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        residual = x.numpy()
        total, out = np.empty_like(residual), np.empty_like(residual)
        post = None if branch_weight is None else branch_weight.numpy()
        self._run(_native.add_norm, residual, weight.numpy(), eps, out, branch.numpy(), total, post)
        return from_numpy(total), from_numpy(out)

    def _attend(
        self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, runs: Sequence[tuple[KVCache, slice]],
        positions: Tensor, scoring: Scoring,
    ) -> Tensor:  # fmt: skip
        queries, caches = q.numpy(), []
        for cache, rows in runs:
            keys = cache.keys.numpy()
            caches.append((keys, cache.values.numpy(), keys.shape[1], keys.itemsize == 2, rows.stop - rows.start))
        k, v = (bytearray(), b"") if kv is None else (kv[0].numpy(), kv[1].numpy())
        table, interleaved = (b"", False) if cos_sin is None else (cos_sin.table.numpy(), cos_sin.interleaved)
        self._run(
            _native.attend, queries, k, v, out := np.empty_like(queries), table, interleaved, tuple(caches),
            positions.numpy(), len(queries), len(keys), scoring.head_dim, scoring.window or 0, scoring.scale,
            scoring.softcap or 0.0, b"" if scoring.sinks is None else scoring.sinks.numpy(),
        )  # fmt: skip
        return from_numpy(out)

    def attend(
        self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, cache: KVCache, start: Tensor, scoring: Scoring
    ) -> Tensor:
        return self._attend(q, kv, cos_sin, [(cache, slice(0, q.shape[0]))], start, scoring)

    def attend_many(
        self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, runs: Sequence[tuple[KVCache, slice]],
        positions: Tensor, scoring: Scoring,
    ) -> Tensor:  # fmt: skip
        attend = super().attend_many if self._overrides(CpuBackend, "attend") else self._attend
        return attend(q, kv, cos_sin, runs, positions, scoring)

    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
        out = np.empty(x.shape, np.float32)
        self._run(_native.causal_conv, x.numpy(), weight.numpy(), history.numpy(), out, *weight.shape)
        return from_numpy(out)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor, decay: Decay, state: Tensor
    ) -> Tensor:
        out = np.empty(v.shape, np.float32)
        self._run(
            _native.delta_rule, q.numpy(), k.numpy(), v.numpy(), alpha.numpy(), beta.numpy(),
            decay.rate.numpy(), decay.bias.numpy(), state.numpy(), out, len(v), state.shape,
        )  # fmt: skip
        return from_numpy(out)

    def capture(self, step: Callable[[], Tensor], state: Sequence[Tensor]) -> Callable[[], Tensor]:
        if type(self) is not CpuBackend or not self.holds_weights:  # these compute in ways that a recording cannot see
            return step
        replay, threads = recorded(step), self.threads

        def run() -> Tensor:
            with self.own_threads():
                return replay() if self.threads == threads else step()  # they differ after a fork

        return run

    def read_through(self, data: Tensor) -> None:
        self._run(_native.sweep, data.numpy())
