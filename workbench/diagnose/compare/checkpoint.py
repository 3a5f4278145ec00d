"""A transformers checkpoint, run by transformers, seen under the GGUF's names and conventions."""

import importlib
import importlib.util
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import gguf
import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.files.config import ARCHITECTURES, GEMMAS
from workbench.files.conventions import interleaved_rows
from workbench.kernels.quantized import QuantizedTensor

FAMILIES = {name: name for name in ARCHITECTURES} | {
    "gemma3_text": "gemma3",
    "qwen3_moe": "qwen3moe",
    "mistral": "llama",
}


def open_checkpoint(name: str) -> Any:
    """From a folder, or a repository on the Hub."""
    if importlib.util.find_spec("transformers") is None:
        raise WorkbenchError("A checkpoint needs transformers. Install the extra: gguf-workbench[compare].")
    loader = importlib.import_module("transformers").AutoModelForCausalLM
    try:
        model, notes = loader.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager", trust_remote_code=False, output_loading_info=True
        )
    except Exception as error:  # it raises OSError, ValueError, RuntimeError and its libraries' own kinds
        raise WorkbenchError(f"transformers cannot load {name}: {str(error).strip().splitlines()[0]}") from error
    if notes["missing_keys"]:
        raise WorkbenchError(f"The checkpoint {name} lacks {min(notes['missing_keys'])}, so it is no reference.")
    return model


class Checkpoint:
    def __init__(self, model: Any) -> None:
        self.model, self.body = model, model.get_decoder()
        self.config = self.body.config
        if self.config.model_type not in FAMILIES:
            raise WorkbenchError(
                f"A {self.config.model_type} checkpoint cannot be compared; these can: {', '.join(FAMILIES)}."
            )
        self.family, self.head_size = FAMILIES[self.config.model_type], self.body.layers[0].self_attn.head_dim

    def bytes_per_token(self) -> int:
        """Roughly, of a trace. transformers gives all the logits at once, and copies them to apply a soft cap."""
        layer = 9 * self.config.hidden_size + self.config.intermediate_size
        return 4 * (len(self.body.layers) * layer + 2 * self.config.vocab_size)

    def encode(self, text: str) -> list[int] | None:
        """By the checkpoint's own tokenizer, if it has one."""
        import transformers

        try:
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.model.name_or_path, trust_remote_code=False)
        except (OSError, ValueError, ImportError):
            return None
        # With no tokenizer files, transformers makes an empty tokenizer from the config.
        return tokenizer.encode(text) if 2 * len(tokenizer) > self.config.vocab_size else None

    def in_file_order(self, x: Tensor, axis: int) -> Tensor:
        """Q or K features as the GGUF orders them."""
        if self.family != "llama":
            return x
        order = interleaved_rows(x.shape[axis], x.shape[axis] // self.head_size)
        return x.index_select(axis, torch.from_numpy(order).to(x.device))

    def tensors(self) -> dict[str, QuantizedTensor]:
        """The weights as the converter would write them, in float32."""
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[self.family.upper()], len(self.body.layers))
        weights = {"output.weight": self.model.get_output_embeddings().weight}
        if weights["output.weight"] is self.body.embed_tokens.weight:
            weights.clear()
        for source, weight in self.body.named_parameters(prefix="model"):
            layer = f"blk.{source.split('.')[2]}."
            if source.endswith("experts.gate_up_proj"):
                weights[layer + "ffn_gate_exps.weight"], weights[layer + "ffn_up_exps.weight"] = weight.chunk(2, dim=1)
            elif source.endswith("experts.down_proj"):
                weights[layer + "ffn_down_exps.weight"] = weight
            elif source.endswith("post_attention_layernorm.weight") and self.family not in ("gemma2", "gemma3"):
                weights[layer + "ffn_norm.weight"] = weight
            elif name := names.get_name(source, try_suffixes=[".weight", ".bias"]):
                weights[name] = self.in_file_order(weight, 0) if ".attn_q." in name or ".attn_k." in name else weight
        arrays = {name: weight.detach().float().cpu().numpy() for name, weight in weights.items()}
        plus_one = {name: array + 1 for name, array in arrays.items() if self.family in GEMMAS and "norm" in name}
        return {name: QuantizedTensor.of(array) for name, array in (arrays | plus_one).items()}

    def trace(self, ids: list[int]) -> dict[str, Tensor]:
        if max(ids) >= self.config.vocab_size:
            raise WorkbenchError(f"Token id {max(ids)} is outside the checkpoint's vocabulary. Is it the same model?")
        taps: dict[str, Tensor] = {}
        with ExitStack() as hooks, torch.no_grad():

            def watch(module: Any, then: Callable[..., None]) -> None:
                hooks.callback(module.register_forward_hook(then, with_kwargs=True).remove)

            def record(tap: str, module: Any, side: str = "output") -> None:
                def keep(_: Any, args: tuple, kwargs: dict, output: Any) -> None:
                    value = output if side == "output" else args or kwargs["hidden_states"]
                    taps[tap] = (value[0] if isinstance(value, tuple) else value).clone()

                watch(module, keep)

            record("embed", self.body.layers[0], "input")
            for index, layer in enumerate(self.body.layers):
                for tap, place in self._places(layer).items():
                    record(f"blk.{index}.{tap}", *place)
                watch(layer.self_attn, self._rotation(taps, f"blk.{index}."))
            record("output_norm", self.body.norm)
            taps["logits"] = self.model(input_ids=torch.tensor([ids], device=self.model.device), use_cache=False).logits
        return {tap: value.reshape(len(ids), -1).float().cpu() for tap, value in taps.items()}

    @staticmethod
    def _places(layer: Any) -> dict[str, tuple]:
        attention = layer.self_attn
        places: dict[str, tuple] = {
            "attn_norm": (layer.input_layernorm,),
            "q": (attention.q_proj,),
            "k": (attention.k_proj,),
            "v": (attention.v_proj,),
            "attn_heads": (attention.o_proj, "input"),
            "attn_out": (attention.o_proj,),
            "ffn_norm": (layer.mlp, "input"),
            "ffn_out": (layer.mlp,),
            "out": (layer,),
        }
        return places | ({"ffn_act": (layer.mlp.down_proj, "input")} if hasattr(layer.mlp, "down_proj") else {})

    def _rotation(self, taps: dict[str, Tensor], prefix: str) -> Callable[..., None]:
        """No module's output is Q or K after RoPE, so a hook repeats that step with the model's own function."""

        def rotate(attention: Any, _: tuple, kwargs: dict, __: Any) -> None:
            apply_rope = importlib.import_module(type(attention).__module__).apply_rotary_pos_emb
            heads = [
                getattr(attention, f"{tap}_norm", torch.nn.Identity())(
                    taps[prefix + tap].unflatten(-1, (-1, self.head_size))
                )
                for tap in "qk"
            ]
            for tap, turned in zip(
                "qk", apply_rope(*heads, *kwargs["position_embeddings"], unsqueeze_dim=2), strict=True
            ):
                taps[prefix + tap] = self.in_file_order(turned.flatten(-2), -1)

        return rotate
