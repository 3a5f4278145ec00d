"""From what a user types for a model or a text to what is on disk."""

import io
import json
import os
import re
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from workbench.arguments import PathLike, as_path
from workbench.errors import WorkbenchError, explained, unknown

Source = PathLike
DEFAULT_SOURCE = "specimen:gemma2"
HUB_PREFIX = r"(?:https?://)?(?:hf|huggingface)\.co/"
HUB_SOURCE = re.compile(
    rf"(?P<site>{HUB_PREFIX})?(?P<repo>\w[\w.-]*/[\w.-]+)"
    r"(?:(?:@|/(?:blob|resolve|tree)/)(?P<revision>[\w.%-]+))?"
    r"(?::(?P<quant>[\w.-]+)|/(?P<file>.+\.gguf))?(?(site)/?(?:\?.*)?)",
    re.IGNORECASE,
)


def packaged(name: str) -> Path:
    """A file or folder that is installed with the library, such as data/udhr."""
    return Path(str(files("workbench"))) / name


def decode_text(data: bytes, errors: str = "strict") -> str:
    """As UTF-8, or as the UTF-16 or UTF-32 that its first bytes announce, and with any line ending as a newline."""
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data), errors).read()


def read_text(path: PathLike, errors: str = "strict") -> str:
    with explained(f"read {path}"):
        return decode_text(as_path(path).read_bytes(), errors)


def read_passage(path: PathLike) -> str:
    """Returns a file's text without its last newline, as llama.cpp reads it."""
    return read_text(path).removesuffix("\n")


class OnHub(NamedTuple):
    repo: str
    revision: str | None
    quant: str | None
    file: str | None


def locate(source: Source) -> Path | OnHub:
    text = os.fspath(source)
    if text.startswith("specimen:"):
        specimens = {path.stem: path for path in sorted(packaged("data").glob("*.gguf"))}
        if (name := text.removeprefix("specimen:")) not in specimens:
            raise unknown("specimen", name, specimens)
        return specimens[name]
    path = as_path(text)
    with explained(f"read {path}"):
        if path.is_file():
            return path
        if path.exists():
            found = ", ".join(sorted(file.name for file in path.glob("*.gguf"))) or "none"
            kind = f"a folder (GGUF files in it: {found})" if path.is_dir() else "a pipe or a device"
            raise WorkbenchError(f"{path} is {kind}. Give the path of a GGUF file.")
        hub = HUB_SOURCE.fullmatch(source) if isinstance(source, str) else None
        # models/x.gguf, or a name under a folder that exists here, is a mistyped path and no repository.
        local = hub and (hub["repo"].lower().endswith(".gguf") or Path(path.parts[0]).exists())
        if hub and (hub["quant"] or hub["site"] or not local):
            revision, file = (hub[part] and unquote(hub[part]) for part in ("revision", "file"))
            return OnHub(hub["repo"], revision, hub["quant"], file)
    raise WorkbenchError(f"No such file: {path}. A source is a path, owner/repo:QUANT on the Hub, or specimen:gemma2.")


def resolve(source: Source) -> Path:
    if isinstance(found := locate(source), Path):
        return found
    from workbench.files.hub import download

    return download(*found)
