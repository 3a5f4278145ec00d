"""What an engine was asked and what it printed."""

import json
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.arguments import as_path
from workbench.errors import WorkbenchError, explained
from workbench.text.vocabulary import utf8

Samples = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]  # each is checked as it is read
NUMBER = (int, float)


class Entry(NamedTuple):
    """One token's log-probability. The token is known by its bytes if they are given, and otherwise by its place."""

    logprob: float
    piece: bytes | None = None
    id: int | None = None


@dataclass(frozen=True)
class Sample:
    prompt: str | list  # text, or chat messages
    output: str
    chat: bool = False
    temperature: float = 0.0
    prompt_ids: list[int] | None = None
    ids: list[int] | None = None  # of the output
    entries: tuple[Entry, ...] = ()
    stopped: bool = False  # the engine says that it met a stop token


def field(record: Mapping[str, Any], name: str, kinds: tuple[type, ...], what: str) -> Any:
    value = record.get(name)
    if value is not None and not isinstance(value, kinds):
        raise WorkbenchError(f'"{name}" must be {what}, not {value!r:.40}')
    return value


def token_ids(record: Mapping[str, Any], *names: str) -> list[int] | None:
    name = next((name for name in names if record.get(name) is not None), names[0])
    ids = field(record, name, (list, tuple), "a list of token ids")
    if ids and not all(type(id) is int for id in ids):
        raise WorkbenchError(f'"{name}" must be a list of token ids')
    return list(ids) if ids else None


def read_entries(logprobs: Any) -> tuple[Entry, ...]:
    """From a list of numbers, or from either shape that OpenAI-compatible servers give."""
    try:
        if isinstance(logprobs, Mapping) and "token_logprobs" in logprobs:
            pairs = zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
            logprobs = [{"token": token, "logprob": logprob} for token, logprob in pairs]
        elif isinstance(logprobs, Mapping):
            logprobs = logprobs["content"]
        return tuple(map(read_entry, logprobs or ()))
    except (KeyError, TypeError, ValueError):
        raise WorkbenchError('"logprobs" must be a list of numbers, or a server\'s logprobs object') from None


def read_entry(item: Any) -> Entry:
    if not isinstance(item, Mapping):
        return Entry(math.nan if item is None else float(item))
    piece = bytes(list(item["bytes"])) if item.get("bytes") else utf8(item["token"])
    return Entry(read_entry(item["logprob"]).logprob, piece, item["id"] if type(item.get("id")) is int else None)


def read_sample(record: Any) -> Sample:
    if not isinstance(record, Mapping):
        raise WorkbenchError('it must be an object with "prompt" and "output"')
    prompt = field(record, "prompt", (str, list), "text") or field(record, "messages", (list,), "a list") or ""
    output, prompt_ids = field(record, "output", (str,), "text"), token_ids(record, "prompt_ids")
    ids = token_ids(record, "ids", "output_ids", "token_ids")
    if not (prompt or prompt_ids or record.get("prompt") == ""):
        raise WorkbenchError('it has no "prompt"')
    if output is None and ids is None:
        raise WorkbenchError('it has no "output"')
    temperature = field(record, "temperature", NUMBER, "a number") or 0.0
    if not 0 <= temperature < math.inf:
        raise WorkbenchError(f'"temperature" must be 0 or more, not {temperature}')
    chat = bool(field(record, "chat", (bool,), "true or false")) or any(isinstance(turn, Mapping) for turn in prompt)
    entries = read_entries(record.get("logprobs"))
    return Sample(
        prompt, output or "", chat, temperature, prompt_ids, ids, entries, record.get("finish_reason") == "stop"
    )


def read_samples(samples: Samples) -> dict[str, Sample]:
    """By the name that an error should call them: a line of a JSON Lines file, or a place in a list."""
    if isinstance(samples, str | os.PathLike):
        with explained(f"read {samples}"):
            lines = as_path(samples).read_text("utf-8-sig").split("\n")
        records: dict[str, Any] = {f"{samples}, line {n}": line for n, line in enumerate(lines, 1) if line.strip()}
    else:
        records = {f"Sample {n}": r for n, r in enumerate([samples] if isinstance(samples, Mapping) else samples, 1)}
    if not records:
        raise WorkbenchError('There are no samples. Each is an object such as {"prompt": "...", "output": "..."}.')
    parsed = {}
    for place, record in records.items():
        try:
            parsed[place] = read_sample(json.loads(record) if isinstance(samples, str | os.PathLike) else record)
        except json.JSONDecodeError as error:
            raise WorkbenchError(f"{place}: not a line of JSON ({error.msg}, column {error.colno}).") from None
        except (WorkbenchError, RecursionError) as error:
            raise WorkbenchError(f"{place}: {error}.") from None
    return parsed
