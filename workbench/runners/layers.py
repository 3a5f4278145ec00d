"""Runs a PyTorch module a layer at a time, and records what each module and operation gives.

Each layer runs twice: as it is, and with the other runner's rounding simulated. Their difference is each value's noise.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from workbench.runners.llama_cpp.graph import by_token

PRODUCTS = {"linear", "matmul", "bmm", "addmm", "baddbmm", "grouped_mm", "einsum"}
REARRANGEMENTS = {
    "view", "reshape", "transpose", "permute", "contiguous", "to", "float", "type_as", "clone", "squeeze", "unsqueeze",
    "flatten", "unflatten", "dropout", "detach", "get",
}  # fmt: skip
ROUTING_TIE = 6.0  # a router's choice can go either way if two scores lie within so many times their noise


@dataclass(eq=False)
class Value:
    name: str
    rows: Tensor  # [tokens, features]
    noise: Tensor  # the relative error that rounding gives each token; infinite if it may change the token's experts
    is_module: bool = True  # a module's input or output, and not a step within one
    has_weights: bool = False  # the output of a module with weights of its own
    ancestors: int = 0  # a bit for each value of the stage that it was computed from
    total: float | None = None  # of all its elements, where `rows` has only some


class LayerTrace(NamedTuple):
    """The embedding, a layer or the head."""

    layer: int | None  # -1 for the embedding, None for the head
    values: list[Value]  # in order; the last is the stage's result


class Rounding(NamedTuple):
    error: float  # relative, of the input of each product
    in_blocks: bool = False  # and so the same for a token's small features as for its large ones


Settle = Callable[
    [LayerTrace], Tensor | None
]  # takes a stage, and may give the rows to go on from in place of its result


def tensors_in(given: Any) -> Iterator[Tensor]:
    if isinstance(given, Tensor):
        yield given
    elif isinstance(given, tuple | list | dict):
        for each in given.values() if isinstance(given, dict) else given:
            yield from tensors_in(each)


def with_first(given: Any, x: Tensor) -> Any:
    """Returns a module's arguments or results, with another tensor for the first."""
    first = next(tensors_in(given))
    if isinstance(given, dict):
        return {key: x if each is first else each for key, each in given.items()}
    return x if given is first else type(given)(x if each is first else each for each in given)


def is_weight(x: Tensor) -> bool:
    return isinstance(x, nn.Parameter) or isinstance(x._base, nn.Parameter)


@dataclass
class Tape:
    """The values of one run of one stage."""

    values: dict[Hashable, Value] = field(default_factory=dict)
    routes: list[tuple[Tensor, int]] = field(default_factory=list)  # each router's scores, and how many it takes
    counts: Counter[Hashable] = field(default_factory=Counter)
    lineage: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # a tensor's ancestors, itself included
    latest: WeakIdKeyDictionary = field(default_factory=WeakIdKeyDictionary)  # the value that a tensor holds


