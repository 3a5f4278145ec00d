"""Servers that depart from OpenAI's interface, as stand-ins that answer in their shapes, and a publisher's penalty."""

import json
from contextlib import suppress

import pytest
import torch
import transformers as hf
from real_servers import llama_server
from servers import serve
from stand_ins import write_checkpoint, write_tokenizer
from support import edited, peer

import workbench as wb
from workbench.diagnostics.check.baseline import make_baseline
from workbench.diagnostics.check.prober import Prober
from workbench.runners.opening import open_runner
from workbench.runners.spelling import spellings_of

CONTEXT = 40


def greedy(model, prompt, count, top):
    """The prompt's ids, and the likeliest ids at each step with their log-probabilities."""
    ids, steps = model.encode(prompt), []
    made = list(ids)
    while len(steps) < count and not (steps and made[-1] in model.tokenizer.stop_ids):
        best = model.logits(made)[-1].log_softmax(0).topk(top)
        steps.append(list(zip(best.indices.tolist(), best.values.tolist(), strict=True)))
        made.append(steps[-1][0][0])
    return ids, steps


def sglang(model):
    """It names tokens by their text alone, and writes a part of a character in Latin-1."""

    def name(id):
        with suppress(UnicodeDecodeError):
            return model.tokenizer.piece(id).decode()
        return model.tokenizer.piece(id).decode("latin-1")

    def answer(request):
        asked = json.loads(request.body or "{}")
        if not isinstance(asked.get("prompt"), list):  # which leaves the stages that need ids
            return 400, b"{}", {}
        prompt, steps = greedy(model, asked["prompt"], asked["max_tokens"], asked.get("logprobs", 1))
        ids = [step[0][0] for step in steps]
        logprobs = {
            "tokens": list(map(name, ids)),
            "token_logprobs": [step[0][1] for step in steps],
            "top_logprobs": [{name(id): logprob for id, logprob in step} for step in steps],
        }
        choice = {"text": model.tokenizer.decode(ids), "token_ids": ids, "logprobs": logprobs}
        return 200, json.dumps({"choices": [choice], "usage": {"prompt_tokens": len(prompt)}}).encode(), {}

    return answer


def mlx(model):
    """Its likeliest tokens come in no order, and the first stands for the chosen one."""

    def answer(request):
        if not request.path.endswith("completions"):
            return 404, b"Not Found", {}
        asked = json.loads(request.body)
        if not isinstance(asked.get("logprobs", False), bool):
            return 400, b'{"error": "logprobs must be of type bool"}', {}
        if asked.get("top_logprobs", 0) > 11:
            return 400, b'{"error": "top_logprobs must be at most 11"}', {}
        _, steps = greedy(model, asked.get("prompt") or asked["messages"], 12, asked.get("top_logprobs", 1))
        content = [{"id": step[0][0], "logprob": step[0][1]} for step in steps]
        if "top_logprobs" in asked:
            tops = [[{"id": id, "token": f"<{id}>", "logprob": p} for id, p in reversed(step)] for step in steps]
            content = [top[0] | {"top_logprobs": top} for top in tops]
        text = model.tokenizer.decode([step[0][0] for step in steps])
        choice = {"text": text, "message": {"content": text}, "logprobs": {"content": content}}
        return 200, json.dumps({"choices": [choice]}).encode(), {}

    return answer


def test_a_text_keeps_every_id_that_may_print_it():
    pieces = [b"\n", b" the", b"the", b"\n", b"\xe9", "é".encode(), "東".encode()]
    assert spellings_of(pieces) == {"\n": [0, 3], " the": [1], "the": [2], "東": [6]}
    assert spellings_of(pieces, space_prefix=True)["the"] == [1, 2]


