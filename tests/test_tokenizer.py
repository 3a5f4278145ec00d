"""Special tokens and chat templates."""

import signal
import threading
import time
from dataclasses import replace

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import edited
from transformers.utils.chat_template_utils import render_jinja_template

import workbench as wb
from workbench.text import chat

KEY = "tokenizer.ggml."
TEMPLATE = "tokenizer.chat_template"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@SEEDED
@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁")))
def test_sentencepiece_round_trip(gemma2, text):
    assert gemma2.tokenizer.decode(gemma2.tokenizer.encode(text, special=False)) == text


def test_exactly_one_bos_and_the_right_stops(gemma2):
    tokenizer = gemma2.tokenizer
    for ids in gemma2.encode("Hi"), gemma2.encode("<bos>Hi"), gemma2.encode("Hi", chat=True):
        assert ids[0] == 2 and ids.count(2) == 1
    assert {tokenizer.decode([id], special=True) for id in tokenizer.stop_ids} == {"<eos>", "<end_of_turn>"}
    assert (
        len(tokenizer.encode("<end_of_turn>", add_bos=False))
        == 1
        < len(tokenizer.encode("<end_of_turn>", False, False))
    )


def test_gemmas_published_template(shared, tmp_path):
    template = (shared / "data/chat-templates/google-gemma-2-2b-it.jinja").read_text()
    model = wb.load(edited(tmp_path / "m.gguf", keys={TEMPLATE: template}))
    text = model.tokenizer.decode(model.encode(" Hi ", chat=True), special=True)
    assert text == "<bos><start_of_turn>user\nHi<end_of_turn>\n<start_of_turn>model\n"
    with pytest.raises(wb.WorkbenchError, match="System role"):
        model.encode([{"role": "system", "content": "x"}])


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{{ ''.__class__.__mro__[1].__subclasses__() }}", "unsafe"),
        ("{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "time limit"),
        ("{{ 'x' * 10**7 }}", "limit"),
        ("{{ 'x' * 10**10 }}", "limit"),
        ("{% if %}", "Syntax"),
    ],
)
def test_a_bad_template_is_stopped(tmp_path, gemma2, template, cause):
    tokenizer, began = wb.load_tokenizer(edited(tmp_path / "m.gguf", keys={TEMPLATE: template})), time.monotonic()
    with pytest.raises(wb.WorkbenchError, match=cause):
        tokenizer.render_chat("Hi")
    assert time.monotonic() - began < 30
    assert "Hi" in gemma2.tokenizer.render_chat("Hi")


@pytest.mark.slow
def test_time_that_a_template_spends_waiting_for_the_processor_does_not_count(gemma2):
    slow = "{% for a in range(500) %}{% for b in range(20000) %}{% endfor %}{% endfor %}Done"
    gemma2.tokenizer.render_chat("Hi")  # starts the sandbox
    for delay, sent in (0.05, signal.SIGSTOP), (chat.SECONDS + 0.5, signal.SIGCONT):
        threading.Timer(delay, chat._sandbox.process.send_signal, [sent]).start()
    began = time.monotonic()
    assert chat.render_template(slow, {}) == "Done" and time.monotonic() - began > chat.SECONDS


def with_template(gemma2, template):
    return replace(gemma2, parts=gemma2.parts.with_tokenizer(chat_template=template))


PARTS = [{"role": "user", "content": [{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}]}]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("{{ messages[0].content | trim }}", "One\nTwo"),
        ("{{ '>' + messages[0].content }}", ">One\nTwo"),
        ("{% for part in messages[0].content %}({{ part.text }}){% endfor %}", "(One)(Two)"),
    ],
)
def test_content_in_parts(gemma2, template, text):
    assert with_template(gemma2, template).tokenizer.render_chat(PARTS) == text


@pytest.mark.parametrize("turn", [{"role": "user", "content": [{"type": "image"}]}, {"role": "user"}, {"text": "Hi"}])
def test_content_that_is_no_text_is_refused(gemma2, turn):
    with pytest.raises(wb.WorkbenchError, match="content"):
        gemma2.encode([turn])


def test_templates_render_as_in_transformers(gemma2):
    template = (
        "{% for m in messages %}{% generation %}[{{ m.content }}]{% endgeneration %}{% endfor %}"
        "{% if enable_thinking is defined and not enable_thinking %}<think></think>{% endif %}"
    )
    model, turns = with_template(gemma2, template), [{"role": "user", "content": "Hi"}]
    for variables in {}, {"enable_thinking": False}, {"enable_thinking": True}:
        (expected,), _ = render_jinja_template([turns], chat_template=template, **variables)
        assert model.generate(turns, 0, **variables).prompt_ids == model.tokenizer.encode(expected)


@pytest.mark.parametrize("scheme", ["always", "first", "never"])
def test_the_space_prefix_as_hugging_face_puts_it(tmp_path, scheme):
    keys = {KEY + "add_space_prefix": True, KEY + "metaspace.prepend_scheme": scheme}
    tokenizer, text = wb.load_tokenizer(edited(tmp_path / "m.gguf", keys=keys)), "All<start_of_turn>human"
    theirs = tokenizers.Tokenizer(tokenizers.models.Unigram([(token, -1.0) for token in "▁Alhuman"], None))
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme=scheme)
    theirs.add_special_tokens(["<start_of_turn>"])
    ids = tokenizer.encode(text)
    assert "".join(tokenizer.vocabulary.tokens[id] for id in ids[1:]) == "".join(theirs.encode(text).tokens)
    assert tokenizer.decode(ids, special=True) == "<bos>" + text


@pytest.mark.parametrize(("kind", "stops"), [(3, True), (4, False), (1, False)])
def test_an_end_marker_that_is_also_a_tag_stops_only_as_a_control_token(tmp_path, gemma2, kind, stops):
    tokens, types = list(gemma2.tokenizer.vocabulary.tokens), np.array(gemma2.tokenizer.vocabulary.types, np.int32)
    tokens[999], types[999] = "</s>", kind
    path = edited(tmp_path / "m.gguf", keys={KEY + "tokens": tokens, KEY + "token_type": types})
    assert (999 in wb.load_tokenizer(path).stop_ids) == stops


def test_a_suppressed_token_is_never_generated(tmp_path, gemma2):
    usual = gemma2.generate("All human beings", 4).ids
    model = wb.load(edited(tmp_path / "m.gguf", keys={KEY + "suppress_tokens": np.array(usual[:1], np.int32)}))
    assert usual[0] not in model.generate("All human beings", 4).ids
