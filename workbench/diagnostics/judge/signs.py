"""What is wrong with a text's characters. Each check returns its objection, or None."""

import statistics

import regex

from workbench.diagnostics.scripts import JOINS_LATIN, Switch, switches, systems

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
    named = ", ".join(found[:5]) + (f" and {len(found) - 5} more" if found[5:] else "")
    return f"{len(jumps)} abrupt switches of script, among {named}"
