"""Text to token ids and back, and the tokenizer that a GGUF describes."""

import math
import operator
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from workbench.arguments import public
from workbench.errors import WorkbenchError
from workbench.files.container import GGUFFile, naming, open_gguf
from workbench.files.families import tokenizer_defaults
from workbench.files.publishers import adapted
from workbench.files.settings import Setting, Settings
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.text.chat import render_template
from workbench.text.handover import Handover
from workbench.text.merging import bpe_ids, sentencepiece_ids
from workbench.text.pre_tokenizers import DEFAULT, PRE_TOKENIZERS, PreTokenizer
from workbench.text.vocabulary import Vocabulary, read_vocabulary

Messages = Sequence[Mapping[str, Any]]
PREPEND_SCHEME = "metaspace.prepend_scheme"  # of Hugging Face's tokenizers; llama.cpp takes it to be "always"
NEVER_STRIPPING = ("<unk>", "<s>", "<|endoftext|>")
# Some instruct models, such as Gemma 4's, can predict a text only if it is framed as their own answer to this.
REQUEST = "Write a text."
ANSWER = "@answer@"  # marks where the template puts the assistant's words
DATE = "2025-01-01"  # for a template that prints today's, or a figure would change overnight
# Perplexities that others report for Gemma 4's instruct models are 600 to 1,000 times as high on raw prose as in a
# turn. Where a model reads both, they are within a factor of 2.
FAR_HIGHER = 4
GUESSING_SHARE = 0.6  # of the loss of blind guessing; a model that predicts a text stays under it


