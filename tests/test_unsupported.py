"""A key or a tensor that changes the arithmetic is honoured, or refused by name. It is never passed over."""

import struct
import subprocess

import checkpoints
import numpy as np
import pytest
import torch
from support import edited, peer

import workbench as wb
from workbench.errors import Unsupported
from workbench.files.container import open_gguf
from workbench.kernels.quantized import Quant, QuantizedTensor

IDS = list(range(300, 320))
ONES = QuantizedTensor.of(np.ones(4))


def converted(tmp_path, case):
    source = checkpoints.random_model(case)
    return source, checkpoints.write(tmp_path / "plain.gguf", case, source)


def assert_runs_as(source, path, backend="cpu"):
    assert (wb.load(path, backend).logits(IDS) - source(torch.tensor([IDS])).logits[0]).abs().max() < 1e-3


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize("case", ["qwen2", "qwen3moe"])
def test_scales_multiply_their_matrices(tmp_path, case, backend):
    source, path = converted(tmp_path, case)
    random, tensors = np.random.default_rng(0), {}
    for name, tensor in open_gguf(path).tensors.items():
        if len(tensor.shape) > 1 and "token_embd" not in name and "gate_inp" not in name:
            scale = random.uniform(0.01, 0.1, tensor.shape[:-2] or 1)
            tensors[name] = QuantizedTensor.of(tensor.values() / scale.reshape(-1, *[1] * (len(tensor.shape) - 1)))
            tensors[name.replace(".weight", ".scale")] = QuantizedTensor.of(scale)
            tensors[name.replace(".weight", ".input_scale")] = QuantizedTensor.of(scale)
    assert_runs_as(source, edited(tmp_path / "m.gguf", path, tensors=tensors), backend)


def test_an_output_bias_is_added(tmp_path):
    source, path = converted(tmp_path, "qwen2")
    source.lm_head.bias = torch.nn.Parameter(torch.randn(4096))
    bias = QuantizedTensor.of(source.lm_head.bias.detach().numpy())
    assert_runs_as(source, edited(tmp_path / "m.gguf", path, tensors={"output.bias": bias}))


def test_qwen2_runs_without_biases(tmp_path):
    source, path = converted(tmp_path, "qwen2")
    for name, weight in source.named_parameters():
        weight.data *= not name.endswith(".bias")
    biases = [name for name in open_gguf(path).tensors if name.endswith(".bias")]
    assert_runs_as(source, edited(tmp_path / "m.gguf", path, tensors=dict.fromkeys(biases)))


def test_the_attention_factor_needs_no_yarn(tmp_path):
    source, path = converted(tmp_path, "qwen2")
    source.model.rotary_emb.attention_scaling = 1.25
    assert_runs_as(source, edited(tmp_path / "m.gguf", path, {"qwen2.rope.scaling.attn_factor": 1.25}))


def test_q1_0_is_signs_from_the_lowest_bit_up():
    block = np.frombuffer(np.float16(0.5).tobytes() + bytes([0b101] + [0] * 14 + [0x80]), np.uint8)
    values = QuantizedTensor(Quant.Q1_0, (2, 128), np.stack([block, block])).values()
    assert values.dtype == np.float32 and np.abs(values).min() == 0.5
    assert np.flatnonzero(values[1] > 0).tolist() == [0, 2, 127]


@pytest.mark.slow
def test_q1_0_as_llama_cpp_decodes_it(tmp_path):
    weights = np.random.default_rng(0).normal(size=(160, 384))
    path = edited(tmp_path / "a.gguf", tensors={"blk.0.ffn_down.weight": QuantizedTensor.of(weights)})
    for source, target, options in (
        (path, "b.gguf", ["--tensor-type", r"blk\.0\.ffn_down=q1_0"]),
        (tmp_path / "b.gguf", "c.gguf", []),
    ):
        command = [peer("llama/bin/llama-quantize"), "--allow-requantize", *options, source, tmp_path / target]
        subprocess.run([*command, "Q8_0" if options else "F32"], check=True, capture_output=True)
    ours, theirs = (open_gguf(tmp_path / name).tensors["blk.0.ffn_down.weight"] for name in ("b.gguf", "c.gguf"))
    assert ours.quant == Quant.Q1_0 and np.array_equal(ours.values(), theirs.values())


