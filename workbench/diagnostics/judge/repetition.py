"""Texts that go round in circles. Each check returns its objection, or None."""

import statistics

import numpy as np
import regex

from workbench.diagnostics.judge.signs import WORD

ASKS_FOR_REPEATS = regex.compile(  # and not "do not repeat yourself", or "what is 6 times 7?"
    r"(?i)(?<!(?:not|n['’]t|never) )\brepeat\b|\b(?:\d+|five|ten|twenty|hundred) times\b(?! \d)"
)
ASKS_FOR_COUNTING = regex.compile(r"(?i)\bcount(?:s|ing|down)?\b|\bnumbers\b|\bintegers\b|\byears\b|sequence|\btable\b")
LONGEST_LOOP = 400  # characters
MOST_NUMBERS = 4  # in one turn of a loop that counts
WINDOW = 30  # words
PHRASE = 4  # different words


def asked_to_repeat(text: str, prompt: str) -> bool:
    """A prompt that asks for repeats excuses those of its own words, or of a whole phrase, such as a chorus."""
    words = set(WORD.findall(text.casefold()))
    return bool(ASKS_FOR_REPEATS.search(prompt)) and (
        len(words) >= PHRASE or words <= set(WORD.findall(prompt.casefold()))
    )


def longest_run(flags: np.ndarray) -> tuple[int, int]:
    """The start and the length of the longest stretch that is true."""
    breaks = np.flatnonzero(np.r_[True, ~flags, True])
    longest = np.diff(breaks).argmax()
    return int(breaks[longest]), int(breaks[longest + 1] - breaks[longest] - 1)


def loop(text: str) -> str | None:
    """A stretch that equals itself shifted by some period, and is long or makes up much of the text."""
    codes = np.fromiter(map(ord, text), np.int32)
    for period in range(1, min(LONGEST_LOOP, len(text) // 3) + 1):
        start, length = longest_run(codes[period:] == codes[:-period])
        unit, length = text[start : start + period], length + period
        # Rules, indentation and arrays of zeros have no letters, and must fill nearly all of the text to count.
        enough = min(0.5 * len(text), 300) if WORD.search(unit) else min(0.75 * len(text), 1000)
        stutter = period > 3 and length >= 10 * period and unit.replace(" ", "").isalpha()
        if (stutter or length >= max(enough, 16)) and length // period >= (3 if period >= 12 else 5):
            return f"{unit[:40]!r} repeats {length // period} times"
    return None


def few_words(text: str) -> str | None:
    """The same few words in a changing order, which no period describes."""
    prose = regex.sub(r"(?m)^\|.*\|.*\|\s*$", "", text)  # a table may well be all yes and no
    words = WORD.findall(prose.casefold())
    if regex.search(r"[=^(]", prose):  # and a formula all x and y
        words = [word for word in words if len(word) > 1 or not word.isascii()]
    windows = [words[start : start + WINDOW] for start in range(0, len(words) - WINDOW + 1, WINDOW // 3)]
    if windows and statistics.median(len(set(window)) for window in windows) <= WINDOW / 6:
        return f"a few words, such as {statistics.mode(words)!r}, repeat throughout"
    return None


def counting(text: str) -> str | None:
    """A loop but for its numbers, which go up by the same step at each turn: Step 1: mix. Step 2: mix."""
    parts = regex.split(r"([0-9]{1,9})", text)
    numbers, between = np.array(parts[1::2], np.int64), np.array(list(map(hash, parts[2::2])))
    for period in range(1, min(MOST_NUMBERS, len(numbers) // 5) + 1):
        steps = numbers[period:] - numbers[:-period]
        step = statistics.mode([int(step) for step in steps if step > 0] or [1])
        alike = np.isin(steps, (0, step)) & (between[period:] == between[:-period])
        start, length = longest_run(alike)
        stretch, turn = ("".join(parts[2 * start + 1 : 2 * (start + count) + 1]) for count in (length + period, period))
        # Bare numbers are often counted on purpose, and a whole phrase seldom.
        letters = len(regex.findall(r"\p{L}", turn))
        least = 5 if letters >= 12 else 7 if letters >= 3 and step == 1 else 13  # more than the months
        turns = 1 + length // period
        if steps[start : start + length].any() and turns >= least and len(stretch) >= min(0.5 * len(text), 300):
            return f"{turn[:40]!r} repeats {turns} times, counting upward"
    return None
