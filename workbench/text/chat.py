"""Chat templates. A template is a program from an untrusted file, so it runs in a child process with limits."""

import atexit
import json
import os
import re
import subprocess
import sys
import threading
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any

from workbench.errors import WorkbenchError

SECONDS = 2  # of processor time; the largest published templates take 0.5 to compile


class MalformedTemplate(WorkbenchError):
    """It is not Jinja, so it fails on any messages and in any engine."""


class Sandbox:
    """Starts template_sandbox.py when it is first needed, and again after it has been stopped."""

    def __init__(self) -> None:
        self.forget()
        atexit.register(self.stop)
        os.register_at_fork(after_in_child=self.forget)  # or two processes would read each other's replies

    def forget(self) -> None:
        self.process: subprocess.Popen[str] | None = None
        self.lock = threading.Lock()

    def stop(self) -> None:
        if self.process:
            with self.process:
                self.process.kill()
        self.process = None

    def ask(self, request: str) -> str:
        """The reply to one line, or "" if the child ran out of time."""
        with self.lock:
            if self.process is None or self.process.poll() is not None:
                command = [sys.executable, "-P", str(Path(__file__).with_name("template_sandbox.py")), str(SECONDS)]
                pipe = subprocess.PIPE
                self.process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True)
            assert self.process.stdin and self.process.stdout
            reply = ""
            try:
                print(request, file=self.process.stdin, flush=True)
                reply = self.process.stdout.readline()
            finally:
                if not reply:  # after an interrupt too, or the next request would get this one's reply
                    self.stop()
            return reply


_sandbox = Sandbox()


def render_template(template: str, variables: dict[str, Any]) -> str:
    try:
        request = json.dumps({"template": template, "variables": variables})
    except (TypeError, ValueError) as error:
        raise WorkbenchError(f"Chat messages can hold only what JSON can: {error}.") from None
    line = _sandbox.ask(request)
    reply = json.loads(line) if line else {"error": f"it ran past the time limit of {SECONDS} s"}
    if "error" in reply:
        kind = MalformedTemplate if reply["error"].startswith("TemplateSyntaxError") else WorkbenchError
        raise kind(f"The file's chat template failed: {reply['error']}. Try a raw prompt, without chat.")
    return reply["text"]


@cache
def reads_parts(template: str) -> bool:
    """Whether the template takes a message's content as a list of parts. Most would print the list, or fail."""
    turn = {"role": "user", "content": [{"type": "text", "text": "PART"}]}
    try:
        text = render_template(template, {"messages": [turn], "bos_token": "", "eos_token": ""})
    except WorkbenchError:
        return False
    return "PART" in text and not re.search(r"""['"]PART['"]""", text)


def as_turn(message: Mapping[str, Any], template: str) -> dict[str, Any]:
    """The message with its content in a form that the template takes. Servers join parts by line breaks too."""
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str):
        raise WorkbenchError(f"A chat message needs a role and content. This has {', '.join(map(str, message))}.")
    if isinstance(content, str) or (content is None and message.get("tool_calls")):
        return dict(message)
    given = content if isinstance(content, list | tuple) else [content]
    parts: list[Any] = [{"text": part} if isinstance(part, str) else part for part in given]
    for part in parts:
        if not (isinstance(part, Mapping) and part.get("type", "text") == "text" and isinstance(part.get("text"), str)):
            if role in ("tool", "ipython"):  # a result, which templates write as JSON
                return dict(message)
            raise WorkbenchError(f"A message's content must be text or a list of text parts, not {part!r:.60}.")
    texts = [part["text"] for part in parts]
    parted = [{"type": "text", "text": text} for text in texts]
    return {**message, "content": parted if texts[1:] and reads_parts(template) else "\n".join(texts)}


def template_variables(enable_thinking: bool | None, others: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Returns what a template is given beside the messages. Templates tell an unset variable from one that is None."""
    variables = dict(others or {})
    for name in variables:
        if not (isinstance(name, str) and name.isidentifier()) or name in ("self", "messages"):
            raise WorkbenchError(f"{name!r} cannot be set as a variable of the chat template.")
    return variables if enable_thinking is None else variables | {"enable_thinking": enable_thinking}
