"""Checks of the tensor list and the keys. The workbench's loader forgives much of this; other engines do not."""

import re
from collections.abc import Iterator

import numpy as np
from gguf import GGUFValueType as Value

from workbench.diagnose.doctor.finding import Edit, Finding, set_key
from workbench.display.document import some
from workbench.files.config import GEMMAS, Config
from workbench.files.container import GGUFFile
from workbench.files.tensors import OTHER_TOWERS, past_the_last_layer, split_fused, tensor_problems, unused_tensors

SIZE_KEYS = ("_length", "_count", "_count_kv", "_token_id", ".sliding_window", ".vocab_size")
YARN_TUNING = re.compile(r"\.rope\.scaling\.(?:yarn_|beta_)")
GEMMA2_FINAL_SOFTCAP = 30.0


def check_overlaps(file: GGUFFile) -> Iterator[Finding]:
    for first, second in file.overlaps():
        yield Finding("error", second, f"It overlaps {first}: an offset is wrong, so one holds the other's bytes.")


def check_tensor_list(file: GGUFFile, config: Config) -> Iterator[Finding]:
    for name, problem in tensor_problems(file, config):
        yield Finding("error", name, f"It {problem}.")
    unused, family = unused_tensors(file, config), config.architecture
    if beyond := [name for name in unused if past_the_last_layer(name, config)]:
        message = f"It lies past the {config.layers} layers of block_count, so llama.cpp refuses the file."
        yield Finding("warning", some(beyond), message)
    if tower := [name for name in unused if name.startswith(OTHER_TOWERS)]:
        message = "An encoder for images or sound, which ollama runs and llama.cpp refuses. `text_only` leaves it out."
        yield Finding("note", some(tower), message)
    if "output.weight" in unused:
        twin = np.array_equal(file.tensors["output.weight"].data, file.tensors["token_embd.weight"].data)
        edit = Edit("Left out output.weight, a copy of the embedding.", tensors={"output.weight": None})
        message = f"A {family} model uses its embedding in place of this, so llama.cpp refuses the file."
        yield Finding("warning", "output.weight", message, edit if twin else None)
    if family == "qwen2":
        biases = [f"blk.{layer}.attn_{letter}.bias" for layer in range(config.layers) for letter in "qkv"]
        if absent := [name for name in biases if name not in split_fused(file.tensors, config)]:
            if absent == biases:
                yield Finding("note", "biases", "Qwen2 has biases on Q, K and V, and this file has none.")
            else:
                yield Finding("error", some(absent), "It is missing, and other layers have theirs.")


def check_key_types(file: GGUFFile) -> Iterator[Finding]:
    narrowed = {
        key: value
        for key, value in file.metadata.items()
        if key.startswith((f"{file.architecture}.", "tokenizer.ggml."))
        for kind in [int.from_bytes(file.encoded[key][:4], "little")]
        if kind == Value.FLOAT64
        or (key.endswith(SIZE_KEYS) and type(value) is int and 0 <= value < 1 << 32 and kind != Value.UINT32)
    }
    if narrowed:
        edit = Edit(f"Stored {len(narrowed)} keys as uint32 or float32.", narrowed)
        yield Finding("note", some(list(narrowed)), "Not stored as uint32 or float32, as llama.cpp requires.", edit)


def check_gemma3_softcaps(file: GGUFFile, config: Config) -> Iterator[Finding]:
    """Google's Gemma 3 has none, and converters have carried Gemma 2's over. Others' models may have a final one."""
    googles = config.sliding_window and "tokenizer.ggml.scores" in file.metadata
    for key in (f"gemma3.{cap}_logit_softcapping" for cap in ("attn", "final")):
        if str(file.metadata.get(key, 0)) in ("0", "0.0"):
            continue
        if "final" in key and config.final_softcap and not (googles and config.final_softcap == GEMMA2_FINAL_SOFTCAP):
            yield Finding("note", key, "Google's Gemma 3 has no soft cap. Other models of this architecture do.")
        else:
            message = "Gemma 3 has no soft cap, and an engine that obeys this key distorts the scores."
            yield Finding("warning", key, message, Edit(f"Removed {key}.", {key: None}))


def check_settings(file: GGUFFile, config: Config) -> Iterator[Finding]:
    family = config.architecture

    def has(key: str) -> bool:
        return f"{family}.{key}" in file.metadata

    def missing(key: str, effect: str, value: float | None = None) -> Iterator[Finding]:
        if not has(key):
            edit = None if value is None else set_key(f"{family}.{key}", value)
            yield Finding("warning", f"{family}.{key}", f"The key is missing, so {effect}.", edit)

    if family in GEMMAS:
        yield from missing("attention.layer_norm_rms_epsilon", "llama.cpp refuses the file", config.norm_eps)
    if family == "gemma2":
        yield from missing("attn_logit_softcapping", "an engine may leave out this soft cap", config.attention_softcap)
        yield from missing("final_logit_softcapping", "an engine may leave out this soft cap", config.final_softcap)
        yield from missing("attention.sliding_window", "an engine may use no window", config.sliding_window)
    if family == "gemma3":
        if config.final_softcap is None:  # Rnj-1 is a gemma3 with a cap and no window
            yield from missing(
                "attention.sliding_window", "every layer is taken to be global. Copy it from config.json"
            )
        yield from missing("rope.freq_base", "llama.cpp uses a RoPE base of 10000", config.rope.base)
        if config.rope.factor != 1 and not has("rope.scale_linear"):
            yield from missing("rope.scaling.factor", "llama.cpp does not scale RoPE", config.rope.factor)
        if config.local_rope.base != 10000:
            yield from missing("rope.freq_base_swa", "llama.cpp uses a local base of 10000", config.local_rope.base)
        yield from check_gemma3_softcaps(file, config)
    if config.rope.yarn_context and (tuning := [key for key in file.metadata if YARN_TUNING.search(key)]):
        yield Finding("note", some(tuning), "transformers and the workbench obey this, and llama.cpp does not.")
    # Only the Llama 1 and 2 generation, with its short context and SentencePiece vocabulary, can do without a base.
    recent = config.context_length > 4096 or "tokenizer.ggml.merges" in file.metadata
    if family.startswith("qwen") or (family == "llama" and recent):
        yield from missing("rope.freq_base", "the RoPE base is taken to be 10000. Copy rope_theta from config.json")
    llama3 = family == "llama" and config.rope.base == 500000 and config.rope.factor == 1
    if llama3 and config.context_length >= 131072 and "rope_freqs.weight" not in file.tensors:
        message = "It is missing. Llama 3.1 and later keep their RoPE scaling there, and loop on long prompts without."
        yield Finding("warning", "rope_freqs.weight", message)
