"""Tells writing from a salad of tokens, by a linear model of hashed character n-grams.

Real text in any language or code repeats the same short runs of letters, cases and punctuation; tokens drawn at random
meet in ways that it does not. data/train_judge.py fits the weights, so that a score is about the log-odds of a salad.
"""

import itertools
import unicodedata
from functools import cache

import numpy as np

from workbench.diagnose.scripts import SCRIPTS, runs
from workbench.files.source import packaged

BUCKETS, STEP = 1 << 18, 1 / 32  # the weights are int8, in these steps
LETTER_GRAMS, SHAPE_GRAMS = (1, 2, 3, 4, 5, 7), (2, 4, 6, 9, 13)
SHORTEST, WINDOW = 16, 240  # characters. Less says too little, and a longer text is scored a window at a time.
LIMIT = 3.0  # of the score. Real writing is mostly below -5, and random tokens above 10.
LIMIT_AMONG_LANGUAGES = 8.0  # where the prompt asks for several, and bare words of each may stand side by side
LEAST_SHARE = 0.3  # of the windows: a hash or a list of names does not spoil a long answer
FOREIGN = 0.35  # of the words, for a text to count as written in their script
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def shapes(text: str) -> np.ndarray:
    """Each character's kind: its script and case if it is a letter, itself if it is ASCII, or else its category."""
    categories = map(unicodedata.category, text)
    kinds = np.array([128 + ord(category[0]) * 128 + ord(category[1]) for category in categories], np.uint64)
    codes = np.fromiter(map(ord, text), np.uint64)
    kinds = np.where((codes < 128) & ~np.array([c.isalnum() for c in text]), codes, kinds)
    for script, start, end in runs(text):
        kinds[start:end] += np.uint64(((*SCRIPTS, "Other").index(script) + 1) << 16)
    return kinds


def features(text: str) -> np.ndarray:
    """[kinds of n-gram, characters]: the bucket of each n-gram that ends at each character."""
    codes = np.fromiter(map(ord, text), np.uint64)
    codes[(codes >= ord("0")) & (codes <= ord("9"))] = ord("0")
    rows = []
    for seed, (items, sizes) in enumerate([(codes, LETTER_GRAMS), (shapes(text), SHAPE_GRAMS)], 1):
        hashes = np.full(len(items), seed, np.uint64)
        for size in range(1, max(sizes) + 1):
            hashes = (np.r_[np.uint64(seed), hashes[:-1]] + items) * MULTIPLIER
            hashes ^= hashes >> np.uint64(29)
            if size in sizes:
                rows.append(hashes % np.uint64(BUCKETS))
    return np.array(rows, np.int32)


@cache
def weights() -> np.ndarray:
    return np.load(packaged("data/salad.npy")) * STEP


def score(text: str) -> float:
    """Evidence grows with the square root of the length, as a sum of independent terms stands out from chance."""
    return float(weights()[features(text)].sum()) / len(text) ** 0.5


def in_one_other_script(text: str) -> bool:
    """With or without Latin terms. Random tokens never are, and the weights may not know the script."""
    words = runs(text)
    foreign = [word.system for word in words if word.system != "Latin"]
    return len(set(foreign)) == 1 and len(foreign) >= max(min(3, len(words)), FOREIGN * len(words))


def salad(text: str, limit: float = LIMIT) -> str | None:
    text = unicodedata.normalize("NFC", text.strip())
    if len(text) < SHORTEST or in_one_other_script(text):
        return None
    bounds = np.linspace(0, len(text), max(1, round(len(text) / WINDOW)) + 1, dtype=int)
    share = np.mean([score(text[start:end]) > limit for start, end in itertools.pairwise(bounds)])
    if share < LEAST_SHARE:
        return None
    return f"{'it' if share == 1 else f'{share:.0%} of it'} is a salad of word pieces and symbols"
