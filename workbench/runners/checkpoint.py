"""A transformers checkpoint, and its weights under the GGUF's names and conventions."""

import importlib
import importlib.util
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.engine.memory import room
from workbench.errors import WorkbenchError
from workbench.files.conventions import VALUE_COLUMNS, VALUE_HEAD_KINDS, interleaved_rows, value_head_order
from workbench.files.families import TABLE, Has
from workbench.kernels.quantized import QuantizedTensor

FAMILY_OF_TYPE = {model_type: family for family in TABLE for model_type in family.checkpoint_types}
MODEL_SETTINGS = {"hidden_size": "hidden_size", "norm_eps": "rms_norm_eps", "final_softcap": "final_logit_softcapping"}
LAYER_SETTINGS = {
    "head_dim": "head_dim",
    "scale": "scaling",
    "softcap": "attn_logit_softcapping",
    "window": "sliding_window",
}
OWN_CODE = (
    "Install a transformers that has this architecture; or load the model yourself, with trust_remote_code=True if "
    "you trust its code, and give that to wb.compare."
)
# Appended to a tokenizer.model, this sets add_dummy_prefix and clears remove_extra_whitespaces, as llama.cpp does.
SPACED = b"\x1a\x04\x18\x01\x20\x00"
WEIGHT_NAME = re.compile(r"(?:layers\.(?P<layer>\d+)\.)?(?P<module>.+?)(?P<suffix>\.weight|\.bias)?")


def check_room_in_float32(name: str, model: torch.nn.Module) -> None:
    if (needed := 4 * sum(weight.numel() for weight in model.parameters())) > (most := room()):
        raise WorkbenchError(
            f"In float32 the checkpoint {name} would take {needed / 1e9:.3g} GB of memory, and {most / 1e9:.3g} GB can "
            "be had. Use a GGUF in its place, or load it yourself in bfloat16 and give that model."
        )


def open_checkpoint(name: str) -> Any:
    """Returns transformers' model, from a folder or a repository on the Hub."""
    if importlib.util.find_spec("transformers") is None:
        raise WorkbenchError("A checkpoint needs transformers. Install the extra: gguf-workbench[compare].")
    hf = importlib.import_module("transformers")
    has_bar = hf.logging.is_progress_bar_enabled()
    hf.logging.disable_progress_bar()  # which would be left in a report
    try:
        config = hf.AutoConfig.from_pretrained(name, trust_remote_code=False)
        causal = type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING
        loader = hf.AutoModelForCausalLM if causal else hf.AutoModelForImageTextToText
        with torch.device("meta"):  # shapes alone, so that nothing is downloaded in vain
            check_room_in_float32(name, loader.from_config(config, trust_remote_code=False))
        model, notes = loader.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
        )
    except WorkbenchError:
        raise
    except Exception as error:  # it raises OSError, ValueError, RuntimeError and its libraries' own kinds
        lacking = re.search("does not recognize this architecture|custom code|Unrecognized", str(error))
        hint = f" {OWN_CODE}" if lacking else ""
        raise WorkbenchError(f"transformers cannot load {name}: {str(error).strip().splitlines()[0]}{hint}") from error
    finally:
        if has_bar:
            hf.logging.enable_progress_bar()
    if notes["missing_keys"]:
        raise WorkbenchError(f"The checkpoint {name} lacks {min(notes['missing_keys'])}, so it is no reference.")
    return model


def sentencepiece_ids(model: Any, texts: list[str], spaced: bool = False) -> list[list[int]] | None:
    """Runs a lone tokenizer.model itself, since transformers' translation of one does not always give its ids."""
    folder, settings = Path(model.name_or_path), Path(model.name_or_path, "tokenizer_config.json")
    if (folder / "tokenizer.json").exists():
        return None
    try:
        message = (folder / "tokenizer.model").read_bytes() + (SPACED if spaced else b"")
        pieces = importlib.import_module("sentencepiece").SentencePieceProcessor(model_proto=message)
        config = json.loads(settings.read_text("utf-8-sig")) if settings.exists() else {}
    except (OSError, RuntimeError, ValueError, ImportError):
        return None
    return pieces.encode(texts, add_bos=config.get("add_bos_token", True) and pieces.bos_id() >= 0)


def checkpoint_ids(model: Any, text: str) -> list[int] | None:
    """Returns the ids of the checkpoint's own tokenizer, if it has one."""
    import transformers

    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(model.name_or_path, trust_remote_code=False)
    except (OSError, ValueError, ImportError):
        return None
    # With no tokenizer files, transformers makes an empty tokenizer from the config.
    return tokenizer.encode(text) if 2 * len(tokenizer) > model.config.get_text_config().vocab_size else None


