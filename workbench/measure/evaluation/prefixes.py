"""Likelihoods for many prompts, with the tokens that they share computed once."""

from collections.abc import Iterator, Sequence
from operator import itemgetter

import torch
from more_itertools import chunked, constrained_batches, map_reduce
from torch import Tensor

from workbench.engine.cache import Cache
from workbench.engine.decoder import Decoder
from workbench.engine.stems import Stems
from workbench.kernels.reference import BATCH
from workbench.model import LOGIT_ROWS

Ids = tuple[int, ...]
Likelihood = tuple[float, bool]  # log p of a continuation, and whether greedy decoding would give it
BATCH_TOKENS = 2048  # of context in one batch, since each context holds a cache of its own


def pick(log_probabilities: Tensor, targets: Tensor) -> Likelihood:
    chosen = log_probabilities.gather(1, targets[:, None])
    return float(chosen.sum()), bool((log_probabilities.argmax(1) == targets).all())


def score_endings(decoder: Decoder, cache: Cache, first: Tensor, endings: Sequence[Ids]) -> Iterator[Likelihood]:
    """`first` is [1, vocabulary] log p after the context, which is all that an ending of one token needs."""
    feeds = [(cache.fork(), ending[:-1]) for ending in endings if ending[1:]]
    states = iter(decoder.extend(feeds) if feeds else ())
    for ending in endings:
        targets = torch.tensor(ending, dtype=torch.int64, device=first.device)
        parts = [pick(first, targets[:1])] if ending else []
        if ending[1:]:
            chunks = zip(next(states).split(LOGIT_ROWS), targets[1:].split(LOGIT_ROWS), strict=True)
            parts += [pick(decoder.logits(x).log_softmax(-1), y) for x, y in chunks]
        yield sum(total for total, _ in parts), all(greedy for _, greedy in parts)


def likelihoods(stems: Stems, pairs: Sequence[tuple[Ids, Ids]]) -> list[Likelihood]:
    """Scores each (context, ending)."""
    lengths, found = [len(context) + len(ending[:-1]) for context, ending in pairs], {}
    decoder = stems.decoder
    for group in stems.groups(lengths):
        endings = map_reduce((pairs[index] for index in group), itemgetter(0), itemgetter(1))  # by context
        stem = stems.of(list(endings), lengths[group[0]])
        for contexts in constrained_batches(endings, BATCH_TOKENS, BATCH, strict=False):
            feeds = [(stem.fork(), context[stem.length :]) for context in contexts]
            firsts = decoder.logits(decoder.prefill(feeds)).log_softmax(-1).split(1)
            for context, (cache, _), first in zip(contexts, feeds, firsts, strict=True):
                for some in chunked(endings[context], BATCH):
                    for ending, likelihood in zip(some, score_endings(decoder, cache, first, some), strict=True):
                        found[context, ending] = likelihood
    return [found[pair] for pair in pairs]
