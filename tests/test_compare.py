"""Comparisons between files, checkpoints and saved activations."""

import json
import re
import subprocess
import sys
from types import SimpleNamespace

import checkpoints
import numpy as np
import pytest
import safetensors.torch
import torch
from support import ROOT, edited, peer, run

import workbench as wb
from workbench.diagnostics.probes import probe
from workbench.files.container import open_gguf
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.runners.pretrained import open_checkpoint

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
        folder,
        edited(tmp_path / "m.gguf", path, tensors={"blk.1.attn_k.weight": QuantizedTensor.of(raw.numpy(), Quant.Q4_0)}),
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
    changed = QuantizedTensor.of(change(gemma2.parts.tensors[NAME].values()), Quant.Q8_0)
    comparison = wb.compare("specimen:gemma2", edited(tmp_path / "m.gguf", tensors={NAME: changed}), IDS)
    (found,) = (each.difference for each in comparison.weights if each.difference != "identical")
    assert found.startswith(difference)
    assert comparison.first_mismatch == (None if "noise" in difference else "blk.1.ffn_act")


def test_back_ends_agree_within_their_tolerance(specimen):
    comparison = wb.compare(specimen.on("reference"), specimen)
    assert comparison.ok and 0 < comparison.kl.mean() < 5 * comparison.logits.kl_of_rounding.mean()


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


@pytest.mark.parametrize("quant", [Quant.Q8_0, Quant.Q5_1, Quant.Q4_0], ids=lambda quant: quant.name)
def test_a_lora_that_was_never_merged(tmp_path, quant):
    source = checkpoints.random_model("qwen2")
    path = checkpoints.write(tmp_path / "m.gguf", "qwen2", source, quant)
    assert wb.compare(source, path, IDS).ok
    add_lora(source.model.layers[1].self_attn.q_proj.weight)
    comparison = wb.compare(source, path, IDS)
    (odd,) = (each for each in comparison.weights if not each.explained)
    assert not comparison.ok and odd.name == "blk.1.attn_q.weight"
    assert 0.4 < float(re.search(r"update of about ([\d.]+)%", odd.difference)[1]) < 2.5


def add_lora(weight, rank=16, size=0.01):
    update = torch.randn(len(weight), rank) @ torch.randn(rank, weight.shape[1])
    weight.data += update * (size * weight.norm() / update.norm())


def test_a_scale_tensor_is_part_of_its_matrix(llama, tmp_path):
    folder, path = llama
    raw = safetensors.torch.load_file(folder / "model.safetensors")["model.layers.1.mlp.up_proj.weight"].numpy()
    for scale, ok in (1 / 64, True), (1 / 32, False):
        tensors = {
            NAME: QuantizedTensor.of(raw * 64, Quant.Q4_0),
            "blk.1.ffn_up.scale": QuantizedTensor.of(np.array([scale])),
        }
        assert wb.compare(folder, edited(tmp_path / "m.gguf", path, tensors=tensors), IDS).ok == ok


def test_the_headline_gives_what_rounding_costs(llama):
    comparison = wb.compare(*llama, IDS)
    changed = 1 - comparison.logits.top_agreement
    assert (
        changed > 0.1 and f"No mismatch in 23 taps beyond rounding, which changes {changed:.0%}" in comparison.summary
    )


@pytest.mark.parametrize("name", ["blk.1.ffn_output", "layers.1.mlp", "blk.9.out", "Logits"])
def test_an_array_that_is_no_tap_is_no_pass(gemma2, name):
    trace = gemma2.on("reference").trace(IDS)
    saved = {"ids": IDS, "embed": trace["embed"], "mask": np.ones(len(IDS), int)}
    assert wb.compare("specimen:gemma2", saved).summary.startswith("No mismatch in 1 tap. Not checked: what follows")
    comparison = wb.compare("specimen:gemma2", saved | {name: trace["blk.1.ffn_out"]})
    assert comparison.undecided and not comparison.ok and name in comparison.summary


@pytest.mark.parametrize("taps", [["logits"], ["blk.3.out", "logits"], ["blk.0.attn_out", "blk.0.out"]])
def test_a_fault_does_not_pass_for_a_precision_that_nobody_stated(gemma2, taps):
    exact = gemma2.on("reference")
    healthy, faulty = (
        {"ids": IDS} | {tap: model.trace(IDS)[tap] for tap in taps}
        for model in (exact, exact.with_fault("attention_scale:1.01"))
    )
    assert wb.compare(exact, healthy).ok
    comparison = wb.compare(exact, faulty)
    assert comparison.undecided and "state the precision" in comparison.summary
    assert wb.compare(exact, faulty, precision="float32").first_mismatch == taps[0]
    assert wb.compare(exact, faulty, precision="int8").ok


def test_a_precision_that_the_taps_show_need_not_be_stated(gemma2):
    rounded = {"ids": IDS, **gemma2.trace(IDS)}  # as the first release saved it, with no word of int8
    assert wb.compare("specimen:gemma2", rounded).ok
    early = {tap: x.bfloat16() for tap, x in gemma2.on("reference").trace(IDS).items() if "out" in tap}
    assert wb.compare("specimen:gemma2", early, IDS).ok


def test_logits_of_a_few_tokens_of_the_vocabulary_are_no_pass(gemma2):
    exact = gemma2.on("reference")
    assert wb.compare(exact, {"logits": exact.logits(IDS)[:, :100]}, IDS).undecided


