"""How likely the engine's text is under a hypothesis, given that no two engines round alike.

An engine's logits are the hypothesis's plus noise, and the top of noisy logits is a draw from their softmax at a
temperature as large as the noise. So greedy and sampled text have one likelihood. The noise is measured for each
hypothesis and position, from a second run with other rounding: a fault can make a model a hundred times as sensitive.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.diagnostics.blame.replay import SURE, Route, odds, settled
from workbench.model import LOGIT_ROWS, Model
from workbench.numerics.tolerance import MARGIN, TOP_K, pooled

# Multiples of the measured noise. An engine may be anything from nearly exact up to ROUGHEST; the levels past that
# describe a fault that merely acts like more noise.
LEVELS = np.array([0.02, 0.1, 0.25, 0.45, 0.75, 1.25, 2, 3.5, 6, 10, 20])
ROUGHEST = 5
# The multiple of a sampler's temperature that goes with each level. top-k and top-p act like a lower temperature.
SHARPENINGS = np.array([0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1, 1.25, 1.5, 2, 3])
TEMPERATURES = np.arange(1, 41) / 20  # among which one that was not given is estimated
LEAST_NOISE = 1e-4  # logits: what float32 itself leaves

CAP = 8.0  # nats. One token counts for no more, since the walk can misread a spelling.
UNEXPLAINED = 0.75 * CAP  # nats beyond what is expected: odds of 400 to 1 against one token
MISSED_STOP = 25.0  # nats. No rounding makes an engine run past a stop token, so this outweighs any luck.
MOST_NLL = 100.0  # nats, which keeps an impossible token's terms finite
TOKENS_PER_MISREADING = 150  # on healthy text, the walk misreads fewer spellings than one in so many
# A chaotic hypothesis expects misses everywhere, but that is no excuse for more unexplained tokens than these.
FORGIVEN, FORGIVEN_SHARE = 2, 0.02

# A reported log-probability's error, in units of what the rough run's noise would do to it. Over 200 tokens llama.cpp
# averages up to 0.9 and transformers in bfloat16 1.0, and neither leans one way by more than 0.1.
MOST_LOGPROB_ERROR, MOST_LOGPROB_BIAS = 1.7, 0.5
LOGPROB_CAP = 8.0  # of one token, in those units
SIGNED_SPREAD = 1.5  # a signed error varies so many times as much as its size does
LOGPROB_ROUNDING = 3e-3  # what printing two decimals does
ODDS_NOISE = 1.5  # log-odds take the noise of two logits, the token's and its rivals'
CONTENDERS, BINS, BIN = 64, 256, 0.125  # the softmax is summed over so many tokens, and the rest in bins of logits


@dataclass(frozen=True, eq=False)
class Evidence:
    """The first three arrays have a row for each level of noise, and a column for each token of all the samples."""

    nll: np.ndarray  # -log p
    expected: np.ndarray  # its mean, if the hypothesis is true
    variance: np.ndarray
    floors: np.ndarray  # [tokens]: the logit gap to expect from the roughest engine's noise
    favourites: list[int]  # the token that the hypothesis would have printed
    places: np.ndarray  # [tokens]: the sample and the character, as one number, for pairing with another hypothesis
    logprob_errors: list[np.ndarray]  # for each sample, [2, reported tokens]: each one's error, and the error to expect
    noise: float  # what rounding does to the leading logits, at the median token
    entropy: float  # nats, of the roughest engine's choice of a token, on average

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
        return self.excess > UNEXPLAINED

    @property
    def fits(self) -> bool:
        tokens, luck = len(self.floors), MARGIN * math.sqrt(self.variance[ROUGHEST].sum())
        near = self.excess.sum() <= luck + CAP * max(1, tokens / TOKENS_PER_MISREADING)
        return bool(near and self.unexplained.sum() <= FORGIVEN + FORGIVEN_SHARE * tokens)

    @property
    def clean(self) -> bool:
        """Whether it fits with no allowance for luck."""
        return self.fits and self.excess.sum() <= 0 and self.logprobs_agree

    @property
    def logprob_error(self) -> float:
        """The mean distance of the reported log-probabilities from the hypothesis's."""
        errors = np.hstack(self.logprob_errors)[0]
        return float(abs(errors).mean()) if len(errors) else 0.0

    @property
    def logprobs(self) -> int:
        return sum(errors.shape[1] for errors in self.logprob_errors)

    @property
    def logprobs_agree(self) -> bool:
        """In each sample, and in all together."""
        for errors, expected in [*self.logprob_errors, np.hstack(self.logprob_errors)]:
            if len(errors):
                scores, luck = (errors / expected).clip(-LOGPROB_CAP, LOGPROB_CAP), MARGIN / math.sqrt(len(errors))
                leans = abs(scores.mean()) > MOST_LOGPROB_BIAS + SIGNED_SPREAD * luck
                if leans or abs(scores).mean() > MOST_LOGPROB_ERROR + luck:
                    return False
        return True

    def lead_over(self, other: "Evidence") -> float:
        """By how many nats this is the likelier, after allowing for luck."""
        places, index = np.unique(np.r_[self.places, other.places], return_inverse=True)
        gains = np.bincount(index, np.r_[-self.nll[self.level], other.nll[other.level]], len(places))
        luck = min(self.variance[self.level].sum(), len(gains) * gains.var())
        return other.total - self.total - MARGIN * math.sqrt(luck)


