"""What an engine was asked and what it printed."""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from workbench.arguments import PathLike, unwrapped
from workbench.display.document import some
from workbench.errors import WorkbenchError
from workbench.files.source import read_text
from workbench.text.tokenizer import Tokenizer
from workbench.text.vocabulary import utf8

Samples = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]  # each is checked as it is read
NUMBER = (int, float)
NOT_SPACE = re.compile(r"\S")
FIELDS = (
    "prompt", "messages", "output", "chat", "chat_template_kwargs", "temperature", "prompt_ids", "prompt_tokens",
    "ids", "output_ids", "token_ids", "logprobs", "finish_reason",
)  # fmt: skip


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
    temperature: float | None = None  # if it was not given, the text is taken to be greedy
    prompt_ids: list[int] | None = None
    ids: list[int] | None = None  # of the output
    entries: tuple[Entry, ...] = ()
    stopped: bool = False  # the engine says that it met a stop token
    variables: Mapping[str, Any] | None = None  # for the chat template
    prompt_tokens: int | None = None  # by the engine's count
    unknown_fields: tuple[str, ...] = ()
    cut_off: bool = False  # the engine says that it met its limit of tokens
    length: int = 1  # about how many tokens the output has, once a tokenizer has counted them

    def text(self, tokenizer: Tokenizer) -> str:
        """The prompt as the tokenizer is to be given it."""
        templated = self.chat or tokenizer.always_chat
        return tokenizer.render_chat(self.prompt, **self.variables or {}) if templated else str(self.prompt)


def field(record: Mapping[str, Any], name: str, kinds: tuple[type, ...], what: str) -> Any:
    value = unwrapped(record.get(name))
    if value is not None and not isinstance(value, kinds):
        raise WorkbenchError(f'"{name}" must be {what}, not {value!r:.40}')
    return value


def token_ids(record: Mapping[str, Any], *names: str) -> list[int] | None:
    name = next((name for name in names if record.get(name) is not None), names[0])
    ids = field(record, name, (list, tuple), "a list of token ids")
    ids = list(map(unwrapped, ids or ()))
    if not all(type(id) is int for id in ids):
        raise WorkbenchError(f'"{name}" must be a list of token ids')
    return ids or None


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
    unknown = tuple(str(name) for name in record if name not in FIELDS)
    instead = f", and {some([json.dumps(name) for name in unknown])} cannot stand for it" if unknown else ""
    if not (prompt or prompt_ids or record.get("prompt") == ""):
        raise WorkbenchError(f'it has no "prompt"{instead}')
    if output is None and ids is None:
        raise WorkbenchError(f'it has no "output"{instead}')
    if isinstance(prompt, list) and not all(isinstance(turn, Mapping) for turn in prompt):
        prompt, prompt_ids = "", prompt_ids or token_ids(record, "prompt")
    temperature = field(record, "temperature", NUMBER, "a number")
    if temperature is not None and not 0 <= temperature < math.inf:
        raise WorkbenchError(f'"temperature" must be 0 or more, not {temperature}')
    chat = bool(field(record, "chat", (bool,), "true or false")) or any(isinstance(turn, Mapping) for turn in prompt)
    entries = read_entries(unwrapped(record.get("logprobs")))
    variables = field(record, "chat_template_kwargs", (Mapping,), "an object")
    if variables and not all(isinstance(name, str) and name not in ("self", "messages") for name in variables):
        raise WorkbenchError('"chat_template_kwargs" must name variables of the template')
    return Sample(
        prompt, output or "", chat, temperature, prompt_ids, ids, entries, record.get("finish_reason") == "stop",
        variables, field(record, "prompt_tokens", (int,), "a count"), unknown, record.get("finish_reason") == "length",
    )  # fmt: skip


def read_records(path: PathLike) -> dict[str, Any]:
    """From JSON Lines, or from one JSON array or object, however it is indented."""
    text, decoder, values, at = read_text(path), json.JSONDecoder(), list[tuple[int, Any]](), 0
    while start := NOT_SPACE.search(text, at):
        line = text.count("\n", 0, start.start()) + 1
        try:
            value, at = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            cause = f"{error.msg}, line {error.lineno}, column {error.colno}"
            raise WorkbenchError(f"{path}, line {line}: not a line of JSON ({cause}).") from None
        except (ValueError, RecursionError) as error:
            raise WorkbenchError(f"{path}, line {line}: {error}.") from None
        values.append((line, value))
    if len(values) == 1 and isinstance(values[0][1], list):
        return {f"{path}, item {number}": record for number, record in enumerate(values[0][1], 1)}
    if len(dict(values)) < len(values):
        raise WorkbenchError(f"{path} has several samples on one line. Give each its own, or put them in an array.")
    return {f"{path}, line {line}": record for line, record in values}


@contextmanager
def at_fault(place: str) -> Iterator[None]:
    """Names the sample in an error."""
    try:
        yield
    except WorkbenchError as error:
        raise WorkbenchError(f"{place}: {str(error).removesuffix('.')}.") from None


def read_samples(samples: Samples) -> dict[str, Sample]:
    """By the name that an error should call them: a line of a file, or a place in a list."""
    if isinstance(samples, str | os.PathLike):
        records = read_records(samples)
    else:
        records = {f"Sample {n}": r for n, r in enumerate([samples] if isinstance(samples, Mapping) else samples, 1)}
    if not records:
        raise WorkbenchError('There are no samples. Each is an object such as {"prompt": "...", "output": "..."}.')
    parsed = {}
    for place, record in records.items():
        with at_fault(place):
            parsed[place] = read_sample(record)
    return parsed
