"""What a text shows when no fault explains it: where the correct model begins to miss."""

from collections.abc import Iterator, Sequence

import numpy as np

from workbench.diagnostics.blame.replay import Route
from workbench.diagnostics.blame.samples import Sample

TELLING_RUN = 24  # tokens that must be right, for it to be more than chance that the misses lie elsewhere
QUIET = 0.25  # the share of unexplained tokens up to which a text still reads as the model's own
COPIED = 4  # tokens in a row that were said before. Any model goes on with a loop, so that shows nothing.


def first_said(tokens: Sequence[int]) -> np.ndarray:
    """For each token, whether it ends a phrase that is new."""
    phrases = [tuple(tokens[max(0, end + 1 - COPIED) : end + 1]) for end in range(len(tokens))]
    return np.array([phrases.index(phrase) == end for end, phrase in enumerate(phrases)], bool)


def signs(samples: Sequence[Sample], routes: Sequence[Route], unexplained: np.ndarray) -> Iterator[str]:
    if not unexplained.any():
        return
    misses = np.split(unexplained, np.cumsum([len(route.tokens) for route in routes])[:-1])
    positions = np.concatenate([len(route.prompt) + np.arange(len(route.tokens)) for route in routes])
    chats = np.concatenate([[sample.chat] * len(missed) for sample, missed in zip(samples, misses, strict=True)])
    first, second = (np.array([missed[n] for missed in misses if len(missed) > n]) for n in (0, 1))
    start = int(positions[unexplained].min())

    if not first.any() and second.mean() > 1 / 2:
        yield "The first token is right and the second wrong, so prefill works and decoding does not: see to the cache."
    elif (positions < start).sum() >= TELLING_RUN and unexplained[positions >= start].mean() > QUIET / 2:
        yield f"All is right up to position {start}, which points to a window, the cache's size or RoPE's scaling."
    elif first.mean() > 1 / 2:
        yield "The very first token is wrong, so the fault is already there in prefill, or in the prompt's tokens."
    if first.any() and any(isinstance(s.prompt, str) and s.prompt.endswith("\n") and not s.chat for s in samples):
        yield "A prompt ends in a newline. If the engine was not given that, take it off."
    for kind, among in ("chats", chats), ("raw prompts", ~chats):
        if not unexplained[~among].any() and (~among).sum() * unexplained[among].mean() >= TELLING_RUN * QUIET:
            yield f"Only the {kind} go wrong, which points to the template or to special tokens."
    fresh = unexplained | np.concatenate([first_said(route.tokens) for route in routes])
    tokens = "tokens" if fresh.mean() > 1 - QUIET else "tokens outside its loops"
    if (share := unexplained[fresh].mean()) <= QUIET:
        yield f"{1 - share:.0%} of the {tokens} are right, as with a quiet fault, a sampler or another quantization."
    else:
        yield f"{share:.0%} of the {tokens} are wrong, far more than another quantization would change."
