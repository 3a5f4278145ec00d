"""How likely the engine's text is under a hypothesis, given that no two engines round alike.

An engine's logits are the hypothesis's plus noise, and the top of noisy logits is a draw from their softmax at a
temperature as large as the noise. So greedy and sampled text have one likelihood. The noise is measured for each
hypothesis and position, from a second run with other rounding: a fault can make a model a hundred times as sensitive.
"""

import math
from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.diagnose.blame.replay import Route, odds, settled
from workbench.diagnose.blame.samples import Sample
from workbench.engine.model import LOGIT_ROWS, Model

# Multiples of the measured noise. An engine may be anything from nearly exact up to ROUGHEST; the levels past that
# describe a fault that merely acts like more noise.
LEVELS = np.array([0.02, 0.1, 0.25, 0.45, 0.75, 1.25, 2, 3.5, 6, 10, 20])
ROUGHEST = 5
# The multiple of a sampler's temperature that goes with each level. top-k and top-p act like a lower temperature.
SHARPENINGS = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2, 3])
CAP = 8.0  # nats. One token counts for no more, since the walk can misread a spelling.
MISSED_STOP = 25.0  # nats
LEAST_NOISE = 1e-4
SURE = -1e-3  # a log-probability above this says little, since servers round it
# A reported log-probability's error, in units of what the rough run's noise would do to it. Over 200 tokens llama.cpp
# averages up to 0.9 and transformers in bfloat16 1.0, and neither leans one way by more than 0.1.
MOST_LOGPROB_ERROR, MOST_LOGPROB_BIAS = 1.7, 0.5
LOGPROB_CAP = 8.0  # of one token, in those units
LOGPROB_ROUNDING = 3e-3  # what printing two decimals does
CONTENDERS, BINS, BIN = 64, 256, 0.125


@dataclass(frozen=True, eq=False)
class Evidence:
    """Each array has a row for each level of noise, and a column for each token of all the samples."""

    nll: np.ndarray  # -log p
    expected: np.ndarray  # its mean, if the hypothesis is true
    variance: np.ndarray
    logit_gaps: np.ndarray  # [tokens]
    floors: np.ndarray  # [tokens]: the logit gap to expect from the roughest engine's noise
    favourites: list[int]  # the token that the hypothesis would have printed
    places: np.ndarray  # [tokens]: the sample and the character, as one number, for pairing with another hypothesis
    logprob_errors: list[np.ndarray]  # for each sample, [2, reported tokens]: each one's error, and the error to expect

    @property
    def level(self) -> int:
        return int(self.nll[: ROUGHEST + 1].sum(1).argmin())

    @property
    def total(self) -> float:
        return float(self.nll[self.level].sum())

    @property
    def total_as_noise(self) -> float:
        """The least NLL, if the engine may be as noisy as it likes."""
        return float(self.nll.sum(1).min())

    @property
    def excess(self) -> np.ndarray:
        return (self.nll - self.expected)[ROUGHEST]

    @property
    def unexplained(self) -> np.ndarray:
        return self.excess > 0.75 * CAP

    @property
    def fits(self) -> bool:
        """Within three standard deviations of what is expected, with one misread token forgiven in every 150."""
        forgiven = CAP * max(1, len(self.logit_gaps) / 150)
        near = self.excess.sum() <= 3 * math.sqrt(self.variance[ROUGHEST].sum()) + forgiven
        return bool(near and self.unexplained.sum() <= 2 + len(self.logit_gaps) / 50)  # chaos is no excuse for those

    @property
    def logprob_error(self) -> float:
        """The mean distance of the reported log-probabilities from the hypothesis's."""
        errors = np.hstack(self.logprob_errors)[0]
        return float(abs(errors).mean()) if len(errors) else 0.0

    @property
    def logprobs_agree(self) -> bool:
        """In each sample and in all together, allowing three standard errors."""
        for errors, expected in [*self.logprob_errors, np.hstack(self.logprob_errors)]:
            if len(errors):
                scores, luck = (errors / expected).clip(-LOGPROB_CAP, LOGPROB_CAP), 3 / math.sqrt(len(errors))
                if (
                    abs(scores).mean() > MOST_LOGPROB_ERROR + luck
                    or abs(scores.mean()) > MOST_LOGPROB_BIAS + 1.5 * luck
                ):
                    return False
        return True

    def lead_over(self, other: "Evidence") -> float:
        """By how many nats this is the likelier, after allowing three standard deviations for luck."""
        places, index = np.unique(np.r_[self.places, other.places], return_inverse=True)
        gains = np.bincount(index, np.r_[-self.nll[self.level], other.nll[other.level]], len(places))
        luck = min(self.variance[self.level].sum(), len(gains) * gains.var())
        return other.total - self.total - 3 * math.sqrt(luck)


class Reading(NamedTuple):
    """What a hypothesis makes of one route. Each array has a row for each token."""

    gaps: Tensor  # from the top logit down to each contender's
    counts: Tensor  # how many tokens each contender stands for
    logit_gaps: Tensor  # the gap of the chosen token
    logprobs: np.ndarray  # of the chosen token
    noise: np.ndarray  # the standard deviation of what rounding does to the leading logits
    favourites: list[int]