REFUSED = {
    "prism.hadamard.block_size": ({"prism.hadamard.block_size": 32}, {}),
    "attention.causal": ({"gemma2.attention.causal": False}, {}),
    "logit_scale": ({"gemma2.logit_scale": 0.25}, {}),
    "attention.max_alibi_bias": ({"gemma2.attention.max_alibi_bias": 8.0}, {}),
    "rope.scaling.yarn_log_multiplier": ({"gemma2.rope.scaling.yarn_log_multiplier": 1.0}, {}),
    "not_yet_invented_gate": ({"gemma2.not_yet_invented_gate": "sigmoid"}, {}),
    "longrope": ({"gemma2.rope.scaling.type": "longrope"}, {}),
    "feed_forward_length": ({"gemma2.feed_forward_length": np.array([384, 384, 384, 0], np.uint32)}, {}),
    "key_length": ({"gemma2.attention.key_length": np.array([32, 32, 32, 16], np.uint32)}, {}),
    "blk.0.attn_sinks.weight": ({}, {"blk.0.attn_sinks.weight": ONES}),
    "token_embd.scale": ({}, {"token_embd.scale": ONES}),
    "I8": ({}, {"output_norm.weight": QuantizedTensor(Quant.I8, (160,), np.ones((1, 160), np.uint8))}),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_run_is_refused_by_name(tmp_path, name):
    path = edited(tmp_path / "m.gguf", "specimen:gemma2", *REFUSED[name])
    with pytest.raises(Unsupported, match=f"{name}.*--llama-cpp DIR"):
        wb.load(path)
    assert name in wb.inspect(path).problem
    diagnosis = wb.doctor(path)
    assert diagnosis.undecided and "a run of the model" in diagnosis.summary and name in repr(diagnosis)


@pytest.mark.parametrize(
    "tool",
    [wb.load, lambda path: wb.check(path, print), lambda path: wb.blame(path, [{"prompt": "a", "output": "b"}]),
     lambda path: wb.quants(path, [path], "All human beings")],
)  # fmt: skip
def test_the_refusal_of_an_architecture_names_what_works(tmp_path, tool):
    with pytest.raises(Unsupported, match=r"'novel' cannot be run.*--llama-cpp DIR.*check CHECKPOINT"):
        tool(edited(tmp_path / "m.gguf", keys={"general.architecture": "novel"}))


@pytest.mark.filterwarnings("error")
def test_keys_that_say_what_is_done_anyway(tmp_path, gemma2):
    keys = {"attention.causal": True, "expert_shared_feed_forward_length": 0, "logit_scale": 1.0, "vocab_size": 4096}
    path = edited(tmp_path / "m.gguf", keys={f"gemma2.{key}": value for key, value in keys.items()})
    assert torch.equal(wb.load(path, "cpu").logits(IDS), gemma2.logits(IDS))


def test_a_remark_is_ignored_aloud(tmp_path):
    with pytest.warns(UserWarning, match="gemma2.mood"):
        assert "1 ignored" in wb.load(edited(tmp_path / "m.gguf", keys={"gemma2.mood": 7})).load_report.summary


def with_type(path, kind):
    """A specimen whose final norm claims to be of another type."""
    data = edited(path).read_bytes()
    at = data.index(b"output_norm.weight") + len("output_norm.weight") + 4 + 8
    path.write_bytes(data[:at] + struct.pack("<I", kind) + data[at + 4 :])
    return path


@pytest.mark.parametrize(("kind", "name"), [(42, "Q2_0"), (43, "F8_E4M3"), (139, "type 139")])
def test_a_newer_type_is_listed_and_not_run(tmp_path, kind, name):
    inspection = wb.inspect(path := with_type(tmp_path / "m.gguf", kind))
    assert f"1 {name}" in inspection.summary and inspection.parameters == wb.inspect().parameters
    with pytest.raises(Unsupported, match=name):
        wb.load(path)
    diagnosis = wb.doctor(path)
    assert diagnosis.undecided and "the values of 1 of the tensors" in diagnosis.summary
    with pytest.raises(Unsupported, match="cannot be copied"):
        diagnosis.repair(tmp_path / "out.gguf")


@pytest.mark.parametrize(
    ("keys", "tensors", "subject"),
    [
        ({}, {}, None),
        ({"novel.block_count": 3}, {}, "novel.block_count"),
        ({"novel.block_count": 5}, {}, "novel.block_count"),
        ({"novel.embedding_length": 7}, {}, "novel.embedding_length"),
        ({}, {"blk.2.ffn_norm.weight": None}, "blk.2.ffn_norm.weight"),
        ({}, {"blk.1.ffn_up.weight": lambda w: w.T}, "blk.1.ffn_up.weight"),
    ],
)
def test_the_layers_of_an_unknown_architecture_are_held_against_one_another(tmp_path, keys, tensors, subject):
    keys = {"general.architecture": "novel", "novel.block_count": 4, "tokenizer.chat_template": None} | keys
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", keys=keys, tensors=tensors))
    assert [each.subject for each in diagnosis.findings if each.severity != "note"] == ([subject] if subject else [])
    assert "a run of the model" in diagnosis.summary and "--llama-cpp" in str(diagnosis)
