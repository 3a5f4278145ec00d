"""Modules that the workbench has no table of names for, compared layer by layer."""

import copy

import checkpoints
import numpy as np
import pytest
import torch
import transformers as hf
from support import edited
from test_runners import Wrapped
from torch import nn

import workbench as wb
from workbench.kernels.quantized import Quant, QuantizedTensor

IDS = list(range(5, 35))


@pytest.fixture(scope="module", params=["Glm4MoeConfig", "Ernie4_5_MoeConfig"])
def routed(request):
    """Layer 0 is dense, and the others have experts. GLM has a record among the families, and ERNIE has none."""
    experts = {
        "n_routed_experts": 8,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "routed_scaling_factor": 2.5,
        "moe_num_experts": 8,
        "moe_k": 2,
    }
    sizes = checkpoints.SIZES | {"num_hidden_layers": 3, "pad_token_id": 0}
    return checkpoints.perturbed(getattr(hf, request.param)(**sizes, **experts, first_k_dense_replace=1))


def scaled(model, name, factor):
    model = copy.deepcopy(model)
    model.get_submodule(name).register_forward_hook(lambda _, __, x: factor * x)
    return model


def saved_by_hooks(model, path):
    """As a user would, with a prompt and then steps of decoding."""
    rows, places = {}, {"attn_norm": "input_layernorm", "attn_out": "self_attn.o_proj", "ffn_out": "mlp", "out": ""}
    for n, layer in enumerate(model.model.layers):
        for tap, module in places.items():
            kept = rows[f"blk.{n}.{tap}"] = []
            layer.get_submodule(module).register_forward_hook(lambda _, __, x, kept=kept: kept.append(x.clone()))
    made = model.generate(torch.tensor([IDS]), min_new_tokens=5, max_new_tokens=5, do_sample=False)
    np.savez(path, ids=made[:, :-1], **{tap: torch.cat(kept, 1).numpy() for tap, kept in rows.items()})
    return path


@pytest.mark.parametrize(("factor", "layer", "tap"), [(1, None, None), (2.5, 1, "blk.1.ffn_out")])
def test_experts_that_are_scaled_twice(routed, tmp_path, factor, layer, tap):
    engine = scaled(routed, "model.layers.1.mlp.experts", factor)
    for other in engine, Wrapped(engine), saved_by_hooks(copy.deepcopy(engine), tmp_path / "t.npz"):
        found = wb.compare(routed, other)
        assert (found.ok, found.layer, found.first_mismatch) == (factor == 1, layer, tap)
        assert "Known faults" not in repr(found)


@pytest.mark.parametrize("quant", [Quant.F32, Quant.F16, Quant.BF16], ids=lambda quant: quant.name)
@pytest.mark.parametrize("factor", [1, 1.2])
def test_a_module_against_a_gguf(tmp_path, factor, quant):
    source = checkpoints.random_model("llama3")
    engine = Wrapped(scaled(source, "model.layers.1.self_attn.o_proj", factor))
    exact = checkpoints.write(tmp_path / "exact.gguf", "llama3", source)
    rounded = {name: QuantizedTensor.of(x.values(), quant) for name, x in wb.load(exact).tensors.items() if x.rows > 1}
    found = wb.compare(edited(tmp_path / "m.gguf", exact, tensors=rounded), engine, IDS)
    assert (found.ok, found.first_mismatch) == (factor == 1, None if factor == 1 else "blk.1.attn_out")
    assert "the weights one by one" in found.summary


def test_the_checkpoints_weights_are_no_fault_beside_a_quantized_file(tmp_path):
    source = checkpoints.random_model("llama3")
    path = checkpoints.write(tmp_path / "m.gguf", "llama3", source, Quant.Q8_0)
    assert wb.compare(path, Wrapped(source), IDS).first_mismatch is None
    assert wb.compare(path, Wrapped(source), IDS, precision="unquantized").ok


class Block(nn.Module):
    def __init__(self, style):
        super().__init__()
        self.style, self.norm, self.mlp = style, nn.LayerNorm(8), Branch()

    def forward(self, x, residual=None):
        if self.style == "fused":  # the sum is left to the next layer
            residual = x if residual is None else x + residual
            return self.mlp(self.norm(residual)), residual
        return (self.mlp(self.norm(x), x) if self.style == "inner" else x + self.mlp(self.norm(x)),)


class Branch(nn.Linear):
    def __init__(self):
        super().__init__(8, 8)

    def forward(self, x, residual=0):
        return super().forward(x) + residual


class Toy(nn.Module):
    def __init__(self, style):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.first, self.second = nn.Embedding(50, 8), Block(style), Block(style)

    def forward(self, ids):
        return sum(self.second(*self.first(self.embed(ids)))) @ self.embed.weight.T


@pytest.mark.parametrize("style", ["plain", "inner", "fused"])
def test_wherever_a_layer_adds_its_residual_the_taps_mean_the_same(style):
    a, b = ((toy, [toy.first, toy.second]) for toy in (Toy("plain"), Toy(style)))
    assert wb.compare(a, b, IDS).ok
    b[0].second.mlp.bias.data += 0.01
    assert wb.compare(a, b, IDS).layer == 1


def test_a_module_that_cannot_be_used_says_why(routed):
    with pytest.raises(wb.WorkbenchError, match="list of layers"):
        wb.compare(routed, Toy("plain"))
    with pytest.raises(wb.WorkbenchError, match=r"On ids of shape \[1, 30\], Sequential \(torch\) raised RuntimeError"):
        wb.compare(routed, nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), IDS)


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16])
def test_tokens_that_rounding_reroutes_are_neither_a_fault_nor_a_pass(routed, kind):
    ids, engine = list(range(5, 200)), copy.deepcopy(routed).to(kind)
    sound = wb.compare(routed, engine, ids)
    assert sound.first_mismatch is None and sound.undecided == ("other experts" in repr(sound))
    assert wb.compare(routed, scaled(engine, "model.layers.2.mlp.experts", 2.5), ids).layer == 2


@pytest.mark.parametrize(("branch", "tap"), [("self_attn", "attn_out"), ("mlp", "ffn_out")])
def test_a_branch_that_has_its_norm_after_it_is_tapped(branch, tap):
    sound = checkpoints.perturbed(hf.Olmo2Config(**checkpoints.SIZES))
    wrong = copy.deepcopy(sound)
    next(wrong.model.layers[1].get_submodule(branch).parameters()).data *= -1
    assert wb.compare(sound, wrong, IDS).first_mismatch == f"blk.1.{tap}"
