"""Thinking in each family's format, and the template variables that turn it on."""

import itertools
import json
from dataclasses import replace

import numpy as np
import pytest
from gguf import TokenType
from support import edited, peer, run, scripted
from transformers.utils.chat_template_utils import render_jinja_template

import workbench as wb
from workbench.text.reasoning import ReasoningSplitter

HARMONY = ["<|start|>", "<|channel|>", "<|message|>", "<|end|>", "<|return|>", "<|call|>"]
ANALYSIS, FINAL = "<|channel|>analysis<|message|>", "<|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("mode", "streaming", "prompt", "text", "expected"),
    [
        ("none", False, "", "<think>a b</think>\n\nc", ("<think>a b</think>\n\nc", "")),
        ("deepseek", True, "", "<think>\na b\n</think>\n\nc", ("c", "a b")),
        ("deepseek", True, "", "<think>a </thi b", ("", "a </thi b")),
        ("deepseek", True, "", "<thin ice", ("<thin ice", "")),
        ("deepseek-legacy", True, "", "<think>a</think>c", ("<think>a</think>c", "a")),
        ("deepseek-legacy", False, "", "<think>a</think>c", ("c", "a")),
        ("auto", True, "assistant\n<think>\n", "a\n</think>\n\nc", ("c", "a")),
        ("auto", True, "<think>\n\n</think>\n\n", "c", ("c", "")),
        ("auto", True, "", "[THINK]a[/THINK]c [1]", ("c [1]", "a")),
        ("auto", True, "", "<|channel>thought\na<channel|>c", ("c", "a")),
        ("auto", True, "", f"{ANALYSIS}a<|end|>{FINAL}c", ("c", "a")),
        ("auto", True, "", f"{ANALYSIS}a<|end|><|start|>assistant{ANALYSIS}b", ("", "a\nb")),
        ("auto", True, "", "<|channel|>final<|message|>c", ("c", "")),
    ],
)
def test_thinking_splits_wherever_the_tokens_are_cut(mode, streaming, prompt, text, expected):
    for first, second in itertools.combinations(range(len(text)), 2):
        splitter = ReasoningSplitter(mode, prompt=prompt, streaming=streaming)
        pieces = [
            splitter.feed(text[:first]),
            splitter.feed(text[first:second]),
            splitter.feed(text[second:], last=True),
        ]
        assert ("".join(pieces), "".join(piece.reasoning for piece in pieces)) == expected


def test_a_generation_separates_its_thinking(gemma2):
    ids = gemma2.tokenizer.encode("<think>hm</think>yes<eos>", add_bos=False)
    generation = scripted(gemma2, ids).generate("x", reasoning_format="deepseek")
    assert (generation.text, generation.reasoning) == ("yes", "hm")


def with_markers(path, model, markers):
    tokens, types = list(model.tokenizer.vocabulary.tokens), np.array(model.tokenizer.vocabulary.types, np.int32)
    tokens[-len(markers) :], types[-len(markers) :] = markers, TokenType.CONTROL
    return wb.load(edited(path, keys={"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}))


@pytest.mark.parametrize("end", ["<|return|>", "<|call|>"])
def test_in_harmony_a_message_ends_and_the_turn_goes_on(tmp_path, gemma2, end):
    model = with_markers(tmp_path / "m.gguf", gemma2, HARMONY)
    ids = model.tokenizer.encode(f"{ANALYSIS}hm<|end|>{FINAL}yes{end}more", add_bos=False)
    generation = scripted(model, ids).generate("x")
    assert (generation.text, generation.reasoning, generation.stop_reason) == ("yes", "hm", "stop")


def test_elsewhere_the_same_marker_ends_the_turn(tmp_path, gemma2):
    model = with_markers(tmp_path / "m.gguf", gemma2, ["<|end|>"])
    assert scripted(model, model.tokenizer.encode("yes<|end|>more", add_bos=False)).generate("x").text == "yes"


@pytest.mark.parametrize(
    ("name", "variables"),
    [
        ("google-gemma-4-31B-it", {"enable_thinking": True}), ("Qwen3.5-4B", {"enable_thinking": False}),
        ("openai-gpt-oss-120b", {"reasoning_effort": "high", "model_identity": "A test."}),
        ("mistralai-Ministral-3-14B-Reasoning-2512", {}), ("microsoft-Phi-3.5-mini-instruct", {}),
    ],
)  # fmt: skip
def test_published_templates_render_as_in_transformers(gemma2, name, variables):
    template = peer(f"src/*/vendor/llama.cpp/models/templates/{name}.jinja").read_text()
    model = replace(gemma2, parts=gemma2.parts.with_tokenizer(chat_template=template))
    turns = [{"role": role, "content": f"From {role}."} for role in ("system", "user", "assistant", "user")]
    options = {"chat_template": template, "add_generation_prompt": True, "bos_token": "<bos>", "eos_token": "<eos>"}
    (expected,), _ = render_jinja_template([turns], **options, **variables)
    assert model.encode(turns, chat_template_kwargs=variables) == model.tokenizer.encode(expected)
    assert (model.encode(turns) == model.tokenizer.encode(expected)) == (not variables)


@pytest.mark.slow
def test_the_command_passes_template_variables(tmp_path, gemma2):
    path = edited(tmp_path / "m.gguf", keys={"tokenizer.chat_template": "{{ opening }} human beings"})
    done = run("generate", path, "x", "--chat", "--chat-template-kwargs", '{"opening": "All"}', "--json")
    assert json.loads(done.stdout)["prompt_ids"] == gemma2.encode("All human beings")
    for bad in "opening=All", "[1]", '{"messages": 1}':
        done = run("generate", path, "x", "--chat", "--chat-template-kwargs", bad)
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)


def test_a_variable_needs_a_chat(gemma2):
    with pytest.raises(wb.WorkbenchError, match="needs chat"):
        gemma2.generate("x", chat_template_kwargs={"reasoning_effort": "low"})
