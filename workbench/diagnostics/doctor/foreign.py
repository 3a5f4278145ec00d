"""A file that the workbench cannot run, put through the doctor's probes in the user's llama.cpp."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from workbench.diagnostics.doctor import suspects
from workbench.diagnostics.doctor.suspects import Suspect, Tensors
from workbench.diagnostics.inspect import Norm, find_norms
from workbench.files.conventions import interleaved_rows
from workbench.runners.llama_cpp.llama_cpp import LlamaCpp
from workbench.text.tokenizer import Tokenizer

USUAL_CONTEXT = 512  # tokens, for a file that states none


@dataclass(frozen=True, eq=False)
class ForeignModel:
    """What an ablation needs of a Model."""

    runner: LlamaCpp
    tokenizer: Tokenizer
    changed: Tensors = field(default_factory=dict)

    @property
    def context_length(self) -> int:
        return self.runner.context or USUAL_CONTEXT

    @property
    def tensors(self) -> Tensors:
        return {**self.runner.weights, **self.changed}

    def with_tensors(self, tensors: Tensors) -> "ForeignModel":
        return replace(self, changed={**self.changed, **tensors}) if tensors else self

    def losses(self, ids: Sequence[int], first: int = 1) -> np.ndarray:
        logits = torch.cat(list(self.runner.simulate([list(ids[:-1])], None, self.changed)))
        return cross_entropy(logits[first - 1 :], torch.tensor(ids[first:]), reduction="none").numpy()

    def nominees(self, wild: list[Suspect], affordable: int) -> Iterator[Suspect]:
        """Those that need no knowledge of the architecture."""
        tensors = self.tensors
        norms = [norm for norm in find_norms(tensors) if "." not in norm.kind]  # and so of no encoder
        yield from many_norms_shifted(norms)
        yield from self.rows_misordered()
        yield from suspects.nibbles_mispacked(tensors)
        yield from suspects.one_norm_shifted(norms, max(suspects.FEWEST_NORMS, affordable))
        yield from wild[: suspects.MOST_WILD]

    def rows_misordered(self) -> Iterator[Suspect]:
        """Whether RoPE pairs neighbours or halves here is not known, so Q and K are tried in both other orders."""
        size, heads = self.runner.size, self.runner.size("attention.head_count")
        head_dim = size("attention.key_length") or (heads and (size("embedding_length") or 0) // heads)
        endings = tuple(f".attn_{letter}.{kind}" for letter, kind in product("qk", ("weight", "bias")))
        rows = {
            name: t.shape[0] for name, t in self.tensors.items() if name.startswith("blk.") and name.endswith(endings)
        }
        if not (rows and head_dim) or head_dim % 2 or any(count % head_dim for count in rows.values()):
            return
        head_dims, which = dict.fromkeys(rows, head_dim), "attn_q and attn_k"
        damage = "The rows are not permuted for the RoPE that llama.cpp applies to them."
        yield suspects.misordered(head_dims, which, interleaved_rows, damage)
        damage = "The rows were permuted out of the order that llama.cpp's RoPE takes."
        yield suspects.misordered(head_dims, which, suspects.undone, damage)


def many_norms_shifted(norms: list[Norm]) -> Iterator[Suspect]:
    """All of them; those that a converter picks by their ending; all but the mixers' inner ones; and each kind."""
    groups = [norms, [norm for norm in norms if norm.kind.endswith("norm")]]
    groups.append([norm for norm in norms if not norm.kind.startswith(("ssm_", "attn_q", "attn_k"))])
    groups += [[norm for norm in norms if norm.kind == kind] for kind in dict.fromkeys(norm.kind for norm in norms)]
    for group, excess in product(dict.fromkeys(map(tuple, groups)), (1, -1)):
        if len(group) > 1:
            yield suspects.shifted_norms(list(group), excess)
