"""The search among hypotheses: each fault alone, then fitted values, then a second fault."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import NamedTuple

from workbench.diagnose.blame.replay import Pace, Replay, Replayer, Route
from workbench.diagnose.blame.score import Evidence, Reading, read, weigh
from workbench.display.progress import progress
from workbench.engine.model import Model
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import FAULTS, KNOWN

OPENING = 8  # tokens of each short sample, by which the hypotheses are put in order
CHAOTIC = 0.2  # a mean logit gap, in logits
# The share of the leader's cost that a hypothesis may run up, where the search is for ties or for improvements.
NEARLY, NO_WORSE, BETTER, FAR_BETTER = 1.5, 1.0, 0.8, 0.5
SLACK = 0.3  # in a search for ties: about a logit gap of 1


class Guess(NamedTuple):
    fault: str
    value: float | None = None

    def __str__(self) -> str:
        return self.fault if self.value is None else f"{self.fault}:{self.value:.10g}"


Hypothesis = tuple[Guess, ...]  # the empty one is the correct model


@dataclass(eq=False)
class Trial:
    hypothesis: Hypothesis
    replay: Replay
    evidence: Evidence | None = None

    @property
    def name(self) -> str:
        return " + ".join(map(str, self.hypothesis)) or "healthy"

    @property
    def faults(self) -> frozenset[str]:
        return frozenset(guess.fault for guess in self.hypothesis)


def rounded(value: float) -> float:
    return float(f"{value:.3g}")


class Search:
    def __init__(self, model: Model, replayer: Replayer) -> None:
        self.model, self.replayer = model, replayer
        self.trials: dict[Hypothesis, Trial] = {(): Trial((), replayer.replay(model))}
        parts = model.parts
        self.catalogue = [
            Guess(name, fault.default and float(f"{fault.default(parts):.4g}"))
            for name, fault in FAULTS.items()
            if not fault.why_not(parts)
        ]
        self.textual = {
            fault.name for fault in KNOWN if fault.first_visible_at is None and FAULTS.get(fault.name) is fault
        }
        self.readings: dict[tuple, Reading] = {}
        self.fittable = [name for name, fault in FAULTS.items() if fault.values and not fault.why_not(parts, 1.0)]

    def build(self, hypothesis: Hypothesis) -> Model:
        return self.model.with_fault(*map(str, hypothesis))

    @property
    def finished(self) -> list[Trial]:
        """Those that were replayed to the end, cheapest first."""
        return sorted((trial for trial in self.trials.values() if trial.replay.routes), key=lambda t: t.replay.cost)

    def pace(self, share: float) -> Pace:
        leader = self.finished[0].replay
        if any(sample.temperature for sample in self.replayer.samples):  # most of the cost is then the sampler's
            share = max(share**0.25, 1)
        return Pace(leader, share, leader.cost / 10 + (SLACK if share > 1 else SLACK / 10))

    def unchanged(self, hypothesis: Hypothesis) -> Replay | None:
        """The replay without the last fault, if that is a tokenizer's and leaves the prompts as they were."""
        if hypothesis[-1].fault in self.textual and (base := self.trials.get(hypothesis[:-1])):
            before, after = (self.replayer.prompts(self.build(each)) for each in (base.hypothesis, hypothesis))
            return base.replay if before == after else None
        return None

    def race(self, hypotheses: Iterable[Hypothesis], share: float, doing: str = "Replaying") -> None:
        """Replays an opening under each, then the whole under those that are still in it, likeliest first."""
        openings = {}
        for hypothesis in progress([h for h in dict.fromkeys(hypotheses) if h not in self.trials], doing):
            with suppress(WorkbenchError):  # the first fault took away what the second needs, or a prompt is too long
                if same := self.unchanged(hypothesis):
                    self.trials[hypothesis] = Trial(hypothesis, same)
                else:
                    openings[hypothesis] = self.replayer.replay(self.build(hypothesis), self.pace(share), OPENING)
        for hypothesis in progress(sorted(openings, key=lambda h: openings[h].cost), doing):
            replay, pace = openings[hypothesis], self.pace(share)
            if not replay.lost and pace.allows(replay):
                with suppress(WorkbenchError):
                    replay = self.replayer.replay(self.build(hypothesis), pace)
            self.trials[hypothesis] = Trial(hypothesis, replay)

    def add_each(self, base: Hypothesis, share: float) -> None:
        present = {guess.fault for guess in base}
        self.race([(*base, guess) for guess in self.catalogue if guess.fault not in present], share)

    def fit(self, base: Hypothesis, fault: str) -> None:
        """Tries a fault's usual values on top of `base` and, while one of them leads, narrows down on it by halving."""
        self.race(
            [
                (*base, Guess(fault, float(value)))
                for value in FAULTS[fault].values
                if value not in ("prompt", "-prompt")
            ],
            BETTER,
            f"Fitting {fault}",
        )
        for _ in range(5):
            tried = {
                h[-1].value or 1: t for h, t in self.trials.items() if h and (h[:-1], h[-1].fault) == (base, fault)
            }
            best = next((value for value, trial in tried.items() if trial is self.finished[0]), None)
            if best is None or not tried[best].replay.cost:
                return
            values = sorted(tried)
            neighbours = values[max(0, values.index(best) - 1) : values.index(best) + 2]
            halfway = [rounded(math.sqrt(best * value)) for value in neighbours if value != best]
            self.race([(*base, Guess(fault, value)) for value in halfway], NO_WORSE, f"Fitting {fault}")

    def evidence(self, trial: Trial) -> Evidence:
        if trial.evidence is None:
            model = self.build(trial.hypothesis)
            if not trial.replay.routes:
                trial.replay = self.replayer.replay(model)
            elif trial.replay.logit_gap > CHAOTIC and trial in self.finished[:2] and trial.hypothesis:
                exactly = self.replayer.replay(model.precise())  # our own rounding may have misled the walk
                trial.replay = min(trial.replay, exactly, key=lambda replay: replay.cost)
            trial.evidence = self.weigh(trial.hypothesis, trial.replay.routes)
        return trial.evidence

    def weigh(self, hypothesis: Hypothesis, routes: list[Route]) -> Evidence:
        model = self.build(hypothesis)
        readings = [self.reading(hypothesis, model, route) for route in routes]
        return weigh(self.replayer.samples, routes, readings, model.tokenizer.stop_ids)

    def retry(self, trial: Trial, rival: Trial) -> bool:
        """Weighs a hypothesis on its rival's tokens, in case its own walk misspelt the text. True if that helps."""
        prompts = self.replayer.prompts(self.build(trial.hypothesis))
        routes = [replace(route, prompt=prompt) for route, prompt in zip(rival.replay.routes, prompts, strict=True)]
        evidence = self.weigh(trial.hypothesis, routes)
        if helps := evidence.fits and evidence.total < self.evidence(trial).total:
            trial.evidence, trial.replay = evidence, replace(rival.replay, routes=routes)
        return helps

    def lost_to_rounding(self, hypothesis: Hypothesis) -> bool:
        """Whether only our own rounding keeps it from the finalists, as when that sends a token to another expert."""
        pace, trial = self.pace(NEARLY), self.trials.get(hypothesis)
        if self.replayer.exact or trial is None or (trial.replay.routes and pace.allows(trial.replay)):
            return False
        exactly = self.replayer.replay(self.build(hypothesis).precise(), pace)
        return not exactly.lost and pace.allows(exactly)

    def start_over_exactly(self) -> None:
        self.replayer.exact = True
        self.trials = {(): Trial((), self.replayer.replay(self.model))}

    def reading(self, hypothesis: Hypothesis, model: Model, route: Route) -> Reading:
        """Hypotheses that differ only in a tokenizer's fault share this, wherever they read the same tokens."""
        key = (frozenset(g for g in hypothesis if g.fault not in self.textual), *route.prompt, None, *route.tokens)
        if key not in self.readings:
            self.readings[key] = read(model, route)
        return self.readings[key]

    def finalists(self) -> list[Trial]:
        """For each set of faults that is near the leader, its best values. The likeliest come first."""
        pace, best = self.pace(NEARLY), dict[frozenset[str], Trial]()
        for trial in self.finished:
            if pace.allows(trial.replay):
                best.setdefault(trial.faults, trial)
        near = list(best.values())
        # Measuring noise is dear, so the rest are weighed only if there is a fit for them to tie with.
        first = near[:3] + [trial for trial in near[3:] if trial.faults & self.textual]
        weighed = near if any(self.evidence(trial).fits for trial in first) else first
        return sorted(weighed, key=lambda trial: self.evidence(trial).total)

    def finish_runners_up(self, count: int) -> None:
        """Replays the best of the losers to the end, so that their figures compare with the winner's."""
        best: dict[frozenset[str], Trial] = {}
        for trial in sorted(self.trials.values(), key=lambda trial: (not trial.replay.routes, trial.replay.rate)):
            if len(trial.hypothesis) == 1 and not trial.faults <= self.textual:
                best.setdefault(trial.faults, trial)
        for trial in [trial for trial in list(best.values())[:count] if not trial.replay.routes]:
            trial.replay = self.replayer.replay(self.build(trial.hypothesis))

    def curve(self, hypothesis: Hypothesis, guess: Guess, factors: Sequence[float]) -> dict[float, float]:
        """The mean logit gap, as one fault's value is varied."""
        others = tuple(other for other in hypothesis if other != guess)
        values = [guess.value if factor == 1 else rounded((guess.value or 1) * factor) for factor in factors]
        models = (self.build((*others, Guess(guess.fault, value))) for value in progress(values, "Drawing the curve"))
        return {value or 1: self.replayer.replay(model).logit_gap for value, model in zip(values, models, strict=True)}
