"""Perplexity and KL divergence by llama-perplexity's method, so that figures compare, or in the model's own turn."""

import math
import tempfile
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.arguments import Positive, Within, public
from workbench.display.document import Part, Row, Table
from workbench.engine.cache import check_fits
from workbench.errors import WorkbenchError, explained
from workbench.files.source import Source
from workbench.model import LOGIT_ROWS, Model, as_model, build
from workbench.numerics.logits import kl_divergence
from workbench.numerics.statistics import exp
from workbench.progress import progress
from workbench.result import Verdict, result
from workbench.text.tokenizer import only_in_turn, turn_opening

Context = Annotated[int, Within(4)]  # the second half of a chunk must hold a token to score
TRIAL_TOKENS = 256  # of the text, to see whether the model needs it in its own turn
LEAST_LOG_PROB = -16  # llama-perplexity leaves the reference's less likely tokens out of the KL
NOISE_CHUNKS = 4  # a precise twin is slow, and these give the size of the noise to about a tenth
IN_TURN = "Each chunk is framed as the model's own turn in a chat, so the figures are not llama-perplexity's."
NEEDS_TURN = "The model predicts raw text far worse. To score that all the same, pass chat=False or --no-chat."


class CutText(NamedTuple):
    chunks: list[list[int]]
    first: int  # the index in a chunk of the first token that is scored
    opening: int = 0  # how many tokens of each are a BOS, or the opening of the model's own turn
    chat: bool = False
    note: str = ""

    def only(self, count: int | None) -> "CutText":
        return self._replace(chunks=self.chunks[:count])

    def losses(self, model: Model) -> np.ndarray:
        """[chunks, scored tokens], in nats."""
        return np.array([model.losses(ids, self.first) for ids in progress(self.chunks, "Perplexity")], np.float64)


def cut(model: Model, text: str, context: int, chat: bool | None) -> CutText:
    """A BOS stands in place of each chunk's first token. A turn's opening displaces more only for want of room."""
    if chat is None and needs_turn(model, text, context):
        return cut(model, text, context, chat=True)._replace(note=f"{IN_TURN} {NEEDS_TURN}")
    check_fits(context, model.config)
    ids, bos = model.tokenizer.encode(text, special=False), model.tokenizer.encode("")
    if len(ids) < context:
        raise WorkbenchError(
            f"The text is too short: {len(ids)} tokens, for a context of {context}. Lower the context."
        )
    opening = model.tokenizer.encode(turn_opening(model.tokenizer)) if chat else bos
    skipped = max(len(bos), len(opening) + context - model.config.context_length)
    if skipped > context // 2:
        raise WorkbenchError(
            f"The chat template takes {len(opening)} of the model's {model.config.context_length} tokens, which "
            f"leaves no room for chunks of {context}. Lower the context."
        )
    chunks = [opening + ids[start + skipped : start + context] for start in range(0, len(ids) - context + 1, context)]
    scored = context - 1 - context // 2  # the same tokens with any opening
    return CutText(chunks, len(chunks[0]) - scored, len(opening), bool(chat), IN_TURN if chat else "")


