"""Runs a hypothesis over the samples, several tokens at a time, and stops as soon as it has lost."""

import itertools
import math
from bisect import bisect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.diagnostics.blame.samples import Sample, at_fault
from workbench.diagnostics.blame.walk import Place, Spelling, Walk
from workbench.model import Model
from workbench.text.vocabulary import utf8

# How many guessed tokens of one sample go in one forward pass. Twice as many are tried as were last accepted.
LEAST_STRIDE, FIRST_STRIDE, LONGEST_STRIDE = 4, 12, 48
GROUP, GROUP_TOKENS = 4, 1024  # the most samples, and prompt tokens, that are replayed together
MOST_COST = 1.5  # of one token, so that one misread spelling cannot sink the true hypothesis
MOST_LOGPROB_MISS, LOGPROB_WEIGHT = 5.0, 0.1  # in log-odds; they count as a sampled token's nats do
NAN_LEAD, TIE_LEAD = 30.0, 0.05  # logits by which the first token wins: beyond any noise, and within it
LEAST_LOGPROB, SURE = -30.0, -1e-3  # a log-probability outside these says little, since servers round it


def settled(logits: Tensor) -> Tensor:
    """Logits on the CPU, as a greedy engine reads them: of equal logits the first wins, and NaN makes all equal."""
    logits = logits.cpu()
    for row in logits.numpy():
        if not np.isfinite(row[top := row.argmax()]):
            row[:], row[0] = 0, NAN_LEAD
        elif (row[top + 1 :] == row[top]).any():
            row[top] += TIE_LEAD
    return logits


def odds(logprob: np.ndarray) -> np.ndarray:
    """Noise in the logits moves the log-odds of a sure token as much as those of an unsure one."""
    logprob = np.clip(logprob, LEAST_LOGPROB, SURE)
    return logprob - np.log(-np.expm1(logprob))


@dataclass(frozen=True, eq=False)
class Route:
    """The tokens that one hypothesis took through one sample."""

    prompt: list[int]
    tokens: list[int]
    ends: list[int]  # how many characters of the output are printed after each
    reported: np.ndarray  # the engine's log-probability of each, or NaN
    logit_gaps: np.ndarray  # the top logit less the chosen one
    costs: np.ndarray  # 0 where the hypothesis would have printed the token; comparable between hypotheses
    missed_stops: np.ndarray  # where a chat ran on past a stop token. A raw prompt is often run for a fixed length.


Routes = Mapping[int, Route]  # by the sample's index


class Opening(NamedTuple):
    """The first tokens of one sample."""

    sample: int
    tokens: int
    ids: list[int] | None = None  # a spelling to take on trust, which saves the walk


def total_cost(routes: Routes) -> float:
    return float(sum(route.costs.sum() for route in routes.values()))


def cost_as_far_as(whole: Routes, partial: Routes) -> float:
    """What one hypothesis paid for the stretch of text that another has got through."""
    return float(sum(whole[i].costs[: bisect(whole[i].ends, route.ends[-1])].sum() for i, route in partial.items()))


def mean_logit_gap(routes: Routes) -> float:
    return float(np.concatenate([route.logit_gaps for route in routes.values()]).mean())


def prompt_ids(model: Model, sample: Sample) -> list[int]:
    return model.encode(sample.prompt_ids or model.tokenizer.encode(sample.text(model.tokenizer)))


def spans(pieces: Iterable[bytes]) -> list[tuple[int, bytes]]:
    pieces = list(pieces)
    return list(zip(itertools.accumulate(map(len, pieces)), pieces, strict=True))


class Follower:
    """One sample under one hypothesis: its walk, and the cache that keeps pace with it."""

    def __init__(self, model: Model, walk: Walk, limit: float) -> None:
        self.walk, self.prompt, self.penalty = walk, prompt_ids(model, walk.sample), model.parts.penalty
        self.cache = model.decoder.new_cache(len(self.prompt) + walk.sample.length - 1)
        self.limit = int(min(limit, model.config.context_length - len(self.prompt) + 1))
        self.snapshots: list = []  # a recurrence can go back only to these
        self.stride, self.guesses = LONGEST_STRIDE if walk.sample.ids else FIRST_STRIDE, walk.guess(1)

    @property
    def left(self) -> int:
        return 0 if self.walk.done else self.limit - len(self.walk.steps)

    @property
    def taken(self) -> list[int]:
        return [step.token for step in self.walk.steps]

    def unfed(self) -> list[int]:
        return (self.prompt + self.taken)[self.cache.length :]

    def feed(self) -> list[int]:
        self.guesses = self.walk.guess(min(self.stride, self.left))
        return self.unfed() + self.guesses[:-1]

    def digest(self, logits: Tensor) -> None:
        """Accepts the guesses up to the first that the hypothesis would not have chosen, and takes back the rest."""
        before = len(self.walk.steps)
        for row, guess in itertools.zip_longest(logits, self.guesses):
            choice = self.penalty(row, self.prompt, self.taken) if self.penalty else row
            if not self.walk.step(choice, row, guess) or self.walk.done:
                break
        length = len(self.prompt) + len(self.walk.steps) - 1
        if not self.cache.states:
            self.cache.truncate(length)
        elif length < self.cache.length:  # this may leave fewer tokens, for `advance` to feed again
            self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= length]
            self.cache.restore(self.snapshots[-1])
        if before:
            self.stride = min(LONGEST_STRIDE, max(LEAST_STRIDE, 2 * (len(self.walk.steps) - before)))

    def reported(self) -> np.ndarray:
        """The engine's log-probability for each step: by its place, or else by its bytes and their offset."""
        sample, taken = self.walk.sample, self.taken
        if (entries := sample.entries) and (entries[0].piece is None or len(entries) == len(sample.ids or ())):
            return np.array([entry.logprob for entry in entries] + [math.nan] * len(taken))[: len(taken)]
        logprobs = dict(zip(spans(entry.piece or b"" for entry in entries), (e.logprob for e in entries), strict=True))
        return np.array([logprobs.get(span, math.nan) for span in spans(self.walk.spelling.pieces[t] for t in taken)])

    def route(self) -> Route:
        steps, reported = self.walk.steps, self.reported()
        logit_gaps, losses, logprobs = np.array([(step.logit_gap, step.loss, step.logprob) for step in steps]).T
        misses = np.nan_to_num(abs(odds(logprobs) - odds(reported))).clip(max=MOST_LOGPROB_MISS)
        stops = np.r_[np.isin(self.taken[:-1], list(self.walk.tokenizer.stop_ids)), False] & self.walk.sample.chat
        costs = np.minimum(losses, MOST_COST) + LOGPROB_WEIGHT * misses + MOST_COST * stops
        return Route(self.prompt, self.taken, [step.to.at for step in steps], reported, logit_gaps, costs, stops)


