"""Reads a model's config: its family's record, completed by its file's keys.

A key that was not read, and that may change the arithmetic, is refused and never passed over.
"""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from workbench.display.document import some
from workbench.errors import Unsupported, WorkbenchError
from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.experts import read_feed_forward
from workbench.files.families import FAMILIES
from workbench.files.mixers import read_mixers
from workbench.files.settings import Setting, Settings
from workbench.files.specs import Config, LayerSpec

OTHER_WAYS = (
    "With `--llama-cpp DIR`, `doctor`, `check` and `compare` run it in your own llama.cpp, and `workbench check "
    "CHECKPOINT` tests an engine with no GGUF. `inspect` reads any file."
)
# Outside the architecture's own keys, these describe a transform of the weights or an activation.
MATHS_PREFIXES = ("prism.", "xielu.", "lilicorr.", "diffusion.")
# They describe another tower or head, repeat what the tensors show, or qualify a setting that is not in use.
HARMLESS = re.compile(
    r"(?:vision|audio|mm|classifier)\..*|vocab_size|pooling_type|tensor_data_layout|attention\.layer_norm_epsilon"
    r"|feed_forward_length|expert_used_count|expert_feed_forward_length|rope\.(?:local\.|global\.)?freq_base(?:_swa)?"
    r"|rope\.scale_linear|rope\.scaling\.(?:finetuned|original_context_length|(?:yarn_)?beta_(?:fast|slow))"
    r"|n_deepstack_layers|deepstack_mapping"
)
# The words of which llama.cpp's keys are made. A key with none of them is probably a publisher's own remark.
MATHS_WORDS = re.compile(
    "act|alpha|attention|attn|beta|bias|block|cap|clamp|clip|conv|count|dense|dim|embed|eps|expert|factor|feat|ffn|gat"
    "|head|hidden|interval|kernel|layer|length|logit|loop|mask|moe|mult|norm|offset|parallel|rank|residual|rope|rot"
    "|scal|shift|size|ssm|temp|window"
)


def why_not_runnable(file: GGUFFile) -> str | None:
    if str(file.metadata.get("general.type")) == "adapter" or "adapter.type" in file.metadata:
        return "This is a LoRA adapter, not a whole model. Merge it into its base model with llama-export-lora."
    if file.architecture == "clip":
        return "This is a vision or audio projector (mmproj), not a language model. Use the other GGUF of the pair."
    if file.architecture not in FAMILIES:
        found = (
            f"The architecture {file.architecture!r} cannot be run" if file.architecture else "No architecture is named"
        )
        return f"{found}; these can: {', '.join(FAMILIES)}. {OTHER_WAYS}"
    if not (file.tensors or file.opaque):
        return "The file holds a vocabulary and no tensors. Open it with load_tokenizer."
    return None


def neutral_values(config: Config) -> dict[str, float | str]:
    """Returns, for keys that the family does not read, the value that says what the decoder does anyway."""
    ones = (
        "attention.causal", key.LOGIT_SCALE, key.RESIDUAL_SCALE, key.WEIGHTS_SCALE, key.WEIGHTS_NORM, "norm_top_k_prob",
        key.GATING, key.GROUPS, key.GROUPS_USED, "rope.scaling.yarn_ext_factor", "rope.scaling.extrapolation_factor",
    )  # fmt: skip
    attention = next(iter(config.attention.values()))
    return {
        **dict.fromkeys(ones, 1),
        key.ATTENTION_SCALE: attention.scale,
        "attention.temperature_length": config.rope.temperature_length,
        key.WINDOW: config.context_length,
        key.LOCAL_HEAD_DIM: attention.head_dim,
        "attention.value_length_swa": attention.head_dim,
        "rope.dimension_count_swa": 2 * config.local_rope.pairs,
        key.EMBEDDING_SCALE: config.embedding_scale,
        "hidden_activation": "gelu_pytorch_tanh" if config.activation == "gelu" else "silu",
    }


