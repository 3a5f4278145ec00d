"""How likely the engine's text is under a hypothesis, given that no two engines round alike.

An engine's logits are the hypothesis's plus noise, and the top of noisy logits is a draw from their softmax at a
temperature as large as the noise. So greedy and sampled text have one likelihood. The noise is measured for each
hypothesis and position, from a second run with other rounding: a fault can make a model a hundred times as sensitive.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from workbench.diagnostics.blame.replay import SURE, Route, odds, settled
from workbench.engine.run import then_decoded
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
QUIET = 0.25  # the share of unexplained tokens up to which a text still reads as the model's own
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


def route_logits(model: Model, route: Route) -> Iterator[tuple[int, Tensor]]:
    """Yields a few tokens' logits at a time, with the index of the first."""
    logits = model.run([then_decoded(route.prompt, route.tokens[:-1])])
    for first in range(0, len(route.tokens), LOGIT_ROWS):
        row = route.positions[first] - 1
        yield first, settled(logits[row : row + LOGIT_ROWS])


def choices(model: Model, route: Route, first: int, logits: Tensor) -> tuple[Tensor, Tensor]:
    """The logits as the sampler gets them, and how far the chosen token's lies under the top."""
    if penalty := model.parts.penalty:
        logits = torch.stack([penalty(row, route.prompt, route.tokens[:n]) for n, row in enumerate(logits, first)])
    return logits, logits.amax(1) - logits[range(len(logits)), route.tokens[first : first + len(logits)]]


def contenders(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Each row's gaps from the top logit, and how many tokens lie at each: the top-k singly, and the rest in bins."""
    gaps = logits.amax(1, keepdim=True) - logits
    top_k, tokens = gaps.topk(min(CONTENDERS, gaps.shape[1]), largest=False)
    bins = (gaps / BIN).round().clamp(max=BINS).long().scatter(1, tokens, BINS)
    counts = torch.zeros(len(gaps), BINS + 1).scatter_add(1, bins, torch.ones_like(gaps))[:, :BINS]
    centres = (BIN * torch.arange(BINS)).expand_as(counts).maximum(top_k[:, -1:])
    return torch.cat([top_k, centres], 1), torch.cat([torch.ones_like(top_k), counts], 1)


class Reading:
    """What a hypothesis makes of one route, run as exactly as the back end can, and as roughly as engines do."""

    def __init__(self, model: Model, rough: Model, route: Route) -> None:
        chunks = []
        for (first, logits), (_, noisy) in zip(route_logits(model, route), route_logits(rough, route), strict=True):
            top_k, tokens = logits.topk(TOP_K)
            noise = (noisy.gather(1, tokens) - top_k).std(1)
            logprobs = logits.log_softmax(1)[range(len(logits)), route.tokens[first : first + len(logits)]]
            logits, logit_gaps = choices(model, route, first, logits)
            chunks.append((*contenders(logits), logit_gaps, logprobs, noise, logits.argmax(1)))
        self.gaps, self.counts, self.logit_gaps, logprobs, noise, favourites = map(torch.cat, zip(*chunks, strict=True))
        self.route, self.favourites = route, favourites.tolist()  # the tokens that the hypothesis would have printed
        self.logprobs = logprobs.numpy()  # of the chosen tokens, before any penalty
        self.noise = noise.numpy()  # the standard deviation of what rounding does to the top-k logits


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


def as_rounding_would(errors: np.ndarray, usual: np.ndarray) -> bool:
    """Whether errors of log-probabilities are no larger than the usual ones, and lean neither way."""
    scores, luck = (errors / usual).clip(-LOGPROB_CAP, LOGPROB_CAP), MARGIN / math.sqrt(len(errors))
    leans = abs(scores.mean()) > MOST_LOGPROB_BIAS + SIGNED_SPREAD * luck
    return not (leans or abs(scores).mean() > MOST_LOGPROB_ERROR + luck)


class Evidence:
    """How well a hypothesis fits. An array has a value for each token of all the samples."""

    def __init__(self, readings: Sequence[Reading], temperatures: Sequence[float]) -> None:
        self.noise = float(np.median(np.concatenate([reading.noise for reading in readings])))
        self.favourites = [token for reading in readings for token in reading.favourites]
        self.spots = [spot for reading in readings for spot in reading.route.spots]
        terms, errors, entropies = [], [], []
        for reading, temperature in zip(readings, temperatures, strict=True):
            route, measured = reading.route, pooled(reading.noise, self.noise)
            noise = np.maximum(LEAST_NOISE, LEVELS[:, None] * measured)
            usual = measured * -np.expm1(reading.logprobs) + LOGPROB_ROUNDING  # d log p = (1 - p) d logit
            errors.append(np.stack([route.reported - reading.logprobs, usual])[:, ~np.isnan(route.reported)])
            term = choice_terms(reading, np.hypot(noise, temperature * SHARPENINGS[:, None]))
            entropies.append(term[1, ROUGHEST])
            terms.append(term + logprob_terms(reading.logprobs, route.reported, ODDS_NOISE * noise))
            terms[-1][0] += MISSED_STOP * route.missed_stops
        self.entropy = float(np.concatenate(entropies).mean())  # nats, of the roughest engine's choice of a token

        overall = np.hstack(errors)  # [2, reported tokens]: each one's error, and the error to expect
        self.logprobs = overall.shape[1]
        self.logprob_error = float(abs(overall[0]).mean()) if self.logprobs else 0.0
        self.logprobs_agree = all(as_rounding_would(*each) for each in [*errors, overall] if each.size)

        nll, expected, variance, logit_gaps = np.concatenate(terms, axis=-1)  # each is [levels, tokens]
        level = nll[: ROUGHEST + 1].sum(1).argmin()  # the likeliest that an engine may have
        self.nll, self.total, self.variance = nll[level], float(nll[level].sum()), variance[level].sum()
        self.total_as_noise = float(nll.sum(1).min())  # if the engine may be as noisy as it likes
        self.tolerance = float(logit_gaps[ROUGHEST].mean())  # the mean logit gap to expect of the roughest engine

        excess, luck = (nll - expected)[ROUGHEST], MARGIN * math.sqrt(variance[ROUGHEST].sum())
        self.tokens, self.unexplained = len(excess), excess > UNEXPLAINED
        near = excess.sum() <= luck + CAP * max(1, self.tokens / TOKENS_PER_MISREADING)
        self.fits = bool(near and self.unexplained.sum() <= FORGIVEN + FORGIVEN_SHARE * self.tokens)
        self.clean = bool(self.fits and excess.sum() <= 0 and self.logprobs_agree)  # with no allowance for luck

    def lead_over(self, other: "Evidence") -> float:
        """By how many nats this is the likelier, after allowing for luck."""
        gains = defaultdict[tuple[str, int], float](float)
        for spot, gain in zip(self.spots + other.spots, [*-self.nll, *other.nll], strict=True):
            gains[spot] += gain
        luck = min(self.variance, len(gains) * np.var(list(gains.values())))
        return other.total - self.total - MARGIN * math.sqrt(luck)


def likeliest_temperature(readings: Sequence[Reading]) -> float:
    """The one at which the tokens are as surprising as expected, which is the maximum of the likelihood."""
    terms = np.concatenate([choice_terms(reading, TEMPERATURES[:, None]) for reading in readings], axis=-1)
    return float(TEMPERATURES[abs((terms[0] - terms[1]).sum(1)).argmin()])
