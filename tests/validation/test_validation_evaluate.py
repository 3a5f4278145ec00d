import json
import math
import os
import subprocess
import sys
import tarfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
from support import edited
from validation_samples import INSTRUCTIONS, QUESTIONS, SHARED, script, write_data

import workbench as wb

lm_eval = pytest.importorskip("lm_eval", reason="needs the eval extra")

from lm_eval.api.instance import Instance  # noqa: E402

from workbench.measure.evaluation import harness  # noqa: E402
from workbench.measure.evaluation.adapter import Adapter  # noqa: E402
from workbench.measure.evaluation.benchmarks import spread  # noqa: E402

needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the published data sets in ../shared/data")


@pytest.fixture(scope="module")
def model():
    return wb.load("specimen:gemma2")


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


def own_task(folder, **config):
    """A task as a user would write one. JSON is YAML."""
    rows = [{"question": f"Article {n}: everyone has the", "answer": "right to life" * n} for n in range(1, 7)]
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    files = {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder / "cache")}
    usual = {"task": "own", "dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    (folder / "own.yaml").write_text(
        json.dumps(usual | {"doc_to_text": "question", "doc_to_target": "answer"} | config)
    )
    return str(folder / "own.yaml")


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)


@pytest.mark.parametrize(
    "config",
    [
        {"output_type": "loglikelihood", "num_fewshot": 2, "fewshot_split": "test"},
        {"output_type": "loglikelihood_rolling"},
        {"output_type": "multiple_choice", "doc_to_choice": ["right to life", "wrong", "x"], "doc_to_target": 0},
        {"output_type": "generate_until", "generation_kwargs": {"until": [","], "max_gen_toks": 4}},
    ],
    ids=lambda config: config["output_type"],
)
def test_scores_equal_those_of_the_harness_own_loop(model, tmp_path, config):
    from lm_eval.tasks import TaskManager

    path = own_task(tmp_path, **config)
    tasks = TaskManager(include_defaults=False).load(path)
    tasks["tasks"]["own"].set_fewshot_seed(1234)
    theirs = lm_eval.evaluate(Adapter(model), tasks, bootstrap_iters=0)
    ours = wb.evaluate(model, path)["own"]
    assert ours.metrics == pytest.approx({name: theirs["results"]["own"][f"{name},none"] for name in ours.metrics})
    assert [item.prompt for item in ours.items] == [sample["arguments"][0][0] for sample in theirs["samples"]["own"]]


@pytest.mark.parametrize("weighted", [True, False, None])
def test_a_group_is_added_up_as_the_harness_does(model, tmp_path, monkeypatch, weighted):
    from lm_eval.tasks import TaskManager

    choosing = {"output_type": "multiple_choice", "doc_to_choice": ["right to life", "xqzj"]}
    for name, target, count in ("most", 0, 6), ("few", 1, 2):
        (folder := tmp_path / name).mkdir()
        own_task(folder, task=name, doc_to_target=target, **choosing)
        (folder / "rows.jsonl").write_text("\n".join((folder / "rows.jsonl").read_text().splitlines()[:count]))
    aggregate = [] if weighted is None else [{"metric": "acc", "weight_by_size": weighted}]
    group = {"group": "both", "task": ["most", "few"], "aggregate_metric_list": aggregate or None}
    (tmp_path / "both.yaml").write_text(json.dumps(group))
    manager = TaskManager(include_path=tmp_path, include_defaults=False)
    monkeypatch.setattr("workbench.measure.evaluation.harness.index_of", lambda _: manager)
    theirs = lm_eval.evaluate(Adapter(model), manager.load("both"), bootstrap_iters=0)["results"]
    ours = {score.task: score.value for score in wb.evaluate(model, "both").scores}
    assert ours == pytest.approx(
        {name: theirs[name]["acc,none"] for name in (["both"] if aggregate else ["few", "most"])}
    )
    assert theirs["few"]["acc,none"] != theirs["most"]["acc,none"]


def test_a_group_passes_its_settings_on_and_reads_the_folder(model, data, tmp_path):
    from lm_eval.tasks import TaskManager

    inline = json.loads(Path(own_task(tmp_path, output_type="loglikelihood")).read_text())
    members = [{"task": "mmlu_virology", "dataset_name": "anatomy"}, {"group": "inner", "task": [inline]}]
    (tmp_path / "mine.yaml").write_text(f"group: mine\ndescription: 'Note. '\ntask: {json.dumps(members)}")
    manager = TaskManager(include_path=Path(lm_eval.tasks.__file__).parent / "mmlu/default", include_defaults=False)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr("workbench.measure.evaluation.harness.index_of", lambda _: manager)
        own, virology = wb.evaluate(model, tmp_path / "mine.yaml", 1, data=data).scores
    assert (own.items[0].id, own.items[0].prompt) == ("mine::inner::own/0", "Note. Article 1: everyone has the")
    assert virology.items[0].prompt.startswith("Note. Which organ pumps blood?")


