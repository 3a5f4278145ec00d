"""A porting mistake, as a value."""

import math
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from workbench.arguments import public
from workbench.engine.parts import Parts
from workbench.errors import WorkbenchError
from workbench.files.families import ARCHITECTURES

VLLM = "https://github.com/vllm-project/vllm/issues/"
LLAMA_CPP = "https://github.com/ggml-org/llama.cpp/issues/"
TRANSFORMERS = "https://github.com/huggingface/transformers/issues/"
GITHUB = "https://github.com/"


class NotApplicable(WorkbenchError):
    """This model lacks what the fault would break."""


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
    values: tuple[float, ...] = ()  # where `blame` starts when it fits the number
    shown_by: str = "a longer or more varied sample"  # what to try if the samples could not have shown it

    def __repr__(self) -> str:
        return f"Fault({self.name}: {self.mistake})"

    def why_not(self, parts: Parts, value: float | None = None) -> str | None:
        """Returns why this fault cannot apply to the model, or None. With a value of its own, it needs nothing."""
        if parts.config.architecture not in self.families:
            return f"it applies to {', '.join(self.families)}, and this model is {parts.config.architecture}"
        if value is None and self.needs and not self.needs[1](parts):
            return f"it needs {self.needs[0]}, which this model does not have"
        return None

    def inject(self, parts: Parts, value: float | None = None) -> Parts:
        if value is not None and self.default is None:
            raise WorkbenchError(f"The fault {self.name} takes no value.")
        if value is not None and not 0 < value < math.inf:
            raise WorkbenchError(f"The value of {self.name} must be positive and finite, not {value}.")
        if reason := self.why_not(parts, value):
            raise NotApplicable(f"The fault {self.name} cannot apply: {reason}.")
        faulty = self.apply(parts, value or self.default(parts)) if self.default else self.apply(parts)
        if not isinstance(faulty, Parts):
            raise WorkbenchError(
                f"The `apply` of {self.name} must return the changed parts, not {type(faulty).__name__}."
            )
        return faulty