class Checkpoint:
    def __init__(self, model: Any) -> None:
        self.model, self.body = model, model.get_decoder()
        self.config = self.body.config
        if self.config.model_type not in FAMILY_OF_TYPE:
            raise WorkbenchError(
                f"A {self.config.model_type} checkpoint cannot be compared; these can: {', '.join(FAMILY_OF_TYPE)}."
            )
        self.family = FAMILY_OF_TYPE[self.config.model_type]

    def bytes_per_token(self) -> int:
        """Returns the rough size of a trace. transformers gives all the logits at once, and copies them to cap them."""
        layer = 9 * self.config.hidden_size + getattr(self.config, "intermediate_size", 0)
        return 4 * (len(self.body.layers) * layer + 2 * self.config.vocab_size)

    def settings(self) -> Iterator[tuple[tuple[str, int | None], Any]]:
        """Yields those that a conversion tends to get wrong, by the engine's name for each and its layer."""
        config = self.config
        yield ("num_layers", None), len(self.body.layers)
        yield from (((ours, None), getattr(config, theirs, None)) for ours, theirs in MODEL_SETTINGS.items())
        for index, layer in enumerate(self.body.layers):
            if attention := getattr(layer, "self_attn", None):
                found = {
                    ours: vars(attention)[name] for ours, name in LAYER_SETTINGS.items() if name in vars(attention)
                }
                ropes = config.rope_parameters
                rope = ropes if "rope_theta" in ropes else ropes[config.layer_types[index]]
                found["rope.base"] = rope["rope_theta"]
                if rope["rope_type"] in ("default", "linear", "yarn"):  # a GGUF holds the others as tensors
                    found["rope.factor"] = 1.0 if rope["rope_type"] == "default" else rope["factor"]
                yield from (((name, index), value) for name, value in found.items())

    def in_file_order(self, x: Tensor, axis: int, attention: Any) -> Tensor:
        """Returns Q or K features as the GGUF orders them."""
        if not self.family.rope_interleaved:
            return x
        order = interleaved_rows(x.shape[axis], x.shape[axis] // attention.head_dim)
        return x.index_select(axis, torch.from_numpy(order).to(x.device))

    def split_qkv(self, fused: Tensor, axis: int, attention: Any) -> tuple[Tensor, ...]:
        keys = self.config.num_key_value_heads * attention.head_dim
        return fused.split_with_sizes([fused.shape[axis] - 2 * keys, keys, keys], axis)

    def tensors(self) -> dict[str, QuantizedTensor]:
        """Returns the weights as the converter would write them and the loader would split them, in float32."""
        head = self.model.get_output_embeddings().weight
        weights = {} if head is self.body.embed_tokens.weight else {"output.weight": head}
        for source, weight in self.body.state_dict().items():
            match = WEIGHT_NAME.fullmatch(source)
            if match and (kind := self.family.checkpoint_names.get(match["module"])):
                prefix = f"blk.{match['layer']}." if match["layer"] else ""
                layer = self.body.layers[int(match["layer"] or 0)]
                converted = self.converted(kind + (match["suffix"] or ""), weight.float(), layer)
                weights |= {prefix + name: value for name, value in converted}
        return {name: QuantizedTensor.of(weight.detach().float().cpu().numpy()) for name, weight in weights.items()}

    def converted(self, name: str, weight: Tensor, layer: Any) -> Iterator[tuple[str, Tensor]]:
        """Yields what one weight becomes, with names that have no layer."""
        kind, transposed = name.partition(".")[0], self.family.has(Has.TRANSPOSED_EXPERTS)
        if transposed and name.endswith("_exps.weight"):
            weight = weight.mT
        if "norm" in kind:
            yield name, weight + self.family.offset_of(name)
        elif name in VALUE_HEAD_KINDS and hasattr(layer, "linear_attn"):
            yield name, delta_net_weight(name, weight, layer.linear_attn)
        elif kind in ("attn_q", "attn_k"):
            yield name, self.in_file_order(weight, 0, layer.self_attn)
        elif kind == "attn_qkv":
            parts = self.split_qkv(weight, 0, layer.self_attn)
            yield from zip((name.replace("qkv", letter) for letter in "qkv"), parts, strict=True)
        elif "gate_up" in kind:
            halves = (weight[:, ::2], weight[:, 1::2]) if transposed else weight.chunk(2, -2)
            yield from zip((name.replace("gate_up", half) for half in ("gate", "up")), halves, strict=True)
        else:
            yield name, weight[0] if kind == "ffn_gate_inp_shexp" else weight


def delta_net_weight(name: str, weight: Tensor, net: Any) -> Tensor:
    if name == "ssm_a":
        weight = -weight.exp()  # the checkpoint has the logarithm of the rate
    elif name == "ssm_conv1d.weight":
        weight = weight[:, 0]
    order = value_head_order(name, tuple(weight.shape), net.num_v_heads, net.num_k_heads, net.head_v_dim)
    return weight[:, order] if name == VALUE_COLUMNS else weight[order]
