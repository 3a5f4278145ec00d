"""Measures the judge, with no model, on languages and outputs that its weights were not fitted on.

    python data/judge_trial.py PART FOLDER OUTPUTS...

PART is development or test. FOLDER is as for train_judge.py, and OUTPUTS are that part's, from judge_outputs.py.
"""

import json
import random
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import regex
from judge_texts import texts  # type: ignore[import-not-found]

import workbench as wb

PASSAGES = 20  # of each kind of text in each language
SHORTEST, LONGEST = 40, 1000  # characters
FEWEST_TOKENS = 8  # an output that stops sooner is counted apart


def passages(found: dict[str, dict[str, list[str]]]) -> Iterator[tuple[str, str]]:
    """Each begins a line, and is cut off anywhere."""
    draw = random.Random(0)
    for kind, languages in sorted(found.items()):
        for text in map("\n".join, languages.values()):
            starts = [0, *(match.end() for match in regex.finditer("\n", text[:-SHORTEST]))]
            for start in draw.sample(starts, min(PASSAGES, len(starts))):
                yield f"real: {kind}", text[start : start + int(SHORTEST * (LONGEST / SHORTEST) ** draw.random())]


def outputs(path: Path) -> Iterator[tuple[str, str]]:
    for row in map(json.loads, path.read_text().splitlines()):
        if len(row["ids"]) < FEWEST_TOKENS:
            yield f"stopped at once: {'with a fault' if row['fault'] else 'sound'}", row["output"]
        elif not row["fault"]:
            yield f"sound model: {'in a loop' if row['broken'] else 'the rest'}", row["output"]
        elif row["broken"]:
            yield from ((f"broken: {kind}", row["output"]) for kind in ("all", row["fault"]))
        else:
            yield "with a fault, but not broken", row["output"]


def main(part: str, folder: str, *paths: str) -> None:
    verdicts = defaultdict(list)
    for kind, text in [*passages(texts(Path(folder), part)), *(each for path in paths for each in outputs(Path(path)))]:
        verdicts[kind].append(wb.judge(text).gibberish)
    for kind, flags in sorted(verdicts.items()):
        print(f"{kind}: {sum(flags)} of {len(flags)} called gibberish ({sum(flags) / len(flags):.2%})")


if __name__ == "__main__":
    main(*sys.argv[1:])
