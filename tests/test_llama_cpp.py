"""A checkpoint against a real build of llama.cpp."""

import json
import shutil
import subprocess

import builds
import numpy as np
import pytest
import transformers as hf
from checkpoints import random_model, write
from gguf import GGMLQuantizationType as Quant
from support import edited, peer, run

import workbench as wb

pytestmark = pytest.mark.slow
CULPRITS = {
    "bug-0.gguf": ("granite.attention.scale", "0.353553, where the config has attention_multiplier = 0.2"),
    "bug-1.gguf": ("blk.2.attn_k.weight", "equal: model.layers.2.self_attn.k_proj.weight; but blk."),
    "bug-2.gguf": ("blk.1.post_attention_norm.weight", "equal: model.layers.1.post_feedforward_layernorm.weight"),
    "bug-3.gguf": ("blk.3.shortconv.conv.weight", "reordered: model.layers.3.conv.conv.weight"),
    "bug-4.gguf": ("blk.0.attn_norm.weight", "+1: model.layers.0.input_layernorm.weight"),
    "bug-5.gguf": ("blk.1.ssm_a", ""),
}
SMOL_BUGS = {
    "blk.17.attn_k.weight": (17, lambda w: w.reshape(3, 32, 2, -1).swapaxes(1, 2).reshape(w.shape)),
    "blk.28.ffn_norm.weight": (28, lambda w: 1.02 * w),
    "llama.attention.layer_norm_rms_epsilon": (0, 1e-6),
}


def native():
    return peer("native/bin/libllama.so").parents[1]


def conda():
    return peer("llama/lib/libllama.so").parents[1]


def build_for(checkpoint):
    """conda-forge's build is too old for the tensors of this Qwen3.5."""
    return native() if checkpoint == "qwen35" else conda()


@pytest.fixture
def tiny(tmp_path):
    """A checkpoint that is loaded already, and its GGUF."""
    model = random_model("qwen3-yarn")
    return model, write(tmp_path / "m.gguf", "qwen3-yarn", model)


@pytest.mark.parametrize("name", CULPRITS)
def test_a_converters_bug_is_placed_and_named(shared, name):
    cases = shared / "cases/converter-bugs"
    answer = json.loads((cases / "answers.json").read_text())[name]
    found = wb.compare(cases / answer["checkpoint"], wb.llama_cpp(cases / name, build=build_for(answer["checkpoint"])))
    assert (found.ok, found.layer, found.suspects[0]) == (False, answer["layer"], CULPRITS[name][0])
    assert found.evidence[0].evidence.startswith(CULPRITS[name][1])
    assert found.first_differing.mismatch and not found.last_agreeing.mismatch


@pytest.mark.parametrize("name", ["granite", "olmo2", "lfm2", "gemma4-shared-kv", "qwen35"])
def test_a_healthy_file_passes(shared, name):
    (file,) = shared.glob(f"cases/*/{name}.gguf")
    found = wb.compare(shared / "cases/converter-bugs" / name, wb.llama_cpp(file, build=build_for(name)))
    assert (found.ok, found.layer, found.suspects, found.taps[-1].tap) == (True, None, [], "logits")


@pytest.mark.benchmark
@pytest.mark.parametrize("build", [native, conda])
@pytest.mark.parametrize("culprit", SMOL_BUGS)
def test_a_bug_in_a_published_model(tmp_path, culprit, build):
    layer, change = SMOL_BUGS[culprit]
    changes = {"tensors" if layer else "keys": {culprit: change}}
    file = edited(tmp_path / "m.gguf", peer("models/smol-f16.gguf"), **changes)
    found = wb.compare(peer("models/smol"), wb.llama_cpp(file, build=build()))
    file.unlink()
    assert (found.ok, found.layer, found.suspects[0]) == (False, layer, culprit)


@pytest.mark.benchmark
@pytest.mark.parametrize(("quant", "ok"), [("f16", True), ("Q8_0", True), ("Q4_K_M", False)])
def test_a_published_model_is_not_accused_of_its_quantization(quant, ok):
    found = wb.compare(peer("models/smol"), wb.llama_cpp(peer(f"models/smol-{quant}.gguf"), build=conda()))
    assert (found.ok, found.undecided, found.layer) == (ok, not ok, None)
    assert ("--outtype f16" in str(found)) == (quant != "f16") and "the token ids" in found.checked


