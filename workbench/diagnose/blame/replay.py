"""Runs a hypothesis over the samples, several tokens at a time, and stops as soon as it has lost."""

import itertools
import math
from bisect import bisect
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.diagnose.blame.samples import Sample
from workbench.diagnose.blame.walk import Place, Spelling, Walk
from workbench.engine.model import Model
from workbench.errors import WorkbenchError
from workbench.text.vocabulary import utf8

FIRST_STRIDE, LONGEST_STRIDE = 8, 48  # guessed tokens of one sample in one forward pass
MOST_COST = 1.5  # of one token
GROUP, GROUP_TOKENS = 4, 1024  # the most samples, and prompt tokens, that are replayed together


def settled(logits: Tensor) -> Tensor:
    """Logits on the CPU, as a greedy engine reads them: of equal logits the first wins, and NaN makes all equal."""
    logits = logits.cpu()
    for row in logits.numpy():
        if not np.isfinite(row[top := row.argmax()]):
            row[:], row[0] = 0, 30
        elif (row[top + 1 :] == row[top]).any():
            row[top] += 0.05
    return logits


def odds(logprob: np.ndarray) -> np.ndarray:
    """Noise in the logits moves the log-odds of a sure token as much as those of an unsure one."""
    logprob = np.clip(logprob, -30, -1e-3)
    return logprob - np.log(-np.expm1(logprob))


@dataclass(frozen=True, eq=False)
class Route:
    """The tokens that one hypothesis took through one sample."""

    prompt: list[int]
    tokens: list[int]
    ends: list[int]  # how many characters of the output are printed after each
    reported: np.ndarray  # the engine's log-probability of each, or NaN
    costs: np.ndarray


@dataclass(frozen=True, eq=False)
class Replay:
    cost: float  # 0 if the hypothesis would have printed every token; comparable between hypotheses
    rate: float  # the cost for each token walked
    logit_gap: float  # the mean, over the tokens walked, of the top logit less the chosen one
    lost: bool
    routes: list[Route]  # for each sample, if it ran to the end


class Pace(NamedTuple):
    """How much a hypothesis may cost: a share of what the leader paid for the same stretch of text, plus slack."""

    leader: Replay
    share: float
    slack: float

    def allows(self, replay: Replay) -> bool:
        return replay.cost <= self.share * self.leader.cost + self.slack

    def outruns(self, routes: Mapping[int, Route]) -> bool:
        theirs = self.leader.routes
        paid = sum(theirs[i].costs[: bisect(theirs[i].ends, route.ends[-1])].sum() for i, route in routes.items())
        return sum(route.costs.sum() for route in routes.values()) > self.share * paid + self.slack


def prompt_ids(model: Model, sample: Sample) -> list[int]:
    return model.encode(sample.prompt_ids or sample.text(model.tokenizer))


class Follower:
    """One sample under one hypothesis: its walk, and the cache that keeps pace with it."""

    def __init__(self, model: Model, sample: Sample, spelling: Spelling, known: dict[Place, int]) -> None:
        self.sample, self.walk = sample, Walk(sample, model.tokenizer, spelling, known)
        self.prompt = prompt_ids(model, sample)
        self.cache = model.decoder.new_cache(len(self.prompt) + sample.length - 1)
        self.room = model.config.context_length - len(self.prompt) + 1
        self.snapshots = [self.cache.save()] if self.cache.states else []  # a recurrence goes back only to these
        self.stride, self.guesses = FIRST_STRIDE, list[int]()

    def left(self, limit: float) -> int:
        return 0 if self.walk.done else int(min(limit, self.room)) - len(self.walk.steps)

    def feed(self, limit: float) -> list[int]:
        self.guesses = self.walk.guess(min(self.stride, self.left(limit)))
        return self.taken()[self.cache.length :] + self.guesses[:-1]

    def taken(self) -> list[int]:
        return self.prompt + [step.token for step in self.walk.steps]

    def take_back(self, length: int) -> None:
        """Leaves the cache with so many tokens. A recurrence may be left with fewer, for `advance` to feed again."""
        if not self.snapshots:
            self.cache.truncate(length)
        elif length < self.cache.length:
            self.snapshots = [snapshot for snapshot in self.snapshots if snapshot.length <= length]
            self.cache.restore(self.snapshots[-1])

    def digest(self, logits: Tensor) -> None:
        """Accepts the guesses up to the first that the hypothesis would not have chosen, and takes back the rest."""
        before = len(self.walk.steps)
        for row, guess in itertools.zip_longest(logits, self.guesses):
            if not self.walk.step(row, guess) or self.walk.done:
                break
        self.take_back(len(self.prompt) + len(self.walk.steps) - 1)
        self.stride = min(LONGEST_STRIDE, max(4, 2 * (len(self.walk.steps) - before)))

    def reported(self) -> np.ndarray:
        """The engine's log-probability for each step: by its place, or else by its bytes and their offset."""
        entries, steps = self.sample.entries, self.walk.steps
        if entries and (entries[0].piece is None or len(entries) == len(self.sample.ids or ())):
            return np.array([entry.logprob for entry in entries] + [math.nan] * len(steps))[: len(steps)]
        logprobs = dict(zip(spans(entry.piece or b"" for entry in entries), (e.logprob for e in entries), strict=True))
        return np.array(
            [logprobs.get(span, math.nan) for span in spans(self.walk.spelling.pieces[s.token] for s in steps)]
        )

    def route(self) -> Route:
        steps, reported = self.walk.steps, self.reported()
        misses = np.nan_to_num(abs(odds(np.array([step.logprob for step in steps])) - odds(reported)))
        costs = np.minimum([step.loss for step in steps], MOST_COST) + misses.clip(max=5) / 10
        return Route(self.prompt, [step.token for step in steps], [step.to.at for step in steps], reported, costs)