def test_another_data_set_is_read_from_its_copy(model, tmp_path):
    path = own_task(tmp_path, dataset_path="someone/rows", dataset_kwargs={"cache_dir": str(tmp_path / "cache")})
    with pytest.raises(wb.WorkbenchError, match="has no folder someone/rows"):
        wb.evaluate(model, path, data=tmp_path)
    (tmp_path / "someone/rows").mkdir(parents=True)
    (tmp_path / "rows.jsonl").rename(tmp_path / "someone/rows/test.jsonl")
    assert wb.evaluate(model, path, 1, data=tmp_path, max_tokens=1)["own"].available == 6


def test_a_task_in_python_is_read_from_its_copy(model, tmp_path):
    config = json.loads(Path(own_task(tmp_path, dataset_path=None)).read_text())
    del config["dataset_kwargs"]["data_files"]
    (tmp_path / "mine.py").write_text(
        "from lm_eval.api.task import ConfigurableTask\n"
        "class Mine(ConfigurableTask):\n"
        "    DATASET_PATH = 'someone/rows'\n"
        f"    def __init__(self): super().__init__(config={config!r})"
    )
    (tmp_path / "own.yaml").write_text("task: own\nclass: !function mine.Mine")
    (tmp_path / "someone/rows").mkdir(parents=True)
    (tmp_path / "rows.jsonl").rename(tmp_path / "someone/rows/test.jsonl")
    assert wb.evaluate(model, tmp_path / "own.yaml", 1, data=tmp_path, max_tokens=1)["own"].available == 6


def test_ifevals_scorer_is_imported_without_a_download(monkeypatch):
    name = "lm_eval.tasks.ifeval.instructions_util"
    monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr("nltk.data.path", [])
    monkeypatch.setattr("nltk.download", lambda *_: pytest.fail("It tried to download."))
    environment = dict(os.environ)
    harness.prepare_ifeval(download=False)
    assert name in sys.modules and os.environ == environment


def test_thinking_can_be_turned_off(model, data):
    template = "{{ messages[0].content }}{{ ' (no thinking)' if enable_thinking is false }}"
    thinker = replace(model, parts=model.parts.with_tokenizer(chat_template=template))
    (score,) = wb.evaluate(thinker, "ifeval", 1, data=data, max_tokens=1, enable_thinking=False).scores
    assert score.items[0].prompt.endswith("(no thinking)") and "thinking off" in score.method


def test_mmlu_asks_for_each_letter_and_prints_nothing(model, data, capfd):
    score = wb.evaluate(model, "mmlu_anatomy", 3, data=data)["mmlu_anatomy"]
    assert capfd.readouterr() == ("", "")
    prompt = score.items[1].prompt
    assert prompt.endswith("anatomy.\n\nHow many wings has a person?\nA. Two\nB. None\nC. Four\nD. NA\nAnswer:")
    expected = [-model.losses(model.encode(f"{prompt} {x}"), len(model.encode(prompt))).sum() for x in "ABCD"]
    assert [likelihood for likelihood, _ in score.items[1].responses] == pytest.approx(expected, rel=0.05, abs=0.3)


def test_shots_and_chat_reach_the_prompt(model, data):
    (item,) = wb.evaluate(model, "mmlu_anatomy", 1, data=data, shots=2, chat=True)["mmlu_anatomy"].items
    assert item.prompt.count("<start_of_turn>model") == 3 and "have 5 hands" in item.prompt


def test_a_limit_takes_from_subjects_in_proportion_and_only_grows():
    subjects = {"large": range(30), "small": range(10)}
    assert spread(subjects, 4) == [("large", 0), ("large", 1), ("large", 2), ("small", 0)]
    assert all(set(spread(subjects, n)) < set(spread(subjects, n + 1)) for n in range(1, 40))


@pytest.mark.parametrize("task", ["mmlu_anatomy", "humaneval", "ifeval"])
def test_files_as_users_save_them_give_the_same_items(model, data, tmp_path, task):
    saved = write_data(tmp_path / "saved", "utf-8-sig", "\r\n", gap="\n")
    clean, messy = (wb.evaluate(model, task, 3, data=d, allow_code=True, max_tokens=2)[task] for d in (data, saved))
    assert clean.items == messy.items


