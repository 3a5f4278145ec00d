"""Notes on published files and models, where they differ from what their family's record would suggest."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.family import Family
from workbench.files.settings import Settings
from workbench.files.specs import Config

LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
GEMMA2_FINAL_SOFTCAP = 30.0
LONG_CONTEXT = 131072  # of Gemma 3 from 4B up and Llama from 3.1 on, which both scale RoPE to reach it
GPT_OSS_YARN = {"rope.scaling.factor": 32, "rope.scaling.original_context_length": 4096}


def scales_by_hidden_size(family: Family, layers: int) -> bool:
    """Whether attention is scaled by 1/sqrt(hidden size / heads). No key says so; llama.cpp counts the layers too."""
    return LAYERS_OF_27B.get(family.architecture) == layers


def allow_for_publishers(keys: Settings, family: Family) -> None:
    """Overrules the keys that are known to be wrong, and supplies those that are known to be left out."""
    if family.architecture == "gemma3":
        keys.overrule(key.ATTENTION_SOFTCAP, "Gemma 3 has no such cap, and llama.cpp does not read it")
        if key.ROPE_BASE not in keys:  # ollama's files give the bases other names, or have no RoPE key at all
            keys.overrule(key.FINAL_SOFTCAP, "ollama wrote this key in error: Gemma 3 has no soft cap")
            if keys.size("context_length", most=1 << 32) >= LONG_CONTEXT:
                keys.assumed["rope.scaling.factor"] = 8.0
    # The first gpt-oss files are older than the key.
    if family.architecture == "gpt-oss" and all(k in keys and keys.number(k) == v for k, v in GPT_OSS_YARN.items()):
        keys.assumed["rope.scaling.yarn_truncate"] = False


class Oddity(NamedTuple):
    severity: Literal["warning", "note"]
    subject: str
    message: str
    mendable: bool = False  # by giving the key that is the subject this value; None removes it
    value: float | None = None


def missing(file: GGUFFile, name: str, effect: str, value: float | None = None) -> Iterator[Oddity]:
    if (name := f"{file.architecture}.{name}") not in file.metadata:
        yield Oddity("warning", name, f"The key is missing, so {effect}.", bool(value), value)


def gemma3_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    if config.final_softcap is None:  # Rnj-1 is a gemma3 with a cap and no window
        yield from missing(file, key.WINDOW, "every layer is taken to be global. Copy it from config.json")
    if config.rope.factor != 1 and "gemma3.rope.scale_linear" not in file.metadata:
        yield from missing(file, "rope.scaling.factor", "llama.cpp does not scale RoPE", config.rope.factor)
    if config.sliding_window and config.local_rope.base != 10000:
        yield from missing(file, "rope.freq_base_swa", "llama.cpp uses a local base of 10000", config.local_rope.base)
    # Google's has no soft caps, and converters have carried Gemma 2's over. Others' models may have a final one.
    googles = config.sliding_window and "tokenizer.ggml.scores" in file.metadata
    for cap in key.ATTENTION_SOFTCAP, key.FINAL_SOFTCAP:
        if str(file.metadata.get(name := f"gemma3.{cap}", 0)) in ("0", "0.0"):
            continue
        carried_over = googles and config.final_softcap == GEMMA2_FINAL_SOFTCAP
        if cap == key.FINAL_SOFTCAP and config.final_softcap and not carried_over:
            yield Oddity("note", name, "Google's Gemma 3 has no soft cap. Other models of this architecture do.")
        else:
            message = "Gemma 3 has no soft cap, and an engine that obeys this key distorts the scores."
            yield Oddity("warning", name, message, mendable=True)


def gemma4_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    if (pairs := config.local_rope.pairs) != config.rope.pairs:
        effect = "llama.cpp turns as many features in local heads as in global ones, or aborts"
        yield from missing(file, "rope.dimension_count_swa", effect, 2 * pairs)


def llama_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    # Only the Llama 1 and 2 generation, with its short context and SentencePiece vocabulary, can do without a base.
    if config.context_length > 4096 or "tokenizer.ggml.merges" in file.metadata:
        yield from missing(file, key.ROPE_BASE, "the RoPE base is taken to be 10000. Copy rope_theta from config.json")
    third = config.rope.base == 500000 and config.rope.factor == 1
    if third and config.context_length >= LONG_CONTEXT and "rope_freqs.weight" not in file.tensors:
        message = "It is missing. Llama 3.1 and later keep their RoPE scaling there, and loop on long prompts without."
        yield Oddity("warning", "rope_freqs.weight", message)


def phi3_oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    if config.sliding_window:
        yield Oddity("note", f"phi3.{key.WINDOW}", "transformers and the workbench obey this, and llama.cpp does not.")
    if config.rope.magnitude != 1 and not (config.rope.long_after or config.rope.yarn_context):
        yield Oddity("warning", "rope_factors_long.weight", "It is missing, though attn_factor is that of LongRoPE.")


def oddities(file: GGUFFile, config: Config) -> Iterator[Oddity]:
    """Yields what is amiss in a file, by what is known of the models that are published in its family."""
    notes = {"gemma3": gemma3_oddities, "gemma4": gemma4_oddities, "llama": llama_oddities, "phi3": phi3_oddities}
    if config.architecture in notes:
        yield from notes[config.architecture](file, config)
