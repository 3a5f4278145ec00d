"""`check` and `blame` on real servers. Those with the mark `servers` take most of an hour: `make test-servers`."""

import json
import os
import time

import pytest
from real_servers import SMOL_TEMPLATE, llama_server, mlx, ollama, vllm, vllm_with_bugs
from stand_ins import write_checkpoint, write_tokenizer
from support import edited, peer, run

import workbench as wb
from workbench.kernels.quantized import Quant, QuantizedTensor

pytestmark = pytest.mark.slow
Q8_0, F16 = "models/smol-Q8_0.gguf", "models/smol-f16.gguf"
WITHOUT_A_SOURCE = {"history", "batch", "stream", "request"}
BY_TEXT = WITHOUT_A_SOURCE | {"tokenizer", "template"}
BY_IDS = BY_TEXT | {"single_token", "attention", "cache", "long_context", "sampler", "detokenizer"}
RUNS = 5
LONGEST_CHECK = 120  # seconds

# name: how it is started in a folder, the source that it is checked against, and the stages that it can be asked
SOUND = {
    "llama-server": (lambda folder: llama_server(peer(Q8_0)), Q8_0, BY_IDS),
    "vllm": (lambda folder: vllm(peer("models/smol")), F16, BY_IDS),
    "ollama": (lambda folder: ollama(peer(Q8_0), folder, SMOL_TEMPLATE), Q8_0, BY_TEXT),
    "mlx": (lambda folder: mlx(peer("models/smol-float32"), folder), F16, BY_TEXT),
}


def passed(result):
    return {row["stage"] for row in result.stages if row["result"] == "passes"}


@pytest.fixture(scope="module", params=SOUND)
def sound(request, tmp_path_factory):
    start, source, stages = SOUND[request.param]
    with start(tmp_path_factory.mktemp("server")) as url:
        yield url, peer(source), stages


@pytest.mark.servers
@pytest.mark.parametrize("number", range(RUNS))
def test_a_sound_server_passes_time_after_time(sound, number):
    url, source, stages = sound
    result = wb.check(source, url)
    assert result.ok and passed(result) >= stages, result


@pytest.mark.servers
def test_a_sound_server_passes_with_no_source(sound):
    result = wb.check(None, sound[0])
    assert result.ok and passed(result) == WITHOUT_A_SOURCE, result


def test_llama_server_with_four_slots():
    with llama_server(peer(Q8_0)) as url:
        result = wb.check(peer(Q8_0), url, context=300)
    assert result.ok and passed(result) >= BY_IDS, result


@pytest.mark.timed
def test_a_whole_check_takes_under_two_minutes_on_two_cores():
    with llama_server(peer(Q8_0), threads=2) as url:
        start = time.monotonic()
        done = run("check", peer(Q8_0), "--endpoint", url, env=os.environ | {"OMP_NUM_THREADS": "2"})
        seconds = time.monotonic() - start
    print(f"The check took {seconds:.0f} s.")
    assert done.returncode == 0 and seconds < LONGEST_CHECK, done.stdout + done.stderr


@pytest.mark.servers
def test_ollamas_choice_of_template_loses_the_default_system_prompt(tmp_path):
    with ollama(peer(Q8_0), tmp_path) as url:
        result, blamed = wb.check(peer(Q8_0), url), wb.blame(peer(Q8_0), url)
    assert result.stage == "template" and "system" in result.detail, result
    assert blamed.undecided and "not the file's" in blamed.summary, blamed


@pytest.mark.servers
def test_blame_asks_ollama_past_a_modelfiles_settings(tmp_path):
    with ollama(peer(Q8_0), tmp_path, SMOL_TEMPLATE, "PARAMETER repeat_penalty 1.3", 'PARAMETER stop "the"') as url:
        result = json.loads(run("blame", peer(Q8_0), "--endpoint", url, "--json").stdout)
    assert (result["verdict"], result["unchecked"]) == ("healthy", [])


@pytest.mark.servers
def test_ollama_takes_no_thinking_out_of_a_sample(tmp_path):
    jinja = "{{ bos_token }}{% for turn in messages %}{{ turn.content }} {% endfor %}<think>"
    go = "{{ range .Messages }}{{ if .Thinking }}<think>{{ .Thinking }}</think>{{ end }}{{ .Content }} {{ end }}<think>"
    path = edited(tmp_path / "m.gguf", keys={"tokenizer.chat_template": jinja})
    with ollama(path, tmp_path, f'TEMPLATE """{go}"""') as url:
        result = wb.blame(path, url, save_samples=tmp_path / "samples.jsonl")
        assert wb.check(path, url)
    chat = json.loads((tmp_path / "samples.jsonl").read_text().splitlines()[-1])
    assert (result.ok, result.unchecked) == (True, []) and chat["chat"] and chat["output"], result


@pytest.fixture(scope="module")
def check_vllm(tmp_path_factory):
    """Checks one running vLLM, with the bug that it is given."""
    switch = tmp_path_factory.mktemp("vllm") / "bug"
    with vllm_with_bugs(peer("models/smol"), switch) as url:

        def check(bug):
            switch.write_text(bug)
            return wb.check(peer(F16), url)

        yield check


@pytest.mark.servers
@pytest.mark.parametrize(
    ("bug", "stage", "faults"),
    [
        ("positions_run_on", "batch", []),
        ("positions_restart", "history", []),
        ("rope_style", "attention", ["rope_pairing@checkpoint"]),
        ("norms_plus_one", "single_token", ["norm_plus_one"]),
    ],
)
def test_a_bug_in_vllm(check_vllm, bug, stage, faults):
    result = check_vllm(bug)
    assert (result.stage, result.faults) == (stage, faults), result


@pytest.mark.servers
def test_the_advice_on_vllms_misplaced_values_includes_them(check_vllm):
    result = check_vllm("values_rolled")
    cleared, _, suspected = repr(result).partition("Read this code")
    assert result.stage and not result.faults, result
    assert "V and the output projection" in suspected and " V" not in cleared, result


@pytest.mark.servers
def test_vllms_plugin_adds_one_to_the_norms_of_a_gemma_2_gguf_twice(gemma2, tmp_path):
    """The plugin has that bug as it is, so here the sound twin is the one that is patched."""
    matrices = {name: tensor.values() for name, tensor in gemma2.tensors.items() if tensor.rows > 1}
    path = edited(tmp_path / "m.gguf", tensors={name: QuantizedTensor.of(x, Quant.F16) for name, x in matrices.items()})
    folder, switch = tmp_path / "checkpoint", tmp_path / "bug"
    write_checkpoint(folder, gemma2)  # for its config: the weights come from the GGUF
    (folder / "model.safetensors").unlink()
    write_tokenizer(folder, gemma2)
    with vllm_with_bugs(path, switch, "--tokenizer", folder) as url:
        result = wb.check(path, url)
        assert (result.stage, result.faults) == ("single_token", ["norm_plus_one"]), result
        switch.write_text("norms_less_one")
        assert wb.check(path, url)