def test_a_text_in_a_file(tmp_path):
    (tmp_path / "notes.txt").write_text("All human beings are born free.\n")
    words = ["compare", "specimen:gemma2", "specimen:gemma2", "--json"]
    named, read = (run(*words, flag, "notes.txt", cwd=tmp_path) for flag in ("--text", "--text-file"))
    assert named.returncode == 2 and "--text-file" in named.stderr and read.stderr == ""
    assert len(json.loads(read.stdout)["logits"]["kl"]) == len(wb.load().encode("All human beings are born free."))


def test_slices_change_nothing(llama, monkeypatch):
    whole = wb.compare(*llama, IDS)
    monkeypatch.setattr("workbench.diagnostics.compare.pairing.SLICE_VALUES", 7 * 4096)
    sliced = wb.compare(*llama, IDS)
    assert sliced.kl == pytest.approx(whole.kl, abs=1e-4)
    assert sliced.logits.top_agreement == pytest.approx(whole.logits.top_agreement)
    assert sliced.table["error"].tolist() == pytest.approx(whole.table["error"].tolist(), rel=1e-4)


def test_what_cannot_fit_is_refused_before_it_runs(gemma2, monkeypatch):
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=500_000))
    monkeypatch.setattr("workbench.engine.decoder.Decoder.extend", None)
    for work in gemma2.trace, gemma2.logits, lambda ids: wb.compare(gemma2, gemma2, ids):
        with pytest.raises(wb.WorkbenchError, match=r"40 tokens would take .* Shorten the text to \d+ tokens"):
            work(IDS)


@pytest.mark.benchmark
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(
    ("work", "most"), [("model.trace(ids)", 1.2), ("wb.compare(model, model.on('reference'), ids)", 0.5)]
)
def test_megabytes_a_token_at_gemmas_vocabulary(tmp_path, work, most):
    rows = open_gguf("specimen:gemma2").tensors["token_embd.weight"].take(np.arange(256000) % 4096)
    path = edited(tmp_path / "m.gguf", tensors={"token_embd.weight": rows})
    code = f"import sys, workbench as wb; model, ids = wb.load(sys.argv[1]), [5] * int(sys.argv[2]); {work}; "
    code += "print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    few, many = (int(subprocess.check_output([sys.executable, "-c", code, path, str(n)])) for n in (512, 768))
    assert (many - few) / 256 / 1000 < most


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
    with pytest.raises(wb.WorkbenchError, match="are different models"):
        wb.compare(gemma2, gemma3)


@pytest.mark.parametrize("way", [1, -1])
def test_two_models_with_other_vocabularies_are_called_different(shared, gemma2, way):
    other = shared / "cases/parity/gemma3.gguf"
    for side in gemma2, gemma2.trace("All human beings"):
        with pytest.raises(wb.WorkbenchError, match="different models"):
            wb.compare(*[side, other][::way])


def test_a_comparison_names_its_back_ends(gemma2):
    assert wb.compare("specimen:gemma2", gemma2, "All").backend == "reference and cpu"


@pytest.mark.benchmark
def test_smollm_against_its_checkpoint():
    assert wb.compare(peer("models/smol"), peer("models/smol-Q4_K_M.gguf")).ok


@pytest.mark.benchmark
def test_a_lora_on_smollm():
    source = open_checkpoint(str(peer("models/smol")))
    for layer in source.model.layers:
        add_lora(layer.self_attn.v_proj.weight)
    comparison = wb.compare(source, peer("models/smol-Q4_K_M.gguf"), "The capital of France is")
    assert {each.name for each in comparison.weights if not each.explained} == {
        f"blk.{n}.attn_v.weight" for n in range(30)
    }


@pytest.mark.parametrize("tensor", ["blk.2.ffn_down.weight", "blk.3.attn_output.weight"])
def test_a_fast_back_end_hides_nothing_that_the_reference_finds(gemma2, tmp_path, tensor):
    slightly = wb.Fault("slightly", "", lambda parts: parts.map_values(tensor, lambda w: 1.02 * w))
    gemma2.on("reference").with_fault(slightly).trace(probe("rights")).save(tmp_path / "b.npz")
    expected = wb.compare("specimen:gemma2", tmp_path / "b.npz")
    assert expected.first_mismatch.startswith(tensor[:6])
    assert wb.compare(gemma2, tmp_path / "b.npz").summary == expected.summary
    assert wb.compare(tmp_path / "b.npz", gemma2).first_mismatch == expected.first_mismatch


@pytest.mark.parametrize("context", [16, 256])
def test_the_default_text_fits_a_short_context(tmp_path, context):
    path = edited(tmp_path / "m.gguf", keys={"gemma2.context_length": context})
    comparison = wb.compare(path, wb.load(path, "reference").with_fault("activation_swapped"))
    assert comparison.first_mismatch == "blk.0.ffn_act" and context // 2 < len(comparison.kl) <= context


@pytest.mark.parametrize(("name", "start"), [("qwen35", "leading space"), ("gemma4-shared-kv", "BOS")])
def test_what_starts_a_text_is_a_convention_whoever_runs_the_file(shared, name, start):
    found = wb.compare(shared / "cases/converter-bugs" / name, shared / f"cases/parity/{name}.gguf")
    assert found.ok and f"whether a {start} belongs" in found.summary


def test_a_tap_that_alone_is_wrong_may_have_been_saved_wrongly(gemma2):
    exact = gemma2.on("reference")
    trace = dict(exact.trace(IDS)) | {"ids": IDS, "precision": "float32"}
    assert "saved from the wrong place" in repr(wb.compare(exact, trace | {"blk.3.out": trace["output_norm"]}))
    assert "saved from the wrong place" not in repr(wb.compare(exact.with_fault("rope_pairing"), trace))
