"""Gathering samples from servers on loopback: stand-ins for each shape of reply, and a real llama-server."""

import itertools
import json
import time
from contextlib import suppress
from dataclasses import replace

import pytest
from servers import program, serve
from support import edited, peer, run

import workbench as wb
from workbench.cli import app
from workbench.diagnostics.blame.collect import collect_samples, probes, without_echo
from workbench.files.source import resolve
from workbench.runners.replies import Completion, Token
from workbench.runners.runner import Options
from workbench.runners.server import Server


def gather(model, url, **options):
    return collect_samples(model, Server(url, Options(**options)))


def engine(model, shape):
    def answer(request):
        if request.command == "GET":
            return 200, b'{"data": [{"id": "m"}]}', {}
        if not request.path.startswith("/v1/"):
            return 404, b"{}", {}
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
@pytest.mark.slow
def test_each_shape_of_reply(gemma2, shape):
    fault = "final_softcap_missing" if shape in ("lists", "entries") else "sliding_window_ignored"
    with serve(engine(gemma2.with_fault(fault), shape)) as url:
        samples, gaps = gather(gemma2, url + "/v1/")
    assert wb.blame(gemma2, samples).faults == [fault]
    assert ([gap.check for gap in gaps] == ["log-probabilities"]) == (shape in ("none", "refuses"))


def drip(request, opening):
    """A byte at a time, each well within the timeout, for twice as long as it."""
    with suppress(ConnectionError):
        for data in [opening] + [b" "] * 20:
            request.wfile.write(data)
            time.sleep(0.1)
    return 200, b"{}", {}


def test_a_busy_server_is_asked_again_for_the_same(gemma2):
    answer, calls = engine(gemma2, "entries"), itertools.count()
    with serve(lambda request: (429, b"{}", {}) if next(calls) in (1, 4) else answer(request)) as url:
        samples, gaps = gather(gemma2, url)
    assert (len(samples), gaps) == (6, []) and all("logprobs" in sample for sample in samples if sample["output"])


@pytest.mark.parametrize("ending", ["<think>\n", "<|sep|><|open|>think<|sep|>", "[THINK]"])
def test_an_echo_of_the_prompts_end_is_cut_unless_it_was_generated(ending):
    made, prompt = Completion(f"{ending}Hm", [], {}, False), f"<|user|>Hi<|assistant|>{ending}"
    assert without_echo(made, prompt) == "Hm"
    assert without_echo(made._replace(tokens=[Token(0, ending.encode())]), prompt) == made.text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "refused", "undecided"),
    [(500, range(1, 6), True), (400, range(1, 6), True), (500, [2], True), (404, [5], False)],
)
def test_probes_that_fail_clear_no_server(gemma2, capsys, status, refused, undecided):
    answer, prompts = engine(gemma2, "entries"), [prompt for prompt, _ in probes(gemma2)]

    def failing(request):
        asked = json.loads(request.body or "{}")
        prompt = asked.get("prompt") or asked.get("messages", [{}])[0].get("content")
        return (status, b"{}", {}) if prompt in [prompts[index] for index in refused] else answer(request)

    with serve(failing) as url:
        assert app(["blame", "specimen:gemma2", "--endpoint", url], standalone_mode=False) == undecided
    assert capsys.readouterr().out.startswith("Undecided" if undecided else "Healthy")


@pytest.mark.parametrize("obeys", [True, False])
def test_ollamas_thinking_is_never_dropped_in_silence(gemma2, obeys):
    def thinking(request):
        status, reply, headers = ollama(gemma2)(request)
        asked, made = json.loads(request.body or "{}"), json.loads(reply)
        if "hello" in asked.get("prompt", "") and asked.get("raw") and not (obeys and asked.get("think") is False):
            made |= {"response": "", "thinking": made["response"]}
        return status, json.dumps(made).encode(), headers

    with serve(thinking) as url:
        samples, gaps = gather(gemma2, url)
    assert [bool(sample["output"]) for sample in samples if sample["chat"]] == ([True] if obeys else [])
    assert any("took the thinking out" in gap.reason for gap in gaps) != obeys


def ollama(model, rendered=None):
    """Its OpenAI route templates every prompt. Its own has a repetition penalty, unless that is turned off."""

    def answer(request):
        if request.command == "GET":
            return 200, b'{"data": [{"id": "m"}]}', {}
        asked = json.loads(request.body)
        if asked.get("_debug_render_only"):
            return 200, json.dumps({"_debug_info": {"rendered_template": rendered}} if rendered else {}).encode(), {}
        made = model.generate(asked["prompt"], 24, chat=not asked.get("raw"))
        reply = {"system_fingerprint": "fp_ollama", "choices": [{"text": made.text}]}
        if request.path == "/api/generate":
            assert asked["options"]["repeat_penalty"] == 1
            reply = {"response": made.text, "done_reason": made.stop_reason}
        return 200, json.dumps(reply).encode(), {}

    return answer


@pytest.mark.slow
def test_ollama_is_asked_by_its_own_route(gemma2):
    with serve(ollama(gemma2)) as url:
        done = run("blame", "specimen:gemma2", "--endpoint", url)
    assert done.returncode == 0 and "Not checked: ollama's chat template" in done.stdout.splitlines()[0]


