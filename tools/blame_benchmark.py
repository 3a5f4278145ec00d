"""Makes text under every applicable fault on the reference back end, and has `blame` judge it on the cpu back end.

    python tools/blame_benchmark.py specimen:gemma2 specimen:gemma3 smol-Q8_0.gguf

It prints the confusion matrix as Markdown, without its empty cells: each true fault, and what was ranked first.
"""

import sys
from collections import Counter, defaultdict
from dataclasses import replace

from torch import Tensor

import workbench as wb
from workbench.engine.model import Model
from workbench.kernels.quantized import DECODABLE, QuantizedTensor
from workbench.kernels.reference import Backend, Matrix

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


def outcome(model: Model, samples: list[dict], truth: str) -> str:
    result = wb.blame(model, samples)
    first = " + ".join(name.partition(":")[0] for name in result.ranking[0]["hypothesis"].split(" + "))
    return f"{'itself' if first == truth else first} ({result.verdict})"


def main(sources: list[str]) -> None:
    rows: dict[str, dict[str, str]] = defaultdict(dict)
    for source in sources:
        model = wb.load(source, "cpu")
        engine = replace(model, backend=Unpacked(model.backend.device, model.backend.threads))
        runs = [samples_from(engine, prompts) for prompts in [PROMPTS, *HEALTHY_PROMPTS]]
        rows["healthy"][source] = ", ".join(
            f"{n} × {k}" for k, n in Counter(outcome(model, s, "healthy") for s in runs).items()
        )
        for name in [name for name, fault in wb.FAULTS.items() if not fault.why_not(model.parts)]:
            samples = samples_from(engine.with_fault(name), PROMPTS)
            rows[name][source] = "same text" if samples == runs[0] else outcome(model, samples, name)
            print(source, name, rows[name][source], file=sys.stderr)
    print("| True fault |", " | ".join(sources), "|\n" + "|---" * (1 + len(sources)) + "|")
    for name, row in rows.items():
        print(f"| `{name}` |", " | ".join(row.get(source, "") for source in sources), "|")
    changed = [cell for name, row in rows.items() for cell in row.values() if name != "healthy" and cell != "same text"]
    print(f"\nRanked first: {sum(cell.startswith('itself') for cell in changed)} of {len(changed)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