def test_no_token_is_given_anothers_probability_or_taken_for_unlikely(gemma2):
    ids = gemma2.encode("Article 1.\nAll human beings are born free and equal in dignity and rights.\n")
    reference = open_runner(gemma2)
    with serve(sglang(gemma2)) as url:
        server = open_runner(url)
        server.expect([], reference.vocab_size, reference.spell)
        rows = server.logits([[id] for id in ids])
    exact = gemma2.logits(ids).log_softmax(1)
    assert rows.isnan().any() and rows.isneginf().any() and rows.isfinite().sum(1).min() > 3
    assert torch.allclose(rows[rows.isfinite()], exact[rows.isfinite()], atol=1e-3)
    assert not rows.gather(1, exact.topk(19).indices).isneginf().any()


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["GGUF", "checkpoint", "baseline"])
@pytest.mark.parametrize(("faults", "stage"), [((), None), (("rope_pairing",), "attention")])
def test_sglang(gemma2, tmp_path, kind, faults, stage):
    source = gemma2 if kind == "GGUF" else tmp_path / kind
    if kind == "checkpoint":
        write_checkpoint(source, gemma2)
        write_tokenizer(source, gemma2)
    if kind == "baseline":
        source = source.with_suffix(".npz")
        wb.check(gemma2, context=CONTEXT).save_baseline(source)
    with serve(sglang(gemma2.with_fault(*faults))) as url:
        result = wb.check(source, url, "bfloat16", context=None if kind == "baseline" else CONTEXT)
    assert (result.ok, result.stage) == (not stage, stage) and "single_token" in list(result.table["stage"]), result


@pytest.mark.slow
def test_a_checkpoint_and_its_gguf_spell_alike():
    theirs, ours = (open_runner(peer(f"models/{name}")).spell() for name in ("smol", "smol-Q8_0.gguf"))
    assert len(theirs) > 48_000 and theirs == ours


def test_a_dialect_is_learnt_though_the_first_request_breaks(gemma2):
    broken, answer = [(500, b"{}", {})], mlx(gemma2)
    with serve(lambda request: broken.pop() if broken and request.body else answer(request)) as url:
        assert open_runner(url).dialect.name == "mlx_lm.server"


def test_mlxs_choice_is_its_likeliest_token(gemma2):
    with serve(mlx(gemma2)) as url:
        made = open_runner(url).complete("All human beings", 12)
    assert [token.id for token in made.tokens] == gemma2.generate("All human beings", 12).ids
    assert {len(token.top) for token in made.tokens} == {11}


@pytest.mark.slow
@pytest.mark.parametrize("faults", [[], ["final_softcap_missing"]])
def test_mlxs_log_probabilities_show_what_its_text_cannot(gemma2, faults):
    with serve(mlx(gemma2.with_fault(*faults))) as url:
        result = wb.blame(gemma2, url)
    assert (result.ok, result.faults, result.unchecked) == (not faults, faults, [])


@pytest.mark.slow
@pytest.mark.parametrize(("options", "stage"), [([], None), (["--repeat-penalty", 3], "sampler")])
def test_only_the_publishers_own_penalty_may_be_on_by_default(tmp_path, options, stage):
    path = edited(tmp_path / "m.gguf", keys={"general.sampling.penalty_repeat": 1.5})
    with llama_server(path, *options) as url:
        server = open_runner(url)
        assert server.complete("a a a a", 24).text != server.complete("a a a a", 24, repeat_penalty=1).text
        assert wb.check(path, url, context=CONTEXT).stage == stage


def test_a_checkpoints_penalty_is_in_its_generation_config(gemma2, tmp_path):
    write_checkpoint(tmp_path, gemma2)
    hf.GenerationConfig(repetition_penalty=1.05).save_pretrained(tmp_path)
    assert open_runner(tmp_path).penalty == 1.05


@pytest.mark.slow
def test_probabilities_that_underflow_in_llama_server_are_no_error(tmp_path):
    sharp = {"gemma2.final_logit_softcapping": 1e4}
    source = edited(tmp_path / "m.gguf", keys=sharp, tensors={"output_norm.weight": lambda weight: 20 * weight})
    with llama_server(source) as url:
        prober = Prober(make_baseline(open_runner(source), 20), open_runner(url))
        prober.precision = "int8"
        assert prober.baseline.of("short", "summary")[:, -1].min() < -110
        assert not prober.failing("single_token") and not prober.failing("attention")
