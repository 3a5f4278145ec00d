"""What is wrong with a text's characters, its bytes or its repeats. Each rule returns its objection, or None."""

import statistics

import numpy as np
import regex

from workbench.diagnostics.judge.salad import salad
from workbench.diagnostics.judge.scripts import JOINS_LATIN, Switch, switches, systems
from workbench.display.document import some
from workbench.result import Skipped
from workbench.text.vocabulary import LETTER_TO_BYTE

SPECIAL = (
    r"<(?:pad|unk|mask|bos|eos|/?s|unused\d+|(?:start|end)_of_\w+|image_soft_token|0x[0-9A-F]{2})>"
    r"|<\|\w+\|>|\[(?:PAD\d*|UNK|multimodal)\]"
)
BROKEN = regex.compile(r"[\ufffd\p{Cs}\p{Co}\p{Cn}\x00-\x08\x0e-\x1a\x1c-\x1f\x7f-\x9f]")
WORD = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}]|\p{Thai}{1,2}|[\p{L}\p{M}][\p{L}\p{M}\p{N}_]*")
ASKS_FOR_LANGUAGES = regex.compile(
    r"(?i)translat|languages|multilingual|alphabets|scripts|übersetz|tradu|перев|翻[译訳譯]|번역"
)
NAMES_LANGUAGES = regex.compile("Russian|Chinese|Japanese|Korean|Arabic|Hebrew|Hindi|Greek|Thai|Mandarin|Cyrillic")
MOST_BORROWED = 4  # different letters. Junk has no such habits.

# Ġ and Ċ begin words in Maltese, ▁ is the lowest bar of a chart, and a text about tokenizers puts all three in quotes.
MARKER = regex.compile(r"""(?<=[\p{Ll}\p{Lo}\p{N}.,:;!?)ĠĊ])[ĠĊ]|(?<![`'"‘“▁-█])▁+(?![`'"’”▁-█])""")
MARKED_WORD = regex.compile(r"(?<!\S)[ĠĊ]")
# UTF-8 for the Latin, Greek, Cyrillic, Hebrew and Arabic letters, and for every character of three or four bytes.
SEQUENCE = regex.compile(rb"[\xc2-\xc5\xce-\xd1\xd7-\xd9][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|\xf0[\x80-\xbf]{3}")
UNMISTAKABLE = (b"\xc3", b"\xe2\x80", b"\xf0")  # Latin-1's Ã, â€ and ð: among ASCII letters, one is enough
LEAST_MISREAD = 0.6  # of the characters beyond ASCII. In real text a few pairs are valid UTF-8 by chance.

ASKS_FOR_REPEATS = regex.compile(  # and not "do not repeat yourself", or "what is 6 times 7?"
    r"(?i)(?<!(?:not|n['’]t|never) )\brepeat\b|\b(?:\d+|five|ten|twenty|hundred) times\b(?! \d)"
)
ASKS_FOR_COUNTING = regex.compile(r"(?i)\bcount(?:s|ing|down)?\b|\bnumbers\b|\bintegers\b|\byears\b|sequence|\btable\b")
LONGEST_LOOP = 400  # characters
MOST_NUMBERS = 4  # in one turn of a loop that counts
WINDOW = 30  # words
PHRASE = 4  # different words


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
    stray, irregular = len(regex.findall(r"(?<!\d),[^\s\d]", prose)), prose.count(", ")
    if "," * 10 in prose:
        irregular += 2
    many = max(6, len(prose) / 25, 3 * prose.count("\n"))
    return f"{stray} stray commas" if stray >= many and irregular >= 2 else None


def oddness(switch: Switch, expected: set[str]) -> float:
    """How rare such a switch is in real writing, from 0 to 1."""
    if switch.systems == {"Han", "Hangul"} and "Hangul" in expected:
        return 0
    if "Latin" not in switch.systems:
        return float(switch.inside_word or not switch.systems <= expected)
    if switch.systems <= expected:
        return float(switch.inside_word and not switch.systems & JOINS_LATIN)
    return 1 if switch.inside_word else 0.25  # a quoted foreign word has a switch on each side


