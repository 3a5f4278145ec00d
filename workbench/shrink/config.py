"""Edits a config.json. Engines read the publisher's own keys, so it is never passed through transformers' rewriting."""

import copy
import dataclasses
import importlib
from typing import Any

from workbench.errors import Unsupported
from workbench.shrink import plan as sizes

hf = importlib.import_module("transformers")
Config = dict[str, Any]
TOWER_LAYERS = 1  # of an encoder of images or sound, which is there so that the model loads as published
OTHER_WAY = "Install a transformers that has it, or give `tiny` a GGUF of the model, whose header is enough."


def flattened(config: Config, prefix: str = "") -> dict[str, Any]:
    flat = Config()
    for name, value in config.items():
        flat |= flattened(value, f"{prefix}{name}.") if isinstance(value, dict) else {f"{prefix}{name}": value}
    return flat


def put(config: Config, dotted: str, value: Any) -> None:
    *parents, name = dotted.split(".")
    for parent in parents:
        config = config.setdefault(parent, {})
    config[name] = value


def parsed(config: Config) -> Any:
    return hf.CONFIG_MAPPING[config["model_type"]].from_dict(copy.deepcopy(config))


def loadable(name: str, config: Config) -> Config:
    """Takes out what would ask for quantized tensors, or for the publisher's code, which is never run or copied."""
    for part in config, *(value for value in config.values() if isinstance(value, dict)):
        for key in "quantization_config", "compression_config", "quantization", "auto_map":
            part.pop(key, None)
        part.update({key: "bfloat16" for key in ("dtype", "torch_dtype") if part.get(key) == "float32"})
    if config.get("model_type") not in hf.CONFIG_MAPPING:
        # A model may have a type of its own, and another's architecture.
        classes = [getattr(hf, each) for each in config.get("architectures") or () if hasattr(hf, each)]
        if not classes:
            raise Unsupported(f"transformers lacks {name}'s architecture, {config.get('model_type')!r}. {OTHER_WAY}")
        config["model_type"] = classes[0].config_class.model_type
    return config


def resized(part: Config, read: Any, plan: sizes.Plan, depth: int, tower: bool = False) -> None:
    """Shrinks one transformer. `read` is transformers' reading of its `part`, with the defaults filled in."""
    stated = flattened(part)
    defaults = {name: value for name, value in read.to_dict().items() if type(value) is int}  # lists follow from these
    settings = defaults | {name: value for name, value in stated.items() if value is not None}
    can_state = "head_dim" in {field.name for field in dataclasses.fields(read)}
    is_free = can_state or bool(sizes.named(stated, sizes.HEAD_SIZE))
    changes = sizes.shrunk(settings, plan, depth, sizes.fewer_heads(settings, plan), is_free)
    width, heads = sizes.first(settings, sizes.WIDTH), sizes.query_heads(settings)
    if can_state and heads and not sizes.named(stated, sizes.HEAD_SIZE):
        changes["head_dim"] = defaults.get("head_dim") or width // heads
    if heads and not tower and settings.get("query_pre_attn_scalar") == width / heads != settings.get("head_dim"):
        new = settings | changes  # from which an engine works it out, since a GGUF has no key for it
        changes["query_pre_attn_scalar"] = sizes.first(new, sizes.WIDTH) // sizes.query_heads(new)
    said = {read.attribute_map.get(name, name) for name in stated}
    for name, value in changes.items():
        if name in stated or name not in said:
            put(part, name, value)
    for layer in [layer for layer in part.get("per_layer_config") or () if int(layer) >= depth]:
        del part["per_layer_config"][layer]


def with_sizes(config: Config, read: Any, plan: sizes.Plan, depth: int) -> Config:
    small, text = copy.deepcopy(config), read.get_text_config()
    parts = {name: getattr(read, name) for name in read.sub_configs if getattr(read, name, None) is not None}
    key = next((name for name, part in parts.items() if part is text and name in config), None)
    own = small[key] if key else small
    towers = {name: part for name, part in parts.items() if part is not text and is_tower(part)}
    held = {name: small.pop(name, None) or {} for name in towers}
    resized(own, text, plan, depth)
    small |= held
    width = parsed(small).get_text_config().hidden_size
    for name, tower in towers.items():
        resized(small[name], tower, plan, TOWER_LAYERS, tower=True)
    for name, value in sizes.named(flattened(read.to_dict()), sizes.LIKE_WIDTH).items():
        is_own = sizes.WIDTH.fullmatch(name.partition(".")[2])
        if value == text.hidden_size and text is not read and not is_own and not name.startswith(f"{key}."):
            put(small, name, width)  # where a tower's output joins the text
    return small


def is_tower(part: Any) -> bool:
    return bool(sizes.named(part.to_dict(), sizes.DEPTH))
