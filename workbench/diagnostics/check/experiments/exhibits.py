"""Shows a disagreement: its requests, and the two answers side by side."""

import json
import re
from collections.abc import Iterator
from typing import Any

from workbench.diagnostics.check.experiments import rules
from workbench.diagnostics.check.experiments.disagreement import Disagreement
from workbench.diagnostics.check.experiments.trial import Answer, Call
from workbench.display.document import Columns, Part, Passage, Span, Table
from workbench.numerics.tokens import shared_length

CAPTIONS = {  # of the first set's answer, and of the second's
    "history": ("Cold", "After other requests"),
    "request": ("As first asked", "As asked next"),
    "stream": ("Whole", "Streamed"),
    "batch": ("Alone", "Among other requests"),
}
SHOWN = 56  # characters of a prompt
OPTIONS = (
    "max_tokens", "stream", "stop", "temperature", "seed", "top_k", "top_p", "min_p", "frequency_penalty", "logit_bias",
    "n",
)  # fmt: skip


def printed(answer: Answer) -> str:
    calls = "".join(f"\n{name}({arguments})" for name, arguments in answer.calls)
    return (
        answer.error
        or (answer.thinking and f"({answer.thinking})\n") + "\n| ".join([answer.text, *answer.others]) + calls
    )


def prompt_of(body: dict[str, Any]) -> str:
    return body.get("prompt") or " / ".join(message["content"] for message in body["messages"])


def row_of(call: Call, when: str, found: Disagreement) -> dict[str, str]:
    prompt = prompt_of(call.body)
    given = [name for name in OPTIONS if call.body.get(name) or (name == "seed" and name in call.body)]
    options = [f"{name}={json.dumps(call.body[name], ensure_ascii=False)}" for name in given]
    options += ["with tools"] * ("tools" in call.body) + ["hang up"] * call.hang_up
    return {
        "sent": when if call.times == 1 else f"{when}, {call.times} times",
        "compared": "yes" if call.name == found.name else "",
        "prompt": prompt if len(prompt) <= SHOWN else f"{prompt[: SHOWN // 3]} … {prompt[-SHOWN // 2 :]}",
        "options": " ".join(options),
    }


def exhibits(found: Disagreement) -> Iterator[Part]:
    first, second = map(printed, found.pair)
    shared = shared_length(first, second)
    parted = [Span(second[:shared]), Span(second[shared:], marked=True)] if second[shared:] else [Span(second)]
    yield Columns(list(map(Passage, CAPTIONS[found.experiment.stage], [[Span(first)], parted])))
    rows = [row_of(call, "first", found) for call in found.sent.first]
    rows += [row_of(call, "then at once" if found.sent.together else "then", found) for call in found.sent.second]
    yield Table("The fewest requests that show it", rows)


def picture(found: Disagreement) -> Any:
    from workbench.display.answer_plots import two_answers

    captions, (a, b) = CAPTIONS[found.experiment.stage], found.pair
    gaps = list(rules.gaps(a, b))
    if max(gaps, default=0) <= found.limits.gap:  # the odds are right, and what was made of them is not
        words = [[*re.findall(r"\s*\S+|\s+", printed(each)), f"[{each.finish}]"] for each in (a, b)]
        return two_answers(prompt_of(b.body), captions, words)
    step = next(step for step, gap in enumerate(gaps) if gap > found.limits.gap)
    tokens = [[token for token, _ in each.steps] for each in (a, b)]
    return two_answers(prompt_of(b.body), captions, tokens, step, [a.steps[step][1], b.steps[step][1]])
