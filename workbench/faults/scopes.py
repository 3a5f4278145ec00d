"""Confines a fault to one layer, or to the tensors of some types."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from workbench.engine.parts import Parts
from workbench.errors import WorkbenchError

PHASES = ("decode", "prefill")
LAYER_SETTINGS = ("activation", "norm_eps")  # the fields of a config that each layer can have its own value of


class NotApplicable(WorkbenchError):
    """This model lacks what the fault would break."""


def layer_scopes(parts: Parts) -> list[str]:
    return [f"blk.{layer}" for layer in range(parts.config.num_layers)]


def matrix_types(parts: Parts) -> list[str]:
    return sorted({tensor.quant.name for tensor in parts.tensors.values() if tensor.shape[1:]})


def confined(apply: Callable[[Parts], Parts], parts: Parts, scope: str, fault: str, variants: Sequence[str]) -> Parts:
    """Makes the fault, and keeps what it did within the scope: "blk.7", "Q5_0" or "Q4_K+Q6_K"."""
    types, prefix = scope.upper().split("+"), f"{scope}."
    in_layer = scope in layer_scopes(parts)
    if not (in_layer or set(types) <= {tensor.quant.name for tensor in parts.tensors.values()}):
        choices = [*variants, *PHASES, *matrix_types(parts), f"blk.0 to blk.{parts.config.num_layers - 1}"]
        raise NotApplicable(f"This model has no scope {scope!r} for {fault}. It has {', '.join(choices)}.")

    spared = {name: t for name, t in parts.tensors.items() if not (name.startswith(prefix) or t.quant.name in types)}
    faulty = apply(replace(parts, spared=frozenset(spared)))
    changed = {name: t for name, t in faulty.tensors.items() if name in parts.tensors or name.startswith(prefix)}
    kept = replace(parts, tensors=changed | spared)
    if in_layer:
        kept = with_layer_of(kept, faulty, int(scope.removeprefix("blk.")))
    if kept == parts:
        raise NotApplicable(f"The fault {fault} changes nothing in {scope}.")
    return kept


def with_layer_of(parts: Parts, faulty: Parts, layer: int) -> Parts:
    """Takes over one layer's settings and hooks."""
    specs, spec = list(parts.config.layer_specs), faulty.config.layer_specs[layer]
    before, after = vars(parts.config), vars(faulty.config)
    own = [(name, after[name]) for name in LAYER_SETTINGS if after[name] != before[name]]
    specs[layer] = replace(spec, own_settings=(*spec.own_settings, *own))
    hooks = [hook for hook in faulty.hooks[len(parts.hooks) :] if hook[0].startswith(f"blk.{layer}.")]
    return replace(parts.with_config(layer_specs=tuple(specs)), hooks=(*parts.hooks, *hooks))