@dataclass(frozen=True, repr=False)
class Tokenizer:
    vocabulary: Vocabulary
    bos_id: int | None
    eos_id: int | None
    unknown_id: int | None
    stop_ids: frozenset[int]
    leading_bos: int  # how many BOS tokens begin a prompt
    space_prefix: bool
    pre_tokenizer: str | None
    chat_template: str | None
    nfc: bool = False
    match_specials: bool = True
    prefix_after_specials: bool = True  # otherwise only the very start of a text gets the space
    doubles_space: bool = True  # otherwise a text that starts with a space gets none, as in some checkpoints
    suppressed_ids: tuple[int, ...] = ()  # never to be generated
    stripping_ids: frozenset[int] = frozenset()  # these take in the white space that follows them
    always_chat: bool = False  # a raw prompt is put in the chat template too
    ranked_merges: bool = True  # otherwise the leftmost pair that can merge does
    misprint: Callable[[bytes], bytes] | None = None  # what becomes of each token's bytes as they are printed
    handover: Handover = Handover()  # noqa: RUF009 (it is a tuple)

    def __len__(self) -> int:
        return len(self.vocabulary.tokens)

    def __repr__(self) -> str:
        return f"Tokenizer({'BPE' if self.vocabulary.merges else 'SentencePiece'}, {len(self):,} tokens)"

    @property
    def template_has_bos(self) -> bool:
        """If not, llama.cpp adds one to a chat, and transformers and vLLM do not."""
        bos = "" if self.bos_id is None else self.vocabulary.tokens[self.bos_id]
        return bool(bos) and replace(self, leading_bos=0).render_chat("Hi").startswith(bos)

    @public
    def encode(self, text: str, add_bos: bool | None = None, special: bool = True) -> list[int]:
        """Returns token ids. A BOS is added if the file or `add_bos` asks for one, unless the text begins with it.

        With `special`, the text of a control token such as <end_of_turn> becomes that token.
        """
        ids: list[int] = []
        for index, part in enumerate(self._cut_specials(text, special)):
            if isinstance(part, int):
                ids.append(part)
                continue
            part = unicodedata.normalize("NFC", part) if self.nfc else part
            if self.pre_tokenizer:
                ids += bpe_ids(part, self.vocabulary, PRE_TOKENIZERS[self.pre_tokenizer], self.ranked_merges)
            else:
                prefixed = self.space_prefix and (index == 0 or self.prefix_after_specials)
                part = f" {part}" if prefixed and (self.doubles_space or part[0] != " ") else part
                ids += sentencepiece_ids(part, self.vocabulary, self.unknown_id, self.ranked_merges)
        count = self.leading_bos if add_bos is None else int(add_bos)
        if not count or self.bos_id is None:
            return ids
        if ids and ids[0] == self.bos_id:
            del ids[0]
        return [self.bos_id] * count + ids

    def _cut_specials(self, text: str, control: bool) -> list[str | int]:
        parts: list[str | int] = [text] if text else []
        for special, id in self.vocabulary.specials if self.match_specials else ():
            if special in text and (control or not self.vocabulary.is_control(id)):
                parts = [piece for part in parts for piece in _cut(part, special, id, id in self.stripping_ids)]
        return parts

    @public
    def decode(self, ids: Iterable[int], special: bool = False) -> str:
        """The inverse of `encode`. Control tokens are left out unless `special` is set."""
        pieces, opens_text = [], True
        whole = {id for _, id in self.vocabulary.specials} if self.space_prefix else set()
        for id in self.checked(ids):
            piece = self.piece(id) if special or not self.vocabulary.is_control(id) else b""
            pieces.append(piece.removeprefix(b" ") if self.space_prefix and opens_text and id not in whole else piece)
            opens_text = id in whole and (self.prefix_after_specials or (opens_text and id == self.bos_id))
        return b"".join(pieces).decode("utf-8", "replace")

    def piece(self, id: int) -> bytes:
        piece = self.vocabulary.piece(id)
        return self.misprint(piece) if self.misprint else piece

    def checked(self, ids: Iterable[int]) -> list[int]:
        try:
            ids = [operator.index(id) for id in ids]
        except TypeError as error:
            raise WorkbenchError(f"Token ids must be a flat sequence of integers: {error}.") from None
        for id in ids:
            if not 0 <= id < len(self):
                raise WorkbenchError(f"Token id {id} is out of range: the vocabulary has ids 0 to {len(self) - 1}.")
        return ids

    def render_chat(self, messages: str | Messages, add_generation_prompt: bool = True, **variables: Any) -> str:
        """Returns the template's text for these messages, or for one user turn. Its BOS is left to `encode`."""
        if self.chat_template is None:
            raise WorkbenchError("This file has no chat template. Give it a raw prompt, without chat.")
        bos, eos = ("" if id is None else self.vocabulary.tokens[id] for id in (self.bos_id, self.eos_id))
        given = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
        variables = self.handover.handed(self.chat_template, given, variables)
        variables.update(add_generation_prompt=add_generation_prompt, bos_token=bos, eos_token=eos)
        text = render_template(self.chat_template, variables)
        return text.removeprefix(bos) if self.leading_bos and self.prefix_after_specials else text


def _cut(part: str | int, special: str, id: int, strips: bool) -> list[str | int]:
    if isinstance(part, int):
        return [part]
    first, *rest = part.split(special)
    pieces: list[str | int] = [first]
    for text in rest:
        pieces += [id, text.lstrip() if strips else text]
    return [piece for piece in pieces if piece != ""]


def turn_opening(tokenizer: Tokenizer, request: str = REQUEST) -> str:
    """What precedes the assistant's words in a finished turn.

    The prompt for generation will not do: it ends inside Qwen3.5's <think>, and before gpt-oss names its channel.
    """
    turns = [{"role": "user", "content": request}, {"role": "assistant", "content": ANSWER}]
    chat = tokenizer.render_chat(turns, add_generation_prompt=False, enable_thinking=False, fixed_date=DATE)
    if not (opening := chat.rpartition(ANSWER)[0]):
        raise WorkbenchError("This file's chat template writes no turn for the assistant. Try it without chat.")
    return opening


def has_turn(tokenizer: Tokenizer) -> bool:
    try:
        turn_opening(tokenizer)
    except WorkbenchError:
        return False
    return True


def only_in_turn(raw: float, framed: float, vocab_size: int) -> bool:
    """Whether a model with these mean losses on one text predicts it in its own turn, and far worse outside."""
    return framed < GUESSING_SHARE * math.log(vocab_size) and raw - framed > math.log(FAR_HIGHER)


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
