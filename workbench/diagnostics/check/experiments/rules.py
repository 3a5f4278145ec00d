"""What it means for two answers to agree. This code goes into scripts, so it needs only the standard library.

A rule takes the limits, the first set's answer `a` and the second's `b`. It says what is wrong, or returns None.
"""

import json
import math
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

from workbench.diagnostics.check.experiments.trial import Answer

Rule = Callable[..., str | None]
LEADERS = 5  # the tokens of a step that are compared. Less likely ones add more noise than they tell.
TOKEN = 8  # characters. Of two stop strings that one token completes, a server may take either.
EXACT = 0.001  # logits. So small a gap changes a seeded draw about once in a thousand tokens.
OPENING, TWINS = 0.5, 3  # an opening far back moves the odds less than so many logits, or times what another does
PRINTED = 0.02  # logits: what a server's printing may do to a log-probability


class Limits(NamedTuple):
    gap: float  # in logits, by which rounding may move the likeliest tokens, at the root of their mean square
    tie: float  # the lead of one token over another that rounding may overturn


def gap(ours: dict, theirs: dict) -> float:
    """Between two lists of likely tokens. One that a list leaves out is at most as likely as its last."""
    errors = [
        logprob - other[token] if token in other else max(0, logprob - min(other.values()))
        for top, other in [(ours, theirs), (theirs, ours)]
        for token, logprob in sorted(top.items(), key=lambda item: -item[1])[:LEADERS]
        if token and "\ufffd" not in token and (token in other or len(other) > 1)  # broken characters share a name
    ]
    return math.sqrt(sum(error**2 for error in errors) / max(1, len(errors)))


def is_dead_heat(top: dict) -> bool:
    """It is common in bfloat16. A server that names its likeliest token may then have chosen the other."""
    return list(top.values()).count(max(top.values())) > 1


def gaps(a: Answer, b: Answer) -> Iterator[float]:
    """At each step up to the first where the two choose differently. After it they continue other texts."""
    for (ours, our_top), (theirs, their_top) in zip(a.steps, b.steps):  # noqa: B905
        yield gap(our_top, their_top)
        if ours != theirs or "\ufffd" in ours or is_dead_heat(our_top) or is_dead_heat(their_top):
            return


def same_odds(limits: Limits, a: Answer, b: Answer) -> str | None:
    for step, moved in enumerate(gaps(a, b), 1):
        if moved > limits.gap:
            return f"The log-probabilities of token {step} differ by {moved:.2g}; rounding allows {limits.gap:.2g}."
    return None


def like_its_twins(limits: Limits, twin: Answer, a: Answer, b: Answer) -> str | None:
    """For a cache that never forgets. The three prompts differ only in their openings, and only b's was ever cached."""
    usual, moved = next(gaps(twin, a), math.inf), min(next(gaps(each, b), 0) for each in (twin, a))
    if moved <= max(limits.gap, OPENING, TWINS * usual):
        return None
    return f"Its log-probabilities are {moved:.2g} from those of two cold twins, which are {usual:.2g} apart."


def spelt(token: str) -> str:
    """What it prints, or nothing if its name does not say."""
    return re.sub(r"^(<.*>|token_id:\d+|.*\ufffd.*)$", "", token).translate(str.maketrans("Ġ▁Ċ", "  \n"))


def part_at_a_tie(limits: Limits, a: Answer, b: Answer) -> bool:
    """Whether b took another token where a's was hardly likelier. Then neither is wrong, whatever follows."""
    for (ours, top), (theirs, their_top) in zip(a.steps, b.steps):  # noqa: B905
        if (is_dead_heat(top) or is_dead_heat(their_top)) and a.text != b.text and not b.body.get("stream"):
            return True
        if ours != theirs:
            return abs(top[ours] - top.get(theirs, min(top.values()))) <= limits.tie
    ours, theirs = (f" {(each.thinking + each.text + ''.join(sum(each.calls, ()))).lstrip()}" for each in (a, b))
    shared = len(os.path.commonprefix([ours, theirs]))  # noqa: RUF071 (no paths)
    for token, top in () if b.steps or ours == theirs else a.steps:
        for rival in (each for each in top if each != token and abs(top[token] - top[each]) <= limits.tie):
            start = max(0, shared - len(os.path.commonprefix([spelt(token), spelt(rival)])))  # noqa: RUF071
            if ours.startswith(spelt(token), start) and theirs.startswith(spelt(rival), start):
                return True
    return False


