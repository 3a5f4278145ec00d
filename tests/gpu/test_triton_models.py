"""Whole models against the reference back end, on a GPU or under the interpreter."""

from dataclasses import replace

import pytest
import torch
from triton_samples import TINY, write_gemma2
from triton_support import DEVICE, ON_GPU, needs_gpu, runs_kernels, worst_error

import workbench as wb
from workbench.kernels.quantized import Quant

pytestmark = runs_kernels
PROMPT = "All human beings are born"
CACHE_TOLERANCE = 0.1  # of the worst element; a quantized model keeps its keys and values in 8 bits of mantissa


def both(source):
    return wb.load(source, backend="triton"), wb.load(source, backend="reference")


@pytest.fixture(scope="module")
def specimen():
    return both("specimen:gemma3")


def decoded_logits(model, prompt, rest):
    """The logits after each token of `rest`, fed one at a time."""
    cache = model.decoder.new_cache()
    model.decoder.extend([(cache, prompt)])
    step = model.decoder.stepper(cache)
    return torch.cat([step(token) for token in rest]).cpu()


def test_generation_picks_the_references_tokens(specimen):
    model, reference = specimen
    generation = model.generate(PROMPT, max_tokens=32 if ON_GPU else 3)
    assert len(generation.ids) >= 3
    logits = reference.logits(generation.prompt_ids + generation.ids)[len(generation.prompt_ids) - 1 : -1]
    chosen = logits[range(len(logits)), generation.ids]
    assert (logits.max(1).values - chosen).max() < 0.1  # rounding may only settle a near tie


def test_trace_matches_at_every_tap(specimen):
    found, expected = (model.trace(PROMPT) for model in specimen)
    assert list(found) == list(expected)
    errors = {tap: float((found[tap] - expected[tap]).norm() / expected[tap].norm()) for tap in expected}
    assert {tap: error for tap, error in errors.items() if not error < 0.03} == {}


def test_a_fault_has_the_same_effect(specimen):
    found, expected = (model.with_fault("norm_plus_one").logits(PROMPT) for model in specimen)
    assert (found - expected).norm() < 0.1 * (specimen[1].logits(PROMPT) - expected).norm()


@pytest.mark.parametrize(
    ("types", "tolerance"),
    [
        ({}, CACHE_TOLERANCE),
        ({"quant_of": lambda *_: Quant.F16}, 1e-3),
        ({"quant_of": lambda name, *_: Quant.TQ2_0 if name in ("attn_k", "ffn_up") else Quant.Q5_0}, CACHE_TOLERANCE),
    ],
    ids=["Q4_K_M", "F16", "some untuned"],
)
def test_decoding_matches_the_references_prefill(tmp_path, types, tolerance):
    model, reference = both(write_gemma2(tmp_path / "model.gguf", TINY, **types))
    ids = list(range(100, 112))  # longer than the window
    assert worst_error(decoded_logits(model, ids[:10], ids[10:]), reference.logits(ids)[10:]) < tolerance


def test_the_precise_twin_matches_to_float32_rounding(tmp_path):
    model, reference = both(write_gemma2(tmp_path / "model.gguf", TINY._replace(layers=1)))
    twin, ids = replace(model, backend=model.backend.precise()), [5, 6, 7, 8, 9]
    assert twin.decoder.embedding.packed is model.decoder.embedding.packed
    assert worst_error(twin.states(ids), reference.states(ids)) < 1e-4


def test_sequences_of_a_batch_keep_apart(tmp_path):
    model, reference = both(write_gemma2(tmp_path / "model.gguf", TINY))
    prompts = [[5, 6, 7, 8, 9], [200]]
    states = model.decoder.extend([(model.decoder.new_cache(), ids) for ids in prompts])
    for found, ids in zip(states, prompts, strict=True):
        assert worst_error(found, reference.states(ids)) < CACHE_TOLERANCE


@needs_gpu
@pytest.mark.parametrize("faults", [(), ("norm_plus_one",)])
def test_graph_equals_eager_as_the_cache_grows_and_wraps(tmp_path, monkeypatch, faults):
    model = wb.load(write_gemma2(tmp_path / "model.gguf", TINY), backend="triton").with_fault(*faults)
    ids = [token % TINY.vocabulary for token in range(400)]
    assert model.decoder.capturable
    replayed = decoded_logits(model, ids[:10], ids[10:])
    monkeypatch.setattr(model.decoder, "capturable", False)
    assert torch.equal(replayed, decoded_logits(model, ids[:10], ids[10:]))


def test_a_subclass_with_its_own_attention_is_called_for_a_batch(tmp_path):
    from workbench.kernels.gpu.backend import TritonBackend

    class Silent(TritonBackend):
        def attend(self, q, *_):
            return torch.zeros_like(q)

    decoder = wb.load(write_gemma2(tmp_path / "model.gguf", TINY._replace(layers=1)), backend=Silent(DEVICE)).decoder
    together = decoder.stepper(decoder.new_cache(), decoder.new_cache())(5, 6)
    assert worst_error(together[1:], decoder.stepper(decoder.new_cache())(6).cpu()) < 1e-4


@needs_gpu
def test_a_batch_in_a_graph_picks_the_references_tokens(specimen):
    model, reference = specimen
    prompts = [PROMPT[: 3 + i] for i in range(20)]  # more than a batch
    for generation in model.generate_many(prompts, max_tokens=70, stop=["."]):
        logits = reference.logits(generation.prompt_ids + generation.ids)[len(generation.prompt_ids) - 1 : -1]
        assert (logits.max(1).values - logits[range(len(logits)), generation.ids]).max() < 0.2


@needs_gpu
@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("case", ["gemma4-experts", "gpt-oss", "qwen35moe"])
def test_graph_equals_eager_with_experts(tmp_path, monkeypatch, case, sequences):
    pytest.importorskip("transformers", "5", reason="needs the compare extra")
    import checkpoints

    decoder = wb.load(checkpoints.write(tmp_path / "m.gguf", case, checkpoints.random_model(case)), "triton").decoder

    def decode():
        step = decoder.stepper(*(decoder.new_cache() for _ in range(sequences)))
        return torch.cat([step(*range(token, token + sequences)) for token in range(20, 40)])

    assert decoder.capturable
    replayed = decode()
    monkeypatch.setattr(decoder, "capturable", False)
    assert torch.equal(replayed, decode())


@needs_gpu
def test_a_graph_that_is_kept_gives_what_a_new_one_does(specimen):
    model, prompts = specimen[0], ["Everyone has the right to", PROMPT]
    assert [model.generate(p, 20).ids for p in prompts] == [replace(model).generate(p, 20).ids for p in prompts]


@needs_gpu
def test_a_forward_pass_never_waits_for_the_gpu(specimen):
    from workbench.engine.step import Run

    decoder = specimen[0].decoder
    cache, ids = decoder.new_cache(), torch.arange(8, device=DEVICE)
    cache.reserve(len(ids))
    torch.cuda.set_sync_debug_mode("error")
    try:
        logits = decoder.logits(decoder.forward(ids, [Run(cache, slice(0, 8), ids[:1])], decoder.taps))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert logits.isfinite().all()