@pytest.mark.parametrize("task", ["mmlu_anatomy", "ifeval"])
def test_data_in_utf_16_gives_the_same_items(model, data, tmp_path, task):
    folders = data, write_data(tmp_path / "wide", "utf-16", "\r\n")
    plain, wide = (wb.evaluate(model, task, 3, data=folder, max_tokens=2)[task].items for folder in folders)
    assert wide == plain


def test_a_task_in_utf_16_is_the_same_task(model, tmp_path):
    path = Path(own_task(tmp_path))
    (plain,) = wb.evaluate(model, path, 1).scores
    path.write_text(path.read_text(), "utf-16")
    assert wb.evaluate(model, path, 1).scores[0].items == plain.items


@pytest.mark.parametrize("content", [b"my notes", bytes(4096)])
def test_a_wrong_results_file_is_refused_before_any_work(model, data, tmp_path, monkeypatch, content):
    monkeypatch.setattr("workbench.engine.decoder.Decoder.forward", None)
    (path := tmp_path / "model.gguf").write_bytes(content)
    for work in partial(wb.evaluate, model), partial(wb.sweep, "specimen:gemma2", ()):
        with pytest.raises(wb.WorkbenchError, match="is not a results file"):
            work("mmlu_anatomy", data=data, results=path)
    assert path.read_bytes() == content


def test_a_task_with_nothing_to_score_is_undecided(model, data, monkeypatch):
    monkeypatch.setattr(harness, "has_sentence_data", lambda: False)
    (data / "input_data.jsonl").write_text(json.dumps(INSTRUCTIONS[2]))
    assert wb.evaluate(model, "ifeval", data=data).undecided
    assert wb.sweep("specimen:gemma2", jobs="ifeval", data=data).undecided


def test_mmlu_is_read_from_its_archive(model, data, tmp_path):
    (tmp_path / "packed").mkdir()
    with tarfile.open(tmp_path / "packed" / "data.tar", "w") as archive:
        archive.add(data / "mmlu", "data")
    loose, packed = (wb.evaluate(model, "mmlu_anatomy", 2, data=d).scores[0] for d in (data, tmp_path / "packed"))
    assert loose.items == packed.items


@pytest.mark.parametrize(
    ("task", "name", "content", "message"),
    [
        ("mmlu_anatomy", "test/anatomy_test.csv", b"question,a,b,c,d,answer\n", "line 1: expected a question"),
        ("mmlu_anatomy", "test/anatomy_test.csv", b"caf\xe9,a,b,c,d,A\n", "not UTF-8"),
        ("mmlu_anatomy", "mmlu.tar.gz", b"<html>", "damaged or cut off"),
        ("mmlu_anatomy", "other", b"", "has no questions in test/anatomy_test.csv"),
        ("ifeval", "input_data.jsonl", b'\n{"prompt": "Hi"}', "line 2: expected a JSON object"),
        ("ifeval", "input_data.jsonl", b"", "has no items"),
        ("humaneval", "HumanEval.jsonl.gz", b"\x1f\x8b\x08", "damaged or cut off"),
        ("humaneval", "other", b"", "has no HumanEval.jsonl.gz"),
    ],
)
def test_bad_data_is_explained(model, tmp_path, task, name, content, message):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(content)
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.evaluate(model, task, data=tmp_path, allow_code=True)


def test_code_runs_only_when_allowed(model, data, tmp_path, monkeypatch):
    witness = tmp_path / "ran"
    script(monkeypatch, lambda *_: f"    open({str(witness)!r}, 'w')\n    return 2 * x")
    with pytest.raises(wb.WorkbenchError, match="--allow-code"):
        wb.evaluate(model, "humaneval", data=data)
    with pytest.raises(wb.WorkbenchError, match="--allow-code"):
        wb.evaluate(model, own_task(tmp_path, unsafe_code=True))
    assert not witness.exists()
    assert wb.evaluate(model, "humaneval", data=data, allow_code=True)["humaneval"].marks == [1, 0]
    assert witness.exists()


