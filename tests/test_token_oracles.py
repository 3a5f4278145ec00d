"""Token ids against other tokenizers. The small vocabularies are trained here, so that a plain clone has them."""

import io
import json
import subprocess

import numpy as np
import pytest
import regex
import sentencepiece
import transformers
from gguf import TokenType
from hypothesis import given, settings
from hypothesis import strategies as st
from support import peer
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.integrations.gguf.gguf_tokenizer_mapping import GGUF_PRE_TOKENIZER_SPLITS
from vocabularies import TEXTS, sentencepiece_keys

import workbench as wb
from workbench.diagnostics.probes import paragraphs, probe
from workbench.files.edit import write_gguf
from workbench.text.pre_tokenizers import PRE_TOKENIZERS

LANGUAGES = ["eng", "spa", "rus", "arb", "hin", "tha", "jpn", "kor"]
TRICKY = [
    "I'M sure they'Ve 1234567 camelCaseWords, HTTPServer's and x²+½!?\n\n", "a/b//\n/c ...\r\n\r\n  \n \t x  ",
    "नमस्ते दुनिया, สวัสดี; 你好，世界。안녕 Привет", "$3.50 <= 10^9 ~ (it's) 'quoted' \u00a0 ”ok“",
]  # fmt: skip
CORPUS = [*TEXTS, *TRICKY] * 20 + [probe("code")] + [text for name in LANGUAGES for text in paragraphs(name)[:6]]
UNSEEN = [*TEXTS, *TRICKY, probe("story"), *(paragraphs(name)[9] for name in LANGUAGES)]
PIECES = st.sampled_from([piece for text in TRICKY for piece in (*text, *text.split())])
MIXTURES = st.lists(PIECES, max_size=12).map("".join)
SEEDED = settings(derandomize=True, deadline=None, database=None, max_examples=100)
BYTES = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
CAPITAL, SMALL = (rf"[{kinds}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for kinds in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
KIMI = (
    rf"\p{{Han}}+|[^\r\n\p{{L}}\p{{N}}]?(?:{CAPITAL}*{SMALL}+|{CAPITAL}+{SMALL}*)(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Pixtral's checkpoint came with Llama 3's pattern in place of Tekken's. llama.cpp mends that, and transformers not.
SPLITS = {
    name: pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(pattern), "isolated"), BYTES])
    for name, pattern in GGUF_PRE_TOKENIZER_SPLITS.items()
    if name in PRE_TOKENIZERS and name != "pixtral"
} | {
    "kimi-k2": pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(KIMI), "isolated"), BYTES]),
    "gpt-2": pre_tokenizers.ByteLevel(add_prefix_space=False),
    "smollm": pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(add_prefix_space=False)]),
}
WHOLE_WORDS = ("llama3", "llama-v3", "llama-bpe", "falcon3", "tekken", "gpt-4o", "lfm2", "kimi-k2")
SEPARATOR = "\n__ggml_vocab_test__\n"
UNMERGED = "Ġsunbeam"  # a token that no merge makes


