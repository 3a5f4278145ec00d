"""The texts that diagnoses run a model on, and how well it predicts them."""

import math
from collections.abc import Iterator, Sequence
from typing import Annotated, NamedTuple, Protocol

import numpy as np

from workbench.arguments import Within, public
from workbench.files.source import packaged
from workbench.model import Model
from workbench.text.tokenizer import REQUEST, Tokenizer, has_turn, only_in_turn, turn_opening
from workbench.text.vocabulary import utf8

# In bits a byte, on the excerpt that a model predicts best. Sound ones as small as stories260K and SmolLM2-135M take
# 0.5 to 0.7, and with Q or K in the wrong order they take 1.5 or more. Counting letter triples takes about 3.
FLUENT, BEYOND_DOUBT = 1.25, 0.9
AS_FAMILIAR = 0.35  # nats a character more than the best text costs, within which a model knows another as well
EXCERPT_TOKENS, SAMPLE_TOKENS = 96, 47  # to judge a model by, and to choose among texts
FEWEST_TOKENS = 16  # the first few have no context, so on fewer even a sound model seems to predict nothing
REQUESTS = {
    "facts": "Explain the water cycle.",
    "story": "Tell me a short story.",
    "rights": "Recite the Universal Declaration of Human Rights.",
}
OTHER_LANGUAGES = ("spa", "rus", "cmn_hans", "jpn", "kor", "arb", "hin")


def paragraphs(language: str, longer_than: int = 150) -> list[str]:
    """The long paragraphs of the Universal Declaration of Human Rights, which is all that the specimens know."""
    lines = packaged(f"data/udhr/{language}.txt").read_text("utf-8").splitlines()
    return [line for line in lines if len(line.encode()) > longer_than]


# Common words, each before one that will not follow it again: a server that drafts from the prompt guesses wrong.
LURE = "of the zinc; in the oboe; on the yak; to the kiwi; and the elm; to be fig; was a jam. She lived in one of"


def probe(name: str) -> str:
    """One of data/probes, or "rights" for the start of the Declaration."""
    if name == "rights":
        return "\n".join(paragraphs("eng")[:2])
    return packaged(f"data/probes/{name}.txt").read_text("utf-8").removesuffix("\n")


def opening(text: str) -> str:
    """The first few words. Chinese and Japanese have no spaces to cut at, and say more in a character."""
    return text[:44].rpartition(" ")[0] or text[:12]


class Predictor(Protocol):
    """All that it takes to score a text. A Model is one."""

    @property
    def tokenizer(self) -> Tokenizer: ...

    @property
    def context_length(self) -> int: ...

    def losses(self, ids: Sequence[int], first: int = 1) -> np.ndarray: ...


def framed(model: Predictor, text: str, frame: str, tokens: int) -> tuple[list[int], int]:
    """The ids of a frame and of so many tokens of the text after it, and the index of the first to score."""
    first = max(1, len(model.tokenizer.encode(frame)))
    return model.tokenizer.encode(frame + text)[: min(first + tokens, model.context_length)], first


class Excerpt(NamedTuple):
    ids: list[int]
    first: int  # the tokens before this one are given, and not scored
    weight: float = 1.0  # how many bytes of English one byte of it is worth

    def losses(self, model: Predictor) -> np.ndarray:
        return np.nan_to_num(model.losses(self.ids, self.first), nan=100.0, posinf=100.0)

    def bits_per_byte(self, losses: np.ndarray, tokenizer: Tokenizer) -> float:
        """Unlike perplexity, this means the same for every vocabulary."""
        size = self.weight * len(utf8(tokenizer.decode(self.ids[self.first :])))
        return float(losses.sum()) / math.log(2) / max(1, size)


def excerpt(model: Predictor, text: str, request: str | None, weight: float = 1.0) -> Iterator[Excerpt]:
    """The text as the answer to a request, or raw without one. Nothing, if the context has no room for it."""
    ids, first = framed(model, text, turn_opening(model.tokenizer, request) if request else "", EXCERPT_TOKENS)
    if len(ids) >= first + FEWEST_TOKENS:
        yield Excerpt(ids, first, weight)


def english(model: Predictor, chat: bool = False) -> Iterator[Excerpt]:
    for name, request in REQUESTS.items():
        yield from excerpt(model, probe(name), request if chat else None)


def not_english(model: Predictor, chat: bool) -> Iterator[Excerpt]:
    """For a model that knows only code or another language."""
    request = REQUEST if chat else None
    yield from excerpt(model, probe("code"), request)
    size = {language: len("".join(paragraphs(language, 0)).encode()) for language in ("eng", *OTHER_LANGUAGES)}
    for language in OTHER_LANGUAGES:  # the translations all say the same, in more bytes or fewer
        yield from excerpt(model, "\n".join(paragraphs(language)[:2]), request, size["eng"] / size[language])


def sample_losses(model: Model, ids: list[int], first: int) -> np.ndarray:
    return model.losses(ids, first) if ids[first:] else np.array([math.inf])


def frame_for(model: Model) -> str:
    """The opening of the model's own turn, if it predicts some text only there. Otherwise it needs no frame."""
    if not has_turn(model.tokenizer):
        return ""
    turn = turn_opening(model.tokenizer)
    for text in map(probe, REQUESTS):
        raw, in_turn = (sample_losses(model, *framed(model, text, frame, SAMPLE_TOKENS)).mean() for frame in ("", turn))
        if only_in_turn(raw, in_turn, model.config.vocab_size):
            return turn
    return ""


@public
def passages(model: Model) -> list[str]:
    """Returns up to three of the built-in texts: those that this model predicts best."""
    costs, frame = {}, frame_for(model)
    for text in probe("rights"), probe("story"), probe("facts"), paragraphs("rus")[0], paragraphs("jpn")[0]:
        ids, first = framed(model, text, frame, SAMPLE_TOKENS)
        cost = float(sample_losses(model, ids, first).sum()) / max(1, len(model.tokenizer.decode(ids[first:])))
        costs[text] = cost if math.isfinite(cost) else math.inf
    return [text for text, cost in costs.items() if cost <= min(costs.values()) + AS_FAMILIAR][:3]


@public
def passage_ids(model: Model, tokens: Annotated[int, Within(2)] = 64) -> tuple[list[int], int]:
    """Returns the ids of the first of `passages`, and the index of the first to score, as `model.losses` takes them.

    For a model that predicts text only in its own turn, the opening of that turn comes first.
    """
    return framed(model, passages(model)[0], frame_for(model), tokens - 1)


@public
def openings(model: Model, chat: bool = False, given: Sequence[str] = ()) -> list[str]:
    """Returns those `given`, or the first few words of each of `passages`, as prompts for `generate` with this `chat`.

    For a model that predicts text only in its own turn, a raw prompt begins with the opening of that turn.
    """
    frame = "" if chat else frame_for(model)
    return [frame + text for text in given or map(opening, passages(model))]
