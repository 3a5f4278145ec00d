"""Logits against transformers."""

import subprocess

import checkpoints
import numpy as np
import pytest
import torch
from support import edited, peer

import workbench as wb
from workbench.diagnostics.probes import paragraphs, probe
from workbench.files.families import FAMILIES
from workbench.kernels.quantized import Quant

BACKENDS = pytest.mark.parametrize("backend", ["reference", "cpu"])
IDS = np.random.default_rng(0).integers(4096, size=40).tolist()
SHARED_CASES = [
    "gemma", "gemma2", "gemma2-46-layers", "gemma3", "gemma3-62-layers", "gemma4-experts", "gemma4-shared-kv",
    "gpt-oss", "llama3", "mistral3", "phi3", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe",
]  # fmt: skip


# Taps that a checkpoint does not have: ffn_act where it has only experts, k and v in a layer that shares them, and q, k
# and v in a convolution.
LACKING = {
    "qwen3moe": 2, "qwen35moe": 3, "gpt-oss": 3, "gemma4": 4, "qwen3next": 3, "deepseek-v2": 2, "deepseek-v3": 2,
    "glm4moe": 2, "minimax-m2": 2, "qwen3vlmoe": 2, "lfm2": 6,
}  # fmt: skip


def stepwise(model, ids, prefilled):
    """The logits from the last of so many tokens on, with the rest fed one at a time."""
    cache = model.decoder.new_cache(len(ids))
    first = model.decoder.logits(model.decoder.prefill([(cache, ids[:prefilled])]))
    return torch.cat([first, *map(model.decoder.stepper(cache), ids[prefilled:])])


def mean_kl(exact, other):
    return float((exact.softmax(-1) * (exact.log_softmax(-1) - other.log_softmax(-1))).sum(-1).mean())


@pytest.fixture(scope="module", params=checkpoints.CASES)
def case(request, tmp_path_factory):
    source = checkpoints.random_model(request.param)
    return request.param, source, checkpoints.write(tmp_path_factory.mktemp("case") / "m.gguf", request.param, source)


@BACKENDS
def test_logits_match_transformers(case, backend):
    _, source, path = case
    expected, model = source(torch.tensor([IDS])).logits[0].detach(), wb.load(path, backend)
    assert (model.logits(IDS) - expected).abs().max() < 1e-3
    assert (stepwise(model, IDS, 30) - expected[29:]).abs().max() < 1e-3
    assert not model.load_report.unused


def test_every_tap_matches_transformers(case):
    name, source, path = case
    comparison = wb.compare(source, path, IDS)
    layers = source.config.get_text_config().num_hidden_layers
    assert comparison.ok, comparison
    assert len(comparison.taps) == 3 + 10 * layers - LACKING.get(name, 0)
    assert comparison.table["error"].max() < 1e-3


def test_every_family_has_a_case():
    assert {family for family, *_ in checkpoints.CASES.values()} == set(FAMILIES)


def test_sequences_that_run_together_keep_apart(case):
    model, prompts = wb.load(case[2], "cpu"), [IDS, IDS[5:8], IDS[:1]]
    last = model.decoder.prefill([(model.decoder.new_cache(len(ids)), ids) for ids in prompts])
    expected = torch.stack([case[1](torch.tensor([ids])).logits[0, -1] for ids in prompts])
    assert (model.decoder.logits(last) - expected).abs().max() < 1e-3


def test_a_cache_is_restored_after_it_has_wrapped(case):
    model = wb.load(case[2], "cpu")
    cache, expected = model.decoder.new_cache(), model.states(IDS)[20:]
    model.decoder.prefill([(cache, IDS[:20])])
    snapshot, fork = cache.save(), cache.fork()
    model.decoder.prefill([(cache, IDS * 8)])
    cache.restore(snapshot)
    for found in model.decoder.extend([(cache, IDS[20:]), (fork, IDS[20:])]):
        assert (found - expected).abs().max() < 1e-3


@pytest.mark.parametrize("length", [32, 33])
def test_longrope_changes_its_factors_with_the_length(tmp_path, length):
    source = checkpoints.random_model("phi3")
    model = wb.load(checkpoints.write(tmp_path / "m.gguf", "phi3", source))
    expected = source(torch.tensor([IDS[:length]])).logits[0]
    assert (model.logits(IDS[:length]) - expected).abs().max() < 1e-3
    assert model.generate(IDS[:length], 1).ids == [expected[-1].argmax()]


