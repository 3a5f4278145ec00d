"""HTTP servers on loopback."""

import socket
import subprocess
import threading
import time
import urllib.request
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

STARTING = 600  # seconds. vLLM takes minutes on a busy machine.


class Server(ThreadingHTTPServer):
    request_queue_size = 64  # past the default of 5, a connection among eight at once waits a second for its retry


@contextmanager
def serve(answer):
    """`answer` takes a request, which has a `body`, and returns the status, the body and the headers."""

    class Handler(BaseHTTPRequestHandler):
        def reply(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, body, headers = answer(self)
            with suppress(ConnectionError):
                self.send_response(status)
                for name, value in (headers | {"Content-Length": len(body)}).items():
                    self.send_header(name, value)
                self.end_headers()
                self.wfile.write(b"" if self.command == "HEAD" else body)

        do_GET = do_HEAD = do_POST = reply

        def log_message(self, *_):
            pass

    with Server(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def answers(url):
    with suppress(OSError), urllib.request.urlopen(url, timeout=5):
        return True
    return False


@contextmanager
def running(command, ready, **options):
    """Runs a server, from when the URL `ready` answers. pytest shows what it printed if the test fails."""
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            deadline = time.monotonic() + STARTING
            while not answers(ready):
                assert process.poll() is None, f"{command[0]} has ended"
                assert time.monotonic() < deadline, f"{command[0]} has not started in {STARTING} s"
                time.sleep(0.2)
            yield
        finally:
            process.terminate()


@contextmanager
def program(command, ready, **options):
    """Runs a server that takes --port, from when the path `ready` answers."""
    port = free_port()
    with running([*command, "--port", port], f"http://127.0.0.1:{port}{ready}", **options):
        yield f"http://127.0.0.1:{port}"
