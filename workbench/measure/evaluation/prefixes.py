"""Likelihoods and generations for many prompts, with the tokens that they share computed once."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any

import torch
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
    columns = takewhile(lambda column: len(set(column)) == 1, zip(*(ids[:-spare] for ids in prompts), strict=False))
    stem, cache = [column[0] for column in columns], decoder.new_cache(planned)
    if stem and prompts[1:]:
        decoder.prefill([(cache, stem)])
    return cache


def by_length(decoder: Decoder, lengths: Sequence[int]) -> list[list[int]]:
    """Returns the indices of the sequences that can share a stem. LongRoPE turns a long one in its own way."""
    limit, groups = decoder.config.rope.long_after, dict[bool, list[int]]()
    for index, length in enumerate(lengths):
        groups.setdefault(limit is not None and length > limit, []).append(index)
    return list(groups.values())


def batches(contexts: Sequence[Ids]) -> Iterator[list[Ids]]:
    batch: list[Ids] = []
    for context in contexts:
        if batch and (len(batch) == BATCH or sum(map(len, [*batch, context])) > BATCH_TOKENS):
            yield batch
            batch = []
        batch.append(context)
    if batch:
        yield batch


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


def likelihoods(decoder: Decoder, pairs: Sequence[tuple[Ids, Ids]]) -> Iterator[tuple[int, Likelihood]]:
    """Scores each (context, ending), and yields it with its index as it is done."""
    lengths = [len(context) + len(ending[:-1]) for context, ending in pairs]
    for group in by_length(decoder, lengths):
        yield from score_group(decoder, {index: pairs[index] for index in group}, lengths[group[0]])


def score_group(
    decoder: Decoder, pairs: Mapping[int, tuple[Ids, Ids]], planned: int
) -> Iterator[tuple[int, Likelihood]]:
    sharing: dict[Ids, list[int]] = {}
    for index, (context, _) in pairs.items():
        sharing.setdefault(context, []).append(index)
    stem = shared_stem(decoder, list(sharing), 1, planned)
    for batch in batches(list(sharing)):
        caches = [stem.fork() for _ in batch]
        feeds = [(cache, context[stem.length :]) for cache, context in zip(caches, batch, strict=True)]
        firsts = decoder.logits(decoder.prefill(feeds)).log_softmax(-1).split(1)
        for context, cache, first in zip(batch, caches, firsts, strict=True):
            for start in range(0, len(sharing[context]), BATCH):
                indices = sharing[context][start : start + BATCH]
                yield from zip(
                    indices, score_endings(decoder, cache, first, [pairs[i][1] for i in indices]), strict=True
                )


def generations(model: Model, prompts: Sequence[tuple[Ids, Mapping[str, Any]]]) -> Iterator[tuple[int, Generation]]:
    """Continues each (prompt, options of `generate`) in a rolling batch, and yields it with its index as it ends."""
    lengths = [len(ids) + options["max_tokens"] - 1 for ids, options in prompts]
    for group in by_length(model.decoder, lengths):
        stem = shared_stem(model.decoder, [prompts[index][0] for index in group], PROMPT_ENDING, lengths[group[0]])
        indices = {model.begin(prompts[index][0][stem.length :], **prompts[index][1]): index for index in group}
        for sequence in indices:
            sequence.context -= stem.length
        for sequence in decode_many(model.decoder, list(indices), stem):
            yield indices[sequence], sequence.result(model.backend.name)
