"""The judge, on texts written for this test, and the symptom on the specimens."""

import pytest
from support import ROOT

import workbench as wb
from workbench.diagnose.probes import opening, paragraphs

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
        ("dignery and of the और and मognition equal შე наци सीש", "script"),
    ],
)
def test_gibberish_is_named(text, reason):
    judgement = wb.judge(text)
    assert judgement.gibberish and reason in " ".join(judgement.reasons)


def test_script_shares_count_letters_only():
    assert wb.judge("abcd, 12 где 語!").scripts == {"Latin": 0.5, "Cyrillic": 0.375, "Han": 0.125}


def test_the_symptom_is_reproduced(specimen):
    prompts = [opening(paragraphs(language)[nth]) for nth in (3, 9) for language in LANGUAGES][:20]
    healthy, faulty = (
        [
            wb.judge(generation.text, prompt)
            for generation, prompt in zip(model.generate_many(prompts), prompts, strict=True)
        ]
        for model in (specimen, specimen.with_fault("norm_plus_one"))
    )
    assert sum(not judgement.gibberish for judgement in healthy) >= 18
    assert sum(judgement.gibberish for judgement in faulty) >= 16
    assert sum(len(judgement.scripts) >= 3 for judgement in faulty) >= 10
