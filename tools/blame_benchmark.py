"""Makes text under every applicable fault on the reference back end, and has `blame` judge it on the cpu back end.

    python tools/blame_benchmark.py [MODEL ...]

It prints Markdown: how many verdicts were right on each model, by default the specimens, and each one that was not.
`make benchmarks` holds the specimens to their recorded verdicts, in tests/verdicts/blame.json.
"""

import sys
from collections import Counter
from dataclasses import replace

from torch import Tensor
from tqdm import tqdm

import workbench as wb
from workbench.faults.fault import FaultSpec
from workbench.kernels.quantized import DECODABLE, QuantizedTensor
from workbench.kernels.reference import Backend, Matrix
from workbench.model import Model

SPECIMENS = ["specimen:gemma2", "specimen:gemma3", "specimen:gemma4"]
RIGHT, WRONG = "right", "a wrong fault"
OUTCOMES = (RIGHT, "ambiguous", "undecided", "unknown", "healthy", WRONG)
NEW_TOKENS = 40
PROMPTS = [
    ("Everyone", False),
    ("In 1948 the General Assembly didn't meet until 10 December, when", False),
    ("No one shall be held in slavery", True),
    ("Say hello.", True),
]
HEALTHY_PROMPTS = [
    [(text, False) for text in pair] for pair in [("The", "Article 12"), ("for i in", "Men and women of")]
]


class Unpacked(Backend):
    """The reference back end, but each matrix is dequantized once and not for every token."""

    tuned = DECODABLE

    def pack(self, tensor: QuantizedTensor) -> Tensor:
        return self.floats(tensor)

    def linear(self, x: Tensor, *matrices: Matrix) -> list[Tensor]:
        return [x @ matrix.packed.T for matrix in matrices]


def samples_from(engine: Model, prompts: list[tuple[str, bool]]) -> list[dict]:
    made = engine.generate_many([engine.encode(*prompt) for prompt in prompts], NEW_TOKENS)
    return [
        {"prompt": prompt, "chat": chat, "output": generation.text, "finish_reason": generation.stop_reason}
        for (prompt, chat), generation in zip(prompts, made, strict=True)
    ]


def outcome(model: Model, samples: list[dict], truth: str | None) -> str:
    """Returns RIGHT only for a verdict that names the true fault and no other, or that passes a healthy engine."""
    result = wb.blame(model, samples)
    if result.verdict == "fault":
        return RIGHT if [FaultSpec.parse(name).fault for name in result.faults] == [truth] else WRONG
    if result.undecided:
        return "undecided"
    return RIGHT if result.verdict == "healthy" and truth is None else result.verdict


def outcomes(source: str) -> dict[str, str]:
    """The outcome of each healthy run, as "healthy 1" and so on, and of each fault that changes the text."""
    model = wb.load(source, "cpu")
    engine = replace(model, backend=Unpacked(model.backend.device, model.backend.threads))
    runs = [samples_from(engine, prompts) for prompts in [PROMPTS, *HEALTHY_PROMPTS]]
    found = {f"healthy {n}": outcome(model, samples, None) for n, samples in enumerate(runs, 1)}
    for name in tqdm([name for name, fault in wb.FAULTS.items() if not fault.why_not(model.parts)], source):
        samples = samples_from(engine.with_fault(name), PROMPTS)
        if samples != runs[0]:
            found[name] = outcome(model, samples, name)
    return found


def main(sources: list[str]) -> None:
    columns = ["Model", "Healthy engines passed", "Faults that changed the text", *(f"… {kind}" for kind in OUTCOMES)]
    rows, missed = [columns, ["---"] * len(columns)], []
    for source in sources:
        found = outcomes(source)
        healthy = [kind for case, kind in found.items() if case not in wb.FAULTS]
        counts = Counter(kind for case, kind in found.items() if case in wb.FAULTS)
        passed = f"{healthy.count(RIGHT)} of {len(healthy)}"
        rows.append([source, passed, str(counts.total()), *(str(counts[kind]) for kind in OUTCOMES)])
        missed += [f"- {source}, `{case}`: {kind}" for case, kind in found.items() if kind != RIGHT]
    print(*(f"| {' | '.join(row)} |" for row in rows), "", *missed, sep="\n")


if __name__ == "__main__":
    main(sys.argv[1:] or SPECIMENS)
