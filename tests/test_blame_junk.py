"""SmolLM2 with 1 added to every norm is chaotic: two engines that have the fault print different junk."""

import subprocess
from dataclasses import replace

import pytest
from support import edited, norm_names, peer

import workbench as wb
from workbench.kernels.quantized import QuantizedTensor

pytestmark = pytest.mark.benchmark
PROMPT_SETS = [
    ["It was a dark and stormy night", "Rewrite this sentence about a bust of", "Write a blog post about how to"],
    ["The capital of France is", "Once upon a time", "def fibonacci(n):"],
]


@pytest.fixture(scope="module")
def smol():
    return wb.load(peer("models/smol-Q8_0.gguf"), "cpu")


@pytest.mark.parametrize("prompts", PROMPT_SETS)
def test_llama_cpps_junk_is_named(smol, tmp_path, prompts):
    source = smol.file.paths[0]
    shifted = edited(tmp_path / "m.gguf", source, tensors=dict.fromkeys(norm_names(source), lambda w: w + 1))
    command = [peer("llama/bin/llama-completion"), "-m", shifted, "-n", "48", "--temp", "0", "-no-cnv", "-c", "256"]
    printed = [subprocess.run([*command, "-p", p], input=b"", capture_output=True, check=True).stdout for p in prompts]
    samples = [{"prompt": p, "output": text.decode(errors="replace")} for p, text in zip(prompts, printed, strict=True)]
    result = wb.blame(smol, samples)
    assert (result.verdict, result.faults) == ("fault", ["norm_plus_one"])


def test_other_junk_is_not(smol):
    halves = {name: QuantizedTensor.of(smol.tensors[name].values() + 0.5) for name in norm_names(smol.file.paths[0])}
    engine, prompts = replace(smol, parts=replace(smol.parts, tensors={**smol.tensors, **halves})), PROMPT_SETS[1]
    made = engine.generate_many(prompts, 32)
    result = wb.blame(smol, [{"prompt": p, "output": each.text} for p, each in zip(prompts, made, strict=True)])
    assert (result.verdict, result.faults) == ("unknown", [])