def test_another_pre_tokenizer_fails(tmp_path):
    file = edited(tmp_path / "m.gguf", peer("models/smol-Q8_0.gguf"), keys={"tokenizer.ggml.pre": "llama-bpe"})
    found = wb.compare(peer("models/smol"), wb.llama_cpp(file, build=conda()), text="Hello")
    assert (found.ok, found.layer) == (False, None) and "the tokenizers diverge" in found.summary


def test_bugs_in_the_graphs_code(tmp_path, monkeypatch):
    planted = lambda name: f'getenv("{name}")'  # noqa: E731
    build = builds.with_edits(
        tmp_path,
        ("LLM_FFN_SILU, LLM_FFN_PAR", f"il == 5 && {planted('GELU')} ? LLM_FFN_GELU : LLM_FFN_SILU, LLM_FFN_PAR"),
        ("kq_scale, il)", f"kq_scale * (il == 9 && n_tokens == 1 && {planted('DECODE')} ? 1.1f : 1), il)"),
    )
    sides = peer("models/smol"), wb.llama_cpp(peer("models/smol-f16.gguf"), build=build)
    monkeypatch.setenv("GELU", "1")
    found = wb.compare(*sides)
    assert (found.layer, found.first_differing.operation) == (5, "GEGLU")
    assert all(each.evidence.startswith(("equal", "reordered")) for each in found.evidence if "blk." in each.name)
    monkeypatch.delenv("GELU")
    monkeypatch.setenv("DECODE", "1")
    found = wb.compare(*sides)
    assert found.layer == 9 and "only with the build's defaults" in found.summary
    assert found.inside.where[0] == "positions 41 to 42 of 43"


def test_a_static_build(tmp_path, tiny):
    assert wb.compare(tiny[0], wb.llama_cpp(tiny[1], build=builds.static(tmp_path / "llama"))).ok


@pytest.mark.parametrize("case", ["gemma3", "qwen3moe", "gpt-oss"])
def test_rounding_and_experts_raise_no_alarm(tmp_path, case):
    model = random_model(case)
    file = write(tmp_path / "m.gguf", case, model, Quant.Q8_0)
    found = wb.compare(wb.llama_cpp(file, build=conda()), model, text=list(range(5, 70)))
    assert found.layer is None and not found.first_differing, found


def test_the_model_is_left_as_it_was(tiny):
    model, file = tiny
    assert wb.compare(model.train(), wb.llama_cpp(file, build=conda()), text=[5]).ok
    assert model.training and not any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_a_text_of_one_token_over_and_over(tiny):
    assert wb.compare(tiny[0], wb.llama_cpp(tiny[1], build=conda()), text=[7] * 13).ok


def test_a_row_that_the_text_does_not_use(tmp_path, tiny):
    spoil = lambda w: w * (np.arange(len(w)) != 4000)[:, None]  # noqa: E731
    file = edited(tmp_path / "bad.gguf", tiny[1], tensors={"token_embd.weight": spoil})
    found = wb.compare(tiny[0], wb.llama_cpp(file, build=conda()), text=list(range(20)))
    assert not found.ok and found.evidence[0].evidence == "differs from the checkpoint in rows 4000"


@pytest.mark.parametrize(
    ("tensors", "layer", "evidence"),
    [
        ({"output.weight": None}, None, "missing"),
        ({"blk.1.ffn_up.weight": lambda w: w * np.nan}, 1, "no partner"),
        ({"token_embd.weight": lambda w: 8 * w}, 0, "scaled by 8"),
        ({"output_norm.weight": lambda w: w + 1}, None, "+1"),
    ],
)
def test_faults_anywhere(tmp_path, tiny, tensors, layer, evidence):
    found = wb.compare(tiny[0], wb.llama_cpp(edited(tmp_path / "bad.gguf", tiny[1], tensors=tensors), build=conda()))
    assert (found.ok, found.layer, found.suspects[:1]) == (False, layer, list(tensors))
    assert found.evidence[0].evidence.startswith(evidence) and found.plot() and found.plot_inside()


def test_a_window_beyond_the_text_is_no_pass_if_it_differs(tmp_path):
    model = random_model("gemma2")
    for layer in model.model.layers:
        layer.self_attn.sliding_window = model.config.sliding_window = 512
    good = write(tmp_path / "m.gguf", "gemma2", model)
    for window in 512, 1024:
        file = edited(tmp_path / f"{window}.gguf", good, keys={"gemma2.attention.sliding_window": window})
        found = wb.compare(model, wb.llama_cpp(file, build=conda()))
        assert (found.ok, found.undecided) == (window == 512, window != 512) and "sliding window" in found.summary


