"""Checks of the tensor list, the keys and the vocabulary. Our loader forgives much of this; other engines do not."""

import re
from collections import Counter
from collections.abc import Iterator

import numpy as np
from gguf import GGUFValueType as Value
from gguf import TokenType

from workbench.diagnostics.doctor.result import Finding
from workbench.diagnostics.doctor.router import check_router, check_unknown_router
from workbench.display.document import some, spans
from workbench.errors import WorkbenchError
from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.edit import Edit, set_key
from workbench.files.families import FAMILIES, tokenizer_defaults
from workbench.files.publishers import Oddity, missing, oddities
from workbench.files.specs import Config
from workbench.files.tensors import (
    beside_the_model,
    expected_tensors,
    past_the_last_layer,
    split_fused,
    tensor_problems,
    unused_tensors,
)
from workbench.text.chat import MalformedTemplate
from workbench.text.tokenizer import Tokenizer

SIZE_KEYS = ("_length", "_count", "_count_kv", "_token_id", ".sliding_window", ".vocab_size")
YARN_TUNING = re.compile(r"\.rope\.scaling\.(?:yarn_|beta_)")
# What comes of a required key that is missing, where llama.cpp does not refuse the file.
EFFECTS = {
    key.ATTENTION_SOFTCAP: "an engine may leave out this soft cap",
    key.FINAL_SOFTCAP: "an engine may leave out this soft cap",
    key.WINDOW: "an engine may use no window",
    key.ROPE_BASE: "llama.cpp uses a RoPE base of 10000, and not the rope_theta of config.json",
    key.ATTENTION_SCALE: "attention is scaled by 1/sqrt(head size), and not by config.json's attention_multiplier",
    key.EMBEDDING_SCALE: "the embedding is not multiplied by config.json's embedding_multiplier",
    key.RESIDUAL_SCALE: "the branches are not multiplied by config.json's residual_multiplier",
}
HARMS = {
    "refuses": "llama.cpp refuses the file",
    "misreads": "llama.cpp misreads the file",
    "misleads": "An engine that obeys the key goes wrong",
}
Shapes = dict[str, tuple[int, ...]]  # of one layer's tensors, by their names within it
IN_A_LAYER = re.compile(r"blk\.(\d{1,4})\.(.+)")
QKV_BIAS = re.compile(r"attn_[qkv]\.bias")
MOST_LAYERS = 512  # as in llama.cpp

KEY = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
MARKER = re.compile(r"<\|\w+\|>|<(?:start|end)_of_turn>|<\|turn>|<turn\|>")
ANSWER = "Fine, thanks."


def check_container(file: GGUFFile) -> Iterator[Finding]:
    for first, second in file.overlaps():
        yield Finding("error", second, f"It overlaps {first}: an offset is wrong, so one holds the other's bytes.")
    if narrowed := {name: value for name, value in file.metadata.items() if has_wrong_type(file, name)}:
        edit = Edit(f"Stored {len(narrowed)} keys as uint32 or float32.", narrowed)
        yield Finding("note", some(list(narrowed)), "Not stored as uint32 or float32, as llama.cpp requires.", edit)
    for quirk, change in file.adaptations:
        if quirk.harm:
            yield Finding("warning", change.subject, f"{quirk.why}. {HARMS[quirk.harm]}.", change.edit)


def has_wrong_type(file: GGUFFile, name: str) -> bool:
    if not name.startswith((f"{file.architecture}.", "tokenizer.ggml.")):
        return False
    value, kind = file.metadata[name], int.from_bytes(file.encoded[name][:4], "little")
    is_size = name.endswith(SIZE_KEYS) and type(value) is int and 0 <= value < 1 << 32
    return kind == Value.FLOAT64 or (is_size and kind != Value.UINT32)


def check_tensor_list(file: GGUFFile, config: Config) -> Iterator[Finding]:
    for name, problem in tensor_problems(file, config):
        yield Finding("error", name, f"It {problem}.")
    unused = unused_tensors(file, config)
    if beyond := [name for name in unused if past_the_last_layer(name, config)]:
        message = "It lies past the layers of block_count, so llama.cpp refuses the file."
        yield Finding("warning", some(beyond), message)
    if others := beside_the_model(file):
        message = "An encoder or a draft head, with which llama.cpp refuses the file. A repair leaves it out."
        yield Finding("note", some(others), message)
    if "output.weight" in unused:
        twin = np.array_equal(file.tensors["output.weight"].data, file.tensors["token_embd.weight"].data)
        edit = Edit("Left out output.weight, a copy of the embedding.", tensors={"output.weight": None})
        message = f"A {config.family.title} model uses its embedding in place of this, so llama.cpp refuses the file."
        yield Finding("warning", "output.weight", message, edit if twin else None)
    yield from check_usual_tensors(file, config)


