"""What the correct model's misses show when no fault is named: where they begin, and whether they leave a doubt."""

from collections.abc import Iterator, Sequence
from itertools import chain, zip_longest

import numpy as np
import torch

from workbench.diagnostics.blame.decide import DECISIVE
from workbench.diagnostics.blame.replay import Routes
from workbench.diagnostics.blame.score import QUIET
from workbench.diagnostics.blame.trials import Trials
from workbench.diagnostics.probes import paragraphs, probe
from workbench.display.document import some
from workbench.numerics.search import HEALTHY, Hypothesis, name_of
from workbench.result import Skipped

TELLING_RUN = 24  # tokens that must be right, for it to be more than chance that the misses lie elsewhere
COPIED = 4  # tokens in a row that were said before. Any model goes on with a loop, so that shows nothing.
SUSPICIOUS = DECISIVE / 2  # nats of lead, or odds of 12 to 1. By luck, a fault has that in few sound engines' text.
ROUNDINGS = ("rope_low_precision", "kv_cache_4bit", "float16_activations")  # which mimic any engine's, by luck
MOST_NOISE = 0.5  # logits, at the median token. SmolLM2 has 0.1, and a wrong kernel gave a specimen 1.5.
OPENING_WORDS, NEW_TOKENS, DECIDING = (1, 4, 10), 32, 3  # the prompts that are tried, and how many are asked for


def first_said(tokens: Sequence[int]) -> np.ndarray:
    """For each token, whether it ends a phrase that is new."""
    phrases = [tuple(tokens[max(0, end + 1 - COPIED) : end + 1]) for end in range(len(tokens))]
    return np.array([phrases.index(phrase) == end for end, phrase in enumerate(phrases)], bool)


def signs(routes: Routes, unexplained: np.ndarray) -> Iterator[str]:
    """What a text shows that no fault explains."""
    if not unexplained.any():
        return
    samples = [route.sample for route in routes.values()]
    positions = np.concatenate([route.positions for route in routes.values()])
    chats = np.array([route.sample.chat for route in routes.values() for _ in route.tokens])
    first, second = (np.array([missed[n] for missed in routes.split(unexplained) if len(missed) > n]) for n in (0, 1))
    start = int(positions[unexplained].min())

    if not first.any() and second.mean() > 1 / 2:
        yield "The first token is right and the second wrong, which points to decoding and the cache."
    elif (positions < start).sum() >= TELLING_RUN and unexplained[positions >= start].mean() > QUIET / 2:
        yield f"All is right up to position {start}, which points to a window, the cache's size or RoPE's scaling."
    elif first.mean() > 1 / 2:
        yield "The very first token is wrong, so the fault is already there in prefill, or in the prompt's tokens."
    if first.any() and any(isinstance(s.prompt, str) and s.prompt.endswith("\n") and not s.chat for s in samples):
        yield "A prompt ends in a newline. If the engine was not given that, take it off."
    for kind, among in ("chats", chats), ("raw prompts", ~chats):
        if not unexplained[~among].any() and (~among).sum() * unexplained[among].mean() >= TELLING_RUN * QUIET:
            yield f"Only the {kind} go wrong, which points to the template or to special tokens."
    fresh = unexplained | np.concatenate([first_said(route.tokens) for route in routes.values()])
    tokens = "tokens" if fresh.mean() > 1 - QUIET else "tokens outside its loops"
    if (share := unexplained[fresh].mean()) <= QUIET:
        yield f"{1 - share:.0%} of the {tokens} are right, as with a quiet fault, a sampler or another quantization."
    else:
        yield f"{share:.0%} of the {tokens} are wrong, far more than another quantization would change."


def deciding_prompts(trials: Trials, hypothesis: Hypothesis) -> list[str]:
    """Those after which the fault prints what is farthest from the correct model's choices."""
    model, texts = trials.model, [*map(probe, ("story", "facts", "code")), *paragraphs("eng")[:3]]
    openings = dict.fromkeys(" ".join(text.split()[:words]) for text in texts for words in OPENING_WORDS)
    prompts = [p for p in openings if len(model.tokenizer.encode(p)) + NEW_TOKENS < model.config.context_length]
    gaps = {}
    for prompt, made in zip(prompts, trials.build(hypothesis).generate_many(prompts, NEW_TOKENS), strict=True):
        ids = model.encode(prompt)
        logits = model.run([[ids + made.ids]])[len(ids) - 1 : -1]
        gaps[prompt] = float((logits.amax(1) - logits[torch.arange(len(logits)), made.ids]).sum())
    return [prompt for prompt in sorted(gaps, key=lambda prompt: -gaps[prompt]) if gaps[prompt]]


def suspects(trials: Trials) -> Iterator[Skipped]:
    """A fault that prints every token, where the correct model needs luck, and that leads too little to be named."""
    misses = np.count_nonzero(trials.routes[HEALTHY].logit_gaps)
    if trials.rounding_prints_it or not misses:
        return
    plain = [(spec,) for fault in trials.faults if fault.name not in ROUNDINGS for spec in trials.plain(fault)]
    exact = [h for h in plain if h in trials.routes and not trials.routes[h].logit_gaps.any()]
    if not (leading := [h for h in exact if trials.evidence(HEALTHY).total - trials.evidence(h).total > SUSPICIOUS]):
        return
    in_turn = chain.from_iterable(zip_longest(*(deciding_prompts(trials, h) for h in leading[:DECIDING])))
    prompts = " and ".join(map(repr, list(dict.fromkeys(filter(None, in_turn)))[:DECIDING]))
    sample = f"the engine's {NEW_TOKENS} greedy tokens after {prompts}" if prompts else "log-probabilities"
    names = " or ".join(map(name_of, leading))
    reason = (
        f"With {names} the model prints exactly this text. Without, it misses {misses} of the tokens, "
        f"narrowly enough for rounding to do it. To decide, add {sample}."
    )
    yield Skipped(f"whether it has {names}", reason, essential=True)


def doubts(trials: Trials) -> Iterator[Skipped]:
    """Why text that the correct model fits may still not clear its engine."""
    model, evidence, routes = trials.model, trials.evidence(HEALTHY), trials.routes[HEALTHY]
    # With no bound on the noise, a damaged file or a wrong kernel of ours would excuse any engine.
    if evidence.noise > MOST_NOISE and trials.costs[HEALTHY]:
        reason = (
            f"Rounding alone moves the correct model's logits by {evidence.noise:.2g} on the {model.backend.name} back "
            "end, which would excuse a fault. Run `workbench doctor` on the file, or use another back end."
        )
        yield Skipped("the engine, since the reference is too noisy", reason, essential=True)
    for place, route in routes.items():
        if route.sample.cut_off and route.sample.chat and route.tokens[-1] in model.tokenizer.stop_ids:
            reason = f'{place} ends in a stop token, and yet its finish_reason is "length". Run it for more tokens.'
            yield Skipped("whether it has stop_token_missing", reason, essential=True)
    # An unexplained token or two may be a misread spelling, but that is rare, so it excuses no short text.
    misses = zip(routes, routes.split(evidence.unexplained), strict=True)
    wrong = [place for place, missed in misses if missed.mean() > QUIET]
    if not any(route.sample.output or route.sample.ids for route in routes.values()):
        yield Skipped("any text", "Every output is empty. Give prompts that the model goes on from.", essential=True)
    elif wrong or evidence.unexplained.mean() > 1 / TELLING_RUN:
        reason = f"The correct model would not print {some(wrong) or 'all of this'}. Give three outputs of 48 tokens."
        yield Skipped("a miss in too little text", reason, essential=True)
    yield from suspects(trials)
