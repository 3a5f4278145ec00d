"""A file's tokens, with the repairs that make them behave as the source model's do."""

import re
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from gguf import TokenType

from workbench.errors import Unsupported
from workbench.files.container import GGUFFile
from workbench.files.families import TokenizerDefaults
from workbench.files.settings import Settings

SPACE = "▁"
# By tokenizer.ggml.model: whether it merges bytes and not characters, and whether it does so by a list of merges.
TOKENIZER_MODELS = {"llama": (False, False), "gpt2": (True, True), "gemma4": (False, True)}
END_MARKERS = (
    "<end_of_turn>", "<eos>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|im_end|>", "<|endoftext|>", "<|end|>",
    "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>",
)  # fmt: skip
# These end a text only if they are control tokens: Gemma and Qwen have </s> as a tag of HTML.
CONTROL_END_MARKERS = (
    "</s>", "<EOT>", "_<EOT>", "<|eot|>", "[EOT]", "[EOS]", "<end_of_utterance>", "<｜end▁of▁sentence｜>", "[e~[",
)  # fmt: skip
# In the harmony format, which has these two, <|end|> closes a message, and the turn goes on.
HARMONY_ENDS, MESSAGE_END = ("<|return|>", "<|call|>"), "<|end|>"
# Gemma's SentencePiece model matches these whole, and gives them a score of 0.
WHOLE_TAG = re.compile(r"<.+>|\[.+\]|\n+|\t+|[▁ ]{2,}")
BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# BPE spells each byte as a printable character: itself if it is one, and otherwise the next free one from U+0100.
_HIDDEN_BYTES = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
BYTE_TO_LETTER = {byte: 0x100 + index for index, byte in enumerate(_HIDDEN_BYTES)}
LETTER_TO_BYTE = {letter: byte for byte, letter in BYTE_TO_LETTER.items()}


def utf8(text: str) -> bytes:
    return re.sub("[\ud800-\udc7f\udd00-\udfff]", "\ufffd", text).encode("utf-8", "surrogateescape")


@dataclass(frozen=True, eq=False, repr=False)
class Vocabulary:
    bpe: bool  # byte-level; otherwise it has SentencePiece's spelling
    tokens: list[str]
    types: list[int]
    scores: list[float]
    merges: list[str]

    @cached_property
    def ids(self) -> dict[str, int]:
        return dict(zip(self.tokens, range(len(self.tokens)), strict=True))

    @cached_property
    def _merge_ranks(self) -> dict[str, int]:
        """From "left right" to its place in the list; of two equal entries, the first."""
        return dict(zip(reversed(self.merges), reversed(range(len(self.merges))), strict=True))

    def merge_rank(self, left: str, right: str) -> int | None:
        return self._merge_ranks.get(f"{left} {right}")

    @cached_property
    def specials(self) -> list[tuple[str, int]]:
        """The text and id of each token that is cut out before merging, longest first."""
        whole = {TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED}
        found = [(self._whole_text(id), id) for id, kind in enumerate(self.types) if kind in whole and self.tokens[id]]
        return sorted(found, key=lambda special: -len(special[0]))

    @property
    def is_harmony(self) -> bool:
        return all(text in self.ids for text in (*HARMONY_ENDS, MESSAGE_END))

    @property
    def end_markers(self) -> list[int]:
        """The tokens that are known by name to end a text."""
        named = [self.ids[text] for text in END_MARKERS + CONTROL_END_MARKERS if text in self.ids]
        if self.is_harmony:
            named = [id for id in named if self.tokens[id] != MESSAGE_END]
        return [id for id in named if self.tokens[id] in END_MARKERS or self.types[id] == TokenType.CONTROL]

    def _whole_text(self, id: int) -> str:
        token = self.tokens[id]
        return token if self.bpe or token.strip(SPACE) else " " * len(token)

    def is_control(self, id: int) -> bool:
        return self.types[id] in (TokenType.CONTROL, TokenType.UNKNOWN)

    def piece(self, id: int) -> bytes:
        """Returns what a token prints. It may be part of a character."""
        token, kind = self.tokens[id], self.types[id]
        if kind == TokenType.UNUSED:
            return b""
        if not self.bpe and kind in (TokenType.BYTE, TokenType.NORMAL) and (byte := BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(byte[1])
        if kind != TokenType.NORMAL:
            return utf8(self._whole_text(id))
        if self.bpe:
            if max(letters := token.translate(LETTER_TO_BYTE), default="") <= "\xff":
                return letters.encode("latin-1")
            return b"".join(bytes([ord(c)]) if c <= "\xff" else utf8(c) for c in letters)
        return utf8(token.replace(SPACE, " "))


def per_token(keys: Settings, key: str, default: int, count: int) -> list:
    values = keys.get(key, (np.ndarray,), "an array of numbers", None, f"{default} for every token")
    if values is not None and len(values) < count:
        raise keys.impossible(key, f"it must have an item for each of the {count:,} tokens")
    return [default] * count if values is None else values[:count].tolist()


def strings(keys: Settings, key: str) -> list[str]:
    values = keys.get(key, (list,), "an array of strings")
    if values and not isinstance(values[0], str):
        raise keys.impossible(key, "it must be an array of strings")
    return values


def read_vocabulary(file: GGUFFile, keys: Settings, defaults: TokenizerDefaults) -> Vocabulary:
    model = keys.text("model")
    if model not in TOKENIZER_MODELS:
        raise Unsupported(f"The tokenizer model is {model!r}. These can be read: {', '.join(TOKENIZER_MODELS)}.")
    byte_level, listed = TOKENIZER_MODELS[model]
    tokens = strings(keys, "tokens")
    rows = file.tensors["token_embd.weight"].rows if "token_embd.weight" in file.tensors else len(tokens)
    if rows != len(tokens):
        how = "cut" if rows < len(tokens) else "padded with unused tokens"
        keys.repair("token count", rows, f"{len(tokens):,} tokens, {how} to match the embedding's rows")
    tokens, padding = tokens[:rows], range(len(tokens), rows)
    types = per_token(keys, "token_type", TokenType.NORMAL, len(tokens)) + [TokenType.UNUSED] * len(padding)
    scores = [] if byte_level else per_token(keys, "scores", 0, len(tokens)) + [0.0] * len(padding)
    merges = strings(keys, "merges") if listed else []
    vocabulary = Vocabulary(byte_level, tokens + [f"[PAD{id}]" for id in padding], types, scores, merges)

    def retype(ids: list[int], kind: TokenType, why: str) -> None:
        ids = [id for id in ids if types[id] == TokenType.NORMAL]
        for id in ids:
            types[id] = kind
        if ids:
            which = ", ".join(tokens[id] for id in ids) if len(ids) < 4 else f"{len(ids):,} tokens"
            keys.repair(f"type of {which}", kind.name, f"NORMAL in the file, but {why}")

    markers = dict.fromkeys(defaults.turn_markers + END_MARKERS)
    retype([vocabulary.ids[text] for text in markers if text in vocabulary.ids], TokenType.CONTROL, "it marks a turn")
    if defaults.whole_tags and "scores" in keys:
        whole = [id for id, score in enumerate(scores) if score == 0 and WHOLE_TAG.fullmatch(vocabulary.tokens[id])]
        retype(whole, TokenType.USER_DEFINED, "this family matches its tags and runs of white space whole")
    return vocabulary