def trained(pre_tokenizer, normalizer=None, **options):
    """A vocabulary and its merges. Those may span words, so that a wrong split changes the ids."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = pre_tokenizer, normalizer
    trainer = trainers.BpeTrainer(vocab_size=3000, max_token_length=8, show_progress=False, **options)
    tokenizer.train_from_iterator(CORPUS, trainer)
    model = json.loads(tokenizer.to_str())["model"]
    return model["vocab"], list(map(tuple, model["merges"]))


def written(path, architecture, vocabulary, merges, **keys):
    keys |= {"tokens": sorted(vocabulary, key=vocabulary.get), "merges": [" ".join(pair) for pair in merges]}
    write_gguf(path, {"general.architecture": architecture} | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}, {})
    return wb.load_tokenizer(path)


@pytest.fixture(scope="module")
def byte_level():
    vocabulary, merges = trained(BYTES, initial_alphabet=BYTES.alphabet())
    return vocabulary | {UNMERGED: len(vocabulary)}, merges


def assert_same_ids(ours, encode):
    for text in [*UNSEEN, "a sunbeam"]:
        assert ours.encode(text, add_bos=False) == encode(text), text

    @SEEDED
    @given(MIXTURES)
    def check(text):
        assert ours.encode(text, add_bos=False) == encode(text)

    check()


@pytest.mark.parametrize("name", SPLITS)
def test_byte_level_bpe_against_tokenizers(tmp_path, byte_level, name):
    theirs = Tokenizer(models.BPE(*byte_level, ignore_merges=name in WHOLE_WORDS))
    theirs.pre_tokenizer, theirs.normalizer = SPLITS[name], normalizers.NFC() if "qwen" in name else None
    keys = {"normalizer.nfc": True} if name == "qwen35" else {}
    ours = written(tmp_path / "v.gguf", "llama", *byte_level, model="gpt2", pre=name, **keys)
    assert_same_ids(ours, lambda text: theirs.encode(text).ids)


def test_smollm3_takes_whole_words_though_its_file_names_a_pre_tokenizer_that_does_not(tmp_path, byte_level):
    keys = {"model": "gpt2", "pre": "smaug-bpe", "bos_token_id": 0}
    merged, whole = (written(tmp_path / f"{name}.gguf", name, *byte_level, **keys) for name in ("llama", "smollm3"))
    assert whole.encode(" sunbeam") == [byte_level[0][UNMERGED]] != merged.encode(" sunbeam")


def test_byte_level_bpe_round_trip(tmp_path, byte_level):
    tokenizer = written(tmp_path / "v.gguf", "llama", *byte_level, model="gpt2", pre="gpt-2")

    @SEEDED
    @given(st.text())
    def check(text):
        assert tokenizer.decode(tokenizer.encode(text, special=False)) == text

    check()


def test_gemma4s_bpe_against_transformers(tmp_path):
    specials = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>", *(f"<0x{byte:02X}>" for byte in range(256))]
    lines = pre_tokenizers.Split(Regex("\n+"), "isolated")  # as in the real vocabulary, no token spans a line's end
    vocabulary, merges = trained(lines, normalizers.Replace(" ", "▁"), special_tokens=specials, limit_alphabet=300)
    kinds = [TokenType.CONTROL] * 5 + [TokenType.BYTE] * 256 + [TokenType.NORMAL] * (len(vocabulary) - 261)
    ours = written(tmp_path / "v.gguf", "gemma4", vocabulary, merges, model="gemma4", token_type=np.int32(kinds))
    theirs = transformers.GemmaTokenizer(vocabulary, merges)
    assert_same_ids(ours, lambda text: theirs.encode(text, add_special_tokens=False))
    assert [ours.decode(ours.encode(text)) for text in UNSEEN] == UNSEEN


@pytest.mark.parametrize("space_prefix", [False, True])
def test_against_sentencepiece(tmp_path, space_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=model, model_type="bpe", vocab_size=2000, byte_fallback=True,
        normalization_rule_name="identity", remove_extra_whitespaces=False, add_dummy_prefix=space_prefix, pad_id=0,
        eos_id=1, bos_id=2, unk_id=3, character_coverage=0.98, minloglevel=2,
    )  # fmt: skip
    theirs = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    keys = sentencepiece_keys(theirs) | {"tokenizer.ggml.add_space_prefix": space_prefix}
    write_gguf(tmp_path / "v.gguf", {"general.architecture": "llama"} | keys, {})
    assert_same_ids(wb.load_tokenizer(tmp_path / "v.gguf"), theirs.encode)


def assert_llama_cpps_cases(path):
    tokenizer = wb.load_tokenizer(path)
    texts = path.with_suffix(".gguf.inp").read_bytes().decode().removesuffix(SEPARATOR).split(SEPARATOR)
    expected = [list(map(int, line.split())) for line in path.with_suffix(".gguf.out").read_text().splitlines()]
    assert len(texts) > 40
    assert [tokenizer.encode(text, add_bos=False, special=False) for text in texts] == expected


@pytest.mark.parametrize("name", ["gpt-2", "llama-spm", "phi-3"])
def test_llama_cpps_cases(shared, name):
    assert_llama_cpps_cases(shared / f"data/llama-cpp-vocab/ggml-vocab-{name}.gguf")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gemma-4", "qwen35", "qwen2", "llama-bpe", "deepseek-llm", "deepseek-coder", "starcoder", "refact"]
)
def test_llama_cpps_cases_in_its_source(name):
    assert_llama_cpps_cases(peer(f"src/*/vendor/llama.cpp/models/ggml-vocab-{name}.gguf"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "default", "tekken", "gpt-4o", "falcon3", "seed-coder", "deepseek-llm", "qwen35", "deepseek-v3", "glm4", "lfm2",
        "minimax-m2", "granite-docling",
    ],
)  # fmt: skip
def test_byte_level_bpe_against_llama_tokenize(tmp_path, byte_level, name):
    ours = written(tmp_path / "v.gguf", "llama", *byte_level, model="gpt2", pre=name)
    text = "".join([*TRICKY, probe("code"), *paragraphs("eng")[:9], *paragraphs("rus")[:3], *paragraphs("jpn")[:3]])
    if name in ("tekken", "gpt-4o", "minimax-m2"):  # some builds leave marks out of these patterns' words
        text = regex.sub(r"\p{M}", "", text)
    command = [
        peer("llama/bin/llama-tokenize"),
        "-m",
        tmp_path / "v.gguf",
        "--stdin",
        "--ids",
        "--no-bos",
        "--no-escape",
    ]
    done = subprocess.run(command, input=text.encode(), capture_output=True, check=True)
    assert ours.encode(text, add_bos=False) == json.loads(done.stdout)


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
    source = transformers.AutoTokenizer.from_pretrained(peer("models/smol"))
    tokenizer = wb.load_tokenizer(peer("models/smol-Q8_0.gguf"))
    assert [tokenizer.encode(text) for text in TEXTS] == [source.encode(text) for text in TEXTS]
    turns = [{"role": "user", "content": "Hi"}]
    assert tokenizer.render_chat(turns) == source.apply_chat_template(turns, tokenize=False, add_generation_prompt=True)
