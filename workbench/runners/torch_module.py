"""Any PyTorch module that takes ids as [1, tokens], gives logits, and holds a list of layers."""

import re
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from workbench.errors import WorkbenchError, is_full
from workbench.kernels.quantized import FLOATS, Quant
from workbench.kernels.reference import FLOAT_TYPES
from workbench.runners.function import described
from workbench.runners.layers import Rounding, Settle, tensors_in, walk_layers
from workbench.runners.rounding import coarsest, coarsest_type, in_llama_cpp
from workbench.runners.runner import Activations, Can, Options, Runner, as_rows
from workbench.runners.shelf import place_for_trace

# By their modules' names.
BRANCHES = {"attn": re.compile("attn|attention|mixer|mamba|^conv$"), "ffn": re.compile("mlp|ffn|feed_forward|moe")}
NORM = re.compile("norm|^ln")


def weights_in(layers: Iterable[Any]) -> int:
    return sum(weight.numel() for layer in layers if isinstance(layer, nn.Module) for weight in layer.parameters())


def is_stack(module: nn.Module) -> bool:
    return isinstance(module, nn.Sequential) and len(set(map(type, module))) == 1


def layers_of(module: Any) -> Iterable[Any]:
    """Returns the list of modules, within the text model, that holds the most weights."""
    body = module.get_decoder() if hasattr(module, "get_decoder") else module
    lists = (each for each in body.modules() if isinstance(each, nn.ModuleList) or is_stack(each))
    return max(lists, key=weights_in, default=())


def streams(given: Any) -> list[Tensor]:
    """Returns the first tensor of a module's arguments or results, and any others of its shape."""
    first, *others = tensors_in(given)
    return [first, *(x for x in others if x.shape == first.shape and x.is_floating_point() and x is not first)]


class Hooks(ExitStack):
    """Forward hooks that fill `taps`, until it is closed."""

    def __init__(self) -> None:
        super().__init__()
        self.taps = dict[str, Tensor]()

    def watch(self, module: nn.Module, then: Callable[..., Any]) -> None:
        """`then` is given the module, its arguments, its keyword arguments and its result."""
        self.enter_context(module.register_forward_hook(then, with_kwargs=True))

    def record(self, tap: str, module: nn.Module, *, of_input: bool = False) -> None:
        def keep(_: Any, args: Any, kwargs: Any, result: Any = None) -> None:
            self.taps[tap] = next(tensors_in([args, kwargs] if of_input else result)).clone()

        place = module.register_forward_pre_hook if of_input else module.register_forward_hook
        self.enter_context(place(keep, with_kwargs=True))

    def record_layer(self, prefix: str, layer: nn.Module) -> None:
        """A branch is tapped only where it plainly is one: it gets no residual, and a norm feeds it or follows it."""
        normed, unproven = list[Tensor](), dict[str, Tensor]()

        def keep_branch(branch: str, _: Any, args: Any, kwargs: Any, result: Any) -> None:
            given, *residual = streams([args, kwargs])
            if any(given is x for x in normed) and not residual:
                self.taps[f"{prefix}{branch}_norm"] = given.clone()
                self.taps[f"{prefix}{branch}_out"] = streams(result)[0].clone()
            elif not residual:
                unproven[f"{prefix}{branch}_out"] = streams(result)[0]

        def keep_normed(_: Any, args: Any, kwargs: Any, result: Any) -> None:
            given = next(tensors_in([args, kwargs]))
            self.taps |= {tap: x.clone() for tap, x in unproven.items() if x is given}
            normed.extend(tensors_in(result))

        def keep_stream(*call: Any) -> None:
            # Where the sum is fused with the next norm, a layer returns its branch and the residual apart.
            self.taps[f"{prefix}out"] = torch.stack(streams(call[-1])).sum(0)

        children = {name.lower(): child for name, child in layer.named_children()}
        for name in filter(NORM.search, list(children)):
            self.watch(children.pop(name), keep_normed)
        for branch, pattern in BRANCHES.items():
            if len(names := list(filter(pattern.search, children))) == 1:
                self.watch(children[names[0]], partial(keep_branch, branch))
        self.watch(layer, keep_stream)


class TorchModule(Runner):
    takes = "a PyTorch module that holds a list of layers, or the pair (module, layers)"
    can = Can.TRACE | Can.WALK | Can.LIVE

    def __init__(self, given: Any, options: Options) -> None:
        self.module, layers = given if isinstance(given, tuple) else (given, layers_of(given))
        self.layers, self.name = list(layers), f"{type(self.module).__name__} (torch)"
        self.precision = FLOAT_TYPES.get(next(self.module.parameters()).dtype, "float32")
        self.experts = any("expert" in name for name, _ in self.module.named_parameters())

    @staticmethod
    def recognizes(given: Any) -> bool:
        if isinstance(given, tuple) and len(given) == 2:
            return isinstance(given[0], nn.Module) and isinstance(given[1], Iterable) and bool(weights_in(given[1]))
        return isinstance(given, nn.Module) and bool(weights_in(layers_of(given)))

    def beside(self, other: Runner) -> None:
        """With no names for its weights, nobody knows whether they are a GGUF's or those that it was rounded from."""
        if other.model and not self.weights and (quant := coarsest_type(other.weights)) != Quant.F32:
            as_floats = coarsest(self.precision or "float32", in_llama_cpp(other.weights))
            self.precision = as_floats if quant in FLOATS else None

    def call(self, ids: Tensor) -> Any:
        return self.module(ids)

    def forward(self, *texts: list[int]) -> Tensor:
        """Returns the logits of texts of one length, from one pass with no dropout."""
        training = self.module.training
        try:
            with torch.no_grad():
                self.module.eval()
                result = self.call(torch.tensor(texts, device=next(self.module.parameters()).device))
            return next(tensors_in(getattr(result, "logits", result)))
        except Exception as error:  # the module is the user's, and may raise anything
            if isinstance(error, WorkbenchError) or is_full(error):
                raise
            shape = [len(texts), len(texts[0])]
            raise WorkbenchError(f"On ids of shape {shape}, {self.name} raised {described(error)}") from error
        finally:
            self.module.train(training)

    def place(self, hooks: Hooks) -> None:
        for index, layer in enumerate(self.layers):
            hooks.record_layer(f"blk.{index}.", layer)

    def trace(self, ids: list[int]) -> Activations:
        trace, hooks = place_for_trace(len(ids) * self.bytes_per_token), Hooks()

        def put_away(*_: Any) -> None:
            trace.update((tap, as_rows(x)) for tap, x in hooks.taps.items())
            hooks.taps.clear()

        with hooks:
            hooks.record("embed", self.layers[0], of_input=True)
            self.place(hooks)
            for layer in self.layers:
                hooks.watch(layer, put_away)
            hooks.taps["logits"] = self.forward(ids)
        put_away()
        return trace

    def walk(self, ids: list[int], widths: set[int], rounding: Rounding, settle: Settle) -> None:
        walk_layers(self.module, self.layers, partial(self.forward, ids), len(ids), widths, rounding, settle)
