"""Perplexity by llama-perplexity's method, so that the two programs' figures compare."""

import math
from collections.abc import Sequence
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike

from workbench.arguments import Positive, Within, public
from workbench.display.document import Part, Row, Table
from workbench.display.progress import progress
from workbench.engine.cache import check_fits
from workbench.engine.load import as_model
from workbench.engine.model import Model
from workbench.errors import WorkbenchError
from workbench.files.source import Source
from workbench.result import Verdict, result

Context = Annotated[int, Within(4)]  # the second half of a chunk must hold a token to score


def exp(nats: float) -> float:
    return math.inf if nats > 700 else math.exp(nats)


@result
class Perplexity(Verdict):
    model: str
    context: int
    _losses: np.ndarray  # [chunks, scored tokens], in nats
    _derived = ("value", "error", "tokens", "chunks")

    @classmethod
    def of(cls, model: Model, context: int, losses: ArrayLike) -> "Perplexity":
        return cls(model.name, context, np.array(losses, np.float64), checked=["that every loss is finite"])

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
        )

    def _rows(self) -> Sequence[Row]:
        return [{"chunk": index, "perplexity": exp(losses.mean())} for index, losses in enumerate(self._losses)]

    def _parts(self) -> Sequence[Part]:
        return [Table("By chunk", self._rows(), folded=True)]


def first_scored(context: int) -> int:
    return context // 2 + 1


def chunks_of(model: Model, text: str, context: int) -> list[list[int]]:
    """A BOS, if the model takes one, stands in place of each chunk's first token."""
    check_fits(context, model.config)
    ids, bos = model.tokenizer.encode(text, special=False), model.tokenizer.encode("")
    if len(ids) < context:
        raise WorkbenchError(
            f"The text is too short: {len(ids)} tokens, for a context of {context}. Lower the context."
        )
    return [bos + ids[start + len(bos) : start + context] for start in range(0, len(ids) - context + 1, context)]


@public
def perplexity(
    model: Model | Source, text: str, context: Context = 512, *, chunks: Positive | None = None
) -> Perplexity:
    """Cuts the text into chunks of `context` tokens, and scores the second half of each, given the first."""
    model = as_model(model)
    cut = progress(chunks_of(model, text, context)[:chunks], "Perplexity")
    return Perplexity.of(model, context, [model.losses(ids, first_scored(context)) for ids in cut])
