"""Whether two engines make the same tokens of a prompt, and what sound ones may differ in."""

import html
import itertools
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from typing import Any

from workbench.errors import WorkbenchError
from workbench.result import Skipped
from workbench.runners.runner import Runner
from workbench.text.chat import template_variables
from workbench.text.tokenizer import Messages, Tokenizer

QUOTED = 24  # characters of two texts, from where they diverge
MARKED_SAFE = re.compile(r"\|\s*safe\b")  # Jinja escapes what is joined to such a text, and llama.cpp does not
# Later builds of llama-server set these by default, which keeps the reasoning of earlier turns.
KEEPING_REASONING = {
    "preserve_reasoning": True, "preserve_thinking": True, "clear_thinking": False, "drop_thinking": False,
    "truncate_history_thinking": False,
}  # fmt: skip
# A checkpoint may keep either of these in its template or in its tokenizer's class.
CONVENTIONS = {
    "BOS": "It belongs if the chat template starts with it, as Gemma's does; see tokenizer.ggml.add_bos_token.",
    "leading space": "It also keeps runs of spaces. If none belongs, set tokenizer.ggml.add_space_prefix to false.",
}


@dataclass(frozen=True)
class TokenDifference:
    position: int
    a: int | None  # None where those ids have ended
    b: int | None

    def __str__(self) -> str:
        return f"the tokenizers diverge at position {self.position}, with id {self.a} in A and {self.b} in B"


def first_difference(a: Sequence, b: Sequence) -> TokenDifference | None:
    pairs = enumerate(itertools.zip_longest(a, b))
    return next((TokenDifference(position, x, y) for position, (x, y) in pairs if x != y), None)


def shared_length(a: Sequence, b: Sequence) -> int:
    return difference.position if (difference := first_difference(a, b)) else len(a)


def diverging(a: str, b: str) -> str:
    at = shared_length(a, b)
    return f"{a[at : at + QUOTED]!r} against {b[at : at + QUOTED]!r}, from character {at}"


def may_start_with(port: Runner, start: str) -> bool:
    """Where the workbench has read the port's file, its family or its chat template may settle that."""
    if not (model := port.model):
        return True
    if model.config.family.tokenizer.fragile:
        return start == "BOS"
    return start != "BOS" or bool(model.tokenizer.chat_template and model.tokenizer.template_has_bos)


def diff_tokens(a: Runner, b: Runner, texts: Sequence[str]) -> TokenDifference | Skipped | None:
    """Returns the first difference, if there is one. A runner that has run already gives the ids of that one text."""
    try:
        ids = {runner: [runner.ids] if runner.ids else runner.tokenize(texts) for runner in (a, b)}
    except WorkbenchError as error:
        return Skipped("the tokenizers", str(error))
    if not all(ids.values()):
        return Skipped("the tokenizers", "The text that was run is not known.")
    if not (difference := next(filter(None, map(first_difference, ids[a], ids[b])), None)):
        return None
    for checkpoint, port in (a, b), (b, a):
        for start, allowed in checkpoint.conventions(texts).items() if texts else ():
            if allowed in (ids[port], [each[1:] for each in ids[port]]) and may_start_with(port, start):
                reason = f"The ids agree but for one that {port.name} adds. {CONVENTIONS[start]}"
                return Skipped(f"whether a {start} belongs", reason)
    return difference


def likely_variables() -> list[dict[str, Any]]:
    """Returns what a sound server may give a template beside the messages, least first."""
    dated = {"date_string": f"{date.today():%d %b %Y}"}
    others: list[dict[str, Any]] = [{}, dated, dated | KEEPING_REASONING]
    return [template_variables(enable, each) for each in others for enable in (None, True, False)]


def chat_texts(tokenizer: Tokenizer, messages: Messages, settings: Sequence[Mapping[str, Any]]) -> list[str]:
    """The texts that sound servers may write for a chat, under any of these variables. The workbench's own is first."""
    texts = [tokenizer.render_chat(messages, **settings[0])]
    distinct = {
        repr(handover.handed(tokenizer.chat_template or "", messages, variables)): (handover, variables)
        for variables in settings
        for handover in tokenizer.handover.kindred()
    }
    for handover, variables in distinct.values():
        with suppress(WorkbenchError):  # such a server could not serve this template
            texts.append(replace(tokenizer, handover=handover).render_chat(messages, **variables))
    if MARKED_SAFE.search(tokenizer.chat_template or ""):
        texts += [html.unescape(text) for text in texts]
    return list(dict.fromkeys(texts))


def readings(tokenizer: Tokenizer, text: str, chat: bool) -> list[list[int]]:
    """The ids that a sound engine may make of a text. Before a chat, BOS is optional if the template has none."""
    optional = chat and not tokenizer.template_has_bos
    return [tokenizer.encode(text, add_bos) for add_bos in ([None, False] if optional else [None])]


def is_among(sound: Sequence[list[int]], ids: list[int] | None, count: int | None) -> bool:
    """Whether an engine's reading is one of the sound ones: by its ids, or if it tells no more, by their number."""
    return ids in sound if ids else any(len(each) == count for each in sound)
