"""A porting mistake as a value, and how it is confined to a phase, a layer or the tensors of some types."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import NamedTuple

from workbench.arguments import public
from workbench.engine.parts import Parts
from workbench.errors import WorkbenchError
from workbench.files.families import ARCHITECTURES
from workbench.kernels.quantized import Quant

VLLM = "https://github.com/vllm-project/vllm/issues/"
LLAMA_CPP = "https://github.com/ggml-org/llama.cpp/issues/"
TRANSFORMERS = "https://github.com/huggingface/transformers/issues/"
GITHUB = "https://github.com/"


class FaultSpec(NamedTuple):
    """A fault as it is written: name[:value][@scope]."""

    fault: str
    value: float | str | None = None
    scope: str | None = None

    @classmethod
    def parse(cls, text: str) -> "FaultSpec":
        rest, at, scope = text.partition("@")
        name, colon, value = rest.partition(":")
        try:
            return cls(name, float(value), scope if at else None)
        except ValueError:
            return cls(name, value if colon else None, scope if at else None)

    @property
    def in_one_layer(self) -> bool:
        return str(self.scope).startswith("blk.")

    @property
    def layer(self) -> int | None:
        return int(str(self.scope).removeprefix("blk.")) if self.in_one_layer else None

    def __str__(self) -> str:
        value = "" if self.value is None else f":{self.value}" if isinstance(self.value, str) else f":{self.value:.10g}"
        return f"{self.fault}{value}{f'@{self.scope}' if self.scope else ''}"


@public
@dataclass(frozen=True, repr=False)
class Fault:
    """`apply` takes a model's Parts, and a number if the fault has a `default` one, and returns faulty Parts."""

    name: str
    mistake: str
    apply: Callable[..., Parts]
    _: KW_ONLY
    first_visible_at: str | None = None  # the kind of tap that differs first; None if only token ids or stopping do
    symptom: str = ""  # what it tends to look like; how much it harms a model varies
    fix: str = ""
    report: str = ""  # a link to a public report of this mistake
    families: tuple[str, ...] = ARCHITECTURES
    needs: tuple[str, Callable[[Parts], object]] | None = None  # what the model must have, in words and as a test
    default: Callable[[Parts], float] | None = None
    values: tuple[float | str, ...] = ()  # where a fit of the number starts, and any words that may stand for it
    whole: bool = False  # the number is an integer
    shown_by: str = "a longer or more varied sample"  # what to try if the samples could not have shown it
    stage: str | None = None  # if it is no fault of arithmetic: template, tokenizer, sampler or detokenizer
    phase: str | None = None  # prefill or decode, if it can only happen in that
    misreads: frozenset[Quant] = frozenset()  # the types of matrix that it garbles, which is slow to try
    variants: Mapping[str, Callable[..., Parts]] = field(default_factory=dict, hash=False)  # scopes of its own

    def __repr__(self) -> str:
        return f"Fault({self.name}: {self.mistake})"

    def why_not(self, parts: Parts, value: float | str | None = None) -> str | None:
        """Returns why this fault cannot apply to the model, or None. With a value of its own, it needs nothing."""
        if parts.config.architecture not in self.families:
            return f"it applies to {', '.join(self.families)}, and this model is {parts.config.architecture}"
        if value is None and self.needs and not self.needs[1](parts):
            return f"it needs {self.needs[0]}, which this model does not have"
        return None

    def check_value(self, value: float | str) -> None:
        if self.default is None:
            raise WorkbenchError(f"The fault {self.name} takes no value.")
        if isinstance(value, str):
            if value not in self.values:
                words = "".join(f" or {word}" for word in self.values if isinstance(word, str))
                raise WorkbenchError(f"The value of {self.name} must be a number{words}, not {value!r}.")
        elif self.whole:
            if not (float(value).is_integer() and 0 < abs(value) < 2**31):
                raise WorkbenchError(f"The value of {self.name} must be a whole number other than 0, not {value:g}.")
        elif not 0 < value < math.inf:
            raise WorkbenchError(f"The value of {self.name} must be positive and finite, not {value}.")

    def inject(self, parts: Parts, value: float | str | None = None, scope: str | None = None) -> Parts:
        if value is not None:
            self.check_value(value)
        if reason := self.why_not(parts, value):
            raise NotApplicable(f"The fault {self.name} cannot apply: {reason}.")
        if self.stage and scope is not None and scope not in self.variants:
            own = f"only {', '.join(self.variants)}" if self.variants else "none"
            raise WorkbenchError(f"The fault {self.name} is in the {self.stage}. As a scope it takes {own}.")
        phase = scope if scope in PHASES else self.phase
        if self.phase not in (None, phase):
            raise NotApplicable(f"The fault {self.name} can only happen in {self.phase}.")

        def apply(sound: Parts) -> Parts:
            change = self.variants.get(scope or "", self.apply)
            faulty = change(sound, value or self.default(sound)) if self.default else change(sound)
            if not isinstance(faulty, Parts):
                kind = type(faulty).__name__
                raise WorkbenchError(f"The `apply` of {self.name} must return the changed parts, not {kind}.")
            return faulty

        def commit(sound: Parts) -> Parts:
            if scope is None or scope in PHASES or scope in self.variants:
                return apply(sound)
            return confined(apply, sound, scope, self.name, list(self.variants))

        prefill, decode = replace(parts, decoding=None), parts.decoding
        if phase == "decode":
            return replace(prefill, decoding=commit(decode or prefill))
        return replace(commit(prefill), decoding=(decode or prefill) if phase else decode and commit(decode))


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
    faulty = apply(replace(parts, spared=parts.spared.union(spared)))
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
