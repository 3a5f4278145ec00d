"""The requests of the stage `batch`: each alone, and then among others."""

from collections.abc import Callable
from typing import Any

from workbench.diagnostics.check.experiments.designs import FEW, SOME, STREAMED, UNRULY, prose
from workbench.diagnostics.check.experiments.history import cold_twins, fork
from workbench.diagnostics.check.experiments.survey import HOT, Survey
from workbench.diagnostics.check.experiments.trial import Call, Trial

MIROSTAT: dict[str, Any] = {"mirostat": 2, "mirostat_mode": 2}
CROWD = 8  # requests. Servers change kernels, or pad a batch, by its size.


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


def cut_in_company(**option: Any) -> Callable[[Survey], Trial]:
    """The neighbours have no cut, and one of them takes another sampler altogether where the server has that."""

    def build(s: Survey) -> Trial:
        uncut, apart = (s.cold("{b} The", SOME + FEW, temperature=HOT, **more) for more in ({}, MIROSTAT))
        return at_once(s, [uncut, s.cold(prose(s), SOME, "it", **option), apart], 0, 1, 1)

    return build


def draws_in_company(s: Survey) -> Trial:
    greedy, drawn = s.cold("{b} " + s.words(5), SOME + FEW), s.cold("{c} The", SOME + FEW, temperature=HOT, seed=8)
    return at_once(s, [greedy, s.cold(prose(s), SOME, "it", temperature=HOT, seed=7), drawn], 0, 1, 2)


def streams_at_once(s: Survey) -> Trial:
    prompts = {"a": prose(s), "b": "{b} " + s.words(5)}
    calls = [s.cold(prompts[name], 6, name, **STREAMED) for name in prompts]
    return at_once(s, calls, 0, 0)._replace(first=[s.cold(prompts[name], 6, name) for name in prompts])
