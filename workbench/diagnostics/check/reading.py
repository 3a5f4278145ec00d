"""The stages `tokenizer` and `template`: whether a server reads a text or a chat as the file says.

Few servers tell their ids. Their count of tokens tells something, and the rest is told by holding their answer to the
prompt against their own answer to the right ids.
"""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from workbench.diagnostics.blame.audit import text_faults
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.prompts import TEXTS, THINKING, Prompt, label, sound_ids, sound_texts, stage_of
from workbench.errors import WorkbenchError
from workbench.numerics.tokens import diverging, is_among, shared_length
from workbench.numerics.tolerance import TOP_K
from workbench.result import Skipped
from workbench.runners.http import Refused
from workbench.runners.replies import Completion, Token
from workbench.runners.server import NO_PENALTIES, Server
from workbench.text.tokenizer import Tokenizer

SHRINKING = 30  # texts that are tried, each of which takes a request or two
DATED = "It writes today's date, so give the GGUF in place of the baseline."
UNCOUNTED = "The server tells neither its ids nor their number."
MISCOUNTED = "The server takes no ids, and its count is not the file's even for one word, so that tells nothing."


class Failure(NamedTuple):
    stage: str
    detail: str
    prompt: Any  # the input that shows it
    faults: Sequence[str] = ()
    samples: Sequence[dict[str, Any]] = ()  # for `blame` to name the fault from


class Asked(NamedTuple):
    name: str
    prompt: Prompt
    sound: list[list[int]]
    made: Completion


def top_of(token: Token) -> dict[int | None, float]:
    return {each.id: each.logprob for each in token.top if each.id is not None}


def apart(a: Token, b: Token) -> float:
    """Between two lists of likely tokens, in logits. One that a list leaves out is at most as likely as its last."""
    first, second = list(top_of(a).items())[:TOP_K], top_of(b)
    if not (first and second):
        return 0.0
    gaps = [second[id] - p if id in second else max(0, p - b.top[-1].logprob) for id, p in first]
    return float(np.sqrt(np.square(np.nan_to_num(gaps, posinf=0, neginf=0)).mean()))


def split(prompt: Prompt) -> tuple[Any, dict[str, Any]]:
    """The text or the messages, and a request's other fields."""
    if isinstance(prompt, str):
        return prompt, {}
    return prompt["messages"], {name: value for name, value in prompt.items() if name != "messages"}


