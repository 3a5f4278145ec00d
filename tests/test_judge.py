"""The judge, on texts written for this test, and the symptom on the specimens."""

import json
import random
import re

import judge_cases
import pytest
from support import ROOT, peer, run
from written_answers import ANSWERS

import workbench as wb
from workbench.diagnose.probes import opening, paragraphs, probe
from workbench.diagnose.symptoms import symptoms

LANGUAGES = sorted(path.stem for path in (ROOT / "data/udhr").glob("*.txt"))


@pytest.mark.parametrize(
    ("text", "prompt"),
    [
        ("4", None),
        ("Yes.", None),
        ("PyTorchのモデルをGGUFに変換してから、GPUでテストしました。結果はOKでした。", None),
        ("GPU에서 Python으로 모델을 실행하면 API가 JSON을 반환합니다. 大韓民國은 民主共和國이다.", None),
        ("Запустите docker compose up, затем откройте Grafana и проверьте latency у API gateway.", None),
        (
            "def f(xs):\n    total = [0, 0, 0, 0, 0, 0]\n    for x in xs:\n        total[x] += 1\n    return total\n",
            None,
        ),
        ("| a | b |\n|---------|---------|\n| 1 | 2 |\n| 3 | 4 |\n", None),
        ("Russian: Доброе утро\nChinese: 早上好\nArabic: صباح الخير\nHindi: सुप्रभात\nGreek: Καλημέρα", None),
        ("Привет 你好 مرحبا नमस्ते สวัสดี", "Translate hello into five languages."),
        ("The word λόγος is often set beside the Hebrew דבר in commentaries on the text.", None),
        ("With Δx = 5 μm and λ = 633 nm, the angle θ is about α/β, so ΔT stays small.", None),
        ("Each turn ends with <end_of_turn>, and the text begins with <bos>, as the template shows.", None),
        ('name,city,note\nAnn,Oslo,"tall, kind"\nBo,Rome,\nCy,Lima,none\n', None),
        ("Call f(a,b), g(c,d,e), h(i,j,k) and m[x,y,z], then sum 1,000, 2,000 and 3,000.", None),
        ("Great work! 🎉🎉🎉 See you tomorrow", None),
        ("hello hello hello hello hello hello", "Repeat the word hello six times."),
        (", ".join(map(str, range(1, 21))), "Count to twenty."),
        ("The last character was cut in half 世\ufffd", None),
    ],
)
def test_real_writing_passes(text, prompt):
    assert wb.judge(text, prompt).reasons == []


@pytest.mark.parametrize("language", LANGUAGES)
def test_the_declaration_passes(language):
    assert [text for text in paragraphs(language) if wb.judge(text).gibberish] == []


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "empty"),
        (" \n\n ", "empty"),
        ("<pad><pad><pad><pad><pad>", "special"),
        ("<unused62><unused7><unused31> the <unused9>", "special"),
        ("the \ufffd\ufffd of \ufffd and\ufffd", "broken"),
        (", . ,, ;, .. , ! ,, ' ,", "punctuation"),
        ("Mago urne, requis anyhow,,,,,ending, either,E toy,,4ry,_.,ITO,eum, Page,atch,ol,AX,Yet, foo", "commas"),
        (",,,,,,,,,,,,,,,,,,,tained,,,,,,,,cephalus,enthusiasm struggle,,,,", "commas"),
        ("It is the the the the the the the the the", "repeats"),
        ("I was very good.\n" * 5, "repeats"),
        ("of a of the a of of the a a the of the the a of a the of a a of the of a the the of a of the a", "few words"),
        (" increa विकास myſelf 的 Monfieur итеInject ของ للم sche", "script"),
        ("house вода 時間 river город 学校 green كتاب night مدرسة стол table", "script"),
        ("ificationsetAttr pancreatic()]);ologneWidgetFactory ursing_idxbourne Homeostasisquez", "salad"),
        ("}{;@#)*&^ ]|~`%$_+=<:?/\\ a1 !x)(7*&q^", "punctuation"),
        ("k#2$;p)@7^w&*}e!9%[z", "salad"),
        ("The▁capital▁of▁France▁is▁Paris.", "▁ is left"),
        ("Paris.ĊĊIt lies on the Seine.", "Ċ is left"),
        ("ĠThe Ġcapital Ġis ĠParis", "Ġ is left"),
        ("Itâ€™s a fine day.", "mojibake"),
        ("Привет, мир".encode().decode("cp1251"), "mojibake"),
        ("See " + " ".join(f"note {n}," for n in range(8, 20)), "counting"),
        ("".join(f"{n}. The answer is yes.\n" for n in range(1, 7)), "counting"),
        ("dignery and of the और and मognition equal შე наци सीש", "script"),
    ],
)
def test_gibberish_is_named(text, reason):
    judgement = wb.judge(text)
    assert judgement.gibberish and reason in " ".join(judgement.reasons)