def spans(pieces: Iterable[bytes]) -> list[tuple[int, bytes]]:
    pieces = list(pieces)
    return list(zip(itertools.accumulate(map(len, pieces)), pieces, strict=True))


class Replayer:
    def __init__(self, model: Model, samples: dict[str, Sample]) -> None:
        self.spelling = Spelling(model.tokenizer.vocabulary)
        self.exact = False  # whether to run without the back end's rounding, which is slower
        self.samples, lengths = list[Sample](), list[int]()
        for place, sample in samples.items():
            try:
                sample = self.completed(sample, model)
                length = len(sample.ids or model.tokenizer.encode(sample.output, add_bos=False))
                self.samples.append(replace(sample, length=length))
                lengths.append(len(prompt_ids(model, self.samples[-1])))
            except WorkbenchError as error:
                raise WorkbenchError(f"{place}: {error}") from None
        self.known = [dict[Place, int]() for _ in samples]
        self.groups: list[list[int]] = []  # short prompts first, so that most hypotheses have lost before the long ones
        for index in np.argsort(lengths, kind="stable").tolist():
            if not self.groups or len(self.groups[-1]) == GROUP or lengths[index] * GROUP > GROUP_TOKENS:
                self.groups.append([])
            self.groups[-1].append(index)

    def completed(self, sample: Sample, model: Model) -> Sample:
        """With the ids of its log-probabilities, if those account for all of its text, and the text of its ids."""
        if sample.chat and sample.prompt_tokens and not (sample.prompt_ids or model.tokenizer.template_has_bos):
            bare = model.tokenizer.encode(sample.text(model.tokenizer), add_bos=False)
            sample = replace(sample, prompt_ids=bare) if len(bare) == sample.prompt_tokens else sample
        ids = [entry.id for entry in sample.entries if entry.id is not None]
        if not sample.ids and ids and all(0 <= id < len(model.tokenizer) for id in ids):
            texts = (model.tokenizer.decode(ids, special).strip() for special in (False, True))
            sample = replace(sample, ids=ids) if sample.output.strip() in texts else sample
        if sample.ids:
            printed = b"".join(self.spelling.pieces[id] for id in model.tokenizer.checked(sample.ids))
            return replace(sample, output=printed.decode("utf-8", "replace"))
        return replace(sample, output=utf8(sample.output).decode("utf-8", "replace"))

    def prompts(self, model: Model) -> list[list[int]]:
        return [prompt_ids(model, sample) for sample in self.samples]

    def replay(self, model: Model, pace: Pace | None = None, opening: int | None = None) -> Replay:
        """Stops when it falls behind the `pace`, or after an `opening` of so many tokens of the shortest samples."""
        model = model.precise() if self.exact else model
        followers, routes = dict[int, Follower](), dict[int, Route]()
        limit, lost = opening or math.inf, False
        for group in self.groups[: 1 if opening else None]:
            followers |= {i: Follower(model, self.samples[i], self.spelling, self.known[i]) for i in group}
            while not lost and (going := [followers[i] for i in group if followers[i].left(limit) > 0]):
                advance(model, going, limit)
                routes |= {index: followers[index].route() for index in group}
                lost = pace is not None and pace.outruns(routes)
            for index in group:
                del followers[index].cache, followers[index].snapshots
            if lost:
                break
        cost = float(sum(route.costs.sum() for route in routes.values()))
        logit_gaps = [step.logit_gap for follower in followers.values() for step in follower.walk.steps]
        whole = [] if opening or lost else [routes[index] for index in sorted(routes)]
        return Replay(cost, cost / len(logit_gaps), float(np.mean(logit_gaps)), lost, whole)


def advance(model: Model, followers: Sequence[Follower], limit: float) -> None:
    if model.config.recurrences:  # the tokens that are sure go first, so that a wrong guess costs only what follows
        if behind := [(f.cache, ids) for f in followers if (ids := f.taken()[f.cache.length : -1])]:
            model.decoder.prefill(behind)
        for follower in followers:
            follower.snapshots = [follower.snapshots[0], *follower.snapshots[1:][-1:], follower.cache.save()]
    fed = model.decoder.extend([(follower.cache, follower.feed(limit)) for follower in followers])
    states = [x[-max(1, len(follower.guesses)) :] for follower, x in zip(followers, fed, strict=True)]
    logits = settled(model.decoder.logits(torch.cat(states))).split([len(x) for x in states])
    for follower, rows in zip(followers, logits, strict=True):
        follower.digest(rows)
