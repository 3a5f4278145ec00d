"""The requests of the stages `request` and `stream`: one, and then the same with another option.

In every design, `s` is the server's survey, and `{a}` and the like are a trial's placeholders.
"""

from collections.abc import Callable
from typing import Any

from workbench.diagnostics.check.experiments.survey import BRIEF, HOT, THINKING, Survey, user
from workbench.diagnostics.check.experiments.trial import Trial
from workbench.diagnostics.probes import LURE
from workbench.runners.dialects import STOP_INSIDE_A_TOKEN, penalties

FEW, SOME = 4, 10  # tokens of an answer
CALLED = 48  # tokens, for a model to call a tool
STREAMED: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
PENALIZED: dict[str, Any] = penalties(2) | {"frequency_penalty": 2}
UNRULY: dict[str, Any] = PENALIZED | {"temperature": HOT, "seed": 3, "top_k": 30, "stop": ["{words}", "{inside}"]}
WIDE = "東京🦒 Ωé"  # characters of two to four bytes, some of which every vocabulary splits
CITY = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "A forecast", "parameters": CITY}}]


def twice(s: Survey, prompt: str | list, tokens: int, *changes: dict[str, Any], **both: Any) -> Trial:
    """A request, and then the same with each change."""
    both |= {"tokens": tokens, "name": "it"}
    return Trial([s.cold(prompt, **both)], [s.cold(prompt, **both | change) for change in changes])


def prose(s: Survey) -> str:
    return "{a} " + s.words(7, 46)


def options(*changes: dict[str, Any], **both: Any) -> Callable[[Survey], Trial]:
    return lambda s: twice(s, prose(s), SOME, *changes, **both)


def in_chat(*changes: dict[str, Any], **both: Any) -> Callable[[Survey], Trial]:
    return lambda s: twice(s, user(f"{{a}} Go on: {s.words(3)}"), SOME, *changes, **both)


def repeated(*changes: dict[str, Any], **both: Any) -> Callable[[Survey], Trial]:
    """After a call that fills any cache, so that the same arithmetic serves both."""

    def build(s: Survey) -> Trial:
        trial = twice(s, prose(s), SOME, *changes, **both)
        return trial._replace(first=[s.cold(prose(s), 1), *trial.first])

    return build


def lured(s: Survey) -> Trial:
    """Some servers draft only where no log-probabilities are asked for."""
    return twice(s, "{a} " + LURE, 2 * SOME, {"top": 0})


def penalized(s: Survey) -> Trial:
    """Servers differ in which tokens they count, but none may lower a word that is new, or raise an old one."""
    prompt = "{a} " + s.words(24)
    return Trial([s.cold(prompt, SOME, "it", **PENALIZED)], [s.cold(prompt, SOME, "it")])


def cut(**option: float) -> Callable[[Survey], Trial]:
    return options(option, temperature=1, seed=7)


def stops(*lists: list[str], **more: Any) -> Callable[[Survey], Trial]:
    return options(*({"stop": each, **more} for each in lists))


def ending(change: dict[str, Any]) -> Callable[[Survey], Trial]:
    return lambda s: twice(s, BRIEF, s.room_to_end, change)


def thinking(s: Survey) -> Trial:
    return twice(s, user("{a} What is 2 + 3? Be brief."), SOME + s.room_to_think, STREAMED, **THINKING)


def tool_call(s: Survey) -> Trial:
    question = user('{a} Get the weather in Zürich and in "東京", for 2 days.')
    return twice(s, question, CALLED + s.room_to_think, STREAMED | {"top": 0}, tools=TOOLS, reasoning_format=None)


def wide_characters(s: Survey) -> Trial:
    return twice(s, "{a} " + f"{WIDE}\n" * 3 + WIDE[0], SOME + FEW, STREAMED)


def white_space(s: Survey) -> Trial:
    return twice(s, user("{a} Count to 9, a number on each line:\n\n1\n\n2\n\n"), 2 * SOME + s.room_to_think, STREAMED)


def stops_in_stream(s: Survey) -> Trial:
    stops = ["{words}"]
    if STOP_INSIDE_A_TOKEN not in s.server.dialect.lacks:
        stops += ["{inside}", "{within}", "{start}"]
    return twice(s, prose(s), SOME, *({"stop": [stop], **STREAMED} for stop in stops))


def with_bias(s: Survey) -> Trial:
    return twice(s, prose(s), FEW, s.bias)
