"""Runs the experiments of a stage. A disagreement counts only if it comes again, and is then shrunk."""

import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.diagnostics.check.experiments import rules
from workbench.diagnostics.check.experiments.disagreement import Disagreement
from workbench.diagnostics.check.experiments.survey import MOST_GAP, Survey
from workbench.diagnostics.check.experiments.table import EXPERIMENTS, Experiment
from workbench.diagnostics.check.experiments.trial import Answer, Call, Trial, compared, play
from workbench.numerics.tolerance import MARGIN
from workbench.progress import progress
from workbench.result import Skipped
from workbench.runners.http import Refused, Unanswered

REPLAYS, AGAIN = 3, 2  # each with new openings, and so new rounding. A disagreement must come again so often.
AMPLIFIED = (
    "Its answers differ, but so do its own prefill and decoding, by {:.2g} logits. Either decoding is wrong, or the "
    "model is broken and amplifies rounding."
)


class Observation(NamedTuple):
    groups: list[tuple[str, list[Answer]]]  # the answers to compare, by name
    sent: Trial


def as_sent(calls: list[Call], answers: list[Answer]) -> list[Call]:
    return [call._replace(body=answer.body) for call, answer in zip(calls, answers, strict=True)]


class Experimenter:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self.outcomes: dict[str, Disagreement | None] = {}  # by name
        self.passed, self.notes = list[Experiment](), list[str]()
        self.skipped: dict[tuple[str, str, bool], list[str]] = {}  # names by stage, reason, and whether it is essential
        self.gaps: list[tuple[str, list[float], float]] = []  # of each pair, with its stage and tolerance

    def run(self, stage: str) -> tuple[Disagreement | None, list[Skipped]]:
        """Stops at the first that fails. Returns that, and what could not be asked."""
        planned = progress([each for each in EXPERIMENTS if each.stage == stage], f"Checking {stage}")
        found = next(filter(None, map(self.outcome, planned)), None)
        return found, [
            Skipped(f"part of {stage}", f"{reason.removesuffix('.')}. That leaves out: {'; '.join(names)}.", essential)
            for (its_stage, reason, essential), names in self.skipped.items()
            if its_stage == stage
        ]

    def outcome(self, experiment: Experiment) -> Disagreement | None:
        """Each is conducted once: in its turn, or earlier if another comes after it."""
        if experiment.name not in self.outcomes:
            self.outcomes[experiment.name] = None
            try:
                if reason := self.obstacle(experiment):
                    self.skip(experiment, reason)
                else:
                    self.outcomes[experiment.name] = self.conduct(experiment)
            except (Refused, Unanswered) as error:
                self.skip(experiment, str(error), error.failed)
        return self.outcomes[experiment.name]

    def obstacle(self, experiment: Experiment) -> str | None:
        """What the server lacks, or another failure, so that one bug does not fail two stages."""
        if lack := next(filter(None, map(self.survey.lack, experiment.needs)), None):
            return lack
        if any(self.outcome(each) for each in EXPERIMENTS if each.name == experiment.after):
            return f"The failure on {experiment.after} would spoil it."
        return None

    @property
    def found(self) -> list[Disagreement]:
        return list(filter(None, self.outcomes.values()))

    def curves(self) -> Iterator[tuple[str, np.ndarray, np.ndarray, np.ndarray]]:
        """As the stages of logits have them: for each pair of answers, its steps, gaps and tolerances."""
        for stage, gaps, tolerance in self.gaps:
            yield stage, np.arange(len(gaps)), np.array(gaps), np.full(len(gaps), tolerance)

    def skip(self, experiment: Experiment, reason: str, essential: bool = False) -> None:
        self.skipped.setdefault((experiment.stage, reason, essential), []).append(experiment.name)

    def observe(self, experiment: Experiment, trial: Trial, tries: int = REPLAYS) -> Observation:
        """Plays a trial until its answers show what they must."""
        for _ in range(tries):
            first, second = self.play(trial, rules.answered in experiment.rules)
            groups = compared(trial, first, second)
            if shown := [(name, group) for name, group in groups if group[-1].error or experiment.sign.shown(*group)]:
                break
        sent = trial._replace(first=as_sent(trial.first, first), second=as_sent(trial.second, second))
        return Observation(shown, sent)

    def play(self, trial: Trial, errors_count: bool) -> tuple[list[Answer], list[Answer]]:
        """HTTP 500 may count as an answer, if the same request was answered in the first set."""
        asked = itertools.count(1)

        def ask(call: Call) -> Answer:
            in_second = next(asked) > sum(each.times for each in trial.first)
            try:
                return self.survey.ask(call)
            except Refused as error:
                if not (errors_count and error.failed and in_second and call.name):
                    raise
                return Answer(call.body, usage={}, error=str(error))

        return play(trial, ask)

    def disagreements(self, experiment: Experiment, trial: Trial, seen: Observation) -> Iterator[Disagreement]:
        limits = self.survey.limits(experiment.stage)
        for rule in experiment.rules:
            for name, answers in seen.groups:
                if detail := rule(limits, *answers):
                    yield Disagreement(experiment, trial, rule, limits, name, answers, detail, seen.sent)

    def again(self, found: Disagreement, trial: Trial) -> Disagreement | None:
        """The same disagreement, in a new play of this trial."""
        anew = self.disagreements(found.experiment, trial, self.observe(found.experiment, trial))
        return next((each for each in anew if (each.rule, each.name) == (found.rule, found.name)), None)

    def conduct(self, experiment: Experiment) -> Disagreement | None:
        for attempt in range(experiment.sign.tries):
            trial = experiment.build(self.survey.varied(attempt))
            observed = self.observe(experiment, trial, 1)
            if groups := observed.groups:
                break
        else:
            self.skip(experiment, experiment.sign.otherwise)
            return None
        if rules.same_odds in experiment.rules:
            tolerance = self.survey.limits(experiment.stage).gap
            pairs = [list(rules.gaps(*answers)) for _, answers in groups]
            self.gaps += [(experiment.stage, gaps, tolerance) for gaps in pairs if gaps]
        if not (seen := list(self.disagreements(experiment, trial, observed))):
            self.passed.append(experiment)
            return None

        found, repeats = self.repeated(experiment, trial, seen)
        if repeats < AGAIN and experiment.stage == "stream" and found.rule in (rules.same_text, rules.same_odds):
            # A stream has the arithmetic of a whole reply, and its bug may need this very text.
            seen = [each._replace(trial=observed.sent) for each in seen]
            found, repeats = self.repeated(experiment, observed.sent, seen)
        if repeats < AGAIN:
            self.doubt(found, repeats)
        elif self.is_amplified_rounding(found):
            self.skip(experiment, AMPLIFIED.format(self.survey.noise), essential=True)
        else:
            return self.shrunk(found)
        return None

    def repeated(self, experiment: Experiment, trial: Trial, seen: list[Disagreement]) -> tuple[Disagreement, int]:
        """The disagreement that came again most often, and how often."""
        repeats = dict.fromkeys((kind for each in seen for kind in each.kinds), 0)
        for left in reversed(range(REPLAYS)):
            anew = self.disagreements(experiment, trial, self.observe(experiment, trial))
            for kind in {kind for each in anew for kind in each.kinds} & repeats.keys():
                repeats[kind] += 1
            if max(repeats.values()) == AGAIN or max(repeats.values()) + left < AGAIN:
                break
        counted = [(each, max(repeats[kind] for kind in each.kinds)) for each in seen]
        return max(counted, key=lambda pair: (pair[1], len(pair[0].kinds)))

    def doubt(self, found: Disagreement, repeats: int) -> None:
        """Rounding has a long tail. But it breaks no request, moves no odds by logits, and seldom hides a tie twice."""
        story = f"{found.detail} That did not come again{' reliably' if repeats else ''}."
        if found.rule in (rules.same_odds, rules.goes_on, rules.like_its_twins):
            gross = not found.within(MARGIN * MOST_GAP)
        else:
            overruled = found.rule is rules.same_text and rules.strays(found.pair[1]) > rules.strays(found.pair[0])
            gross = bool(overruled or (repeats and self.survey.top)) and found.limits.tie == found.limits.gap
        if gross or found.rule is rules.answered:
            self.skip(found.experiment, story, essential=True)
        else:
            self.passed.append(found.experiment)
            self.notes.append(f"In {found.experiment.stage}, {found.experiment.name}: {story}")

    def is_amplified_rounding(self, found: Disagreement) -> bool:
        """A broken cache would spoil the measure of the noise too, unless a prompt can be had cold after others."""
        noise = MARGIN * self.survey.noise
        if noise <= found.limits.gap or not found.within(noise):
            return False
        return found.experiment.stage != "history" or self.agrees_cold(found, self.survey.evicting)

    def agrees_cold(self, found: Disagreement, before: Sequence[Call] = ()) -> bool:
        """Whether a disagreement ends once no call asks for the cache, and these come before each that is compared."""
        cooled = copy.copy(self.survey)
        cooled.cache = None
        trial = found.experiment.build(cooled)
        second = [each for call in trial.second for each in [*(before if call.name else ()), call]]
        return not self.again(found, trial._replace(second=second))

    def shrunk(self, found: Disagreement) -> Disagreement:
        """Drops each call that the disagreement does not need. One that is needed half of the time stays."""

        def without(dropped: set[int]) -> Trial:
            kept = [(place, call) for place, call in enumerate(calls) if place not in dropped]
            return whole._replace(
                first=[call for place, call in kept if place < len(whole.first)],
                second=[call for place, call in kept if place >= len(whole.first)],
            )

        whole, calls, dropped = found.trial, found.calls, set[int]()
        ours = {place for place, call in enumerate(whole.first) if call.name == found.name}
        others = {place for place, call in enumerate(whole.first) if call.name} - ours
        second = range(len(whole.first), len(calls))
        wrong = next(place for place in second if found.sent.second[place - second.start].body is found.pair[1].body)
        likely = [others | set(second) - {wrong - 1, wrong}, others]  # mostly the call just before is to blame
        singles = [{place} for place in range(len(calls)) if place not in ours]
        try:
            for group in progress(likely + singles, "Shrinking"):
                trial = without(dropped | group)
                if group <= dropped or all(call.name != found.name for call in trial.second):
                    continue
                if self.again(found, trial) and (smaller := self.again(found, trial)):
                    found, dropped = smaller, dropped | group
        except (Refused, Unanswered) as error:
            self.notes.append(f"Fewer requests may show it too. {error}")
        return found