def check_usual_tensors(file: GGUFFile, config: Config) -> Iterator[Finding]:
    """An engine runs without these. A model may have none of a kind, but hardly some."""
    present, kinds = split_fused(file.tensors, config), dict[str, list[str]]()
    for name, _, need in expected_tensors(config):
        if need == "usual":
            kind = name.split(".", 2)[2]
            kinds.setdefault("biases" if QKV_BIAS.fullmatch(kind) else kind, []).append(name)
    for kind, names in kinds.items():
        if (absent := [name for name in names if name not in present]) == names:
            yield Finding("note", kind, f"{config.family.title} has {some(names)}, and this file has none of them.")
        elif absent:
            yield Finding("error", some(absent), "It is missing, and other layers have theirs.")


def check_settings(file: GGUFFile, config: Config) -> Iterator[Finding]:
    family, found = config.family, list[Oddity]()
    for name in family.required_keys:
        value = family.assumed_keys.get(name) or None
        if value and name == key.ROPE_BASE:  # the file may have it under another name
            value = config.rope.base
        found += missing(file, name, EFFECTS.get(name, HARMS["refuses"]), value)
    for severity, subject, message, mend, value in [*found, *oddities(file, config)]:
        yield Finding(severity, subject, message, set_key(subject, value) if mend else None)
    yield from check_router(file, config)
    tuning = [name for name in file.metadata if YARN_TUNING.search(name)]
    if config.rope.yarn_context and tuning and not family.reads(key.KV_RANK):  # there llama.cpp obeys what models have
        yield Finding("note", some(tuning), "transformers and the workbench obey this. llama.cpp may not.")


def check_layers(file: GGUFFile) -> Iterator[Finding]:
    """What holds in any architecture, for a file whose own list of tensors is not known."""
    layers: dict[int, Shapes] = {}
    for name in [*file.tensors, *file.opaque]:
        if found := IN_A_LAYER.fullmatch(name):
            layers.setdefault(int(found[1]), {})[found[2]] = file.tensors[name].shape if name in file.tensors else ()
    yield from check_sizes(file, layers)
    yield from check_odd_layers(layers)
    yield from check_unknown_router(file)


def check_sizes(file: GGUFFile, layers: dict[int, Shapes]) -> Iterator[Finding]:
    name = f"{file.architecture}.block_count"
    if layers and type(count := file.metadata.get(name)) is int:
        if beyond := sorted(layer for layer in layers if layer >= count):
            yield Finding("error", name, f"It is {count}, but there are tensors of layer {spans(beyond)}.")
        # The layers that predict further tokens are counted, and may be left out.
        spare = file.metadata.get(f"{file.architecture}.nextn_predict_layers")
        needed = min(count - (spare if type(spare) is int else 0), MOST_LAYERS)
        if absent := [layer for layer in range(needed) if layer not in layers]:
            yield Finding("warning", name, f"It is {count}, but layer {spans(absent)} has no tensors of its own.")
    name, table = f"{file.architecture}.embedding_length", file.tensors.get("token_embd.weight")
    norm = file.tensors.get("output_norm.weight")
    if table and norm and type(width := file.metadata.get(name)) is int and table.columns == norm.columns != width:
        yield Finding("error", name, f"It is {width}, but the embedding and the last norm have {table.columns}.")


def check_odd_layers(layers: dict[int, Shapes]) -> Iterator[Finding]:
    """Layers come in kinds, and the first and last are often special. One of its own in between is seldom meant."""
    for layer, own in layers.items():
        others = [shapes for other, shapes in layers.items() if other != layer]
        if layer in (min(layers), max(layers)) or own in others:
            continue
        for usual in (shapes for shapes in others if others.count(shapes) > 1 and own.keys() <= shapes.keys()):
            odd = [kind for kind, shape in usual.items() if own.get(kind) != shape and own.get(kind) != () != shape]
            if len(odd) == 1 or (odd and not own.keys() & odd and len({kind.split(".")[0] for kind in odd}) == 1):
                found = f"has the shape {list(own[odd[0]])}" if odd[0] in own else "is missing"
                message = f"It {found}, where the layers that are otherwise alike have {list(usual[odd[0]])}."
                yield Finding("warning", some([f"blk.{layer}.{kind}" for kind in odd]), message)
                break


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
