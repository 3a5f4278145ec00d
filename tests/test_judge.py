"""The judge, on texts written for this test, and the symptom on the specimens."""

import json
import random
import re

import judge_cases
import pytest
from support import ROOT, peer, run
from written_answers import ANSWERS

import workbench as wb
from workbench.diagnostics.probes import opening, paragraphs, probe
from workbench.diagnostics.symptoms import symptoms

LANGUAGES = sorted(path.stem for path in (ROOT / "data/udhr").glob("*.txt"))
MANUALS_SEED = 2026  # of the draws whose rates docs/judge.md gives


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
        ("".join(f"{month}月\n" for month in range(1, 13)), None),
        ("Row, row, row your boat!\nGently down the stream.\n" * 5, "Write a chorus and repeat it."),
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


def test_less_written_languages_pass():
    assert [text for text in judge_cases.LESS_WRITTEN if not wb.judge(text)] == []


@pytest.mark.parametrize("text", judge_cases.BABBLE)
def test_common_words_in_no_order_and_loops_that_slip_are_gibberish(text):
    assert wb.judge(text).gibberish


def test_what_broken_engines_printed_is_gibberish_and_what_a_sound_one_printed_is_not(shared):
    def outputs(*names):
        files = [shared / f"cases/{name}.jsonl" for name in names]
        return [json.loads(line)["output"] for file in files for line in file.read_text().splitlines()]

    faults = "column_major", "decode_only_nibbles", "gate_up_swapped", "q5_layout", "same_shard"
    broken = outputs(*(f"field/{fault}" for fault in faults), "blame/case-01", "blame/case-05", "blame/case-14")
    assert judge_cases.flagged(broken) >= 0.95
    assert [text for text in outputs("field/healthy", "field/repeat_penalty") if not wb.judge(text)] == []


@pytest.mark.parametrize("text", ["4", "Yes.", "iations", "ahili]nt", "?"])
def test_a_text_too_short_to_judge_is_undecided(text):
    judgement = wb.judge(text)
    assert judgement.undecided and not judgement.gibberish and "Give a sentence or more" in repr(judgement)
    assert wb.judge("It is four, I think.") and wb.judge("北京是中国的首都。")


@pytest.mark.parametrize(
    "prompt", ["What is 6 times 7?", "Explain tides, and do not repeat yourself.", "Repeat the word hello six times."]
)
def test_a_prompt_excuses_only_the_repeats_that_it_asks_for(prompt):
    assert wb.judge(" continence" * 12, prompt).gibberish


def test_a_country_is_not_a_request_to_count():
    steps = "".join(f"{n}. The answer is yes.\n" for n in range(1, 7))
    assert wb.judge(steps, "Name a country.").gibberish and wb.judge(steps, "Count to six, and say yes each time.")


def test_a_long_text_that_ends_in_junk_is_gibberish():
    draw, prose = random.Random(0), "\n".join(paragraphs("eng"))
    junk = "".join(draw.choices(re.findall(r" ?\w{2,4}|\W", probe("story") + probe("code")), k=250))
    assert len(junk) < 0.2 * len(prose) and wb.judge(prose) and "salad" in wb.judge(prose + junk).summary


@pytest.mark.benchmark
def test_a_really_broken_model_is_caught_and_a_sound_one_is_not():
    """Broken means that the sound model finds the output very unlikely. The weights never saw these faults."""
    model = wb.load(peer("models/smol-Q8_0.gguf"), "cpu")
    prompts = [" ".join(line.split()[:6]) for line in paragraphs("eng")[::2][:12]]
    faults = "kv_heads_tiled", "shard_repeated", "embedding_bytes_as_floats", "norm_epsilon:1"
    made = [
        output
        for fault in faults
        for temperature in (0, 0.8)
        for output in model.with_fault(fault).generate_many(prompts, 40, temperature, seed=len(fault))
    ]
    broken = [
        each.text
        for each in made
        if len(each.ids) >= 8 and model.losses(each.prompt_ids + each.ids, len(each.prompt_ids)).mean() > 5
    ]
    assert len(broken) >= 50 and len([text for text in broken if not wb.judge(text).gibberish]) <= 1
    assert judge_cases.flagged([each.text for each in model.generate_many(prompts, 40, 0.8, top_k=40, seed=0)]) == 0


@pytest.mark.benchmark
def test_real_texts_are_seldom_accused():
    shares = {
        kind: judge_cases.flagged(texts) for kind, texts in judge_cases.real_texts(random.Random(MANUALS_SEED)).items()
    }
    assert {kind: share for kind, share in shares.items() if share > 0.01} == {}


@pytest.mark.benchmark
def test_each_kind_of_junk_is_caught():
    shares = {
        kind: judge_cases.flagged(texts) for kind, texts in judge_cases.junk_texts(random.Random(MANUALS_SEED)).items()
    }
    shares.pop("Cyrillic pieces", None)  # which the verdict says that it has not checked
    assert {kind: share for kind, share in shares.items() if share < 0.99} == {}


def test_a_text_in_another_script_is_not_said_to_be_no_salad():
    for text in "стольность ыва приказ щих ение горо ться", "ບຸກຄົນທຸກຄົນມີສິດທີ່ຈະພັກຜ່ອນ":
        assert "Not checked: whether it is a salad" in wb.judge(text).summary


def test_junk_after_a_sound_start_is_caught_and_a_hash_in_prose_is_not():
    junk = 'ificationsetAttr pancreatic()]);ologneWidget ursing_idxbourne Homeostasisquez mathbbVertexkwargs,"ylene '
    more = "IOExceptionbrowserppings Yugoslavtracesutable.',bbingchedel ophthalmSELECTedo antibi()))ousands Kazchio"
    assert wb.judge(probe("facts")[:400] + junk + more).gibberish
    assert not wb.judge(f"{probe('facts')} Its key is Zm9vYmFyQk9CQVpxdXg3Rk1n. {probe('story')}").gibberish


def test_a_model_that_knows_one_text_is_not_asked(gemma2):
    judgement = wb.judge(probe("facts"), model=gemma2)
    assert judgement.ok and judgement.summary == "No sign of gibberish. Not checked: how likely the text is"
    assert (judgement.backend, wb.judge(probe("facts")).backend) == (gemma2.backend.name, None)


@pytest.mark.benchmark
def test_a_sound_model_catches_real_words_in_no_order():
    model, words = wb.load(peer("models/smol-Q4_K_M.gguf")), sorted(set(probe("story").split()))
    shuffled = " ".join(random.Random(0).sample(words, 40))
    assert not wb.judge(shuffled).gibberish and "very unlikely" in wb.judge(shuffled, model=model).summary
    assert [text for text in ANSWERS if "unlikely" in wb.judge(text, model=model).summary] == []
    assert [text for text in judge_cases.LESS_WRITTEN if not wb.judge(text, model=model)] == []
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
@pytest.mark.benchmark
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
