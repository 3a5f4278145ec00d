"""Reads the tokenizer that a GGUF describes."""

import numpy as np

from workbench.arguments import public
from workbench.files.config import GEMMAS
from workbench.files.container import GGUFFile, naming, open_gguf
from workbench.files.settings import Setting, Settings
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.text.chat import GEMMA_TEMPLATE
from workbench.text.merging import LLAMA3_NAMES, PRE_TOKENIZERS
from workbench.text.tokenizer import Tokenizer
from workbench.text.vocabulary import GEMMA_MARKERS, read_vocabulary

PREPEND_SCHEME = "metaspace.prepend_scheme"  # of Hugging Face's tokenizers; llama.cpp takes it to be "always"


def read_tokenizer(file: GGUFFile) -> tuple[Tokenizer, list[Setting]]:
    keys = Settings(file.metadata, "tokenizer.ggml.")
    vocabulary = read_vocabulary(file, keys)
    gemma, bpe = file.architecture in GEMMAS, vocabulary.bpe

    def token_id(role: str, default: int | None = None) -> int | None:
        id = keys.get(f"{role}_token_id", (int,), "an integer", None if bpe else default)
        if id is None or 0 <= id < len(vocabulary.tokens):
            return id
        return keys.repair(f"{role} token", None, f"id {id} is outside the vocabulary")

    pre = keys.text("pre", "default", "not in the file; digits and punctuation may split wrongly") if bpe else None
    if pre is not None and pre not in PRE_TOKENIZERS:
        raise keys.unsupported("pre", f"the pre-tokenizers that the workbench has are {', '.join(PRE_TOKENIZERS)}")
    bos, eos = token_id("bos", 2 if gemma else 1), token_id("eos", 1 if gemma else 2)
    stops = [eos, *(token_id(role) for role in ("eot", "eom") if f"{role}_token_id" in keys)]
    stop_ids = frozenset(id for id in [*stops, *vocabulary.end_markers] if id is not None)
    keys.assume(
        "stop tokens", " ".join(vocabulary.tokens[id] for id in sorted(stop_ids)), "eos, and end markers by name"
    )
    template = file.metadata.get("tokenizer.chat_template")
    if not isinstance(template, str):
        usable = gemma and all(marker in vocabulary.ids for marker in GEMMA_MARKERS)
        template = GEMMA_TEMPLATE if usable else None
        keys.assume("tokenizer.chat_template", "Gemma's" if usable else None, "not in the file")
    for key in ("normalizer.lowercase", "normalizer.strip_accents"):
        if key in keys and keys.flag(key, False):
            raise keys.unsupported(key, "the workbench's tokenizers cannot do that")
    scheme = keys.text(PREPEND_SCHEME) if PREPEND_SCHEME in keys else "always"
    suppressed = keys.get("suppress_tokens", (np.ndarray,), "an array of ids") if "suppress_tokens" in keys else ()
    nfc_by_default = pre in ("qwen2", "deepseek-r1-qwen")
    tokenizer = Tokenizer(
        vocabulary,
        bos_id=bos,
        eos_id=eos,
        unknown_id=None if bpe else token_id("unknown", 3 if gemma else 0),
        stop_ids=stop_ids,
        leading_bos=int(keys.flag("add_bos_token", not bpe or pre in LLAMA3_NAMES)),
        space_prefix=not bpe
        and keys.flag("add_space_prefix", not gemma, "as in every Gemma" * gemma)
        and scheme != "never",
        prefix_after_specials=scheme != "first",
        suppressed_ids=tuple(int(id) for id in suppressed if 0 <= id < len(vocabulary.tokens)),
        pre_tokenizer=pre,
        chat_template=template,
        nfc=(nfc_by_default or "normalizer.nfc" in keys)
        and keys.flag("normalizer.nfc", True, "as Qwen's own tokenizer does"),
    )
    return tokenizer, keys.log


@public
def load_tokenizer(source: Source = DEFAULT_SOURCE) -> Tokenizer:
    """The tokenizer of a GGUF, which need not hold a model."""
    file = open_gguf(source)
    with naming(file.paths[0]):
        return read_tokenizer(file)[0]