@contextmanager
def offering_other_ways(file: GGUFFile) -> Iterator[None]:
    """Whatever the workbench lacks of a whole model, llama.cpp may have."""
    try:
        yield
    except Unsupported as error:
        if why_not_runnable(file):
            raise
        raise Unsupported(f"{error} {OTHER_WAYS}") from None


def read_config(file: GGUFFile) -> tuple[Config, list[Setting]]:
    """Returns the config, and a record of each setting as read, assumed or adapted."""
    if reason := why_not_runnable(file):
        raise Unsupported(reason)
    if file.opaque:
        name, tensor = next(iter(file.opaque.items()))
        raise Unsupported(
            f"The type of {name} is {tensor.kind}, which the gguf package does not know. If it is new, upgrade that "
            "package; if it belongs to a fork of llama.cpp, use a file in another quantization."
        )
    if "token_embd.weight" not in file.tensors:
        raise WorkbenchError("The tensor token_embd.weight is missing. Convert the model again.")
    family = FAMILIES[file.architecture]
    keys = Settings(file.metadata, f"{family.architecture}.", family)
    for quirk, change in file.adaptations:
        keys.repair(change.subject, change.value, quirk.why)
    blocks, hidden_size = keys.size("block_count", most=512), keys.size("embedding_length")
    context, drafts = keys.size("context_length", most=1 << 32), keys.optional_size(key.DRAFT_LAYERS)
    if drafts >= blocks:
        raise keys.impossible(key.DRAFT_LAYERS, f"there are only {blocks} layers")
    mixers = read_mixers(file, keys, family, blocks - drafts, blocks, hidden_size, context)
    networks = read_feed_forward(keys, family, blocks - drafts, blocks)
    usual_scale = math.sqrt(hidden_size) if family.scales_embedding else 1.0
    config = Config(
        family=family,
        layer_specs=tuple(LayerSpec(mixer, *network) for mixer, network in zip(mixers, networks, strict=True)),
        hidden_size=hidden_size,
        vocab_size=file.tensors["token_embd.weight"].rows,
        context_length=context,
        norm_eps=keys.number(key.EPSILON, zero=True),
        embedding_scale=keys.optional_number(key.EMBEDDING_SCALE) or usual_scale,
        residual_scale=keys.optional_number(key.RESIDUAL_SCALE) or 1.0,
        logit_scale=keys.optional_number(key.LOGIT_SCALE) or 1.0,
        activation=family.activation,
        final_softcap=keys.optional_number(key.FINAL_SOFTCAP) or None,
        per_layer_size=keys.optional_size(key.PER_LAYER_SIZE),
        draft_layers=drafts,
    )
    check_unread(keys, neutral_values(config))
    return config, keys.log


def changes_nothing(value: Any, neutral: Any) -> bool:
    """llama.cpp reads a number that is 0 as unset. A flag that is false says something."""
    if isinstance(value, str | list):
        return value == neutral
    values = np.asarray(value)
    unset = values.dtype != bool and not values.any()
    return unset or (isinstance(neutral, int | float) and bool(np.isclose(values, neutral, rtol=1e-5).all()))


def check_unread(keys: Settings, neutral: Mapping[str, Any]) -> None:
    """Refuses the keys that may be settings, and logs those that look like none."""
    read, refused = {setting.name for setting in keys.log}, []
    for name, value in keys.metadata.items():
        own = name.removeprefix(keys.prefix)
        unread = own != name and name not in read
        unknown = unread and not (HARMLESS.fullmatch(own) or changes_nothing(value, neutral.get(own)))
        if name.startswith(MATHS_PREFIXES) or (unknown and MATHS_WORDS.search(own)):
            refused.append(f"{name} = {value!r:.30}")
        elif unknown:
            keys.log.append(Setting(name, f"{value!r:.60}", "ignored", "unknown, and taken to be a remark"))
    if refused:
        raise Unsupported(
            f"These keys change the arithmetic in a way that the workbench cannot run: {some(refused)}. "
            "Without them it would be another model."
        )
