"""Plants bugs in a running vLLM, which imports this as its `--worker-extension-cls`. Its files stay as they are.

The file that $PLANTED names holds the name of the bug, or nothing. It is read before each step.
"""

import functools
import os
from pathlib import Path

import gguf
import torch
from vllm.model_executor.models.gemma2 import Gemma2ForCausalLM
from vllm.model_executor.models.llama import LlamaForCausalLM

ADDED_TO_NORMS = {"norms_plus_one": 1, "norms_less_one": -1}


class Extension:
    """vLLM wants a class, and the import does the work."""


@functools.cache
def loaded_norms(model):
    return [(weight, weight.data.clone()) for name, weight in model.named_parameters() if "norm" in name]


def misplaced(positions, bug):
    one_sequence = bool((positions.diff() == 1).all())
    if bug == "positions_restart" and one_sequence and len(positions) > 1:  # after a prefix from the cache
        return positions - positions[0]
    if bug == "positions_run_on" and not one_sequence:  # from one sequence of a batch into the next
        return positions[0] + torch.arange(len(positions))
    return positions


def roll_values(attention, inputs):
    q, k, v = inputs
    return q, k, v.roll(attention.head_size, -1)


def planted(forward):
    @functools.wraps(forward)
    def wrong(self, input_ids, positions, *others, **named):
        bug, layers = Path(os.environ["PLANTED"]).read_text(), self.model.layers
        for weight, loaded in loaded_norms(self):
            weight.data.copy_(loaded + ADDED_TO_NORMS.get(bug, 0))
        for layer in layers:
            layer.self_attn.rotary_emb.is_neox_style = bug != "rope_style"
        rolled = layers[14].self_attn.attn if bug == "values_rolled" else torch.nn.Identity()
        with rolled.register_forward_pre_hook(roll_values):
            return forward(self, input_ids, misplaced(positions, bug), *others, **named)

    return wrong


for kind in LlamaForCausalLM, Gemma2ForCausalLM:
    kind.forward = planted(kind.forward)

# Without a name for the head, which Gemma 2 ties, the GGUF plugin stops: "Failed to map GGUF parameters".
gguf.MODEL_TENSORS[gguf.MODEL_ARCH.GEMMA2].append(gguf.MODEL_TENSOR.OUTPUT)
