"""Is this text gibberish? The judge sees the form of a text and never its sense: fluent nonsense passes."""

import statistics
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from workbench.arguments import public
from workbench.diagnose.scripts import JOINS_LATIN, Switch, runs, script_shares, switches, systems
from workbench.display.colours import script_colour
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.result import Result, result

SPECIAL = (
    r"<(?:pad|unk|mask|bos|eos|/?s|unused\d+|(?:start|end)_of_\w+|image_soft_token|0x[0-9A-F]{2})>"
    r"|<\|\w+\|>|\[(?:PAD\d*|UNK|multimodal)\]"
)
BROKEN = regex.compile(r"[\ufffd\p{Cs}\p{Co}\p{Cn}\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f]")
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|\p{Thai}{1,2}|[\p{L}\p{M}][\p{L}\p{M}\p{N}_]*")
ASKS_FOR_LANGUAGES = regex.compile(
    r"(?i)translat|languages|multilingual|alphabets|scripts|übersetz|tradu|перев|翻[译訳譯]|번역"
)
ASKS_FOR_REPEATS = regex.compile(r"(?i)\brepeat\b|\b(?:\d+|five|ten|twenty|hundred) times\b")
LONGEST_LOOP = 400  # characters
WINDOW = 30  # words


@result
class Judgement(Result):
    text: str
    reasons: list[str]
    scripts: dict[str, float]  # each script's share of the letters
    _derived = ("gibberish",)

    @property
    def gibberish(self) -> bool:
        return bool(self.reasons)

    @property
    def summary(self) -> str:
        return f"Gibberish: {'; '.join(self.reasons)}" if self.reasons else "No sign of gibberish"

    def coloured(self) -> list[Span]:
        """The text, with each letter in its script's colour."""
        spans, at = [], 0
        for script, start, end in runs(self.text):
            spans += [Span(self.text[at:start]), Span(self.text[start:end], script_colour(script), note=script)]
            at = end
        return [span for span in [*spans, Span(self.text[at:])] if span.text]

    def plot(self) -> Any:
        from workbench.display.text_plots import script_bars

        return script_bars({"text": self.scripts})

    def _rows(self) -> Sequence[Row]:
        return [{"script": script, "share": share} for script, share in self.scripts.items()]

    def _parts(self) -> Sequence[Part]:
        return [Passage("Text", self.coloured()), Table("Scripts", self._rows())]


def emptiness(text: str) -> str | None:
    visible = regex.findall(r"[^\s\p{Cf}]", text)
    if not visible:
        return "the output is empty"
    content = len(regex.findall(r"[\p{L}\p{M}\p{N}\p{Extended_Pictographic}]", text))
    if len(visible) >= 12 and content < 0.15 * len(visible):
        return "it is nearly all punctuation"
    return None


def special_tokens(text: str) -> str | None:
    found = regex.findall(SPECIAL, text)
    if regex.search(rf"(?:(?:{SPECIAL})\s*){{4}}", text) or 2 * sum(map(len, found)) > len(text):
        return f"runs of special tokens, such as {statistics.mode(found)}"
    return None


def broken_characters(text: str) -> str | None:
    count = len(BROKEN.findall(text))
    whole = count > 0 and count == len(text.strip())
    return f"{count} broken characters" if whole or count >= max(3, len(text) / 50) else None


def stray_commas(text: str) -> str | None:
    """Prose puts a space after each comma, and a table after none. Code may do either, but inside brackets."""
    prose = regex.sub(r'\((?:[^()]|(?R))*+\)|\[[^][]*\]|\{[^{}]*\}|"[^"]*"', "x", text[:2000])
    stray, irregular = len(regex.findall(r"(?<!\d),[^\s\d]", prose)), prose.count(", ") + 2 * ("," * 10 in prose)
    return (
        f"{stray} stray commas" if stray >= max(6, len(prose) / 25, 3 * prose.count("\n")) and irregular >= 2 else None
    )


def oddness(switch: Switch, expected: set[str]) -> float:
    """How rare such a switch is in real writing, from 0 to 1."""
    if switch.systems == {"Han", "Hangul"} and "Hangul" in expected:
        return 0
    if "Latin" not in switch.systems:
        return float(switch.inside_word or not switch.systems <= expected)
    if switch.systems <= expected:
        return float(switch.inside_word and not switch.systems & JOINS_LATIN)
    return 1 if switch.inside_word else 0.25  # a quoted foreign word has a switch on each side


def script_mix(text: str, prompt: str) -> str | None:
    """Latin, the text's main other system and those of the prompt may alternate; any may if the prompt asks."""
    found, jumps = systems(text), switches(text)
    expected = {"Latin", *[system for system in found if system != "Latin"][:1], *systems(prompt)}
    if ASKS_FOR_LANGUAGES.search(prompt):
        expected.update(found)
    if sum(oddness(jump, expected) for jump in jumps) < max(3, len(text) / 100):
        return None
    named = ", ".join(found[:5]) + (f" and {len(found) - 5} more" if found[5:] else "")
    return f"{len(jumps)} abrupt switches of script, among {named}"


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


@public
def judge(text: str, prompt: str | None = None) -> Judgement:
    """Looks for mixed scripts, repetition, special or broken tokens, and emptiness.

    The prompt tells what was asked for: its scripts, a translation or a repetition are not held against the text.
    """
    prompt = prompt or ""
    repetition = None if ASKS_FOR_REPEATS.search(prompt) else loop(text) or few_words(text)
    reasons = [emptiness(text), script_mix(text, prompt), special_tokens(text), broken_characters(text), repetition]
    reasons.append(stray_commas(text))
    return Judgement(text, [reason for reason in reasons if reason], script_shares(text))
