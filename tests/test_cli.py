"""The commands, and their exit statuses."""

import json
import re
import sys

import numpy as np
import pytest
from support import edited, norm_names, peer, run

from workbench.cli import app, main


@pytest.fixture
def command(monkeypatch, capsys):
    def call(*words):
        monkeypatch.setattr(sys, "argv", ["workbench", *map(str, words)])
        monkeypatch.setattr("warnings.showwarning", None)
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return call


def test_generate(command):
    status, out, _ = command("generate", "specimen:gemma3", "All human beings are born", "--max-tokens", 6)
    assert (status, out[:15]) == (0, " free and equal")


def test_inspect_needs_no_pytorch():
    done = run("inspect", "--json", env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert json.loads(done.stdout)["metadata"]["gemma2.block_count"] == 4
    assert "torch" not in done.stderr


def test_doctor_and_repair(command, tmp_path):
    path = edited(tmp_path / "m.gguf", tensors=dict.fromkeys(norm_names(), lambda w: w + 1))
    status, out, _ = command("doctor", path, "--repair", tmp_path / "out.gguf", "--json")
    assert (status, json.loads(out)["ok"], json.loads(out)["repair"]["changes"]) == (
        1,
        False,
        ["Subtracted 1 from all 17 norms."],
    )
    assert command("doctor", tmp_path / "out.gguf", "--markdown")[0] == 0


def test_compare_and_blame(command, tmp_path, gemma2):
    status, out, _ = command("compare", "specimen:gemma2", "specimen:gemma2", "--fault", "rope_pairing", "--json")
    assert (status, json.loads(out)["first_mismatch"]) == (1, "blk.0.q")
    (tmp_path / "s.jsonl").write_text(json.dumps({"prompt": "All", "output": gemma2.generate("All", 9).text}))
    status, out, _ = command("blame", "specimen:gemma2", tmp_path / "s.jsonl")
    assert (status, out[:7]) == (0, "Healthy")


def test_bench_takes_turns_with_a_peer(command, tmp_path):
    peer = tmp_path / "llama-bench"
    records = json.dumps([{"n_gen": 0, "avg_ts": 8}, {"n_gen": 4, "avg_ts": 2}])
    peer.write_text(f"#!/bin/sh\necho $@ >> {tmp_path}/calls\necho '{records}'")
    peer.chmod(0o755)
    status, out, _ = command(
        "bench", "--prompt-tokens", 16, "--new-tokens", 4, "--backend", "cpu", "--against", peer, "--json"
    )
    result = json.loads(out)
    assert (status, result["backend"]) == (0, "cpu")
    assert result["prefill_ratio"] == pytest.approx(result["prefill_tokens_per_second"] / 8)
    assert result["decode_ratio"] == pytest.approx(result["decode_tokens_per_second"] / 2)
    assert (tmp_path / "calls").read_text().count(f"-p 16 -n 4 -d 0 -t {result['threads']} ") == 3


def test_a_batch_is_timed_beside_the_peers_and_each_ratio_has_an_interval(command, tmp_path):
    peer, batched = tmp_path / "llama-bench", tmp_path / "llama-batched-bench"
    peer.write_text(f"#!/bin/sh\necho '{json.dumps([{'n_gen': 0, 'avg_ts': 1e9}, {'n_gen': 4, 'avg_ts': 2}])}'")
    peer.chmod(0o755)
    words = "bench", "--prompt-tokens", 16, "--new-tokens", 4, "--batch", 3, "--repeats", 6, "--against", peer
    status, _, error = command(*words)
    assert status == 2 and "build the target llama-batched-bench" in error
    row = "|     1 |      4 |    3 |     15 |    0.036 |   224.72 |    0.993 |     5.00 |    1.028 |   256.77 |"
    batched.write_text(f"#!/bin/sh\necho $@ >> {tmp_path}/calls\necho '{row}'")
    batched.chmod(0o755)
    result = json.loads(command(*words, "--json")[1])
    rates = np.array(result["speeds"]["batch"]) / 5
    assert result["ratios"]["batch"] == pytest.approx([np.median(rates), min(rates), max(rates)])
    assert (tmp_path / "calls").read_text().count("-npp 1 -ntg 4 -npl 3 ") == 6
    assert re.search(r"prefill, to llama.cpp.*slower\n.*decode, to llama.cpp.*faster", command(*words)[1])


def test_the_fork_is_named_and_told_to_repack(command, tmp_path):
    peer, records = tmp_path / "llama-bench", json.dumps([{"n_gen": 0, "avg_ts": 8}, {"n_gen": 4, "avg_ts": 2}])
    usage = '[ $1 = --help ] && echo "-rtr, --run-time-repack" && exit'
    peer.write_text(f"#!/bin/sh\n{usage}\necho $@ >> {tmp_path}/calls\necho '{records}'")
    peer.chmod(0o755)
    status, out, _ = command("bench", "--prompt-tokens", 16, "--new-tokens", 4, "--against", peer)
    assert status == 0 and "times ik_llama.cpp" in out
    assert (tmp_path / "calls").read_text().count("-n 4 -rtr 1 -t") == 3
    status, _, error = command("bench", "--depth", 8, "--against", peer)
    assert status == 2 and "at a depth" in error


def test_a_real_build_of_the_fork_is_taken(command):
    words = "--prompt-tokens", 8, "--new-tokens", 2, "--repeats", 1, "--against", peer("ik/bin/llama-bench")
    status, out, _ = command("bench", peer("models/smol-Q4_0.gguf"), *words)
    assert status == 0 and "times ik_llama.cpp" in out


def test_a_baseline_without_avx_is_refused(command):
    status, _, error = command("bench", "--against", peer("llama/bin/llama-bench"))
    assert status == 2 and "without AVX" in error


@pytest.mark.parametrize(
    "words",
    [
        ["inspect", "absent\n.gguf"],
        ["report", "absent.gguf"],
        ["report", "--only", "nope"],
        ["report", "-p", "nope", "1"],
        ["report", "-p", "max_tokens", "many"],
        ["generate", "specimen:gemma2", "a", "--fault", "nope"],
        ["generate", "specimen:gemma2", "a", "--backend", "nope"],
        ["generate", "specimen:gemma2", "a", "--max-tokens", "many"],
        ["bench", "--new-tokens", "0"],
        ["blame", "specimen:gemma2"],
        ["perplexity", "specimen:gemma2", "absent.txt"],
        ["doctor", "--no-probe", "--repair", "absent/out.gguf"],
    ],
    ids=" ".join,
)
def test_bad_input_is_one_line_and_status_2(command, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    status, out, error = command(*words)
    assert (status, out, error.count("\n")) == (2, "", 1)


@pytest.mark.parametrize("words", ["doctor", "judge {text} --model", "check --context 8 --engine my_sound_engine:run"])
def test_a_diagnosis_takes_a_back_end_and_names_it(tmp_path, monkeypatch, capsys, words):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_sound_engine.py").write_text("import workbench as wb\nrun = wb.load('specimen:gemma2')")
    (tmp_path / "t.txt").write_text("All human beings are born free and equal in dignity and rights.")
    arguments = [*words.format(text="t.txt").split(), "specimen:gemma2", "--json", "--backend"]
    assert app([*arguments, "reference"], standalone_mode=False) == 0
    assert json.loads(capsys.readouterr().out)["backend"] == "reference"
