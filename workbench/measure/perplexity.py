"""Perplexity by llama-perplexity's method, so that the two programs' figures compare, or in the model's own turn."""

import math
from collections.abc import Sequence
from typing import Annotated, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from workbench.arguments import Positive, Within, public
from workbench.display.document import Part, Row, Table
from workbench.display.progress import progress
from workbench.engine.cache import check_fits
from workbench.errors import WorkbenchError
from workbench.files.source import Source
from workbench.model import Model, as_model, build
from workbench.result import Verdict, result
from workbench.text.turn import only_in_turn, turn_opening

Context = Annotated[int, Within(4)]  # the second half of a chunk must hold a token to score
TRIAL_TOKENS = 256  # of the text, to see whether the model needs it in its own turn
IN_TURN = "Each chunk is framed as the model's own turn in a chat, so the figures are not llama-perplexity's."
NEEDS_TURN = "The model predicts raw text far worse. To score that all the same, pass chat=False or --no-chat."


def exp(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)


class Chunks(NamedTuple):
    ids: list[list[int]]
    context: int
    opening: list[int]  # with which each begins: a BOS if the model takes one, or the opening of its own turn
    chat: bool
    note: str

    @property
    def first(self) -> int:
        """The index of the first token that is scored. The scored tokens are the same with any opening."""
        return len(self.ids[0]) - (self.context - 1 - self.context // 2)

    def only(self, count: int | None) -> "Chunks":
        return self._replace(ids=self.ids[:count])


@result
class Perplexity(Verdict):
    model: str
    context: int
    _losses: np.ndarray  # [chunks, scored tokens], in nats
    chat: bool = False  # whether each chunk was framed as the model's own turn
    _note: str = ""
    _derived = ("value", "error", "tokens", "chunks")

    @classmethod
    def of(cls, model: Model, chunks: Chunks, losses: ArrayLike) -> "Perplexity":
        return cls(
            model.name, chunks.context, np.array(losses, np.float64), chunks.chat, chunks.note,
            checked=["that every loss is finite"], backend=model.backend.name,
        )  # fmt: skip

    @property
    def value(self) -> float:
        return exp(self._losses.mean())

    @property
    def error(self) -> float:
        """One standard error."""
        if self._found:
            return math.nan
        return float(self.value * self._losses.std() / math.sqrt(max(1, self.tokens - 1)))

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


def cut(model: Model, text: str, context: int, chat: bool) -> Chunks:
    """A BOS stands in place of each chunk's first token. A turn's opening displaces more only for want of room."""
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
    return Chunks(chunks, context, opening, chat, IN_TURN if chat else "")


def needs_turn(model: Model, text: str, context: int) -> bool:
    """Whether the text, raw, is far past what the model can predict, and in its own turn is not."""
    sound = build(model.file, model.backend) if model.faults else model  # or a frame might hide the fault
    length = min(context, TRIAL_TOKENS)
    try:
        cut(sound, text, context, chat=True)
    except WorkbenchError:  # it has no turn to frame the text in, or no room for one
        return False
    trials = (cut(sound, text, length, chat).only(TRIAL_TOKENS // length) for chat in (False, True))
    raw, framed = (float(np.mean([sound.losses(ids, trial.first) for ids in trial.ids])) for trial in trials)
    return only_in_turn(raw, framed, sound.config.vocab_size)


def chunks_of(model: Model, text: str, context: int, chat: bool | None) -> Chunks:
    if chat is None and needs_turn(model, text, context):
        return cut(model, text, context, chat=True)._replace(note=f"{IN_TURN} {NEEDS_TURN}")
    return cut(model, text, context, bool(chat))


def score_chunks(model: Model, chunks: Chunks) -> Perplexity:
    return Perplexity.of(model, chunks, [model.losses(ids, chunks.first) for ids in progress(chunks.ids, "Perplexity")])


@public
def perplexity(
    model: Model | Source, text: str, context: Context = 512, *, chunks: Positive | None = None,
    chat: bool | None = None,
) -> Perplexity:  # fmt: skip
    """Cuts the text into chunks of `context` tokens, and scores the second half of each, given the first.

    `chat` frames each chunk as the model's own turn. By default that is done only if it cannot predict raw text.
    """
    model = as_model(model)
    return score_chunks(model, chunks_of(model, text, context, chat).only(chunks))
