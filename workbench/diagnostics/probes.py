"""The texts that diagnoses run a model on."""

import math

import numpy as np

from workbench.files.source import packaged
from workbench.model import Model
from workbench.text.turn import has_turn, only_in_turn, turn_opening

SAMPLE_TOKENS = 47  # of a passage, to tell how well a model knows it


def paragraphs(language: str, longer_than: int = 150) -> list[str]:
    """The long paragraphs of the Universal Declaration of Human Rights, which is all that the specimens know."""
    lines = packaged(f"data/udhr/{language}.txt").read_text("utf-8").splitlines()
    return [line for line in lines if len(line.encode()) > longer_than]


def probe(name: str) -> str:
    """One of data/probes, or "rights" for the start of the Declaration."""
    if name == "rights":
        return "\n".join(paragraphs("eng")[:2])
    return packaged(f"data/probes/{name}.txt").read_text("utf-8").removesuffix("\n")


def opening(text: str) -> str:
    """The first few words. Chinese and Japanese have no spaces to cut at, and say more in a character."""
    return text[:44].rpartition(" ")[0] or text[:12]


def known_texts() -> list[str]:
    return [probe("rights"), probe("story"), probe("facts"), paragraphs("rus")[0], paragraphs("jpn")[0]]


def framed(model: Model, text: str, frame: str, tokens: int) -> tuple[list[int], int]:
    """The ids of a frame and of so many tokens of the text after it, and the index of the first to score."""
    first = max(1, len(model.tokenizer.encode(frame)))
    return model.tokenizer.encode(frame + text)[: min(first + tokens, model.config.context_length)], first


def sample_losses(model: Model, text: str, frame: str) -> np.ndarray:
    ids, first = framed(model, text, frame, SAMPLE_TOKENS)
    return model.losses(ids, first) if ids[first:] else np.array([math.inf])


def frame_for(model: Model) -> str:
    """The opening of the model's own turn, if it predicts some text only there. Otherwise it needs no frame."""
    if not has_turn(model.tokenizer):
        return ""
    turn = turn_opening(model.tokenizer)
    for text in known_texts()[:3]:
        raw, in_turn = (float(sample_losses(model, text, frame).mean()) for frame in ("", turn))
        if only_in_turn(raw, in_turn, model.config.vocab_size):
            return turn
    return ""


def familiar(model: Model) -> list[str]:
    """Up to three passages that the model predicts about as well as any, by its loss for each character."""
    costs, frame = {}, frame_for(model)
    for text in known_texts():
        ids, first = framed(model, text, frame, SAMPLE_TOKENS)
        cost = float(sample_losses(model, text, frame).sum()) / max(1, len(model.tokenizer.decode(ids[first:])))
        costs[text] = cost if math.isfinite(cost) else math.inf
    return [text for text, cost in costs.items() if cost <= min(costs.values()) + 0.35][:3]


def familiar_ids(model: Model, tokens: int) -> tuple[list[int], int]:
    """The start of a familiar passage, in the frame that the model needs, and the index of its first id to score."""
    return framed(model, familiar(model)[0], frame_for(model), tokens - 1)
