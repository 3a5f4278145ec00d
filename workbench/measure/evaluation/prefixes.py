"""Likelihoods and generations for many prompts, with the tokens that they share computed once."""

from collections.abc import Iterator, Mapping, Sequence
from operator import itemgetter
from typing import Any

import torch
from more_itertools import chunked, constrained_batches, longest_common_prefix, map_reduce
from torch import Tensor

from workbench.engine.cache import Cache
from workbench.engine.decoder import Decoder
from workbench.engine.generation import BATCH, Generation, decode_many
from workbench.model import LOGIT_ROWS, Model

Ids = tuple[int, ...]
Likelihood = tuple[float, bool]  # log p of a continuation, and whether greedy decoding would give it
BATCH_TOKENS = 2048  # of context in one batch, since each context holds a cache of its own
PROMPT_ENDING = 16  # tokens in which `Model.begin` looks for an open <think>


def shared_stem(decoder: Decoder, prompts: Sequence[Ids], spare: int, planned: int) -> Cache:
    """Returns a cache of what all the prompts begin with, leaving each at least `spare` tokens of its own."""
    stem, cache = list(longest_common_prefix(ids[:-spare] for ids in prompts)), decoder.new_cache(planned)
    if stem and prompts[1:]:
        decoder.prefill([(cache, stem)])
    return cache


def by_length(decoder: Decoder, lengths: Sequence[int]) -> list[list[int]]:
    """Returns the indices of the sequences that can share a stem. LongRoPE turns a long one in its own way."""
    limit = decoder.config.rope.long_after
    return list(map_reduce(range(len(lengths)), lambda index: limit is not None and lengths[index] > limit).values())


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


def likelihoods(decoder: Decoder, pairs: Sequence[tuple[Ids, Ids]]) -> list[Likelihood]:
    """Scores each (context, ending)."""
    lengths, found = [len(context) + len(ending[:-1]) for context, ending in pairs], {}
    for group in by_length(decoder, lengths):
        endings = map_reduce((pairs[index] for index in group), itemgetter(0), itemgetter(1))  # by context
        stem = shared_stem(decoder, list(endings), 1, lengths[group[0]])
        for contexts in constrained_batches(endings, BATCH_TOKENS, BATCH, strict=False):
            feeds = [(stem.fork(), context[stem.length :]) for context in contexts]
            firsts = decoder.logits(decoder.prefill(feeds)).log_softmax(-1).split(1)
            for context, (cache, _), first in zip(contexts, feeds, firsts, strict=True):
                for some in chunked(endings[context], BATCH):
                    for ending, likelihood in zip(some, score_endings(decoder, cache, first, some), strict=True):
                        found[context, ending] = likelihood
    return [found[pair] for pair in pairs]


def generations(model: Model, prompts: Sequence[tuple[Ids, Mapping[str, Any]]]) -> list[Generation]:
    """Continues each (prompt, options of `generate`) in a rolling batch."""
    lengths, found = [len(ids) + options["max_tokens"] - 1 for ids, options in prompts], {}
    for group in by_length(model.decoder, lengths):
        stem = shared_stem(model.decoder, [prompts[index][0] for index in group], PROMPT_ENDING, lengths[group[0]])
        indices = {model.begin(prompts[index][0][stem.length :], **prompts[index][1]): index for index in group}
        for sequence in indices:
            sequence.context -= stem.length
        for sequence in decode_many(model.decoder, list(indices), stem):
            found[indices[sequence]] = sequence.result(model.backend.name)
    return [found[index] for index in range(len(prompts))]
