"""Comparisons between files, checkpoints and saved activations."""

import re

import checkpoints
import numpy as np
import pytest
import safetensors.torch
import torch
from support import ROOT, edited, peer

import workbench as wb
from workbench.kernels.blocks import Blocks, Quant

IDS = np.random.default_rng(0).integers(4096, size=40).tolist()
NAME = "blk.1.ffn_up.weight"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A checkpoint's folder, and its Q4_0 file."""
    folder, source = tmp_path_factory.mktemp("llama"), checkpoints.random_model("llama3")
    source.save_pretrained(folder)
    return folder, checkpoints.write(folder / "m.gguf", "llama3", source, Quant.Q4_0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_quantization_is_no_mismatch_and_hides_no_fault(llama, backend):
    folder, model = llama[0], wb.load(llama[1], backend)
    healthy = wb.compare(folder, model)
    assert healthy.ok and healthy.table["error"].max() > 0.1
    assert {each.difference for each in healthy.weights} == {"identical", "quantization noise"}
    assert wb.compare(folder, model.with_fault("attention_scale:1.1")).first_mismatch == "blk.0.attn_heads"
    assert wb.compare(model.with_fault("activation_swapped"), folder).first_mismatch == "blk.0.ffn_act"


def test_rows_left_in_the_checkpoints_order_are_wrong(llama, tmp_path):
    folder, path = llama
    raw = safetensors.torch.load_file(folder / "model.safetensors")["model.layers.1.self_attn.k_proj.weight"]
    comparison = wb.compare(
        folder, edited(tmp_path / "m.gguf", path, tensors={"blk.1.attn_k.weight": Blocks.of(raw.numpy(), Quant.Q4_0)})
    )
    assert comparison.first_mismatch == "blk.1.k"
    assert [(w.name, w.difference) for w in comparison.weights if not w.explained] == [
        ("blk.1.attn_k.weight", "row order")
    ]


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        (lambda w: w, "quantization noise"),
        (lambda w: w + 0.5, "constant offset of +0.5"),
        (lambda w: w * 1.2, "scale of 1.2"),
        (lambda w: w[::-1], "row order"),
        (lambda w: w * (np.arange(len(w)) != 5)[:, None], "other values in 1 row"),
        (lambda w: w[:, ::-1], "other values"),
    ],
)
def test_how_a_tensor_differs(tmp_path, gemma2, change, difference):
    changed = Blocks.of(change(gemma2.parts.tensors[NAME].values()), Quant.Q8_0)
    comparison = wb.compare("specimen:gemma2", edited(tmp_path / "m.gguf", tensors={NAME: changed}), IDS)
    (found,) = (each.difference for each in comparison.weights if each.difference != "identical")
    assert found.startswith(difference)
    assert comparison.first_mismatch == (None if "noise" in difference else "blk.1.ffn_act")


def test_back_ends_agree_within_their_floor(specimen):
    comparison = wb.compare(specimen.on("reference"), specimen)
    assert comparison.ok and 0 < comparison.kl.mean() < 5 * comparison.logits.kl_floor.mean()


def test_kl_and_agreement(gemma2):
    faulty = gemma2.with_fault("rope_pairing")
    a, b, comparison = gemma2.logits(IDS), faulty.logits(IDS), wb.compare(gemma2, faulty, IDS)
    expected = torch.distributions.kl_divergence(*(torch.distributions.Categorical(logits=x.double()) for x in (a, b)))
    assert comparison.kl == pytest.approx(expected.numpy(), rel=1e-2, abs=0.02)
    assert comparison.logits.top_agreement == pytest.approx((a.argmax(1) == b.argmax(1)).float().mean())


def test_the_first_token_that_differs(gemma2):
    comparison = wb.compare(gemma2, gemma2.with_fault("bos_doubled"))
    assert (comparison.ok, comparison.tokenizers.position, comparison.tokenizers.b) == (False, 1, 2)


@pytest.mark.parametrize(("fault", "tap"), [((), None), (("activation_swapped",), "blk.0.ffn_act")])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_saved_activations(tmp_path, gemma2, fault, tap, backend):
    trace = gemma2.on(backend).with_fault(*fault).trace(IDS)
    trace.save(tmp_path / "t.npz")
    batched = {name: x[None].bfloat16() for name, x in trace.items()}
    safetensors.torch.save_file(batched, tmp_path / "t.safetensors")
    assert wb.compare("specimen:gemma2", tmp_path / "t.npz").first_mismatch == tap
    assert wb.compare(tmp_path / "t.safetensors", "specimen:gemma2", IDS).first_mismatch == tap
    assert wb.compare(gemma2.trace(IDS), tmp_path / "t.safetensors", precision="int8").first_mismatch == tap


def test_a_trace_of_format_1_opens(tmp_path, gemma2):
    np.savez(tmp_path / "t.npz", format_version=1, ids=IDS, embed=gemma2.trace(IDS)["embed"].numpy())
    assert wb.compare(gemma2, tmp_path / "t.npz").ok


def test_the_recipe_in_the_docs(llama, tmp_path, monkeypatch):
    (recipe,) = (
        code
        for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/compare.md").read_text(), re.S)
        if "hook" in code
    )
    monkeypatch.chdir(tmp_path)
    exec(recipe, {"model": checkpoints.random_model("llama3"), "ids": torch.tensor([IDS])})
    comparison = wb.compare(llama[1], "mine.npz")
    assert comparison.ok and len(comparison.taps) == 9


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"hidden": np.zeros((3, 160))}, "no taps"),
        ({"embed": np.zeros((3, 160))}, "named ids"),
        ({"embed": np.zeros((3, 99)), "ids": [1, 2, 3]}, r"\[3, 99\]"),
        ({"embed": np.array([{}]), "ids": [1]}, "Cannot read"),
        ({"embed": np.zeros((1, 160)), "ids": [1], "format_version": 2}, "later release"),
    ],
)
def test_bad_activations(tmp_path, gemma2, arrays, cause):
    np.savez(tmp_path / "t.npz", **arrays)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.compare(gemma2, tmp_path / "t.npz")


def test_two_different_models(gemma2, gemma3):
    with pytest.raises(wb.WorkbenchError, match="same model"):
        wb.compare(gemma2, gemma3)


@pytest.mark.slow
def test_smollm_against_its_checkpoint():
    assert wb.compare(peer("models/smol"), peer("models/smol-Q4_K_M.gguf")).ok
