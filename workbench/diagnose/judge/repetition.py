"""Texts that go round in circles. Each check returns its objection, or None."""

import statistics

import numpy as np
import regex

from workbench.diagnose.judge.signs import WORD

ASKS_FOR_REPEATS = regex.compile(r"(?i)\brepeat\b|\b(?:\d+|five|ten|twenty|hundred) times\b")
LONGEST_LOOP = 400  # characters
WINDOW = 30  # words


def loop(text: str) -> str | None:
    """A stretch that equals itself shifted by some period, and is long or makes up much of the text."""
    codes = np.fromiter(map(ord, text), np.int32)
    for period in range(1, min(LONGEST_LOOP, len(text) // 3) + 1):
        breaks = np.flatnonzero(np.r_[True, codes[period:] != codes[:-period], True])
        longest = np.diff(breaks).argmax()
        start, length = breaks[longest], breaks[longest + 1] - breaks[longest] - 1 + period
        unit = text[start : start + period]
        # Rules, indentation and arrays of zeros have no letters, and must fill nearly all of the text to count.
        enough = min(0.5 * len(text), 300) if WORD.search(unit) else min(0.75 * len(text), 1000)
        stutter = period > 3 and length >= 10 * period and unit.replace(" ", "").isalpha()
        if (stutter or length >= max(enough, 16)) and length // period >= (3 if period >= 12 else 5):
            return f"{unit[:40]!r} repeats {length // period} times"
    return None


def few_words(text: str) -> str | None:
    """The same few words in a changing order, which no period describes."""
    words = WORD.findall(text.casefold())
    windows = [words[start : start + WINDOW] for start in range(0, len(words) - WINDOW + 1, WINDOW // 3)]
    if windows and statistics.median(len(set(window)) for window in windows) <= WINDOW / 6:
        return f"a few words, such as {statistics.mode(words)!r}, repeat throughout"
    return None
