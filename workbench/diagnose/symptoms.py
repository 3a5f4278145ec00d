"""What a fault does to a model's text, beside the correct text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from workbench.diagnose.judge.judge import Judgement, judge
from workbench.diagnose.scripts import script_shares
from workbench.display.colours import FAINT
from workbench.display.document import Columns, Part, Passage, Row, Span, Table
from workbench.engine.model import Model
from workbench.faults.fault import NotApplicable
from workbench.result import Result, result

CORRECT = "correct"


@dataclass(frozen=True, eq=False)
class Outputs:
    """One model's continuations of the prompts."""

    judgements: list[Judgement]
    stopped: list[bool]
    entropy: np.ndarray  # of the next-token distribution at each step, in nats, for the prompts one after another

    @property
    def gibberish(self) -> int:
        return sum(judgement.gibberish for judgement in self.judgements)

    @property
    def scripts(self) -> dict[str, float]:
        return script_shares(" ".join(judgement.text for judgement in self.judgements))


@result
class Symptoms(Result):
    prompts: list[str]
    outputs: dict[str, Outputs]  # by fault, after the correct model's
    inapplicable: list[str]
    _vocabulary: int

    @property
    def correct(self) -> Outputs:
        return self.outputs[CORRECT]

    @property
    def summary(self) -> str:
        counts = [
            f"{outputs.gibberish} of {len(self.prompts)} with {'a correct engine' if name == CORRECT else name}"
            for name, outputs in self.outputs.items()
        ]
        return f"Continuations that are gibberish: {'; '.join(counts)}"

    def plot(self) -> Any:
        from workbench.display.text_plots import scripts_and_entropy

        measures = {name: (outputs.scripts, outputs.entropy) for name, outputs in self.outputs.items()}
        return scripts_and_entropy(measures, np.log(self._vocabulary))

    def only(self, *faults: str) -> "Symptoms":
        kept = {name: outputs for name, outputs in self.outputs.items() if name in (CORRECT, *faults)}
        return Symptoms(self.prompts, kept, [], self._vocabulary)

    def _rows(self) -> Sequence[Row]:
        return [
            {"engine": name, "gibberish": f"{outputs.gibberish} of {len(self.prompts)}",
             "scripts": len(outputs.scripts), "mean entropy": float(outputs.entropy.mean())}
            for name, outputs in self.outputs.items()
        ]  # fmt: skip

    def _passage(self, name: str, index: int) -> Passage:
        judgement = self.outputs[name].judgements[index]
        end = [Span(" [stop]", FAINT)] if self.outputs[name].stopped[index] else []
        return Passage(
            f"{name} · {judgement._headline}", [Span(self.prompts[index], FAINT), *judgement.coloured(), *end]
        )

    def _parts(self) -> Sequence[Part]:
        pairs = [
            Columns([self._passage(name, index) for name in dict.fromkeys([CORRECT, fault])])
            for fault in list(self.outputs)[1:] or [CORRECT]
            for index in range(len(self.prompts))
        ]
        return [*pairs, Table("Verdicts", self._rows() if len(self.outputs) > 2 else []), *self.inapplicable]


def observe(model: Model, correct: Model, prompts: Sequence[str], max_tokens: int, chat: bool) -> Outputs:
    generations = model.generate_many(prompts, max_tokens, chat=chat, reasoning_format="none")
    entropies = []
    for generation in generations:
        states = model.states(generation.prompt_ids + generation.ids[:-1])[len(generation.prompt_ids) - 1 :]
        logprobs = model.decoder.logits(states).log_softmax(-1)
        entropies.append(-(logprobs.exp() * logprobs).sum(-1).cpu().numpy())
    judgements = [judge(each.text, prompt, correct) for each, prompt in zip(generations, prompts, strict=True)]
    return Outputs(judgements, [each.stop_reason == "stop" for each in generations], np.concatenate(entropies))


def symptoms(
    model: Model, prompts: Sequence[str], faults: Sequence[str], max_tokens: int = 64, chat: bool = False
) -> Symptoms:
    """Greedy continuations by the correct model and under each fault, and the judge's verdict on each."""
    outputs, inapplicable = {CORRECT: observe(model, model, prompts, max_tokens, chat)}, []
    for fault in faults:
        try:
            outputs[fault] = observe(model.with_fault(fault), model, prompts, max_tokens, chat)
        except NotApplicable as reason:
            inapplicable.append(str(reason))
    return Symptoms(list(prompts), outputs, inapplicable, model.config.vocab_size)
