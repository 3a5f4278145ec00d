"""Something wrong with a file, and the edit that would mend it."""

from dataclasses import dataclass, field
from typing import Literal

from workbench.files.edit import Edit

Severity = Literal["error", "warning", "note"]
SEVERITIES = ("error", "warning", "note")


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
