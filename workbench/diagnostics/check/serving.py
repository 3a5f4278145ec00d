"""The stages that only a server has: from a text to its ids, and from the logits back to a text.

A server's answer to a text is held against its own answer to the right ids, so these need no reference.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from workbench.diagnostics.blame.audit import text_faults, tidy
from workbench.diagnostics.check.baseline import Baseline
from workbench.diagnostics.check.prompts import CHATS, MIXED, plan
from workbench.diagnostics.check.reading import Failure, Reader, apart, top_of
from workbench.diagnostics.probes import LURE, paragraphs, probe
from workbench.model import Model
from workbench.numerics.tokens import diverging
from workbench.numerics.tolerance import MARGIN, REROUTED, exceeds
from workbench.result import Skipped
from workbench.runners.dialects import penalties
from workbench.runners.replies import Completion
from workbench.runners.runner import Runner
from workbench.runners.server import NO_PENALTIES, Server
from workbench.text.tokenizer import Tokenizer

NEW_TOKENS = 48
RECHECKED = (1, 2, 3, 5, 8, 13, 21, 34)  # the steps of a completion that are run again as a prompt
SURE_LEAD = 2.0  # logits by which a token must lead, for any sound engine to choose it
COPIED, COPIES = 24, 4  # a phrase of so many characters, said so often, is one that a model goes on repeating
PRINTED_LOGPROB = 0.01  # what a server's rounding may do to one


def sure_continuations(reference: Runner, tokenizer: Tokenizer) -> Iterator[tuple[list[int], int, str]]:
    """Prompts after which any sound engine prints one text with bytes above 127, its tokens, and the text."""
    passages = [paragraphs(language)[0] for language in ("rus", "jpn")]
    for text in [
        *(passage[: COPIED * COPIES] for passage in passages),
        *(f" {p[:COPIED]}\n" * COPIES for p in [*passages, MIXED]),
    ]:
        ids = tokenizer.encode(text)[: reference.context]
        parts = [reference.model.logits(ids)] if reference.model else reference.simulate([ids], None)
        top = torch.cat([logits[:] for logits in parts]).topk(2)
        sure = (top.indices[:-1, 0].numpy() == ids[1:]) & (-top.values.diff()[:-1, 0].numpy() > SURE_LEAD)
        edges = np.flatnonzero(np.diff(np.r_[0, sure, 0])).reshape(-1, 2) + 1
        whole = [n for n in range(len(ids) + 1) if not tokenizer.decode(ids[:n]).endswith("\ufffd")]
        runs = [within for start, end in edges if (within := [n for n in whole if start <= n <= end])]
        if run := max(runs, key=lambda run: run[-1] - run[0], default=None):
            printed = b"".join(map(tokenizer.piece, ids[run[0] : run[-1]])).decode(errors="replace")
            yield from [] if printed.isascii() else [(ids[: run[0]], run[-1] - run[0], printed)]


def with_serving(baseline: Baseline) -> Baseline:
    """With what a server should make of text, in JSON's types. That takes a few more runs."""
    reference = baseline.reference
    if baseline.about.serving or not (reference and (tokenizer := reference.file_tokenizer)):
        return baseline
    texts = [MIXED, probe("code")]
    if not reference.model and reference.tokenize(texts) != list(map(tokenizer.encode, texts)):
        return baseline  # the workbench does not know this architecture's defaults
    room = (reference.context or len(baseline.about.texts["long"])) - NEW_TOKENS
    serving = plan(tokenizer, room) | {
        "dated": any(word in (tokenizer.chat_template or "") for word in ("date_string", "strftime_now")),
        "continuations": list(sure_continuations(reference, tokenizer)),
        "stops": sorted(tokenizer.stop_ids),
    }
    return replace(baseline, about=replace(baseline.about, serving=serving))


class Serving:
    def __init__(self, baseline: Baseline, server: Server, noise: float | None) -> None:
        """Without the noise of its logits, the server takes no ids, and only its `prompts` can be checked."""
        self.baseline, self.server, self.expected = baseline, server, baseline.about.serving
        self.tolerance = MARGIN * (noise or 0) + PRINTED_LOGPROB
        reader = Reader(baseline, server, None if noise is None else self.tolerance)
        self.prompts, self.skipped, self.passed = reader.check, reader.skipped, reader.passed

    def completions(self) -> Iterator[tuple[list[int], Completion]]:
        """Of prose, of code, of a chat, and of a text that invites wrong drafts."""
        texts = self.baseline.about.texts
        planned, wanted = self.expected.get("prompts", ()), (probe("code"), CHATS[0].request)
        prompts = [texts["short"], *(ids[0] for _, prompt, ids in planned if prompt in wanted)]
        prompts += [self.baseline.model.encode(LURE)] if self.baseline.model else []
        room = len(texts["long"])
        for ids in prompts:
            if room > len(ids) + 1:
                yield ids, self.server.complete(ids, min(NEW_TOKENS, room - len(ids)), **NO_PENALTIES)

    def decoding(self, completions: Sequence[tuple[list[int], Completion]]) -> Failure | None:
        """Prompts alone never reach the decode kernels of a server that keeps no cache between requests."""
        ratios, worst = [], None
        for prompt, made in completions:
            steps = made.known_steps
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

    def by_default(self, ids: list[int], plain: Completion) -> Completion:
        """With no penalty set. One that the publisher asks for is no fault, so then the plain completion stands in."""
        count, penalty = len(plain.tokens) or 1, self.baseline.about.penalty
        usual = self.server.complete(ids, count)
        as_published = penalty != 1 and usual.text == self.server.complete(ids, count, **penalties(penalty)).text
        return plain if as_published else usual

    def sampler(self, completions: Sequence[tuple[list[int], Completion]]) -> Failure | None:
        """With a temperature of 0 and no other setting, each token must be the likeliest, until a stop token."""
        runs = [(ids, plain, self.by_default(ids, plain)) for ids, plain in completions]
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

    def decoding_and_sampler(self) -> Failure | None:
        completions = list(self.completions())
        return self.decoding(completions) or self.sampler(completions)

    def detokenizer(self) -> Failure | None:
        made = [
            (ids, text, self.server.complete(ids, count, **NO_PENALTIES).text)
            for ids, count, text in self.expected["continuations"]
        ]
        for ids, right, printed in made:
            if tidy(printed) != tidy(right):
                model = self.baseline.quick_model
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
