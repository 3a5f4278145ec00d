"""The other forms in which the newer families are published. Each must run as its twin does."""

import checkpoints
import numpy as np
import pytest
import torch
import transformers as hf
from support import edited
from test_ollama import as_ollamas

import workbench as wb
from workbench.files.config import read_config
from workbench.files.container import open_gguf
from workbench.files.publishers import adapted
from workbench.files.tensors import as_stored
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.measure.quants.recipe import place_of

IDS = list(range(300, 320))
ONES = QuantizedTensor.of(np.ones((64, 128)))
DRAFT = {"blk.3.nextn.eh_proj.weight": ONES, "blk.3.attn_output.weight": ONES}
HYBRID = {"ssm.conv_kernel": 4, "ssm.state_size": 128, "ssm.group_count": 1, "ssm.inner_size": 128}
SWAPPED = {"attention.value_length": 24, "attention.value_length_mla": 32, "attention.head_count_kv": 4}
# name: the twin's case, how the file differs from it, and the subjects of the doctor's warnings
FORMS = {
    "a draft layer": ("glm4moe", {"keys": {"block_count": 4, "nextn_predict_layers": 1}, "tensors": DRAFT}, []),
    "both forms of latent weights": ("deepseek-v2", {"tensors": {"blk.0.attn_k_b.weight": ONES}}, []),
    "a dense Granite 4": (
        "granite", {"keys": HYBRID | {"expert_count": 0, "expert_shared_feed_forward_length": 96}}, [],
    ),
    "ollama's LFM2": (
        "lfm2", {"names": {"token_embd_norm": "output_norm"}, "keys": {"feed_forward_length": 144}},
        ["output_norm.weight", "lfm2.feed_forward_length"],
    ),
    "ollama's Qwen3-Next": (
        "qwen3next", {"names": {"ssm_dt.bias": "ssm_dt"}}, ["blk.0.ssm_dt, blk.2.ssm_dt"],
    ),
    "ollama's GLM-4.7-Flash": ("deepseek-v3", {"architecture": "glm4moelite"}, ["general.architecture"]),
}  # fmt: skip


def written(folder, case, quant=Quant.F32):
    return checkpoints.write(folder / "twin.gguf", case, checkpoints.random_model(case), quant)


def warnings_of(path):
    return [finding.subject for finding in wb.doctor(path, probe=False).findings if finding.severity != "note"]


@pytest.mark.parametrize("name", FORMS)
def test_a_published_form_runs_as_its_twin(tmp_path, name):
    case, differences, subjects = FORMS[name]
    twin = written(tmp_path, case)
    path = as_ollamas(tmp_path / "m.gguf", twin, **differences)
    assert torch.equal(wb.load(path).logits(IDS), wb.load(twin).logits(IDS))
    assert warnings_of(path) == subjects


def test_ollamas_latent_sizes_are_swapped_back(tmp_path):
    keys = {f"deepseek2.{key}": value for key, value in SWAPPED.items()}
    config, _ = read_config(adapted(open_gguf(edited(tmp_path / "m.gguf", written(tmp_path, "deepseek-v3"), keys))))
    assert (config.attention[0].latent.rank, config.attention[0].value_dim) == (32, 24)


def test_llama_cpp_knows_glm_flashs_sigmoid_so_its_file_needs_no_key(tmp_path):
    keys = {"deepseek2.expert_gating_func": None, "deepseek2.block_count": 47, "deepseek2.vocab_size": 154880}
    file = adapted(open_gguf(edited(tmp_path / "m.gguf", written(tmp_path, "deepseek-v3"), keys)))
    assert read_config(file)[0].mixture.sigmoid and [quirk.harm for quirk, _ in file.adaptations] == [None]


def test_deepseek_v3_is_known_to_have_groups(tmp_path):
    keys = {"block_count": 61, "expert_count": 256, "expert_group_count": None, "expert_group_used_count": None}
    path = as_ollamas(tmp_path / "m.gguf", written(tmp_path, "deepseek-v3"), keys=keys)
    edits = [finding._edit.keys for finding in wb.doctor(path, probe=False).findings if finding._edit]
    assert edits == [{"deepseek2.expert_group_count": 8}, {"deepseek2.expert_group_used_count": 4}]


def test_parts_that_alternate_are_joined_as_they_were(tmp_path):
    model = wb.load(written(tmp_path, "qwen3next", Quant.Q8_0))
    joined = as_stored(
        {"blk.0.attn_gate.weight", "blk.0.ssm_beta.weight"}, model.tensors, model.file.tensors, model.config
    )
    assert sorted(joined) == ["blk.0.ssm_ba.weight", "blk.0.ssm_in.weight"]
    assert all(np.array_equal(tensor.data, model.file.tensors[name].data) for name, tensor in joined.items())


def test_a_granite_can_have_no_rope(tmp_path):
    path = edited(tmp_path / "m.gguf", twin := written(tmp_path, "granite"), {"granite.rope.scaling.finetuned": False})
    still = wb.Fault(
        "still", "", lambda parts: parts.with_ropes(angles=lambda position, radians, _: 0 * position * radians)
    )
    assert (wb.load(path).logits(IDS) - wb.load(twin).with_fault(still).logits(IDS)).abs().max() < 1e-5


@pytest.mark.parametrize(("kinds", "named"), [(["attention"] * 2, True), (["mamba", "attention"], False)])
def test_only_granite_4s_dense_checkpoints_are_of_the_family(kinds, named):
    sizes = {"num_local_experts": 0, "shared_intermediate_size": 96, "mamba_n_heads": 8, "mamba_d_state": 8}
    config = hf.GraniteMoeHybridConfig(**checkpoints.SIZES | sizes, layer_types=kinds, position_embedding_type="rope")
    model = checkpoints.perturbed(config)
    taps = [each.tap for each in wb.compare(model, model, IDS).taps]
    assert ("blk.1.q" in taps) == named and {"blk.0.attn_out", "blk.0.ffn_out"} <= set(taps)


def test_a_recipe_names_each_of_a_convolutions_matrices():
    assert place_of("blk.2.shortconv.in_proj.weight") == (2, "shortconv.in_proj")