def shortest(text: str, fails: Callable[[str], bool]) -> str:
    """Cuts ever smaller pieces off either end, for as long as the rest still fails."""
    size, tried = len(text) // 2, 0
    while size and tried < SHRINKING:
        shorter = next(filter(fails, (text[:-size], text[size:])), None)
        text, tried = shorter or text, tried + 2
        size = min(size, len(text) // 2) if shorter else size // 2
    return text


class Reader:
    def __init__(self, baseline: Baseline, server: Server, tolerance: float | None) -> None:
        """Without a tolerance, in logits, the server takes no ids."""
        self.expected, self.model = baseline.about.serving, baseline.model
        self.server, self.tolerance = server, tolerance
        self.skipped, self.passed = list[Skipped](), list[str]()
        self.answers: dict[tuple[int, ...], Completion] = {}  # to ids
        self.counts_truly = True

    def ask(self, prompt: Prompt) -> Completion:
        given, fields = split(prompt)
        if self.tolerance is not None:
            return self.server.complete(given, **fields, **NO_PENALTIES)
        made = self.server.complete(given, top=0, **fields)
        if not self.model or isinstance(prompt, str) or made.prompt[0]:
            return made
        text = self.server.reading_of(given, **fields)
        return made._replace(sample=made.sample | {"prompt_ids": self.model.tokenizer.encode(text)}) if text else made

    def read_as(self, made: Completion, ids: list[int]) -> bool:
        """Whether the server took a prompt for these ids. Its counts tell, but two prompts may be as long."""
        told, count = made.prompt
        if told or count not in (None, len(ids)) or self.tolerance is None:
            return is_among([ids], told, count)
        if tuple(ids) not in self.answers:
            self.answers[tuple(ids)] = self.server.complete(ids, **NO_PENALTIES)
        direct = self.answers[tuple(ids)]
        return not (made.tokens and direct.tokens) or apart(direct.tokens[0], made.tokens[0]) <= self.tolerance

    def misread(self, asked: Asked) -> bool:
        """It must show twice, since in a busy server two runs of the same ids may be rounded otherwise."""
        if any(self.read_as(asked.made, ids) for ids in asked.sound):
            return False
        self.answers.clear()
        again = self.ask(asked.prompt)
        return not any(self.read_as(again, ids) for ids in asked.sound)

    def check(self, stage: str) -> Failure | None:
        if stage == "template" and self.expected["dated"] and not self.model:
            self.skipped.append(Skipped("the template", DATED))
            return None
        self.skipped += [Skipped(what, why) for of, what, why in self.expected["unasked"] if of == stage]
        planned = [each for each in self.expected["prompts"] if stage_of(each[1]) == stage]
        answered = [asked for each in planned if (asked := self.answered(*each))]
        for index, asked in enumerate(answered):
            if self.misread(asked):
                # Where a server has two faults, the first to show is named.
                faults = self.explaining(answered) or (self.explaining(answered[: index + 1]) if index else {})
                asked = self.shrunk(asked)
                return Failure(stage, self.difference(asked, list(faults.values())), asked.prompt, list(faults))
        self.passed += [stage] if answered else []
        return None

    def answered(self, name: str, prompt: Prompt, sound: list[list[int]]) -> Asked | None:
        """None, with the reason among those that were skipped, unless there is an answer that can be judged."""
        stage, dialect = stage_of(prompt), self.server.dialect
        if name == THINKING and "chat_template_kwargs" in dialect.lacks:
            return self.skip(label(name, prompt), f"{dialect.name} takes no variables for the template.")
        if not self.counts_truly:
            return self.skip(f"the {stage}", MISCOUNTED)
        try:
            made = self.ask(prompt)
        except Refused as refusal:
            return self.skip(label(name, prompt), str(refusal), refusal.failed)
        if self.tolerance is None and not any(made.prompt):
            return self.skip(f"the {stage}", UNCOUNTED)
        if self.tolerance is None and prompt == TEXTS["a word"] and not is_among(sound, *made.prompt):
            self.counts_truly = False
            return self.skip(f"the {stage}", MISCOUNTED)
        return Asked(name, prompt, sound, made)

    def skip(self, what: str, why: str, essential: bool = False) -> Asked | None:
        if (gap := Skipped(what, why, essential=essential)) not in self.skipped:
            self.skipped.append(gap)
        return None

    def explaining(self, answered: Sequence[Asked]) -> dict[str, Tokenizer]:
        """The known faults under which every prompt is read as the server read it."""

        def agrees(tokenizer: Tokenizer) -> bool:
            with suppress(WorkbenchError):  # under the fault, the template fails
                return all(
                    any(self.read_as(each.made, ids) for ids in sound_ids(tokenizer, each.prompt))
                    for each in reversed(answered)
                )
            return False

        model = self.model
        names = text_faults(model, ["template", "tokenizer"], agrees) if model else []
        return {name: model.with_fault(name).tokenizer for name in names if model}

    def shrunk(self, asked: Asked) -> Asked:
        if not (isinstance(asked.prompt, str) and self.model):
            return asked
        tokenizer, tried = self.model.tokenizer, {asked.prompt: asked}

        def fails(text: str) -> bool:
            with suppress(Refused):
                tried[text] = Asked(asked.name, text, sound_ids(tokenizer, text), self.ask(text))
                return self.misread(tried[text])
            return False

        return tried[shortest(asked.prompt, fails)]

    def difference(self, asked: Asked, faulty: Sequence[Tokenizer]) -> str:
        """In the server's own words if it will tell them, or else in those of the fault that explains it."""
        given, fields = split(asked.prompt)
        (told, count), ours = asked.made.prompt, asked.sound[0]
        if isinstance(asked.prompt, str):
            if (ids := told or self.server.reading_of(given)) and ids not in asked.sound:
                return f"The server reads it as {ids}, and the file as {ours}."
        elif self.model:
            tokenizer = self.model.tokenizer
            sound = sound_texts(tokenizer, asked.prompt)
            texts = [spelt(tokenizer, told) if told else self.server.reading_of(given, **fields)]
            texts += [sound_texts(each, asked.prompt)[0] for each in faulty]
            if text := next((text for text in texts if text and text not in sound), None):
                nearest = max(sound, key=lambda each: shared_length(each, text))
                return f"For {asked.name}, the server's template and the file's give {diverging(text, nearest)}."
        counts = "" if count in (None, len(ours)) else f"counts {count} tokens in it, and "
        return f"For {asked.name}, the server {counts}answers otherwise than to the file's {len(ours)} ids."


def spelt(tokenizer: Tokenizer, ids: list[int]) -> str:
    """As `render_chat` would give it, without the BOS that `encode` adds."""
    start = int(bool(tokenizer.leading_bos) and ids[0] == tokenizer.bos_id)
    return tokenizer.decode([id for id in ids[start:] if 0 <= id < len(tokenizer)], special=True)