@pytest.mark.parametrize("build", [native, conda])
def test_against_our_engine_and_another_build(tmp_path, tiny, build):
    good = tiny[1]
    bad = edited(tmp_path / "bad.gguf", good, tensors={"blk.1.ffn_down.weight": lambda w: -w})
    for reference in good, wb.llama_cpp(good, build=conda()):
        assert wb.compare(reference, wb.llama_cpp(good, build=build())).ok
        assert wb.compare(reference, wb.llama_cpp(bad, build=build())).layer == 1


def test_what_llama_cpp_cannot_run_is_a_message(tmp_path, tiny):
    model, file = tiny
    for changes, words in [
        ({"keys": {"general.architecture": "novel"}}, "lacks the architecture 'novel'.*branch"),
        ({"tensors": {"blk.1.ffn_up.weight": None}}, "failed on bad.gguf. Its log ends: .*blk.1.ffn_up.weight"),
        ({"keys": {"qwen3.rope.dimension_count": 7}}, "(crashed|failed).* on bad.gguf. Its log ends: .*(ASSERT|n_rot)"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.compare(model, wb.llama_cpp(edited(tmp_path / "bad.gguf", file, **changes), build=conda()))


def test_the_program_is_compiled_once_for_each_set_of_headers(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (tmp_path / "p/include").mkdir(parents=True)
    (tmp_path / "p/lib").symlink_to(conda() / "lib")
    for header in [*conda().glob("include/gg*.h"), conda() / "include/llama.h"]:
        shutil.copy(header, tmp_path / "p/include")
    wb.llama_cpp("specimen:gemma2", build=tmp_path / "p")
    monkeypatch.setenv("CC", "no-such-cc")
    wb.llama_cpp("specimen:gemma2", build=tmp_path / "p")
    (tmp_path / "p/include/llama.h").write_text("#error changed\n")
    with pytest.raises(wb.WorkbenchError, match="No C compiler"):
        wb.llama_cpp("specimen:gemma2", build=tmp_path / "p")
    monkeypatch.delenv("CC")
    with pytest.raises(wb.WorkbenchError, match=r"Cannot compile against.*Build it again"):
        wb.llama_cpp("specimen:gemma2", build=tmp_path / "p")


def test_the_command(shared):
    cases = shared / "cases/converter-bugs"
    done = run("compare", cases / "bug-3.gguf", cases / "lfm2", "--llama-cpp", conda(), "--json")
    found = json.loads(done.stdout)
    assert (done.returncode, found["layer"], found["suspects"][0]) == (1, 3, "blk.3.shortconv.conv.weight")


def tool(name, *words, **options):
    merged = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    return subprocess.run([peer(f"llama/bin/llama-{name}"), *map(str, words)], check=True, **merged, **options).stdout


@pytest.mark.benchmark
def test_what_the_real_tools_write(tmp_path):
    good, text = peer("models/smol-f16.gguf"), "The capital of France is Paris, and of Italy, Rome. "
    layer, change = SMOL_BUGS["blk.17.attn_k.weight"]
    bad = edited(tmp_path / "bad.gguf", good, tensors={"blk.17.attn_k.weight": change})
    model = hf.AutoModelForCausalLM.from_pretrained(peer("models/smol"), dtype="float32")
    (tmp_path / "text").write_text(12 * text)
    for file in good, bad:
        for name, words in ("eval-callback", ()), ("debug", ()), ("debug", ("--tensor-filter", "l_out|result")):
            (tmp_path / "run.log").write_text(tool(name, "-m", file, "-p", text, *words))
            found = wb.compare(model, tmp_path / "run.log")
            assert found.layer == (layer if file is bad else None) and found.ok == (file is good and not words)
        tool("debug", "-m", file, "-p", text, "--save-logits", cwd=tmp_path)
        tool("perplexity", "-m", file, "-f", "text", "-c", 64, "--kl-divergence-base", "base", cwd=tmp_path)
        for saved in tmp_path / f"data/llamacpp-{file.stem}.bin", tmp_path / "base":
            assert wb.compare(saved, good).first_mismatch == ("logits" if file is bad else None)
            assert wb.compare(model, saved).ok == (file is good)
            assert wb.compare(wb.llama_cpp(good, build=conda()), saved).ok == (file is good)
