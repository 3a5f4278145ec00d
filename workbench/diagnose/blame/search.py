"""The search among hypotheses: each fault alone, then fitted values, then a second fault."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from workbench.diagnose.blame.evidence import Evidence, Reading, read, weigh
from workbench.diagnose.blame.replay import Replay, Replayer, Route
from workbench.display.progress import progress
from workbench.engine.catalogue import FAULTS, KNOWN
from workbench.engine.model import Model
from workbench.errors import WorkbenchError

OPENING = 8  # tokens of each short sample, by which the hypotheses are put in order
CHAOTIC = 0.2  # a mean regret, in logits
SLACK, SLACK_SHARE = 0.3, 0.5  # a hypothesis has lost when its cost passes the best by this much, plus this share


class Guess(NamedTuple):
    fault: str
    value: float | None = None

    def __str__(self) -> str:
        return self.fault if self.value is None else f"{self.fault}:{self.value:.10g}"


Hypothesis = tuple[Guess, ...]  # the empty one is the correct model


@dataclass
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
    def bound(self) -> float:
        best = min(trial.replay.cost for trial in self.trials.values() if trial.replay.routes)
        sampled = any(sample.temperature for sample in self.replayer.samples)  # then even the truth has a high cost
        return best * (1 + SLACK_SHARE / (5 if sampled else 1)) + SLACK

    def race(self, hypotheses: Iterable[Hypothesis], doing: str) -> None:
        """Replays an opening under each, then the whole under those that are still in it, likeliest first."""
        openings = {}
        for hypothesis in progress([h for h in dict.fromkeys(hypotheses) if h not in self.trials], doing):
            try:
                openings[hypothesis] = self.replayer.replay(self.build(hypothesis), self.bound, OPENING)
            except WorkbenchError:  # the first fault took away what the second needs, or a prompt no longer fits
                continue
        for hypothesis in progress(sorted(openings, key=lambda h: openings[h].cost), doing):
            replay = openings[hypothesis]
            if replay.cost <= self.bound:
                replay = self.replayer.replay(self.build(hypothesis), self.bound)
            self.trials[hypothesis] = Trial(hypothesis, replay)

    def add_each(self, base: Hypothesis) -> None:
        present = {guess.fault for guess in base}
        self.race([(*base, guess) for guess in self.catalogue if guess.fault not in present], "Replaying")

    def fit(self, base: Hypothesis, fault: str) -> None:
        """Tries a fault's usual values on top of `base`, and narrows down on the best by halving."""

        def tried() -> dict[float, float]:
            last = {h[-1].value: t for h, t in self.trials.items() if h and h[:-1] == base and h[-1].fault == fault}
            return {value: t.replay.cost if t.replay.routes else math.inf for value, t in sorted(last.items()) if value}

        self.race([(*base, Guess(fault, value)) for value in FAULTS[fault].values], f"Fitting {fault}")
        for _ in range(4):
            costs = tried()
            values, best = list(costs), min(costs, key=costs.__getitem__, default=0)
            if not 0 < costs.get(best, 0) < math.inf:
                return
            neighbours = values[max(0, values.index(best) - 1) : values.index(best) + 2]
            halfway = [rounded(math.sqrt(best * value)) for value in neighbours if value != best]
            self.race([(*base, Guess(fault, value)) for value in halfway], f"Fitting {fault}")

    def evidence(self, trial: Trial) -> Evidence:
        if trial.evidence is None:
            model = self.build(trial.hypothesis)
            if trial.replay.routes is None:
                trial.replay = self.replayer.replay(model)
            elif trial.replay.regret > CHAOTIC and trial.hypothesis:  # our own rounding may have misled the walk
                trial.replay = min(trial.replay, self.replayer.replay(model.precise()), key=lambda replay: replay.cost)
            routes = trial.replay.routes or []
            readings = [self.reading(trial.hypothesis, model, route) for route in routes]
            trial.evidence = weigh(self.replayer.samples, routes, readings, model.tokenizer.stop_ids)
        return trial.evidence

    def reading(self, hypothesis: Hypothesis, model: Model, route: Route) -> Reading:
        """Hypotheses that differ only in a tokenizer's fault share this, wherever they read the same tokens."""
        key = (frozenset(g for g in hypothesis if g.fault not in self.textual), *route.prompt, None, *route.tokens)
        if key not in self.readings:
            self.readings[key] = read(model, route)
        return self.readings[key]

    def finalists(self) -> list[Trial]:
        """For each set of faults that has not lost, its best values. The likeliest come first."""
        bound, best = self.bound, dict[frozenset[str], Trial]()
        for trial in sorted(self.trials.values(), key=lambda trial: trial.replay.cost):
            if trial.replay.routes and trial.replay.cost <= bound:
                best.setdefault(trial.faults, trial)
        return sorted(progress(best.values(), "Measuring noise"), key=lambda trial: self.evidence(trial).total)

    def finish_runners_up(self, count: int) -> None:
        """Replays the best of the losers to the end, so that their figures compare with the winner's."""
        best: dict[frozenset[str], Trial] = {}
        for trial in sorted(self.trials.values(), key=lambda trial: (not trial.replay.routes, trial.replay.rate)):
            if len(trial.hypothesis) == 1 and not trial.faults <= self.textual:
                best.setdefault(trial.faults, trial)
        for trial in [trial for trial in list(best.values())[:count] if not trial.replay.routes]:
            trial.replay = self.replayer.replay(self.build(trial.hypothesis))

    def curve(self, hypothesis: Hypothesis, guess: Guess, factors: Sequence[float]) -> dict[float, float]:
        """The mean regret, as one fault's value is varied."""
        others = tuple(other for other in hypothesis if other != guess)
        values = [guess.value if factor == 1 else rounded((guess.value or 1) * factor) for factor in factors]
        models = (self.build((*others, Guess(guess.fault, value))) for value in progress(values, "Drawing the curve"))
        return {value or 1: self.replayer.replay(model).regret for value, model in zip(values, models, strict=True)}
