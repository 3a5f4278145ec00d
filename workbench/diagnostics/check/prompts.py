"""The texts and chats that a server is given, and the ids that a sound one may make of each."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from workbench.diagnostics.probes import probe
from workbench.errors import WorkbenchError
from workbench.numerics.tokens import chat_texts, likely_variables, readings
from workbench.text.pre_tokenizers import PRE_TOKENIZERS, PreTokenizer
from workbench.text.tokenizer import Tokenizer

Prompt = str | dict[str, Any]  # a text, or the fields of a chat request

MIXED = "Ça coûte 1375 €  à\tTōkyō: 東京, Москва 🙂 and"
TEXTS = {
    "a word": "Hello",
    "contractions and digits": "Internationalization isn't I'M they'Ve don\u2019t $1,375.50 1234567 camelCase x²+½!?",
    "code": probe("code"),
    "operators": 'if (a != b && c->d[0] <= 0x1F) {\n\t\tputs("\\n");  // https://example.org/a_b?q=1\n}\n\n\n',
    "tables": "| Name | Qty |\n|:-----|----:|\n| tea  |  12 |\n<table><tr><td>1</td></tr></table>",
    "white space": f"  two  and   three\t\ttabs\r\nCRLF\r\n\r\n \n{' ' * 33}a\u00a0b\u3000c\u2009d\u200be\x0c end  ",
    "line breaks at the ends": "\n\nOne line.\n",
    "accents and combining marks": f"cafe\u0301 Vie\u0323\u0302t \ufb01n \uff21\uff11 İß {MIXED}",
    "other scripts": "Ελλάδα שלום مرحبا ١٢٣ नमस्ते สวัสดี 안녕 こんにちは。",
    "emoji": "👩\u200d💻 👍🏽 🇯🇵 ❤\ufe0f 1\ufe0f\u20e3 𠮷",
}


class Chat(NamedTuple):
    name: str
    request: dict[str, Any]
    shows: Sequence[str] = ()  # what a template must print, for the probe to show anything


def turn(role: str, content: str, **more: Any) -> dict[str, Any]:
    return {"role": role, "content": content, **more}


def call(number: int, **arguments: Any) -> dict[str, Any]:
    """Mistral's templates want an id of nine characters. The arguments are spaced as a template's tojson does it."""
    function = {"name": "get_weather", "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"call0000{number}", "type": "function", "function": function}


def result(number: int, content: str) -> dict[str, Any]:
    return turn("tool", content, tool_call_id=f"call0000{number}", name="get_weather")


def thought(text: str) -> dict[str, str]:
    """llama-server reads the first key, and vLLM the second."""
    return {"reasoning_content": text, "reasoning": text}


USER, REPLY = turn("user", "Say hello, in one word."), turn("assistant", "Hello.")
GOODBYE = turn("user", "And now goodbye.")
QUESTION, RESULT = turn("user", "Is it cold in the north?"), result(1, "Sleet")
CALL = turn("assistant", "", tool_calls=[call(1, city="Oslo")])
CALLS = turn("assistant", "", tool_calls=[call(1, city="Oslo"), call(2, city="Tromsø", days=3)])
PARAMETERS = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "description": "The city's name"},
        "days": {"type": "integer", "description": "Days ahead, < 8"},
    },
    "required": ["city"],
}
# An apostrophe, a sign and an accent, which a wrong tojson escapes.
FUNCTION = {"name": "get_weather", "description": "A forecast, in °C", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
THINKING = "the switch for thinking"
CHATS = (
    Chat("one turn", {"messages": [USER]}),
    Chat("several turns", {"messages": [USER, REPLY, GOODBYE]}, ["Hello."]),
    Chat("a system message", {"messages": [turn("system", "Answer in French."), USER]}, ["in French"]),
    Chat(THINKING, {"messages": [USER], "chat_template_kwargs": {"enable_thinking": False}}),
    Chat(THINKING, {"messages": [USER], "chat_template_kwargs": {"enable_thinking": True}}),
    Chat("tools", {"messages": [QUESTION], "tools": TOOLS}, ["A forecast"]),
    # Without tools, since a server may refuse those and still take the calls.
    Chat("a tool call and its result", {"messages": [QUESTION, CALL, RESULT]}, ["Oslo", "Sleet"]),
    Chat(
        "two tool calls at once",
        {"messages": [QUESTION, CALLS, RESULT, result(2, "Snow"), turn("assistant", "Yes."), GOODBYE], "tools": TOOLS},
        ["A forecast", "Oslo", "Troms", "Sleet", "Snow"],
    ),
    # Most templates keep the reasoning only since the user's last turn.
    Chat("earlier reasoning", {"messages": [QUESTION, CALL | thought("I must look."), RESULT]}, ["must look"]),
    Chat("earlier reasoning", {"messages": [USER, REPLY | thought("A greeting."), GOODBYE]}, ["A greeting"]),
)


def stage_of(prompt: Prompt) -> str:
    return "tokenizer" if isinstance(prompt, str) else "template"


def label(name: str, prompt: Prompt) -> str:
    return f"the {stage_of(prompt)} on {name}"


def sound_tokenizers(tokenizer: Tokenizer) -> Iterator[Tokenizer]:
    """llama.cpp and transformers differ in composing accents, and in the spaces by digits and special tokens."""
    if tokenizer.stripping_ids:
        yield tokenizer
        tokenizer = replace(tokenizer, stripping_ids=frozenset())
    yield tokenizer
    rules = PRE_TOKENIZERS.get(tokenizer.pre_tokenizer or "", PreTokenizer(()))
    if tokenizer.nfc or rules.may_compose:
        yield replace(tokenizer, nfc=not tokenizer.nfc)
    if rules.rebuilt_as:
        yield replace(tokenizer, pre_tokenizer=rules.rebuilt_as)
    if tokenizer.space_prefix:
        yield replace(tokenizer, prefix_after_specials=not tokenizer.prefix_after_specials)
        yield from (replace(tokenizer, prefix_after_specials=each, doubles_space=False) for each in (True, False))


def sound_texts(tokenizer: Tokenizer, request: dict[str, Any]) -> list[str]:
    given = request.get("chat_template_kwargs", {}) | ({"tools": request["tools"]} if "tools" in request else {})
    return chat_texts(tokenizer, request["messages"], [likely | given for likely in likely_variables()])


def sound_ids(tokenizer: Tokenizer, prompt: Prompt) -> list[list[int]]:
    """The ids that a sound server may make of a prompt, the workbench's own first."""
    chat = tokenizer.always_chat or not isinstance(prompt, str)
    request = {"messages": [turn("user", prompt)]} if isinstance(prompt, str) else prompt
    found = list[list[int]]()
    for each in sound_tokenizers(tokenizer):
        for text in sound_texts(each, request) if chat else [str(prompt)]:
            found += [ids for ids in readings(each, text, chat) if ids not in found]
    return found


