"""No output costs the user an input, an older file, a link or a pipe."""

import csv
import os
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.torch
import torch
from support import edited, run

import workbench as wb
from workbench.cli import app
from workbench.diagnostics.probes import probe
from workbench.output import Kind, atomic, output_path

ANYTHING = Kind("a file", lambda path: True)


@pytest.mark.parametrize(
    ("failure", "raised"),
    [(KeyboardInterrupt, KeyboardInterrupt), (OSError(28, "No space left on device"), wb.WorkbenchError)],
)
def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path, failure, raised):
    (tmp_path / "out").write_text("old")
    with pytest.raises(raised), atomic(tmp_path / "out") as stream:
        stream.write(b"new")
        raise failure
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("out", "old")]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_leaves_nothing_behind(tmp_path, number):
    code = f"""
import pathlib, signal
from workbench.output import atomic
signal.signal({number}, signal.SIG_DFL)
with atomic(pathlib.Path("a")), atomic(pathlib.Path("b")):
    signal.raise_signal({number})
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == -number
    assert list(tmp_path.iterdir()) == []


def test_a_link_stays_a_link_and_its_file_keeps_its_mode(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to("real")
    with atomic(link) as stream:
        stream.write(b"new")
    assert (link.is_symlink(), real.read_bytes(), stat.S_IMODE(real.stat().st_mode)) == (True, b"new", 0o600)


def test_a_pipe_stays_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    diagnosis = wb.doctor(probe=False)
    with ThreadPoolExecutor() as pool:
        received = pool.submit(pipe.read_bytes)
        diagnosis.repair(pipe)
    assert pipe.is_fifo() and received.result() == diagnosis.repair(tmp_path / "file").path.read_bytes()


def test_an_input_is_known_under_any_name(tmp_path):
    (text := tmp_path / "text").write_text("mine")
    (tmp_path / "soft").symlink_to(text)
    (tmp_path / "hard").hardlink_to(text)
    for path, source in ("soft", text), ("hard", text), ("text", tmp_path), ("absent", tmp_path / "x/../absent"):
        with pytest.raises(wb.WorkbenchError, match="is an input"):
            output_path(tmp_path / path, ANYTHING, [None, source])
    assert output_path(tmp_path / "new", ANYTHING, [tmp_path]) == tmp_path / "new"


@pytest.mark.parametrize(
    "words",
    [
        "sweep m.gguf --jobs doctor --csv m.gguf",
        "sweep m.gguf --jobs perplexity --text t.txt --csv ./t.txt",
        "sweep m.gguf --jobs doctor --results t.txt --csv t.txt",
        "blame m.gguf --endpoint http://127.0.0.1:0 --save-samples m.gguf",
        "blame m.gguf t.txt --save-samples t.txt",
    ],
)
def test_a_command_never_writes_over_its_input(tmp_path, words):
    edited(tmp_path / "m.gguf")
    (tmp_path / "t.txt").write_text(probe("story"))
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    done = run(*words.split(), cwd=tmp_path)
    assert done.returncode == 2 and "would be lost" in done.stderr
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.fixture(scope="module")
def writers(gemma2):
    checked, trace = wb.check(gemma2, context=8), gemma2.trace("All human")
    return {
        "repaired.gguf": wb.doctor(probe=False).repair,
        "trace.npz": trace.save,
        "trace.safetensors": trace.save,
        "baseline.npz": checked.save_baseline,
        "probes.jsonl": checked.save_probes,
        "verdict.md": lambda path: wb.notebook.write_text(path, wb.judge(probe("story") + str(path)).to_markdown()),
    }


def test_an_output_replaces_its_own_kind_and_no_other(tmp_path, writers):
    for name, write in writers.items():
        write(tmp_path / name)
        write(tmp_path / name)
    edited(tmp_path / "model.gguf")
    np.savez(tmp_path / "mine.npz", ids=[1], logits=[[0.5]])
    (tmp_path / "engine.py").write_text("def run(chunks): ...")
    (tmp_path / "lists.jsonl").write_text('[[1, 2]]\n[["mine"]]\n')
    (tmp_path / "notes.md").write_text((tmp_path / "verdict.md").read_text() + "\nAnd my own remarks.\n")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for name, write in writers.items():
        for path in (path for path in before if path.stem != name.partition(".")[0]):
            with pytest.raises(wb.WorkbenchError, match="would be lost"):
                write(path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_check_never_replaces_the_baseline_that_it_read(tmp_path, writers):
    writers["baseline.npz"](path := tmp_path / "baseline.npz")
    with pytest.raises(wb.WorkbenchError, match="is an input"):
        wb.check(path).save_baseline(path)


@pytest.mark.parametrize(
    "words",
    [
        "doctor absent.gguf --repair",
        "check absent.gguf --engine engine:run --save-probes",
        "check absent.gguf --save-baseline",
        "blame absent.gguf --endpoint http://127.0.0.1:0 --save-samples",
        "sweep absent.gguf --csv",
    ],
)
def test_a_command_checks_its_output_before_it_opens_the_model(tmp_path, monkeypatch, words):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "engine.py").write_text("def run(chunks): ...")
    for output, cause in {"engine.py": "would be lost", ".": "is a folder", "no/folder": "Cannot write"}.items():
        with pytest.raises(wb.WorkbenchError, match=cause):
            app([*words.split(), output], standalone_mode=False)


def test_a_trace_never_replaces_a_model(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="is not a trace"):
        wb.load(path := edited(tmp_path / "m.gguf")).trace("All").save(path)


def test_a_trace_is_saved_as_its_name_says(tmp_path, gemma2):
    trace = gemma2.on("reference").trace("All human")
    trace.save(tmp_path / "t.safetensors")
    assert torch.equal(safetensors.torch.load_file(tmp_path / "t.safetensors")["logits"], trace["logits"])
    trace.save(tmp_path / "t")
    assert wb.compare("specimen:gemma2", tmp_path / "t.safetensors").ok
    assert wb.compare("specimen:gemma2", tmp_path / "t").ok
    # As the first release wrote it.
    assert wb.compare("specimen:gemma2", (tmp_path / "t").rename(tmp_path / "old.safetensors")).ok


def test_a_cell_that_looks_like_a_formula_stays_text(tmp_path):
    edited(tmp_path / "=1+1.gguf")
    assert run("sweep", "=1+1.gguf", "--jobs", "doctor", "--csv", "out.csv", cwd=tmp_path).returncode == 0
    (row,) = csv.DictReader((tmp_path / "out.csv").read_text().splitlines())
    assert (row["file"], row["ok"], float(row["value"])) == ("'=1+1.gguf", "True", 0)
