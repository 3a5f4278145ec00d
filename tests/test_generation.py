"""The inference loop."""

import itertools
from collections import Counter

import pytest
import torch
from support import scripted

import workbench as wb
from workbench.engine.generation import Sampler

PROMPT = "All human beings are born"


def test_greedy_decoding_follows_the_prefill(specimen):
    model = specimen.on("reference")
    generation = model.generate(PROMPT, 50)
    logits = model.logits(generation.prompt_ids + generation.ids)[len(generation.prompt_ids) - 1 : -1]
    assert logits.argmax(-1).tolist() == generation.ids
    assert generation.text.startswith(" free and equal in dignity and rights.")


def test_a_batch_prints_what_single_runs_do(specimen):
    prompts = [PROMPT, "Все люди рождаются", "Everyone has the right to", "人人生而自由"] * 5
    singles = [specimen.generate(prompt, 12).text for prompt in prompts[:4]]
    assert [generation.text for generation in specimen.generate_many(prompts, 12)] == singles * 5


def test_seeded_sampling_repeats(gemma2):
    first, again, other = (gemma2.generate("zzz", 20, 1.5, top_k=50, top_p=0.99, seed=seed).ids for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ((1.0, None, None), [0.5, 0.3, 0.15, 0.05]),
        ((0.5, None, None), [0.685, 0.247, 0.062, 0.007]),
        ((1.0, 2, None), [0.625, 0.375, 0, 0]),
        ((1.0, None, 0.9), [0.526, 0.316, 0.158, 0]),
    ],
)
def test_sampling_draws_from_the_right_distribution(options, shares):
    sampler, logits = Sampler(*options, seed=0, device=torch.device("cpu")), torch.tensor([0.5, 0.3, 0.15, 0.05]).log()
    counts = Counter(sampler(logits) for _ in range(3000))
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx(shares, abs=0.03)
    assert all(shares[token] for token in counts)


def test_streaming_never_splits_a_character(gemma2):
    ids = gemma2.tokenizer.encode("a🦙é", add_bos=False)
    assert len(ids) > 4
    assert list(scripted(gemma2, ids).stream("x", len(ids))) == ["a", "🦙", "é"]


def test_stops(gemma2):
    stop = gemma2.tokenizer.encode("ab<end_of_turn>c", add_bos=False)
    assert (scripted(gemma2, stop).generate("x").text, gemma2.generate(PROMPT, stop=[" in "]).text) == (
        "ab",
        " free and equal",
    )
    assert scripted(gemma2.with_fault("stop_token_missing"), stop).generate("x", len(stop)).text == "ab<end_of_turn>c"
    full = gemma2.generate([9] * 2046, 50)
    assert (full.stop_reason, len(full.ids)) == ("context", 2)
    assert gemma2.generate(PROMPT, 0).ids == []


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda model: model.generate([9] * 2049), "too long"),
        (lambda model: model.logits([4096]), "out of range"),
        (lambda model: model.logits([]), "empty"),
        (lambda model: model.generate("a", temperature=-1), "temperature"),
        (lambda model: model.generate("a", reasoning_format="x"), "reasoning_format"),
        (lambda model: model.with_fault("norm_plus_1"), "Did you mean norm_plus_one"),
        (lambda model: model.on("gpu"), "Unknown back end"),
    ],
)
def test_bad_input(gemma2, call, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        call(gemma2)


def test_an_interrupt_leaves_the_model_usable(gemma2):
    calls = itertools.count()

    def interrupt(x):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return x

    model = gemma2.with_fault(wb.Fault("interrupt", "", lambda parts: parts.at("blk.2.attn_out", interrupt)))
    with pytest.raises(KeyboardInterrupt):
        model.generate(PROMPT)
    assert model.generate(PROMPT, 9).text == gemma2.generate(PROMPT, 9).text


@pytest.mark.parametrize("stepwise", [False, True])
def test_probes_that_run_together_give_each_ones_own_logits(gemma2, stepwise):
    model, ids = gemma2.on("reference"), list(range(300, 320))
    logits = model.run([[ids[:7], ids[7:8], ids[8:9], ids[9:]], [ids[:1]]], stepwise=stepwise)
    assert (logits[:] - torch.cat([model.logits(ids), model.logits(ids[:1])])).abs().max() < 1e-3
    assert torch.allclose(logits[torch.tensor([20, 3])], logits[:][[20, 3]], atol=1e-4)


def test_only_lone_tokens_after_a_prompt_are_decoded(gemma2):
    sound, chunks = gemma2.on("reference"), [[300], [301, 302], [303]]
    faulty = sound.with_fault("norm_plus_one@decode")
    moved = lambda **options: (faulty.run([chunks], **options)[:] - sound.run([chunks])[:]).abs().amax(1) > 0.1  # noqa: E731
    assert moved().tolist() == [False, False, False, True] and moved(lone_decodes=True)[0]
