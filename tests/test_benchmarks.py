"""The shares of right verdicts, each with its pass mark."""

import json
import runpy
import subprocess
import sys
import time

import checkpoints
import pytest
import torch
import transformers as hf
import wrong_engines
from servers import program
from support import ROOT, peer

import workbench as wb
from workbench.faults.fault import FaultSpec
from workbench.runners.checkpoint import open_checkpoint
from workbench.runners.engines import transformers_engine

pytestmark = pytest.mark.slow
FIELD_MARK = 10  # of 12 faults


def test_blame_on_faults_planted_in_a_specimen():
    command = [sys.executable, ROOT / "tools/blame_benchmark.py", "specimen:gemma4"]
    done = subprocess.run(command, capture_output=True, text=True)
    print(done.stdout)
    assert done.returncode == 0, done.stderr[-2000:]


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
    benchmark, model = runpy.run_path(str(ROOT / "tools/blame_benchmark.py")), wb.load(f"specimen:{specimen}", "cpu")
    result = wb.blame(model, benchmark["samples_from"](model.on("reference").with_fault(fault), benchmark["PROMPTS"]))
    assert result.undecided and f"whether it has {fault}" in result.summary


def test_blame_on_bugs_rebuilt_from_public_reports(shared):
    named = 0
    for case, answer in json.loads((shared / "cases/field/answers.json").read_text()).items():
        start = time.monotonic()
        result = wb.blame(peer(f"models/{answer['model']}"), shared / "cases/field" / case)
        print(f"{case}, {time.monotonic() - start:.0f} s: {result.summary}")
        found = [FaultSpec.parse(fault).fault for fault in result.faults]
        truth = [FaultSpec.parse(answer["fault"].split()[0]).fault] if answer["fault"] else []
        assert result.ok == (not truth) and found in ([], truth), f"{case}: {result.summary}"
        named += bool(found)
    assert named >= FIELD_MARK


def test_check_on_bugs_that_are_in_no_table(tmp_path):
    source = checkpoints.random_model("llama3")
    assert wrong_engines.passes(source, checkpoints.write(tmp_path / "m.gguf", "llama3", source))


@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_check_passes_transformers_on_a_real_model(kind):
    model = hf.AutoModelForCausalLM.from_pretrained(peer("models/smol"), dtype=kind)
    assert wb.check(peer("models/smol-f16.gguf"), transformers_engine(model).run).ok


@pytest.mark.parametrize(("kind", "passes"), [(torch.float16, True), (torch.bfloat16, False)])
def test_check_does_not_accuse_a_cache_of_16_bits(kind, passes):
    model = open_checkpoint(str(peer("models/smol")))
    for name, module in model.named_modules():
        if name.endswith(("k_proj", "v_proj")):
            wrong_engines.after(module, lambda x: x.to(kind).float())
    result = wb.check(peer("models/smol-f16.gguf"), transformers_engine(model).run)
    assert (result.ok, result.stage) == (passes, None)


def test_check_passes_llama_server_on_a_real_model():
    source = peer("models/smol-Q4_K_M.gguf")
    with program([peer("llama/bin/llama-server"), "-m", source, "--host", "127.0.0.1", "-t", 2], "/health") as url:
        assert wb.check(source, url).ok


@pytest.mark.parametrize(
    ("name", "stage"), [("last_tile_of_a_product_dropped", "single_token"), ("one_heads_query_lost", "attention")]
)
def test_check_sees_through_a_real_attention_sink(name, stage):
    with wrong_engines.wrong(open_checkpoint(str(peer("models/smol"))), name) as engine:
        assert wb.check(peer("models/smol-f16.gguf"), engine).stage == stage
