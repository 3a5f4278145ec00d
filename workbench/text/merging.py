"""SentencePiece and byte-level BPE. Both merge adjacent pieces, best pair first; they differ in what is best."""

import heapq
import re
from collections.abc import Callable, Iterator
from itertools import chain

from gguf import TokenType

from workbench.text.pre_tokenizers import PreTokenizer
from workbench.text.vocabulary import BYTE_TO_LETTER, SPACE, Vocabulary, utf8

LINES = re.compile(r"[^\n]+|\n+")


def merge(text: str, rank: Callable[[str, str], float | None], ranked: bool) -> list[str]:
    """Returns the pieces left when, from characters up, the pair of lowest rank is joined; leftmost on a tie."""
    pieces = [*text, ""]  # a joined piece stays at its first character's index and leaves "" at the others
    before = list(range(-1, len(text)))
    queue: list[tuple[float, int, int]] = []

    def offer(left: int) -> None:
        if (
            left >= 0
            and (right := pieces[left + len(pieces[left])])
            and (order := rank(pieces[left], right)) is not None
        ):
            heapq.heappush(queue, (order if ranked else 0, left, len(pieces[left]) + len(right)))

    for index in range(len(text)):
        offer(index)
    while queue:
        _, left, length = heapq.heappop(queue)
        right = left + len(pieces[left])
        if pieces[left] and pieces[right] and len(pieces[left]) + len(pieces[right]) == length:  # or it is stale
            pieces[left], pieces[right] = pieces[left] + pieces[right], ""
            before[left + length] = left
            offer(before[left])
            offer(left)
    return [piece for piece in pieces if piece]


def sentencepiece_ids(text: str, vocabulary: Vocabulary, unknown: int | None, ranked: bool) -> Iterator[int]:
    """Merges characters, by the score of the result or else by the file's list of merges. The rest become bytes."""
    ids, types, scores = vocabulary.ids, vocabulary.types, vocabulary.scores
    mergeable, text = {TokenType.NORMAL, TokenType.USER_DEFINED}, text.replace(" ", SPACE)

    def by_score(left: str, right: str) -> float | None:
        id = ids.get(left + right)
        return -scores[id] if id is not None and types[id] in mergeable else None

    def by_list(line: str) -> list[str]:
        return [line] if line[0] == "\n" and line in ids else merge(line, vocabulary.merge_rank, ranked)

    merged = map(by_list, LINES.findall(text)) if vocabulary.merges else [merge(text, by_score, ranked)]
    for piece in chain.from_iterable(merged):
        found = [ids[piece]] if piece in ids else [ids.get(f"<0x{byte:02X}>", unknown) for byte in utf8(piece)]
        yield from (id for id in found if id is not None)


def bpe_ids(text: str, vocabulary: Vocabulary, pre_tokenizer: PreTokenizer, ranked: bool) -> Iterator[int]:
    ids = vocabulary.ids

    def encode(word: str) -> list[int]:
        letters = utf8(word).decode("latin-1").translate(BYTE_TO_LETTER)
        if pre_tokenizer.whole_words and letters in ids:
            return [ids[letters]]
        pieces = merge(letters, vocabulary.merge_rank, ranked)
        return [ids[part] for piece in pieces for part in ([piece] if piece in ids else piece) if part in ids]

    words = pre_tokenizer.split(text)
    encoded = {word: encode(word) for word in set(words)}
    return (id for word in words for id in encoded[word])
