"""One verdict from those of several tools. The front door and the report both go by this."""

from collections.abc import Sequence

from workbench.display.document import Part, Passage, Span, command_line
from workbench.result import Advice, Conclusion, Outcome, Verdict, result

# A damaged file fails most checks, so the verdict goes to the tool or notebook that comes nearest to the cause.
NEAREST_THE_CAUSE = (
    "doctor", "port", "compare", "check", "blame", "validation", "quants", "a suspicion", "norms", "gibberish",
    "throughput",
)  # fmt: skip


def distance(conclusion: Conclusion) -> tuple[bool, int]:
    """A tool that names the cause comes before any that only finds something wrong."""
    advice = conclusion.advice or Advice("", "")
    return not advice.named, NEAREST_THE_CAUSE.index(conclusion.tool if advice.certain else "a suspicion")


@result
class Ruling(Verdict):
    file: str
    _conclusions: Sequence[Conclusion]

    @property
    def _nearest(self) -> Conclusion | None:
        return min((each for each in self._conclusions if each.outcome is Outcome.FAIL), key=distance, default=None)

    @property
    def _found(self) -> bool:
        return self._advice() is not None

    def _advice(self) -> Advice | None:
        return nearest.advice if (nearest := self._nearest) is not None else None

    @property
    def cause(self) -> str:
        return advice.cause if (advice := self._advice()) else ""

    @property
    def faults(self) -> list[str]:
        return list(advice.faults) if (advice := self._advice()) else []

    @property
    def remedy(self) -> str:
        return advice.remedy if (advice := self._advice()) else ""

    @property
    def command(self) -> str:
        return command_line(advice.command) if (advice := self._advice()) else ""

    def _document(self) -> Sequence[Part]:
        remedy = self.remedy and f"What to do: {self.remedy}"
        what_to_do = Passage(remedy, [Span(self.command)]) if self.command else remedy
        return [self.cause and f"Cause: {self.cause}", what_to_do, *super()._document()]
