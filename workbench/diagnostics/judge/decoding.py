"""Text whose tokens may be right, and whose bytes were printed wrongly. Each check returns its objection, or None."""

import statistics

import regex

from workbench.text.vocabulary import LETTER_TO_BYTE

# Ġ and Ċ begin words in Maltese, ▁ is the lowest bar of a chart, and a text about tokenizers puts all three in quotes.
MARKER = regex.compile(r"""(?<=[\p{Ll}\p{Lo}\p{N}.,:;!?)ĠĊ])[ĠĊ]|(?<![`'"‘“▁-█])▁+(?![`'"’”▁-█])""")
MARKED_WORD = regex.compile(r"(?<!\S)[ĠĊ]")
# UTF-8 for the Latin, Greek, Cyrillic, Hebrew and Arabic letters, and for every character of three or four bytes.
SEQUENCE = regex.compile(rb"[\xc2-\xc5\xce-\xd1\xd7-\xd9][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|\xf0[\x80-\xbf]{3}")
UNMISTAKABLE = (b"\xc3", b"\xe2\x80", b"\xf0")  # Latin-1's Ã, â€ and ð: among ASCII letters, one is enough
LEAST_MISREAD = 0.6  # of the characters beyond ASCII. In real text a few pairs are valid UTF-8 by chance.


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
