"""A few items in each benchmark's published form, written for these tests, and a model that says what it is told to."""

import csv
import json
from pathlib import Path

SHARED = Path(__file__).parents[3] / "shared" / "data"
QUESTIONS = {
    "anatomy": [
        ["Which organ pumps blood?", "Heart", "Liver", "Lung", "Skin", "A"],
        ["How many wings has a person?", "Two", "None", "Four", "NA", "B"],
        ['Where is the "funny bone",\nroughly?', "Knee", "Skull", "Elbow", "Toe", "C"],
        ["What do teeth do?", "See", "Hear", "Smell", "Chew", "D"],
        ["What covers the body?", "Skin", "Bone", "Blood", "Bile", "A"],
    ]
    + [[f"How many fingers have {n} hands?", str(5 * n), "1", "2", "3", "A"] for n in range(1, 6)],
}
PROBLEMS = [
    {
        "task_id": f"Sample/{name}",
        "prompt": f'def {name}(x):\n    """{story}"""\n',
        "entry_point": name,
        "canonical_solution": f"    return {expression}\n",
        "test": f"def check(candidate):\n    assert candidate(3) == {expected}\n",
    }
    for name, story, expression, expected in [("double", "Twice x.", "2 * x", 6), ("square", "x times x.", "x * x", 9)]
]
SENTENCES = {"relation": "less than", "num_sentences": 2}
INSTRUCTIONS = [
    {"key": key, "prompt": prompt, "instruction_id_list": list(rules), "kwargs": list(rules.values())}
    for key, (prompt, rules) in enumerate(
        [
            ("Describe rain without commas.", {"punctuation:no_comma": {}}),
            ("Mention a walrus.", {"keywords:existence": {"keywords": ["walrus"]}}),
            ("Greet me in one sentence.", {"length_constraints:number_sentences": SENTENCES}),
            ("Quote one sentence.", {"startend:quotation": {}, "length_constraints:number_sentences": SENTENCES}),
        ]
    )
]


def write_data(folder: Path, encoding: str = "utf-8", ending: str = "\n", gap: str = "") -> Path:
    for split in "test", "dev":
        (folder / "mmlu" / split).mkdir(parents=True)
        for subject, rows in QUESTIONS.items():
            with (folder / "mmlu" / split / f"{subject}_{split}.csv").open("w", -1, encoding, newline=ending) as stream:
                csv.writer(stream, lineterminator="\n" + gap).writerows(rows if split == "test" else rows[:-3:-1])
    for name, items in ("HumanEval.jsonl", PROBLEMS), ("input_data.jsonl", INSTRUCTIONS):
        (folder / name).write_text("".join(f"{json.dumps(item)}\n{gap}" for item in items), encoding, newline=ending)
    return folder


def script(monkeypatch, reply) -> None:
    """Every model now answers a request with reply(model, request)."""
    from workbench.measure.evaluation.adapter import Adapter

    for method in "loglikelihood", "loglikelihood_rolling", "generate_until":
        monkeypatch.setattr(Adapter, method, lambda self, asked: [reply(self.model, each) for each in asked])
