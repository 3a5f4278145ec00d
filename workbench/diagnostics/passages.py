"""The plain texts that a sound model predicts, and the measure of how well it does."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from workbench.diagnostics.probes import framed, paragraphs, probe
from workbench.model import Model
from workbench.text.turn import REQUEST, turn_opening
from workbench.text.vocabulary import utf8

# In bits a byte, on the passage that a model predicts best. Sound ones as small as stories260K and SmolLM2-135M take
# 0.5 to 0.7, and with Q or K in the wrong order they take 1.5 or more. Counting letter triples takes about 3.
FLUENT, BEYOND_DOUBT = 1.25, 0.9
PASSAGE_TOKENS = 96
FEWEST_TOKENS = 16  # the first few have no context, so on fewer even a sound model seems to predict nothing
REQUESTS = {
    "facts": "Explain the water cycle.",
    "story": "Tell me a short story.",
    "rights": "Recite the Universal Declaration of Human Rights.",
}
OTHER_LANGUAGES = ("spa", "rus", "cmn_hans", "jpn", "kor", "arb", "hin")


class Passage(NamedTuple):
    ids: list[int]
    first: int = 1  # the tokens before this one are given, and not scored
    weight: float = 1.0  # how many bytes of English one byte of it is worth

    def losses(self, model: Model) -> np.ndarray:
        return np.nan_to_num(model.losses(self.ids, self.first), nan=100.0, posinf=100.0)

    def bits_per_byte(self, model: Model) -> float:
        """Unlike perplexity, this means the same for every vocabulary."""
        size = self.weight * len(utf8(model.tokenizer.decode(self.ids[self.first :])))
        return float(self.losses(model).sum()) / math.log(2) / max(1, size)

    def opening(self, tokens: int) -> "Passage":
        return self._replace(ids=self.ids[: self.first + tokens])


def passage(model: Model, text: str, request: str | None, weight: float = 1.0) -> Iterator[Passage]:
    """The text as the answer to a request, or raw without one. Nothing, if the context has no room for it."""
    ids, first = framed(model, text, turn_opening(model.tokenizer, request) if request else "", PASSAGE_TOKENS)
    if len(ids) >= first + FEWEST_TOKENS:
        yield Passage(ids, first, weight)


def english(model: Model, chat: bool = False) -> list[Passage]:
    asked = REQUESTS if chat else dict.fromkeys(REQUESTS)
    return [each for name, request in asked.items() for each in passage(model, probe(name), request)]


def others(model: Model, chat: bool = False) -> Iterator[Passage]:
    """For a model that knows only code or another language."""
    request = REQUEST if chat else None
    yield from passage(model, probe("code"), request)
    size = {language: len("".join(paragraphs(language, 0)).encode()) for language in ("eng", *OTHER_LANGUAGES)}
    for language in OTHER_LANGUAGES:  # the translations all say the same, in more bytes or fewer
        yield from passage(model, "\n".join(paragraphs(language)[:2]), request, size["eng"] / size[language])
