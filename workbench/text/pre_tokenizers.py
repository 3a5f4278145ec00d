"""How each byte-level BPE splits text into words, by the name in tokenizer.ggml.pre."""

from typing import NamedTuple

import regex


class PreTokenizer(NamedTuple):
    patterns: tuple[str, ...]  # applied in turn; the text between matches is kept too
    whole_words: bool = False  # a word that is a token is taken as it is, with no merging
    bos: bool = False  # for a file without add_bos_token
    nfc: bool = False  # accents are composed first, in a file that is older than the key normalizer.nfc
    may_compose: bool = False  # a checkpoint's tokenizer may do that, though its file does not say so
    rebuilt_as: str | None = None  # the pre-tokenizer that transformers' class for the checkpoint puts in its place

    def split(self, text: str) -> list[str]:
        words = [text]
        for pattern in self.patterns:
            split = regex.compile(f"({pattern})", regex.V1).split
            words = [part for word in words for part in split(word) if part]
        return words


CONTRACTION = r"(?i-f:'s|'t|'re|'ve|'m|'ll|'d)"
LEAD = r"[^\r\n\p{L}\p{N}]?"  # a space or a sign that goes with the word after it
SIGNS = r" ?[^\s\p{L}\p{N}]+"
BLANKS = r"\s*[\r\n]+|\s+(?!\S)|\s+"
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CASED_WORD = rf"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*"  # a capital starts a new one

GPT2 = rf"'s|'t|'re|'ve|'m|'ll|'d| ?\p{{L}}+| ?\p{{N}}+|{SIGNS}|\s+(?!\S)"
TRIPLE_DIGITS = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{BLANKS}"
SINGLE_DIGITS = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}[\r\n]*|{BLANKS}"
WITH_MARKS = rf"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|\p{{N}}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{BLANKS}"
SEED_CODER = rf"{CONTRACTION}|{LEAD}\p{{L}}+|\p{{N}}|{SIGNS}|{BLANKS}"
TEKKEN = rf"{CASED_WORD}|\p{{N}}|{SIGNS}[\r\n/]*|{BLANKS}"
O200K = rf"(?:{CASED_WORD}){CONTRACTION}?|\p{{N}}{{1,3}}|{SIGNS}[\r\n/]*|{BLANKS}"

# DeepSeek's first models spell their classes out. Their letters are the cased ones, less these ranges.
DEEPSEEK_LEFT_OUT = (
    r"\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f\U00010570-\U000105bf"
    r"\U00010d00-\U00010dff\U00016e00-\U0001dfff"
)
DEEPSEEK_WORD = rf"\s?[[\p{{LC}}\u0295]--[{DEEPSEEK_LEFT_OUT}]]+"
DEEPSEEK_SIGNS = r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"
DEEPSEEK_ASIAN = r"[\u0800-\u9fa5\uac00-\ud7ff]+"
DEEPSEEK_V3 = (
    r"\p{N}{1,3}",
    r"[\u4e00-\u9fa5\u3040-\u30ff]+",
    rf"[!-/:-@\[-`{{-~][A-Za-z]+|[^\r\n\p{{L}}\p{{P}}\p{{S}}]?[\p{{L}}\p{{M}}]+| ?[\p{{P}}\p{{S}}]+[\r\n]*|{BLANKS}",
)
# Kimi keeps Chinese out of its other words.
KIMI_WORD = CASED_WORD.replace(UPPER, rf"[{UPPER}--\p{{Han}}]").replace(LOWER, rf"[{LOWER}--\p{{Han}}]")
KIMI = rf"\p{{Han}}+|(?:{KIMI_WORD}){CONTRACTION}?|\p{{N}}{{1,3}}|{SIGNS}[\r\n]*|{BLANKS}"

DEFAULT, LLAMA_BPE = "default", "llama-bpe"
PRE_TOKENIZERS = {
    DEFAULT: PreTokenizer((r"[\p{P}\$\+<=>\^\~\|]+", GPT2, r"\p{N}+", r"[0-9][0-9][0-9]")),
    **dict.fromkeys(("gpt-2", "granite-docling"), PreTokenizer((GPT2,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), PreTokenizer((r"\p{N}", GPT2), rebuilt_as="gpt-2")),
    **dict.fromkeys(
        (LLAMA_BPE, "llama3", "llama-v3", "falcon3", "lfm2"), PreTokenizer((TRIPLE_DIGITS,), whole_words=True, bos=True)
    ),
    **dict.fromkeys(("dbrx", "smaug-bpe"), PreTokenizer((TRIPLE_DIGITS,))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((SINGLE_DIGITS,), nfc=True)),
    "qwen35": PreTokenizer((WITH_MARKS,), may_compose=True),
    **dict.fromkeys(("tekken", "pixtral"), PreTokenizer((TEKKEN,), whole_words=True, bos=True)),
    "gpt-4o": PreTokenizer((O200K,), whole_words=True),
    "minimax-m2": PreTokenizer((O200K,), may_compose=True),
    "glm4": PreTokenizer((TRIPLE_DIGITS,), whole_words=True),
    "kimi-k2": PreTokenizer((KIMI,), whole_words=True),
    "deepseek-v3": PreTokenizer(DEEPSEEK_V3),
    "seed-coder": PreTokenizer((SEED_CODER,), may_compose=True),
    "deepseek-llm": PreTokenizer((r"[\r\n]", DEEPSEEK_WORD, DEEPSEEK_SIGNS, r"\s+$", DEEPSEEK_ASIAN, r"\p{N}+")),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_ASIAN, r"\p{N}")),
}
