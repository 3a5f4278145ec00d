"""Starting the user's engine: its command, its failures, and what is left behind."""

import json
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import checkpoints
import pytest
from servers import serve
from support import run

import workbench as wb
from workbench.files.source import resolve
from workbench.runners.launch import launcher
from workbench.runners.pretrained import open_checkpoint
from workbench.runners.runner import Options

SOURCE = "specimen:gemma2"
# It writes its arguments, its own process and a child's to a file, and then serves nothing but errors.
SERVER = """
import http.server, json, os, signal, subprocess, sys
child = subprocess.Popen(["sh", "-c", "trap '' TERM; sleep 600"])
with open(sys.argv[1] + ".new", "w") as record:
    json.dump({"arguments": sys.argv[2:], "processes": [os.getpid(), child.pid]}, record)
os.rename(record.name, sys.argv[1])
if sys.argv[4:] == ["hang"]:
    signal.pause()
http.server.HTTPServer(("127.0.0.1", int(sys.argv[3])), http.server.BaseHTTPRequestHandler).serve_forever()
"""


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    """Where the working copy goes."""
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def python(code, *words):
    return shlex.join([sys.executable, "-c", code, *map(str, words)])


def has_ended(process):
    for _ in range(100):
        status = subprocess.run(["ps", "-o", "stat=", "-p", str(process)], capture_output=True, text=True).stdout
        if status.strip()[:1] in ("", "Z"):
            return True
        time.sleep(0.05)
    return False


