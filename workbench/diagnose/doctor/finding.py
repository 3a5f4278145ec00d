"""Something wrong with a file, and the edit that would mend it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from workbench.kernels.quantized import QuantizedTensor

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")


@dataclass(frozen=True)
class Edit:
    """New values for keys and tensors. None removes one."""

    description: str
    keys: Mapping[str, Any] = field(default_factory=dict)
    tensors: Mapping[str, QuantizedTensor | None] = field(default_factory=dict)


def set_key(key: str, value: Any) -> Edit:
    return Edit(f"Set {key} to {value}.", {key: value})


@dataclass(frozen=True)
class Finding:
    severity: Severity
    subject: str  # a tensor, a key or a token
    message: str
    _edit: Edit | None = field(default=None, repr=False, compare=False)
    perplexity_before: float | None = None  # of the probe, where a run of the model decided
    perplexity_after: float | None = None

    def __str__(self) -> str:
        return f"{self.severity.capitalize()} in {self.subject}: {self.message}"
