"""One verdict from those of several tools. The front door and the report both go by this."""

from collections.abc import Sequence
from dataclasses import replace

from workbench.diagnostics.blame.result import Blame
from workbench.diagnostics.check.result import Check
from workbench.diagnostics.compare.result import Comparison
from workbench.diagnostics.doctor.result import Checkup
from workbench.display.document import Part, Passage, Span, command_line, some
from workbench.faults.catalogue import faults_named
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


def advice_of(verdict: Verdict, same_file: bool = False) -> Advice | None:
    """A tool's advice, with its culprit in a few words. `same_file` says that a comparison was of one file."""
    if not (verdict._found and (advice := verdict._advice())):
        return None
    match verdict:
        case Checkup():
            subjects = [each.subject.partition(" (")[0] for each in verdict._faults if each.subject != "probe"]
            return replace(advice, culprit=some(subjects, 2) or "it cannot predict plain text", named=advice.certain)
        case Comparison():
            return of_comparison(verdict, advice, same_file)
        case Check():
            layer = "" if verdict.layer is None or verdict.faults else f", perhaps in layer {verdict.layer}"
            headline, culprit = (
                f"The engine differs from {verdict.source}",
                f"it fails the {verdict.stage} stage{layer}",
            )
            advice = replace(advice, headline=headline, culprit=culprit)
            return with_faults(advice, verdict.faults, f", at the {verdict.stage} stage")
        case Blame():
            advice = replace(advice, culprit="no known fault explains it", either=not verdict.faults)
            return with_faults(advice, verdict.faults)
    return advice


def of_comparison(comparison: Comparison, advice: Advice, same_file: bool) -> Advice:
    tensors = [each.name for each in comparison.weights if not each.explained]
    stored = list(dict.fromkeys([*tensors, *(each.setting for each in comparison.settings)]))
    if stored and not (same_file and comparison.faults):
        return replace(advice, culprit=some(stored, 2), named=True, either=not same_file)
    layer = "" if comparison.layer is None else f" in layer {comparison.layer}"
    place = f"it first goes wrong{layer}, at {comparison.first_mismatch}" if comparison.first_mismatch else ""
    if comparison.suspects and not comparison.faults:
        return replace(advice, culprit=f"suspect {comparison.suspects[0]}{place and f'; {place}'}", named=True)
    advice = replace(advice, culprit=place or ("the tokenizer" if comparison.tokenizers else ""))
    return with_faults(advice, comparison.faults, place and f"; {place}")


def with_faults(advice: Advice, faults: Sequence[str], place: str = "") -> Advice:
    if not faults:
        return advice
    known, culprit = faults_named(faults), some(faults) + place
    cause = " ".join([f"{culprit}.", *(fault.mistake for fault in known)])
    remedy = " ".join(fault.fix for fault in known if fault.fix) or advice.remedy
    return replace(advice, culprit=culprit, named=True, faults=faults, cause=cause, remedy=remedy)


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
