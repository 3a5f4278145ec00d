"""Has transformers build a checkpoint's model: whole if it is small, and otherwise with its weights left on disk."""

import importlib
import importlib.util
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from workbench.engine.memory import room
from workbench.errors import Unsupported, WorkbenchError
from workbench.runners.shards import QUANTIZATIONS, deferred_weights

LOADED_WHOLE = 1 << 30  # bytes in float32. Up to here, reading the weights for every run costs more than it saves.
SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
OWN_CODE = (
    "Install a transformers that has this architecture; or load the model yourself, with trust_remote_code=True if "
    "you trust its code, and give that to wb.compare."
)
LOADING = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}


@contextmanager
def transformers_for(name: str) -> Iterator[Any]:
    """Gives the package, without its progress bars, which would be left in a report. Its errors become one line."""
    if importlib.util.find_spec("transformers") is None:
        raise WorkbenchError("A checkpoint needs transformers. Install the extra: gguf-workbench[compare].")
    hf = importlib.import_module("transformers")
    has_bar = hf.logging.is_progress_bar_enabled()
    hf.logging.disable_progress_bar()
    try:
        yield hf
    except WorkbenchError:
        raise
    except Exception as error:  # it raises OSError, ValueError, RuntimeError and its libraries' own kinds
        lacking = re.search("does not recognize this architecture|custom code|Unrecognized", str(error))
        hint = f" {OWN_CODE}" if lacking else ""
        raise WorkbenchError(f"transformers cannot load {name}: {str(error).strip().splitlines()[0]}{hint}") from error
    finally:
        if has_bar:
            hf.logging.enable_progress_bar()


def take_quantization(name: str, config: Any) -> Mapping[str, Any]:
    """Removes it from the config, since the workbench undoes it. transformers would pass over a kind that it lacks."""
    stated = [vars(each).pop("quantization_config", None) for each in (config, config.get_text_config())]
    quantization = stated[0] or stated[1] or {}
    if quantization and (method := quantization.get("quant_method")) not in QUANTIZATIONS:
        raise Unsupported(
            f"The checkpoint {name} is quantized by {method or 'a method that it does not name'}, and the workbench "
            f"reads only {' and '.join(QUANTIZATIONS)}. Give the original, or load it yourself and give that model."
        )
    return quantization


def shards_of(hf: Any, name: str) -> list[Path]:
    """Returns its files of safetensors, downloaded if need be."""
    if hf.utils.has_file(name, SINGLE):
        files = [SINGLE]
    elif hf.utils.has_file(name, INDEX):
        files = sorted(set(json.loads(Path(hf.utils.cached_file(name, INDEX)).read_bytes())["weight_map"].values()))
    else:
        return []
    return [Path(hf.utils.cached_file(name, file)) for file in files]


def with_deferred_weights(hf: Any, name: str, empty: Any, weights: Mapping[str, torch.Tensor]) -> tuple[Any, Any]:
    """transformers takes either a name or a state dict, so what it would find by the name is given too."""
    stated = hf.utils.has_file(name, hf.utils.GENERATION_CONFIG_NAME)
    generation = hf.GenerationConfig.from_pretrained(name) if stated else hf.GenerationConfig()
    model, notes = type(empty).from_pretrained(
        None, config=empty.config, state_dict=weights, generation_config=generation, **LOADING
    )
    model.name_or_path = name
    return model, notes


def open_checkpoint(name: str) -> Any:
    """Returns transformers' model, in float32, from a folder or a repository on the Hub."""
    with transformers_for(name) as hf:
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
        quantization, causal = take_quantization(name, config), type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
        loader = hf.AutoModelForCausalLM if causal else hf.AutoModelForImageTextToText
        with torch.device("meta"):
            empty = loader.from_config(config, trust_remote_code=False)
        size = 4 * sum(weight.numel() for weight in empty.parameters())
        if (quantization or size > min(LOADED_WHOLE, room())) and (shards := shards_of(hf, name)):
            model, notes = with_deferred_weights(hf, name, empty, deferred_weights(shards, quantization))
        elif size > room() and any(hf.utils.has_file(name, file) for file in PICKLES):
            raise WorkbenchError(
                f"In float32 the checkpoint {name} would take {size / 1e9:.3g} GB of memory, and {room() / 1e9:.3g} GB "
                "can be had. Convert it to safetensors, which are read a layer at a time."
            )
        else:
            model, notes = loader.from_pretrained(name, trust_remote_code=False, **LOADING)
    if notes["missing_keys"]:
        raise WorkbenchError(f"The checkpoint {name} lacks {min(notes['missing_keys'])}, so it is no reference.")
    return model
