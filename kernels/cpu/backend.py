"""The `cpu` back end: integer dot products on quantized blocks, in C. The kernels are in native/."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Self, get_args

import numpy as np
import torch
from torch import Tensor, from_numpy

from workbench.kernels.cpu import _native
from workbench.kernels.cpu.recording import call, recorded
from workbench.kernels.quantized import CODEBOOKS, FLOATS, Quant, QuantizedTensor, grid_ranks
from workbench.kernels.reference import KV, Activation, Backend, CosSin, Decay, KVCache, Matrix, Scoring

ACTIVATIONS = get_args(Activation)  # in the order of kernels.h
SLAB_BYTES = 64 << 20
PACK_BYTES = 16 << 20  # how much of the file is resident at once while packing


def round_up(count: int, step: int) -> int:
    return -(-count // step) * step


class CpuBackend(Backend):
    name, precision = "cpu", "int8"
    tuned = frozenset(Quant[name] for name in _native.TYPES)

    def __init__(
        self, device: torch.device | str = "cpu", threads: int | None = None, instruction_set: str | None = None
    ) -> None:
        super().__init__(device, threads)
        self.isa = _native.INSTRUCTION_SETS.index(instruction_set) if instruction_set else 0
        self._slab = np.empty(0, np.uint8)

    def describe(self) -> str:
        threads = f"{self.threads} thread{'s' if self.threads > 1 else ''}"
        return f"{self.name} ({_native.INSTRUCTION_SETS[self.isa]}, {threads})"

    def precise(self) -> Self:
        twin = super().precise()
        if twin is not self:
            twin._slab = np.empty(0, np.uint8)  # or both would hand out the same bytes
        return twin

    def _allocate(self, size: int) -> np.ndarray:
        """Bytes on a cache line's boundary. NumPy asks for huge pages for a slab, but not for a small matrix."""
        if size > len(self._slab):
            slab = np.empty(max(size, SLAB_BYTES) + 64, np.uint8)
            self._slab = slab[-slab.ctypes.data % 64 :]
        taken, self._slab = self._slab[:size], self._slab[round_up(size, 64) :]
        return taken

    def _blocks(self, tensor: QuantizedTensor) -> np.ndarray:
        """The bytes that panels are made of: the file's own, but for a codebook type."""
        if tensor.quant not in CODEBOOKS:
            return tensor.data
        kind, grid = _native.TYPES.index(tensor.quant.name), grid_ranks(tensor.quant)
        return np.frombuffer(_native.recoded(self.isa, self.threads, kind, tensor.data, grid), np.uint8)

    def pack(self, tensor: QuantizedTensor) -> tuple[np.ndarray, int, int, int]:
        kind, stride = _native.TYPES.index(tensor.quant.name), self._blocks(tensor.view(0, 1)).nbytes
        panels = self._allocate(round_up(tensor.rows, _native.ROW_MULTIPLE) * stride)
        rows = round_up(1 + PACK_BYTES // stride, _native.ROW_MULTIPLE)
        for index, part in enumerate(tensor.slices(rows)):
            target = panels[index * rows * stride : (index + 1) * rows * stride]
            _native.pack(self.isa, self.threads, self._blocks(part), (target, kind, part.rows, part.columns))
            part.release()
        return panels, kind, tensor.rows, tensor.columns

    def new_cache(self, kv_heads: int, slots: int, head_dim: int, *, exact: bool) -> KVCache:
        shape = (2, kv_heads, slots, round_up(head_dim, _native.CACHE_MULTIPLE))
        return KVCache(*from_numpy(np.zeros(shape, np.float32 if exact or self.is_precise else np.float16)))

    def _run(self, kernel: Callable[..., None], *arguments: object) -> None:
        call(kernel, self.isa, self.threads, *arguments)

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        out, rows = np.empty((len(ids), table.tensor.columns), np.float32), ids.numpy()
        if table.packed is None:
            call(lambda: np.copyto(out, table.tensor.take(rows).values()))
        else:
            self._run(_native.read_rows, table.packed, rows, out)
        return from_numpy(out)

    def _multiply_once(self, x: np.ndarray, packed: list[tuple[np.ndarray, int, int, int]]) -> list[np.ndarray]:
        outs = [np.empty((len(x), rows), np.float32) for _, _, rows, _ in packed]
        self._run(_native.multiply, x, len(x), packed, outs)
        return outs

    def _multiply(self, x: np.ndarray, packed: list[tuple[np.ndarray, int, int, int]]) -> list[np.ndarray]:
        """A precise twin multiplies twice: by x rounded to 8 bits, and by what that rounding lost. That keeps 15."""
        if not self.is_precise or all(Quant[_native.TYPES[kind]] in FLOATS for _, kind, _, _ in packed):
            return self._multiply_once(x, packed)
        groups = x.reshape(-1, 32)
        with np.errstate(all="ignore"):  # a faulty model may overflow
            step = np.maximum(from_numpy(abs(groups)).amax(1, keepdim=True).numpy(), 1e-30) / 127
            coarse = np.rint(groups / step) * step
            both = self._multiply_once(np.concatenate([coarse, groups - coarse]).reshape(2 * len(x), -1), packed)
            return [out[: len(x)] + out[len(x) :] for out in both]

    def linear(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        packed = [matrix.packed for matrix in matrices]
        if None not in packed:
            return [from_numpy(out) for out in self._multiply(x.numpy(), packed)]
        return [(CpuBackend if matrix.packed else Backend).linear(self, x, matrix)[0] for matrix in matrices]

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        out = np.empty(gate.shape, np.float32)
        self._run(_native.gate, gate.numpy(), up.numpy(), out, ACTIVATIONS.index(activation))
        return from_numpy(out)

    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix, activation: Activation) -> Tensor:
        if gate.packed is None or up.packed is None:
            return super().gated_linear(x, gate, up, activation)
        gates, ups = self._multiply(x.numpy(), [gate.packed, up.packed])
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

    def attend(
        self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, cache: KVCache, start: Tensor, scoring: Scoring
    ) -> Tensor:
        queries, keys = q.numpy(), cache.keys.numpy()
        out, position = np.empty_like(queries), start.numpy().reshape(())  # a replay reads it anew
        k, v = (bytearray(), b"") if kv is None else (kv[0].numpy(), kv[1].numpy())
        table, interleaved = (b"", False) if cos_sin is None else (cos_sin.table.numpy(), cos_sin.interleaved)
        self._run(
            _native.attend, queries, k, v, out, table, interleaved,
            keys, cache.values.numpy(), keys.shape, keys.itemsize == 2,
            len(queries), scoring.head_dim, position, scoring.window or 0, scoring.scale, scoring.softcap or 0.0,
            b"" if scoring.sinks is None else scoring.sinks.numpy(),
        )  # fmt: skip
        return from_numpy(out)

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
        if self.is_precise or type(self) is not CpuBackend:  # these may compute in ways that a recording cannot see
            return step
        replay, threads = recorded(step), self.threads

        def run() -> Tensor:
            with self.own_threads():
                return replay() if self.threads == threads else step()  # they differ after a fork

        return run

    def read_through(self, data: Tensor) -> None:
        _native.sweep(self.isa, self.threads, data.numpy())