def why_not(tokenizer: Tokenizer, chat: Chat) -> str | None:
    """Where the template has no place for something, a sound server may drop it, refuse it or write its own words."""
    if not tokenizer.chat_template:
        return "The file has no chat template."
    try:
        texts = sound_texts(tokenizer, chat.request)
        idle = chat.name == THINKING and texts == sound_texts(tokenizer, CHATS[0].request)
    except WorkbenchError as error:
        return str(error).removesuffix(" Try a raw prompt, without chat.")
    if idle or not all(word in texts[0] for word in chat.shows):
        return "The file's template does not use that."
    return None


def special_texts(tokenizer: Tokenizer) -> Iterator[tuple[str, str]]:
    if tokenizer.eos_id is not None:
        end = tokenizer.vocabulary.tokens[tokenizer.eos_id]
        yield "special tokens", f"a{end}b {end} c\n{end}{end}\n{end[:-1]} d"
    if not why_not(tokenizer, CHATS[0]):
        yield "a chat's text", tokenizer.render_chat([USER])


def plan(tokenizer: Tokenizer, room: int) -> dict[str, list]:
    """In JSON's types: each prompt's name, itself and its sound ids; and the stage, label and reason of the rest."""
    prompts: list[tuple[str, Prompt]] = [*TEXTS.items(), *special_texts(tokenizer)]
    reasons = [(chat, why_not(tokenizer, chat)) for chat in CHATS]
    prompts += [(chat.name, chat.request) for chat, reason in reasons if not reason]
    unfit = {label(chat.name, chat.request): reason for chat, reason in reasons if chat.name not in dict(prompts)}
    planned, unasked = [], [("template", what, reason) for what, reason in unfit.items()]
    for name, prompt in prompts:
        ids = sound_ids(tokenizer, prompt)
        if len(ids[0]) <= room:
            planned.append((name, prompt, ids))
        else:
            unasked.append((stage_of(prompt), label(name, prompt), "It does not fit in the model's context."))
    return {"prompts": planned, "unasked": unasked}


def plan_of_format_1(prompts: Sequence[list]) -> dict[str, list]:
    """That had four texts, a chat's text and two chats, without names."""
    named = [
        ("a text", prompt, ids) if isinstance(prompt, str) else ("a chat", {"messages": prompt}, ids)
        for prompt, ids in prompts
    ]
    reason = "The baseline is older than those probes. Save it again from the GGUF."
    unasked = [
        ("tokenizer", "the tokenizer on tables, white space, combining marks and emoji sequences", reason),
        ("template", "the template on system messages, thinking and tools", reason),
    ]
    return {"prompts": named, "unasked": unasked}
