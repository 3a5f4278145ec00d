"""Token ids against llama.cpp and sentencepiece, and chat templates."""

import time

import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from support import edited, peer
from vocabularies import TEXTS, sentencepiece_keys

import workbench as wb
from workbench.files.writer import write_gguf

TEMPLATE = "tokenizer.chat_template"
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=150)


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3"])
def test_llama_cpps_cases(shared, name):
    stem = shared / f"data/llama-cpp-vocab/ggml-vocab-{name}"
    tokenizer = wb.load_tokenizer(f"{stem}.gguf")
    texts = stem.with_suffix(".gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    expected = [list(map(int, line.split())) for line in stem.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_bos=False, special=False) for text in texts] == expected


@pytest.mark.parametrize("name", ["tokenizer.model", "gemma3.spiece.model"])
def test_real_gemma_vocabularies(shared, tmp_path, name):
    source = sentencepiece.SentencePieceProcessor(model_file=str(shared / "data/gemma-tokenizers" / name))
    write_gguf(tmp_path / "v.gguf", {"general.architecture": "gemma3"} | sentencepiece_keys(source), {})
    tokenizer = wb.load_tokenizer(tmp_path / "v.gguf")
    for text in TEXTS + [path.read_text()[:1500] for path in (shared / "data/udhr").glob("*.txt")]:
        assert tokenizer.encode(text) == [2, *source.encode(text)], text
        assert tokenizer.decode(source.encode(text), special=True) == text


@pytest.mark.slow
def test_smollm_against_its_own_tokenizer():
    import transformers

    source, tokenizer = (
        transformers.AutoTokenizer.from_pretrained(peer("models/smol")),
        wb.load_tokenizer(peer("models/smol-Q8_0.gguf")),
    )
    assert [tokenizer.encode(text) for text in TEXTS] == [source.encode(text) for text in TEXTS]
    turns = [{"role": "user", "content": "Hi"}]
    assert tokenizer.render_chat(turns) == source.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)


@SEEDED
@given(text=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="▁")))
def test_sentencepiece_round_trip(gemma2, text):
    assert gemma2.tokenizer.decode(gemma2.tokenizer.encode(text, special=False)) == text


def test_bpe_round_trip(shared):
    tokenizer = wb.load_tokenizer(shared / "data/llama-cpp-vocab/ggml-vocab-gpt-2.gguf")

    @SEEDED
    @given(st.text())
    def check(text):
        assert tokenizer.decode(tokenizer.encode(text, special=False)) == text

    check()


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("llama-bpe", ["I", "'M", " ", "123", "45", " ok", "!\n"]),
        ("qwen2", ["I", "'M", " ", "1", "2", "3", "4", "5", " ok", "!\n"]),
        ("gpt-2", ["I", "'", "M", " 12345", " ok", "!", "\n"]),
    ],
)
def test_pre_tokenizers(pattern, words):
    from workbench.text.merging import split_words

    assert split_words("I'M 12345 ok!\n", pattern) == words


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
