"""The requests of each experiment. `s` is the server's survey, and `{a}` and the like are a trial's placeholders."""

from collections.abc import Callable
from typing import Any

from workbench.diagnostics.check.experiments.survey import BRIEF, BY_HEART, HOT, THINKING, Survey, user
from workbench.diagnostics.check.experiments.trial import Call, Trial
from workbench.diagnostics.probes import LURE
from workbench.runners.dialects import STOP_INSIDE_A_TOKEN, penalties

FEW, SOME = 4, 10  # tokens of an answer
CALLED = 48  # tokens, for a model to call a tool
CROWD = 8  # requests. Servers change kernels, or pad a batch, by its size.
STREAMED: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
PENALIZED = penalties(2) | {"frequency_penalty": 2}
UNRULY: dict[str, Any] = PENALIZED | {"temperature": HOT, "seed": 3, "top_k": 30, "stop": ["{words}", "{inside}"]}
NEUTRAL = penalties(1) | {"ignore_eos": False, "min_tokens": 0}
ASIDE = " and so on. To bake the cake, take two cups of"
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


def in_chat(*changes: dict[str, Any]) -> Callable[[Survey], Trial]:
    return lambda s: twice(s, user(f"{{a}} Go on: {s.words(3)}"), SOME, *changes)


def repeated(*changes: dict[str, Any], **both: Any) -> Callable[[Survey], Trial]:
    """After a call that fills any cache, so that the same arithmetic serves both."""

    def build(s: Survey) -> Trial:
        trial = twice(s, prose(s), SOME, *changes, **both)
        return trial._replace(first=[s.cold(prose(s), 1), *trial.first])

    return build


def short_prefixes(s: Survey) -> Trial:
    prompts = {name: f"{{{name}}} {s.words(9, start)}" for name, start in {"a": BY_HEART, "b": 12, "c": 24}.items()}
    shorter = {name: prompt.rsplit(" ", 2)[0] for name, prompt in prompts.items()}
    earlier = {"a": f"{prompts['a']} and {s.words(16)}", "b": shorter["b"], "c": f"{shorter['c']} cats are"}
    second = [call for name in prompts for call in (s.warm(earlier[name], 3), s.warm(prompts[name], FEW, name))]
    return Trial([*(s.cold(prompts[name], FEW, name) for name in prompts), *s.evicting], second)


def whole_blocks(s: Survey) -> Trial:
    again = s.warm(s.long, FEW, "it")
    return Trial([s.cold(s.long, FEW, "it")], [s.warm(s.long, 1), again, s.warm(f"{s.long} and the old man", 3), again])


