"""Which tensors a model needs, in which shapes, and why it leaves any out."""

import math
from collections.abc import Iterator
from dataclasses import replace

from workbench.errors import WorkbenchError
from workbench.files.config import Config
from workbench.files.container import GGUFFile
from workbench.kernels.blocks import DECODABLE, Blocks

Shapes = dict[str, tuple[int, ...]]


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
                required = config.architecture == "qwen2" and name in ("attn_q", "attn_k", "attn_v")
                yield f"blk.{layer}.{name}.bias", shape[:1], required
    yield "output_norm.weight", (config.width,), True
    if config.architecture not in ("gemma", "gemma2"):
        yield "output.weight", (config.vocabulary, config.width), False


def split_fused(tensors: dict[str, Blocks], config: Config) -> dict[str, Blocks]:
    """Replaces each attn_qkv of the right size with its Q, K and V."""
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    bounds = {"q": (0, queries), "k": (queries, queries + keys), "v": (queries + keys, queries + 2 * keys)}
    split = {}
    for name, fused in tensors.items():
        if ".attn_qkv." not in name or fused.shape[0] != queries + 2 * keys or fused.quant not in DECODABLE:
            split[name] = fused
            continue
        for letter, (start, stop) in bounds.items():
            part = fused.view(start, stop) if len(fused.shape) > 1 else Blocks.of(fused.values()[start:stop])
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
        elif tensors[name].quant not in DECODABLE:
            yield name, f"has the type {tensors[name].quant.name}, which cannot be dequantized"


def why_unused(name: str, config: Config) -> str:
    if name.startswith(("v.", "mm.", "a.")):
        return "belongs to the vision or audio encoder"
    if name == "output.weight":
        return f"{config.architecture} always uses the embedding as its output matrix"
    return f"has no place in a {config.architecture} model of {config.layers} layers"


def select_tensors(file: GGUFFile, config: Config) -> tuple[dict[str, Blocks], dict[str, str]]:
    """The tensors that the model uses, and the reason for each that it does not."""
    for first, second in file.overlaps():
        raise WorkbenchError(f"The tensors {first!r} and {second!r} overlap: an offset is wrong. Convert it again.")
    if problems := list(tensor_problems(file, config)):
        others = f" {len(problems) - 1} more tensors are wrong too; `doctor` lists them." if problems[1:] else ""
        raise WorkbenchError(f"The tensor {' '.join(problems[0])}.{others} Convert the model again.")
    tensors = split_fused(file.tensors, config)
    used = {name: replace(tensors[name], shape=shape) for name, shape, _ in expected_tensors(config) if name in tensors}
    return used, {name: why_unused(name, config) for name in tensors if name not in used}
