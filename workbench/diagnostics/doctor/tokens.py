"""Checks of the vocabulary, and of the chat template against it."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from gguf import TokenType

from workbench.diagnostics.doctor.result import Finding
from workbench.display.document import some
from workbench.errors import WorkbenchError
from workbench.files.container import GGUFFile
from workbench.files.edit import Edit, set_key
from workbench.files.families import FAMILIES, tokenizer_defaults
from workbench.text.chat import MalformedTemplate
from workbench.text.tokenizer import Tokenizer

KEY = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
MARKER = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>|<\|turn>|<turn\|>")
ANSWER = "Fine, thanks."


def check_count(file: GGUFFile, tokenizer: Tokenizer) -> Iterator[Finding]:
    vocabulary, count, rows = tokenizer.vocabulary, len(file.metadata[KEY + "tokens"]), len(tokenizer)
    if count != rows:
        keys = {KEY + "tokens": vocabulary.tokens, KEY + "token_type": np.array(vocabulary.types, np.int32)}
        keys |= {KEY + "scores": np.array(vocabulary.scores, np.float32)} if vocabulary.scores else {}
        edit = Edit(f"{'Cut' if count > rows else 'Padded'} the vocabulary to {rows:,} tokens.", keys)
        message = f"There are {count:,} tokens for {rows:,} rows of token_embd, so llama.cpp refuses the file."
        yield Finding("warning", KEY + "tokens", message, edit)
    if len(vocabulary.ids) < rows:
        repeated = [repr(token) for token, count in Counter(vocabulary.tokens).items() if count > 1]
        yield Finding("warning", KEY + "tokens", f"Duplicate tokens, which llama.cpp refuses: {some(repeated)}.")


def check_types(file: GGUFFile, tokenizer: Tokenizer, used: set[int]) -> Iterator[Finding]:
    """The tokens that the loader had to retype, and the template's markers that are still NORMAL."""
    vocabulary, types = tokenizer.vocabulary, np.array(tokenizer.vocabulary.types, np.int32)
    stored = np.asarray(file.metadata.get(KEY + "token_type", np.full(len(types), TokenType.NORMAL)))[: len(types)]
    types[[id for id in used if types[id] == TokenType.NORMAL]] = TokenType.CONTROL
    markers = np.flatnonzero((types[: len(stored)] == TokenType.CONTROL) & (stored == TokenType.NORMAL)).tolist()
    if markers:
        names = some([vocabulary.tokens[id] for id in markers], 6)
        edit = Edit(f"Typed {names} as CONTROL.", {KEY + "token_type": types})
        message = "These turn markers are typed NORMAL, not CONTROL, so llama.cpp spells them out in pieces."
        yield Finding("warning" if used.intersection(markers) else "note", names, message, edit)


def check_keys(file: GGUFFile, tokenizer: Tokenizer) -> Iterator[Finding]:
    defaults = tokenizer_defaults(file.architecture)
    if tokenizer.vocabulary.bpe and KEY + "pre" not in file.metadata:
        message = "No pre-tokenizer is named, so the default pattern splits the text, and digits most of all, wrongly."
        yield Finding("warning", KEY + "pre", message)
    if defaults.fragile and not tokenizer.vocabulary.bpe:
        by_default = KEY + "add_space_prefix" not in file.metadata and not tokenizer.vocabulary.merges
        if tokenizer.space_prefix or by_default:
            message = "It is missing or true, so llama.cpp puts a space before the text. The model's own does not."
            yield Finding("warning", KEY + "add_space_prefix", message, set_key(KEY + "add_space_prefix", False))
        if not tokenizer.leading_bos:
            message = "It is false, and this family prints junk without a BOS."
            yield Finding("warning", KEY + "add_bos_token", message, set_key(KEY + "add_bos_token", True))


def check_stop(file: GGUFFile, tokenizer: Tokenizer, conversation: str) -> Iterator[Finding]:
    after = conversation.rpartition(ANSWER)[2].lstrip()
    marker, id = next(((text, id) for text, id in tokenizer.vocabulary.specials if after.startswith(text)), ("", -1))
    declared = [file.metadata.get(f"{KEY}{role}_token_id") for role in ("eos", "eot", "eom")]
    if not marker or id in [tokenizer.eos_id, *(value for value in declared if isinstance(value, int))]:
        return
    # Some publishers leave eos at the end of a document, so every engine knows their families' markers by name.
    family = FAMILIES.get(file.architecture)
    usual = id in tokenizer.stop_ids and (family is None or marker in family.tokenizer.turn_markers)
    message = "The template ends a turn with this token, but no key makes it a stop token. " + (
        "That is usual in this family." if usual else "An engine that does not know it by name will never stop."
    )
    yield Finding("note" if usual else "warning", marker, message, None if usual else set_key(KEY + "eot_token_id", id))


def check_tokens(file: GGUFFile, tokenizer: Tokenizer) -> Iterator[Finding]:
    yield from check_count(file, tokenizer)
    yield from check_keys(file, tokenizer)
    conversation, ids = "", tokenizer.vocabulary.ids
    if TEMPLATE in file.metadata:
        turns = [{"role": "user", "content": "How are you?"}, {"role": "assistant", "content": ANSWER}]
        try:
            conversation = tokenizer.render_chat(turns, add_generation_prompt=False)
        except WorkbenchError as error:  # one that can be read may want other messages, as TranslateGemma's does
            yield Finding("warning" if isinstance(error, MalformedTemplate) else "note", TEMPLATE, str(error))
    markers = dict.fromkeys(MARKER.findall(conversation))
    yield from check_types(file, tokenizer, {ids[marker] for marker in markers if marker in ids})
    yield from check_stop(file, tokenizer, conversation)
    if absent := [marker for marker in markers if marker not in ids]:
        # Zephyr's template does this by design: its markers are plain text, and its turns end in EOS.
        ends_well = tokenizer.eos_id is not None and tokenizer.vocabulary.tokens[tokenizer.eos_id] in conversation
        message = "The chat template writes this, but it is no token. The template may be another model's."
        yield Finding("note" if ends_well else "warning", some(absent), message)
