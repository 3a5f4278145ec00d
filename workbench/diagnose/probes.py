"""The texts that diagnoses run a model on."""

import math

from workbench.engine.model import Model
from workbench.files.source import packaged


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


def familiar(model: Model) -> list[str]:
    """Up to three passages that the model predicts about as well as any, by its loss for each character."""
    passages = [probe("rights"), probe("story"), probe("facts"), paragraphs("rus")[0], paragraphs("jpn")[0]]
    costs = {}
    for text in passages:
        ids = model.tokenizer.encode(text)[: min(48, model.config.context_length)]
        cost = float(model.losses(ids).sum()) / max(1, len(model.tokenizer.decode(ids))) if ids[1:] else math.inf
        costs[text] = cost if math.isfinite(cost) else math.inf
    return [text for text in passages if costs[text] <= min(costs.values()) + 0.35][:3]
