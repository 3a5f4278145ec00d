"""SentencePiece and byte-level BPE. Both merge adjacent pieces, best pair first; they differ in what is best."""

import heapq
from collections.abc import Callable, Iterator

import regex
from gguf import TokenType

from workbench.text.vocabulary import BYTE_TO_LETTER, SPACE, Vocabulary, utf8

_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)"
_LLAMA3 = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
LLAMA3_NAMES = ("llama-bpe", "llama3", "llama-v3")
# The patterns that split text into words before BPE, applied in turn.
PRE_TOKENIZERS = {
    "default": (r"[\p{P}\$\+<=>\^~\|]+", _GPT2, r"\p{N}+", r"[0-9][0-9][0-9]"),
    "gpt-2": (_GPT2,),
    **dict.fromkeys(("smollm", "starcoder", "refact"), (r"\p{N}", _GPT2)),
    **dict.fromkeys((*LLAMA3_NAMES, "dbrx", "smaug-bpe"), (_LLAMA3,)),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), (_LLAMA3.replace(r"\p{N}{1,3}", r"\p{N}"),)),
}


def merge(text: str, rank: Callable[[str, str], float | None]) -> list[str]:
    """Starts from characters, and joins the adjacent pair of lowest rank, leftmost on a tie, until none has one."""
    pieces = [*text, ""]  # a joined piece stays at its first character's index and leaves "" at the others
    before = list(range(-1, len(text)))
    queue: list[tuple[float, int, int]] = []

    def offer(left: int) -> None:
        if (
            left >= 0
            and (right := pieces[left + len(pieces[left])])
            and (order := rank(pieces[left], right)) is not None
        ):
            heapq.heappush(queue, (order, left, len(pieces[left]) + len(right)))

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


def sentencepiece_ids(text: str, vocabulary: Vocabulary, unknown: int | None) -> Iterator[int]:
    ids, types, scores = vocabulary.ids, vocabulary.types, vocabulary.scores
    mergeable = {TokenType.NORMAL, TokenType.USER_DEFINED}

    def rank(left: str, right: str) -> float | None:
        id = ids.get(left + right)
        return -scores[id] if id is not None and types[id] in mergeable else None

    for piece in merge(text.replace(" ", SPACE), rank):
        found = [ids[piece]] if piece in ids else [ids.get(f"<0x{byte:02X}>", unknown) for byte in utf8(piece)]
        yield from (id for id in found if id is not None)


def split_words(text: str, pre_tokenizer: str) -> list[str]:
    words = [text]
    for pattern in PRE_TOKENIZERS[pre_tokenizer]:
        split = regex.compile(f"({pattern})").split
        words = [part for word in words for part in split(word) if part]
    return words


def bpe_ids(text: str, vocabulary: Vocabulary, pre_tokenizer: str) -> Iterator[int]:
    ids, ranks = vocabulary.ids, vocabulary.merge_ranks

    def encode(word: str) -> list[int]:
        letters = utf8(word).decode("latin-1").translate(BYTE_TO_LETTER)
        if pre_tokenizer in LLAMA3_NAMES and letters in ids:
            return [ids[letters]]
        pieces = merge(letters, lambda left, right: ranks.get(f"{left} {right}"))
        return [ids[part] for piece in pieces for part in ([piece] if piece in ids else piece) if part in ids]

    words = split_words(text, pre_tokenizer)
    encoded = {word: encode(word) for word in set(words)}
    return (id for word in words for id in encoded[word])
