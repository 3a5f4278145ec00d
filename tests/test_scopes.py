"""Scopes and families of faults, against the same mistakes made in transformers."""

import checkpoints
import numpy as np
import pytest
import torch
import transformers as hf
from support import edited

import workbench as wb
from workbench.kernels.quantized import Quant, QuantizedTensor

IDS = np.random.default_rng(0).integers(4096, size=300).tolist()
PROMPT = IDS[:9]


@pytest.fixture
def pair(tmp_path):
    source = checkpoints.random_model("llama3")
    return source, wb.load(checkpoints.write(tmp_path / "m.gguf", "llama3", source), "cpu")


@torch.no_grad()
def greedy(source, before_decoding=lambda: None, offset=0):
    cache, ids = hf.DynamicCache(), []
    logits = source(torch.tensor([PROMPT]), cache=cache).logits
    before_decoding()
    for position in range(len(PROMPT), len(PROMPT) + 8):
        ids.append(int(logits[0, -1].argmax()))
        at = torch.tensor([[position + offset]])
        logits = source(torch.tensor([ids[-1:]]), cache=cache, position_ids=at).logits
    return ids


def both_ways(model, expected):
    assert model.generate(PROMPT, 8).ids == model.generate_many([PROMPT, IDS[:3]], 8)[0].ids == expected


def swap(layers):
    for layer in layers:
        layer.mlp.gate_proj, layer.mlp.up_proj = layer.mlp.up_proj, layer.mlp.gate_proj


def close(model, source, ids=IDS[:24], **options):
    return (model.logits(ids) - source(torch.tensor([ids]), **options).logits[0]).abs().max() < 1e-3


def test_decode_and_prefill(pair):
    source, model = pair
    healthy, flip = greedy(source), lambda: swap(source.model.layers)
    in_decode, in_prefill = greedy(source, flip), greedy(source, flip)
    assert healthy[0] == in_decode[0] and len({tuple(ids) for ids in (healthy, in_decode, in_prefill)}) == 3
    both_ways(model.with_fault("gate_up_swapped@decode"), in_decode)
    both_ways(model.with_fault("gate_up_swapped@prefill"), in_prefill)
    both_ways(model.with_fault("gate_up_swapped@decode", "gate_up_swapped"), in_prefill)


@pytest.mark.parametrize(("value", "offset"), [("5", 5), ("-3", -3), ("prompt", 9), ("-prompt", -9)])
def test_position_offset(pair, value, offset):
    source, model = pair
    assert greedy(source, offset=offset) != greedy(source)
    both_ways(model.with_fault(f"position_offset:{value}"), greedy(source, offset=offset))


def test_one_layer(pair):
    source, model = pair
    layer = source.model.layers[1]
    layer.mlp.act_fn, layer.self_attn.scaling = torch.nn.GELU("tanh"), 2 * layer.self_attn.scaling
    layer.input_layernorm.variance_epsilon = layer.post_attention_layernorm.variance_epsilon = 0.1
    swap([source.model.layers[0]])
    faults = ["activation_swapped@blk.1", "attention_scale:2@blk.1", "norm_epsilon:0.1@blk.1", "gate_up_swapped@blk.0"]
    assert close(model.with_fault(*faults), source) and not close(model.with_fault(*faults[1:]), source)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_missing_mask_spans_a_long_prompt(tmp_path, backend):
    source = checkpoints.random_model("llama3")
    path = checkpoints.write(tmp_path / "m.gguf", "llama3", source)
    model = wb.load(edited(tmp_path / "long.gguf", path, {"llama.context_length": 512}), backend)
    assert close(model.with_fault("causal_mask_missing"), source, IDS, attention_mask=torch.zeros(1, 1, 300, 300))


def test_matrices_that_are_misread(pair):
    source, model = pair
    for name, weight in source.model.layers.named_parameters():
        if name.split(".")[-2] in ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"):
            weight.data = weight.data.chunk(2)[0].repeat(2, 1)
    assert close(model.with_fault("shard_repeated:2"), source)
    name = "blk.0.ffn_down.weight"
    right, misread = (m.tensors[name].values() for m in (model, model.with_fault("weights_transposed")))
    assert np.allclose(misread, right.ravel().reshape(right.shape, order="F"), atol=1e-3)


def test_one_type(tmp_path, gemma2):
    name = "blk.1.ffn_up.weight"
    model = wb.load(
        edited(tmp_path / "m.gguf", tensors={name: QuantizedTensor.of(gemma2.tensors[name].values(), Quant.Q5_0)})
    )
    faulty = model.with_fault("nibble_order@Q5_0")
    assert [each for each, tensor in faulty.tensors.items() if tensor is not model.tensors[each]] == [name]


def test_the_repetition_penalty_is_that_of_transformers(pair):
    source, model = pair
    prompt = PROMPT + model.generate(PROMPT, 6).ids + PROMPT
    made = source.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False, repetition_penalty=3.0)
    assert model.with_fault("repetition_penalty:3").generate(prompt, 24).ids == made[0, len(prompt) :].tolist()
    assert model.generate(prompt, 24).ids != made[0, len(prompt) :].tolist()


def test_faults_of_the_text(gemma2):
    ids, text = gemma2.encode("Aé"), "Everyone has the right to recognition"
    scopes = {"": "A\ufffd\ufffd", "@latin1": "AÃ©", "@dropped": "A"}
    assert {s: gemma2.with_fault(f"detokenizer_bytes{s}").tokenizer.decode(ids) for s in scopes} == scopes
    assert gemma2.with_fault("template_not_applied").encode(text, chat=True) == gemma2.encode(text)
    assert gemma2.with_fault("template_on_raw_text").encode(text) == gemma2.encode(text, chat=True)
    unranked = gemma2.with_fault("merges_unranked").encode(text)
    assert unranked != gemma2.encode(text) and gemma2.tokenizer.decode(unranked) == text


@pytest.mark.parametrize("fault", ["final_softcap_missing", "sliding_window_ignored", "rope_pairing"])
def test_a_trace_shows_a_fault_of_decoding(gemma2, fault):
    faulty = gemma2.with_fault(f"{fault}@decode")
    assert torch.allclose(faulty.logits(IDS[:150]), gemma2.logits(IDS[:150]), atol=1e-3)
    assert wb.compare(gemma2, faulty, IDS[:150]).first_mismatch.endswith(wb.FAULTS[fault].first_visible_at)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("rope_pairing@blk.99", "no scope 'blk.99'.*decode, prefill.*blk.0 to"),
        ("rope_pairing@", "no scope"),
        ("nibble_order@Q2_K", "no scope"),
        ("rope_pairing@Q4_0", "changes nothing"),
        ("embedding_not_loaded@blk.0", "changes nothing"),
        ("bos_missing@decode", "in the tokenizer"),
        ("position_offset@prefill", "only happen in decode"),
        ("position_offset:1.5", "whole number"),
        ("position_offset:soon", "number or prompt"),
        ("shard_repeated:7", "cannot be shared"),
    ],
)
def test_a_scope_or_value_that_cannot_be_says_why(gemma2, fault, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        gemma2.with_fault(fault)
