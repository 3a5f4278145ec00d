"""The Unicode scripts in a text, and the places where it jumps from one writing system to another."""

import itertools
from collections import Counter
from typing import NamedTuple

import regex

SCRIPTS = (
    "Latin", "Cyrillic", "Greek", "Han", "Hiragana", "Katakana", "Hangul", "Arabic", "Hebrew", "Devanagari", "Thai",
    "Georgian", "Armenian", "Bengali", "Tamil", "Telugu", "Kannada", "Malayalam", "Gujarati", "Gurmukhi", "Oriya",
    "Sinhala", "Tibetan", "Myanmar", "Khmer", "Lao", "Ethiopic", "Mongolian", "Syriac", "Thaana", "Cherokee",
    "Canadian_Aboriginal", "Tifinagh", "Bopomofo",
)  # fmt: skip
_CLASSES = {name: rf"\p{{Script={name}}}" for name in SCRIPTS}
_CLASSES["Other"] = rf"[^{''.join(_CLASSES.values())}\p{{Script=Common}}\p{{Script=Inherited}}\p{{Script=Unknown}}]"
# Letters of one script, with the accents and length marks that belong to none.
_LETTER, _MARKS = r"(?=[\p{L}\p{M}])", r"[\p{Script=Inherited}ー]*"
RUN = regex.compile("|".join(f"(?P<{name}>(?:{_LETTER}{script}{_MARKS})+)" for name, script in _CLASSES.items()))
# Japanese is one writing system in three scripts, and shares one of them with Chinese.
SYSTEM = {"Hiragana": "Han", "Katakana": "Han", "Bopomofo": "Han"}
# These put no space, or only a particle or a prefix, between their own words and a Latin one.
JOINS_LATIN = frozenset({"Han", "Hangul", "Thai", "Lao", "Khmer", "Myanmar", "Tibetan", "Arabic", "Hebrew"})


class ScriptRun(NamedTuple):
    script: str
    start: int
    end: int

    @property
    def system(self) -> str:
        return SYSTEM.get(self.script, self.script)


class Switch(NamedTuple):
    """A change of writing system with no punctuation to announce it."""

    systems: frozenset[str]
    inside_word: bool


def runs(text: str) -> list[ScriptRun]:
    return [ScriptRun(str(match.lastgroup), *match.span()) for match in RUN.finditer(text)]


def script_shares(text: str) -> dict[str, float]:
    """Each script's share of the letters, largest first."""
    letters = Counter[str]()
    for run in runs(text):
        letters[run.script] += run.end - run.start
    return {script: count / letters.total() for script, count in letters.most_common()}


def systems(text: str) -> list[str]:
    """The writing systems in the text, commonest first."""
    return list(dict.fromkeys(SYSTEM.get(script, script) for script in script_shares(text)))


def switches(text: str) -> list[Switch]:
    words = [run for run in runs(text) if run.script != "Greek" or run.end - run.start > 2]  # μm and Δx are symbols
    return [
        Switch(frozenset({first.system, second.system}), first.end == second.start)
        for first, second in itertools.pairwise(words)
        if first.system != second.system and not text[first.end : second.start].strip(" ")
    ]
