"""How a server hands a chat request to the template. Sound ones differ a little, and faulty ones lose parts."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple

from workbench.errors import WorkbenchError
from workbench.text.chat import as_turn, reads_parts, render_template

REASONING = ("reasoning_content", "reasoning", "thinking")  # the keys under which templates look for it
TOOL_FORMS = ("given", "sorted", "strict_null", "strict_false")


class Handover(NamedTuple):
    """By default, only what every server does: arguments are parsed, and null content is made empty."""

    null_content: bool = False  # a turn of calls alone has None for its content, and not ""
    in_parts: bool = False  # content is a list of parts wherever the template takes one, as in vLLM
    always_objects: bool = False  # arguments are parsed even for a template that was written for strings
    reasoning_keys: tuple[str, ...] = ()  # under which a turn's reasoning is repeated
    tool_form: str = "given"
    unset: tuple[str, ...] = ()  # the variables that are None if they are not given, as in transformers
    # These two are mistakes.
    parses_arguments: bool = True
    dropped: frozenset[str] = frozenset()  # the roles, keys of messages and variables that the template never gets

    def kindred(self) -> Iterator["Handover"]:
        """This one, and those that differ from it only as sound servers do."""
        llama_server = self._replace(reasoning_keys=REASONING)
        transformers = self._replace(always_objects=True, unset=("tools", "documents"))
        vllm = transformers._replace(in_parts=True, reasoning_keys=REASONING[:2])
        for handover in self, llama_server, transformers, vllm:
            for form in TOOL_FORMS:
                yield from (handover._replace(tool_form=form, null_content=null) for null in (False, True))

    def handed(self, template: str, messages: Sequence[Mapping], variables: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the template's variables, with the messages among them."""
        turns = [self.turn(as_turn(message, template), template) for message in messages]
        kept = {name: value for name, value in variables.items() if name not in self.dropped}
        if kept.get("tools") and self.tool_form != "given":
            kept["tools"] = [in_form(tool, self.tool_form) for tool in kept["tools"]]
        return dict.fromkeys(self.unset) | kept | {"messages": [t for t in turns if t["role"] not in self.dropped]}

    def turn(self, turn: dict[str, Any], template: str) -> dict[str, Any]:
        if reasoning := next((turn[key] for key in REASONING if turn.get(key)), None):
            turn = turn | dict.fromkeys(self.reasoning_keys, reasoning)
        if isinstance(calls := turn.get("tool_calls"), list | tuple) and calls:
            as_objects = self.parses_arguments and (self.always_objects or takes_objects(template))
            turn = turn | {"tool_calls": [with_arguments(call, as_objects) for call in calls]}
            turn["content"] = turn.get("content") or (None if self.null_content else "")
        if self.in_parts and isinstance(text := turn["content"], str) and reads_parts(template):
            turn = turn | {"content": [{"type": "text", "text": text}] if text else []}
        return {key: value for key, value in turn.items() if key not in self.dropped}


def with_arguments(call: Any, as_objects: bool) -> Any:
    """A client sends them as a string of JSON, and nearly every template is written for an object."""
    with suppress(KeyError, TypeError, ValueError):  # it is no such call, and goes to the template as it is
        arguments = call["function"]["arguments"]
        if as_objects and isinstance(arguments, str):
            arguments = json.loads(arguments or "{}")
        elif not as_objects and not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        return {**call, "function": {**call["function"], "arguments": arguments}}
    return call


@cache
def takes_objects(template: str) -> bool:
    """One that was written for strings fails to join an object to its text, or prints it as Python does."""
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"KEY": "VALUE"}}}
    turns = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "", "tool_calls": [call]}]
    try:
        text = render_template(template, {"messages": turns, "tools": [], "bos_token": "", "eos_token": ""})
    except WorkbenchError as error:
        return not re.search(r"concatenate str|unsupported operand", str(error))
    return "{'KEY': 'VALUE'}" not in text


def in_form(tool: Any, form: str) -> Any:
    """A server in Go, Rust or Swift sorts the keys. One that has a pydantic model adds that model's defaults."""
    if form == "sorted":
        return json.loads(json.dumps(tool, sort_keys=True))
    if not (isinstance(tool, Mapping) and isinstance(function := tool.get("function"), Mapping)):
        return tool
    if form == "strict_null":
        return {**tool, "function": {**function, "strict": function.get("strict")}}
    sglang = {"description": None, "name": None, "parameters": None, "strict": False}
    return {**tool, "function": sglang | dict(function)}
