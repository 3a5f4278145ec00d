"""JSON over HTTP, to a server that may be slow, busy or endless."""

import http.client
import json
import math
import os
import re
import threading
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any

from workbench.errors import WorkbenchError

KEY_VARIABLE = "WORKBENCH_API_KEY"  # never OPENAI_API_KEY: that holds a key to a paid account, for one server only
LONGEST_REPLY = 16 << 20  # bytes. With log-probabilities, 48 tokens take about 20 KB.
LOOPBACK = ("127.0.0.1", "localhost", "::1")
BUSY = (429, 503)
FIRST_PAUSE = 0.5  # seconds, doubled for each retry, unless the server names a time
SILENCE = 2.5  # timeouts with no reply, after which a server is asked no more
NEEDS_A_FLAG = re.compile(r"requires --\w")  # llama-server says so with HTTP 500


class Refused(WorkbenchError):
    """The server is there, and answered with an error or with something else than a completion."""

    def __init__(self, message: str, status: int = HTTPStatus.OK) -> None:
        super().__init__(message)
        # It broke on the request, where a refusal only shows what it does not offer. That may be the very bug.
        self.failed = status >= 500 and status != HTTPStatus.NOT_IMPLEMENTED and not NEEDS_A_FLAG.search(message)


class Unanswered(WorkbenchError):
    """No whole reply came: the server was too slow or too busy, or the connection failed."""

    failed = True


class Client:
    def __init__(self, url: str, timeout: float) -> None:
        try:
            parts = urllib.parse.urlsplit(url if "://" in url else f"http://{url}")
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or parts.username or parts.query:
            raise WorkbenchError(f"The endpoint must look like http://localhost:8080. A key goes in {KEY_VARIABLE}.")
        if not 0 < timeout < 1e6:
            raise WorkbenchError(f"The timeout must be a positive number of seconds, not {timeout}.")
        path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
        self.root, self.timeout = f"{parts.scheme}://{parts.netloc}{path}", timeout
        self.key = os.environ.get(KEY_VARIABLE, "").strip()
        # A proxy's loopback is another machine's.
        self.opener = urllib.request.build_opener(
            urllib.request.ProxyHandler({} if parts.hostname in LOOPBACK else None)
        )
        self.failures: list[str] = []  # each time that it broke or gave no reply, whoever caught that
        self.silent_since = math.inf

    def hidden(self, text: object, most: int = 300) -> str:
        """Some servers quote a key that they refuse."""
        return " ".join((str(text).replace(self.key, "[key]") if self.key else str(text)).split())[:most]

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        with self.watched():
            return self.parsed(path, self.fetch(path, body))

    def stream(self, path: str, body: dict[str, Any]) -> list[Any]:
        """The server-sent events of a reply."""
        with self.watched():
            lines = self.fetch(path, body).splitlines()
            data = [line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:")]
            events = [self.parsed(path, each) for each in data if each != b"[DONE]"]
            if error := next((each for each in events if isinstance(each, dict) and each.get("error")), None):
                raise Refused(f"{self.root}/{path} broke off its stream: {self.hidden(error)}", 500)
        if not events:
            raise Refused(f"{self.root}/{path} answers a request for a stream with no events.")
        return events

    def abandon(self, path: str, body: dict[str, Any]) -> None:
        """Hangs up as soon as the reply begins, as a user who cancels does."""
        with self.watched():
            self.fetch(path, body, most=1)

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Keeps the record of failures. A server that hangs costs a few timeouts, and not one for each request."""
        began, answered = time.monotonic(), True
        if began - self.silent_since > SILENCE * self.timeout:
            raise Unanswered(f"{self.root} has stopped answering. Raise the timeout, if it is only slow.")
        try:
            yield
        except (Refused, Unanswered) as error:
            self.failures += [str(error)] if error.failed else []
            answered = isinstance(error, Refused)
            raise
        finally:
            self.silent_since = math.inf if answered else min(self.silent_since, began)

    def parsed(self, path: str, reply: bytes) -> Any:
        try:
            return json.loads(reply)
        except (ValueError, RecursionError):
            raise Refused(f"{self.root}/{path} did not answer in JSON. Is it an OpenAI-compatible server?") from None

    def fetch(self, path: str, body: dict[str, Any] | None, most: int = LONGEST_REPLY + 1) -> bytes:
        """The timeout is for all of the reply, with any retries."""
        url, data = f"{self.root}/{path}", json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self.key:
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        deadline, pause = time.monotonic() + self.timeout, FIRST_PAUSE
        while True:
            status, retry_after, reply = self.exchange(request, deadline, most)
            if status not in BUSY:
                break
            pause, wait = 2 * pause, int(retry_after) if retry_after.isdecimal() and int(retry_after) else pause
            if time.monotonic() + wait > deadline:
                raise Unanswered(f"{url} stayed busy (HTTP {status}) for the {self.timeout:g} s of the timeout.")
            time.sleep(wait)
        if status in (401, 403):
            raise WorkbenchError(f"{url} answered HTTP {status}. Put its API key in {KEY_VARIABLE}.")
        if len(reply) > LONGEST_REPLY:
            raise WorkbenchError(f"{url} sent over {LONGEST_REPLY >> 20} MB, which is no reply to a short probe.")
        if status >= 300:
            raise Refused(f"{url} answered HTTP {status}: {self.hidden(reply.decode(errors='replace'))}", status)
        return reply

    def exchange(self, request: urllib.request.Request, deadline: float, most: int) -> tuple[int, str, bytes]:
        """The status, Retry-After and body. A socket's timeout starts again with each byte, so a thread reads."""
        outcome = Future[tuple[int, str, bytes]]()

        def read() -> None:
            try:
                try:
                    response = self.opener.open(request, timeout=self.timeout)
                except urllib.error.HTTPError as refusal:
                    response = refusal
                with response:
                    body = response.read(most)
                    if len(body) < most and getattr(response, "length", None):
                        raise http.client.IncompleteRead(body)
                outcome.set_result((response.status, response.headers.get("Retry-After", ""), body))
            except Exception as error:
                outcome.set_exception(error)

        threading.Thread(target=read, daemon=True).start()
        try:
            return outcome.result(max(0, deadline - time.monotonic()))
        except (OSError, ValueError, http.client.HTTPException) as error:
            url, reason = request.full_url, getattr(error, "reason", error)
            if isinstance(reason, TimeoutError):
                raise Unanswered(f"{url} timed out after {self.timeout:g} s. Raise the timeout.") from None
            raise Unanswered(f"Cannot reach {url}: {self.hidden(reason)}. Is the server running?") from None
