"""The verdict of the norms notebook, and its plots."""

import numpy as np
import pytest
from support import edited, norm_names

import workbench as wb
from workbench.files.container import open_gguf

pytestmark = pytest.mark.slow


def check(path, tensors):
    return wb.notebook.check_norms(wb.load(edited(path / "m.gguf", tensors=tensors)))


def series(figure):
    (legend,) = figure.legends
    return {
        text.get_text(): handle.get_facecolor()
        for text, handle in zip(legend.texts, legend.legend_handles, strict=True)
    }


def test_sound_weights_pass(specimen):
    verdict = wb.notebook.check_norms(specimen)
    assert verdict.ok and verdict.shifted > 2 * verdict.stored and not verdict.remedy


def test_one_shifted_norm_is_named(tmp_path):
    verdict = check(tmp_path, {"blk.2.post_ffw_norm.weight": lambda w: w + 1})
    assert not (verdict.ok or verdict.undecided) and "blk.2.post_ffw_norm.weight" in verdict.summary
    assert "--repair" in verdict.remedy


def test_other_damage_is_not_held_against_the_norms(tmp_path):
    verdict = check(tmp_path, {"blk.1.ffn_up.weight": lambda w: w * np.nan})
    assert verdict.undecided and "blk.1.ffn_up.weight" in verdict.summary


@pytest.mark.parametrize("centre", [0, 1])
def test_a_model_that_predicts_nothing_decides_nothing(tmp_path, centre):
    scramble = np.random.default_rng(0).permutation
    matrices = {name: scramble for name, tensor in open_gguf("specimen:gemma2").tensors.items() if tensor.shape[1:]}
    verdict = check(tmp_path, matrices | dict.fromkeys(norm_names(), lambda w: w - w.mean() + centre))
    assert verdict.undecided and ("+1 is probably missing" in verdict.summary) == (centre == 0)


def test_the_checkpoint_is_drawn_only_from_weights_that_are_known_to_be_sound():
    norms = wb.inspect("specimen:gemma2").norms
    assert "in the checkpoint" in series(norms.plot(0, sound=True))
    for figure in norms.plot(0), wb.inspect("specimen:gemma4").plot(0):
        assert not any("checkpoint" in name for name in series(figure))


def test_a_series_has_one_colour_in_every_plot():
    norms = wb.inspect("specimen:gemma2").norms
    by_hand = series(wb.notebook.histograms({"x * w": [0, 1], "x * (1 + w)": [1, 2]}))
    assert list(series(norms.plot(0)).values())[-2:] == list(by_hand.values())
    assert norms.plot().axes[0].patches[0].get_facecolor() == by_hand["x * w"]
