"""An engine that is named as MODULE:FUNCTION is the user's code: they edit it, and it may do anything."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT, run

import workbench as wb
from workbench.runners.function import imported

SAVED = ROOT / "tests/stored/baseline-1.npz"  # of specimen:gemma2, with a context of 100
SCALED = "from my_settings import SCALE\nrun = lambda: SCALE * {}"
ENGINE = """
import workbench as wb
from workbench.runners.opening import open_runner
from my_settings import SCALE

sound = open_runner(wb.load("specimen:gemma2", "reference")).logits

def run(chunks):
    return sound(chunks) * SCALE * {}
"""


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", False)
    yield tmp_path
    for name in "my_engine", "my_settings":
        sys.modules.pop(name, None)


def save(path, text):
    """Always at the same second, as quick edits are."""
    path.write_text(text)
    os.utime(path, (1e9, 1e9))


@pytest.mark.slow
def test_a_bug_that_is_put_in_is_seen_by_the_next_check(folder):
    save(folder / "my_settings.py", "SCALE = 1")
    for scale in 1, 2:
        save(folder / "my_engine.py", ENGINE.format(scale))
        assert wb.check(SAVED, "my_engine:run").ok == (scale == 1)


@pytest.mark.parametrize("name", ["my_engine:run", "my_engine.py:run"])
def test_an_edit_is_seen_in_the_engine_and_in_what_it_imports(folder, name):
    for own, scale in (1, 1), (2, 1), (2, 3):
        save(folder / "my_engine.py", SCALED.format(own))
        save(folder / "my_settings.py", f"SCALE = {scale}")
        assert imported(name)() == own * scale


def test_installed_packages_and_the_workbench_are_never_forgotten(folder, monkeypatch):
    before = {name: sys.modules[name] for name in ("json", "numpy", "workbench", "workbench.errors")}
    monkeypatch.chdir(ROOT)
    assert imported("json:dumps") is before["json"].dumps and imported("numpy:array") is before["numpy"].array
    assert all(sys.modules[name] is module for name, module in before.items())


def test_two_engines_of_one_name_are_told_apart(folder):
    for scale in 1, 2:
        (folder / str(scale)).mkdir()
        save(folder / f"{scale}/my_engine.py", SCALED.format(1))
        save(folder / f"{scale}/my_settings.py", f"SCALE = {scale}")
    assert [imported(f"{scale}/my_engine.py:run")() for scale in (1, 2)] == [1, 2]


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("cc"), reason="needs Linux and a C compiler")
def test_a_library_that_was_rebuilt_is_not_checked_as_it_was(folder):
    def build(scale):
        code = f"int scale(void) {{ return {scale}; }}"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", "mine.so"], input=code.encode(), check=True)

    save(folder / "my_engine.py", SCALED.format(1))
    save(folder / "my_settings.py", "import ctypes\nSCALE = ctypes.CDLL('./mine.so').scale()")
    build(1)
    assert imported("my_engine:run")() == 1
    build(2)
    with pytest.raises(wb.WorkbenchError, match="Restart the kernel"):
        wb.check(SAVED, "my_engine:run")


@pytest.mark.parametrize("code", ["import sys; sys.exit()", "import sys; run = lambda chunks: sys.exit(0)"])
def test_an_engine_that_exits_at_once_is_an_error(folder, code):
    save(folder / "my_engine.py", code)
    with pytest.raises(wb.WorkbenchError, match=r"sys\.exit\("):
        wb.check(SAVED, "my_engine:run")


@pytest.mark.slow
def test_an_engine_that_exits_on_a_later_probe_fails(folder):
    save(folder / "my_engine.py", "import sys" + ENGINE.format("(1 if sum(map(len, chunks)) < 50 else sys.exit())"))
    save(folder / "my_settings.py", "SCALE = 1")
    done = run("check", SAVED, "--engine", "my_engine:run")
    assert done.returncode == 1 and done.stdout.startswith("Fails at long_context") and "sys.exit()" in done.stdout
