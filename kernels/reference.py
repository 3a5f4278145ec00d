"""The back-end interface, and its exact float32 implementation in PyTorch.

The other back ends subclass this one and override what they do faster, so each kernel has its plain twin here.
Activations are contiguous float32 [tokens, features], with heads side by side.
"""

from __future__ import annotations

import copy
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from workbench.kernels.quantized import Quant, QuantizedTensor

Activation = Literal["gelu", "silu", "clamped_swiglu"]
SWIGLU_ALPHA, SWIGLU_LIMIT = 1.702, 7.0  # of the clamped form; no key holds them
KV = tuple[Tensor, Tensor]  # the keys and the values of new tokens
BATCH = 16  # sequences that decode together
CACHE_MULTIPLE = 32  # a cache's slot count is a multiple of this

FLOAT_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", torch.float32: "float32"}  # coarsest first


class Matrix(NamedTuple):
    """A weight matrix, ready for one back end. `packed` is None where that back end has no kernel for its type."""

    tensor: QuantizedTensor
    packed: Any = None


class CosSin(NamedTuple):
    """The RoPE rotation of each token in a step."""

    table: Tensor  # [tokens, 2, pairs]: cosines, then sines. Features past 2 * pairs in a head do not turn.
    interleaved: bool  # pair j is (2j, 2j + 1), and otherwise (j, j + pairs)

    def of(self, rows: slice) -> CosSin:
        return CosSin(self.table[rows], self.interleaved)


class Scoring(NamedTuple):
    """How one layer turns queries and keys into attention scores."""

    head_dim: int
    scale: float
    softcap: float | None
    window: int | None  # a query sees this many positions, its own included
    sinks: Tensor | None = None  # [heads]: a further score in each head's softmax, which brings no value


class Decay(NamedTuple):
    """How fast each head of a recurrence forgets."""

    rate: Tensor  # [heads], negative
    bias: Tensor  # [heads]


class KVCache(NamedTuple):
    """Keys and values as [kv_heads, slots, features]. Position p lives in slot p % slots.

    A back end may pad the features, and may order each run of CACHE_MULTIPLE slots as it likes.
    """

    keys: Tensor
    values: Tensor


