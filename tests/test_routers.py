"""A router's key that a file lacks, and the mistakes that engines make in routing."""

import checkpoints
import pytest
import torch
from support import edited, peer

import workbench as wb
from workbench.files.container import open_gguf

IDS = list(range(300, 340))
GATING, NORM, SCALE = (f"deepseek2.expert_{name}" for name in ("gating_func", "weights_norm", "weights_scale"))
GROUPS, GROUPS_USED = "deepseek2.expert_group_count", "deepseek2.expert_group_used_count"
LOSSES = [[GATING], [NORM], [SCALE], [GROUPS], [GROUPS, GROUPS_USED]]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """From a case's name to its checkpoint and its GGUF."""
    folder = tmp_path_factory.mktemp("routers")
    models = {case: checkpoints.random_model(case) for case in ("deepseek-v2", "deepseek-v3", "glm4moe", "minimax-m2")}
    return {case: (model, checkpoints.write(folder / f"{case}.gguf", case, model)) for case, model in models.items()}


def damage(path):
    return [finding.subject for finding in wb.doctor(path, probe=False).findings if finding.severity != "note"]


@pytest.mark.parametrize("key", [GATING, NORM, SCALE, GROUPS])
def test_the_doctor_names_the_key(pairs, tmp_path, key):
    assert damage(edited(tmp_path / "m.gguf", pairs["deepseek-v3"][1], {key: None})) == [key]


@pytest.mark.parametrize(("case", "key"), [("deepseek-v3", GATING), ("minimax-m2", "minimax-m2.expert_gating_func")])
def test_the_sigmoid_is_put_back(pairs, tmp_path, case, key):
    sound = pairs[case][1]
    path = edited(tmp_path / "m.gguf", sound, {key: None})
    assert torch.equal(wb.load(path).logits(IDS), wb.load(sound).logits(IDS))
    repaired = wb.doctor(path, probe=False).repair(tmp_path / "repaired.gguf")
    assert open_gguf(repaired).encoded[key] == open_gguf(sound).encoded[key]


@pytest.mark.parametrize(
    ("case", "absent"),
    [("deepseek-v2", []), ("deepseek-v3", []), ("minimax-m2", []), ("glm4moe", ["glm4moe.expert_gating_func"])],
)
def test_no_file_is_accused_of_an_absence_that_is_right(pairs, tmp_path, case, absent):
    model, path = pairs[case]
    path = edited(tmp_path / "m.gguf", path, dict.fromkeys(absent))
    assert damage(path) == [] and wb.compare(model, path, IDS).ok


def test_lost_groups_are_only_noted_where_the_model_may_have_none(pairs, tmp_path):
    path = edited(tmp_path / "m.gguf", pairs["deepseek-v3"][1], {GROUPS: None, GROUPS_USED: None})
    assert [(each.severity, each.subject) for each in wb.doctor(path, probe=False).findings] == [("note", GROUPS)]


@pytest.mark.parametrize(
    ("keys", "words"),
    [({GROUPS_USED: None}, "group_used_count is missing"), ({GROUPS: 3}, "equal groups"), ({GATING: 4}, "by sigmoid")],
)
def test_a_router_that_cannot_be_run_says_why(pairs, tmp_path, keys, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.load(edited(tmp_path / "m.gguf", pairs["deepseek-v3"][1], keys))


@pytest.mark.parametrize("lost", LOSSES, ids=" ".join)
def test_compare_suspects_the_key(pairs, tmp_path, lost):
    model, sound = pairs["deepseek-v3"]
    found = wb.compare(model, edited(tmp_path / "m.gguf", sound, dict.fromkeys(lost)), IDS)
    assert (found.ok, found.suspects) == (False, lost[:1])
    assert found.first_mismatch == (None if lost == [GATING] else "blk.1.ffn_out")  # the loader makes up for that one
    assert lost[0] in found._advice().culprit


@pytest.mark.slow
@pytest.mark.parametrize("lost", [[], *LOSSES], ids=" ".join)
def test_compare_suspects_the_key_in_llama_cpp(pairs, tmp_path, lost):
    (model, sound), build = pairs["deepseek-v3"], peer("llama/lib/libllama.so").parents[1]
    path = edited(tmp_path / "m.gguf", sound, dict.fromkeys(lost))
    found = wb.compare(model, wb.llama_cpp(path, build=build), IDS)
    assert (found.ok, found.layer, found.suspects[:1]) == (not lost, 1 if lost else None, lost[:1])


def scaled_twice(moe):
    moe.experts.register_forward_hook(lambda _, __, x: 2.5 * x)


def unscaled(moe):
    moe.gate.routed_scaling_factor = 1.0


def ungrouped(moe):
    moe.gate.topk_group = moe.gate.num_group


def unbiased(moe):
    moe.gate.e_score_correction_bias.zero_()


def weighed_with_the_bias(moe):
    def reweigh(gate, _, result):
        logits, _, chosen = result
        weights = (logits.sigmoid() + gate.e_score_correction_bias).gather(1, chosen)
        return logits, 2.5 * weights / weights.sum(1, keepdim=True), chosen

    moe.gate.register_forward_hook(reweigh)


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        (scaled_twice, "routed_scale_twice"), (unscaled, "routed_scale_missing"), (ungrouped, "expert_groups_ignored"),
        (unbiased, "router_bias_dropped"), (weighed_with_the_bias, "router_bias_in_weights"),
    ],
)  # fmt: skip
def test_a_mistake_made_in_transformers_is_named(pairs, mistake, fault):
    model = checkpoints.random_model("glm4moe")
    for layer in model.model.layers[1:]:
        mistake(layer.mlp)
    found = wb.compare(pairs["glm4moe"][1], model, IDS)
    assert (found.first_mismatch, list(found.faults)) == ("blk.1.ffn_out", [fault])


@pytest.mark.parametrize("case", ["minimax-m2", "deepseek-v3"])
def test_a_sound_engine_in_bfloat16_is_not_accused(pairs, case):
    engine = checkpoints.random_model(case).bfloat16()
    assert not wb.compare(pairs[case][1], engine, IDS)._found
