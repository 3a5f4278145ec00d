"""Sharing a prefix must change the work and never the answer. The specimen's window of 32 wraps in the long cases."""

import numpy as np
import pytest

import workbench as wb
from workbench.engine.decoder import Decoder
from workbench.measure.evaluation.prefixes import generations, likelihoods


@pytest.fixture(scope="module")
def model():
    return wb.load("specimen:gemma2").precise()


def tokens(count, seed):
    return tuple(np.random.default_rng(seed).integers(300, 1000, count).tolist())


@pytest.mark.parametrize("stem", [0, 5, 400])
def test_likelihoods_equal_those_of_whole_passes(model, stem):
    contexts = [tokens(stem, 0) + tokens(length, length) for length in ([1, 7, 40] if stem else range(1, 19))]
    pairs = [(context, tokens(length, 99)) for length in (1, 3, 70 if stem else 2) for context in contexts]
    found = likelihoods(model.decoder, pairs)
    expected = [-model.losses([*context, *ending], len(context)).sum() for context, ending in pairs]
    assert [found[index][0] for index in range(len(pairs))] == pytest.approx(expected, rel=2e-3, abs=0.02)


def test_an_ending_is_greedy_only_if_all_of_it_is(model):
    context = tuple(model.encode("All human beings are"))
    greedy = tuple(model.generate(context, 3).ids)
    found = likelihoods(model.decoder, [(context, greedy), (context, (*greedy[:2], greedy[2] ^ 1))])
    assert (found[0][1], found[1][1]) == (True, False)


def test_shared_tokens_are_computed_once(model, monkeypatch):
    fed, forward = [], Decoder.forward
    monkeypatch.setattr(Decoder, "forward", lambda self, ids, *rest: fed.append(len(ids)) or forward(self, ids, *rest))
    contexts = [(*tokens(100, 0), 10 + question, 9) for question in range(3)]
    likelihoods(model.decoder, [(context, (choice,)) for context in contexts for choice in range(4)])
    assert sum(fed) == 100 + 3 * 2
    fed.clear()
    generations(model, [(context, {"max_tokens": 1}) for context in contexts])
    assert sum(fed) == 86 + 3 * 16


def test_generations_equal_those_made_one_at_a_time(model):
    stem = "Whereas recognition of the inherent dignity and of the equal and inalienable rights of all. " * 3
    prompts = [tuple(model.encode(stem + text)) for text in ("All human beings", "Everyone has the", "No one shall")]
    found = generations(model, [(ids, {"max_tokens": 4 + index}) for index, ids in enumerate(prompts)])
    assert [found[i].ids for i in range(3)] == [model.generate(ids, 4 + i).ids for i, ids in enumerate(prompts)]
