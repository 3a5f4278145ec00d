"""Gathering samples from servers on loopback: stand-ins for each shape of reply, and a real llama-server."""

import json
import time

import pytest
from servers import program, serve
from support import peer, run

import workbench as wb
from workbench.diagnose.blame.endpoint import gather
from workbench.files.source import resolve


def engine(model, shape):
    def answer(request):
        if request.command == "GET":
            return 200, b'{"data": [{"id": "m"}]}', {}
        asked = json.loads(request.body)
        if shape == "refuses" and "logprobs" in asked:
            return 400, b'{"error": "logprobs are not supported"}', {}
        made = model.generate(asked.get("prompt") or asked["messages"], 24)
        tokens = [model.tokenizer.decode([id], special=True) for id in made.ids]
        logprobs = (-model.losses(made.prompt_ids + made.ids, len(made.prompt_ids))).tolist() if tokens else []
        shapes = {
            "lists": {"tokens": tokens, "token_logprobs": logprobs},
            "entries": {
                "content": [
                    {"token": t, "logprob": p, "bytes": list(t.encode())} for t, p in zip(tokens, logprobs, strict=True)
                ]
            },
        }
        choice = {
            "text": made.text,
            "message": {"content": made.text},
            "logprobs": shapes.get(shape),
            "finish_reason": made.stop_reason,
        }
        return 200, json.dumps({"choices": [choice]}).encode(), {}

    return answer


@pytest.mark.parametrize("shape", ["lists", "entries", "none", "refuses"])
def test_each_shape_of_reply(gemma2, shape):
    fault = "final_softcap_missing" if shape in ("lists", "entries") else "sliding_window_ignored"
    with serve(engine(gemma2.with_fault(fault), shape)) as url:
        samples, notes = gather(gemma2, url + "/v1/")
    assert wb.blame(gemma2, samples).faults == [fault]
    assert ("no log-probabilities" in " ".join(notes)) == (shape in ("none", "refuses"))


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (
            lambda request: (500, f"bad {request.headers['Authorization']}".encode(), {}),
            r"HTTP 500: bad Bearer \[key\]",
        ),
        (lambda _: (401, b"", {}), "OPENAI_API_KEY"),
        (lambda _: (200, b"<html>", {}), "did not answer in JSON"),
        (lambda _: (200, b'{"choices": []}', {}), "no completion"),
        (lambda _: time.sleep(2) or (200, b"{}", {}), "timed out"),
    ],
)
def test_failures_are_explained_and_the_key_stays_secret(gemma2, monkeypatch, answer, cause):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    with serve(answer) as url, pytest.raises(wb.WorkbenchError, match=cause) as refusal:
        gather(gemma2, url, timeout=1)
    assert "sk-secret" not in str(refusal.value)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "verdict", "faults"),
    [([], "healthy", []), (["--override-kv", "gemma3.rope.freq_base=float:10000"], "fault", ["rope_base:10000"])],
)
def test_a_real_llama_server(options, verdict, faults):
    command = [
        peer("llama/bin/llama-server"),
        "-m",
        resolve("specimen:gemma3"),
        "--host",
        "127.0.0.1",
        "-t",
        1,
        *options,
    ]
    with program(command, "/health") as url:
        done = run("blame", "specimen:gemma3", "--endpoint", url, "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["verdict"], result["faults"]) == (bool(faults), verdict, faults)
    assert not any("left out" in note or "text alone" in note for note in result["notes"])