class Reading(NamedTuple):
    """What a hypothesis makes of one route. Each array has a row for each token."""

    route: Route
    gaps: Tensor  # from the top logit down to each contender's
    counts: Tensor  # how many tokens each contender stands for
    logit_gaps: Tensor  # the gap of the chosen token
    logprobs: np.ndarray  # of the chosen token, before any penalty
    noise: np.ndarray  # the standard deviation of what rounding does to the leading logits
    favourites: list[int]


def route_logits(model: Model, route: Route) -> Iterator[tuple[int, Tensor]]:
    """Yields a few tokens' logits at a time, with the index of the first."""
    decoder, decoding = model.decoder, model.decoder.decoding
    cache = decoder.new_cache(len(route.prompt) + len(route.tokens) - 1)
    yield 0, settled(decoder.logits(decoder.prefill([(cache, route.prompt)])))
    if route.tokens[1:]:
        (states,) = decoding.extend([(cache, route.tokens[:-1])])
        for first in range(0, len(states), LOGIT_ROWS):
            yield 1 + first, settled(decoding.logits(states[first : first + LOGIT_ROWS]))


def choices(model: Model, route: Route, first: int, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logits as the sampler gets them, and how far the chosen token's lies under the top."""
    if penalty := model.parts.penalty:
        logits = torch.stack([penalty(row, route.prompt, route.tokens[:n]) for n, row in enumerate(logits, first)])
    return logits, logits.amax(1) - logits[range(len(logits)), route.tokens[first : first + len(logits)]]


def contenders(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's gaps and counts: the leading tokens one by one, and the rest as a histogram."""
    gaps = logits.amax(1, keepdim=True) - logits
    leading, tokens = gaps.topk(min(CONTENDERS, gaps.shape[1]), largest=False)
    bins = (gaps / BIN).round().clamp(max=BINS).long().scatter(1, tokens, BINS)
    counts = torch.zeros(len(gaps), BINS + 1).scatter_add(1, bins, torch.ones_like(gaps))[:, :BINS]
    centres = (BIN * torch.arange(BINS)).expand_as(counts).maximum(leading[:, -1:])
    return torch.cat([leading, centres], 1), torch.cat([torch.ones_like(leading), counts], 1)


def read(model: Model, rough: Model, route: Route) -> Reading:
    """Runs the route twice: as exactly as the back end can, and as roughly as engines do."""
    chunks, runs = [], (route_logits(each, route) for each in (model, rough))
    for (first, logits), (_, noisy) in zip(*runs, strict=True):
        leading, leaders = logits.topk(TOP_K)
        noise = (noisy.gather(1, leaders) - leading).std(1)
        logprobs = logits.log_softmax(1)[range(len(logits)), route.tokens[first : first + len(logits)]]
        logits, logit_gaps = choices(model, route, first, logits)
        chunks.append((*contenders(logits), logit_gaps, logprobs, noise, logits.argmax(1)))
    gaps, counts, logit_gaps, logprobs, noise, favourites = map(torch.cat, zip(*chunks, strict=True))
    return Reading(route, gaps, counts, logit_gaps, logprobs.numpy(), noise.numpy(), favourites.tolist())


def choice_terms(reading: Reading, temperatures: np.ndarray) -> np.ndarray:
    """[4, levels, tokens]: the NLL at each choice, its mean and variance, and the mean logit gap."""
    scale = torch.from_numpy(temperatures)
    nlls = reading.gaps / scale[..., None]
    normalizer = (reading.counts.log() - nlls).logsumexp(-1)
    nlls = (nlls + normalizer[..., None]).clamp(max=MOST_NLL)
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


def place(sample: int, character: int) -> int:
    return sample << 32 | character


def weigh(readings: Sequence[Reading], temperatures: Sequence[float]) -> Evidence:
    overall = np.median(np.concatenate([reading.noise for reading in readings]))
    terms, places, errors, entropies = [], [], [], list[float]()
    for number, (reading, temperature) in enumerate(zip(readings, temperatures, strict=True)):
        route, measured = reading.route, pooled(reading.noise, overall)
        noise = np.maximum(LEAST_NOISE, LEVELS[:, None] * measured)
        usual = measured * -np.expm1(reading.logprobs) + LOGPROB_ROUNDING  # d log p = (1 - p) d logit
        errors.append(np.stack([route.reported - reading.logprobs, usual])[:, ~np.isnan(route.reported)])
        term = choice_terms(reading, np.hypot(noise, temperature * SHARPENINGS[:, None]))
        entropies += term[1, ROUGHEST].tolist()
        term += logprob_terms(reading.logprobs, route.reported, ODDS_NOISE * noise)
        term[0] += MISSED_STOP * route.missed_stops
        terms.append(term)
        places += [place(number, end) for end in route.ends]
    nll, expected, variance, floors = np.concatenate(terms, axis=-1)
    favourites = [token for reading in readings for token in reading.favourites]
    return Evidence(
        nll,
        expected,
        variance,
        floors[ROUGHEST],
        favourites,
        np.array(places),
        errors,
        float(overall),
        float(np.mean(entropies)),
    )


def likeliest_temperature(readings: Sequence[Reading]) -> float:
    """The one at which the tokens are as surprising as expected, which is the maximum of the likelihood."""
    terms = np.concatenate([choice_terms(reading, TEMPERATURES[:, None]) for reading in readings], axis=-1)
    return float(TEMPERATURES[abs((terms[0] - terms[1]).sum(1)).argmin()])
