"""Runs a hypothesis over the samples, several tokens at a time, and stops as soon as it has lost."""

import itertools
import math
from bisect import bisect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.diagnostics.blame.samples import Sample, at_fault
from workbench.diagnostics.blame.walk import Point, Spelling, TextWalk
from workbench.model import Model
from workbench.text.vocabulary import utf8

# How many drafted tokens of one sample go in one forward pass. Twice as many are tried as were last accepted.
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

    place: str  # what messages call the sample
    sample: Sample
    prompt: list[int]
    tokens: list[int]
    ends: list[int]  # how many characters of the output are printed after each
    reported: np.ndarray  # the engine's log-probability of each, or NaN
    logit_gaps: np.ndarray  # the top logit less the chosen one
    costs: np.ndarray  # 0 where the hypothesis would have printed the token; comparable between hypotheses
    missed_stops: np.ndarray  # where a chat ran on past a stop token. A raw prompt is often run for a fixed length.

    @property
    def positions(self) -> range:
        return range(len(self.prompt), len(self.prompt) + len(self.tokens))

    def first(self, count: int) -> "Route":
        by_token = "tokens", "ends", "reported", "logit_gaps", "costs", "missed_stops"
        return replace(self, **{name: getattr(self, name)[:count] for name in by_token})

    @property
    def spots(self) -> list[tuple[str, int]]:
        """What pairs each token with another hypothesis's, which may spell the text otherwise."""
        return [(self.place, end) for end in self.ends]


class Routes(dict[str, Route]):
    """One hypothesis's routes, by the place of their sample."""

    lost = False  # and so they were cut short

    @property
    def cost(self) -> float:
        return float(sum(route.costs.sum() for route in self.values()))

    @property
    def logit_gaps(self) -> np.ndarray:
        return np.concatenate([route.logit_gaps for route in self.values()])

    def cost_as_far_as(self, other: "Routes") -> float:
        """What these paid for the stretch of text that the others have got through."""
        return float(sum(self[at].costs[: bisect(self[at].ends, route.ends[-1])].sum() for at, route in other.items()))

    def split(self, values: np.ndarray) -> list[np.ndarray]:
        """A value for each token, sample by sample."""
        return np.split(values, np.cumsum([len(route.tokens) for route in self.values()])[:-1])


class Opening(NamedTuple):
    """The first tokens of one sample."""

    place: str
    tokens: int
    ids: list[int] | None = None  # a spelling to take on trust, which saves the walk


def prompt_ids(model: Model, sample: Sample) -> list[int]:
    return model.encode(sample.prompt_ids or model.tokenizer.encode(sample.text(model.tokenizer)))


def with_offsets(pieces: Sequence[bytes]) -> list[tuple[int, bytes]]:
    return list(zip(itertools.accumulate(map(len, pieces)), pieces, strict=True))


class Follower(TextWalk):
    """A walk under one hypothesis, and the cache that keeps pace with it."""

    def __init__(self, model: Model, sample: Sample, spelling: Spelling, known: dict[Point, int], most: float) -> None:
        super().__init__(sample, model.tokenizer, spelling, known)
        self.prompt, self.penalty = prompt_ids(model, sample), model.parts.penalty
        self.cache = model.decoder.new_cache(len(self.prompt) + sample.length - 1)
        self.limit = int(min(most, model.config.context_length - len(self.prompt) + 1))
        self.snapshots: list = []  # a recurrence can go back only to these
        self.stride, self.drafts = LONGEST_STRIDE if sample.ids else FIRST_STRIDE, self.draft(1)

    @property
    def left(self) -> int:
        return 0 if self.done else self.limit - len(self.moves)

    @property
    def taken(self) -> list[int]:
        return [move.token for move in self.moves]

    def unfed(self) -> list[int]:
        return (self.prompt + self.taken)[self.cache.length :]

    def feed(self) -> list[int]:
        self.drafts = self.draft(min(self.stride, self.left))
        return self.unfed() + self.drafts[:-1]

    def digest(self, logits: Tensor) -> None:
        """Accepts the drafts up to the first that the hypothesis would not have chosen, and takes back the rest."""
        before = len(self.moves)
        for row, draft in itertools.zip_longest(logits, self.drafts):
            choice = self.penalty(row, self.prompt, self.taken) if self.penalty else row
            if not self.step(choice, row, draft) or self.done:
                break
        length = len(self.prompt) + len(self.moves) - 1
        if not self.cache.states:
            self.cache.truncate(length)
        elif length < self.cache.length:  # this may leave fewer tokens, for `advance` to feed again
            self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= length]
            self.cache.restore(self.snapshots[-1])
        if before:
            self.stride = min(LONGEST_STRIDE, max(LEAST_STRIDE, 2 * (len(self.moves) - before)))

    def reported(self) -> np.ndarray:
        """The engine's log-probability for each token: by its index, or else by its bytes and their offset."""
        entries, taken = self.sample.entries, self.taken
        logprobs = [entry.logprob for entry in entries]
        if entries and (entries[0].piece is None or len(entries) == len(self.sample.ids or ())):
            return np.array(logprobs + [math.nan] * len(taken))[: len(taken)]
        theirs = dict(zip(with_offsets([entry.piece or b"" for entry in entries]), logprobs, strict=True))
        return np.array([theirs.get(key, math.nan) for key in with_offsets([self.spelling.pieces[t] for t in taken])])

    def route(self, place: str) -> Route:
        reported, ends = self.reported(), [move.to.at for move in self.moves]
        logit_gaps, losses, logprobs = np.array([(move.logit_gap, move.loss, move.logprob) for move in self.moves]).T
        misses = np.nan_to_num(abs(odds(logprobs) - odds(reported))).clip(max=MOST_LOGPROB_MISS)
        stops = np.r_[np.isin(self.taken[:-1], list(self.tokenizer.stop_ids)), False] & self.sample.chat
        costs = np.minimum(losses, MOST_COST) + LOGPROB_WEIGHT * misses + MOST_COST * stops
        return Route(place, self.sample, self.prompt, self.taken, ends, reported, logit_gaps, costs, stops)


