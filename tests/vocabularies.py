"""A SentencePiece model's keys, as llama.cpp's converter writes them."""

import re

import numpy as np
from gguf import TokenType

TEXTS = [
    "Hello world", " Hello  world ", "def f(x):\n    return x  # 12345\n\n\n\tend", "<table><td>1</td></table>",
    "Привет, 世界! 🦙 नमस्ते", "a" * 70 + " " * 70 + "\n" * 40, "It's 3.14159, isn't it?\r\n", "e\u0301 \u200d \x00",
]  # fmt: skip


def sentencepiece_keys(source, *, converter=True):
    """Without `converter`, tags and runs of white space stay NORMAL, as in ollama's, Google's and early files."""
    ids = list(range(source.get_piece_size()))
    tokens, scores, types = source.id_to_piece(ids), source.get_score(ids), []
    for id, token in enumerate(tokens):
        kind = (
            TokenType.BYTE if source.is_byte(id) else TokenType.UNKNOWN if source.is_unknown(id) else TokenType.NORMAL
        )
        if source.is_control(id) or (converter and token in ("<start_of_turn>", "<end_of_turn>")):
            kind = TokenType.CONTROL
        elif converter and kind == TokenType.NORMAL and scores[id] == 0 and re.fullmatch(r"[<\[].+|\n+|\t+|▁▁+", token):
            kind, tokens[id], scores[id] = TokenType.USER_DEFINED, token.replace("▁", " "), -1000
        types.append(kind)
    keys = {
        "model": "llama", "tokens": tokens, "scores": np.array(scores, np.float32),
        "token_type": np.array(types, np.int32), "bos_token_id": 2, "eos_token_id": 1, "unknown_token_id": 3,
    }  # fmt: skip
    keys |= {"pre": "default", "add_bos_token": True, "add_space_prefix": False} if converter else {}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
