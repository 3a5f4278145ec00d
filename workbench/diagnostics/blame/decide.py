"""From the search's likelihoods to a verdict."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from workbench.diagnostics.blame.replay import Routes
from workbench.diagnostics.blame.score import QUIET, Evidence, likeliest_temperature
from workbench.diagnostics.blame.trials import FORETOLD, OPENING, Trials
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import FaultSpec
from workbench.numerics.search import HEALTHY, Hypothesis, name_of, shape_of, size_of
from workbench.numerics.tolerance import MARGIN
from workbench.progress import progress
from workbench.result import Skipped

Answer = Literal["healthy", "fault", "ambiguous", "unknown"]
WEIGHED = 3  # of the best, since measuring a hypothesis's noise takes two more runs
DECISIVE = 5.0  # nats of lead, beyond luck, that a further fault must earn: odds of 150 to 1
OVER_NOISE = 2.0  # nats by which it must also beat the plea that the engine is merely noisier
BEYOND_CHAOS = 3.0  # times less that a pair must cost than a chaotic fault alone, whose cost is largely luck
LEAST_TEMPERATURE = 0.25  # nobody samples below this, and a quiet fault of greedy text looks like it
FEWEST_UNIFORM = 48  # tokens, in which a broken model has always repeated itself more than chance does
RESPELT = 0.1  # the share of random tokens that may come back from the tokenizer as common, shorter ones
VOUCHING = 0.5  # the share of tokens with a log-probability, at which those vouch for a text that was sampled
CHAOS = (
    "This fault magnifies rounding, so that two engines which have it print different junk within a few tokens. It is "
    "named because it foretells many of the very tokens. A quieter fault could hide behind it: mend it, and run again."
)


class Decision(NamedTuple):
    verdict: Answer
    best_fits: Sequence[Hypothesis] = ()  # the simplest that nothing beats decisively, best first
    hidden: Sequence[str] = ()  # the faults that could be there too, since they would print the same
    notes: Sequence[str] = ()
    temperature: float | None = None  # at which the text fits, if it does not as greedy text
    skipped: Sequence[Skipped] = ()


def simplest_that_fit(trials: Trials, finalists: Sequence[Hypothesis]) -> list[Hypothesis]:
    best, *_ = finalists = sorted(finalists, key=lambda hypothesis: trials.evidence(hypothesis).total)
    # Among many layers, one fits by chance so many times as often.
    luck = math.log(trials.model.config.num_layers) * sum(spec.in_one_layer for spec in best)
    lead = {h: trials.evidence(best).lead_over(trials.evidence(h)) for h in finalists if credible(trials, h)}
    tied = [hypothesis for hypothesis in lead if lead[hypothesis] < DECISIVE + luck]
    return [hypothesis for hypothesis in tied if size_of(hypothesis) == min(map(size_of, tied))]


def credible(trials: Trials, hypothesis: Hypothesis) -> bool:
    """Out of hundreds with a scope, some come near to any bug, so those get no allowance for luck.

    The variants of a fault that takes no value are few, and count as faults of their own.
    """
    evidence = trials.evidence(hypothesis)
    scoped = [s for s in hypothesis if s.scope and (s.value or s.scope not in FAULTS[s.fault].variants)]
    return evidence.clean if scoped else evidence.fits


def rivals(trials: Trials, best: Hypothesis) -> list[Hypothesis]:
    """The best fit with another fault in place of its last, and all that were measured and are no larger."""
    others = [(*best[:-1], spec) for fault in trials.faults for spec in trials.plain(fault)]
    shapes = {shape_of(h): h for h in [*others, *trials.ranked] if size_of(h) <= size_of(best)}
    return list((shapes | {shape_of(best): best}).values())


def riders(trials: Trials, base: Hypothesis) -> list[str]:
    """The faults that can be added to a hypothesis, and leave it fitting the text about as well, or better."""
    named = {spec.fault for spec in base}
    further = [s for fault in trials.faults if not (fault.misreads or fault.name in named) for s in trials.plain(fault)]
    return [hypothesis[-1].fault for hypothesis in trials.ties((*base, spec) for spec in further)]


def decide(trials: Trials) -> Decision:
    trials.run()
    if trials.rounding_prints_it:
        return Decision("healthy", [HEALTHY], riders(trials, HEALTHY))
    if trials.foretells(leader := trials.ranked[0]) and trials.evidence(leader).unexplained.any():
        trials.rank("pairs", trials.pairs(leader))
        if BEYOND_CHAOS * trials.costs[trials.ranked[0]] > trials.costs[leader]:
            return Decision("fault", [leader], notes=[CHAOS])
    return by_likelihood(trials) or by_chaos(trials) or as_sampled(trials) or Decision("unknown")


def by_likelihood(trials: Trials) -> Decision | None:
    if trials.evidence(trials.ranked[0]).fits:  # as a rough engine, where with a quiet fault it may fit as an exact one
        riders(trials, trials.ranked[0])
    if (leader := trials.ranked[0]) and trials.evidence(leader).fits:
        trials.respell(leader[:-1], leader)
    finalists = list(dict.fromkeys([HEALTHY, leader[:-1], *trials.ties(trials.ranked[:WEIGHED])]))
    fits = simplest_that_fit(trials, finalists)
    if fits and fits[0]:
        fits = simplest_that_fit(trials, list(dict.fromkeys([*finalists, *trials.ties(rivals(trials, fits[0]))])))
    if not fits:
        return Decision("fault", [(FaultSpec("flat_logits"),)]) if drawn_uniformly(trials) else None

    best, evidence = fits[0], trials.evidence(fits[0])
    if not best:
        return Decision("healthy", fits, riders(trials, best)) if evidence.logprobs_agree else None
    if trials.evidence(best[:-1]).total_as_noise - evidence.total < OVER_NOISE:
        return None
    return Decision("ambiguous", fits) if fits[1:] else Decision("fault", fits, riders(trials, best))


def by_chaos(trials: Trials) -> Decision | None:
    """The fault that foretells the most. It may have been ranked low for a bad start, so each gets a longer one."""

    def lost(routes: Routes) -> bool:
        return len(routes.logit_gaps) >= 2 * OPENING * len(routes) and 2 * trials.foretold(routes) < FORETOLD

    if trials.evidence(HEALTHY).unexplained.mean() > QUIET and not any(trials.temperatures):
        plain = [(spec,) for f in trials.faults if not (f.stage or f.misreads) for spec in trials.plain(f)]
        for hypothesis in progress([h for h in plain if h not in trials.routes], "Trying chaos"):
            if trials.attempt(trials.may_be_chaotic, hypothesis) is True:
                trials.replayer.known.clear()
                trials.attempt(lambda h: trials.keep(h, trials.replayer.replay(trials.build(h), lost)), hypothesis)
    best = max(filter(trials.foretells, trials.ranked), key=lambda h: trials.foretold(trials.routes[h]), default=None)
    return Decision("fault", [best], notes=[CHAOS]) if best else None


def drawn_uniformly(trials: Trials) -> bool:
    """Whether the tokens repeat no more than random ones would, and come from all over the vocabulary."""
    encode, size = trials.model.tokenizer.encode, trials.model.config.vocab_size
    ids = np.array([id for s in trials.replayer.samples.values() for id in s.ids or encode(s.output, add_bos=False)])
    if len(ids) < FEWEST_UNIFORM:
        return False
    distinct = -size * math.expm1(-len(ids) / size)
    centred = abs(ids.mean() / size - 1 / 2) <= RESPELT / 2 + MARGIN / math.sqrt(12 * len(ids))
    return bool(centred and len(set(ids)) >= (1 - RESPELT) * distinct)


def fitted_temperature(trials: Trials, hypothesis: Hypothesis) -> tuple[float, Evidence] | None:
    """The temperature at which a hypothesis would fit the samples that give none, if there is one."""
    samples = trials.replayer.samples
    unstated = Routes((at, route) for at, route in trials.routes[hypothesis].items() if not route.sample.temperature)
    if not unstated or (estimate := likeliest_temperature(trials.readings(hypothesis, unstated))) < LEAST_TEMPERATURE:
        return None
    sampled = {place: replace(sample, temperature=sample.temperature or estimate) for place, sample in samples.items()}
    readings = trials.readings(hypothesis, trials.replayer.of(sampled).replay(trials.build(hypothesis)))
    temperature = likeliest_temperature([reading for reading in readings if reading.route.place in unstated])
    evidence = Evidence(readings, [stated or temperature for stated in trials.temperatures])
    return (temperature, evidence) if evidence.fits and evidence.logprobs_agree else None


def as_sampled(trials: Trials) -> Decision | None:
    """An unknown fault's greedy text can look just like sampled text, so an estimate alone clears no engine."""
    for hypothesis in dict.fromkeys([HEALTHY, trials.ranked[0]]):
        if not (fit := fitted_temperature(trials, hypothesis)):
            continue
        temperature, evidence = fit
        if hypothesis or any(sample.temperature == 0 for sample in trials.replayer.samples.values()):
            who = name_of(hypothesis) if hypothesis else "The correct model"
            note = f"{who} would fit if the text was sampled at a temperature of about {temperature:g}."
            return Decision("unknown", notes=[note])
        reason = f'If so, give "temperature": {temperature:g} in the samples. If it was greedy, it has a fault.'
        doubt = Skipped("whether the text was sampled (state the temperature)", reason, essential=True)
        vouched = evidence.logprobs >= VOUCHING * evidence.tokens
        return Decision("healthy", temperature=temperature, skipped=[] if vouched else [doubt])
    return None
