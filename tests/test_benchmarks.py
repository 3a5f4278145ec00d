"""The shares of right verdicts that the docs claim, each held just under its claim."""

import json
import runpy

import checkpoints
import pytest
import torch
import transformers as hf
import wrong_engines
from servers import program
from support import ROOT, SHARED, peer

import workbench as wb
from workbench.faults.fault import FaultSpec
from workbench.runners.opening import open_runner
from workbench.runners.pretrained import open_checkpoint

pytestmark = pytest.mark.benchmark
BLAME = runpy.run_path(str(ROOT / "tools/blame_benchmark.py"))
SLACK = 2  # cases that another processor's rounding may turn, since it changes the text too
MOST_CALLED_HEALTHY = 2  # each changes one close choice, just as rounding does
FIELD = SHARED / "cases/field/answers.json"
FIELD_CASES = json.loads(FIELD.read_text()) if FIELD.exists() else {"absent": None}


def test_blame_on_faults_planted_in_the_specimens():
    recorded, right = json.loads((ROOT / "tests/verdicts/blame.json").read_text()), BLAME["RIGHT"]
    found = {(source, case): kind for source in recorded for case, kind in BLAME["outcomes"](source).items()}
    before = {(source, case): kind for source, cases in recorded.items() for case, kind in cases.items()}
    worse = {case: found.get(case, "the same text") for case in before if before[case] == right != found.get(case)}
    assert len(worse) <= SLACK, worse
    assert [case for case in worse if case[1] not in wb.FAULTS] == [], "a healthy engine did not pass"
    assert [case for case, kind in found.items() if kind == BLAME["WRONG"]] == []
    called_healthy = [case for case, kind in found.items() if kind == "healthy"]
    assert len(called_healthy) <= MOST_CALLED_HEALTHY, called_healthy


@pytest.mark.parametrize(
    ("specimen", "fault"),
    [
        ("gemma2", "attention_scale"),
        ("gemma2", "bos_missing"),
        ("gemma2", "bos_doubled"),
        ("gemma3", "stop_token_missing"),
        ("gemma3", "merges_unranked"),
    ],
)
def test_the_benchmarks_quiet_faults_are_not_called_healthy(specimen, fault):
    model = wb.load(f"specimen:{specimen}", "cpu")
    result = wb.blame(model, BLAME["samples_from"](model.on("reference").with_fault(fault), BLAME["PROMPTS"]))
    assert result.undecided and f"whether it has {fault}" in result.summary


@pytest.mark.parametrize("case", FIELD_CASES)
def test_blame_on_bugs_rebuilt_from_public_reports(shared, case):
    answer = FIELD_CASES[case]
    result = wb.blame(peer(f"models/{answer['model']}"), shared / "cases/field" / case)
    truth = [FaultSpec.parse(answer["fault"].split()[0]).fault] if answer["fault"] else []
    assert result.ok == (not truth), result.summary
    assert [FaultSpec.parse(fault).fault for fault in result.faults] == truth, result.summary


def test_check_on_bugs_that_are_in_no_table(tmp_path):
    source = checkpoints.random_model("llama3")
    assert wrong_engines.missed(source, checkpoints.write(tmp_path / "m.gguf", "llama3", source)) == []


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_check_passes_transformers_on_a_real_model(kind):
    model = hf.AutoModelForCausalLM.from_pretrained(peer("models/smol"), dtype=kind)
    assert wb.check(peer("models/smol-f16.gguf"), open_runner(model).logits).ok


@pytest.mark.parametrize("kind", [torch.float16, torch.bfloat16])
def test_check_does_not_accuse_a_cache_of_16_bits(kind):
    """One in bfloat16 errs by about all that float16 is allowed, so it may pass or be left undecided."""
    model = open_checkpoint(str(peer("models/smol")))
    for name, module in model.named_modules():
        if name.endswith(("k_proj", "v_proj")):
            wrong_engines.after(module, lambda x: x.to(kind).float())
    result = wb.check(peer("models/smol-f16.gguf"), open_runner(model).logits)
    assert result.stage is None and (result.ok or kind is torch.bfloat16)


def test_check_passes_llama_server_on_a_real_model():
    source = peer("models/smol-Q4_K_M.gguf")
    with program([peer("llama/bin/llama-server"), "-m", source, "--host", "127.0.0.1", "-t", 1], "/health") as url:
        assert wb.check(source, url).ok


@pytest.mark.parametrize(
    ("name", "stage"), [("last_tile_of_a_product_dropped", "single_token"), ("one_heads_query_lost", "attention")]
)
def test_check_sees_through_a_real_attention_sink(name, stage):
    with wrong_engines.wrong(open_checkpoint(str(peer("models/smol"))), name) as engine:
        assert wb.check(peer("models/smol-f16.gguf"), engine).stage == stage


@pytest.mark.parametrize("scale", [1, 8])
def test_check_holds_a_server_in_bfloat16_to_that_against_a_checkpoint(scale):
    """By int8's tolerance, which is four times as wide, layer 9's scores could be 8 times too large."""
    model = hf.AutoModelForCausalLM.from_pretrained(peer("models/smol"), dtype=torch.bfloat16)
    wrong_engines.after(model.model.layers[9].self_attn.q_proj, lambda q: scale * q)
    result = wb.check(peer("models/smol"), wrong_engines.TopTwenty(model), context=100)
    assert (result.ok, result.precision) == (scale == 1, "bfloat16")
