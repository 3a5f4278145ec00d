"""Why text that the correct model fits may still not clear its engine."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import chain, zip_longest

import numpy as np
import torch

from workbench.diagnostics.blame.decide import DECISIVE
from workbench.diagnostics.blame.replay import cost_of
from workbench.diagnostics.blame.samples import Sample
from workbench.diagnostics.blame.signs import QUIET, TELLING_RUN
from workbench.diagnostics.blame.trials import Trials
from workbench.diagnostics.probes import paragraphs, probe
from workbench.display.document import some
from workbench.model import Model
from workbench.numerics.search import HEALTHY, Hypothesis, name_of
from workbench.result import Skipped

SUSPICIOUS = DECISIVE / 2  # nats of lead, or odds of 12 to 1. By luck, a fault has that in few sound engines' text.
ROUNDINGS = ("rope_low_precision", "kv_cache_4bit", "float16_activations")  # which mimic any engine's, by luck
MOST_NOISE = 0.5  # logits, at the median token. SmolLM2 has 0.1, and a wrong kernel gave a specimen 1.5.
OPENING_WORDS, NEW_TOKENS, DECIDING = (1, 4, 10), 32, 3  # the prompts that are tried, and how many are asked for


def deciding_prompts(trials: Trials, hypothesis: Hypothesis) -> list[str]:
    """Those after which the fault prints what is farthest from the correct model's choices."""
    model, texts = trials.model, [*map(probe, ("story", "facts", "code")), *paragraphs("eng")[:3]]
    prompts = list(dict.fromkeys(" ".join(text.split()[:words]) for text in texts for words in OPENING_WORDS))
    prompts = [
        prompt for prompt in prompts if len(model.tokenizer.encode(prompt)) + NEW_TOKENS < model.config.context_length
    ]
    gaps = {}
    for prompt, made in zip(prompts, trials.build(hypothesis).generate_many(prompts, NEW_TOKENS), strict=True):
        ids = model.encode(prompt)
        logits = model.logits(ids + made.ids)[len(ids) - 1 : -1]
        gaps[prompt] = float((logits.amax(1) - logits[torch.arange(len(logits)), made.ids]).sum())
    return [prompt for prompt in sorted(gaps, key=lambda prompt: -gaps[prompt]) if gaps[prompt]]


def suspects(trials: Trials) -> Iterator[Skipped]:
    """A fault that prints every token, where the correct model needs luck, and that leads too little to be named."""

    def misses(hypothesis: Hypothesis) -> int:
        return sum(int(np.count_nonzero(route.logit_gaps)) for route in trials.routes[hypothesis].values())

    if trials.rounding_prints_it or not misses(HEALTHY):
        return
    plain = [(guess,) for fault in trials.faults if fault.name not in ROUNDINGS for guess in trials.plain(fault)]
    exact = [hypothesis for hypothesis in plain if hypothesis in trials.routes and not misses(hypothesis)]
    if not (leading := [h for h in exact if trials.evidence(HEALTHY).total - trials.evidence(h).total > SUSPICIOUS]):
        return
    in_turn = chain.from_iterable(zip_longest(*(deciding_prompts(trials, h) for h in leading[:DECIDING])))
    prompts = " and ".join(map(repr, list(dict.fromkeys(filter(None, in_turn)))[:DECIDING]))
    sample = f"the engine's {NEW_TOKENS} greedy tokens after {prompts}" if prompts else "log-probabilities"
    names = " or ".join(map(name_of, leading))
    reason = (
        f"With {names} the model prints exactly this text. Without, it misses {misses(HEALTHY)} of the tokens, "
        f"narrowly enough for rounding to do it. To decide, add {sample}."
    )
    yield Skipped(f"whether it has {names}", reason, essential=True)


def lost_outputs(model: Model, samples: Mapping[str, Sample]) -> dict[str, Skipped]:
    """The empty outputs that a client may have lost. Replayed as a stop, each would accuse a fault by one token."""

    def lost(sample: Sample) -> bool:
        if sample.output or sample.ids or sample.stopped:
            return False
        return sample.cut_off or cost_of(model, sample) > 0

    reason = "{} has no text where some is due. Give all that was generated, thinking too, or its finish_reason."
    return {place: Skipped("an empty output", reason.format(place), True) for place, s in samples.items() if lost(s)}


def endings(trials: Trials, places: Sequence[str]) -> Iterator[Skipped]:
    routes, tokenizer = trials.routes[HEALTHY].values(), trials.model.tokenizer
    for place, sample, route in zip(places, trials.replayer.samples, routes, strict=True):
        if sample.cut_off and sample.chat and route.tokens[-1] in tokenizer.stop_ids:
            reason = f'{place} ends in a stop token, and yet its finish_reason is "length". Run it for more tokens.'
            yield Skipped("whether it has stop_token_missing", reason, essential=True)


def too_short(trials: Trials, places: Sequence[str]) -> Iterator[Skipped]:
    """An unexplained token or two may be a misread spelling, but that is rare, so it excuses no short text."""
    unexplained, samples = trials.evidence(HEALTHY).unexplained, trials.replayer.samples
    each = np.split(unexplained, np.cumsum([len(route.tokens) for route in trials.routes[HEALTHY].values()])[:-1])
    wrong = [place for place, missed in zip(places, each, strict=True) if missed.mean() > QUIET]
    if not any(sample.output or sample.ids for sample in samples):
        yield Skipped("any text", "Every output is empty. Give prompts that the model goes on from.", essential=True)
    elif wrong or unexplained.mean() > 1 / TELLING_RUN:
        reason = f"The correct model would not print {some(wrong) or 'all of this'}. Give three outputs of 48 tokens."
        yield Skipped("a miss in too little text", reason, essential=True)


def too_noisy(trials: Trials) -> Iterator[Skipped]:
    """With no bound on the noise, a damaged file or a wrong kernel of ours would excuse any engine."""
    evidence, backend = trials.evidence(HEALTHY), trials.model.backend.name
    if evidence.noise > MOST_NOISE and trials.costs[HEALTHY]:
        reason = (
            f"Rounding alone moves the correct model's logits by {evidence.noise:.2g} on the {backend} back end, which "
            "would excuse a fault. Run `workbench doctor` on the file, or use another back end."
        )
        yield Skipped("the engine, since the reference is too noisy", reason, essential=True)


def doubts(trials: Trials, places: Sequence[str]) -> list[Skipped]:
    return [*too_noisy(trials), *endings(trials, places), *too_short(trials, places), *suspects(trials)]