class Backend:
    """Subclass this or another back end, override an operation, and give an instance to `load`."""

    name = "reference"  # a subclass that gives none takes its own name
    precision = "float32"  # its coarsest arithmetic, as `compare` names it
    blocks_only = "int8"  # a precision that it takes up only for quantized weights
    on_gpu = False  # whether it has kernels of its own on a card
    is_precise = False  # see `precise`
    tuned: frozenset[Quant] = frozenset()  # the types that `pack` takes
    most_per_expert: float = 0  # tokens on average, up to which a `chooser` beats running the experts one by one
    forked = False  # OpenMP's threads do not survive a fork, and a child that asks for them waits for ever

    def __init_subclass__(cls) -> None:
        cls.name = vars(cls).get("name", cls.__name__)

    def __init__(self, device: torch.device | str = "cpu", threads: int | None = None) -> None:
        self.device, self._threads = torch.device(device), threads or torch.get_num_threads()
        self._packed: WeakKeyDictionary[QuantizedTensor, Any] = WeakKeyDictionary()

    @property
    def threads(self) -> int:
        return 1 if Backend.forked else self._threads

    @contextmanager
    def own_threads(self) -> Iterator[None]:
        """PyTorch has one thread count for the whole process, so it is ours only while we compute."""
        if (before := torch.get_num_threads()) == self.threads:
            yield
            return
        torch.set_num_threads(self.threads)
        try:
            yield
        finally:
            torch.set_num_threads(before)

    def describe(self) -> str:
        return f"{self.name} on {self.device}"

    def precise(self) -> Self:
        """A twin that shares the packed weights, and gives up speed to compute in float32."""
        if self.is_precise or self.precision == "float32":
            return self
        twin = copy.copy(self)
        twin.is_precise = True
        return twin

    def sparing(self) -> Self:
        """A twin that packs no more weights for good, and reads any others a slice at a time for each product."""
        return self

    def _overrides(self, stock: type[Backend], *operations: str) -> bool:
        """Whether a subclass has its own kernel for one of these, which no shortcut may then pass by."""
        return any(getattr(type(self), name) is not getattr(stock, name) for name in operations)

    def matrix(self, tensor: QuantizedTensor) -> Matrix:
        """Packs a tensor once, however many models share it."""
        if tensor.quant in self.tuned and tensor not in self._packed:
            self._packed[tensor] = self.pack(tensor)
        return Matrix(tensor, self._packed.get(tensor))

    def table(self, tensor: QuantizedTensor) -> Matrix:
        """Returns a matrix that is only for `embed`. On a CPU it stays in the file, where few rows are ever read."""
        return Matrix(tensor) if self.device.type == "cpu" else self.matrix(tensor)

    def chooser(self, stack: QuantizedTensor) -> Callable[[Tensor], Matrix] | None:
        """Returns a function from each token's expert to a matrix for `linear`, if this back end can multiply so."""
        return None

    def pack(self, tensor: QuantizedTensor) -> Any:
        return None

    def floats(self, tensor: QuantizedTensor) -> Tensor:
        return torch.from_numpy(tensor.values()).to(self.device)

    def new_cache(self, kv_heads: int, slots: int, head_dim: int, *, exact: bool) -> KVCache:
        """An empty cache. Unless it must be `exact`, a back end may keep it in 16 bits."""
        return KVCache(*torch.zeros(2, kv_heads, slots, head_dim, device=self.device))

    def embed(self, table: Matrix, ids: Tensor) -> Tensor:
        return self.floats(table.tensor.take(ids.cpu().numpy()))

    def linear(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        """x @ matrix.T for up to three matrices."""
        return [torch.cat([x @ self.floats(part).T for part in matrix.tensor.slices()], dim=1) for matrix in matrices]

    def gate(self, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        """Returns act(gate) * up."""
        if activation == "clamped_swiglu":
            gate, up = gate.clamp(max=SWIGLU_LIMIT), up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)
            return gate * torch.sigmoid(SWIGLU_ALPHA * gate) * (up + 1)
        return (functional.gelu(gate, approximate="tanh") if activation == "gelu" else functional.silu(gate)) * up

    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix, activation: Activation) -> Tensor:
        gates, ups = self.linear(x, gate, up)
        return self.gate(gates, ups, activation)

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Returns x / rms(x) * weight, over each run of len(weight) features: a whole row, or each head."""
        runs = x.view(-1, len(weight))
        return (runs * torch.rsqrt(runs.square().mean(-1, keepdim=True) + eps) * weight).view_as(x)

    def add_norm(
        self, x: Tensor, branch: Tensor, branch_weight: Tensor | None, weight: Tensor, eps: float
    ) -> tuple[Tensor, Tensor]:
        """Adds a branch to the residual stream, after its post-norm if any. Returns the sum and its norm."""
        x = x + (branch if branch_weight is None else self.rms_norm(branch, branch_weight, eps))
        return x, self.rms_norm(x, weight, eps)

    def rotate(self, x: Tensor, cos_sin: CosSin, head_dim: int) -> Tensor:
        cos, sin = cos_sin.table[:, None].unbind(2)
        pairs = cos.shape[-1]
        first, second = (slice(0, pairs), slice(pairs, 2 * pairs))
        if cos_sin.interleaved:
            first, second = (slice(0, 2 * pairs, 2), slice(1, 2 * pairs, 2))
        heads = x.view(len(x), -1, head_dim)
        rotated = heads.clone()
        rotated[..., first] = heads[..., first] * cos - heads[..., second] * sin
        rotated[..., second] = heads[..., first] * sin + heads[..., second] * cos
        return rotated.view_as(x)

    def attend(
        self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, cache: KVCache, start: Tensor, scoring: Scoring
    ) -> Tensor:
        """Causal attention for the tokens of one sequence from position `start`, an int64 tensor of one element.

        Rotates q and k if there is `cos_sin`, in which case it may overwrite them, and adds k and v to the cache.
        Without `kv`, another layer has put these tokens there. Returns the heads, in the shape of q.
        """
        size, (kv_heads, slots, _), tokens = scoring.head_dim, cache.keys.shape, len(q)
        end = int(start) + tokens
        new = torch.arange(end - tokens, end, device=q.device)
        seen = torch.arange(max(0, end - tokens + 1 - (scoring.window or end)), end, device=q.device)
        if cos_sin is not None:
            q = self.rotate(q, cos_sin, size)
        if kv is not None:
            k = kv[0] if cos_sin is None else self.rotate(kv[0], cos_sin, size)
            cache.keys[:, new % slots] = k.view(tokens, kv_heads, size).transpose(0, 1)
            cache.values[:, new % slots] = kv[1].view(tokens, kv_heads, size).transpose(0, 1)

        scores = torch.einsum("tkgd,ksd->kgts", q.view(tokens, kv_heads, -1, size), cache.keys[:, seen % slots])
        scores = scores * scoring.scale
        if scoring.softcap:
            scores = scoring.softcap * torch.tanh(scores / scoring.softcap)
        age = new[:, None] - seen
        scores = scores.masked_fill((age < 0) | (age >= (scoring.window or end)), -torch.inf)
        if scoring.sinks is not None:
            scores = torch.cat([scores, scoring.sinks.view(kv_heads, -1, 1, 1).expand(-1, -1, tokens, 1)], -1)
        probs = scores.softmax(-1)[..., : len(seen)]
        return torch.einsum("kgts,ksd->tkgd", probs, cache.values[:, seen % slots]).reshape(tokens, -1).contiguous()

    def attend_many(
        self, q: Tensor, kv: KV | None, cos_sin: CosSin | None, runs: Sequence[tuple[KVCache, slice]],
        positions: Tensor, scoring: Scoring,
    ) -> Tensor:  # fmt: skip
        """As `attend`, where each run of rows has its own cache. `positions` has one for every row."""
        heads = torch.empty_like(q)
        for cache, rows in runs:
            own_kv, own_cos_sin = kv and (kv[0][rows], kv[1][rows]), cos_sin and cos_sin.of(rows)
            heads[rows] = self.attend(q[rows], own_kv, own_cos_sin, cache, positions[rows][:1], scoring)
        return heads

    def convolve(self, x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
        """Returns each feature's convolution over time. `weight` is [taps, features], the oldest tap first.

        `history` holds the taps - 1 rows before x, and is moved on to the last rows of x.
        """
        rows = torch.cat([history, x])
        history.copy_(rows[len(x) :])
        return (rows.unfold(0, len(weight), 1).transpose(1, 2) * weight).sum(1).contiguous()

    def causal_conv(self, x: Tensor, weight: Tensor, history: Tensor) -> Tensor:
        return functional.silu(self.convolve(x, weight, history))

    def delta_rule(
        self, q: Tensor, k: Tensor, v: Tensor, alpha: Tensor, beta: Tensor, decay: Decay, state: Tensor
    ) -> Tensor:
        """The gated delta rule. Moves `state`, [heads, key_dim, value_dim], on by each token, and returns the heads.

            state *= exp(rate * softplus(alpha + bias))
            state += outer(k, sigmoid(beta) * (v - k @ state))
            out = q @ state / sqrt(key_dim)

        q and k may have fewer heads than v. Head h then takes their head h % key_heads, as a GGUF orders them.
        """
        heads, key_dim, _ = state.shape
        q, k = (x.repeat(1, heads * key_dim // x.shape[1]).view(len(x), heads, 1, key_dim) for x in (q, k))
        kept = torch.exp(decay.rate * functional.softplus(alpha + decay.bias))[..., None, None]
        strength, values, outs = torch.sigmoid(beta)[..., None, None], v.view(len(v), heads, 1, -1), []
        for t in range(len(v)):
            state *= kept[t]
            state += k[t].mT * (strength[t] * (values[t] - k[t] @ state))
            outs.append(q[t] @ state)
        return torch.stack(outs).view_as(v) * key_dim**-0.5

    def capture(self, step: Callable[[], Tensor], state: Sequence[Tensor]) -> Callable[[], Tensor]:
        """Returns a faster way to repeat `step`, whose inputs are tensors that change in place.

        It may try `step` out, and then puts back the `state` that a second run would not simply write again.
        """
        return step

    def synchronize(self) -> None:
        """Waits until the device has done all that it was given."""

    def read_through(self, data: Tensor) -> None:
        data.sum()

    def bandwidth(self) -> float:
        """The best read rate, in bytes a second, of many passes over an array far larger than any cache."""
        if self.device.type == "cpu":
            data = torch.from_numpy(np.ones(1 << 26, np.float32))  # NumPy's has huge pages, as packed weights do
        else:
            data = torch.ones(1 << 29, device=self.device)
        seconds = []
        for _ in range(32):
            began = time.perf_counter()
            with self.own_threads():
                self.read_through(data)
            self.synchronize()
            seconds.append(time.perf_counter() - began)
        return data.nbytes / min(seconds)


def after_fork() -> None:
    Backend.forked = True
    torch.set_num_threads(1)


os.register_at_fork(after_in_child=after_fork)
