"""The JSON Lines file of finished items, from which a run resumes. Several processes may share one."""

import codecs
import fcntl
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, BinaryIO

from workbench.errors import WorkbenchError, explained
from workbench.files.source import decode_text
from workbench.output import START, Kind
from workbench.result import plain

FORMAT, VERSION = "gguf-workbench-results", 1
OPENING = json.dumps({"format": FORMAT})[:-1].encode()  # of every line
WIDE = ("utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")  # the first one's mark begins with the third's


@dataclass(frozen=True)
class Item:
    id: str  # the harness's task and the document's index, such as mmlu_anatomy/3
    digest: str  # of its data, its prompt and its scoring
    prompt: str
    responses: list[Any]  # texts, or [log-likelihood, whether greedy] for each choice
    metrics: dict[str, Any]


Known = dict[tuple[str, str], Item]  # by id and digest


def parse(line: bytes | str) -> Any:
    try:
        return json.loads(line)
    except ValueError:
        return None


def is_torn(line: bytes) -> bool:
    """Whether this is the start of a record and no more. After a power cut, zeros may stand for the rest."""
    text = line.removeprefix(codecs.BOM_UTF8).rstrip(b"\0\r\n")
    return parse(line) is None and (text.startswith(OPENING) or OPENING.startswith(text))


def wide_encoding(data: bytes) -> str | None:
    """That of a file which an editor or PowerShell has saved again."""
    return next((name for name in WIDE if data.startswith("\ufeff".encode(name))), None)


def lines_of(data: bytes) -> list[bytes]:
    return (decode_text(data, "replace").encode() if wide_encoding(data) else data).split(b"\n")


def holds_results(path: Path) -> bool:
    """Zeros alone do not count: that is how a download starts, too."""
    with path.open("rb") as stream:
        first = next((line for line in lines_of(stream.read(START)) if line.strip()), b"")
    return FORMAT.encode() in first or (is_torn(first) and not first.startswith(b"\0"))


RESULTS = Kind("a results file", holds_results)


class Journal:
    """The items under one key: file hash, faults, task and settings."""

    def __init__(self, path: Path, key: Mapping[str, Any]) -> None:
        self.path, self.key = path, plain(key)

    @contextmanager
    def locked(self) -> Iterator[BinaryIO]:
        with explained(f"keep results in {self.path}"), self.path.open("a+b") as stream:
            fcntl.flock(stream, fcntl.LOCK_EX)
            yield stream

    def read(self) -> Known:
        with self.locked() as stream:
            stream.seek(0)
            lines = lines_of(stream.read())
        items = {}
        for number, line in enumerate(lines, 1):
            record = parse(line)
            if record is None and (is_torn(line) or not line.strip()):
                continue
            if not isinstance(record, dict) or record.get("format") != FORMAT:
                raise WorkbenchError(f"{self.path}, line {number}: this is not a result. Keep results in another file.")
            if record.get("version") != VERSION:
                raise WorkbenchError(
                    f"{self.path}, line {number}: its version is {record.get('version')}, and this workbench reads "
                    f"version {VERSION}. Upgrade it, or keep results in another file."
                )
            names = [field.name for field in fields(Item)]
            if all(record.get(name) == value for name, value in self.key.items()) and record.keys() >= set(names):
                items[record["id"], record["digest"]] = Item(*(record[name] for name in names))
        return items

    def append(self, item: Item) -> None:
        record = {"format": FORMAT, "version": VERSION, **self.key, **plain(item)}
        with self.locked() as stream:
            stream.seek(0)
            if wide := wide_encoding(stream.read(4)):
                stream.write(f"\n{json.dumps(record)}\n".encode(wide))
            else:
                end_last_line(stream)
                stream.write(f"{json.dumps(record)}\n".encode())


def end_last_line(stream: BinaryIO) -> None:
    """Removes the half line of a killed writer, or ends a whole one that an editor left open."""
    size = stream.seek(0, os.SEEK_END)
    stream.seek(max(0, size - 1))
    if stream.read(1) in (b"", b"\n"):
        return
    stream.seek(0)
    last = stream.read().rpartition(b"\n")[2]
    if is_torn(last):
        stream.truncate(size - len(last))
    else:
        stream.write(b"\n")
