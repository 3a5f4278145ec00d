"""Data sets from a folder, in the form that their authors published, in place of the Hub's copies."""

import csv
import gzip
import io
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

from datasets import Dataset, DatasetDict

from workbench.errors import WorkbenchError, explained
from workbench.files.source import decode_text
from workbench.measure.evaluation.journal import parse

LETTERS = ("A", "B", "C", "D")
# By the Hub's name: the split, the names that the file goes by, and the fields of each line.
JSON_LINES = {
    "openai/openai_humaneval": ("test", ("HumanEval.jsonl.gz", "HumanEval.jsonl"), {"prompt", "test", "entry_point"}),
    "google/IFEval": (
        "train",
        ("input_data.jsonl", "ifeval_input_data.jsonl"),
        {"key", "prompt", "instruction_id_list", "kwargs"},
    ),
}
MMLU = "cais/mmlu"
MMLU_ARCHIVES = ("mmlu.tar.gz", "mmlu.tar", "data.tar")
FILE_FORMATS = ("json", "csv", "parquet", "text")  # a task that names one of these names its own files too


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        with explained(f"read {path}"):
            yield
    except (EOFError, zlib.error, tarfile.TarError, csv.Error) as error:
        raise WorkbenchError(f"Cannot read {path}: it is damaged or cut off. Download it again.") from error


def read_json_lines(path: Path, fields: set[str]) -> list[dict[str, Any]]:
    with reading(path):
        text = decode_text(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())
    rows = {number: parse(line) for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    for number, row in rows.items():
        if not isinstance(row, dict) or fields - row.keys():
            raise WorkbenchError(f"{path}, line {number}: expected a JSON object with {', '.join(sorted(fields))}.")
    if not rows:
        raise WorkbenchError(f"{path} has no items. Download it again.")
    return list(rows.values())


def read_questions(name: str, data: bytes, subject: str) -> list[dict[str, Any]]:
    questions, rows = [], csv.reader(io.StringIO(decode_text(data)))
    for row in rows:
        if not "".join(row).strip():
            continue
        if len(row) != 6 or row[5].strip() not in LETTERS:
            raise WorkbenchError(
                f"{name}, line {rows.line_num}: expected a question, four choices and a letter, A to D."
            )
        answer = LETTERS.index(row[5].strip())
        questions.append({"question": row[0], "subject": subject, "choices": row[1:5], "answer": answer})
    return questions


class DataFolder:
    def __init__(self, path: Path) -> None:
        if not path.is_dir():
            raise WorkbenchError(f"{path} is not a folder. Give the folder that holds the data sets' files.")
        self.path = path

    def find(self, *names: str) -> Path | None:
        """In the folder, or up to two levels below it."""
        patterns = (depth + name for depth in ("", "*/", "*/*/") for name in names)
        return next((path for pattern in patterns for path in sorted(self.path.glob(pattern))), None)

    def missing(self, what: str) -> WorkbenchError:
        return WorkbenchError(f"{self.path} has no {what}. Put it there, or leave the data folder out to use the Hub.")

    def localize(self, config: dict[str, Any]) -> dict[str, Any]:
        """A task's config, changed to take its data from this folder."""
        if path := getattr(config.get("class"), "DATASET_PATH", None):  # a task in Python may ignore its config
            return config | {"class": type("Local", (config["class"],), {"DATASET_PATH": self.copy_of(path)})}
        path, name = config.get("dataset_path"), config.get("dataset_name")
        if path is None or path in FILE_FORMATS or config.get("custom_dataset"):
            return config
        if path in JSON_LINES and (file := self.find(*JSON_LINES[path][1])):
            split, _, fields = JSON_LINES[path]
            splits = DatasetDict({split: Dataset.from_list(read_json_lines(file, fields))})
        elif path == MMLU and name and (test := self.questions(name, "test")):
            splits = DatasetDict(test=Dataset.from_list(test), dev=Dataset.from_list(self.questions(name, "dev")))
        else:
            return config | {"dataset_path": self.copy_of(path, name)}
        return config | {"custom_dataset": lambda **_: splits}

    def copy_of(self, path: str, name: str | None = None) -> str:
        """The folder that holds a copy of a repository on the Hub."""
        if (copy := self.path / path).is_dir():
            return str(copy)
        if path == MMLU:
            raise self.missing(f"questions in test/{name}_test.csv, or in {' or '.join(MMLU_ARCHIVES)}")
        raise self.missing(JSON_LINES[path][1][0] if path in JSON_LINES else f"folder {path}, a copy of that data set")

    def questions(self, subject: str, split: str) -> list[dict[str, Any]]:
        name = f"{subject}_{split}.csv"
        file = self.find(f"{split}/{name}")
        with reading(file or Path(name)):
            data = file.read_bytes() if file else self.archived.get(name, b"")
            return read_questions(str(file or name), data, subject)

    @cached_property
    def archived(self) -> dict[str, bytes]:
        """MMLU's questions by file name, from its archive if there is one. Nothing is unpacked to the disk."""
        if not (path := self.find(*MMLU_ARCHIVES)):
            return {}
        with reading(path), tarfile.open(path) as archive:
            return {
                Path(member.name).name: stream.read()
                for member in archive
                if member.isfile() and member.name.endswith(("_test.csv", "_dev.csv"))
                if (stream := archive.extractfile(member))
            }
