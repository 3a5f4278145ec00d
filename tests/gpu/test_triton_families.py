"""The newer families against transformers, on a GPU or under the interpreter."""

import numpy as np
import pytest
import torch
from triton_support import ON_GPU, runs_kernels

import workbench as wb

pytestmark = runs_kernels


def assert_parity(path, ids, expected, prefilled=0):
    """In one pass, and then token by token after so many."""
    model = wb.load(path, "triton")
    assert (model.logits(ids) - expected).abs().max() < 1e-3
    cache = model.decoder.new_cache(len(ids))
    if prefilled:
        model.decoder.prefill([(cache, ids[:prefilled])])
    stepped = torch.cat(list(map(model.decoder.stepper(cache), ids[prefilled:]))).cpu()
    assert (stepped - expected[prefilled:]).abs().max() < 1e-3


@pytest.mark.parametrize(
    "name", ["gemma4-experts", "gemma4-shared-kv", "gpt-oss", "mistral3", "phi3", "qwen35", "qwen35moe"]
)
def test_files_from_llama_cpps_converter(shared, name):
    expected = np.load(shared / f"cases/parity/{name}.npz")
    ids, logits = expected["ids"].tolist(), torch.from_numpy(expected["logits"])
    prefilled = 0 if ON_GPU else len(ids) - 6  # a step takes the interpreter up to 2 s
    assert_parity(shared / f"cases/parity/{name}.gguf", ids, logits, prefilled)


@pytest.mark.parametrize(
    "case",
    [
        "gemma4", "gemma4-experts", "gpt-oss", "mistral3", "phi3", "qwen35moe", "deepseek-v2", "deepseek-v3", "glm4moe",
        "granite", "lfm2", "minimax-m2", "qwen3next", "qwen3vl", "qwen3vlmoe", "smollm3",
    ],
)  # fmt: skip
def test_other_shapes(tmp_path, case):
    pytest.importorskip("transformers", "5", reason="needs the compare extra")
    import checkpoints

    source, ids = checkpoints.random_model(case), list(range(300, 313))
    assert_parity(checkpoints.write(tmp_path / "m.gguf", case, source), ids, source(torch.tensor([ids])).logits[0])
