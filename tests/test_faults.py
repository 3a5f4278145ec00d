"""The catalogue: each fault starts where it says, and does what the real mistake does."""

import re

import checkpoints
import gguf
import numpy as np
import pytest
import torch
from support import ROOT, edited, random_blocks

import workbench as wb
from workbench.engine.parts import Parts
from workbench.faults.mistakes import nibble_order
from workbench.files.conventions import NIBBLES
from workbench.kernels.quantized import Quant

IDS = np.random.default_rng(0).integers(4096, size=48).tolist()
NEWER = ["mistral3", "phi3", "gpt-oss", "gemma4", "gemma4-experts", "qwen35moe", "deepseek-v3", "smollm3", "lfm2"]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder, cases = tmp_path_factory.mktemp("faults"), ["llama3", "qwen2", "qwen3moe", *NEWER]
    paths = [checkpoints.write(folder / case, case, checkpoints.random_model(case), Quant.Q4_0) for case in cases]
    return [wb.load(source, "reference") for source in ["specimen:gemma2", "specimen:gemma3", *paths]]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name, fault in wb.FAULTS.items() if fault.first_visible_at])
def test_a_fault_is_found_where_it_starts(models, name):
    fault = wb.FAULTS[name]
    ids = IDS[:24] if name == "longrope_always_long" else IDS
    applying = [model for model in models if not fault.why_not(model.parts)]
    assert applying
    for model in applying:
        found, expected = wb.compare(model, model.with_fault(name), ids), fault.first_visible_at
        if found.layer in model.config.recurrences.keys() - model.config.delta_nets.keys() and expected == "q":
            expected = "attn_heads"  # a convolution has no queries
        assert str(found.first_mismatch).rpartition(".")[2] == expected, model


def test_every_fault_is_described():
    assert all(fault.mistake and fault.symptom and fault.fix for fault in wb.FAULTS.values())
    rows = [line for line in (ROOT / "docs/faults.md").read_text().splitlines() if re.match(r"\| `\w", line)]
    assert [re.match(r"\| `(\w+)", row)[1] for row in rows] == list(wb.FAULTS)
    for row, fault in zip(rows, wb.FAULTS.values(), strict=True):
        assert fault.mistake in row.replace("\\|", "|") and (fault.report or "none cited") in row


def test_faults_stack_take_values_and_share_weights(gemma3):
    faulty = gemma3.with_fault("rope_base:500", "attention_scale:2").with_fault("norm_plus_one")
    assert faulty.config.rope.base == 500
    assert faulty.config.attention[0].scale == 2 * gemma3.config.attention[0].scale
    assert (
        faulty.decoder.layers[0].mixer.qkv.matrices[0].packed is gemma3.decoder.layers[0].mixer.qkv.matrices[0].packed
    )
    assert torch.equal(faulty.decoder.output_norm, gemma3.decoder.output_norm + 1)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("qk_norm_skipped", "cannot apply"),
        ("rope_base", "cannot apply"),
        ("rope_pairing:2", "no value"),
        ("attention_scale:x", "number"),
        ("attention_scale:0", "positive"),
    ],
)
def test_a_fault_that_cannot_be_made_says_why(gemma2, fault, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        gemma2.with_fault(fault)


def test_numeric_faults_equal_the_same_mistakes_in_transformers(tmp_path, monkeypatch):
    from transformers.models.gemma2 import modeling_gemma2

    source = checkpoints.random_model("gemma2")
    model = wb.load(checkpoints.write(tmp_path / "m.gguf", "gemma2", source), "reference")
    monkeypatch.setattr(modeling_gemma2, "repeat_kv", lambda heads, count: heads.repeat(1, count, 1, 1))
    for weight in source.parameters():
        weight.data += weight.ndim == 1
    faulty = model.with_fault("kv_heads_tiled", "norm_plus_one")
    assert (faulty.logits(IDS) - source(torch.tensor([IDS])).logits[0]).abs().max() < 1e-3


def test_nibble_order_reads_alternating(gemma2):
    blocks = random_blocks(Quant.Q4_0, 2, 32)
    misread = nibble_order(Parts(gemma2.config, {"w": blocks}, gemma2.tokenizer)).tensors["w"]
    right = gguf.dequantize(blocks.data, Quant.Q4_0)
    assert np.array_equal(misread.values(), np.stack([right[:, :16], right[:, 16:]], -1).reshape(2, 32))
    assert all(start + size <= gguf.GGML_QUANT_SIZES[quant][1] for quant, (start, size, _) in NIBBLES.items())


def test_faults_of_the_tokenizer(gemma2):
    ids = gemma2.encode("All")
    assert gemma2.with_fault("bos_missing").encode("All") == ids[1:]
    assert gemma2.with_fault("bos_doubled").encode("All", chat=True)[:3] == [2, 2, gemma2.encode("All", chat=True)[1]]
    assert gemma2.with_fault("space_prefix").encode("All") == gemma2.encode(" All")
    assert len(gemma2.with_fault("special_tokens_split").encode("<end_of_turn>")) > 4


def test_the_default_pre_tokenizer_cuts_numbers_otherwise(shared, tmp_path):
    vocabulary = wb.load_tokenizer(shared / "data/llama-cpp-vocab/ggml-vocab-gpt-2.gguf").vocabulary
    keys = {
        "model": "gpt2",
        "pre": "gpt-2",
        "tokens": vocabulary.tokens,
        "merges": vocabulary.merges,
        "token_type": None,
    }
    model = wb.load(edited(tmp_path / "m.gguf", keys={f"tokenizer.ggml.{key}": value for key, value in keys.items()}))
    assert model.with_fault("pre_tokenizer").encode("It's 2016") != model.encode("It's 2016")
