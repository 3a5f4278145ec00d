"""The stages that only a server has: from a text to its ids, and from the logits back to a text.

A server's answer to a text is held against its own answer to the right ids, so these need no reference.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from workbench.diagnostics.blame.audit import text_faults, tidy
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.probes import paragraphs, probe
from workbench.errors import WorkbenchError
from workbench.model import Model
from workbench.numerics.tokens import diverging, is_among, likely_variables, readings
from workbench.numerics.tolerance import MARGIN, REROUTED, TOP_K, exceeds
from workbench.result import Skipped
from workbench.runners.http import Refused
from workbench.runners.replies import Completion, Token
from workbench.runners.server import NO_PENALTIES, Server
from workbench.text.tokenizer import Tokenizer

TEXTS = ["Hello", "Internationalization isn't straightforward", "Ça coûte 1375 €  à\tTōkyō: 東京, Москва 🙂 and"]
USER, REPLY = {"role": "user", "content": "Say hello, in one word."}, {"role": "assistant", "content": "Hello."}
CHATS = [[USER], [USER, REPLY, {"role": "user", "content": "And now goodbye."}]]
NEW_TOKENS = 48
RECHECKED = (1, 2, 3, 5, 8, 13, 21, 34)  # the steps of a completion that are run again as a prompt
SURE_LEAD = 2.0  # logits by which a token must lead, for any sound engine to choose it
COPIED, COPIES = 24, 4  # a phrase of so many characters, said so often, is one that a model goes on repeating
PRINTED_LOGPROB = 0.01  # what a server's rounding may do to one

Prompt = str | list[dict[str, str]]


class Failure(NamedTuple):
    stage: str
    detail: str
    prompt: Any  # the input that shows it
    faults: Sequence[str] = ()
    samples: Sequence[dict[str, Any]] = ()  # for `blame` to name the fault from


def sound_ids(tokenizer: Tokenizer, prompt: Prompt) -> list[list[int]]:
    """The ids that a sound server may make of a prompt."""
    if isinstance(prompt, str) and not tokenizer.always_chat:
        return readings(tokenizer, prompt, chat=False)
    texts = dict.fromkeys(tokenizer.render_chat(prompt, **variables) for variables in likely_variables())
    return [ids for text in texts for ids in readings(tokenizer, text, chat=True)]


def sure_continuations(model: Model) -> Iterator[tuple[list[int], int, str]]:
    """Prompts after which any sound engine prints one text with bytes above 127, its tokens, and the text."""
    tokenizer, passages = model.tokenizer, [paragraphs(language)[0] for language in ("rus", "jpn")]
    for text in [
        *(passage[: COPIED * COPIES] for passage in passages),
        *(f" {p[:COPIED]}\n" * COPIES for p in [*passages, TEXTS[2]]),
    ]:
        ids = tokenizer.encode(text)[: model.config.context_length]
        top = model.logits(ids).topk(2)
        sure = (top.indices[:-1, 0].numpy() == ids[1:]) & (-top.values.diff()[:-1, 0].numpy() > SURE_LEAD)
        edges = np.flatnonzero(np.diff(np.r_[0, sure, 0])).reshape(-1, 2) + 1
        whole = [n for n in range(len(ids) + 1) if not tokenizer.decode(ids[:n]).endswith("\ufffd")]
        runs = [within for start, end in edges if (within := [n for n in whole if start <= n <= end])]
        if run := max(runs, key=lambda run: run[-1] - run[0], default=None):
            printed = b"".join(map(tokenizer.piece, ids[run[0] : run[-1]])).decode(errors="replace")
            yield from [] if printed.isascii() else [(ids[: run[0]], run[-1] - run[0], printed)]


def with_serving(baseline: Baseline) -> Baseline:
    """With what a server should make of text, in JSON's types. That takes a few more runs."""
    if not (model := baseline.model) or baseline.about.serving:
        return baseline
    tokenizer, room = model.tokenizer, model.config.context_length - NEW_TOKENS
    prompts: list[Prompt] = [*TEXTS, probe("code")]
    with suppress(WorkbenchError):  # it has no template that works
        prompts += [tokenizer.render_chat(CHATS[0]), *(chat for chat in CHATS if tokenizer.render_chat(chat))]
    read = [(prompt, sound_ids(tokenizer, prompt)) for prompt in prompts]
    serving = {
        "prompts": [(prompt, ids) for prompt, ids in read if len(ids[0]) <= room],
        "dated": any(word in (tokenizer.chat_template or "") for word in ("date_string", "strftime_now")),
        "continuations": list(sure_continuations(model)),
        "stops": sorted(tokenizer.stop_ids),
    }
    return replace(baseline, about=replace(baseline.about, serving=serving))