def past_the_blocks(s: Survey) -> Trial:
    prompt, most = f"{s.long} and {s.words(2)}", s.long[: s.long.rindex(" ", 0, len(s.long) * 3 // 4)]
    again = s.warm(prompt, FEW, "it")
    second = [s.warm(s.long, 3), again, s.warm(f"{most} cats are", 1), again]
    return Trial([s.cold(prompt, FEW, "it"), *s.evicting], second)


def fork(s: Survey, opening: str = "{a}") -> str:
    """Leaves the long prompt after its first block of 128 tokens, and inside a block of any size."""
    return s.long[: s.long.rindex(" ", 0, len(s.long) * 3 // 5)].replace("{a}", opening) + ASIDE


def cold_twins(s: Survey) -> list[Call]:
    return [s.cold(fork(s, opening), 1, "it") for opening in ("{b}", "{c}")]


def inside_a_block(s: Survey) -> Trial:
    return Trial(cold_twins(s), [s.warm(s.long, 1), s.warm(fork(s), 1, "it")])


def other_openings(s: Survey) -> Trial:
    prompts = {"a": f"{{a}} Cats purr. {s.words(24)}", "b": f"{{b}} Dogs bark. {s.words(24)}"}
    second = [s.warm(prompts[name], FEW, name) for name in "abab"]
    return Trial([s.cold(prompts[name], FEW, name) for name in prompts], second)


def short_after_long(s: Survey) -> Trial:
    prompts = {"one": "{letter}", "few": "{b} The"} if s.top else {"few": "{b} " + s.words(0)}
    second = [s.warm(s.long, 2), *(s.warm(prompts[name], FEW, name) for name in prompts)]
    return Trial([s.cold("{c}", 1), *(s.cold(prompts[name], FEW, name) for name in prompts)], second)


def continued(s: Survey) -> Trial:
    prompt, twin = (f"{opening} {s.words(30, 3)}" for opening in ("{a}", "{b}"))
    first = [s.warm(prompt, 3), s.cold(twin + "{answer}", 1, "it"), s.warm(prompt, 3 + FEW, "it")]
    return Trial(first, [s.warm(prompt + "{answer}", FEW, "it")])


def next_turn(s: Survey) -> Trial:
    question = user("{a} Name an animal.")
    chat = [*question, {"role": "assistant", "content": "A cat."}, *user(s.words(0) or "And another?")]
    other = [*user("{a} Name a fruit."), *chat[1:]]
    again = s.warm(chat, FEW, "it")
    return Trial([s.cold(chat, FEW, "it"), *s.evicting], [s.warm(question, FEW), again, s.warm(other, 1), again])


def after_its_own_reply(s: Survey) -> Trial:
    """The cache then holds tokens that were generated, up to the one that ended the reply."""

    def chat(opening: str) -> list[dict[str, str]]:
        return [*user(f"{opening} {BRIEF[0]['content']}"), *BRIEF[1:]]

    asked, then = s.warm(chat("{a}"), s.room_to_end), [{"role": "assistant", "content": "{answer}"}, *user("Why?")]
    twins = [s.cold(chat(opening) + then, 1, "it") for opening in ("{b}", "{c}")]
    return Trial([asked, *twins], [asked, s.warm(chat("{a}") + then, 1, "it")])


def other_system(s: Survey) -> Trial:
    """For a cache that is keyed by some of the messages."""
    ours, other = (
        [{"role": "system", "content": f"{{a}} You are a {who}."}, *user(s.words(0) or "Who are you?")]
        for who in ("cook", "cat")
    )
    return Trial([s.cold(ours, FEW, "it"), *s.evicting], [s.warm(other, 2), s.warm(ours, FEW, "it")])


def after_other_options(s: Survey) -> Trial:
    plain = s.warm(prose(s), SOME, "it")
    second = [s.warm(prose(s), FEW, **UNRULY), plain, s.warm(prose(s), 1, **s.bias), plain]
    return Trial([s.cold(prose(s), SOME, "it")], second)


def after_its_defaults(s: Survey) -> Trial:
    """A request that names no option, for a slot that keeps the last value of each. The last call sets them back."""
    prompt, tokens = (BRIEF, s.room_to_end) if s.room_to_end else (prose(s), SOME)
    unset = s.cold(prompt, tokens, "it", **dict.fromkeys(NEUTRAL))
    neutral, unruly = s.cold(prompt, 1, **NEUTRAL), s.cold(prompt, 2, **PENALIZED, ignore_eos=True, min_tokens=2)
    return Trial([neutral, unset], [unruly, unset, neutral])


def penalized_again(s: Survey) -> Trial:
    """A penalty counts the tokens of this request: all of them, cached or not, and no others."""
    warm = s.warm(prose(s), SOME, "it", **PENALIZED)
    trial = repeated({}, **PENALIZED)(s)
    return trial._replace(second=[*trial.second, s.warm(prose(s), 1), warm])


def after_hanging_up(s: Survey) -> Trial:
    """The wait is for a server that finishes the reply all the same, so that the two share no batch."""
    abandoned = s.warm(prose(s).rsplit(" ", 1)[0], SOME, stream=True)._replace(hang_up=True)
    later = s.warm(prose(s), FEW, "it")._replace(delay=round(2 * SOME * s.pace, 2))
    return Trial([s.cold(prose(s), FEW, "it")], [abandoned, later])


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


def at_once(s: Survey, calls: list[Call], *delays: float) -> Trial:
    """The delays are in the time that a token takes."""
    second = [call._replace(delay=round(delay * s.pace, 3)) for call, delay in zip(calls, delays, strict=True)]
    return Trial([*(call for call in calls if call.name), *s.evicting], second, together=True)


def mixed_lengths(s: Survey) -> Trial:
    """The first to come is the first to leave, and the longest prompt is in the middle."""
    sizes = {"a": (6, 2), "b": (50, 6), "c": (1, 8), "d": (20, 4)}
    calls = [s.cold(f"{{{name}}} {s.words(size, size)}", count, name) for name, (size, count) in sizes.items()]
    return at_once(s, calls, 0, 0, 0, 0)


def late_joiners(s: Survey) -> Trial:
    sizes = {"a": (3, 14), "b": (16, 2), "c": (8, 6)}
    calls = [s.cold(f"{{{name}}} {s.words(size, size)}", count, name) for name, (size, count) in sizes.items()]
    return at_once(s, calls, 0, 3, 6)


def crowd(s: Survey) -> Trial:
    calls = [s.cold(f"{{{'abcd'[n % 4]}}} {s.words(1 + n % 3, n)}", FEW, str(n)) for n in range(CROWD)]
    return at_once(s, calls, *[0] * CROWD)


def shared_prefix(s: Survey) -> Trial:
    prompts = {"a": f"{{a}} {s.words(20)}", "b": f"{{a}} {s.words(16)} and {s.words(2)}"}
    first = [call for name in prompts for call in (s.cold(prompts[name], FEW, name), *s.evicting)]
    return Trial(first, [s.warm(prompts[name], FEW, name) for name in "aba"], together=True)


def new_prefix(s: Survey) -> Trial:
    """Two wait behind a third, and so are taken in one step, when none has yet computed the prefix that they share."""
    calls = [s.cold("{d} " + s.words(50), 1), *[s.warm(fork(s), FEW, "it")] * 2]
    return at_once(s, calls, 0, 1, 1)._replace(first=cold_twins(s))


def long_among_short(s: Survey) -> Trial:
    return at_once(s, [s.cold("{b} " + s.words(4), SOME, "short"), s.cold(s.long, FEW, "long")], 0, 1)


def beside_hanging_up(s: Survey) -> Trial:
    abandoned = s.cold("{b} " + s.words(5), SOME, stream=True)._replace(hang_up=True)
    return at_once(s, [abandoned, s.cold(prose(s), SOME, "it")], 0, 0.1)


def among_other_options(s: Survey) -> Trial:
    plain, stopping = s.cold(prose(s), SOME, "plain"), s.cold(prose(s), SOME, "stopping", stop=["{words}"])
    unruly = s.cold("{b} " + s.words(5), SOME, **UNRULY)
    return at_once(s, [unruly, plain, stopping, unruly], 0, 1, 1, 2)


def joined_by_other_options(s: Survey) -> Trial:
    """The first step of the batch has no sampler's state to keep in line with its rows."""
    unruly, biased = s.cold("{b} " + s.words(5), SOME, **UNRULY), s.cold("{c} The", 6, "biased", **s.bias)
    return at_once(s, [s.cold(prose(s), 2 * SOME, "plain"), biased, unruly], 0, 4, 8)


def cut_in_company(s: Survey) -> Trial:
    uncut = s.cold("{b} The", SOME + FEW, temperature=HOT)
    return at_once(s, [uncut, s.cold(prose(s), SOME, "it", temperature=HOT, top_k=2), uncut], 0, 1, 2)


def draws_in_company(s: Survey) -> Trial:
    greedy, drawn = s.cold("{b} " + s.words(5), SOME + FEW), s.cold("{c} The", SOME + FEW, temperature=HOT, seed=8)
    return at_once(s, [greedy, s.cold(prose(s), SOME, "it", temperature=HOT, seed=7), drawn], 0, 1, 2)


def streams_at_once(s: Survey) -> Trial:
    prompts = {"a": prose(s), "b": "{b} " + s.words(5)}
    calls = [s.cold(prompts[name], 6, name, **STREAMED) for name in prompts]
    return at_once(s, calls, 0, 0)._replace(first=[s.cold(prompts[name], 6, name) for name in prompts])


def with_bias(s: Survey) -> Trial:
    return twice(s, prose(s), FEW, s.bias)
