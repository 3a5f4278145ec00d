"""Two answers that should have agreed, with the requests that gave them."""

from typing import NamedTuple

from workbench.diagnostics.check.experiments import rules
from workbench.diagnostics.check.experiments.rules import Limits, Rule
from workbench.diagnostics.check.experiments.survey import MOST_GAP
from workbench.diagnostics.check.experiments.table import Experiment
from workbench.diagnostics.check.experiments.trial import Answer, Call, Trial


class Disagreement(NamedTuple):
    experiment: Experiment
    trial: Trial
    rule: Rule
    limits: Limits
    name: str  # of the calls
    answers: list[Answer]
    detail: str
    sent: Trial  # with its placeholders filled in

    @property
    def pair(self) -> tuple[Answer, Answer]:
        """The two answers that should have agreed."""
        a, b = self.answers[-2:]
        return rules.resumed(a, b) if self.rule is rules.goes_on else a, b

    @property
    def calls(self) -> list[Call]:
        return self.trial.first + self.trial.second

    def within(self, logits: float) -> bool:
        return not self.rule(Limits(logits, max(logits, self.limits.tie)), *self.answers)

    @property
    def may_be_rounding(self) -> bool:
        """In a model that amplifies it. Such a model has spoilt the measure of the noise, or raised it to its bound."""
        return self.rule in (rules.same_odds, rules.goes_on) and self.limits.gap == MOST_GAP

    @property
    def kinds(self) -> list[tuple[Rule, str]]:
        """What it would be for it to come again. A race picks its victim, so any will do if rounding is far off."""
        plain = self.rule in (rules.same_odds, rules.answered) and not self.within(2 * self.limits.gap)
        return [(self.rule, self.name), (self.rule, "")] if plain else [(self.rule, self.name)]