def needs_turn(model: Model, text: str, context: int) -> bool:
    """Whether the text, raw, is far past what the model can predict, and in its own turn is not."""
    sound = build(model.file, model.backend) if model.faults else model  # or a frame might hide the fault
    length = min(context, TRIAL_TOKENS)
    try:
        cut(sound, text, context, chat=True)
    except WorkbenchError:  # it has no turn to frame the text in, or no room for one
        return False
    raw, framed = (cut(sound, text, length, chat).only(TRIAL_TOKENS // length).losses(sound) for chat in (False, True))
    return only_in_turn(raw.mean(), framed.mean(), sound.config.vocab_size)


@result
class Perplexity(Verdict):
    model: str
    context: int
    chat: bool  # whether each chunk was framed as the model's own turn
    _losses: np.ndarray  # [chunks, scored tokens], in nats
    _note: str
    _derived = ("value", "error", "tokens", "chunks")

    @property
    def value(self) -> float:
        return exp(self._losses.mean())

    @property
    def error(self) -> float:
        """One standard error."""
        return math.nan if self._found else float(self.value * self._losses.std() / math.sqrt(max(1, self.tokens - 1)))

    @property
    def tokens(self) -> int:
        return self._losses.size

    @property
    def chunks(self) -> int:
        return len(self._losses)

    @property
    def _found(self) -> bool:
        return not np.isfinite(self._losses).all()

    @property
    def _headline(self) -> str:
        if self._found:
            lost = int((~np.isfinite(self._losses)).sum())
            return f"No perplexity: {self.model} gives NaN or infinity for {lost:,} of {self.tokens:,} tokens"
        return (
            f"Perplexity {self.value:.5g} ± {self.error:.2g} for {self.model}, "
            f"on {self.tokens:,} tokens in {self.chunks} chunks of {self.context}"
            f"{', each in its own chat turn' if self.chat else ''}"
        )

    def _rows(self) -> Sequence[Row]:
        return [{"chunk": index, "perplexity": exp(losses.mean())} for index, losses in enumerate(self._losses)]

    def _parts(self) -> Sequence[Part]:
        return [self._note, Table("By chunk", self._rows(), folded=True)]


@public
def perplexity(
    model: Model | Source, text: str, context: Context = 512, *, chunks: Positive | None = None,
    chat: bool | None = None,
) -> Perplexity:  # fmt: skip
    """Cuts the text into chunks of `context` tokens, and scores the second half of each, given the first.

    `chat` frames each chunk as the model's own turn. By default that is done only if it cannot predict raw text.
    """
    model = as_model(model)
    scored = cut(model, text, context, chat).only(chunks)
    losses, checked = scored.losses(model), ["that every loss is finite"]
    return Perplexity(
        model.name, context, scored.chat, losses, scored.note, checked=checked, backend=model.backend.name
    )


class ByToken(NamedTuple):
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


def log_probs(model: Model, states: Tensor) -> Iterator[Tensor]:
    return (model.decoder.logits(rows).log_softmax(-1) for rows in states.to(model.backend.device).split(LOGIT_ROWS))


def by_token(p: Tensor, q: Tensor, targets: Tensor) -> Tensor:
    """The fields of a ByToken, from the reference's log-probabilities and the model's."""
    q, targets = q.to(p.device), targets.to(p.device)[:, None]
    kl = kl_divergence(p, q, LEAST_LOG_PROB)
    return torch.stack([kl, p.argmax(1) == q.argmax(1), -q.gather(1, targets)[:, 0], -p.gather(1, targets)[:, 0]])


class Predictions:
    """A reference's final hidden states, from which its logits are made again, a few rows at a time.

    They wait in a temporary file, so that memory does not grow with the text.
    """

    def __init__(self, reference: Model, text: CutText) -> None:
        self.reference, self.text = reference, text
        with explained(f"keep hidden states in {tempfile.gettempdir()}"):
            self.file = tempfile.TemporaryFile()  # noqa: SIM115 (it is closed with this object)
            weakref.finalize(self, self.file.close)
            for ids in progress(text.chunks, f"Running {reference.name}"):
                np.save(self.file, self.states(reference, ids).cpu().numpy())

    def states(self, model: Model, ids: list[int]) -> Tensor:
        return model.states(ids[:-1])[self.text.first - 1 :]

    def against(self, model: Model) -> ByToken:
        chunks, first = self.text.chunks, self.text.first
        self.file.seek(0)
        # In one piece: small arrays kept between the logits would stop the heap from being used again.
        found = np.empty((len(ByToken._fields), len(chunks), len(chunks[0]) - first))
        for index, ids in enumerate(progress(chunks, f"Scoring {model.name}")):
            stored = torch.from_numpy(np.load(self.file))
            ps = log_probs(self.reference, stored)
            qs = log_probs(model, stored if model is self.reference else self.states(model, ids))
            targets = torch.tensor(ids[first:]).split(LOGIT_ROWS)
            found[:, index] = torch.cat(list(map(by_token, ps, qs, targets)), 1).cpu().numpy()
        return ByToken(*found)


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


def backend_noise(model: Model, text: CutText) -> BackendNoise:
    found = Predictions(model.precise(), text.only(NOISE_CHUNKS)).against(model)
    return BackendNoise(model.name, model.backend.name, found.kl.size, found.mean_kl, found.perplexity_ratio)
