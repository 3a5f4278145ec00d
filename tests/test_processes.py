"""A model among other things: a file that changes under it, a fork, and other models' threads."""

import hashlib
import shutil
import subprocess
import sys

import pytest
import torch
from support import edited

import workbench as wb
from workbench.files.source import resolve


def python(code, *words):
    return subprocess.run([sys.executable, "-c", code, *words], capture_output=True, text=True, timeout=60)


def test_the_hash_is_of_the_file_that_was_loaded(tmp_path):
    path = edited(tmp_path / "m.gguf")
    model, contents = wb.load(path), path.read_bytes()
    edited(path, "specimen:gemma3")  # moves another file to the path
    assert (model.file.sha256(), model.file.size) == (hashlib.sha256(contents).hexdigest(), len(contents))


def test_a_file_that_is_written_to_has_no_hash(tmp_path):
    model = wb.load(path := edited(tmp_path / "m.gguf"))
    shutil.copyfile(resolve("specimen:gemma3"), path)
    with pytest.raises(wb.WorkbenchError, match="while it was in use"):
        model.file.sha256()


def test_a_file_that_is_cut_short_gives_an_error_and_no_sigbus(tmp_path):
    code = """
import os, sys, workbench as wb
slow, packed = wb.load(sys.argv[1], "reference"), wb.load(sys.argv[1], "cpu")
diagnosis = wb.doctor(packed, probe=False)
os.truncate(sys.argv[1], 100)
assert packed.generate("All human beings", 4).text  # it has its own copy of the weights
for use in (
    lambda: slow.generate("All"), lambda: packed.with_fault("nibble_order"), lambda: wb.doctor(packed),
    lambda: wb.compare(packed, "specimen:gemma2"), lambda: diagnosis.repair(sys.argv[1] + ".new"),
):
    try:
        use()
    except wb.WorkbenchError as error:
        print(error)
"""
    done = python(code, edited(tmp_path / "m.gguf"))
    assert (done.returncode, done.stdout.count("was cut short")) == (0, 5), done.stderr


def test_a_forked_process_runs_the_model_and_its_template():
    code = """
import multiprocessing, workbench as wb
models = [wb.load(backend=backend, threads=2) for backend in ("cpu", "reference")]
def answer(number):
    return [model.generate(f"Article {number} " * 30, 4, chat=True).ids for model in models]
expected = list(map(answer, range(4)))
with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map_async(answer, range(4)).get(30) == expected
assert answer(0) == expected[0]
"""
    done = python(code)
    assert done.returncode == 0, done.stderr


def test_threads_belong_to_one_model():
    usual, seen = torch.get_num_threads(), []
    spy = wb.Fault("spy", "", lambda parts: parts.at("embed", lambda x: seen.append(torch.get_num_threads()) or x))
    wb.load(threads=usual + 1).on("reference").with_fault(spy).generate("All", 2)
    assert seen == [usual + 1] * 2
    assert torch.get_num_threads() == wb.load().backend.threads == usual
