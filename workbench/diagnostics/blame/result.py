"""What `blame` shows."""

import shlex
from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

from workbench.diagnostics.blame.decide import Answer
from workbench.diagnostics.blame.replay import Routes
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.faults.catalogue import described, faults_named, with_faults
from workbench.faults.fault import FaultSpec
from workbench.result import Advice, Skipped, Verdict, result

NEXT_STEP = "To find the stage at fault by experiment, give `check` the engine itself:"


@result
class Blame(Verdict):
    verdict: Answer
    faults: list[str]  # those that the verdict rests on, each with any value after a colon
    not_excluded: dict[str, str]  # from a fault that these samples could not have shown to a sample that would
    tokens: int
    unexplained: int  # the tokens that the correct model would not have printed
    logprob_error: float | None  # the mean distance from the correct model's, if that is more than rounding
    ranking: list[Row]
    curves: dict[str, dict[float, float]]  # for a fitted fault, the mean logit gap at each value
    notes: list[str]
    conflicts: list[str]  # what is wrong in the samples, whatever model printed them
    _text_fits: bool  # the correct model explains all that was replayed
    _passages: list[Passage]
    _routes: Routes = field(compare=False)  # the correct model's
    file: str = ""  # that the verdict is on, of the quantizations that were tried
    temperature: float | None = None  # at which the text fits, if it does not as greedy text
    signs: Sequence[str] = ()  # what the text shows, if no fault explains it
    _source: str = ""  # the file, as a command should name it
    _other_file: bool = False  # it is not the one that was given first
    _endpoint: str = ""  # where the samples came from

    @property
    def _found(self) -> bool:
        return bool(self.conflicts) or not self._text_fits

    @property
    def _headline(self) -> str:
        return self._finding + (f"; the engine seems to have run {self.file}" if self._other_file else "")

    @property
    def _finding(self) -> str:
        names = " and ".join(self.faults) if self.verdict == "fault" else ", ".join(self.faults)
        if self._text_fits:
            how = f" if they were sampled at a temperature of about {self.temperature:g}" if self.temperature else ""
            fits = f"the correct model explains the engine's {self.tokens} tokens{how}, within noise"
            if not self.conflicts:
                return fits if self.undecided else f"Healthy: {fits}"
            return f"{self.verdict.capitalize()}: {self.conflicts[0]}{names and f', as with {names}'}; otherwise {fits}"
        signs = []
        if self.unexplained:
            signs.append(f"the correct model leaves {self.unexplained} of {self.tokens} tokens unexplained")
        if self.logprob_error:
            signs.append(f"the log-probabilities are off by {self.logprob_error:.2g} on average, more than rounding")
        signs = signs or [f"the correct model misses slightly, but too often, in {self.tokens} tokens"]
        left = "; ".join([*signs, *self.conflicts[:1]])
        return {
            "fault": f"Fault: {names} explains the engine's text; {left}",
            "ambiguous": f"Ambiguous: {names} fit equally; {left}",
            "unknown": f"Unknown: no known fault explains the engine's text; {left}",
        }[self.verdict]

    def _with_skipped(self, skipped: Sequence[Skipped]) -> "Blame":
        """An engine is not called healthy while the answer hangs on something that was not checked."""
        blamed = replace(self, unchecked=[*self.unchecked, *skipped])
        return replace(blamed, verdict="unknown") if blamed.undecided else blamed

    def _check_command(self, source: str) -> list[str]:
        engine = ["--endpoint", self._endpoint] if self._endpoint else ["--engine", "MODULE:FUNCTION"]
        return ["workbench", "check", source, *engine]

    def _advice(self) -> Advice:
        headline = "The engine's text is not what this file should print"
        cause, command = " ".join([f"{self._headline}.", *self.signs]), self._check_command(self.file)
        advice = Advice(headline, cause, NEXT_STEP, command, culprit="no known fault explains it", either=True)
        return with_faults(advice, self.faults, self.verdict == "ambiguous")

    def plot(self) -> Any:
        from workbench.display.text_plots import gaps_by_position, ranking_and_curves

        if self.verdict == "unknown":
            return gaps_by_position([(route.positions, route.logit_gaps) for route in self._routes.values()])
        fitted = {name: value for name, value, _ in map(FaultSpec.parse, self.faults) if isinstance(value, float)}
        return ranking_and_curves(self.ranking, self.curves, fitted)

    def _rows(self) -> Sequence[Row]:
        return self.ranking

    def _parts(self) -> Sequence[Part]:
        engine = repr(self._endpoint) if self._endpoint else "engine"
        calls = f"{shlex.join(self._check_command(self._source))}\nwb.check({self._source!r}, {engine})"
        curves = []
        for name, curve in self.curves.items():
            rows = [{"value": value, "mean logit gap": gap} for value, gap in curve.items()]
            curves.append(Table(f"Fit of {name}", rows, folded=True))
        untested = [{"fault": name, "would show in": sample} for name, sample in self.not_excluded.items()]
        return [
            *map(described, faults_named(self.faults)),
            *(f"{conflict}." for conflict in self.conflicts[1:]),
            *self.signs,
            *self.notes,
            Passage(NEXT_STEP, [Span(calls)]) if self.verdict in ("unknown", "ambiguous") else "",
            *self._passages,
            Table("Faults that these samples could not have shown", untested),
            Table("Hypotheses, likeliest first", [] if self.verdict == "unknown" else self.ranking, folded=True),
            *curves,
        ]
