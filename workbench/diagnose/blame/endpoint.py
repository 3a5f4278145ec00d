"""Gathers samples from an OpenAI-compatible server."""

import http.client
import json
import os
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Iterator
from typing import Any

from workbench.diagnose.probes import opening, paragraphs, probe
from workbench.display.progress import progress
from workbench.engine.model import Model
from workbench.errors import WorkbenchError

KEY_VARIABLE = "OPENAI_API_KEY"
NEW_TOKENS = 48
LONG_PROMPT = 400  # tokens; more if the sliding window is longer
# Greedy, with nothing between the logits and the choice. Servers ignore the fields that they do not know.
SETTINGS = {
    "temperature": 0, "max_tokens": NEW_TOKENS, "frequency_penalty": 0, "presence_penalty": 0, "repeat_penalty": 1.0,
    "repetition_penalty": 1.0, "cache_prompt": False, "reasoning_format": "none",
}  # fmt: skip


class Refused(WorkbenchError):
    """The server is there, and answered with an error or with something else than a completion."""


class Server:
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
        self.base, self.timeout = f"{parts.scheme}://{parts.netloc}{path}/v1", timeout
        self.key = os.environ.get(KEY_VARIABLE, "").strip()

    def hidden(self, text: object) -> str:
        """Some servers quote a key that they refuse."""
        return " ".join((str(text).replace(self.key, "[key]") if self.key else str(text)).split())[:300]

    def ask(self, path: str, body: dict[str, Any] | None = None) -> Any:
        url, data = f"{self.base}/{path}", json.dumps(body).encode() if body else None
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"})
        if self.key:
            request.add_unredirected_header("Authorization", f"Bearer {self.key}")
        try:
            with urllib.request.urlopen(request, timeout=self.timeout) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code in (401, 403):
                raise WorkbenchError(f"{url} answered HTTP {error.code}. Put its API key in {KEY_VARIABLE}.") from None
            raise Refused(
                f"{url} answered HTTP {error.code}: {self.hidden(error.read().decode(errors='replace'))}"
            ) from None
        except (json.JSONDecodeError, UnicodeDecodeError):
            raise Refused(f"{url} did not answer in JSON. Is it an OpenAI-compatible server?") from None
        except (OSError, ValueError, http.client.HTTPException) as error:
            reason = getattr(error, "reason", error)
            if isinstance(reason, TimeoutError):
                raise WorkbenchError(f"{url} timed out after {self.timeout:g} s. Raise the timeout.") from None
            raise WorkbenchError(f"Cannot reach {url}: {self.hidden(reason)}. Is the server running?") from None

    def served_model(self) -> str | None:
        try:
            names = [str(entry["id"]) for entry in self.ask("models")["data"]]
        except (Refused, KeyError, TypeError):
            return None
        if len(names) > 1:
            raise WorkbenchError(
                f"The server has several models. Name one with --model: {self.hidden(', '.join(names))}."
            )
        return next(iter(names), None)

    def complete(self, name: str | None, prompt: str, chat: bool, logprobs: bool) -> dict[str, Any]:
        body = SETTINGS | ({"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt})
        body |= {"model": name} if name else {}
        body |= ({"logprobs": True, "top_logprobs": 1} if chat else {"logprobs": 1}) if logprobs else {}
        reply = self.ask("chat/completions" if chat else "completions", body)
        try:
            choice = reply["choices"][0]
            output = (choice["message"]["content"] or "") if chat else choice["text"]
            if chat and (choice["message"].get("reasoning_content") or choice["message"].get("reasoning")):
                raise Refused("The server took the thinking out of its reply, so the text cannot be replayed.")
        except (KeyError, IndexError, TypeError):
            raise Refused(f"The reply of {self.base} holds no completion: {self.hidden(reply)}") from None
        return {"prompt": prompt, "output": output, "chat": chat} | {
            key: choice[key] for key in ("logprobs", "finish_reason") if choice.get(key)
        }


def probes(model: Model) -> Iterator[tuple[str, bool]]:
    """Prompts that between them can show the quiet faults, and whether each is a chat."""
    yield from (
        (prompt, False) for prompt in ["Once", opening(probe("facts")), opening(probe("rights")), probe("code")]
    )
    config, text = model.config, "\n".join(line for language in ("spa", "rus", "eng") for line in paragraphs(language))
    length = min(max(LONG_PROMPT, (config.sliding_window or 0) + 100), config.context_length - 2 * NEW_TOKENS)
    ids = model.tokenizer.encode(text[: text.rindex(" ", 0, -200)], add_bos=False)
    if length > 0:
        yield model.tokenizer.decode(ids[-length:]).strip(" \ufffd"), False
    if model.tokenizer.chat_template:
        yield "Say hello, in one word.", True


def gather(
    model: Model, url: str, *, served_model: str | None = None, timeout: float = 120
) -> tuple[list[dict[str, Any]], list[str]]:
    """Samples for `blame`, and notes on what the server would not give."""
    server = Server(url, timeout)
    name, logprobs = served_model or server.served_model(), True
    samples, notes = list[dict[str, Any]](), list[str]()
    for prompt, chat in progress(list(probes(model)), "Asking the server"):
        try:
            try:
                samples.append(server.complete(name, prompt, chat, logprobs))
            except Refused:
                samples.append(server.complete(name, prompt, chat, logprobs=False))
                logprobs = False
        except Refused as error:
            notes.append(f"The {'chat' if chat else f'{len(prompt)}-character'} probe was left out. {error}")
            if len(notes) == 2 and not samples:
                raise WorkbenchError(str(error)) from None
    if not any("logprobs" in sample for sample in samples):
        notes.append("The server gave no log-probabilities, so this rests on its text alone.")
    return samples, notes
