"""`check` on servers on loopback: a stand-in that runs a faulty model, and a real llama-server."""

import json

import pytest
import torch
from servers import program, serve
from support import peer

import workbench as wb
from workbench.files.source import resolve

CONTEXT = 100


def server(model, logprobs=True):
    """It keeps no cache between requests, and gives log-probabilities from before any penalty."""
    tokenizer = model.tokenizer

    def entry(id, row):
        return {"id": id, "token": "", "bytes": list(tokenizer.piece(id)), "logprob": float(row[id])}

    def answer(request):
        if not request.path.endswith("completions"):
            return 404, b"{}", {}
        asked = json.loads(request.body)
        if not logprobs and isinstance(asked.get("prompt"), list):
            return 400, b'{"error": "a prompt must be text"}', {}
        made = model.generate(asked.get("prompt") or asked["messages"], asked["max_tokens"])
        cache = model.decoder.new_cache(len(made.prompt_ids) + len(made.ids))
        rows = [model.decoder.logits(model.decoder.prefill([(cache, made.prompt_ids)]))]
        rows += map(model.decoder.decoding.stepper(cache), made.ids[:-1])
        rows = torch.cat(rows).log_softmax(1)
        content = [
            entry(id, row) | {"top_logprobs": [entry(top, row) for top in row.topk(20).indices.tolist()]}
            for id, row in zip(made.ids or [int(rows.argmax())], rows, strict=True)
        ]
        stops = [asked["stop"]] if isinstance(asked.get("stop"), str) else asked.get("stop", [])
        end = min((made.text.index(stop) for stop in stops if stop in made.text), default=None)
        text, finish = made.text[:end], made.stop_reason if end is None else "stop"
        choice = {"text": text, "message": {"content": text}, "finish_reason": finish}
        choice |= {"logprobs": {"content": content}} if logprobs else {}
        usage = {"prompt_tokens": len(made.prompt_ids), "prompt_tokens_details": {"cached_tokens": 0}}
        return 200, json.dumps({"choices": [choice], "usage": usage}).encode(), {}

    return answer


def test_a_sound_server_passes_every_stage_that_it_can_show(gemma2):
    with serve(server(gemma2)) as url:
        result = wb.check(gemma2, url, context=CONTEXT)
    assert result.ok and result._passed == [
        "history", "request", "batch", "tokenizer", "template", "single_token", "attention", "cache", "long_context",
        "sampler", "detokenizer",
    ]  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize(
    "fails_on", [lambda asked: "messages" in asked, lambda asked: len(asked.get("prompt", "")) == 100]
)
@pytest.mark.parametrize(("status", "undecided"), [(500, True), (400, False)])
def test_a_server_that_breaks_on_a_probe_does_not_pass(gemma2, fails_on, status, undecided):
    sound = server(gemma2)
    with serve(lambda r: (status, b"{}", {}) if fails_on(json.loads(r.body or "{}")) else sound(r)) as url:
        result = wb.check(gemma2, url, context=CONTEXT)
    assert (result.ok, result.undecided) == (not undecided, undecided) and result.unchecked


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "stage"),
    [
        ("bos_missing", "tokenizer"),
        ("template_not_applied", "template"),
        ("activation_swapped", "single_token"),
        ("causal_mask_missing", "mask"),
        ("rope_pairing", "attention"),
        ("position_offset:-prompt", "cache"),
        ("sliding_window_ignored", "long_context"),
        ("repetition_penalty:3", "sampler"),
        ("detokenizer_bytes@latin1", "detokenizer"),
    ],
)
def test_each_stage_of_a_server(gemma2, fault, stage):
    with serve(server(gemma2.with_fault(fault))) as url:
        result = wb.check(gemma2, url, context=CONTEXT)
    named = [name.partition(":")[0] for name in result.faults]
    assert (result.stage, named) == (stage, [fault.partition(":")[0]]), result


@pytest.mark.slow
@pytest.mark.parametrize(("faults", "stage"), [((), None), (("rope_pairing",), "attention")])
def test_a_server_that_takes_only_text_is_never_cleared(gemma2, faults, stage):
    with serve(server(gemma2.with_fault(*faults), logprobs=False)) as url:
        result = wb.check(gemma2, url, context=CONTEXT)
    assert (result.ok, result.undecided, result.stage) == (False, not faults, stage)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "stage"),
    [
        ([], None),
        (["--rope-freq-base", 100], "attention"),
        (["--chat-template", "chatml"], "template"),
        (["--repeat-penalty", 2], "sampler"),
    ],
)
def test_a_real_llama_server(options, stage):
    command = [peer("llama/bin/llama-server"), "-m", resolve("specimen:gemma2"), "--host", "127.0.0.1", "-t", 1]
    with program([*command, *options], "/health") as url:
        result = wb.check("specimen:gemma2", url)
    assert (result.ok, result.stage) == (not stage, stage), result


@pytest.mark.slow
def test_a_server_of_another_model_is_named_as_such(gemma2, gemma3):
    listed, answer = (200, b'{"data": [{"id": "models/other.gguf"}]}', {}), server(gemma3)
    with serve(lambda request: listed if request.command == "GET" else answer(request)) as url:
        assert "calls its model other.gguf" in wb.check(gemma2, url, context=CONTEXT).detail
        assert "other.gguf" not in repr(wb.check(gemma3, url, context=20))
