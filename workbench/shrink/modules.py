"""Gives a model of transformers a stand-in's weights, and saves them as its publisher would."""

import re
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file

from workbench.files.publishers import PUBLISHED_PREFIXES, WITH_DRAFT_HEAD, WITH_TRANSPOSED_EXPERTS
from workbench.runners.torch_module import layers_of
from workbench.shrink import weights
from workbench.shrink.config import hf


def scales_of(model: Any) -> weights.Scales:
    config, table, head = model.config.get_text_config(), model.get_input_embeddings(), model.get_output_embeddings()
    attention = next((each for layer in layers_of(model) for each in layer.modules() if hasattr(each, "scaling")), None)
    head_size = getattr(attention, "qk_head_dim", None) or getattr(attention, "head_dim", None)

    def setting(name: str, default: float = 1.0) -> float:
        return getattr(config, name, None) or default

    return weights.Scales(
        width=config.hidden_size,
        embedding=float(getattr(table, "embed_scale", 1.0)) * setting("embedding_multiplier"),
        scores=attention.scaling * head_size**0.5 if attention and head_size else 1.0,
        logits=setting("logit_scale") * setting("lm_head_multiplier") / setting("logits_scaling"),
        clamp=setting("swiglu_limit", 0.0),
        tied=head is not None and head.weight is table.weight,
        hybrid=any(name.endswith("A_log") for name in model.state_dict()),
    )


def is_norm(module: torch.nn.Module) -> bool:
    return "Norm" in type(module).__name__


def last_norm(model: Any, width: int) -> torch.nn.Module | None:
    layers = layers_of(model)
    body = next(module for module in model.modules() if layers in module.children())
    wide = [each for each in body.children() if is_norm(each) and width in map(len, each.parameters())]
    return wide[-1] if wide else None


@torch.no_grad()
def randomize(model: Any) -> Any:
    """The model must be freshly made, since that shows whether its norms store their gain, or the gain less 1."""
    scales, done = scales_of(model), set()
    last = last_norm(model, scales.width)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if id(tensor) in done or not (tensor.is_floating_point() or weights.is_table(name)):  # a tied head, a mask
            continue
        done.add(id(tensor))
        module, shape = model.get_submodule(name.rpartition(".")[0]), tuple(tensor.shape)
        if isinstance(module, torch.nn.Embedding):
            values = weights.embedding(name, shape, scales)
        elif is_norm(module) and name.endswith("weight"):
            values = tensor.numpy() - 1 + weights.gain(name, shape, scales, module is last)
        else:
            values = weights.weight(name, shape, scales)
        tensor.copy_(torch.as_tensor(values))
    return model.eval()


def has_draft_head(model: Any) -> bool:
    return model.config.get_text_config().model_type in WITH_DRAFT_HEAD


def draft_head(tensors: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """transformers has no module for it. It is one layer like the last, behind a product of two normed inputs."""
    scales, depth = scales_of(model), model.config.get_text_config().num_hidden_layers
    last = re.compile(rf"model\.(?:language_model\.)?layers\.{depth - 1}\.")
    layer = {last.sub("mtp.layers.0.", name): tensor.clone() for name, tensor in tensors.items() if last.match(name)}
    own = {"mtp.fc.weight": weights.matrix("mtp.fc", (scales.width, 2 * scales.width), scales)}
    for norm in "norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden":
        own[f"mtp.{norm}.weight"] = weights.gain(norm, (scales.width,), scales) - 1
    return layer | {name: torch.as_tensor(values).to(model.dtype) for name, values in own.items()}


def transposed(model: Any) -> list[torch.Tensor]:
    """Returns the stacks that the publisher stores the other way round. transformers tells by their shapes alone."""
    stacks = [tensor for name, tensor in model.named_parameters() if ".experts." in name]
    return stacks if model.config.model_type in WITH_TRANSPOSED_EXPERTS else []


def as_published(name: str, model: Any) -> str:
    for saved, published in PUBLISHED_PREFIXES.get(model.config.model_type, {}).items():
        if name.startswith(saved):
            return published + name.removeprefix(saved)
    return name


def save(model: Any, half: torch.dtype, folder: Path) -> None:
    for tensor in filter(torch.is_floating_point, model.state_dict(keep_vars=True).values()):
        tensor.data = tensor.data.to(half)
    for stack in transposed(model):
        stack.data = stack.data.mT.contiguous()
    model.generation_config = hf.GenerationConfig()
    model.save_pretrained(folder)
    saved = load_file(folder / "model.safetensors")
    for path in folder.iterdir():
        path.unlink()
    tensors = {as_published(name, model): tensor for name, tensor in saved.items()}
    if has_draft_head(model):
        tensors |= draft_head(tensors, model)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
