"""What an engine was asked and what it printed."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, ValidationError

from workbench.arguments import PathLike, unwrapped
from workbench.display.document import some
from workbench.errors import WorkbenchError
from workbench.files.source import decode_text, read_text
from workbench.numerics.tokens import chat_texts, readings
from workbench.runners.replies import MALFORMED, Token, read_logprobs
from workbench.runners.runner import start_of
from workbench.text.tokenizer import Tokenizer

Samples = str | os.PathLike[str] | Mapping[str, Any] | Iterable[Any]  # each is checked as it is read
NOT_SPACE = re.compile(r"\S")
JSON_OBJECTS = re.compile(r"\s*(\[\s*)?\{")


class Written(BaseModel, strict=True, extra="allow"):
    """A sample as users write it. Each description completes an error's "must be"."""

    prompt: str | list[Mapping] | list[int] | None = Field(None, description="text, messages or token ids")
    messages: list[Mapping] | None = Field(None, description="a list of messages")
    output: str | None = Field(None, description="text")
    chat: bool | None = Field(None, description="true or false")
    chat_template_kwargs: Mapping[str, Any] | None = Field(None, description="an object of the template's variables")
    tools: list[Mapping] | None = Field(None, description="a list of tools, as in the request")
    temperature: float | None = Field(None, ge=0, allow_inf_nan=False, description="a number, 0 or more")
    prompt_ids: list[int] | None = Field(None, description="a list of token ids")
    prompt_tokens: int | None = Field(None, description="a count")
    ids: list[int] | None = Field(None, description="a list of token ids")
    output_ids: list[int] | None = Field(None, description="a list of token ids")
    token_ids: list[int] | None = Field(None, description="a list of token ids")
    logprobs: Any = None
    finish_reason: Any = None


@dataclass(frozen=True)
class Sample:
    prompt: str | list  # text, or chat messages
    output: str
    chat: bool = False
    temperature: float | None = None  # if it was not given, the text is taken to be greedy
    prompt_ids: list[int] | None = None
    ids: list[int] | None = None  # of the output
    entries: Sequence[Token] = ()  # the output's tokens, with their log-probabilities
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

    def readings(self, tokenizer: Tokenizer) -> list[list[int]]:
        """The ids that a sound engine may make of the prompt, the workbench's own first."""
        texts = [self.text(tokenizer)]
        if isinstance(self.prompt, list):
            texts = chat_texts(tokenizer, self.prompt, [self.variables or {}])
        return [ids for text in texts for ids in readings(tokenizer, text, self.chat)]


def is_samples(given: Any) -> bool:
    """Whether this is meant as samples, well formed or not."""
    if isinstance(given, Mapping):
        return not given.keys().isdisjoint(["prompt", "messages", "output"])
    if isinstance(given, list | tuple):
        return all(isinstance(each, Mapping) for each in given)
    return bool(JSON_OBJECTS.match(decode_text(start_of(given, 1024), "replace")))


def validated(record: Any) -> Written:
    if not isinstance(record, Mapping):
        raise WorkbenchError('it must be an object with "prompt" and "output"')
    fields = {str(name): unwrapped(value) for name, value in record.items()}
    fields |= {name: list(map(unwrapped, value)) for name, value in fields.items() if isinstance(value, list | tuple)}
    try:
        return Written.model_validate(fields)
    except ValidationError as error:
        name = str(error.errors()[0]["loc"][0])
        wanted = Written.model_fields[name].description
        raise WorkbenchError(f'"{name}" must be {wanted}, not {fields[name]!r:.40}') from None


def read_sample(record: Any) -> Sample:
    given = validated(record)
    prompt: Any = given.prompt or given.messages or ""
    prompt_ids, ids = given.prompt_ids, given.ids or given.output_ids or given.token_ids
    if isinstance(prompt, list) and isinstance(prompt[0], int):
        prompt, prompt_ids = "", prompt_ids or prompt
    unknown = tuple(given.model_extra or ())
    instead = f", and {some([json.dumps(name) for name in unknown])} cannot stand for it" if unknown else ""
    if not (prompt or prompt_ids or given.prompt == ""):
        raise WorkbenchError(f'it has no "prompt"{instead}')
    if given.output is None and not ids:
        raise WorkbenchError(f'it has no "output"{instead}')
    if {"self", "messages"} & set(given.chat_template_kwargs or ()):
        raise WorkbenchError('"chat_template_kwargs" must name variables of the template')
    try:
        entries = tuple(read_logprobs(given.logprobs))
    except MALFORMED:
        raise WorkbenchError('"logprobs" must be a list of numbers, or a server\'s logprobs object') from None
    variables = {**(given.chat_template_kwargs or {}), **({"tools": given.tools} if given.tools else {})}
    return Sample(
        prompt, given.output or "", given.chat or isinstance(prompt, list), given.temperature, prompt_ids or None,
        ids or None, entries, given.finish_reason == "stop", variables, given.prompt_tokens, unknown,
        given.finish_reason == "length",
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