def parsed(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


def said(answer: Answer) -> dict:
    """Less what sound servers differ in: broken characters, and the spaces around thinking and calls."""
    text, thinking = (each.replace("\ufffd", "") for each in (answer.text, answer.thinking.strip()))
    calls = [(name, parsed(arguments)) for name, arguments in answer.calls]
    return {"text": text.strip() if thinking or calls else text, "thinking": thinking, "call of tools": calls}


def same_text(limits: Limits, a: Answer, b: Answer) -> str | None:
    if part_at_a_tie(limits, a, b):
        return None
    ours, theirs = (said(each) | {"finish_reason": each.finish} for each in (a, b))
    if a.finish == "length" and a.thinking + b.thinking:  # a parser cannot tell what an unfinished thought is
        ours, theirs = ({"text": re.sub(r"<[^>]*>|\s|\ufffd", "", each.thinking + each.text)} for each in (a, b))
    wrong = next((part for part in ours if ours[part] != theirs[part]), None)
    return wrong and f"The {wrong} is {theirs[wrong]!r}, and was {ours[wrong]!r}."


def same_counts(limits: Limits, a: Answer, b: Answer) -> str | None:
    as_long = a.finish == b.finish == "length" and a.body["max_tokens"] == b.body["max_tokens"]
    for name in ["prompt_tokens", "completion_tokens"] if as_long else ["prompt_tokens"]:
        if name in a.usage and name in b.usage and a.usage[name] != b.usage[name]:
            return f"It counts {b.usage[name]} {name}, and counted {a.usage[name]}."
    return None


def same_draws(limits: Limits, a: Answer, b: Answer) -> str | None:
    """A choice that the log-probabilities do not show, by a seed or a penalty, holds only while they are the same."""
    if a.whole == b.whole or max(gaps(a, b), default=0) > EXACT:
        return None
    return f"A request that should give one text gives {b.whole!r}, and gave {a.whole!r}."


def strays(answer: Answer) -> int:
    """The number of its tokens that were not the likeliest."""
    return sum(top[token] < max(top.values()) - PRINTED for token, top in answer.steps)


def takes_the_likeliest(limits: Limits, a: Answer, b: Answer) -> str | None:
    """Where that is a word not yet seen, which no penalty can have lowered."""
    seen = a.body["prompt"]
    for step, (token, top) in enumerate(a.steps, 1):
        best = max(top, key=top.__getitem__)
        word, lead = spelt(best).strip(), top[best] - top[token]
        if lead > PRINTED and word.isalpha() and word not in seen:
            return f"At a temperature of 0, token {step} is {token!r}, and {best!r} is likelier by {lead:.2g} logits."
        seen += spelt(token)
    return None


def still_draws(limits: Limits, a: Answer, b: Answer) -> str | None:
    if strays(b) or not 2 * strays(a) >= len(b.steps) > 3:
        return None
    return f"At a temperature of {b.body['temperature']}, it now takes the likeliest token every time."


def other_draws(limits: Limits, a: Answer, b: Answer) -> str | None:
    if a.whole != b.whole or (a.steps and strays(a) < 2):
        return None
    if "seed" in b.body:
        return f"Both seeds give {a.whole!r}."
    return f"With no seed, both requests draw {a.whole!r}. Was the server started with a seed of its own?"


def true_counts(limits: Limits, a: Answer, b: Answer) -> str | None:
    most, made, read = b.body["max_tokens"], b.usage.get("completion_tokens"), b.usage.get("prompt_tokens")
    if max(len(b.steps), made or 0) > most:
        return f"It gives or counts {max(len(b.steps), made or 0)} tokens, where max_tokens is {most}."
    # Some servers do not list a piece of a character, so their list counts only where a longer text shows none.
    listed = len(b.steps) if most < a.body["max_tokens"] and (a.whole + b.whole).isascii() else 0
    if b.finish == "length" and min(made or most, listed or most) < most:
        return f"The finish_reason is 'length' at {min(made or most, listed or most)} tokens, of {most}."
    if made is not None and made < len(b.steps) - (b.finish != "length"):
        return f"It counts {made} completion_tokens, and gives {len(b.steps)}."
    if b.usage.get("prompt_ids", read) != read and read is not None:
        return f"It counts {read} prompt_tokens, and gives {b.usage['prompt_ids']} ids of the prompt."
    if None not in (made, read) and b.usage.get("total_tokens", made + read) != made + read:
        return f"It counts {b.usage['total_tokens']} total_tokens, for {read} and {made}."
    return None


def cut_short(limits: Limits, a: Answer, b: Answer) -> str | None:
    """b has a lower max_tokens than a, which is all that it differs in."""
    most, whole, part = b.body["max_tokens"], a.thinking + a.text, (b.thinking + b.text).rstrip("\ufffd")
    if a.finish not in ("length", None) and len(a.steps) <= most + 1:
        return None  # it may have ended by itself
    if part == whole != "" and a.finish == "length" and not (b.steps or "completion_tokens" in b.usage):
        return f"With max_tokens of {most} and of {a.body['max_tokens']}, the text is the same: {part!r}."
    if not whole.startswith(part):
        return None if part_at_a_tie(limits, a, b) else f"The text is {part!r}, which is not the start of {whole!r}."
    if b.finish not in ("length", None) and not part_at_a_tie(limits, a, b):
        return f"The text was cut at max_tokens, and the finish_reason is {b.finish!r}."
    return None


def stops_of(answer: Answer) -> list:
    stop = answer.body["stop"]
    return [stop] if isinstance(stop, str) else stop


def stopped(limits: Limits, a: Answer, b: Answer) -> str | None:
    """b has stop strings, which is all that it differs in."""
    if kept := [stop for stop in stops_of(b) if stop in b.text]:
        return f"The text {b.text!r} holds the stop string {kept[0]!r}."
    ends = sorted(a.text.index(stop) for stop in stops_of(b) if stop in a.text)
    right, finish = (a.text[: ends[0]], "stop") if ends else (a.text, a.finish)
    if b.text.strip() not in [right.strip(), *(a.text[:end].strip() for end in ends if end < ends[0] + TOKEN)]:
        forked = not a.text.startswith(b.text) and part_at_a_tie(limits, a, b)
        return None if forked else f"With the stop {b.body['stop']!r}, the text is {b.text!r}, and not {right!r}."
    if b.finish not in (finish, None):
        return f"With the stop {b.body['stop']!r}, the finish_reason is {b.finish!r}, and not {finish!r}."
    return None


def within_the_cut(limits: Limits, a: Answer, b: Answer) -> str | None:
    """At a temperature of 1, where it does not matter whether a server cuts before it or after."""
    for step, (token, top) in enumerate(b.steps, 1):
        likelier = [math.exp(logprob) for logprob in top.values() if logprob > top[token] + PRINTED]
        beyond = {
            "top_k": len(likelier) >= b.body.get("top_k", math.inf),
            "top_p": sum(likelier) > b.body.get("top_p", 1) + PRINTED,
            "min_p": math.exp(top[token] + PRINTED) < b.body.get("min_p", 0) * max(likelier, default=0),
        }
        for option in filter(beyond.__getitem__, beyond):
            return f"Token {step}, {token!r}, is one that a {option} of {b.body[option]} leaves out."
    return None


def biased(limits: Limits, a: Answer, b: Answer) -> str | None:
    if re.fullmatch(r"(.+)\1{2,}", "".join(b.whole.split())):
        return None
    return f"With a logit_bias of 100 for one token, the text is {b.text!r}."


def choices_alike(limits: Limits, a: Answer, b: Answer) -> str | None:
    if 0 < b.usage["finished"] <= len(b.others):
        return f"Only {b.usage['finished']} of its {1 + len(b.others)} choices got a finish_reason."
    for text in (b.text, *b.others):
        if said(a) != said(choice := a._replace(text=text, steps=())) and not part_at_a_tie(limits, a, choice):
            return f"One of the greedy choices is {text!r}, and a lone one is {a.text!r}."
    return None


def resumed(decoded: Answer, later: Answer) -> Answer:
    """The steps of an answer from where a longer prompt takes over. None, if that has other tokens."""
    given = later.usage.get("prompt_tokens", 0) - decoded.usage.get("prompt_tokens", 0)
    added = str(later.body.get("prompt"))[len(str(decoded.body.get("prompt"))) :]
    spelling = "".join(spelt(token) for token, _ in decoded.steps[:given])
    same_tokens = given > 0 and "".join(spelling.split()) == "".join(added.split())
    return decoded._replace(steps=decoded.steps[given:] if same_tokens else ())


def goes_on(limits: Limits, twin: Answer, a: Answer, b: Answer) -> str | None:
    """b's prompt is a's and the start of a's answer. No server can be made to forget a, so b is never cold.

    The twin is: its prompt is b's with another opening. If it sides with b, the fault is in a's decoding.
    """
    a = resumed(a, b)
    sides_with_a = 2 * next(gaps(a, twin), math.inf) < next(gaps(b, twin), 0)
    return same_odds(limits, a, b) if sides_with_a else None


def answered(limits: Limits, a: Answer, b: Answer) -> str | None:
    return f"The server broke on a request that it had answered before: {b.error}" if b.error else None
