"""From the search's likelihoods to a verdict."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from workbench.diagnostics.blame.replay import Replayer
from workbench.diagnostics.blame.score import Evidence, likeliest_temperature, weigh
from workbench.diagnostics.blame.trials import Trials
from workbench.faults.fault import FaultSpec
from workbench.numerics.search import HEALTHY, Hypothesis, shape_of, size_of
from workbench.numerics.tolerance import MARGIN

Answer = Literal["healthy", "fault", "ambiguous", "unknown"]
WEIGHED = 3  # of the leaders, since measuring a hypothesis's noise takes two more runs
DECISIVE = 5.0  # nats of lead, beyond luck, that a further fault must earn: odds of 150 to 1
OVER_NOISE = 2.0  # nats by which it must also beat the plea that the engine is merely noisier
BEYOND_CHAOS = 3.0  # times less that a pair must cost than a chaotic fault alone, whose cost is largely luck
LEAST_TEMPERATURE = 0.25  # nobody samples below this, and a quiet fault of greedy text looks like it
FEWEST_UNIFORM = 48  # tokens, in which a broken model has always repeated itself more than chance does
RESPELT = 0.1  # the share of random tokens that may come back from the tokenizer as common, shorter ones


class Decision(NamedTuple):
    verdict: Answer
    accused: Sequence[Hypothesis] = ()  # the simplest that nothing beats decisively, best first
    hidden: Sequence[str] = ()  # the faults that could be there too, since they would print the same
    chaotic: bool = False  # the accused was named by the tokens that it hit, though it missed many


def simplest_that_fit(trials: Trials, finalists: Sequence[Hypothesis]) -> list[Hypothesis]:
    best, *_ = finalists = sorted(finalists, key=lambda hypothesis: trials.evidence(hypothesis).total)
    # Among many layers, one fits by chance so many times as often.
    luck = math.log(trials.model.config.num_layers) * sum(guess.in_one_layer for guess in best)
    lead = {h: trials.evidence(best).lead_over(trials.evidence(h)) for h in finalists if credible(trials, h)}
    tied = [hypothesis for hypothesis in lead if lead[hypothesis] < DECISIVE + luck]
    return [hypothesis for hypothesis in tied if size_of(hypothesis) == min(map(size_of, tied))]


def credible(trials: Trials, hypothesis: Hypothesis) -> bool:
    """Out of hundreds with a scope, some come near to any bug, so those get no allowance for luck."""
    evidence = trials.evidence(hypothesis)
    return evidence.clean if any(guess.scope for guess in hypothesis) else evidence.fits


def rivals(trials: Trials, accused: Hypothesis) -> list[Hypothesis]:
    """The accused with another fault in place of its last, and all that were measured and are no larger."""
    others = [(*accused[:-1], guess) for fault in trials.faults for guess in trials.plain(fault)]
    shapes = {shape_of(h): h for h in [*others, *trials.ranked] if size_of(h) <= size_of(accused)}
    return list((shapes | {shape_of(accused): accused}).values())


def riders(trials: Trials, base: Hypothesis) -> list[str]:
    """The faults that can be added to a hypothesis, and leave it fitting the text about as well, or better."""
    named = {guess.fault for guess in base}
    further = [g for fault in trials.faults if not (fault.misreads or fault.name in named) for g in trials.plain(fault)]
    return [hypothesis[-1].fault for hypothesis in trials.ties((*base, guess) for guess in further)]


def decide(trials: Trials) -> Decision:
    trials.run()
    if trials.rounding_prints_it:
        return Decision("healthy", [HEALTHY], riders(trials, HEALTHY))
    if trials.foretells(leader := trials.ranked[0]) and trials.evidence(leader).unexplained.any():
        trials.rank("pairs", trials.pairs(leader))
        if BEYOND_CHAOS * trials.costs[trials.ranked[0]] > trials.costs[leader]:
            return Decision("fault", [leader], chaotic=True)
    decision = by_likelihood(trials)
    if decision.verdict == "unknown" and (chaotic := trials.chaotic()):
        return Decision("fault", [chaotic], chaotic=True)
    return decision


def by_likelihood(trials: Trials) -> Decision:
    if trials.evidence(trials.ranked[0]).fits:  # as a rough engine, where with a quiet fault it may fit as an exact one
        riders(trials, trials.ranked[0])
    if (leader := trials.ranked[0]) and trials.evidence(leader).fits:
        trials.respell(leader[:-1], leader)
    finalists = list(dict.fromkeys([HEALTHY, leader[:-1], *trials.ties(trials.ranked[:WEIGHED])]))
    accused = simplest_that_fit(trials, finalists)
    if accused and accused[0]:
        accused = simplest_that_fit(trials, list(dict.fromkeys([*finalists, *trials.ties(rivals(trials, accused[0]))])))
    if not accused:
        return Decision("fault", [(FaultSpec("flat_logits"),)]) if drawn_uniformly(trials) else Decision("unknown")

    first, evidence = accused[0], trials.evidence(accused[0])
    if not first:
        return Decision("healthy", accused, riders(trials, first)) if evidence.logprobs_agree else Decision("unknown")
    if trials.evidence(first[:-1]).total_as_noise - evidence.total < OVER_NOISE:
        return Decision("unknown")
    return Decision("ambiguous", accused) if accused[1:] else Decision("fault", accused, riders(trials, first))


def drawn_uniformly(trials: Trials) -> bool:
    """Whether the tokens repeat no more than random ones would, and come from all over the vocabulary."""
    tokenizer, size = trials.model.tokenizer, trials.model.config.vocab_size
    ids = np.array([id for s in trials.replayer.samples for id in s.ids or tokenizer.encode(s.output, add_bos=False)])
    if len(ids) < FEWEST_UNIFORM:
        return False
    distinct = -size * math.expm1(-len(ids) / size)
    centred = abs(ids.mean() / size - 1 / 2) <= RESPELT / 2 + MARGIN / math.sqrt(12 * len(ids))
    return bool(centred and len(set(ids)) >= (1 - RESPELT) * distinct)


def as_if_sampled(trials: Trials, hypothesis: Hypothesis) -> tuple[float, Evidence] | None:
    """The temperature at which a hypothesis would fit the samples that give none, if there is one."""
    samples, model = trials.replayer.samples, trials.build(hypothesis)
    if not (unstated := [index for index, sample in enumerate(samples) if not sample.temperature]):
        return None
    guessed = likeliest_temperature(trials.readings(hypothesis, {i: trials.routes[hypothesis][i] for i in unstated}))
    if guessed < LEAST_TEMPERATURE:
        return None
    sampled = {str(i): replace(sample, temperature=sample.temperature or guessed) for i, sample in enumerate(samples)}
    readings = trials.readings(hypothesis, Replayer(trials.model, sampled).replay(model)[0])
    temperature = likeliest_temperature([readings[index] for index in unstated])
    evidence = weigh(readings, [sample.temperature or temperature for sample in samples])
    return (temperature, evidence) if evidence.fits and evidence.logprobs_agree else None
