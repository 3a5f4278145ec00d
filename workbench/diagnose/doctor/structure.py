"""Checks of the tensor list and the keys. The workbench's loader forgives much of this; other engines do not."""

from collections.abc import Iterator

from gguf import GGUFValueType as Value

from workbench.diagnose.doctor.finding import Edit, Finding, set_key, some
from workbench.files.config import GEMMAS, Config
from workbench.files.container import GGUFFile
from workbench.files.tensors import expected_tensors, split_fused, tensor_problems

SIZE_KEYS = ("_length", "_count", "_count_kv", "_token_id", ".sliding_window", ".vocab_size")


def check_overlaps(file: GGUFFile) -> Iterator[Finding]:
    for first, second in file.overlaps():
        yield Finding("error", second, f"It overlaps {first}: an offset is wrong, so one holds the other's bytes.")


def check_tensor_list(file: GGUFFile, config: Config) -> Iterator[Finding]:
    for name, problem in tensor_problems(file, config):
        yield Finding("error", name, f"It {problem}.")
    expected = {name for name, _, _ in expected_tensors(config)}
    if extra := [name for name in split_fused(file.tensors, config) if name not in expected and name in file.tensors]:
        # Layers past the last are better explained by a wrong block_count, and dropping them would hide that.
        droppable = not any(name.startswith("blk.") for name in extra)
        edit = Edit(f"Left out {len(extra)} unused tensors: {some(extra)}.", tensors=dict.fromkeys(extra))
        message = f"Unused by a {config.architecture} model of {config.layers} layers, so llama.cpp refuses the file."
        yield Finding("warning", some(extra), message, edit if droppable else None)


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
        yield from missing("attention.sliding_window", "every layer is taken to be global. Copy it from config.json")
        yield from missing("rope.freq_base", "llama.cpp uses a RoPE base of 10000", config.rope.base)
        if config.rope.factor != 1 and not has("rope.scale_linear"):
            yield from missing("rope.scaling.factor", "llama.cpp does not scale RoPE", config.rope.factor)
        if config.local_rope.base != 10000:
            yield from missing("rope.freq_base_swa", "llama.cpp uses a local base of 10000", config.local_rope.base)
        for key in (f"gemma3.{cap}_logit_softcapping" for cap in ("attn", "final")):
            if str(file.metadata.get(key, 0)) not in ("0", "0.0"):
                message = "Gemma 3 has no soft cap, and an engine that obeys this key distorts the scores."
                yield Finding("warning", key, message, Edit(f"Removed {key}.", {key: None}))
    # Only the Llama 1 and 2 generation, with its short context and SentencePiece vocabulary, can do without a base.
    recent = config.context_length > 4096 or "tokenizer.ggml.merges" in file.metadata
    if family.startswith("qwen") or (family == "llama" and recent):
        yield from missing("rope.freq_base", "the RoPE base is taken to be 10000. Copy rope_theta from config.json")
    llama3 = family == "llama" and config.rope.base == 500000 and config.rope.factor == 1
    if llama3 and config.context_length >= 131072 and "rope_freqs.weight" not in file.tensors:
        message = "It is missing. Llama 3.1 and later keep their RoPE scaling there, and loop on long prompts without."
        yield Finding("warning", "rope_freqs.weight", message)