def top_of(token: Token) -> dict[int | None, float]:
    return {each.id: each.logprob for each in token.top if each.id is not None}


def apart(a: Token, b: Token) -> float:
    """Between two lists of likely tokens, in logits. One that a list leaves out is at most as likely as its last."""
    first, second = list(top_of(a).items())[:TOP_K], top_of(b)
    if not (first and second):
        return 0.0
    gaps = [second[id] - p if id in second else max(0, p - b.top[-1].logprob) for id, p in first]
    return float(np.sqrt(np.square(np.nan_to_num(gaps, posinf=0, neginf=0)).mean()))


class Serving:
    def __init__(self, baseline: Baseline, server: Server, noise: float) -> None:
        self.baseline, self.server, self.expected = baseline, server, baseline.about.serving
        self.tolerance, self.skipped, self.passed = MARGIN * noise + PRINTED_LOGPROB, list[Skipped](), list[str]()

    def read_as(self, made: Completion, ids: list[int]) -> bool:
        """Whether the server took a prompt for these ids. Its counts tell, but two prompts may be as long."""
        told, count = made.prompt
        if told or count not in (None, len(ids)):
            return is_among([ids], told, count)
        direct = self.server.complete(ids, **NO_PENALTIES)
        return not (made.tokens and direct.tokens) or apart(direct.tokens[0], made.tokens[0]) <= self.tolerance

    def prompts(self, stage: str) -> Failure | None:
        planned = [(p, ids) for p, ids in self.expected["prompts"] if isinstance(p, str) == (stage == "tokenizer")]
        if stage == "template" and self.expected["dated"] and not self.baseline.model:
            reason = "It writes today's date, so give the GGUF in place of the baseline."
            self.skipped.append(Skipped("the template", reason))
            return None
        try:
            made = [(prompt, self.server.complete(prompt, **NO_PENALTIES)) for prompt, _ in planned]
        except Refused as refusal:
            self.skipped.append(Skipped(f"the {stage}", str(refusal), essential=refusal.failed))
            return None

        def agrees(tokenizer: Tokenizer) -> bool:
            return all(any(self.read_as(each, ids) for ids in sound_ids(tokenizer, prompt)) for prompt, each in made)

        for (prompt, theirs), (_, ours) in zip(made, planned, strict=True):
            if not any(self.read_as(theirs, ids) for ids in ours):
                model = self.baseline.model
                faults = text_faults(model, ["template", "tokenizer"], agrees) if model else []
                return Failure(stage, self.misreading(prompt, theirs, ours[0]), prompt, faults)
        self.passed += [stage] if planned else []
        return None

    def misreading(self, prompt: Prompt, theirs: Completion, ours: list[int]) -> str:
        model, (told, count) = self.baseline.model, theirs.prompt
        if isinstance(prompt, str):
            if (ids := told or self.server.reading_of(prompt)) not in (None, ours):
                return f"The server reads it as {ids}, and the file as {ours}."
        elif model:
            text, right = self.server.reading_of(prompt), model.tokenizer.render_chat(prompt)
            if text not in (None, right):
                return f"The server's template and the file's give {diverging(text, right)}."
        counts = "" if count in (None, len(ours)) else f"counts {count} tokens in it, and "
        return f"The server {counts}answers it otherwise than the file's {len(ours)} ids for it."

    def completions(self) -> Iterator[tuple[list[int], Completion]]:
        """Of prose, of code and of a chat."""
        texts = self.baseline.about.texts
        prompts = [
            texts["short"],
            *(ids[0] for prompt, ids in self.expected.get("prompts", ()) if prompt in (probe("code"), CHATS[0])),
        ]
        room = len(texts["long"])
        for ids in prompts:
            if room > len(ids) + 1:
                yield ids, self.server.complete(ids, min(NEW_TOKENS, room - len(ids)), **NO_PENALTIES)

    def decoding(self, completions: Sequence[tuple[list[int], Completion]]) -> Failure | None:
        """Prompts alone never reach the decode kernels of a server that keeps no cache between requests."""
        ratios, worst = [], None
        for prompt, made in completions:
            # llama-server leaves out a token that ends inside a character, so only the steps before any such count.
            steps = list(itertools.takewhile(lambda c: c.id is not None and (c.piece or b"").isascii(), made.tokens))
            for step in (step for step in RECHECKED if step < len(steps)):
                ids = [*prompt, *(token.id for token in steps[:step])]
                if again := self.server.complete(ids, **NO_PENALTIES).tokens:
                    ratios.append(MARGIN * apart(again[0], steps[step]) / self.tolerance)
                    worst = worst or ((prompt, made, step) if ratios[-1] > MARGIN else None)
        if worst and exceeds(np.array(ratios), REROUTED if self.baseline.about.experts else 0):
            prompt, made, step = worst
            detail = f"Token {step + 1} of a completion has other log-probabilities than its text gives as a prompt."
            return Failure("cache", detail, prompt, samples=[sample(*each) for each in completions])
        return None

    def sampler(self, completions: Sequence[tuple[list[int], Completion]]) -> Failure | None:
        """With a temperature of 0 and no other setting, each token must be the likeliest, until a stop token."""
        runs = [(ids, plain, self.server.complete(ids, len(plain.tokens) or 1)) for ids, plain in completions]
        samples = [sample(ids, usual) for ids, _, usual in runs]
        for ids, plain, usual in runs:
            for step, token in enumerate(usual.tokens, 1):
                if (lead := max(each.logprob for each in token.top) - token.logprob) > PRINTED_LOGPROB:
                    detail = f"At a temperature of 0, token {step} is {lead:.2g} nats less likely than the best."
                    return Failure("sampler", detail, ids, samples=samples)
                if token.id in self.expected.get("stops", ()) and usual.tokens[step:]:
                    detail = f"It goes on after the stop token {token.id}."
                    return Failure("sampler", detail, ids, ["stop_token_missing"])
            for step, (ours, theirs) in enumerate(zip(plain.tokens, usual.tokens, strict=False), 1):
                if ours.piece == theirs.piece:
                    continue
                if ours.logprob - top_of(ours).get(theirs.id, -np.inf) > self.tolerance:
                    detail = f"Token {step} changes when the penalties are turned off, so one is on by default."
                    return Failure("sampler", detail, ids, samples=samples)
                break
        if any(usual.tokens for *_, usual in runs):
            self.passed.append("sampler")
        else:
            self.skipped.append(Skipped("the sampler", "The server gave no completion with log-probabilities."))
        return None

    def detokenizer(self) -> Failure | None:
        made = [
            (ids, text, self.server.complete(ids, count, **NO_PENALTIES).text)
            for ids, count, text in self.expected["continuations"]
        ]
        for ids, right, printed in made:
            if tidy(printed) != tidy(right):
                model = self.baseline.model
                faults = text_faults(model, ["detokenizer"], prints(model, made)) if model else []
                detail = f"The right tokens give {diverging(tidy(printed), tidy(right))}."
                return Failure("detokenizer", detail, ids, faults)
        if made:
            self.passed.append("detokenizer")
        else:
            reason = "No prompt was found after which this model is sure to leave ASCII."
            self.skipped.append(Skipped("the detokenizer", reason))
        return None


def prints(model: Model, made: Sequence[tuple[list[int], str, str]]) -> Callable[[Tokenizer], bool]:
    spelt = [(model.generate(ids, len(right.encode())).ids, printed) for ids, right, printed in made]
    return lambda tokenizer: all(tidy(tokenizer.decode(ids)).startswith(tidy(printed)) for ids, printed in spelt)


def sample(ids: list[int], made: Completion) -> dict[str, Any]:
    return {"prompt_ids": ids, "output": made.text, "temperature": 0}