class Recorder(TorchFunctionMode):
    def __init__(self, tokens: int, widths: set[int], rounding: Rounding, settle: Settle) -> None:
        super().__init__()
        self.tokens, self.widths, self.rounding, self.settle = tokens, widths, rounding, settle
        self.exact, self.rounded, self.path = Tape(), Tape(), [""]
        self.simulating = self.paused = False
        self.random = torch.Generator().manual_seed(0)
        self.simulated: Tensor | None = None  # the last result of the run with rounding
        self.drift: Tensor | None = None  # what rounding has done to the stream since both runners last shared it
        self.routing_ties = torch.zeros(tokens, dtype=torch.bool)
        self.noise = torch.full([tokens], rounding.error)  # of the last value that was simulated
        self.finished = False  # with the layers

    @property
    def tape(self) -> Tape:
        return self.rounded if self.simulating else self.exact

    def jitter(self, x: Tensor) -> Tensor:
        size = x.square().mean(-1, keepdim=True).sqrt() if self.rounding.in_blocks else x
        return x + size * self.rounding.error * torch.randn(x.shape, generator=self.random).to(x)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = getattr(func, "__name__", "").strip("_"), kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        given, tape = list(tensors_in([args, kwargs])), self.tape
        if self.simulating and name in PRODUCTS:
            inputs = [place for place, each in enumerate(args) if isinstance(each, Tensor) and not is_weight(each)]
            args = [self.jitter(each) if place in inputs[:1] else each for place, each in enumerate(args)]
        result, ancestors = func(*args, **kwargs), 0
        for x in given:
            ancestors |= tape.lineage.get(x, 0)
        if name == "topk" and given[0].numel() // given[0].shape[-1] == self.tokens:
            tape.routes.append((given[0].reshape(self.tokens, -1).float().cpu(), result[0].shape[-1]))
        for x in given[:1] if name == "setitem" else tensors_in(result):
            tape.lineage[x] = ancestors
            if name not in REARRANGEMENTS and (name != "getitem" or x.numel() < given[0].numel()):
                self.keep(x, f"{self.path[-1] or 'model'} ({name})")
        return result

    def keep(self, x: Tensor, name: str, always: bool = False) -> Value | None:
        tape, width = self.tape, x.numel() // self.tokens
        if not (always or (self.tokens in x.shape and width in self.widths and x.is_floating_point())):
            return None
        rows = by_token(x.to("cpu", torch.float32, copy=True), self.tokens)
        value = tape.latest[x] = Value(name, rows, torch.empty(0), False, ancestors=tape.lineage.get(x, 0))
        tape.lineage[x] = value.ancestors | 1 << len(tape.values)
        tape.counts[name, width] += 1
        tape.values[name, width, tape.counts[name, width]] = value
        return value

    def quietly(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """Keeps a hook's own arithmetic off the tape."""

        def call(*arguments: Any) -> Any:
            paused, self.paused = self.paused, True
            try:
                return hook(*arguments)
            finally:
                self.paused = paused

        return call

    def name(self, x: Tensor | None, name: str, has_weights: bool = False) -> None:
        """Names a value after the first module that gives or takes it."""
        value = None if x is None else self.tape.latest.get(x) or self.keep(x, name)
        if value and not value.is_module:
            value.name, value.is_module, value.has_weights = name, True, has_weights

    def enter_module(self, name: str, module: nn.Module, args: Any, kwargs: Any) -> None:
        self.name(next(tensors_in([args, kwargs]), None), f"{name} (input)")
        self.path.append(name)

    def leave_module(self, module: nn.Module, args: Any, result: Any) -> None:
        self.name(next(tensors_in(result), None), self.path.pop(), any(True for _ in module.parameters(False)))

    def simulate(self, layer: int | None, module: nn.Module, args: Any, kwargs: Any) -> Any:
        """Before a layer, or a module of the head, runs it with rounding."""
        if layer is None and not self.finished:
            return None

        def given(x: Tensor) -> tuple[Any, Any]:
            return (with_first(args, x), kwargs) if args else (args, with_first(kwargs, x))

        x = next(tensors_in([args, kwargs]))
        if layer == 0:
            x = self.close(-1, x, "embed")
        drift = self.drift if self.drift is not None and self.drift.shape == x.shape else 0
        noisy_args, noisy_kwargs = given(x + drift)
        self.simulating, self.paused = True, False
        result = module.forward(*noisy_args, **noisy_kwargs)
        self.simulating, self.paused = False, True
        self.simulated = next(tensors_in(result))
        return given(x)

    def compare_runs(self, layer: int | None, name: str, last: bool, module: nn.Module, args: Any, result: Any) -> Any:
        if self.simulated is None:
            return None
        x = next(tensors_in(result))
        self.drift, self.simulated, self.finished = self.simulated - x, None, self.finished or last
        return None if layer is None else with_first(result, self.close(layer, x, name))

    def find_routing_ties(self) -> None:
        for (scores, count), (rounded, _) in zip(self.exact.routes, self.rounded.routes, strict=False):
            if count < scores.shape[1]:
                best = scores.topk(count + 1)
                noise = (rounded - scores).gather(1, best.indices).nan_to_num(0, 0, 0).square().mean(1).sqrt()
                self.routing_ties |= best.values[:, -2] - best.values[:, -1] < ROUTING_TIE * noise.clamp(
                    min=noise.median()
                )

    def close(self, layer: int | None, x: Tensor, name: str) -> Tensor:
        """Ends a stage whose result is `x`, and returns what to go on from."""
        result = self.keep(x, name, always=True)
        assert result
        result.is_module = True
        self.find_routing_ties()
        for key, value in self.exact.values.items():
            if twin := self.rounded.values.get(key):
                self.noise = relative(twin.rows - value.rows, value.rows)
            elif value is result and self.drift is not None and layer is not None:
                self.noise = relative(by_token(self.drift.float().cpu(), self.tokens), value.rows)
            value.noise = self.noise.masked_fill(self.routing_ties, math.inf)
        values, self.exact, self.rounded = list(self.exact.values.values()), Tape(), Tape()
        shared = self.settle(LayerTrace(layer, values))
        if shared is None:
            self.drift = self.jitter(x) - x if layer == -1 else self.drift
            return x
        self.drift, self.routing_ties, axis = None, torch.zeros_like(self.routing_ties), x.shape.index(self.tokens)
        return shared.view(x.movedim(axis, 0).shape).movedim(0, axis).to(x).contiguous()


def relative(difference: Tensor, rows: Tensor) -> Tensor:
    return (difference.norm(dim=1) / rows.norm(dim=1)).nan_to_num(0, 0, 0)


def walk_layers(
    model: nn.Module, layers: Sequence[nn.Module], forward: Callable[[], Tensor], tokens: int, widths: set[int],
    rounding: Rounding, settle: Settle,
) -> None:  # fmt: skip
    """Gives `settle` each stage in turn, with its values of these widths. Only one stage's are held at a time."""
    recorder = Recorder(tokens, widths, rounding, settle)
    within = {module for layer in layers for module in layer.modules()}
    with ExitStack() as undo:
        for name, module in list(model.named_modules())[1:]:
            before: list[Callable[..., Any]] = [partial(recorder.enter_module, name)]
            after: list[Callable[..., Any]] = [recorder.leave_module]
            if module in layers or not (module in within or any(True for _ in module.children())):
                layer = layers.index(module) if module in layers else None
                before.append(partial(recorder.simulate, layer))
                after.append(partial(recorder.compare_runs, layer, name, module is layers[-1]))
            for hook in before:
                undo.enter_context(module.register_forward_pre_hook(recorder.quietly(hook), with_kwargs=True))
            for hook in after:
                undo.enter_context(module.register_forward_hook(recorder.quietly(hook)))
        with recorder:
            logits = forward()
        recorder.close(None, logits, "logits")