@pytest.mark.parametrize("system", ["", "Be brief. "])
def test_ollamas_own_template_is_held_against_the_files(gemma2, system):
    with serve(ollama(gemma2, gemma2.tokenizer.render_chat(f"{system}Say hello, in one word."))) as url:
        _, gaps = gather(gemma2, url)
    assert ["Be brief" in gap.reason for gap in gaps if gap.essential] == ([True] if system else [])


def vllm(model, ids):
    """It adds no BOS to a chat, and tells its ids on request, or else only their number."""

    def answer(request):
        if not request.path.endswith("completions"):
            return 404, b"{}", {}
        asked, encode = json.loads(request.body), model.tokenizer.encode
        if "prompt" in asked:
            prompt = encode(asked["prompt"])
        else:
            prompt = encode(model.tokenizer.render_chat(asked["messages"]), add_bos=False)
        made = model.generate(prompt, 24)
        choice = {"text": made.text, "message": {"content": made.text}}
        choice |= {"token_ids": made.ids, "prompt_token_ids": prompt} if ids and asked.get("return_token_ids") else {}
        return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}).encode(), {}

    return answer


@pytest.mark.slow
@pytest.mark.parametrize("ids", [True, False])
@pytest.mark.parametrize("faults", [[], ["bos_doubled"]])
def test_what_a_server_says_of_its_prompts_is_used(gemma3, ids, faults):
    template = gemma3.tokenizer.chat_template.replace("{{ bos_token }}", "")
    model = replace(gemma3, parts=gemma3.parts.with_tokenizer(chat_template=template))
    assert not model.tokenizer.template_has_bos
    with serve(vllm(model.with_fault(*faults), ids)) as url:
        samples, _ = gather(model, url)
    result = wb.blame(model, samples)
    assert (result.verdict, result.faults, result.unchecked) == ("fault" if faults else "healthy", faults, [])


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (
            lambda request: (500, f"bad {request.headers['Authorization']}".encode(), {}),
            r"HTTP 500: bad Bearer \[key\]",
        ),
        (lambda _: (401, b"", {}), "WORKBENCH_API_KEY"),
        (lambda _: (200, b"<html>", {}), "did not answer in JSON"),
        (lambda _: (200, b'{"choices": []}', {}), "no completion"),
        (lambda _: time.sleep(2) or (200, b"{}", {}), "timed out"),
        (lambda request: drip(request, b"HTTP/1.0 200 OK\r\n\r\n"), "timed out"),
        (lambda request: drip(request, b"HTTP/1.0 200 OK\r\nX-Slow: "), "timed out"),
        (lambda _: (200, b" " * (17 << 20), {}), "over 16 MB"),
        (lambda _: (429, b"{}", {}), "stayed busy"),
    ],
)
def test_failures_are_explained_and_the_key_stays_secret(gemma2, monkeypatch, answer, cause):
    monkeypatch.setenv("WORKBENCH_API_KEY", "sk-secret")
    with serve(answer) as url, pytest.raises(wb.WorkbenchError, match=cause) as refusal:
        gather(gemma2, url, timeout=1)
    assert "sk-secret" not in str(refusal.value)


def test_another_services_key_is_never_sent(gemma2, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-secret")
    monkeypatch.delenv("WORKBENCH_API_KEY", raising=False)
    seen = []
    with serve(lambda request: seen.append(str(request.headers)) or (401, b"", {})) as url:
        for ask in lambda: gather(gemma2, url), lambda: wb.check(gemma2, url, context=8):
            with pytest.raises(wb.WorkbenchError, match="WORKBENCH_API_KEY"):
                ask()
    assert seen and not any("sk-secret" in headers or "Authorization" in headers for headers in seen)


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
    assert result["unchecked"] == []


THINKING = (
    "{{ bos_token }}{{ date_string | default('long ago') }}{% for m in messages %}<start_of_turn>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
    "{{ m.content }}<end_of_turn>\n{% endfor %}{% if add_generation_prompt %}<start_of_turn>assistant\n<think>\n"
    "{% if not enable_thinking %}\n</think>\n\n{% endif %}{% endif %}"
)


@pytest.mark.slow
@pytest.mark.parametrize(("options", "status"), [([], 0), (["--chat-template", "chatml"], 1)])
def test_llama_servers_template_variables_and_echo(tmp_path, options, status):
    path = edited(tmp_path / "m.gguf", "specimen:gemma3", {"tokenizer.chat_template": THINKING})
    command = [peer("llama/bin/llama-server"), "-m", path, "--host", "127.0.0.1", "-t", 1, "--jinja", *options]
    with program(command, "/health") as url:
        done = run("blame", path, "--endpoint", url, "--save-samples", tmp_path / "s.jsonl")
    assert done.returncode == status and ("not the file's" in done.stdout) == bool(status), done.stdout
    chat = json.loads((tmp_path / "s.jsonl").read_text().splitlines()[-1])
    assert "<think>" not in chat["output"] and ("date_string" in chat.get("chat_template_kwargs", ())) == (not status)


def test_samples_are_saved_only_from_a_server(gemma2, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="collected from a server"):
        wb.blame(gemma2, {"prompt": "a", "output": "b"}, save_samples=tmp_path / "s.jsonl")