def advance(model: Model, followers: Sequence[Follower]) -> None:
    """One forward pass. The prompts go alone, since a wrong hypothesis often loses at once, unless ids are known."""
    alike = model.decoder.decoding is model.decoder and not model.config.recurrences
    if not followers[0].moves and not (alike and followers[0].sample.ids):
        decoder = model.decoder
        states = decoder.prefill([(follower.cache, follower.prompt) for follower in followers]).split(1)
    else:
        decoder = model.decoder.decoding
        if model.config.recurrences:  # the tokens that are sure go first, so that a wrong draft costs only what follows
            if behind := [(follower.cache, ids) for follower in followers if (ids := follower.unfed()[:-1])]:
                decoder.prefill(behind)
            for follower in followers:
                follower.snapshots = [*follower.snapshots[:1], *follower.snapshots[1:][-1:], follower.cache.save()]
        fed = decoder.extend([(follower.cache, follower.feed()) for follower in followers])
        states = tuple(x[-max(1, len(follower.drafts)) :] for follower, x in zip(followers, fed, strict=True))
    logits = settled(decoder.logits(torch.cat(states))).split([len(x) for x in states])
    for follower, rows in zip(followers, logits, strict=True):
        follower.digest(rows)


def completed(sample: Sample, model: Model) -> Sample:
    """With the ids of its log-probabilities, if those account for all of its text, and the text of its ids."""
    tokenizer = model.tokenizer
    if sample.chat and sample.prompt_tokens and not sample.prompt_ids:  # the count tells how the engine wrote the chat
        own, *others = sample.readings(tokenizer)
        if len(own) != sample.prompt_tokens:
            sample = replace(sample, prompt_ids=next((ids for ids in others if len(ids) == sample.prompt_tokens), None))
    ids = [entry.id for entry in sample.entries if entry.id is not None]
    if not sample.ids and ids and all(0 <= id < len(tokenizer) for id in ids):
        texts = (tokenizer.decode(ids, special).strip() for special in (False, True))
        sample = replace(sample, ids=ids) if sample.output.strip() in texts else sample
    printed = b"".join(map(tokenizer.piece, tokenizer.checked(sample.ids))) if sample.ids else utf8(sample.output)
    output = printed.decode("utf-8", "replace")
    return replace(sample, output=output, length=len(sample.ids or tokenizer.encode(output, add_bos=False)))


class Replayer:
    def __init__(self, model: Model, samples: Mapping[str, Sample]) -> None:
        self.model, self.samples, lengths = model, dict[str, Sample](), {}
        for place, sample in samples.items():
            with at_fault(place):
                self.samples[place] = completed(sample, model)
                lengths[place] = len(prompt_ids(model, self.samples[place]))
        self.spelling = cache(lambda misprint: Spelling(replace(model.tokenizer, misprint=misprint)))
        self.known: dict[str, dict[Point, int]] = {}  # earlier walks' spellings, which a walk takes where it misses
        self.groups: list[list[str]] = []  # short prompts first, so that most hypotheses have lost before the long ones
        for place in sorted(lengths, key=lengths.__getitem__):
            if not self.groups or len(self.groups[-1]) == GROUP or lengths[place] * GROUP > GROUP_TOKENS:
                self.groups.append([])
            self.groups[-1].append(place)

    def of(self, samples: Mapping[str, Sample]) -> "Replayer":
        """One for other samples, which need not index the vocabulary again."""
        other = Replayer(self.model, samples)
        other.spelling = self.spelling
        return other

    def cost_of(self, sample: Sample) -> float:
        """What the correct model pays to walk one sample."""
        return self.of({"": sample}).replay(self.model).cost

    def replay(
        self, model: Model, lost: Callable[[Routes], bool] | None = None, opening: Opening | None = None
    ) -> Routes:
        """Through all the samples or one opening, or until the hypothesis has `lost`."""

        def follower(place: str) -> Follower:
            sample = replace(self.samples[place], ids=opening.ids) if opening and opening.ids else self.samples[place]
            spelling = self.spelling(None if sample.ids else model.tokenizer.misprint)
            known = {} if sample.ids else self.known.setdefault(place, {})
            return Follower(model, sample, spelling, known, opening.tokens if opening else math.inf)

        routes = Routes()
        for group in [[opening.place]] if opening else self.groups:
            followers = {place: follower(place) for place in group}
            while going := [each for each in followers.values() if each.left > 0]:
                advance(model, going)
                routes.update((place, each.route(place)) for place, each in followers.items())
                if lost and lost(routes):
                    routes.lost = True
                    return routes
        return Routes((place, routes[place]) for place in self.samples if place in routes)
