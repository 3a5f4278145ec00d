"""Finds the ids of tokens that a server names only by what they print, as SGLang and ollama do."""

from collections.abc import Iterable

Spellings = dict[str, list[int]]  # each text, with all the ids that a server may print as it


def spellings_of(pieces: Iterable[bytes], space_prefix: bool = False) -> Spellings:
    """From each token's bytes. With a `space_prefix`, a token that is decoded alone may lose its first space."""
    found = Spellings()
    for id, piece in enumerate(pieces):
        text = piece.decode(errors="replace")
        for spelt in {text, text.removeprefix(" ") if space_prefix else text}:
            found.setdefault(spelt, []).append(id)
    return {text: ids for text, ids in found.items() if not may_be_fragment(text)}


def may_be_fragment(text: str) -> bool:
    """Servers write a part of a character as U+FFFD, or as its bytes in Latin-1."""
    return "\ufffd" in text or (not text.isascii() and max(text) <= "\xff")