def test_ifeval_says_what_it_could_not_check(model, data, monkeypatch):
    monkeypatch.setattr(harness, "has_sentence_data", lambda: False)
    script(monkeypatch, lambda *_: '"Rain falls. It is wet. It is cold."')
    evaluation = wb.evaluate(model, "ifeval", data=data)
    assert [item.id for item in evaluation["ifeval"].items] == ["ifeval/0", "ifeval/1", "ifeval/3"]
    assert evaluation["ifeval"].marks == [1, 0, 1]
    assert evaluation["ifeval"].items[0].prompt == model.tokenizer.render_chat(INSTRUCTIONS[0]["prompt"])
    assert "length_constraints:number_sentences" in repr(evaluation)


def test_ifeval_counts_sentences_when_it_has_the_data(model, data, tmp_path, monkeypatch):
    english = tmp_path / "nltk" / harness.SENTENCE_DATA
    english.mkdir(parents=True)
    for name in "collocations.tab", "sent_starters.txt", "abbrev_types.txt", "ortho_context.tab":
        (english / name).touch()
    for path in (tmp_path / "nltk", *(tmp_path / "nltk").rglob("*")):
        path.chmod(0o700)  # NLTK reads nothing that others can write
    monkeypatch.setattr("nltk.data.path", [str(tmp_path / "nltk")])
    script(monkeypatch, lambda _, request: "Hello there." if "Greet" in request.args[0] else '"It is one. It is two."')
    score = wb.evaluate(model, "ifeval", data=data)["ifeval"]
    assert (score.unchecked, score.marks[2:]) == ((), [1, 0])


def test_a_run_resumes_and_asks_only_for_what_is_missing(model, data, tmp_path, monkeypatch):
    options, asked = {"data": data, "results": tmp_path / "results.jsonl"}, set()
    script(monkeypatch, lambda _, request: asked.add(request.doc["question"]) or (-float(request.idx), False))
    whole = wb.evaluate(model, "mmlu_anatomy", 3, **options).scores[0]
    options["results"].write_bytes(options["results"].read_bytes()[:-40])
    asked.clear()
    again = wb.evaluate(model, "mmlu_anatomy", 4, **options).scores[0]
    assert (asked, again.resumed, again.items[:3]) == ({row[0] for row in QUESTIONS["anatomy"][2:4]}, 2, whole.items)


def test_items_that_were_scored_with_other_tokens_are_not_resumed(data, tmp_path):
    options = {"data": data, "results": tmp_path / "results.jsonl", "shots": 0}
    source = edited(tmp_path / "m.gguf", "specimen:gemma4", {"tokenizer.ggml.add_bos_token": False})
    assert [wb.evaluate(source, "mmlu_anatomy", 1, **options).scores[0].resumed for _ in range(2)] == [0, 1]
    record = json.loads(options["results"].read_text())
    del record["settings"]["adapted"]  # as a release that obeyed the key wrote it
    options["results"].write_text(json.dumps(record))
    assert wb.evaluate(source, "mmlu_anatomy", 1, **options).scores[0].resumed == 0


def test_an_interrupted_run_keeps_its_finished_batches(model, data, tmp_path, monkeypatch):
    def reply(_, request):
        if request.doc["question"] == QUESTIONS["anatomy"][7][0]:
            raise KeyboardInterrupt
        return -1.0, False

    monkeypatch.setattr("workbench.measure.evaluation.benchmarks.BATCH_ANSWERS", 3)
    script(monkeypatch, reply)
    with pytest.raises(KeyboardInterrupt):
        wb.evaluate(model, "mmlu_anatomy", data=data, results=tmp_path / "results.jsonl")
    assert len((tmp_path / "results.jsonl").read_text().splitlines()) == 6


def test_an_item_gets_the_same_examples_whatever_is_left_out(model, tmp_path, monkeypatch):
    path, results = own_task(tmp_path, output_type="loglikelihood", fewshot_split="test"), tmp_path / "results.jsonl"
    script(monkeypatch, lambda *_: (-1.0, False))
    whole = wb.evaluate(model, path, shots=2, results=results)["own"]
    results.write_text("".join(results.read_text().splitlines(keepends=True)[0:3:2]))
    monkeypatch.setattr("workbench.measure.evaluation.benchmarks.BATCH_ANSWERS", 2)
    again = wb.evaluate(model, path, shots=2, results=results)["own"]
    assert (again.resumed, again.items) == (2, whole.items)


def test_what_a_task_prints_goes_to_stderr(model, tmp_path, capfd):
    (tmp_path / "scorer.py").write_text("def score(doc, results):\n    print('Scoring.')\n    return {'acc': 1}")
    path = Path(own_task(tmp_path, output_type="loglikelihood", process_results="SCORER"))
    path.write_text(path.read_text().replace('"SCORER"', "!function scorer.score"))
    assert wb.evaluate(model, path, 1)["own"].value == 1
    assert capfd.readouterr() == ("", "Scoring.\n")


