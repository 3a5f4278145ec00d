"""One layer's weights, made ready for a back end. Names are the GGUF's."""

from collections.abc import Mapping, Sequence

from torch import Tensor

from workbench.files.config import Config
from workbench.kernels.quantized import QuantizedTensor
from workbench.kernels.reference import Backend, Matrix, Scoring

PROJECTIONS = (
    "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down",
    "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps",
)  # fmt: skip


class Adjustments:
    """What follows a product where the file has it: y * scale + bias."""

    def __init__(
        self, prefix: str, matrices: Sequence[str], tensors: Mapping[str, QuantizedTensor], backend: Backend
    ) -> None:
        def present(kind: str) -> dict[str, Tensor]:
            names = {matrix: f"{prefix}{matrix}.{kind}" for matrix in matrices}
            return {matrix: backend.floats(tensors[name]) for matrix, name in names.items() if name in tensors}

        self.scales, self.biases = present("scale"), present("bias")

    def __contains__(self, matrix: str) -> bool:
        return matrix in self.scales or matrix in self.biases

    def __call__(self, matrix: str, y: Tensor, expert: int = 0) -> Tensor:
        if matrix in self.scales:
            y = y * self.scales[matrix][expert]
        return y + self.biases[matrix] if matrix in self.biases else y


class Layer:
    def __init__(self, index: int, config: Config, tensors: Mapping[str, QuantizedTensor], backend: Backend) -> None:
        self.index, self.name = index, f"blk.{index}."

        def vector(name: str) -> Tensor:
            return backend.floats(tensors[self.name + name])

        def optional(name: str) -> Tensor | None:
            return vector(name) if self.name + name in tensors else None

        def matrix(name: str) -> Matrix:
            return backend.matrix(tensors[f"{self.name}{name}.weight"])

        self.scoring = Scoring(config.head_size, config.attention_scale, config.attention_softcap, config.window(index))
        self.attn_norm, self.ffn_norm = vector("attn_norm.weight"), vector("ffn_norm.weight")
        self.post_attention_norm, self.post_ffw_norm = (
            optional("post_attention_norm.weight"),
            optional("post_ffw_norm.weight"),
        )
        self.q_norm, self.k_norm = optional("attn_q_norm.weight"), optional("attn_k_norm.weight")
        self.qkv, self.attn_output = [matrix(f"attn_{letter}") for letter in "qkv"], matrix("attn_output")
        self.adjust = Adjustments(self.name, PROJECTIONS, tensors, backend)
        if config.experts:
            self.router = vector("ffn_gate_inp.weight")
            self.experts = [tensors[f"{self.name}ffn_{name}_exps.weight"].matrices for name in ("gate", "up", "down")]
        else:
            self.ffn_gate, self.ffn_up, self.ffn_down = matrix("ffn_gate"), matrix("ffn_up"), matrix("ffn_down")
