"""Reads the little that `tiny` needs of a model, from disk or from the Hub: never its weights."""

import json
from collections.abc import Callable, Iterator
from fnmatch import fnmatch
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub

from workbench.arguments import as_path
from workbench.errors import WorkbenchError, explained
from workbench.files.container import SPLIT_NAME, naming
from workbench.files.header import CutOff, Header, parse_header
from workbench.files.hub import choose, hub_errors, listed, unreachable
from workbench.files.source import OnHub, Source, locate, read_text

STEP = 1 << 20  # bytes that are read at a time, and so the most that is read past a header
# What an engine reads beside the settings and the weights. A tokenizer's own code is copied, and not run.
BESIDE = (
    "tokenizer*", "tokenization_*.py", "*.tiktoken", "tiktoken.model", "spiece.model", "tekken.json", "vocab.*",
    "merges.txt", "added_tokens.json", "special_tokens_map.json", "chat_template.*", "generation_config.json",
    "*processor_config.json",
)  # fmt: skip
Read = Callable[[int, int], bytes]  # from a start, so many bytes, or fewer at the end


class Part(NamedTuple):
    """A GGUF, or one file of a split."""

    path: Path
    header: Header
    read: Read


def find_config(source: Source) -> Path | None:
    """Returns a checkpoint's config.json, or None if the source is no checkpoint."""
    if isinstance(source, str) and source.startswith("hf:"):
        repo, _, revision = source.removeprefix("hf:").partition("@")
        with hub_errors(repo):
            folder = hub.snapshot_download(repo, revision=revision or None, allow_patterns=["config.json", *BESIDE])
        if not Path(folder, "config.json").exists():
            raise WorkbenchError(f"The repository {repo} has no config.json. If it holds GGUFs, give {repo}:QUANT.")
        return Path(folder, "config.json")
    path = as_path(source)
    with explained(f"read {path}"):
        if path.is_dir() and not any(path.glob("*.gguf")):
            return path / "config.json"
        return next((each for each in (path / "config.json", path) if each.suffix == ".json" and each.is_file()), None)


def read_config(path: Path) -> dict[str, Any]:
    try:
        config = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise WorkbenchError(f"{path} is not JSON: {error}.") from None
    if not isinstance(config, dict) or not isinstance(config.get("model_type"), str):
        raise WorkbenchError(f"{path} names no model_type, so it is not the config.json of a checkpoint.")
    return config


def files_beside(config: Path) -> list[Path]:
    wanted = (path for path in config.parent.iterdir() if any(fnmatch(path.name, pattern) for pattern in BESIDE))
    return sorted(filter(Path.is_file, wanted))


def read_file(path: Path, start: int, size: int) -> bytes:
    with explained(f"read {path}"), path.open("rb") as stream:
        stream.seek(start)
        return stream.read(size)


def read_hub(model: OnHub, name: str, start: int, size: int) -> bytes:
    url = hub.hf_hub_url(model.repo, name, revision=model.revision)
    headers = hub.utils.build_hf_headers() | {"Range": f"bytes={start}-{start + size - 1}"}
    with hub.get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=60) as response:
        if response.status_code == 416:  # the range starts past the end
            return b""
        if response.status_code == 200:
            raise WorkbenchError(f"The server would send all of {name}. Download its start, and give that file.")
        response.read()
        hub.utils.hf_raise_for_status(response)
        return response.content


def part_of(path: Path, read: Read) -> Part:
    """A header does not say how long it is, so more is read until it parses."""
    data = b""
    while True:
        data += (more := read(len(data), STEP))
        with naming(path):
            try:
                return Part(path, parse_header(data), read)
            except CutOff:
                if len(more) < STEP:
                    raise


def local_parts(path: Path) -> Iterator[Part]:
    given = part_of(path, partial(read_file, path))
    count, name = given.header.metadata.get("split.count"), SPLIT_NAME.fullmatch(path.name)
    if not isinstance(count, int) or count < 2:
        yield given
        return
    for number in range(1, count + 1):
        sibling = path.with_name(f"{name['stem']}-{number:05}-of-{count:05}{name['suffix']}") if name else None
        if not (sibling and sibling.exists()):
            raise WorkbenchError(
                f"{path} is one of {count} parts, each of which lists its own tensors. Put the start of every part "
                f"beside it, as NAME-{number:05}-of-{count:05}.gguf and so on, or give owner/repo:QUANT on the Hub."
            )
        yield part_of(sibling, partial(read_file, sibling))


def read_parts(source: Source) -> list[Part]:
    if isinstance(model := locate(source), Path):
        return list(local_parts(model))
    with hub_errors(model.repo):
        try:
            names = choose(model.repo, listed(model.repo, model.revision), model.quant, model.file)
            return [part_of(Path(name), partial(read_hub, model, name)) for name in names]
        except (WorkbenchError, hub.errors.HfHubHTTPError, hub.errors.HFValidationError):
            raise
        except Exception as error:  # offline, or a transport error of whichever HTTP client it uses
            raise unreachable(model.repo) from error
