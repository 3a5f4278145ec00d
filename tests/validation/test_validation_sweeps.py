import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pandas as pd
import psutil
import pytest
from support import edited
from typer.testing import CliRunner
from validation_samples import write_data

import workbench as wb
from workbench.cli import app
from workbench.files.source import resolve
from workbench.measure import sweep
from workbench.measure.options import default_text
from workbench.model import as_model

SHORT = {"text": default_text()[:1500], "context": 64}


@pytest.fixture
def data(tmp_path):
    pytest.importorskip("lm_eval", reason="needs the eval extra")
    return write_data(tmp_path / "data")


@pytest.fixture
def cut_off(tmp_path):
    path = tmp_path / "cut.gguf"
    path.write_bytes(resolve("specimen:gemma2").read_bytes()[:-100_000])
    return str(path)


def test_each_file_is_loaded_once_and_a_bad_one_is_a_row(cut_off, monkeypatch):
    loads = Counter()
    monkeypatch.setattr(sweep, "as_model", lambda source, *more: loads.update([source]) or as_model(source, *more))
    swept = wb.sweep([cut_off, "specimen:gemma2"], ["norm_plus_one", "norm_plus_one,bos_doubled"], **SHORT)
    bad, good = swept.table[:4], swept.table[4:]
    assert bad.error.str.contains("cut off").all() and good.error.isna().all() and good.ok.all()
    assert list(good.faults) == ["", "", "norm_plus_one", "norm_plus_one,bos_doubled"]
    faulty = wb.load("specimen:gemma2").with_fault("norm_plus_one")
    assert good.value[6] == wb.perplexity(faulty, **SHORT).value
    assert loads["specimen:gemma2"] == 1 and swept.summary == "4 of 8 jobs failed"


def test_a_file_that_the_doctor_cannot_run_is_neither_passed_nor_accused(gemma2, tmp_path):
    own = {key: value for key, value in gemma2.file.metadata.items() if key.startswith("gemma2.")}
    keys = dict.fromkeys([*own, "tokenizer.chat_template"])
    keys |= {key.replace("gemma2", "olmo2"): value for key, value in own.items()}
    unknown = edited(tmp_path / "m.gguf", keys=keys | {"general.architecture": "olmo2"})
    swept = wb.sweep([unknown, "specimen:gemma2"], jobs="doctor")
    assert swept.undecided and "damage" not in swept.summary and list(swept.table.undecided) == [True, False]


def test_a_sweep_names_the_back_end_that_the_variable_chose(monkeypatch):
    monkeypatch.setenv("WORKBENCH_BACKEND", "reference")
    swept = wb.sweep("specimen:gemma2", jobs="perplexity", **SHORT)
    assert swept.to_dict()["backend"] == swept.table.backend[0] == "reference" and "reference" in repr(swept)


def test_a_later_sweep_sees_a_changed_file(tmp_path):
    values = []
    for specimen in "gemma2", "gemma3":
        (tmp_path / "model.gguf").unlink(missing_ok=True)
        shutil.copy(resolve(f"specimen:{specimen}"), tmp_path / "model.gguf")
        values.append(wb.sweep(tmp_path / "model.gguf", jobs="perplexity", **SHORT).table.value[0])
    assert values[0] != values[1]


@pytest.mark.parametrize("shards", [3, 12])
def test_shards_cover_the_items_once_and_evaluate_reuses_them(data, tmp_path, shards):
    options = {"data": data, "results": tmp_path / "results.jsonl"}
    table = wb.sweep("specimen:gemma2", jobs="mmlu_anatomy", shards=shards, **options).table
    score = wb.evaluate("specimen:gemma2", "mmlu_anatomy", **options)["mmlu_anatomy"]
    assert (len(table), table.total.sum(), table.correct.sum(), score.resumed) == (shards, 10, score.correct, 10)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"faults": "norm_plus_1"}, "Did you mean"), ({"shards": 0}, "shards must be"), ({"backend": "gpu"}, "back end")],
)
def test_a_mistake_in_the_request_stops_the_sweep_before_it_starts(options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.sweep("specimen:gemma2", **options)


def test_command_writes_a_table(cut_off, tmp_path):
    words = ["sweep", "specimen:gemma3", cut_off, "--jobs", "perplexity", "--json", "--csv", str(tmp_path / "out.csv")]
    done = CliRunner().invoke(app, words)
    assert done.exit_code == 1 and [row["ok"] for row in json.loads(done.stdout)["rows"]] == [True, False]
    assert pd.read_csv(tmp_path / "out.csv").value[0] == pytest.approx(json.loads(done.stdout)["rows"][0]["value"])


@pytest.fixture
def scheduler():
    distributed = pytest.importorskip("distributed", reason="needs the dask extra")
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=0, **options) as cluster:
        yield cluster


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.slow
def test_a_scheduler_without_workers_is_explained(scheduler, monkeypatch):
    monkeypatch.setattr("workbench.measure.cluster.PATIENCE", 1)
    with pytest.raises(wb.WorkbenchError, match="has no workers"):
        wb.sweep("specimen:gemma2", scheduler=scheduler.scheduler_address)


@pytest.mark.slow
def test_a_killed_worker_loses_and_doubles_nothing(scheduler, data, cut_off, tmp_path):
    files, faults = ["specimen:gemma2", cut_off, "specimen:gemma3"], ["norm_plus_one"]
    options = {"jobs": "doctor,perplexity,mmlu_anatomy", "shards": 3, "data": data, "threads": 1, **SHORT}
    results, address, state = tmp_path / "cluster.jsonl", scheduler.scheduler_address, scheduler.scheduler
    command = [sys.executable, "-m", "distributed.cli.dask_worker", address, "--host", "127.0.0.1", "--nthreads", "1"]
    with ExitStack() as stack:
        pool, workers = stack.enter_context(ThreadPoolExecutor(1)), {}
        stack.callback(scheduler.close)  # so that a failure cannot leave the sweep waiting
        for name in "victim", "survivor":
            words = [*command, "--no-nanny", "--no-dashboard", "--name", name, "--local-directory", tmp_path]
            workers[name] = stack.enter_context(subprocess.Popen(words))
            stack.callback(workers[name].kill)
        wait_until(lambda: len(state.workers) == 2)
        victim = next(worker for worker in state.workers.values() if worker.name == "victim")
        running = pool.submit(wb.sweep, files, faults, scheduler=address, results=results, **options)
        wait_until(lambda: running.done() or (results.exists() and results.stat().st_size and victim.processing))
        workers["victim"].kill()
        assert not running.done()
        swept = running.result(120)

    local = wb.sweep(files, faults, results=tmp_path / "local.jsonl", **options)
    pd.testing.assert_frame_equal(swept.table, local.table)
    assert sorted(results.read_text().splitlines()) == sorted((tmp_path / "local.jsonl").read_text().splitlines())
    loads = Counter(
        (run["worker"], row["file"]) for row, run in zip(swept.rows, swept.runs, strict=True) if run["loaded"]
    )
    assert set(loads.values()) == {1}


@pytest.mark.slow
def test_a_worker_under_a_nanny_uses_every_core(scheduler):
    scheduler.scale(1)
    swept = wb.sweep("specimen:gemma2", jobs="perplexity", scheduler=scheduler.scheduler_address)
    cores = min(psutil.cpu_count(logical=False), pytest.importorskip("dask.system").CPU_COUNT)
    assert [run["threads"] for run in swept.runs] == [cores]
