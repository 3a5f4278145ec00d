"""Sharing a prefix must change the work and never the answer. The specimen's window of 32 wraps in the long cases."""

import numpy as np
import pytest

import workbench as wb
from workbench.engine.decoder import Decoder
from workbench.engine.stems import Stems
from workbench.measure.evaluation.prefixes import likelihoods


@pytest.fixture(scope="module")
def model():
    return wb.load("specimen:gemma2").precise()


def tokens(count, seed):
    return tuple(np.random.default_rng(seed).integers(300, 1000, count).tolist())


@pytest.mark.parametrize("stem", [0, 5, 400])
def test_likelihoods_equal_those_of_whole_passes(model, stem):
    contexts = [tokens(stem, 0) + tokens(length, length) for length in ([1, 7, 40] if stem else range(1, 19))]
    pairs = [(context, tokens(length, 99)) for length in (1, 3, 70 if stem else 2) for context in contexts]
    found = likelihoods(Stems(model.decoder), pairs)
    expected = [-model.losses([*context, *ending], len(context)).sum() for context, ending in pairs]
    assert [found[index][0] for index in range(len(pairs))] == pytest.approx(expected, rel=2e-3, abs=0.02)


def test_an_ending_is_greedy_only_if_all_of_it_is(model):
    context = tuple(model.encode("All human beings are"))
    greedy = tuple(model.generate(context, 3).ids)
    found = likelihoods(Stems(model.decoder), [(context, greedy), (context, (*greedy[:2], greedy[2] ^ 1))])
    assert (found[0][1], found[1][1]) == (True, False)


def test_shared_tokens_are_computed_once(model, monkeypatch):
    fed, forward, stems = [], Decoder.forward, Stems(model.decoder)
    monkeypatch.setattr(Decoder, "forward", lambda self, ids, *rest: fed.append(len(ids)) or forward(self, ids, *rest))
    contexts = [(*tokens(100, 0), 10 + question, 9) for question in range(6)]
    for batch in contexts[:3], contexts[3:5], contexts[5:]:
        likelihoods(stems, [(context, (choice,)) for context in batch for choice in range(4)])
    assert sum(fed) == 100 + 6 * 2
    fed.clear()
    model.generate_many(contexts, 1)
    assert sum(fed) == 100 + 6 * 2


def test_a_kept_stem_serves_only_the_prompts_that_begin_with_it(model):
    stems, long, other = Stems(model.decoder), tokens(60, 0), tokens(60, 1)
    for stem in long[:30], long, long[:45], other:
        pairs = [((*stem, 10 + question), (7,)) for question in range(2)]
        expected = [-model.losses([*context, 7], len(context)).sum() for context, _ in pairs]
        assert [found for found, _ in likelihoods(stems, pairs)] == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("faults", [[], ["causal_mask_missing"], ["repetition_penalty"], ["position_offset:prompt"]])
def test_generations_equal_those_made_one_at_a_time(model, faults):
    stem = "Whereas recognition of the inherent dignity and of the equal and inalienable rights of all. " * 3
    engine, prompts = model.with_fault(*faults), [stem + text for text in ("All human", "Everyone has", "No one shall")]
    assert [each.ids for each in engine.generate_many(prompts, 6)] == [engine.generate(p, 6).ids for p in prompts]