@pytest.mark.parametrize(
    ("name", "quant"),
    [
        ("qwen3moe", Quant.Q4_0), ("gemma4-experts", Quant.Q8_0), ("gpt-oss", Quant.MXFP4), ("deepseek-v3", Quant.Q5_0),
        ("qwen3next", Quant.Q4_0),
    ],
)  # fmt: skip
def test_quantized_experts(tmp_path, name, quant):
    path = checkpoints.write(tmp_path / "m.gguf", name, checkpoints.random_model(name), quant)
    model = wb.load(path, "cpu")
    assert (model.precise().logits(IDS) - model.on("reference").logits(IDS)).abs().max() < 0.01
    assert not model.load_report.untuned


@BACKENDS
@pytest.mark.parametrize("name", SHARED_CASES)
def test_files_from_llama_cpps_converter(shared, name, backend):
    expected = np.load(shared / f"cases/parity/{name}.npz")
    model, ids = wb.load(shared / f"cases/parity/{name}.gguf", backend), expected["ids"].tolist()
    assert np.abs(model.logits(ids).numpy() - expected["logits"]).max() < 1e-3
    assert np.abs(stepwise(model, ids, 1).numpy() - expected["logits"]).max() < 1e-3


@BACKENDS
def test_a_prompt_of_several_chunks_wraps_the_window(tmp_path, backend):
    source = checkpoints.random_model("gemma2")
    model, ids = wb.load(checkpoints.write(tmp_path / "m.gguf", "gemma2", source), backend), IDS * 18
    assert (model.logits(ids) - source(torch.tensor([ids])).logits[0]).abs().max() < 1e-3
    cache = model.decoder.new_cache()
    model.decoder.extend([(cache, ids)])
    assert cache.kv[0].keys.shape[1] < 300 < cache.kv[1].keys.shape[1]


def test_gemma3_activations_may_pass_the_range_of_float16(tmp_path):
    path = edited(tmp_path / "m.gguf", "specimen:gemma3", tensors={"blk.2.post_ffw_norm.weight": lambda w: w * 1e6})
    model = wb.load(path, "cpu")
    assert model.trace(IDS)["blk.2.out"].abs().max() > 65504
    assert mean_kl(model.on("reference").logits(IDS), model.logits(IDS)) < 0.02
    assert model.with_fault("float16_activations").logits(IDS).isnan().any()


def llama_cpp_chunks(path, text, folder, context=256):
    """Each chunk's ids, and llama.cpp's log-probabilities for its second half, cut off at 16 below the top."""
    source, saved = folder / "text.txt", folder / "logits.bin"
    source.write_text(text, "utf-8")
    options = ["-m", path, "-f", source, "-c", str(context), "--kl-divergence-base", saved]
    options += ["-ub", "16"]  # a batch of 32 or more would go to BLAS, and miss llama.cpp's own kernels
    subprocess.run([peer("llama/bin/llama-perplexity"), *options], capture_output=True, check=True)
    with saved.open("rb") as file:
        _, vocabulary, chunks = np.fromfile(file, np.int32, 3, offset=8)
        ids = np.fromfile(file, np.int32, chunks * context).reshape(chunks, context)
        rows = np.fromfile(file, [("step", "f4"), ("floor", "f4"), ("steps", "u2", vocabulary)]).reshape(chunks, -1)
    logs = rows["floor"][..., None] + rows["step"][..., None] * rows["steps"]
    return zip(ids.tolist(), torch.from_numpy(logs), strict=True)


@pytest.mark.benchmark
@pytest.mark.parametrize("quant", ["Q8_0", "Q4_K_M"])
def test_cpu_is_as_accurate_as_llama_cpp(tmp_path, quant):
    """Both are measured against exact arithmetic on the same tokens, since the KL depends on the text."""
    path = peer(f"models/smol-{quant}.gguf")
    model, text = wb.load(path, "cpu"), "\n".join([*map(probe, ["facts", "story", "code"]), *paragraphs("eng")])

    def scored(model, ids):
        logits = model.logits(ids)[len(ids) // 2 : -1]
        return logits.clamp(min=logits.amax(-1, keepdim=True) - 16)

    ours, theirs = [], []
    for ids, logs in llama_cpp_chunks(path, text, tmp_path):
        exact = scored(model.on("reference"), ids)
        ours.append(mean_kl(exact, scored(model, ids)))
        theirs.append(mean_kl(exact, logs))
    print(f"Mean KL from exact arithmetic: {np.mean(ours):.5f}, and {np.mean(theirs):.5f} for llama.cpp")
    assert np.mean(ours) < 1.1 * np.mean(theirs) < 0.01  # on Q8_0 the two round alike, and differ by chance