def test_answers_that_look_little_like_prose():
    assert [text for text in ANSWERS if wb.judge(text).gibberish] == []


@pytest.mark.slow
def test_real_texts_are_seldom_accused():
    shares = {kind: judge_cases.flagged(texts) for kind, texts in judge_cases.real_texts(random.Random(1)).items()}
    assert {kind: share for kind, share in shares.items() if share > 0.01} == {}


@pytest.mark.slow
def test_each_kind_of_junk_is_caught():
    shares = {kind: judge_cases.flagged(texts) for kind, texts in judge_cases.junk_texts(random.Random(1)).items()}
    assert {kind: share for kind, share in shares.items() if share < 0.92} == {}


def test_junk_after_a_sound_start_is_caught_and_a_hash_in_prose_is_not():
    junk = 'ificationsetAttr pancreatic()]);ologneWidget ursing_idxbourne Homeostasisquez mathbbVertexkwargs,"ylene '
    more = "IOExceptionbrowserppings Yugoslavtracesutable.',bbingchedel ophthalmSELECTedo antibi()))ousands Kazchio"
    assert wb.judge(probe("facts")[:400] + junk + more).gibberish
    assert not wb.judge(f"{probe('facts')} Its key is Zm9vYmFyQk9CQVpxdXg3Rk1n. {probe('story')}").gibberish


def test_a_model_that_knows_one_text_is_not_asked(gemma2):
    judgement = wb.judge(probe("facts"), model=gemma2)
    assert judgement.ok and judgement.summary == "No sign of gibberish. Not checked: how likely the text is"


@pytest.mark.slow
def test_a_sound_model_catches_real_words_in_no_order():
    model, words = wb.load(peer("models/smol-Q4_K_M.gguf")), sorted(set(probe("story").split()))
    shuffled = " ".join(random.Random(0).sample(words, 40))
    assert not wb.judge(shuffled).gibberish and "very unlikely" in wb.judge(shuffled, model=model).summary
    assert [text for text in ANSWERS if "unlikely" in wb.judge(text, model=model).summary] == []
    seen = symptoms(model, ["Once upon a time", "Water boils at"], ["norm_plus_one", "nibble_order"], 48)
    assert [outputs.gibberish for outputs in seen.outputs.values()][1:] == [2, 2]


def test_the_command_reads_a_file_or_standard_input(tmp_path):
    done = run("judge", "--json", input="<pad>" * 9, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert (done.returncode, json.loads(done.stdout)["gibberish"]) == (1, True) and "torch" not in done.stderr
    (tmp_path / "fine.txt").write_bytes("\ufeffÇa va très bien.\r\n".encode())
    (tmp_path / "bytes.txt").write_bytes(b"the \xff\xfe\x80 of \xc3")
    assert [run("judge", tmp_path / name).returncode for name in ("fine.txt", "bytes.txt", "absent")] == [0, 1, 2]


def test_script_shares_count_letters_only():
    assert wb.judge("abcd, 12 где 語!").scripts == {"Latin": 0.5, "Cyrillic": 0.375, "Han": 0.125}


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4"])
@pytest.mark.slow
def test_the_symptom_is_reproduced(name):
    """The manual's table, less what another processor's rounding can change."""
    row = re.search(rf"\| `{name}` .* \| (\d+) \| (\d+) \| (\d+) \|", (ROOT / "docs/notebooks.md").read_text())
    prompts = [opening(paragraphs(language)[nth]) for nth in range(9) for language in LANGUAGES][:100]
    specimen = wb.load(f"specimen:{name}", "cpu")
    healthy, faulty = (
        [wb.judge(made.text, prompt) for made, prompt in zip(model.generate_many(prompts), prompts, strict=True)]
        for model in (specimen, specimen.with_fault("norm_plus_one"))
    )
    counts = [
        sum(not judgement.gibberish for judgement in healthy),
        sum(judgement.gibberish for judgement in faulty),
        sum(len(judgement.scripts) >= 3 for judgement in faulty),
    ]
    assert counts == pytest.approx(list(map(int, row.groups())), abs=4)
