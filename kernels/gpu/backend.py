"""The `triton` back end: kernels that dequantize as they multiply. No operation here waits for the GPU."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor
from triton.runtime.errors import OutOfResources, PTXASError

from workbench.kernels.gpu import norm, recurrence
from workbench.kernels.gpu.attention import decode_attention, prefill_attention, rotate_and_store
from workbench.kernels.gpu.card import check_card
from workbench.kernels.gpu.dequantize import embed
from workbench.kernels.gpu.gate import gate as apply_gate
from workbench.kernels.gpu.matmul import matmul
from workbench.kernels.gpu.matvec import matvec
from workbench.kernels.gpu.planes import PACKABLE, PANEL_ROWS, Planes, lay_out, repack
from workbench.kernels.gpu.tiles import INTERPRETER_TILES, Tiles, load_tiles
from workbench.kernels.quantized import QuantizedTensor
from workbench.kernels.reference import BATCH, KV, Activation, Backend, CosSin, Decay, KVCache, Matrix, Scoring

MATVEC_TOKENS = 4  # up to this many tokens, each reads the weights for itself, in float32
TOO_LARGE = OutOfResources, PTXASError  # for this card's shared memory or registers
T = TypeVar("T")


@dataclass(frozen=True)
class CapturedGraph:
    graph: torch.cuda.CUDAGraph
    out: Tensor
    step: Callable[[], Tensor]  # the graph holds only addresses, and this keeps alive what lies at them

    def __call__(self) -> Tensor:
        self.graph.replay()
        return self.out.clone()  # the next replay overwrites it


class TritonBackend(Backend):
    name = "triton"
    precision = blocks_only = "bfloat16"
    tuned, most_per_expert = PACKABLE, MATVEC_TOKENS

    def __init__(
        self, device: torch.device | str | None = None, threads: int | None = None, tiles: Tiles | None = None
    ) -> None:
        super().__init__(device or ("cuda" if torch.cuda.is_available() else "cpu"), threads)
        self.on_gpu = self.device.type == "cuda"
        if self.on_gpu:
            check_card(self.device)
        self.card = torch.cuda.get_device_name(self.device) if self.on_gpu else None
        self.tiles = tiles or (load_tiles(self.card) if self.card else INTERPRETER_TILES)
        self._saved_tiles = self.on_gpu and tiles is None and self.tiles != Tiles()

    def _tiled(self, launcher: Callable[..., T], *arguments: Any) -> T:
        """Saved sizes were found on one model's types and shapes. With others, a kernel may not fit the card."""
        try:
            return launcher(*arguments, self.tiles)
        except TOO_LARGE:
            if not self._saved_tiles:
                raise
        warnings.warn("The saved tile sizes are too large for this model, so it takes the defaults.", stacklevel=1)
        self.tiles, self._saved_tiles = Tiles(), False
        return launcher(*arguments, self.tiles)

    def describe(self) -> str:
        return f"{self.name} ({self.card or 'interpreter'})"

    def pack(self, tensor: QuantizedTensor) -> Planes:
        return repack(tensor, self.device)

    def chooser(self, stack: QuantizedTensor) -> Callable[[Tensor], Matrix] | None:
        rows = stack.shape[-2]
        own_kernels = self._overrides(TritonBackend, "pack", "linear", "gated_linear")
        if stack.quant not in self.tuned or rows % PANEL_ROWS or own_kernels:
            return None
        data, layout = self.matrix(stack).packed.data, lay_out(stack.quant, rows, stack.columns)
        for expert, panels in zip(stack.matrices, data.split(rows // PANEL_ROWS), strict=True):
            self._packed[expert] = Planes(panels, layout)  # or each would be packed again when it runs alone
        return lambda chosen: Matrix(stack, Planes(data, layout, chosen))

    def new_cache(self, kv_heads: int, slots: int, head_dim: int, *, exact: bool) -> KVCache:
        dtype = torch.float32 if exact or self.is_precise else torch.bfloat16  # float16 lacks the range
        return KVCache(*torch.zeros(2, kv_heads, slots, head_dim, dtype=dtype, device=self.device))

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return super().embed(table, ids) if table.packed is None else embed(table.packed, ids, self.tiles)

    def _multiply(self, x: Tensor, packed: list[Planes], activation: Activation | None = None) -> Sequence[Tensor]:
        if len(x) <= MATVEC_TOKENS or packed[0].chosen is not None:
            return self._tiled(matvec, x, packed, activation)
        return self._tiled(matmul, x, packed, activation, self.is_precise)

    def linear(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        packed = [matrix.packed for matrix in matrices if matrix.packed]
        fused, plain = iter(self._multiply(x, packed) if packed else ()), super().linear
        return [next(fused) if matrix.packed else plain(x, matrix)[0] for matrix in matrices]

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return apply_gate(gate, up, activation, self.tiles)

    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix, activation: Activation) -> Tensor:
        if gate.packed is None or up.packed is None:
            return super().gated_linear(x, gate, up, activation)
        return self._multiply(x, [gate.packed, up.packed], activation)[0]

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        return norm.add_norm(x, None, None, weight, eps, self.tiles)[1]

    def add_norm(
        self, x: Tensor, branch: Tensor, branch_weight: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        return norm.add_norm(x, branch, branch_weight, weight, eps, self.tiles)

    def attend(
        self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, cache: KVCache, start: Tensor, scoring: Scoring
    ) -> Tensor:
        if len(q) == 1:
            return self._tiled(decode_attention, q, kv, cos_sin, [cache], start, scoring)
        q = rotate_and_store(q, kv, cos_sin, cache, start, self.tiles)
        return self._tiled(prefill_attention, q, cache, start, scoring)

    def attend_many(
        self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, runs: Sequence[tuple[KVCache, slice]],
        positions: Tensor, scoring: Scoring,
    ) -> Tensor:  # fmt: skip
        if len(q) == len(runs) <= BATCH and not self._overrides(TritonBackend, "attend"):
            return self._tiled(decode_attention, q, kv, cos_sin, [cache for cache, _ in runs], positions, scoring)
        return super().attend_many(q, kv, cos_sin, runs, positions, scoring)

    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
        return recurrence.causal_conv(x, weight, history, self.tiles)

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor, decay: Decay, state: Tensor
    ) -> Tensor:
        return recurrence.delta_rule(q, k, v, alpha, beta, decay, state, self.tiles)

    def capture(self, step: Callable[[], Tensor], state: Sequence[Tensor]) -> Callable[[], Tensor]:
        """Records the step's launches as a CUDA graph, which replays them all for the price of one."""
        if not self.on_gpu:
            return step
        before = [x.clone() for x in state]
        step()  # kernels compile and load on their first launch, which must not happen while recording
        for x, saved in zip(state, before, strict=True):
            x.copy_(saved)
        graph = torch.cuda.CUDAGraph()
        with (
            torch.cuda.device(self.device),
            torch.cuda.graph(graph, stream=torch.cuda.Stream(), capture_error_mode="thread_local"),
        ):
            out = step()
        return CapturedGraph(graph, out, step)

    def synchronize(self) -> None:
        if self.on_gpu:
            torch.cuda.synchronize(self.device)
