"""The requests of the stage `history`: each prompt cold, and after those that could leave a trace on it."""

from typing import Any

from workbench.diagnostics.check.experiments.designs import FEW, PENALIZED, SOME, UNRULY, prose, repeated
from workbench.diagnostics.check.experiments.survey import BRIEF, BY_HEART, Survey, user
from workbench.diagnostics.check.experiments.trial import Call, Trial
from workbench.runners.dialects import penalties

NEUTRAL: dict[str, Any] = penalties(1) | {"ignore_eos": False, "min_tokens": 0}
ASIDE = " and so on. To bake the cake, take two cups of"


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


def far_fork(s: Survey) -> Trial:
    """After more than 512 tokens, which is the step by which many caches grow and many prefills are cut."""
    known = len(s.long.split())
    stem = f"{s.long} {s.prose(known + known // 4, known)}"
    second = [s.warm(f"{stem} {s.words(12)}", 3), s.warm(stem + ASIDE, FEW, "it")]
    return Trial([s.cold(stem + ASIDE, FEW, "it"), *s.evicting], second)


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