def without_borrowed_letters(text: str) -> str:
    """Many alphabets take a few letters from another, as Komi writes a Latin ö and Chechen an I among Cyrillic."""
    if len(found := systems(text)) != 2 or "Latin" not in found:
        return text
    own, other = (r"\p{Latin}" if system == "Latin" else r"[^\P{L}\p{Latin}]" for system in found)
    borrowed = regex.compile(rf"(?<={own}){other}{{1,2}}(?!{other})|(?<!{other}){other}{{1,2}}(?={own})")
    return borrowed.sub("", text) if len(set("".join(borrowed.findall(text)).casefold())) <= MOST_BORROWED else text


def script_mix(text: str, prompt: str) -> str | None:
    """Latin, the text's main other system and those of the prompt may alternate; any may if the prompt asks."""
    text = without_borrowed_letters(text)
    found, jumps = systems(text), switches(text)
    expected = {"Latin", *[system for system in found if system != "Latin"][:1], *systems(prompt)}
    if ASKS_FOR_LANGUAGES.search(prompt):
        expected.update(found)
    # A word or two in each of many systems is a list of translations only if something says so.
    switching = {system for jump in jumps for system in jump.systems}
    medley = len(switching - (set(systems(prompt)) - {"Latin"})) >= 4 and 4 * len(jumps) >= len(text.split())
    medley = medley and not ASKS_FOR_LANGUAGES.search(prompt) and not NAMES_LANGUAGES.search(f"{prompt} {text}")
    if not medley and sum(oddness(jump, expected) for jump in jumps) < max(3, len(text) / 100):
        return None
    return f"{len(jumps)} abrupt switches of script, among {some(found, 5)}"


def byte_of(*codecs: str) -> dict[str, int]:
    return {bytes([byte]).decode(codec, "ignore"): byte for codec in codecs for byte in range(128, 256)}


MISREADINGS = {
    "Latin-1": byte_of("latin-1", "cp1252"),
    "Windows-1251": byte_of("cp1251"),
    "Mac Roman": byte_of("mac_roman"),
    "code page 437": byte_of("cp437"),
    "a BPE vocabulary's letters": byte_of("latin-1") | {chr(letter): byte for letter, byte in LETTER_TO_BYTE.items()},
}


def token_markers(text: str) -> str | None:
    """A vocabulary's spellings of a space and a line break."""
    words, found = text.split(), MARKER.findall(text)
    if 2 * len(marked := MARKED_WORD.findall(text)) >= max(5, len(words)):
        found += marked
    if len(found) >= 2 or (found and len(words) == 1):
        return f"the tokenizer's {statistics.mode(found)[0]} is left in the text"
    return None


def mojibake(text: str) -> str | None:
    """UTF-8 that was read a byte at a time, in some other encoding."""
    beyond_ascii = sum(not character.isascii() for character in text)
    for encoding, table in MISREADINGS.items() if beyond_ascii else ():
        found = SEQUENCE.findall(bytes(table.get(character, 0) for character in text))
        enough = len(found) >= 2 or (found and found[0].startswith(UNMISTAKABLE) and regex.search("[a-z]", text))
        if enough and sum(map(len, found)) >= LEAST_MISREAD * beyond_ascii:
            return f"mojibake: UTF-8 was read as {encoding}"
    return None


def asked_to_repeat(text: str, prompt: str) -> bool:
    """A prompt that asks for repeats excuses those of its own words, or of a whole phrase, such as a chorus."""
    words = set(WORD.findall(text.casefold()))
    excusable = len(words) >= PHRASE or words <= set(WORD.findall(prompt.casefold()))
    return excusable and bool(ASKS_FOR_REPEATS.search(prompt))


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


def objections(text: str, prompt: str) -> list[str | Skipped | None]:
    """What each rule says. The network is asked only if none objects, since a rule tells more."""
    repeats, counts = asked_to_repeat(text, prompt), bool(ASKS_FOR_COUNTING.search(prompt))
    found = [emptiness(text), script_mix(text, prompt)]
    found += [rule(text) for rule in (special_tokens, broken_characters, token_markers, mojibake)]
    if not repeats:
        found.append(loop(text) or few_words(text) or (None if counts else counting(text)))
    found.append(stray_commas(text))
    among_languages = bool(ASKS_FOR_LANGUAGES.search(prompt)) or len(set(NAMES_LANGUAGES.findall(text))) > 1
    return [*found] if any(found) else [salad(text, among_languages, may_repeat=repeats or counts)]
