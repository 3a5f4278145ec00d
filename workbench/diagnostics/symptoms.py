"""What a fault does to a model's text, beside the correct text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from workbench.arguments import public
from workbench.diagnostics.judge.judge import Judgement, judge
from workbench.diagnostics.judge.scripts import script_shares
from workbench.display.colours import FAINT
from workbench.display.document import Columns, Part, Passage, Row, Span, Table
from workbench.engine.generation import Generation
from workbench.faults.catalogue import faults_named
from workbench.faults.fault import NotApplicable
from workbench.model import Model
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
             "scripts in all its texts": len(outputs.scripts), "mean entropy": float(outputs.entropy.mean())}
            for name, outputs in self.outputs.items()
        ]  # fmt: skip

    def _passage(self, name: str, index: int) -> Passage:
        judgement = self.outputs[name].judgements[index]
        end = [Span(" [stop]", FAINT)] if self.outputs[name].stopped[index] else []
        spans = [Span(self.prompts[index], FAINT), *judgement.coloured(), *end]
        return Passage(f"{name} · {judgement._headline}", spans)

    def _parts(self) -> Sequence[Part]:
        parts = list[Part]()
        for name in list(self.outputs)[1:] or [CORRECT]:
            parts += [f"The fault {name}: {fault.mistake}" for fault in faults_named([name])]
            for index in range(len(self.prompts)):
                parts.append(Columns([self._passage(each, index) for each in dict.fromkeys([CORRECT, name])]))
        return [*parts, Table("Verdicts", self._rows() if len(self.outputs) > 2 else []), *self.inapplicable]


def entropy(model: Model, output: Generation) -> np.ndarray:
    """Returns the entropy of the next-token distribution at each step of a generation, in nats."""
    logits = model.run([[output.prompt_ids + output.ids[:-1]]])[len(output.prompt_ids) - 1 :]
    return torch.special.entr(logits.softmax(-1)).sum(-1).numpy()


def side_by_side(rows: Iterable[Mapping[str, Any]], vocab_size: int) -> Symptoms:
    """Shows each engine's text beside that of the first, which is named "correct", with its letters coloured by script.

    A row has an "engine", a "prompt", the "output" of `generate`, the "verdict" of `judge`, and each step's "entropy".
    """
    engines: dict[str, list[Mapping[str, Any]]] = {}
    for row in rows:
        engines.setdefault(row["engine"], []).append(row)
    outputs = {}
    for name, own in engines.items():
        stopped = [row["output"].stop_reason == "stop" for row in own]
        outputs[name] = Outputs([row["verdict"] for row in own], stopped, np.hstack([row["entropy"] for row in own]))
    return Symptoms([row["prompt"] for row in next(iter(engines.values()))], outputs, [], vocab_size)


@public
def symptoms(
    model: Model, prompts: Sequence[str], faults: Sequence[str], max_tokens: int = 64, chat: bool = False
) -> Symptoms:
    """Continues each prompt with the correct engine and with each fault, and shows the texts side by side."""
    engines, inapplicable, rows = {CORRECT: model}, [], []
    for fault in faults:
        try:
            engines[fault] = model.with_fault(fault)
        except NotApplicable as reason:
            inapplicable.append(str(reason))
    for name, engine in engines.items():
        outputs = engine.generate_many(prompts, max_tokens, chat=chat, reasoning_format="none")
        for prompt, output in zip(prompts, outputs, strict=True):
            verdict, steps = judge(output.text, prompt, model), entropy(engine, output)
            rows.append({"engine": name, "prompt": prompt, "output": output, "verdict": verdict, "entropy": steps})
    return replace(side_by_side(rows, model.config.vocab_size), inapplicable=inapplicable)