def test_the_path_is_one_argument_and_no_shell_sees_it(tmp_path):
    record, path = tmp_path / "record", tmp_path / "a b'; touch $HOME {port}.gguf"
    with launcher(python(SERVER, record, "--model={model}", "{port}"), Options())(path) as server:
        told = json.loads(record.read_text())
    assert told["arguments"] == [f"--model={path}", server.name.rpartition(":")[2]]
    assert all(map(has_ended, told["processes"]))


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("llama-server --port {port}", "needs {model}"),
        ("llama-server -m {model}", "needs {port}"),
        ("", "needs {model}"),
        ("no-such-server {model} {port}", "no program no-such-server"),
        ("A=1 server {model} {port}", "No shell is used"),
        ("server '{model} {port}", "No closing quotation"),
        ("no_such_module:load", "Cannot import"),
    ],
)
def test_a_bad_command_is_refused_before_the_source_is_read(command, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.check("absent.gguf", launch=command)


def test_a_command_that_ends_gives_its_last_lines(scratch):
    code = "print(*range(100), sep='\\n', flush=True); raise SystemExit('unknown architecture')"
    with pytest.raises(wb.WorkbenchError, match=r"status 1 before it served.*lines: 86 .* 99 \| unknown architecture$"):
        wb.check(SOURCE, launch=python(code, "{model}", "{port}"))
    assert not list(scratch.iterdir())


def test_the_key_is_not_quoted_from_its_last_lines(monkeypatch):
    monkeypatch.setenv("WORKBENCH_API_KEY", "very-secret")
    with pytest.raises(wb.WorkbenchError, match=r"lines: key=\[key\]$"):
        wb.check(SOURCE, launch=python("print('key=very-secret')", "{model}", "{port}"))


def test_a_launched_server_is_not_asked_through_a_proxy(tmp_path, monkeypatch):
    asked = []
    with serve(lambda request: (asked.append(request.path) or 502, b"", {})) as proxy:
        for name in "no_proxy", "NO_PROXY":
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("http_proxy", proxy)
        with launcher(python(SERVER, tmp_path / "record", "{model}", "{port}"), Options())(tmp_path):
            assert not asked


def test_a_command_that_never_answers_is_stopped(tmp_path, scratch):
    with pytest.raises(wb.WorkbenchError, match=r"did not answer .* in 2 s"):
        wb.check(SOURCE, launch=python(SERVER, tmp_path / "record", "{model}", "{port}", "hang"), timeout=0.2)
    assert all(map(has_ended, json.loads((tmp_path / "record").read_text())["processes"]))


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_no_process_and_no_file(tmp_path, scratch, number):
    record = tmp_path / "record"
    launch = python(SERVER, record, "{model}", "{port}", "hang")
    command = [sys.executable, "-m", "workbench", "check", SOURCE, "--launch", launch]
    with subprocess.Popen(command, preexec_fn=lambda: signal.signal(number, signal.SIG_DFL)) as workbench:
        while not record.exists():
            assert workbench.poll() is None
            time.sleep(0.1)
        assert len(list(scratch.rglob("*.gguf"))) == 1
        workbench.send_signal(number)
    assert workbench.returncode and not list(scratch.glob("workbench-*"))
    assert all(map(has_ended, json.loads(record.read_text())["processes"]))


def test_a_full_disk_is_refused_before_any_launch(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=resolve(SOURCE).stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(wb.WorkbenchError, match=r"GB of disk.*TMPDIR"):
        wb.check(SOURCE, launch=lambda path: pytest.fail("launched"))


def test_the_engine_gets_one_copy_at_a_time_and_never_the_original(tmp_path, scratch):
    original = Path(shutil.copy(resolve(SOURCE), tmp_path))
    original.chmod(0o444)
    paths, running = [], []

    @contextmanager
    def launch(path):
        assert list(scratch.rglob("*.gguf")) == [Path(path)] and not running
        paths.append(path), running.append(path)
        yield wb.load(path, "reference").with_fault("rope_pairing@blk.1")
        running.pop()

    result = wb.check(original, launch=launch, context=20)
    assert result.layer == 1 and len(set(paths)) == len(paths) == len(result.bisection.loads)
    assert original.read_bytes() == resolve(SOURCE).read_bytes() and not list(scratch.iterdir())


def test_a_load_that_fails_later_keeps_the_stage():
    engines = iter([wb.load(SOURCE, "reference").with_fault("rope_pairing")])
    result = wb.check(SOURCE, launch=lambda path: next(engines), context=20)
    assert (result.stage, result.block) == ("attention", None)
    assert "Not checked: the block" in result.summary and "StopIteration" in result.unchecked[-1].reason


def test_launch_needs_files_and_no_other_engine():
    saved = Path(__file__).parent / "stored/baseline-1.npz"
    for source, engine in (None, None), (saved, None), (SOURCE, SOURCE), (wb.load().with_fault("rope_pairing"), None):
        with pytest.raises(wb.WorkbenchError, match="a GGUF or a checkpoint"):
            wb.check(source, engine, launch=wb.load)


@pytest.mark.slow
def test_the_command_takes_a_function_by_name(tmp_path):
    code = 'import workbench as wb\nload = lambda path: wb.load(path, "reference").with_fault("rope_pairing@blk.3")'
    (tmp_path / "mine.py").write_text(code)
    done = run("check", SOURCE, "--launch", "mine:load", "--context", 20, "--json", cwd=tmp_path)
    result = json.loads(done.stdout)
    assert (done.returncode, result["layer"], result["block"]) == (1, 3, "attention")
    assert result["bisection"]["later_blocks"] is False


@pytest.mark.slow
def test_a_checkpoint_in_shards_is_copied_without_its_other_weights(tmp_path):
    checkpoints.random_model("qwen2").save_pretrained(tmp_path, max_shard_size="1MB")
    needed = {path.name for path in tmp_path.iterdir()}
    for name in "pytorch_model.bin", "consolidated.safetensors":
        (tmp_path / name).write_text("never muted")

    def launch(path):
        assert {each.name for each in Path(path).iterdir()} == needed
        model = open_checkpoint(path)
        model.model.layers[1].mlp.up_proj.weight.data *= 2
        return model

    result = wb.check(tmp_path, launch=launch, context=20)
    assert "model.safetensors.index.json" in needed and (result.layer, result.block) == (1, "feed_forward")
