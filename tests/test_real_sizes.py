"""Large models, in small: weights that stay on disk, traces that go there, and faults that are fitted in one layer."""

import json
import runpy
import sys

import checkpoints
import gguf
import numpy as np
import pytest
import torch
import transformers as hf
from safetensors.torch import load_file, save_file
from support import ROOT, peer

import workbench as wb
from workbench.engine.layer import MLP
from workbench.errors import Unsupported
from workbench.runners.deferred import Deferred
from workbench.runners.opening import open_runner
from workbench.runners.pretrained import open_checkpoint
from workbench.runners.runner import Can, Options

IDS = list(range(300, 324))
SMALL = {"vocab_size": 512, "hidden_size": 64, "num_hidden_layers": 2}
HEADS = SMALL | {"num_attention_heads": 4}
FOREIGN = {
    "gpt2": HEADS,
    "mamba": SMALL,  # which reads its modules' weights without calling them
    "mixtral": HEADS | {"num_key_value_heads": 2, "intermediate_size": 32},  # whose experts are renamed and fused
}


@pytest.fixture
def as_if_large(monkeypatch):
    for limit in "pretrained.LOADED_WHOLE", "shelf.HELD_IN_MEMORY", "opening.PACKED_AT_ONCE":
        monkeypatch.setattr(f"workbench.runners.{limit}", 0)
    monkeypatch.setattr("workbench.runners.shards.LEAST_MAPPED", 10_000)
    monkeypatch.setattr("workbench.runners.deferred.SLICE_WEIGHTS", 5_000)
    monkeypatch.setattr("workbench.runners.deferred.MAPPED_BY_SLICE", 100_000)
    monkeypatch.setattr("workbench.kernels.quantized.MOST_RESIDENT", 100_000)


def saved(model, folder, **options):
    """Rounds the model to bfloat16, and saves it so. RoPE's frequencies stay as they are."""
    for weight in model.state_dict(keep_vars=True).values():
        weight.data = weight.data.bfloat16()
    model.save_pretrained(folder, **options)
    for weight in model.state_dict(keep_vars=True).values():
        weight.data = weight.data.float()
    return folder


def assert_runs_as(model, folder):
    opened = open_checkpoint(str(folder))
    assert all(isinstance(weight, Deferred) for weight in opened.parameters() if weight.ndim > 1)
    assert torch.allclose(open_runner(opened).forward(IDS), open_runner(model).forward(IDS), atol=1e-4)


def rewrite(folder, change, **config):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))


@pytest.mark.parametrize("kind", FOREIGN)
def test_any_architecture_runs_from_its_shards(as_if_large, tmp_path, kind):
    model = checkpoints.perturbed(hf.AutoConfig.for_model(kind, **FOREIGN[kind]))
    assert_runs_as(model, saved(model, tmp_path, max_shard_size="50KB"))


@pytest.mark.slow
@pytest.mark.parametrize("case", ["llama3", "qwen35moe", "gpt-oss", "gemma4"])
def test_a_comparison_finds_what_it_does_in_memory(as_if_large, tmp_path, case):
    folder = saved(model := checkpoints.random_model(case), tmp_path / "checkpoint")
    path = checkpoints.write(tmp_path / "m.gguf", case, model, gguf.GGMLQuantizationType.Q8_0)
    found, expected = wb.compare(folder, path, IDS), wb.compare(model, path, IDS)
    assert found.ok and found.weights == expected.weights
    assert found.table["error"].tolist() == pytest.approx(expected.table["error"].tolist(), rel=0.01)
    faulty = wb.load(path, "reference").with_fault("rope_pairing")
    assert wb.compare(folder, faulty, IDS).first_mismatch == wb.compare(model, faulty, IDS).first_mismatch is not None


@pytest.mark.slow
def test_a_comparison_with_llama_cpp(as_if_large, tmp_path):
    folder = saved(model := checkpoints.random_model("qwen3moe"), tmp_path / "checkpoint")
    build = peer("llama/lib/libllama.so").parents[1]
    assert wb.compare(folder, wb.llama_cpp(checkpoints.write(tmp_path / "m.gguf", "qwen3moe", model), build)).ok
    model.model.layers[1].self_attn.o_proj.weight.data *= 1.5
    found = wb.compare(folder, wb.llama_cpp(checkpoints.write(tmp_path / "bad.gguf", "qwen3moe", model), build))
    assert (found.layer, found.suspects[0]) == (1, "blk.1.attn_output.weight")


@pytest.mark.slow
def test_a_check_of_a_checkpoint_and_of_a_gguf(as_if_large, tmp_path):
    folder = saved(model := checkpoints.random_model("qwen2"), tmp_path / "checkpoint")
    path = checkpoints.write(tmp_path / "m.gguf", "qwen2", model)
    sound = wb.load(path, "reference")
    assert wb.check(folder, sound, context=40).ok and wb.check(path, sound, context=40).ok
    assert wb.check(folder, sound.with_fault("rope_pairing"), context=40).stage == "attention"
    assert wb.check(path, sound.with_fault("rope_pairing"), context=40).faults == ["rope_pairing"]
    reference = open_runner(path, Can.SIMULATE, Options("cpu"))
    assert (reference.model.backend.holds_weights, reference.quick_model.backend.holds_weights) == (False, True)


