"""Stand-ins with each publisher's oddities, around the real Gemma vocabularies."""

import os

import numpy as np
import pytest
import sentencepiece
import torch
from support import edited
from vocabularies import TEXTS, sentencepiece_keys

import workbench as wb
from workbench.files.container import open_gguf
from workbench.kernels.quantized import Quant, QuantizedTensor

KEY = "tokenizer.ggml."
VISION = {
    "v.blk.0.attn_q.weight": QuantizedTensor.of(np.ones((4, 32))),
    "mm.mm_soft_emb_norm.weight": QuantizedTensor.of(np.ones(32)),
}
NO_ROPE = dict.fromkeys(["gemma3.rope.freq_base", "gemma3.rope.scaling.type", "gemma3.rope.scaling.factor"])
NO_TEMPLATE = {"tokenizer.chat_template": None, "general.name": None}
# name: specimen, whether llama.cpp's converter made it, keys, extra tokens, extra rows, what the load report must name
PUBLISHERS = {
    "bartowski": (
        "gemma2",
        True,
        {"general.tags": ["text"], "quantize.imatrix.chunks_count": 128},
        0,
        0,
        ["rope.freq_base"],
    ),
    "unsloth": ("gemma3", True, NO_TEMPLATE | {KEY + "eos_token_id": 106}, 64, 64, ["chat_template"]),
    "google-qat": (
        "gemma3",
        False,
        {"gemma3.vision.block_count": 27, "general.name": None},
        0,
        0,
        ["add_space_prefix", "<start_of_turn>"],
    ),
    "ollama-4b": (
        "gemma3",
        False,
        NO_ROPE
        | NO_TEMPLATE
        | {"gemma3.attention.layer_norm_rms_epsilon": None, "gemma3.context_length": 131072, KEY + "merges": ["a b"]},
        1,
        0,
        ["epsilon", "rope.freq_base", "rope.scaling.factor", "token count", "v.blk.0.attn_q.weight"],
    ),
    "ollama-1b": (
        "gemma3",
        False,
        {
            "gemma3.rope.freq_base": None,
            "gemma3.rope.global.freq_base": 1e6,
            "gemma3.rope.local.freq_base": 1e4,
            "gemma3.final_logit_softcapping": 30.0,
        },
        1,
        0,
        ["final_logit_softcapping", "token count"],
    ),
    "early-gemma2": (
        "gemma2",
        False,
        NO_TEMPLATE | {"gemma2.attn_logit_softcapping": None, "gemma2.final_logit_softcapping": None},
        0,
        128,
        ["attn_logit_softcapping", "add_bos_token", "<end_of_turn>", "token count"],
    ),
}


@pytest.mark.parametrize("publisher", PUBLISHERS)
@pytest.mark.slow
def test_stand_in_runs_as_its_source(shared, tmp_path, publisher):
    family, converter, oddities, more_tokens, more_rows, reported = PUBLISHERS[publisher]
    name = "tokenizer.model" if family == "gemma2" else "gemma3.spiece.model"
    source = sentencepiece.SentencePieceProcessor(model_file=str(shared / "data/gemma-tokenizers" / name))
    keys, original = sentencepiece_keys(source, converter=converter), wb.load(f"specimen:{family}", "reference")
    keys[KEY + "tokens"] += [f"[PAD{n}]" for n in range(more_tokens)]
    keys |= {KEY + key: np.pad(keys[KEY + key], (0, more_tokens), "edge") for key in ("scores", "token_type")}
    keys = {key: None for key in original.file.metadata if key.startswith(KEY)} | keys | oddities
    rows = original.file.tensors["token_embd.weight"].take(np.arange(source.get_piece_size() + more_rows) % 4096)
    tensors = {"token_embd.weight": rows} | (VISION if publisher == "ollama-4b" else {})
    model = wb.load(edited(tmp_path / "sha256-0123", f"specimen:{family}", keys, tensors), "reference")

    for text in TEXTS:
        assert model.tokenizer.encode(text) == [2, *source.encode(text)], text
    assert model.encode("Hi", chat=True) == [
        2,
        *source.encode("<start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"),
    ]
    assert model.tokenizer.stop_ids == {1, source.piece_to_id("<end_of_turn>")}
    ids = list(range(300, 340))
    assert torch.allclose(model.logits(ids)[:, :4096], original.logits(ids), atol=1e-4)
    table = model.load_report.table
    noted = " ".join(table[~table["origin"].isin(["read", "used"])]["name"])
    assert [name for name in reported if name not in noted] == []


def test_an_early_gemma_1(shared, tmp_path):
    source, gone = shared / "cases/parity/gemma.gguf", ["pre", "add_space_prefix", "add_bos_token"]
    early = wb.load(edited(tmp_path / "m.gguf", source, {KEY + key: None for key in gone}))
    assert early.encode("the cat sat") == wb.load(source).encode("the cat sat")


def test_a_float16_embedding(tmp_path, gemma3):
    embedding = QuantizedTensor.of(open_gguf("specimen:gemma3").tensors["token_embd.weight"].values(), Quant.F16)
    model = wb.load(edited(tmp_path / "m.gguf", "specimen:gemma3", tensors={"token_embd.weight": embedding}))
    assert model.generate("All human beings are", 12).text == gemma3.generate("All human beings are", 12).text


@pytest.mark.slow
@pytest.mark.skipif(
    not os.environ.get("WORKBENCH_TEST_DOWNLOAD"), reason="set WORKBENCH_TEST_DOWNLOAD=1 to fetch 1.7 GB"
)
def test_a_published_gemma():
    source, question = "bartowski/gemma-2-2b-it-GGUF:Q4_K_M", "What is the capital of France? Answer in a sentence."
    assert len(wb.inspect(source).norms) == 105
    model = wb.load(source)
    answer = model.generate(question, chat=True).text
    assert "Paris" in answer and not wb.judge(answer, question).gibberish
    assert wb.judge(model.with_fault("norm_plus_one").generate(question, chat=True).text, question).gibberish