def advance(model: Model, followers: Sequence[Follower]) -> None:
    """One forward pass. The prompts go alone, since a wrong hypothesis often loses at once, unless ids are known."""
    alike = model.decoder.decoding is model.decoder and not model.config.recurrences
    if not followers[0].walk.steps and not (alike and followers[0].walk.sample.ids):
        decoder = model.decoder
        states = decoder.prefill([(follower.cache, follower.prompt) for follower in followers]).split(1)
    else:
        decoder = model.decoder.decoding
        if model.config.recurrences:  # the tokens that are sure go first, so that a wrong guess costs only what follows
            if behind := [(follower.cache, ids) for follower in followers if (ids := follower.unfed()[:-1])]:
                decoder.prefill(behind)
            for follower in followers:
                follower.snapshots = [*follower.snapshots[:1], *follower.snapshots[1:][-1:], follower.cache.save()]
        fed = decoder.extend([(follower.cache, follower.feed()) for follower in followers])
        states = tuple(x[-max(1, len(follower.guesses)) :] for follower, x in zip(followers, fed, strict=True))
    logits = settled(decoder.logits(torch.cat(states))).split([len(x) for x in states])
    for follower, rows in zip(followers, logits, strict=True):
        follower.digest(rows)


def completed(sample: Sample, model: Model) -> Sample:
    """With the ids of its log-probabilities, if those account for all of its text, and the text of its ids."""
    tokenizer = model.tokenizer
    if sample.chat and sample.prompt_tokens and not (sample.prompt_ids or tokenizer.template_has_bos):
        bare = tokenizer.encode(sample.text(tokenizer), add_bos=False)
        sample = replace(sample, prompt_ids=bare) if len(bare) == sample.prompt_tokens else sample
    ids = [entry.id for entry in sample.entries if entry.id is not None]
    if not sample.ids and ids and all(0 <= id < len(tokenizer) for id in ids):
        texts = (tokenizer.decode(ids, special).strip() for special in (False, True))
        sample = replace(sample, ids=ids) if sample.output.strip() in texts else sample
    printed = b"".join(map(tokenizer.piece, tokenizer.checked(sample.ids))) if sample.ids else utf8(sample.output)
    output = printed.decode("utf-8", "replace")
    return replace(sample, output=output, length=len(sample.ids or tokenizer.encode(output, add_bos=False)))


class Replayer:
    def __init__(self, model: Model, samples: Mapping[str, Sample]) -> None:
        self.samples, lengths = list[Sample](), list[int]()
        for place, sample in samples.items():
            with at_fault(place):
                self.samples.append(completed(sample, model))
                lengths.append(len(prompt_ids(model, self.samples[-1])))
        self.spelling = cache(lambda misprint: Spelling(replace(model.tokenizer, misprint=misprint)))
        self.known = [dict[Place, int]() for _ in samples]
        self.groups: list[list[int]] = []  # short prompts first, so that most hypotheses have lost before the long ones
        for index in np.argsort(lengths, kind="stable").tolist():
            if not self.groups or len(self.groups[-1]) == GROUP or lengths[index] * GROUP > GROUP_TOKENS:
                self.groups.append([])
            self.groups[-1].append(index)

    def forget(self) -> None:
        """Drops the spellings of earlier walks, which a walk takes over wherever it misses."""
        self.known = [{} for _ in self.samples]

    def prompts(self, model: Model) -> list[list[int]]:
        return [prompt_ids(model, sample) for sample in self.samples]

    def replay(
        self, model: Model, lost: Callable[[Routes], bool] = lambda _: False, opening: Opening | None = None
    ) -> tuple[Routes, bool]:
        """Returns the routes through all the samples or one opening, and whether it was cut short."""

        def follower(index: int) -> Follower:
            sample = replace(self.samples[index], ids=opening.ids) if opening and opening.ids else self.samples[index]
            spelling = self.spelling(None if sample.ids else model.tokenizer.misprint)
            walk = Walk(sample, model.tokenizer, spelling, {} if sample.ids else self.known[index])
            return Follower(model, walk, opening.tokens if opening else math.inf)

        routes: dict[int, Route] = {}
        for group in [[opening.sample]] if opening else self.groups:
            followers = {index: follower(index) for index in group}
            while going := [each for each in followers.values() if each.left > 0]:
                advance(model, going)
                routes |= {index: each.route() for index, each in followers.items()}
                if lost(routes):
                    return routes, True
        return dict(sorted(routes.items())), False


def cost_of(model: Model, sample: Sample) -> float:
    """What the model pays to walk one sample."""
    return total_cost(Replayer(model, {"": sample}).replay(model)[0])
