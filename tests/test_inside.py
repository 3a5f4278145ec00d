"""What a comparison makes of its first mismatch."""

import re

import checkpoints
import pytest
import torch
from support import ROOT, edited

import workbench as wb
from workbench.numerics.settings import compare_settings
from workbench.runners.opening import open_runner

IDS = list(range(300, 340))
TAP = "blk.1.attn_heads"


def changed(gemma3, change, tap=TAP):
    trace = dict(gemma3.on("reference").trace(IDS))
    heads = trace[tap].unflatten(1, (-1, 32))
    saved = trace | {tap: change(heads.clone()).reshape(trace[tap].shape), "ids": IDS, "precision": "float32"}
    return wb.compare(gemma3.on("reference"), saved)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda x: 1.25 * x, "Scaled: B is A times 1.25"),
        (lambda x: x - 0.5, "Offset: B is A plus -0.5"),
        (lambda x: x + torch.linspace(0, 1, 32), "Offset by one vector"),
        (lambda x: x * torch.linspace(1, 2, 32), "feature by feature, from 1 to 2"),
        (lambda x: x.flatten(1).T, r"laid out as \[features, tokens\]"),
        (lambda x: x.transpose(0, 1), r"laid out as \[heads, tokens, features\]"),
        (lambda x: x[:, [0, 2, 1, 3]], "heads 0, 2, 1, 3"),
        (lambda x: torch.cat([x[..., ::2], x[..., 1::2]], -1), "split into halves"),
        (lambda x: torch.stack(x.chunk(2, -1), -1), "interleaved"),
        (lambda x: x.flip(2), "B has A's 31, 30, 29"),
        (lambda x: torch.cat([0 * x[:1], x[:-1]]), "row t - 1"),
        (lambda x: x.tanh(), "No scale, offset, transpose"),
        (lambda x: x * torch.nan, "No scale, offset, transpose"),
    ],
)
@pytest.mark.slow
def test_plain_explanations(gemma3, change, words):
    comparison = changed(gemma3, change)
    assert comparison.first_mismatch == TAP and re.search(words, repr(comparison))
    assert comparison.to_dict()["inside"]["tap"] == TAP


def test_where_the_error_lies(gemma3):
    def change(x):
        x[25:, 2, 8:12] += torch.randn(15, 4, generator=torch.Generator().manual_seed(0))
        return x

    comparison = changed(gemma3, change)
    inside, figure = comparison.inside, comparison.plot_inside()
    assert inside.where == [
        "positions 25 to 39 of 40",
        "heads 2 of 4",
        "features 8 to 11 of 32 in each head",
    ]
    assert (inside.explanation, comparison.faults) == (None, [])
    assert [axes.get_xlabel() for axes in figure.axes] == [
        "position",
        "head",
        "feature within a head",
    ]


@pytest.mark.parametrize("fault", ["rope_base:3000", "activation_swapped@blk.2", "position_offset:3"])
def test_the_fault_that_reproduces_the_tap(gemma2, fault):
    model = gemma2.on("reference")
    comparison = wb.compare(model, model.with_fault(fault).trace(IDS))
    assert comparison.faults == [fault]
    assert ("off by +3" in repr(comparison)) == ("offset" in fault)


def test_only_faults_that_apply_are_suggested(gemma2):
    logits = gemma2.with_fault("rope_pairing").logits(IDS)
    shown = repr(wb.compare(gemma2, {"logits": logits, "ids": IDS}, precision="int8"))
    assert "rope_pairing" in shown and "qk_norm_skipped" not in shown and "rope_scaling_ignored" not in shown


def test_settings_that_differ(tmp_path):
    source = checkpoints.random_model("gemma2")
    path = checkpoints.write(tmp_path / "m.gguf", "gemma2", source)
    keys = {"gemma2.attention.sliding_window": 64, "gemma2.attention.layer_norm_rms_epsilon": 1e-3}
    comparison = wb.compare(source, edited(tmp_path / "wrong.gguf", path, keys), IDS)
    assert [(s.setting, s.a, s.b, s.layers) for s in comparison.settings] == [
        ("norm_eps", 1e-6, pytest.approx(1e-3), "all"),
        ("window", 8, 64, "0"),
    ]
    assert "the settings differ in norm_eps, window" in comparison.summary


@pytest.mark.parametrize("case", checkpoints.CASES)
def test_a_sound_conversion_has_its_checkpoints_settings(tmp_path, case):
    source = checkpoints.random_model(case)
    a, b = (open_runner(side).settings for side in (source, checkpoints.write(tmp_path / "m.gguf", case, source)))
    assert compare_settings(a, b) == [] and {"rope.base", "scale"} <= {name for name, _ in a.keys() & b.keys()}


@pytest.mark.parametrize("bug", [False, True])
def test_the_recipe_in_the_docs_decodes_with_a_cache(tmp_path, monkeypatch, bug):
    source = checkpoints.random_model("llama3")
    path = checkpoints.write(tmp_path / "m.gguf", "llama3", source)
    sound = source.model.rotary_emb.forward
    source.model.rotary_emb.forward = lambda x, position_ids: sound(x, position_ids - (bug and x.shape[1] == 1) * 1)
    recipe = re.search(r"```python\n(import numpy.*?)```", (ROOT / "docs/compare.md").read_text(), re.S)[1]
    monkeypatch.chdir(tmp_path)
    exec(recipe, {"model": source, "ids": torch.tensor([IDS])})
    comparison = wb.compare(path, "mine.npz", precision="float32")
    assert (comparison.ok, list(comparison.faults)) == (not bug, ["position_offset:-1"] * bug)
