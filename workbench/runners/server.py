"""An OpenAI-compatible server, asked for completions with the log-probabilities of its likeliest tokens."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.errors import WorkbenchError
from workbench.runners.engines import Chunks, Engine
from workbench.runners.http import Refused, Server
from workbench.text.vocabulary import utf8

TOP = 20  # the most log-probabilities for one token that OpenAI's interface allows
# Nothing between the logits and the choice. Servers ignore the fields that they do not know.
NO_PENALTIES: dict[str, Any] = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repeat_penalty": 1.0,
    "repetition_penalty": 1.0,
}
PLAIN = {"temperature": 0, "cache_prompt": False, "reasoning_format": "none"}
WITH_IDS = {"return_token_ids": True, "return_tokens_as_token_ids": True}  # vLLM's; llama-server always gives them
LISTED = ("tokens", "token_logprobs", "top_logprobs")  # the older shape of logprobs


class Choice(NamedTuple):
    """One token of a completion."""

    id: int | None
    piece: bytes
    logprob: float
    top: list[tuple[int | None, float]]


class Completion(NamedTuple):
    text: str
    choices: list[Choice]
    prompt_tokens: int | None
    prompt_ids: list[int] | None


def model_field(server: Server, name: str | None) -> dict[str, str]:
    """What a request needs to reach the model: the name that was given, or else the server's only one."""
    try:
        names = [name] if name else [str(entry["id"]) for entry in server.ask("v1/models")["data"]]
    except (Refused, KeyError, TypeError):
        return {}
    if len(names) > 1:
        raise WorkbenchError(
            f"The server has several models. Name one with --model: {server.hidden(', '.join(names))}."
        )
    return {"model": names[0]} if any(names) else {}


class Completer:
    def __init__(self, server: Server, name: str | None, vocab_size: int, ids: Mapping[bytes, int]) -> None:
        """`ids` are by what each token prints, for a server that names its tokens only so."""
        self.server, self.vocab_size, self.ids = server, vocab_size, ids
        self.named = model_field(server, name)

    def token(self, entry: Mapping[str, Any]) -> tuple[int | None, bytes, float]:
        piece = bytes(entry["bytes"]) if entry.get("bytes") else utf8(entry["token"])
        id = int(piece[9:]) if piece.startswith(b"token_id:") else entry.get("id", self.ids.get(piece))
        logprob = -math.inf if entry["logprob"] is None else float(entry["logprob"])
        return id if isinstance(id, int) and 0 <= id < self.vocab_size else None, piece, logprob

    def choices(self, logprobs: Mapping[str, Any]) -> list[Choice]:
        entries = logprobs.get("content") or [
            {
                "token": token,
                "logprob": own,
                "top_logprobs": [{"token": t, "logprob": p} for t, p in (top or {}).items()],
            }
            for token, own, top in zip(*(logprobs.get(name) or () for name in LISTED), strict=False)
        ]
        return [Choice(*self.token(e), [self.token(top)[::2] for top in e.get("top_logprobs") or [e]]) for e in entries]

    def complete(self, prompt: str | list, tokens: int = 1, **settings: Any) -> Completion:
        """A prompt is a text, ids or chat messages. The server's own penalties stay on unless they are set."""
        chat = isinstance(prompt, list) and isinstance(prompt[0], Mapping)
        asked = (
            {"messages": prompt, "logprobs": True, "top_logprobs": TOP} if chat else {"prompt": prompt, "logprobs": TOP}
        )
        body = PLAIN | WITH_IDS | self.named | asked | {"max_tokens": tokens} | settings
        reply = self.server.ask("v1/chat/completions" if chat else "v1/completions", body)
        try:
            choice = reply["choices"][0]
            return Completion(
                (choice["message"]["content"] if chat else choice["text"]) or "",
                self.choices(choice.get("logprobs") or {}),
                (reply.get("usage") or {}).get("prompt_tokens"),
                choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
            )
        except (KeyError, IndexError, TypeError, ValueError, AttributeError):
            raise Refused(f"The reply of {self.server.root} holds no completion: {self.server.hidden(reply)}") from None

    def takes_ids(self, ids: list[int]) -> bool:
        """Whether it runs a prompt of ids as it is, and says which tokens it finds likely."""
        with suppress(Refused):
            made = self.complete(ids, **NO_PENALTIES)
            named = any(id is not None for choice in made.choices for id, _ in choice.top)
            return (named or not made.text) and bool(made.choices) and made.prompt_tokens in (None, len(ids))
        return False

    def row(self, choice: Choice | None) -> Tensor:
        """Log-probabilities. A token that is left out has -inf if it is less likely than all others, and else NaN."""
        top = choice.top if choice else []
        row = torch.full([self.vocab_size], -math.inf if top and all(id is not None for id, _ in top) else math.nan)
        for id, logprob in top:
            if id is not None:
                row[id] = logprob
        return row

    def run(self, chunks: Chunks) -> Tensor:
        """A server that keeps its last prompt's cache runs only each new chunk."""
        ids, rows = list[int](), []
        for chunk in chunks:
            made = self.complete([*ids, *chunk], cache_prompt=bool(ids), **NO_PENALTIES)
            ids += chunk
            rows.append(self.row(next(iter(made.choices), None)))
        return torch.stack(rows)

    @property
    def engine(self) -> Engine:
        return Engine(self.server.root, self.run, sparse=True)
