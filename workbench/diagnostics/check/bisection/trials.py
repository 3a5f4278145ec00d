"""One load of the engine: the working copy is edited, and the engine is held against the reference of that copy."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from workbench.diagnostics.check.baseline import Baseline, distance
from workbench.diagnostics.check.bisection.blocks import Block, blocks_of
from workbench.diagnostics.check.bisection.working_copy import Edits, WorkingCopy, muted
from workbench.diagnostics.check.precision import infer_precision
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.probes import SHORT_PROMPT, Probe
from workbench.errors import WorkbenchError
from workbench.numerics.tolerance import exceeds, excess
from workbench.progress import announce
from workbench.runners.launch import Launcher
from workbench.runners.opening import open_runner
from workbench.runners.runner import Can, Options, Runner
from workbench.runners.server import Server

STAGES = ("single_token", "attention", "cache", "long_context")  # a wrong mask fails `attention` too
NEIGHBOURS = 3  # shorter prompts that go with a long one, where each gives only one row
CLEAR = 2.0  # times by which one error must exceed another, or its tolerance, for no luck of rounding to have done it
SAME = 1e-3  # logits, between two exact runs
GENERATED, STEPS = "generated", 24  # a server's own continuation, which alone is sure to run its kernels for decoding
Levels = dict[str, float]  # each stage's error over its tolerance


@dataclass(frozen=True, eq=False)
class Trial:
    name: str
    live: frozenset[Block]
    edits: Edits
    prober: Prober  # with all its answers, and no engine or model left
    levels: Levels

    @property
    def level(self) -> float:
        return max(self.levels.values())

    @property
    def fails(self) -> bool:
        return self.level > 1

    @property
    def failing(self) -> Probe:
        """The first probe of the first stage that fails."""
        stage = next(stage for stage, level in self.levels.items() if level > 1)
        return next(probe for probe in self.prober.answers if probe.stage == stage and probe.text != GENERATED)

    @property
    def is_deaf(self) -> bool:
        """Whether the engine gives all lone tokens the same answer."""
        answers = [self.prober.ask(probe).own_summary for probe in self.prober.planned("single_token")]
        return all(np.allclose(each, answers[0], atol=SAME, equal_nan=True) for each in answers)

    def differs_from(self, other: "Trial") -> bool:
        """Whether the engine's own answers are further apart than rounding. A new NaN shows nothing."""
        ratios = []
        for probe, answer in self.prober.answers.items():
            if probe.text != GENERATED and not np.isposinf(answer.own_summary).any():
                ours, theirs = (np.nan_to_num(each.prober.ask(probe).own_summary, nan=np.nan) for each in (self, other))
                ratios.extend(distance(ours, theirs) / self.prober.noise(probe))
        return exceeds(np.array(ratios))

    def should_agree_with(self, other: "Trial") -> bool:
        """Whether the two copies are the same model to a correct engine."""
        ours, theirs = (each.prober.baseline.of("short", "summary") for each in (self, other))
        return np.allclose(ours, theirs, atol=SAME)


def telling_probes(prober: Prober, last_only: bool) -> Iterator[Probe]:
    """Those of each stage up to the first that fails. Short prompts always go too: they show more than lone tokens."""
    prompt = prober.planned("attention")[-1]
    yield from [*prober.planned("single_token"), *prober.planned("attention")]
    yield from (prompt._replace(length=length) for length in range(2, prompt.length) if last_only)
    if prober.failing("single_token") or prober.failing("attention"):
        return
    yield from prober.planned("cache")
    if not prober.failing("cache") and (long := clearest(prober)):
        one_row = len(prober.ask(long).positions) == 1
        yield from (long._replace(length=long.length - n) for n in range(1 + one_row * NEIGHBOURS))


def clearest(prober: Prober) -> Probe | None:
    """The first long probe that fails clearly, or else the worst. One that only just fails may pass on a copy."""
    levels = {}
    for probe in prober.planned("long_context"):
        levels[probe] = excess(prober.ratios([*prober.planned("attention"), probe]), prober.tolerated())
        if levels[probe] > CLEAR:
            break
    return max((probe for probe in levels if levels[probe] > 1), key=levels.__getitem__, default=None)


