"""Installs outside the checkout. The dependencies are borrowed from this environment, to save fetching them again."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest
from support import ROOT

pytestmark = pytest.mark.slow


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.fixture
def clone(tmp_path):
    if not (shutil.which("git") and (ROOT / ".git").exists()):
        pytest.skip("this is no git checkout")
    call("git", "clone", "--quiet", ROOT, tmp_path / "clone")
    return tmp_path / "clone"


def install(folder, what, **environment):
    """Returns a function that runs the installed command."""
    call(sys.executable, "-m", "venv", "--without-pip", folder / "venv")
    python = folder / "venv/bin/python"
    call(
        sys.executable,
        "-m",
        "pip",
        "--python",
        python,
        "install",
        "--no-deps",
        "--no-cache-dir",
        what,
        env=os.environ | environment,
    )
    (site,) = folder.glob("venv/lib/python*/site-packages")
    (site / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    (folder / "venv/share").symlink_to(f"{sysconfig.get_path('data')}/share")  # their data: nbconvert's templates
    assert call(python, "-c", "import workbench; print(workbench.__file__)", cwd=folder).stdout.startswith(str(site))
    return lambda *words: call(folder / "venv/bin/workbench", *words, cwd=folder)


def test_a_wheel_built_from_the_sdist(tmp_path, clone):
    call(sys.executable, "-m", "build", "--outdir", tmp_path, clone)
    workbench = install(tmp_path, *tmp_path.glob("*.whl"))
    (info,) = tmp_path.glob("venv/lib/python*/site-packages/gguf_workbench-*")
    assert "License-Expression: MIT" in (info / "METADATA").read_text() and (info / "licenses/LICENSE").exists()
    assert '"backend": "cpu"' in workbench("bench", "--backend", "cpu", "--json").stdout
    assert "passes every check" in workbench("report").stdout


def test_a_git_url_without_a_compiler(tmp_path, clone):
    workbench = install(tmp_path, f"git+{clone.as_uri()}", CC="false")
    done = workbench("generate", "specimen:gemma2", "All human beings are born", "--max-tokens", 4, "--backend", "auto")
    assert done.stdout.startswith(" free") and done.stderr.count("\n") == 1 and "slow" in done.stderr
    report = workbench("report", "--only", "gibberish", "--only", "doctor")
    assert "passes the checks of gibberish, doctor" in report.stdout
