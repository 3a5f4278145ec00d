"""KL divergence by llama-perplexity's method, without its file of the reference's logits."""

import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import IO, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.display.progress import progress
from workbench.errors import explained
from workbench.measure.perplexity import Chunks, exp
from workbench.model import LOGIT_ROWS, Model

LEAST_LOG_PROB = -16  # llama-perplexity leaves the reference's less likely tokens out of the sum
NOISE_CHUNKS = 4  # a precise twin is slow, and these give the size of the noise to about a tenth


class Divergence(NamedTuple):
    """Each is [chunks, scored tokens]."""

    kl: np.ndarray  # KL(reference || model), in nats
    agrees: np.ndarray  # 1 where both have the same top token
    losses: np.ndarray  # the model's
    reference_losses: np.ndarray

    @property
    def mean_kl(self) -> float:
        return float(np.maximum(self.kl.mean(), 0))  # rounding can take the least of them below 0

    @property
    def perplexity_ratio(self) -> float:
        return exp(float((self.losses - self.reference_losses).mean()))


def scored_states(model: Model, ids: Sequence[int], first: int) -> Tensor:
    return model.states(ids[:-1])[first - 1 :]


def log_probs(model: Model, states: Tensor) -> Iterator[Tensor]:
    return (model.decoder.logits(rows).log_softmax(-1) for rows in states.to(model.backend.device).split(LOGIT_ROWS))


def by_token(p: Tensor, q: Tensor, targets: Tensor) -> Tensor:
    """The fields of a Divergence, from the reference's log-probabilities and the model's."""
    q, targets = q.to(p.device), targets.to(p.device)[:, None]
    kl = (p - q).mul_(p.exp()).masked_fill_(p <= LEAST_LOG_PROB, 0).sum(1)
    return torch.stack([kl, p.argmax(1) == q.argmax(1), -q.gather(1, targets)[:, 0], -p.gather(1, targets)[:, 0]])


@dataclass(frozen=True)
class Predictions:
    """A reference's final hidden states, from which its logits are made again, a few rows at a time."""

    reference: Model
    chunks: Sequence[Sequence[int]]
    first: int  # the first token of a chunk that is scored
    states: IO[bytes]  # an array for each chunk

    def against(self, model: Model) -> Divergence:
        self.states.seek(0)
        # In one piece: small arrays kept between the logits would stop the heap from being used again.
        found = np.empty((len(Divergence._fields), len(self.chunks), len(self.chunks[0]) - self.first))
        for index, ids in enumerate(progress(self.chunks, f"Scoring {model.name}")):
            ps = log_probs(self.reference, states := torch.from_numpy(np.load(self.states)))
            qs = log_probs(model, states if model is self.reference else scored_states(model, ids, self.first))
            targets = torch.tensor(ids[self.first :]).split(LOGIT_ROWS)
            found[:, index] = torch.cat(list(map(by_token, ps, qs, targets)), 1).cpu().numpy()
        return Divergence(*found)


@contextmanager
def predictions(reference: Model, chunks: Sequence[Sequence[int]], first: int) -> Iterator[Predictions]:
    """The states wait in a temporary file, so that memory does not grow with the text."""
    with tempfile.TemporaryFile() as file:
        for ids in progress(chunks, f"Running {reference.name}"):
            states = scored_states(reference, ids, first).cpu().numpy()
            with explained(f"keep hidden states in {tempfile.gettempdir()}"):
                np.save(file, states)
        yield Predictions(reference, chunks, first, file)


@dataclass(frozen=True)
class BackendNoise:
    """A model on its back end, against the same weights in precise arithmetic."""

    model: str
    backend: str
    tokens: int
    kl: float
    perplexity_ratio: float

    def __str__(self) -> str:
        return (
            f"The {self.backend} back end has noise of its own, as any fast engine does. On {self.tokens:,} tokens of "
            f"{self.model}, its rounding alone gives a KL of {self.kl:.2g} and moves perplexity by "
            f"{self.perplexity_ratio - 1:+.1%}. The figures include such noise; the reference back end has none."
        )


def backend_noise(model: Model, chunks: Chunks) -> BackendNoise:
    with predictions(model.precise(), chunks.ids[:NOISE_CHUNKS], chunks.first) as precise:
        found = precise.against(model)
    return BackendNoise(model.name, model.backend.name, found.kl.size, found.mean_kl, found.perplexity_ratio)
