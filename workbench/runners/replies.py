"""Reads what a server of OpenAI's interface answers, whole or streamed."""

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from workbench.text.vocabulary import utf8

MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)


class Token(NamedTuple):
    """One of an output. It is known by its id or its bytes if they are given, and otherwise by its place."""

    logprob: float
    piece: bytes | None = None
    id: int | None = None
    top: tuple["Token", ...] = ()  # the likeliest in its place


class Completion(NamedTuple):
    text: str
    tokens: list[Token]
    sample: dict[str, Any]  # what else the server said, under the names of a sample's fields
    thinking: str = ""  # what it took out of the text
    calls: Sequence[tuple[str, str]] = ()  # of tools: each one's name, and its arguments as JSON
    counted: int | None = None  # of the tokens that it made, by its own account
    reused: int | None = None  # of the prompt's tokens, from a cache
    others: Sequence[str] = ()  # the texts of any further choices
    total: int | None = None  # of the prompt's tokens and its own
    finished: int = 0  # of its choices, how many were given a finish_reason

    @property
    def prompt(self) -> tuple[list[int] | None, int | None]:
        """The ids that the server made of it, and their number, as far as it says."""
        return self.sample.get("prompt_ids"), self.sample.get("prompt_tokens")

    @property
    def known_steps(self) -> list[Token]:
        """llama-server leaves out a token that ends inside a character, so these end before any that might."""
        return list(
            itertools.takewhile(lambda each: each.id is not None and (each.piece or b"").isascii(), self.tokens)
        )

    @property
    def finish_reason(self) -> str | None:
        return self.sample.get("finish_reason")


def read_token(entry: Any) -> Token:
    if not isinstance(entry, Mapping):
        return Token(math.nan if entry is None else float(entry))
    if entry.keys() == {"id", "logprob"}:  # mlx_lm.server's way
        return read_token(entry["logprob"])._replace(id=int(entry["id"]))
    piece = bytes(list(entry["bytes"])) if entry.get("bytes") else utf8(entry["token"])
    id = int(piece[9:]) if piece.startswith(b"token_id:") else entry.get("id")  # vLLM's way, and llama-server's
    top = tuple(map(read_token, entry.get("top_logprobs") or ()))
    return Token(read_token(entry["logprob"]).logprob, piece, id if type(id) is int else None, top)


def read_logprobs(logprobs: Any) -> list[Token]:
    """From a list of numbers, or from either shape that servers give. Raises one of MALFORMED on anything else."""
    if isinstance(logprobs, Mapping) and "token_logprobs" in logprobs:
        tops: Any = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
        logprobs = [
            {"token": token, "logprob": own, "top_logprobs": [{"token": t, "logprob": top[t]} for t in top or ()]}
            for token, own, top in zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
        ]
    elif isinstance(logprobs, Mapping) and logprobs:
        logprobs = logprobs["content"]
    return list(map(read_token, logprobs or ()))


def message_of(choice: Any) -> Any:
    return choice.get("message") or choice.get("delta") or {"content": choice.get("text")}


def joined(messages: Sequence[Any], *names: str) -> str:
    """A field of all the messages. Some servers give the same thinking under two names."""
    return "".join(next(filter(None, map(message.get, names)), "") for message in messages)


def read_calls(messages: Sequence[Any]) -> list[tuple[str, str]]:
    """A stream gives a call in pieces, which have its index."""
    calls = dict[int, list[Any]]()
    for message in messages:
        for place, call in enumerate(message.get("tool_calls") or ()):
            calls.setdefault(call.get("index", place), []).append(call.get("function") or {})
    return [(joined(pieces, "name"), joined(pieces, "arguments")) for pieces in calls.values()]


def read_reply(events: Sequence[Any]) -> Completion:
    """From the events of a stream, or a whole reply as the only event. Raises one of MALFORMED on anything else."""
    by_index = dict[int, list[Any]]()
    for event in events:
        for choice in event.get("choices") or ():
            by_index.setdefault(choice.get("index") or 0, []).append(choice)
    choices, *others = by_index.values()
    if not any(choice.keys() & {"text", "message", "delta"} for choice in choices):
        raise KeyError("text")

    def last(name: str, among: Sequence[Any]) -> Any:
        return next((each[name] for each in reversed(among) if each.get(name)), None)

    messages, usage = list(map(message_of, choices)), last("usage", events) or {}
    sample = {
        "logprobs": last("logprobs", choices),
        "finish_reason": last("finish_reason", choices),
        "ids": [id for choice in choices for id in choice.get("token_ids") or ()],
        "prompt_tokens": usage.get("prompt_tokens"),
        "prompt_ids": last("prompt_token_ids", [*events, *choices]),
    }
    reused = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
    return Completion(
        joined(messages, "content"),
        [token for choice in choices for token in read_logprobs(choice.get("logprobs"))],
        {name: value for name, value in sample.items() if value},
        joined(messages, "reasoning_content", "reasoning"),
        read_calls(messages),
        usage.get("completion_tokens"),
        (last("timings", events) or {}).get("cache_n") if reused is None else reused,  # llama-server's own field
        [joined(list(map(message_of, other)), "content") for other in others],
        usage.get("total_tokens"),
        sum(bool(last("finish_reason", each)) for each in by_index.values()),
    )
