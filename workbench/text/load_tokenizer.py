"""Reads the tokenizer that a GGUF describes."""

import numpy as np

from workbench.arguments import public
from workbench.files.container import GGUFFile, naming, open_gguf
from workbench.files.families import tokenizer_defaults
from workbench.files.publishers import adapted
from workbench.files.settings import Setting, Settings
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.text.pre_tokenizers import DEFAULT, PRE_TOKENIZERS, PreTokenizer
from workbench.text.tokenizer import Tokenizer
from workbench.text.vocabulary import read_vocabulary

PREPEND_SCHEME = "metaspace.prepend_scheme"  # of Hugging Face's tokenizers; llama.cpp takes it to be "always"
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")


def read_tokenizer(file: GGUFFile) -> tuple[Tokenizer, list[Setting]]:
    keys = Settings(file.metadata, "tokenizer.ggml.")
    defaults = tokenizer_defaults(file.architecture)
    vocabulary = read_vocabulary(file, keys, defaults)
    bpe = vocabulary.bpe

    def token_id(role: str, default: int | None = None) -> int | None:
        id = keys.get(f"{role}_token_id", (int,), "an integer", None if bpe else default)
        if id is None or 0 <= id < len(vocabulary.tokens):
            return id
        return keys.repair(f"{role} token", None, f"id {id} is outside the vocabulary")

    pre = keys.text("pre", DEFAULT, "not in the file; digits and punctuation may split wrongly") if bpe else None
    if pre is not None and pre not in PRE_TOKENIZERS:
        raise keys.unsupported("pre", f"the pre-tokenizers that the workbench has are {', '.join(PRE_TOKENIZERS)}")
    bos, eos = token_id("bos", defaults.bos_id), token_id("eos", defaults.eos_id)
    stops = [eos, *(token_id(role) for role in ("eot", "eom") if f"{role}_token_id" in keys)]
    stop_ids = frozenset(id for id in [*stops, *vocabulary.end_markers] if id is not None)
    keys.assume(
        "stop tokens", " ".join(vocabulary.tokens[id] for id in sorted(stop_ids)), "eos, and end markers by name"
    )
    template = file.metadata.get("tokenizer.chat_template")
    if not isinstance(template, str):
        template = defaults.chat_template if all(marker in vocabulary.ids for marker in defaults.turn_markers) else None
        keys.assume("tokenizer.chat_template", "the family's" if template else None, "not in the file")
    for key in ("normalizer.lowercase", "normalizer.strip_accents"):
        if key in keys and keys.flag(key, False):
            raise keys.unsupported(key, "the workbench's tokenizers cannot do that")
    scheme = keys.text(PREPEND_SCHEME) if PREPEND_SCHEME in keys else "always"
    suppressed = keys.get("suppress_tokens", (np.ndarray,), "an array of ids") if "suppress_tokens" in keys else ()
    rules = PRE_TOKENIZERS[pre] if pre else PreTokenizer((), bos=True)
    space_prefix = not bpe and keys.flag("add_space_prefix", defaults.space_prefix, "as in the family's own tokenizer")
    nfc = (rules.nfc or "normalizer.nfc" in keys) and keys.flag("normalizer.nfc", True, "as in the model's tokenizer")
    stripping = vocabulary.specials if defaults.strips_after_specials and not bpe else []
    tokenizer = Tokenizer(
        vocabulary,
        bos_id=bos,
        eos_id=eos,
        unknown_id=None if bpe else token_id("unknown", defaults.unknown_id),
        stop_ids=stop_ids,
        leading_bos=int(keys.flag("add_bos_token", rules.bos)),
        space_prefix=space_prefix and scheme != "never",
        prefix_after_specials=scheme != "first",
        suppressed_ids=tuple(int(id) for id in suppressed if 0 <= id < len(vocabulary.tokens)),
        pre_tokenizer=pre,
        chat_template=template,
        nfc=nfc,
        stripping_ids=frozenset(id for text, id in stripping if text not in NEVER_STRIPPING),
    )
    return tokenizer, keys.log


@public
def load_tokenizer(source: Source = DEFAULT_SOURCE) -> Tokenizer:
    """Returns the tokenizer of a GGUF, which need not hold a model."""
    file = open_gguf(source)
    with naming(file.paths[0]):
        return read_tokenizer(adapted(file))[0]