def route_logits(model: Model, route: Route) -> Iterator[Tensor]:
    states = model.states(route.prompt + route.tokens[:-1])[len(route.prompt) - 1 :]
    return (settled(model.decoder.logits(chunk)) for chunk in states.split(LOGIT_ROWS))


def contenders(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's gaps and counts: the leading tokens one by one, and the rest as a histogram."""
    gaps = logits.amax(1, keepdim=True) - logits
    leading, tokens = gaps.topk(min(CONTENDERS, gaps.shape[1]), largest=False)
    bins = (gaps / BIN).round().clamp(max=BINS).long().scatter(1, tokens, BINS)
    counts = torch.zeros(len(gaps), BINS + 1).scatter_add(1, bins, torch.ones_like(gaps))[:, :BINS]
    centres = (BIN * torch.arange(BINS)).expand_as(counts).maximum(leading[:, -1:])
    return torch.cat([leading, centres], 1), torch.cat([torch.ones_like(leading), counts], 1)


def read(model: Model, route: Route) -> Reading:
    """Runs the route twice: as exactly as the back end can, and as roughly as engines do, in int8 and bfloat16."""
    exact = route_logits(model.precise(), route)
    rough = route_logits(replace(model, parts=model.parts.at("*", lambda x: x.bfloat16())), route)
    chunks = []
    for logits, noisy, tokens in zip(exact, rough, torch.tensor(route.tokens).split(LOGIT_ROWS), strict=True):
        (leading, leaders), chosen = logits.topk(8), logits.gather(1, tokens[:, None])[:, 0]
        noise = (noisy.gather(1, leaders) - leading).std(1)
        chunks.append((*contenders(logits), leading[:, 0] - chosen, chosen - logits.logsumexp(1), noise, leaders[:, 0]))
    gaps, counts, logit_gaps, logprobs, noise, favourites = map(torch.cat, zip(*chunks, strict=True))
    return Reading(gaps, counts, logit_gaps, logprobs.numpy(), noise.numpy(), favourites.tolist())


def choice_terms(reading: Reading, temperatures: np.ndarray) -> np.ndarray:
    """[4, levels, tokens]: the NLL at each choice, its mean and variance, and the mean logit gap."""
    scale = torch.from_numpy(temperatures)
    nlls = reading.gaps / scale[..., None]
    normalizer = (reading.counts.log() - nlls).logsumexp(-1)
    nlls = (nlls + normalizer[..., None]).clamp(max=100)
    probs = reading.counts * (-nlls).exp()
    mean = (probs * nlls).sum(-1)
    variance = (probs * (nlls - mean[..., None]).square()).sum(-1)
    nll = torch.minimum(reading.logit_gaps / scale + normalizer, mean + CAP)
    return torch.stack([nll, mean, variance, (probs * reading.gaps).sum(-1)]).numpy()


def logprob_terms(ours: np.ndarray, theirs: np.ndarray, noise: np.ndarray) -> np.ndarray:
    """The same for reported log-probabilities, which are off by Laplace noise. NaN, where there is none, counts 0."""
    gap, offset = abs(odds(ours) - odds(theirs)), np.log(noise / LEAST_NOISE)
    terms = np.stack([offset + np.minimum(gap / noise, 1 + CAP), offset + 1, np.ones_like(noise), np.zeros_like(noise)])
    return np.where(np.isfinite(theirs) & (theirs < SURE), terms, 0)


def weigh(samples: Sequence[Sample], routes: Sequence[Route], readings: Sequence[Reading], stops: Set[int]) -> Evidence:
    overall = np.median(np.concatenate([reading.noise for reading in readings]))
    terms, places, errors = [], [], []
    for number, (sample, route, reading) in enumerate(zip(samples, routes, readings, strict=True)):
        measured = np.hypot(reading.noise, overall) / math.sqrt(2)
        noise = np.maximum(LEAST_NOISE, LEVELS[:, None] * measured)
        usual = measured * -np.expm1(reading.logprobs) + LOGPROB_ROUNDING  # d log p = (1 - p) d logit
        errors.append(np.stack([route.reported - reading.logprobs, usual])[:, ~np.isnan(route.reported)])
        term = choice_terms(reading, np.hypot(noise, sample.temperature * SHARPENINGS[:, None]))
        term += logprob_terms(reading.logprobs, route.reported, 1.5 * noise)
        if sample.chat:  # a raw prompt is often run for a fixed length, so only a chat shows that an engine never stops
            term[0, :, :-1] += MISSED_STOP * np.isin(route.tokens[:-1], list(stops))
        terms.append(term)
        places += [number << 32 | end for end in route.ends]
    nll, expected, variance, floors = np.concatenate(terms, axis=-1)
    logit_gaps = np.concatenate([reading.logit_gaps for reading in readings])
    favourites = [token for reading in readings for token in reading.favourites]
    return Evidence(nll, expected, variance, logit_gaps, floors[ROUGHEST], favourites, np.array(places), errors)
