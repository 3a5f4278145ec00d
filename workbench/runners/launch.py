"""Starts the user's engine on a model of the workbench's choosing, and stops it again."""

import gc
import os
import shlex
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, Any

from workbench.errors import WorkbenchError, explained, is_full
from workbench.runners.function import IMPORT_PATH, described, imported
from workbench.runners.http import Client, Refused, Unanswered
from workbench.runners.opening import open_runner
from workbench.runners.runner import Can, Options, Runner
from workbench.runners.server import Server

Launch = str | Sequence[str] | Callable[[Any], Any]
Launcher = Callable[[Path], AbstractContextManager[Runner]]

MODEL, PORT, HOST = "{model}", "{port}", "127.0.0.1"
STARTING = 10  # timeouts that a server may take to load its model
STOPPING = 10  # seconds that it is given to stop by itself
POLL = 0.1  # seconds
LAST_LINES, LAST_BYTES = 15, 4000  # of what a command printed


def launcher(launch: Launch, options: Options) -> Launcher:
    """Refuses at once what could never start."""
    if isinstance(launch, str) and IMPORT_PATH.fullmatch(launch) and MODEL not in launch:
        launch = imported(launch)
    if callable(launch):
        return lambda path: called(launch, path, options)
    words = words_of(launch)
    return lambda path: served(words, path, options)


def words_of(command: str | Sequence[str]) -> list[str]:
    """It is split before the path goes in, so that is one argument whatever it holds."""
    try:
        words = shlex.split(command) if isinstance(command, str) else list(command)
    except ValueError as error:
        raise WorkbenchError(f"Cannot read the command to launch: {error}.") from None
    for field in MODEL, PORT:
        if not any(field in word for word in words):
            raise WorkbenchError(f'The command needs {field}, as in "llama-server -m {MODEL} --port {PORT}".')
    words[0] = os.path.expanduser(words[0])  # noqa: PTH111 (a Path would drop the ./ of a program here)
    if not shutil.which(words[0]):
        raise WorkbenchError(f"There is no program {words[0]} to launch. No shell is used; `env` can set variables.")
    return words


@contextmanager
def called(function: Callable[[str], Any], path: Path, options: Options) -> Iterator[Runner]:
    """The function returns an engine, or a context manager that gives one."""
    gc.collect()  # the last engine may fill the card
    with ExitStack() as stack:
        try:
            engine = function(str(path))
            if isinstance(engine, AbstractContextManager):
                engine = stack.enter_context(engine)
        except (Exception, SystemExit) as error:  # the function is the user's, and may raise anything
            if is_full(error):
                raise
            raise WorkbenchError(f"The function to launch raised {described(error)}") from error
        yield open_runner(engine, Can.LOGITS, options)


@contextmanager
def served(words: Sequence[str], path: Path, options: Options) -> Iterator[Runner]:
    port = free_port()
    command = [word.replace(PORT, str(port)).replace(MODEL, str(path)) for word in words]
    server = Server(f"http://{HOST}:{port}", options)
    with TemporaryFile() as log:
        with explained(f"start {words[0]}"):
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
            )
        try:
            if trouble := wait_for(server, process, STARTING * options.timeout):
                raise WorkbenchError(f"{words[0]} {trouble}. {last_lines(log, server.client)}")
            yield server
        finally:
            stop(process)


def free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


def wait_for(server: Server, process: subprocess.Popen, seconds: float) -> str | None:
    """Returns what went wrong, if it does not come up."""
    deadline = time.monotonic() + seconds
    while not is_ready(server):
        if process.poll() is not None:
            return f"ended with status {process.returncode} before it served"
        if time.monotonic() > deadline:
            return f"did not answer at {server.name} in {seconds:g} s, which is {STARTING} timeouts"
        time.sleep(POLL)
    return None


def is_ready(server: Server) -> bool:
    """While it loads, a server refuses connections or says that it is busy. Any other answer will do."""
    try:
        Client(server.name, timeout=1).ask("v1/models")
    except Unanswered:
        return False
    except Refused:
        pass
    return True


def last_lines(log: IO[bytes], client: Client) -> str:
    end = os.pread(log.fileno(), LAST_BYTES, max(0, os.fstat(log.fileno()).st_size - LAST_BYTES))
    lines = " | ".join(end.decode(errors="replace").strip().splitlines()[-LAST_LINES:])
    return f"Its last lines: {client.hidden(lines, len(lines))}" if lines else "It printed nothing."


def stop(process: subprocess.Popen) -> None:
    """With all that it started. A second Ctrl-C cuts the wait short."""
    try:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGTERM)
            process.wait(STOPPING)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
