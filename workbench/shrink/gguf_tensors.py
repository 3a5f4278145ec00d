"""The random tensors of a GGUF's stand-in."""

from collections.abc import Mapping

import numpy as np

from workbench.files.families import Has
from workbench.files.publishers import scales_by_hidden_size
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.shrink import plan as sizes
from workbench.shrink import weights
from workbench.shrink.gguf_header import Header
from workbench.shrink.plan import Settings
from workbench.shrink.shapes import Shape, kind_of

SWIGLU_LIMIT = 7.0  # of the clamped activation, for which a GGUF has no key
STILL = 1e30  # the divisor of a pair of features that RoPE does not turn


def type_of(source: Header, name: str, shape: Shape) -> Quant:
    """llama.cpp takes some tensors only in F32, and no quantizer touches those."""
    stored = getattr(source.tensors[name], "quant", None)
    is_matrix = len(shape) > 1 and name.endswith("weight") and not kind_of(name).endswith(("gate_inp", "norm"))
    is_wide = is_matrix and "conv" not in name and (stored != Quant.F32 or source.is_f32)
    return Quant.I32 if weights.is_table(name) else Quant.F16 if is_wide else Quant.F32


def scales_of(source: Header, settings: Settings) -> weights.Scales:
    family, width, heads = source.family, sizes.first(settings, sizes.WIDTH), sizes.query_heads(settings) or 1
    head_size = settings.get("attention.key_length_swa") or sizes.first(settings, sizes.HEAD_SIZE) or width // heads
    scale = settings.get("attention.scale") or (family and family.attention_scale) or head_size**-0.5
    if family and scales_by_hidden_size(family, sizes.first(settings, sizes.DEPTH)):
        scale = (width / heads) ** -0.5
    logit_scale = settings.get("logit_scale") or 1.0  # one architecture multiplies by it and another divides, to damp
    return weights.Scales(
        width=width,
        embedding=settings.get("embedding_scale") or (width**0.5 if family and family.scales_embedding else 1.0),
        scores=scale * head_size**0.5,
        logits=min(logit_scale, 1 / logit_scale),
        clamp=SWIGLU_LIMIT if family and family.activation == "clamped_swiglu" else 0.0,
        tied="output.weight" not in source.tensors,
        hybrid=bool(source.recurrent),
    )


def made_up_divisors(source: Header, pairs: int) -> np.ndarray:
    """Returns RoPE's scaling in its usual form: the fast pairs turn as ever, and the slow ones less or not at all."""
    if source.family and source.family.has(Has.PROPORTIONAL_ROPE):
        return np.where(np.arange(pairs) < pairs // 4, 1.0, STILL)
    return np.interp(np.arange(pairs) / pairs, [0.45, 0.55], [1, 8])


def random_tensor(name: str, shape: Shape, quant: Quant, scales: weights.Scales, last_norm: str) -> QuantizedTensor:
    if quant == Quant.I32:
        return QuantizedTensor(quant, shape, weights.weight(name, shape, scales).astype(np.int32).view(np.uint8))
    if "embd" in kind_of(name) and len(shape) == 2:
        return QuantizedTensor.of(weights.embedding(name, shape, scales), quant)
    if "norm" in kind_of(name) and name.endswith("weight"):
        return QuantizedTensor.of(weights.gain(name, shape, scales, name == last_norm), quant)
    return QuantizedTensor.of(weights.weight(name, shape, scales), quant)


def without_fragments(head: QuantizedTensor, source: Header) -> QuantizedTensor:
    tokens, values = source.parts[0].header.metadata.get("tokenizer.ggml.tokens", ()), head.values()
    values[weights.fragments({str(token): id for id, token in enumerate(tokens[: head.rows])})] *= weights.FAINT
    return QuantizedTensor.of(values, head.quant)


def random_tensors(
    source: Header, settings: Settings, shapes: Mapping[str, Shape]
) -> tuple[dict[str, QuantizedTensor], list[str]]:
    """Returns also the names of those that should have been copied, and could not be read."""
    scales, tensors, made_up = scales_of(source, settings), {}, []
    last_norm = "output_norm.weight" if "output_norm.weight" in shapes else "token_embd_norm.weight"
    for name, shape in shapes.items():
        if not name.startswith("rope_"):
            tensors[name] = random_tensor(name, shape, type_of(source, name, shape), scales, last_norm)
            continue
        if (divisors := source.values_of(name)) is None:  # settings, though they lie among the weights
            divisors = made_up_divisors(source, shape[0])
            made_up.append(name)
        tensors[name] = QuantizedTensor.of(divisors)
    head = "token_embd.weight" if scales.tied else "output.weight"
    tensors[head] = without_fragments(tensors[head], source)
    return tensors, made_up