class Trials:
    def __init__(self, copy: WorkingCopy, launch: Launcher, baseline: Baseline, options: Options) -> None:
        self.copy, self.launch, self.baseline, self.options = copy, launch, baseline, options
        self.blocks = blocks_of(copy.original.tensors)
        self.done: list[Trial] = []

    @property
    def whole(self) -> Trial:
        return self.done[0]

    def begin(self, engine: Runner, precision: str | None) -> None:
        """Chooses the probes for all copies, and tries the whole model on the engine that is still running."""
        prober = Prober(self.baseline, engine)
        self.precision = prober.precision = precision or infer_precision(prober)[0]
        self.last_only = len(prober.ask(prober.planned("attention")[-1]).positions) == 1  # of a chunk's logits
        self.probes = list(telling_probes(prober, self.last_only))
        probes = [*self.probes, *prober.planned("cache")]  # a fault is fitted to those too
        self.enter("the whole model", self.blocks, {}, self.judged(engine, probes, self.precision))

    def run(self, name: str, live: Collection[Block], edits: Edits | None = None, precision: str = "") -> Trial:
        """With all other blocks muted, and any further edits. Nothing is launched twice."""
        silent = [piece for block in self.blocks if block not in live for piece in block.outputs]
        edits = {**muted(silent), **(edits or {})}
        if known := next((trial for trial in self.done if trial.edits == edits), None):
            return known
        self.copy.edit(edits)
        with self.launch(self.copy.path) as engine:
            return self.enter(name, live, edits, self.judged(engine, self.probes, precision or self.precision))

    def enter(self, name: str, live: Collection[Block], edits: Edits, judged: tuple[Prober, Levels]) -> Trial:
        prober, levels = judged
        prober.engine, prober.baseline = Runner(None, self.options), replace(prober.baseline, reference=None)
        self.done.append(trial := Trial(name, frozenset(live), edits, prober, levels))
        announce(f"{name}: {'fails' if trial.fails else 'passes'}")
        return trial

    def judged(self, engine: Runner, probes: Sequence[Probe], precision: str) -> tuple[Prober, Levels]:
        """Each copy has tolerances of its own. Where rounding may reroute tokens, other tokens must fail it too."""
        about = self.baseline.about
        long = about.texts["long"][: max(probe.length for probe in probes)]
        reference = open_runner(self.copy.path, Can.SIMULATE, self.options)
        baseline = Baseline(replace(about, texts=about.texts | {"long": long}), reference=reference)
        levels = levels_of(prober := questioned(baseline, engine, probes, precision))
        if max(levels.values()) > 1 and prober.tolerated():
            others = levels_of(questioned(baseline.reworded(), engine, probes, precision))
            levels = min(levels, others, key=lambda each: max(each.values()))
        return prober, levels


def questioned(baseline: Baseline, engine: Runner, probes: Sequence[Probe], precision: str) -> Prober:
    prober, texts = Prober(baseline, engine), baseline.about.texts
    prober.precision = precision
    if isinstance(engine, Server):
        prompt = texts["short"][:SHORT_PROMPT]
        ids, rows = engine.continuation(prompt, STEPS)
        if rows:
            texts[GENERATED] = [*prompt, *ids]
            probe = Probe("cache", GENERATED, len(prompt) + len(ids), len(prompt), 1)
            prober.answers[probe] = prober.summed_up(probe, torch.stack(rows))
    for probe in probes:
        prober.ask(probe)
    return prober


def levels_of(prober: Prober) -> Levels:
    by_stage = {stage: [probe for probe in prober.answers if probe.stage == stage] for stage in STAGES}
    ratios = {stage: prober.ratios(probes) for stage, probes in by_stage.items() if probes}
    if any(np.isnan(each).all() for each in ratios.values()):
        why = next(map(str, prober.refusals.values()), "It gave no log-probabilities.")
        raise WorkbenchError(f"The engine could not be judged on a copy. {why}")
    return {stage: excess(each, prober.tolerated()) for stage, each in ratios.items()}
