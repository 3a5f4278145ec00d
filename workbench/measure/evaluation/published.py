"""The figures that were published with the fix for the norm fault. They are marks, never a baseline."""

import re
from typing import NamedTuple

from workbench.files.container import GGUFFile

CREDIT = "vllm-project/vllm#31464"
# A file may be named for its publisher and its quantization. Anything more makes it another model, such as a fine-tune.
NAME = r"(?:google-)?{}(?:-(?:gguf|ud|b?f16|f32|i?q\d(?:-(?:\d|k|[sml]|xl|xxs|xs|nl))*))*"


class Mark(NamedTuple):
    model: str
    task: str
    correct: int
    total: int

    @property
    def value(self) -> float:
        return self.correct / self.total

    def __str__(self) -> str:
        return f"{self.task} {self.value:.1%} ({self.correct}/{self.total})"


MARKS = {
    "gemma-2-2b-it": [
        Mark("gemma-2-2b-it", "mmlu", 4, 10),
        Mark("gemma-2-2b-it", "humaneval", 69, 164),
        Mark("gemma-2-2b-it", "ifeval", 355, 541),
    ],
    "gemma-3-1b(?:-it)?": [Mark("gemma-3-1b", "humaneval", 44, 164)],
}


def marks_for(file: GGUFFile) -> list[Mark]:
    name = re.sub(r"[\W_]+", "-", str(file.metadata.get("general.name") or file.paths[0].stem).lower())
    return [mark for pattern, marks in MARKS.items() if re.fullmatch(NAME.format(pattern), name) for mark in marks]


def note_for(file: GGUFFile) -> str:
    if not (marks := marks_for(file)):
        return ""
    return (
        f"Published for {marks[0].model}: {', '.join(map(str, marks))} ({CREDIT}). "
        "Another engine made them, perhaps from other prompts, so no verdict rests on them."
    )
