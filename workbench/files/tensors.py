"""Which tensors a model needs, in which shapes, and why it leaves any out."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from workbench.errors import Unsupported, WorkbenchError
from workbench.files.config import Config
from workbench.files.container import GGUFFile
from workbench.kernels.quantized import DECODABLE, QuantizedTensor

Shapes = dict[str, tuple[int, ...]]
OTHER_TOWERS = ("v.", "mm.", "a.")


def layer_shapes(config: Config) -> Shapes:
    width, ffn = config.width, config.ffn_width
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    shapes: Shapes = {
        "attn_norm": (width,),
        "attn_q": (queries, width),
        "attn_k": (keys, width),
        "attn_v": (keys, width),
    }
    if config.qk_norms:
        shapes |= {"attn_q_norm": (config.head_size,), "attn_k_norm": (config.head_size,)}
    shapes |= {"attn_output": (width, queries), "ffn_norm": (width,)}
    feed_forward: Shapes = {"ffn_gate": (ffn, width), "ffn_up": (ffn, width), "ffn_down": (width, ffn)}
    if config.experts:
        feed_forward = {f"{name}_exps": (config.experts, *shape) for name, shape in feed_forward.items()}
        shapes["ffn_gate_inp"] = (config.experts, width)
    post_norms: Shapes = {"post_attention_norm": (width,), "post_ffw_norm": (width,)} if config.post_norms else {}
    return shapes | feed_forward | post_norms


def expected_tensors(config: Config) -> Iterator[tuple[str, tuple[int, ...], bool]]:
    """Name, shape and whether it is required, in the order of the forward pass."""
    yield "token_embd.weight", (config.vocabulary, config.width), True
    yield "rope_freqs.weight", (config.rope.pairs,), False
    for layer in range(config.layers):
        for name, shape in layer_shapes(config).items():
            yield f"blk.{layer}.{name}.weight", shape, True
            if len(shape) == 2 and name != "ffn_gate_inp":
                yield f"blk.{layer}.{name}.bias", shape[:1], False
            if len(shape) > 1 and name != "ffn_gate_inp":  # NVFP4 needs one; any type may have it
                yield f"blk.{layer}.{name}.scale", shape[:-2] or (1,), False
    yield "output_norm.weight", (config.width,), True
    if config.architecture not in ("gemma", "gemma2"):
        yield "output.weight", (config.vocabulary, config.width), False
    yield "output.bias", (config.vocabulary,), False
    yield "output.scale", (1,), False


def split_fused(tensors: dict[str, QuantizedTensor], config: Config) -> dict[str, QuantizedTensor]:
    """Replaces each attn_qkv of the right size with its Q, K and V."""
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    bounds = {"q": (0, queries), "k": (queries, queries + keys), "v": (queries + keys, queries + 2 * keys)}
    split: dict[str, QuantizedTensor] = {}
    for name, fused in tensors.items():
        if name.endswith(".attn_qkv.scale"):
            split |= {name.replace("qkv", letter): fused for letter in bounds}
            continue
        if ".attn_qkv." not in name or fused.shape[0] != queries + 2 * keys or fused.quant not in DECODABLE:
            split[name] = fused
            continue
        for letter, (start, stop) in bounds.items():
            part = fused.view(start, stop) if len(fused.shape) > 1 else QuantizedTensor.of(fused.values()[start:stop])
            split[name.replace("qkv", letter)] = part
    return split


def tensor_problems(file: GGUFFile, config: Config) -> Iterator[tuple[str, str]]:
    """Each tensor that keeps the model from running, and what is wrong with it."""
    tensors = split_fused(file.tensors, config)
    for name, shape, required in expected_tensors(config):
        if name not in tensors:
            if required:
                yield name, "is missing"
        elif (found := tensors[name].shape)[-len(shape) :] != shape or tensors[name].rows != math.prod(shape[:-1]):
            yield name, f"has the shape {list(found)}, but the settings call for {list(shape)}"


def why_unused(name: str, config: Config) -> str | None:
    """Why leaving the tensor out changes no logit, or None if that is not known."""
    if name.startswith(OTHER_TOWERS):
        return "belongs to the vision or audio encoder"
    if name.startswith("cls."):
        return "belongs to a head that classifies or ranks"
    if name.endswith((".input_scale", ".k_scale", ".v_scale")):
        return "is for engines that keep activations or the cache in 8 bits or fewer"
    if name == "output.weight":
        return f"{config.architecture} always uses the embedding as its output matrix"
    return None


def unused_tensors(file: GGUFFile, config: Config) -> dict[str, str | None]:
    expected = {name for name, _, _ in expected_tensors(config)}
    return {name: why_unused(name, config) for name in split_fused(file.tensors, config) if name not in expected}


def past_the_last_layer(name: str, config: Config) -> bool:
    return bool((match := re.match(r"blk\.(\d{1,9})\.", name)) and int(match[1]) >= config.layers)


def select_tensors(file: GGUFFile, config: Config) -> tuple[dict[str, QuantizedTensor], dict[str, str]]:
    """The tensors that the model uses, and the reason for each that it does not."""
    for first, second in file.overlaps():
        raise WorkbenchError(f"The tensors {first!r} and {second!r} overlap: an offset is wrong. Convert it again.")
    tensors, unused = split_fused(file.tensors, config), unused_tensors(file, config)
    used = {name: replace(tensors[name], shape=shape) for name, shape, _ in expected_tensors(config) if name in tensors}
    for name, tensor in file.tensors.items():
        if tensor.quant not in DECODABLE and not unused.get(name):
            raise Unsupported(f"The tensor {name} has the type {tensor.quant.name}, which cannot be dequantized.")
    if problems := list(tensor_problems(file, config)):
        others = f" {len(problems) - 1} more tensors are wrong too; `doctor` lists them." if problems[1:] else ""
        raise WorkbenchError(f"The tensor {' '.join(problems[0])}.{others} Convert the model again.")
    if unknown := [name for name, reason in unused.items() if reason is None]:
        raise Unsupported(
            f"The tensor {unknown[0]}{f' (and {len(unknown) - 1} more)' if unknown[1:] else ''} has no place in the "
            f"workbench's {config.architecture} of {config.layers} layers, and the results might be wrong without it."
        )
    return used, {name: reason for name, reason in unused.items() if reason}
