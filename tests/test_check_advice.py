"""The advice of `check` names the part that is wrong, and no part that the model or the engine lacks."""

from unittest.mock import patch

import checkpoints
import pytest
import torch
from servers import program
from support import ROOT, peer
from transformers import AutoModelForCausalLM
from wrong_engines import PARTS, TopTwenty, interleaved_rope, nth

import workbench as wb
from workbench.diagnostics.check.advice import STAGES, code_to_read
from workbench.diagnostics.check.logits import check_logits
from workbench.diagnostics.check.prober import Prober
from workbench.faults.fault import FaultSpec
from workbench.files.source import resolve
from workbench.runners.opening import open_runner
from workbench.runners.runner import Options
from workbench.runners.server import Server

CONTEXT = 40


def written(folder, case):
    """A checkpoint's folder, and its GGUF."""
    source = checkpoints.random_model(case)
    source.save_pretrained(folder)
    return folder, checkpoints.write(folder / "m.gguf", case, source)


def loaded(folder, kind):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=kind, attn_implementation="eager")


def checked(baseline, model):
    """In float32 with all its logits, and in bfloat16 as a server shows it."""
    engine = TopTwenty(model) if model.dtype == torch.bfloat16 else open_runner(open_runner(model).logits)
    return check_logits(Prober(baseline, engine), None)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, path = written(tmp_path_factory.mktemp("llama"), "llama3")
    return folder, wb.check(path, context=CONTEXT)._baseline


def assert_true_advice(result, part):
    """These bugs are in every path, and none is a known fault but the scale of the scores."""
    assert result.stage and part in result._to_read(result.stage), result
    assert "rule out" not in repr(result) and "only the path" not in repr(result)
    assert not result.faults or (part == "Q" and result.faults[0].startswith("attention_scale"))


@pytest.mark.slow
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("part", PARTS)
def test_a_bug_in_one_layer_is_among_the_code_to_read(small, part, kind):
    model = loaded(small[0], kind)
    with PARTS[part](nth(model, 1)):
        assert_true_advice(checked(small[1], model), part)


@pytest.mark.slow
def test_values_that_pass_the_lone_tokens_are_not_cleared(tmp_path):
    """It takes a trained model, whose first position mutes the middle layers. A baseline saves the fitting."""
    wb.check(peer("models/smol-f16.gguf"), context=17).save_baseline(tmp_path / "b.npz")
    model, part = loaded(peer("models/smol"), torch.bfloat16), "V and the output projection"
    with PARTS[part](nth(model, 14)):
        result = checked(wb.check(tmp_path / "b.npz")._baseline, model)
    assert result.stage != "single_token"
    assert_true_advice(result, part)


@pytest.mark.parametrize("stage", ["single_token", "attention", "cache", "long_context"])
def test_whatever_a_lone_token_runs_is_named_at_every_later_stage(stage):
    assert all(part in code_to_read(stage, {}, served=False) for part in PARTS if part not in ("Q", "K"))


@pytest.mark.parametrize(
    ("case", "parts"),
    [
        ("llama3", set()),
        ("gemma2", {"sliding window"}),
        ("qwen3moe", {"experts"}),
        ("qwen35moe", {"experts", "recurrent"}),
        ("gpt-oss", {"experts", "sliding window", "sinks"}),
    ],
)
def test_the_advice_follows_the_model_and_the_engine(tmp_path, case, parts):
    words = {"experts", "recurrent", "sliding window", "sinks", "prefix cache", "speculative", "if the model has"}
    for source in written(tmp_path, case):
        traits = wb.check(source, context=CONTEXT)._baseline.about.traits
        for served, more in (False, set()), (True, {"prefix cache", "speculative"}):
            stages = [stage for stage in STAGES if served or stage != "history"]
            advice = " ".join(code_to_read(stage, traits, served) for stage in stages)
            assert {word for word in words if word in advice} == parts | more


def test_a_part_that_an_old_baseline_does_not_record_is_named_as_possible(gemma2):
    result = wb.check(ROOT / "tests/stored/baseline-1.npz", gemma2.with_fault("sliding_window_ignored"))
    assert "the sliding window (if the model has any)" in repr(result) and "experts" not in repr(result)


@pytest.mark.slow
@pytest.mark.parametrize(("case", "fault"), [("llama3", "rope_pairing@checkpoint"), ("qwen2", "rope_pairing")])
def test_interleaved_pairs_on_a_checkpoints_rows_are_named(tmp_path, case, fault):
    folder, path = written(tmp_path, case)
    model, ours = loaded(folder, torch.bfloat16), wb.load(path)
    baseline = wb.check(ours, context=CONTEXT)._baseline
    assert checked(baseline, model).ok
    prompts = [ours.encode(text) for text in ("All human beings are born free", "Everyone has the right to life")]
    with patch(f"{type(model).__module__}.apply_rotary_pos_emb", interleaved_rope()):
        result = checked(baseline, model)
        made = [model.generate(torch.tensor([ids]), max_new_tokens=24, do_sample=False)[0] for ids in prompts]
    assert (result.stage, result.faults) == ("attention", [fault])
    samples = [{"prompt": ids, "ids": all[len(ids) :].tolist()} for ids, all in zip(prompts, made, strict=True)]
    assert wb.blame(ours, samples).faults == [fault]


@pytest.mark.slow
def test_one_added_to_the_norms_is_named_from_a_bfloat16_server(small):
    model = loaded(small[0], torch.bfloat16)
    for name, weight in model.named_parameters():
        weight.data += "norm" in name
    assert checked(small[1], model).faults == ["norm_plus_one"]


@pytest.mark.slow
@pytest.mark.parametrize("base", [100, 1000, 500000])
def test_llama_servers_wrong_rope_base_is_named_at_whichever_stage_it_shows(gemma2, base):
    command = [peer("llama/bin/llama-server"), "-m", resolve("specimen:gemma2"), "--host", "127.0.0.1", "-t", 1]
    with program([*command, "--rope-freq-base", base], "/health") as url:
        result = check_logits(Prober(wb.check(gemma2, context=300)._baseline, Server(url, Options())), None)
    (fault,) = map(FaultSpec.parse, result.faults)
    assert fault == ("rope_base", pytest.approx(base, rel=0.3), "global")