def test_a_results_file_never_mixes_settings(model, data, tmp_path):
    def resumed(model=model, **changes):
        options = {"data": data, "results": tmp_path / "results.jsonl"} | changes
        return wb.evaluate(model, "mmlu_anatomy", 1, **options).scores[0].resumed

    assert (resumed(), resumed()) == (0, 1)
    others = [model.with_fault("norm_plus_one"), wb.load("specimen:gemma3"), model.precise()]
    assert [*map(resumed, others), resumed(shots=1), resumed(chat=True), resumed(max_tokens=9)] == [0] * 6
    questions = data / "mmlu/test/anatomy_test.csv"
    questions.write_text(questions.read_text().replace("Skin,A", "Skin,B"))
    assert resumed() == 0
    with pytest.raises(wb.WorkbenchError, match="fault of your own"):
        resumed(model.with_fault(wb.Fault("mine", "Nothing.", lambda parts: parts)))


def test_a_model_that_gives_nan_is_scored_and_stored(model, data, tmp_path):
    options = {"results": tmp_path / "results.jsonl"}
    path = own_task(tmp_path, output_type="loglikelihood")
    with pytest.MonkeyPatch.context() as monkeypatch:
        script(monkeypatch, lambda *_: (math.nan, False))
        evaluation = wb.evaluate(model, path, **options)
    assert "NaN" not in options["results"].read_text() + json.dumps(evaluation.to_dict())
    assert math.isnan(wb.evaluate(model, path, **options)["own"].value)


def request(kind, *arguments):
    return Instance(kind, {}, arguments, 0)


def test_generation_ends_before_a_stop_string(model):
    def generate(**options):
        return Adapter(model, 12).generate_until([request("generate_until", "All human beings", options)])[0]

    whole = generate(until=[], max_gen_toks=99)
    assert whole == model.generate("All human beings", 12).text
    assert generate(until=whole[-4:]) == whole[: whole.index(whole[-4:])] != whole


def test_a_long_prompt_keeps_its_bos_and_its_end(model):
    short = replace(model, parts=model.parts.with_config(context_length=32))
    text = "Everyone has the right to life. " * 20
    with pytest.warns(UserWarning, match="lost their start"):
        ((found, _),) = Adapter(short).loglikelihood([request("loglikelihood", text, "No")])
    ids, ending = model.encode(text + "No"), len(model.encode(text + "No")) - len(model.encode(text.rstrip()))
    assert found == pytest.approx(-model.losses(ids[:1] + ids[-32:], 33 - ending).sum(), rel=0.05, abs=0.05)


def test_an_open_assistant_turn_is_continued(model):
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Here it is:"}]
    assert Adapter(model).apply_chat_template(turns, False).endswith("<start_of_turn>model\nHere it is:")


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [("mmlu", {"limit": 0}, "limit must be"), ([], {}, "at least one task"), ("none.yaml", {}, "No such file")],
)
def test_bad_requests_are_explained(model, tasks, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.evaluate(model, tasks, **options)


@pytest.mark.slow
def test_a_misspelt_task_is_named(model):
    with pytest.raises(wb.WorkbenchError, match="Did you mean ifeval"):
        wb.evaluate(model, "IFEval")


@pytest.mark.slow
@needs_shared
def test_humanevals_reference_solutions_all_pass(model, monkeypatch):
    script(monkeypatch, lambda _, request: request.doc["canonical_solution"])
    assert wb.evaluate(model, "humaneval", data=SHARED, allow_code=True)["humaneval"].marks == [1] * 164


@pytest.mark.slow
@needs_shared
def test_a_killed_command_resumes(model, tmp_path):
    results = tmp_path / "results.jsonl"
    words = ["eval", "specimen:gemma2", "--tasks", "mmlu", "--limit", "200", "--threads", "1"]
    with subprocess.Popen([sys.executable, "-m", "workbench", *words, "--data", SHARED, "--results", results]) as run:
        while run.poll() is None and not (results.exists() and results.stat().st_size > 5000):
            time.sleep(0.005)
        run.kill()
    score = wb.evaluate(model, "mmlu", 200, data=SHARED, results=results)["mmlu"]
    assert 0 < score.resumed < 200 and score.available == 14042
    assert [json.loads(line)["id"] for line in results.read_text().splitlines()] == [item.id for item in score.items]
