"""Sorts a model's tensors into blocks by their names, which are much alike in all architectures and both formats.

A block is one layer's mixer or its feed-forward network. With zeros in its output matrices, it adds nothing.
"""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from workbench.diagnostics.check.bisection.stored import Stored
from workbench.diagnostics.check.bisection.working_copy import COLUMNS, Piece

ATTENTION, FEED_FORWARD, OUTSIDE = "attention", "feed_forward", "outside"

IN_A_LAYER = re.compile(r"(?:^|\.)(?:blk|layers|h|blocks)\.(\d+)\.(.+)")
NO_TEXT = re.compile(r"^(v|a|mm|mtp)\.|vision|visual|audio")
# These are held against the rest of a name, after the layer's number.
FED = re.compile(
    r"ff[nw]|feed_?forward|mlp|moe|exp(ert|_probs)|router|channel_mix|per_layer|^(inp_gate|proj|post_norm|fc\d)\."
    r"|^ln_2\.|^mixer\.(up_proj|down_proj|gate|fc\d\w*)\."
)
MIXES = re.compile(r"att(n|ention)|ssm|mixer|mamba|conv|time_mix|temporal|^(input_layernorm|ln_1|operator_norm)\.")
# A norm of this name opens the feed-forward network, unless that has norms of its own: then it closes the attention.
BETWEEN, FED_NORM = re.compile(r"post_attention_(layer)?norm"), re.compile(r"(ff[nw]|feedforward)_(layer)?norm")
OUTPUT = re.compile(
    r"\b(attn_output|ssm_out|time_mix_output|ffn_down\w*|channel_mix_value|o_proj|out_proj|wo|dense|c_proj|down_proj"
    r"|down_proj_(blocks|bias)|w2|fc2|dense_4h_to_h|fc_out|output_linear|per_layer_projection)(\.weight|\.bias)?$"
    r"|^proj\.weight"
)
BY_HEAD = re.compile(r"\b(attn_output|ssm_out|o_proj|out_proj|wo|dense)\.weight")  # a head's columns lie together
RECURRENT = re.compile(r"ssm|linear_attn|mamba|conv|time_mix|A_log")
ROUTED = re.compile(r"_exps|(?<!shared_)experts\.(?:(\d+)\.)?|moe\.\w+_(?:proj|linear)")  # numbered, or else stacked
EMBEDDING = re.compile(
    r"(token_embd|embed_tokens|wte|word_embeddings|embed_in|tok_embeddings|backbone\.embeddings)\.weight"
)


@dataclass(frozen=True, order=True)
class Block:
    layer: int
    kind: str  # which sorts in the order of a forward pass
    tensors: dict[str, Stored] = field(compare=False, repr=False)  # by the rest of their names

    def __str__(self) -> str:
        kind = (
            "feed-forward network" if self.kind == FEED_FORWARD else "recurrent mixer" if self.recurs else "attention"
        )
        return f"layer {self.layer}'s {kind}"

    @property
    def recurs(self) -> bool:
        return self.kind == ATTENTION and any(map(RECURRENT.search, self.tensors))

    @property
    def outputs(self) -> list[Piece]:
        """If none has a known name, all its matrices stand in."""
        named = [tensor for name, tensor in self.tensors.items() if OUTPUT.search(name)]
        return list(map(Piece, named or (tensor for tensor in self.tensors.values() if tensor.shape[1:])))

    @property
    def whole(self) -> list[Piece]:
        """All but the scales of its quantization, which an engine may divide by."""
        return [Piece(tensor) for name, tensor in self.tensors.items() if "scale" not in name]

    def heads(self, count: int) -> list[Piece]:
        """The columns of each head, or of as few heads as fill whole blocks of the quantization."""
        for name, tensor in self.tensors.items():
            if BY_HEAD.search(name) and tensor.shape[-1] % count == 0:
                groups = math.gcd(count, tensor.shape[-1] // tensor.block)
                return [Piece(tensor, group, groups, COLUMNS) for group in range(groups)]
        return []

    def experts(self) -> list[list[Piece]]:
        """Each routed expert's tensors, in the same order."""
        found = defaultdict(list)
        for name, tensor in sorted(self.tensors.items()):
            if (routed := ROUTED.search(name)) and routed[1]:
                found[int(routed[1])].append(Piece(tensor))
            elif routed and tensor.shape:
                for index in range(tensor.shape[0]):
                    found[index].append(Piece(tensor, index, tensor.shape[0]))
        return [found[index] for index in sorted(found)]


def kind_of(name: str, layer: Iterable[str]) -> str | None:
    """`layer` has all the names in this one's layer."""
    if BETWEEN.match(name):
        return ATTENTION if any(map(FED_NORM.search, layer)) else FEED_FORWARD
    return FEED_FORWARD if FED.search(name) else ATTENTION if MIXES.search(name) else None


def blocks_of(tensors: Iterable[Stored]) -> list[Block]:
    layers: dict[int, dict[str, Stored]] = defaultdict(dict)
    for tensor in tensors:
        if (match := IN_A_LAYER.search(tensor.name)) and tensor.size and not NO_TEXT.search(tensor.name):
            layers[int(match[1])][match[2]] = tensor
    blocks = (
        Block(layer, kind, {name: tensor for name, tensor in own.items() if kind_of(name, own) == kind})
        for (layer, own), kind in itertools.product(layers.items(), (ATTENTION, FEED_FORWARD))
    )
    return sorted(block for block in blocks if block.outputs)


def embedding_of(tensors: Sequence[Stored]) -> Stored | None:
    return next((each for each in tensors if EMBEDDING.search(each.name) and "per_layer" not in each.name), None)
