"""CI's own checks can fail: on a skip, on an import that goes up a layer, and on code that is new to a suite."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

SKIPPING = """
import pytest

def test_expected():
    pytest.skip("needs a CUDA GPU")

def test_in_the_body():
    pytest.skip("llama/bin/llama-server is not under $WORKBENCH_PEERS")

@pytest.mark.skipif(True, reason="chromium is not on the PATH")
def test_by_a_mark():
    pass
"""


@pytest.mark.parametrize(("strict", "counts"), [("", "4 skipped"), ("1", "1 failed, 1 skipped, 2 errors")])
def test_an_unexpected_skip_fails_in_ci_alone(tmp_path, strict, counts):
    (tmp_path / "test_skipping.py").write_text(SKIPPING)
    (tmp_path / "test_whole_file.py").write_text("import pytest\npytest.importorskip('absent')")
    command = [sys.executable, "-m", "pytest", "-p", "skips", "--continue-on-collection-errors"]
    environment = {
        "PYTHONPATH": ROOT / "tests",
        "WORKBENCH_STRICT_SKIPS": strict,
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
    }
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | environment, capture_output=True, text=True)
    assert f"= {counts} in " in done.stdout and done.returncode == bool(strict), done.stdout


def test_the_suite_itself_is_watched_for_skips(pytestconfig):
    assert pytestconfig.pluginmanager.has_plugin("skips")


@pytest.mark.parametrize(
    ("file", "code", "complaint"),
    [
        ("kernels/new.py", "import workbench.errors", None),
        ("kernels/new.py", "import workbench.files", "workbench.kernels is not allowed to import workbench.files"),
        ("workbench/engine/new.py", "def later():\n    import workbench.model", "engine is not allowed to import"),
        ("workbench/unplaced.py", "", "not listed as layers"),
    ],
)
def test_the_layers_are_enforced(tmp_path, file, code, complaint):
    for folder in "workbench", "kernels":
        shutil.copytree(ROOT / folder, tmp_path / folder, symlinks=True, ignore=shutil.ignore_patterns("*.so", "*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    (tmp_path / file).write_text(code)
    done = subprocess.run(
        [Path(sys.executable).with_name("lint-imports")], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == bool(complaint) and (complaint or "1 kept") in done.stdout, done.stdout + done.stderr


def test_a_heavy_suite_runs_until_it_has_passed_on_the_present_code(tmp_path):
    main, root = runpy.run_path(str(ROOT / "tools/heavy_suite.py"))["main"], tmp_path / "clone"
    for folder in "tests", "kernels", "docs":
        (root / folder).mkdir(parents=True)
    (root / "tests/test_it.py").write_text(
        "import pytest\n@pytest.mark.kernels\n"
        "def test_it():\n    open('ran', 'w')\n    assert open('kernels/a.c').read() == 'right'"
    )

    def after(file, text):
        """The exit status, and whether the suite ran."""
        (root / file).write_text(text)
        (root / "ran").unlink(missing_ok=True)
        return main("kernels", if_changed=True, workers=0, root=root), (root / "ran").exists()

    assert after("kernels/a.c", "right") == (0, True)
    (tmp_path / "shared").mkdir()
    assert after("kernels/a.c", "right") == (0, True), "a run without ../shared is not recorded"
    assert after("docs/page.md", "new") == (0, False)
    assert after("kernels/a.c", "wrong") == after("kernels/a.c", "wrong") == (1, True)


def test_what_a_heavy_suite_depends_on_has_not_moved():
    patterns = runpy.run_path(str(ROOT / "tools/heavy_suite.py"))["DEPENDS_ON"].values()
    assert [pattern for each in patterns for pattern in each if not any(ROOT.glob(pattern))] == []
