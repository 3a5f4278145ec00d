"""A stand-in for a checkpoint: the publisher's config.json with a few numbers changed, and weights to match.

transformers says which tensors those numbers call for, and saves them under the publisher's names.
"""

import copy
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from workbench.errors import Unsupported
from workbench.files.publishers import KNOWN_BY_DEPTH
from workbench.runners.torch_module import layers_of
from workbench.shrink import plan as sizes
from workbench.shrink import weights
from workbench.shrink.config import Config, flattened, hf, loadable, parsed, with_sizes
from workbench.shrink.modules import has_draft_head, randomize, save, transposed
from workbench.shrink.stand_in import Made, losses, too_large

FEWEST_LAYERS = 4  # so that a layer can be neither the first nor the last, nor next to both
NO_TOKENIZER = "the tokenizer and the template: none lies beside config.json, and a converter or a server needs one"


def built(config: Config, device: str) -> Any:
    settings = parsed(config)
    names = [name for name in config.get("architectures") or () if hasattr(hf, name)]
    with torch.device(device), torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)  # for what `randomize` leaves as it is
        if names:
            return getattr(hf, names[0])._from_config(settings, dtype=torch.float32)
        causal = type(settings) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
        loader = hf.AutoModelForCausalLM if causal else hf.AutoModelForImageTextToText
        return loader.from_config(settings, dtype=torch.float32)


def layer_shapes(model: Any) -> list[dict[str, tuple[int, ...]]]:
    return [{name: tuple(each.shape) for name, each in layer.state_dict().items()} for layer in layers_of(model)]


def structure(model: Any) -> list[Any]:
    """What must be the same in a stand-in's layer as in the source's: its tensors' names and the size of its heads."""
    return [
        (list(layer.state_dict()), [getattr(module, "head_dim", None) for module in layer.modules()])
        for layer in layers_of(model)
    ]


def candidates(config: Config, source: Any) -> Iterator[tuple[Config, list[str]]]:
    """Yields each plan's config, and what it loses."""
    text = source.config.get_text_config()
    settings = flattened(text.to_dict())
    kinds = sizes.layer_kinds(settings, layer_shapes(source))
    least = len(kinds) if len(kinds) in KNOWN_BY_DEPTH.get(text.model_type, ()) else FEWEST_LAYERS
    for plan in sizes.PLANS:
        depth = sizes.layers_to_keep(kinds, plan.repeats, least)
        small = with_sizes(config, source.config, plan, depth)
        yield small, losses(settings, flattened(parsed(small).get_text_config().to_dict()), kinds, depth)


def fitting(name: str, config: Config, room: int) -> tuple[Config, list[str]]:
    """Returns the first config whose weights fit. Only shapes are made, which takes no memory."""
    source, needs = built(config, "meta"), []
    for small, lost in candidates(config, source):
        model = built(small, "meta")
        *_, last = layers = list(layers_of(model))
        if structure(model) != structure(source)[: len(layers)]:
            raise Unsupported(f"With smaller sizes, the layers of {name} are of other kinds, so it has no stand-in.")
        drafting = last.parameters() if has_draft_head(model) else ()
        stored = {*model.state_dict(keep_vars=True).values()}  # a tied head once
        needs.append(sum(each.numel() * (2 if each.is_floating_point() else 8) for each in [*stored, *drafting]))
        if needs[-1] <= room and all(stack.shape != stack.mT.shape for stack in transposed(model)):
            return small, lost
    raise too_large(name, min(needs))


def vocabulary(beside: Sequence[Path]) -> dict[str, int]:
    """It is empty if there is no tokenizer, or one that needs its own code."""
    if any("token" in path.name for path in beside):
        with suppress(Exception):  # as many kinds as it has libraries
            return hf.AutoTokenizer.from_pretrained(beside[0].parent, trust_remote_code=False).get_vocab()
    return {}


def write_checkpoint(name: str, published: Config, beside: Sequence[Path], folder: Path) -> Made:
    """`beside` are the tokenizer's files and the like, which are copied."""
    room = sizes.MOST_BYTES - sum(path.stat().st_size for path in beside)
    has_bar = hf.logging.is_progress_bar_enabled()
    hf.logging.disable_progress_bar()
    try:
        config, lost = fitting(name, loadable(name, copy.deepcopy(published)), room)
        half = torch.float16 if "float16" in (config.get("dtype"), config.get("torch_dtype")) else torch.bfloat16
        model = randomize(built(config, "cpu"))
        head = model.get_output_embeddings().weight.data
        head[[id for id in weights.fragments(vocabulary(beside)) if id < len(head)]] *= weights.FAINT
        save(model, half, folder)
    except (Unsupported, OSError):
        raise
    except Exception as error:  # transformers raises ValueError, KeyError, AssertionError and its libraries' own kinds
        raise Unsupported(f"transformers cannot build {name}: {' '.join(str(error).split())[:300]}") from error
    finally:
        if has_bar:
            hf.logging.enable_progress_bar()
    (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n", "utf-8")
    for path in beside:
        shutil.copyfile(path, folder / path.name)
    changed = differences(published, config)
    if not any(re.search("token|vocab|tekken|spiece", path.name) for path in beside):
        lost.append(NO_TOKENIZER)
    if any("quantization_config" in name for name in changed):
        lost.append("the quantization: every weight is in 16 bits")
    return Made(config["model_type"], changed, lost)


def differences(old: Config, new: Config, prefix: str = "") -> dict[str, tuple[Any, Any]]:
    found = dict[str, tuple[Any, Any]]()
    for name in old | new:
        before, after = old.get(name), new.get(name)
        if isinstance(after, dict):
            found |= differences(before or {}, after, f"{prefix}{name}.")
        elif repr(before) != repr(after):
            found[prefix + name] = before, after
    return found
