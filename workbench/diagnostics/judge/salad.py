"""Tells writing from a salad of tokens, and from a text that goes round in circles, by a small network.

Real text in any language or code repeats the same short runs of letters, cases and punctuation; the tokens of a broken
model meet in ways that it does not. data/train_judge.py fits the weights, so that a score is about a log-odds.
"""

import itertools
import unicodedata
from collections.abc import Sequence
from functools import cache

import numpy as np
import regex

from workbench.diagnostics.judge.scripts import SCRIPTS, runs
from workbench.files.source import packaged
from workbench.result import Skipped

BUCKETS, WIDTH, STEP = 120_000, 8, 1 / 64  # a table of int8, in these steps, that fits in a megabyte
LETTER_GRAMS, SHAPE_GRAMS, ECHO_GRAMS = [1, 2, 3, 4, 5, 7], [2, 4, 6, 9, 13], [4, 7, 13]
LONGEST_GRAM = 13
MOST_ECHOES = 6  # an n-gram's echoes are the times that it occurs in its text, and more than these count alike
SHORTEST = 16  # bytes of UTF-8. Less says too little.
WINDOW = 240  # characters. A longer text is scored a window at a time.
LIMITS = (0.5, 2.0)  # of the two scores. Lists and tests in code come near to circling, so that one is higher.
WARY_LIMIT = 8.0  # for code, another script, or a list of translations, where bare words may stand side by side
LEAST_SHARE = 0.3  # of the windows: a hash or a list of names does not spoil a long answer
LAST_WINDOWS = 2  # but these do, since many faults show only once the text is long
FOREIGN = 0.35  # of the words, for a text to count as written in their script
FEWEST_PAIRS = 3  # of brackets, to tell anything by
# The network was shown junk in each of these alone. It may take any other script for junk.
KNOWN_SCRIPTS = ("Cyrillic", "Han", "Arabic", "Hangul", "Devanagari", "Thai")
FINDINGS = ("is a salad of words, word pieces and symbols", "goes round in circles")
CHECK = "whether it is a salad of word pieces"
OTHER_SCRIPT = Skipped(
    CHECK, "Outside Latin letters, only the grossest salad shows. Read the text, or give a sound model."
)
TOO_SHORT = Skipped(
    CHECK, f"It is under {SHORTEST} bytes, as junk can be too. Give a sentence or more.", essential=True
)
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


@cache
def shape(character: str) -> int:
    """A character's kind: its script and case if it is a letter, itself if it is ASCII, or else its category."""
    if character.isascii() and not character.isalnum():
        return ord(character)
    major, minor = map(ord, unicodedata.category(character))
    script = sum((*SCRIPTS, "Other").index(run.script) + 1 for run in runs(character))
    return script << 16 | major << 8 | minor


def mixed(hashes: np.ndarray, items: np.ndarray) -> np.ndarray:
    hashes = (hashes + items) * MULTIPLIER
    return hashes ^ hashes >> np.uint64(29)


def grams(items: np.ndarray, firsts: np.ndarray, seed: int) -> np.ndarray:
    """[n, places]: the hash of the n items that end at each place, or of those since its text began."""
    hashes = np.full((LONGEST_GRAM + 1, len(items)), seed, np.uint64)
    for size in range(LONGEST_GRAM):
        before = np.roll(hashes[size], 1)
        before[firsts] = seed
        hashes[size + 1] = mixed(before, items)
    return hashes


def features(texts: Sequence[str]) -> np.ndarray:
    """[characters, 15]: the buckets of what ends at each character, for one text after another."""
    joined, lengths = "".join(texts), np.array([*map(len, texts)])
    firsts, owners = lengths.cumsum() - lengths, np.arange(len(texts), dtype=np.uint64).repeat(lengths)
    codes, shapes = (np.fromiter(map(kind, joined), np.uint64) for kind in (ord, shape))
    by_letter = grams(np.where((codes >= ord("0")) & (codes <= ord("9")), ord("0"), codes), firsts, 1)
    by_shape = grams(shapes, firsts, 2)
    rows = [*by_letter[LETTER_GRAMS], *by_shape[SHAPE_GRAMS]]
    for size, exact in zip(ECHO_GRAMS, grams(codes, firsts, 3)[ECHO_GRAMS], strict=True):
        _, which, counts = np.unique(exact + owners, return_inverse=True, return_counts=True)
        rows.append(mixed(by_shape[2], (size << 8 | counts.clip(max=MOST_ECHOES)[which]).astype(np.uint64)))
    # The last two words, as far as they are written: n reaches back to the start of the one before this.
    letters, places = np.fromiter(map(str.isalpha, joined), bool), np.arange(len(joined))
    begins = letters & ~np.roll(letters, 1)
    begins[firsts] = True
    reach = places + 1 - np.r_[0, 0, places[begins]][begins.cumsum()]
    rows.append(mixed(by_letter[reach.clip(max=LONGEST_GRAM), places], shapes))
    return (np.array(rows) % np.uint64(BUCKETS)).astype(np.int32).T


@cache
def weights() -> np.ndarray:
    """One record, with a field for each array."""
    return np.load(packaged("data/salad.npy"))


def scores(text: str) -> np.ndarray:
    """The log-odds of a salad, and of circling, each against real writing."""
    net = weights()
    seen = np.maximum(STEP * net["table"][features([text])].sum(1), 0)
    summary = np.r_[seen.mean(0), np.log(len(text) / WINDOW)]
    return net["output"] @ np.maximum(net["hidden"] @ summary + net["hidden_bias"], 0) + net["output_bias"]


def other_script(text: str) -> str | None:
    """The one system other than Latin that the text is written in, with or without Latin terms."""
    words = runs(text)
    foreign = [word.system for word in words if word.system != "Latin"]
    enough = len(foreign) >= max(min(3, len(words)), FOREIGN * len(words))
    return foreign[0] if enough and len(set(foreign)) == 1 else None


def closes_its_brackets(text: str) -> bool:
    """Each in its turn, as code and formulas do, and junk seldom does by chance."""
    brackets, deeper = regex.sub(r"[^][(){}]", "", text), 1
    enough = len(brackets) >= 2 * FEWEST_PAIRS
    while deeper:
        brackets, deeper = regex.subn(r"\(\)|\[\]|\{\}", "", brackets)
    return enough and not brackets


def salad(text: str, among_languages: bool, may_repeat: bool) -> str | Skipped | None:
    """The objection, None if there is none, or why the network cannot say."""
    text = unicodedata.normalize("NFC", text.strip()).replace("\xa0", " ")  # as text is copied from a web page
    if len(text.encode(errors="replace")) < SHORTEST:
        return TOO_SHORT
    if (script := other_script(text)) not in (None, *KNOWN_SCRIPTS):
        return OTHER_SCRIPT
    bounds = np.linspace(0, len(text), max(1, round(len(text) / WINDOW)) + 1, dtype=int)
    windows = [text[start:end] for start, end in itertools.pairwise(bounds)]
    wary = np.array([bool(among_languages or script) or closes_its_brackets(window) for window in windows])
    excess = np.array([*map(scores, windows)]) - np.where(wary[:, None], WARY_LIMIT, LIMITS)
    excess = excess[:, : 1 if may_repeat else 2]
    junk = excess.max(1) > 0
    if junk.mean() < LEAST_SHARE and not junk[-LAST_WINDOWS:].all():
        return OTHER_SCRIPT if script else None
    return f"{'it' if junk.all() else f'{junk.mean():.0%} of it'} {FINDINGS[excess[junk].mean(0).argmax()]}"