def test_fp8_has_a_scale_for_each_block(tmp_path):
    folder = saved(model := checkpoints.random_model("qwen2"), tmp_path)

    def quantized(weights):
        for name in [name for name in weights if name.endswith("_proj.weight")]:
            rows, columns = weights[name].shape  # of which 40 and 24 divide few
            scales = weights[f"{name}_scale_inv"] = 0.5 + torch.rand(-(-rows // 40), -(-columns // 24))
            weights[name] = weights[name].to(torch.float8_e4m3fn)
            model.get_parameter(name).data = weights[name].float() * scales.kron(torch.ones(40, 24))[:rows, :columns]
        return weights

    rewrite(folder, quantized, quantization_config={"quant_method": "fp8", "weight_block_size": [40, 24]})
    assert_runs_as(model, folder)


def test_mxfp4_is_read_as_transformers_reads_it(tmp_path):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    folder = saved(model := checkpoints.random_model("gpt-oss"), tmp_path)

    def quantized(weights):
        for name in [name for name in weights if name.endswith("_proj")]:
            experts, inputs, outputs = weights.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(120, 123, blocks.shape[:-1], dtype=torch.uint8)
            weights |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            model.get_parameter(name).data = convert_moe_packed_tensors(blocks, scales).float()
        return weights

    rewrite(folder, quantized, quantization_config={"quant_method": "mxfp4"})
    assert_runs_as(model, folder)


@pytest.mark.parametrize("method", ["awq", "not_yet_invented"])
def test_another_quantization_is_refused(tmp_path, method):
    rewrite(saved(checkpoints.random_model("qwen2"), tmp_path), dict, quantization_config={"quant_method": method})
    with pytest.raises(Unsupported, match=f"quantized by {method}.*Give the original"):
        open_checkpoint(str(tmp_path))


def test_a_broken_checkpoint_is_refused(as_if_large, tmp_path):
    runner, shard = open_runner(saved(checkpoints.random_model("qwen2"), tmp_path)), tmp_path / "model.safetensors"
    rewrite(tmp_path, lambda weights: {name: x for name, x in weights.items() if "1.mlp.up" not in name})
    with pytest.raises(wb.WorkbenchError, match="was written to while it was in use"):
        runner.trace(IDS)
    with pytest.raises(wb.WorkbenchError, match=r"lacks model.layers.1.mlp.up_proj"):
        open_runner(tmp_path)
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(wb.WorkbenchError, match="is cut off"):
        open_runner(tmp_path)


def test_traces_that_the_disk_cannot_hold_are_refused(as_if_large, gemma2, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda _: type("Usage", (), {"free": 500_000}))
    with pytest.raises(wb.WorkbenchError, match=r"Set TMPDIR, or shorten the text to \d+ tokens"):
        wb.compare(gemma2, gemma2, IDS)


def test_a_fault_is_fitted_from_its_layers_input(gemma2, monkeypatch):
    model, layers, call = gemma2.on("reference"), [], MLP.__call__
    trace = model.with_fault("activation_swapped@blk.3").trace(IDS)
    monkeypatch.setattr(MLP, "__call__", lambda mlp, *given: layers.append(mlp.name) or call(mlp, *given))
    assert wb.compare(model, trace).faults == ["activation_swapped@blk.3"]
    counts = np.unique(layers, return_counts=True)[1]
    assert counts[2] <= 3 < counts[3]  # layer 2 runs only in the traces: layer 0, which is like it, is the witness


@pytest.mark.slow
@pytest.mark.parametrize("specimen", ["gemma3", "gemma4"])
def test_the_last_layer_is_fitted_with_the_keys_that_it_shares(specimen):
    model = wb.load(f"specimen:{specimen}", "reference")
    fault = f"activation_swapped@blk.{model.config.num_layers - 1}"
    assert wb.compare(model, model.with_fault(fault), IDS).faults == [fault]


@pytest.mark.benchmark
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_memory_follows_a_layer_of_a_7b_model_and_not_the_model(tmp_path):
    """With these 4 of its 28 layers, the checkpoint takes 8.1 GB in float32 and the GGUF 2.15 GB."""
    tool = runpy.run_path(str(ROOT / "tools/real_size.py"))
    found = tool["measure_all"](tmp_path, layers=4)
    assert max(peak for _, peak in found.values()) < 5
    assert found["fit"][1] < 1.5 and found["check of the GGUF"][1] < 1.5
    assert found["compare"][0][0] in ("Pass", "Partial") and found["fit"][0] == [tool["FAULT"]]
