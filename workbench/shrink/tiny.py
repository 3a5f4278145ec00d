"""`tiny`: writes a stand-in in its source's format, and nowhere that something else would be lost."""

import importlib.util
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from workbench.arguments import PathLike, as_path, public
from workbench.errors import WorkbenchError, explained
from workbench.output import Kind, draft_beside, output_path, same_file, starts_with
from workbench.shrink.gguf_file import MARK, write_file
from workbench.shrink.sources import files_beside, find_config, read_config, read_parts
from workbench.shrink.stand_in import VERSION, StandIn

TINY_GGUF = Kind("a GGUF that `tiny` wrote", starts_with(b"GGUF.{,200}" + MARK.encode()))
RECORD = "tiny.json"  # in a checkpoint's folder: what was changed, and which files were written


@public
def tiny(source: PathLike, out: PathLike) -> StandIn:
    """Writes a random model of under 200 MB with the source's architecture, on which to check an engine.

    `source` is a config.json, its folder or hf:owner/repo, and `out` is then a checkpoint's folder. Or it is a GGUF, on
    disk or on the Hub, of which the header is enough, and `out` is a GGUF. The result lists what was shrunk.
    """
    name, path = os.fspath(source), as_path(out)
    if not (config := find_config(source)):
        output_path(path, TINY_GGUF, [source])
        made = write_file(read_parts(source), path)
        return StandIn(str(path), name, made.architecture, path.stat().st_size, made.shrunk, made.not_checked)
    published = read_config(config)
    if importlib.util.find_spec("transformers") is None:
        raise WorkbenchError("A checkpoint needs transformers. Install the extra: gguf-workbench[compare].")
    with new_folder(path, config) as folder:
        from workbench.shrink.checkpoint import write_checkpoint

        made = write_checkpoint(name, published, files_beside(config), folder)
        files = {each.name: each.stat().st_size for each in sorted(folder.iterdir())}
        record = {"version": VERSION, "files": list(files), "shrunk": made.shrunk, "not_checked": made.not_checked}
        (folder / RECORD).write_text(json.dumps(record, indent=1) + "\n", "utf-8")
    return StandIn(str(path), name, made.architecture, sum(files.values()), made.shrunk, made.not_checked)


def strangers_in(folder: Path) -> list[str]:
    """Returns what the folder holds that `tiny` did not write."""
    own = []
    with suppress(OSError, ValueError, KeyError, TypeError):
        own = [RECORD, *json.loads((folder / RECORD).read_bytes())["files"]]
    return sorted(each.name for each in folder.iterdir() if each.name not in own or each.is_dir())


@contextmanager
def new_folder(path: Path, config: Path) -> Iterator[Path]:
    """A folder whose files appear at `path` once all are complete, in place of an earlier stand-in's."""
    with explained(f"write {path}"):
        target = Path(os.path.realpath(path))
        if same_file(path, config.parent):
            raise WorkbenchError(f"{path} is an input, and would be lost. Give another path for the output.")
        if path.is_file() or path.suffix.lower() == ".gguf":
            raise WorkbenchError(f"A checkpoint's stand-in is a checkpoint, so {path} must be a folder, new or empty.")
        if path.exists() and (strangers := strangers_in(path)):
            raise WorkbenchError(f"{path} holds {strangers[0]}, which `tiny` did not write. Give a new folder.")
        with draft_beside(target) as draft:
            draft.mkdir()
            yield draft
            if not target.exists():
                draft.rename(target)
                return
            for earlier in target.iterdir():  # the folder itself stays, since it may be a mount or the current one
                earlier.unlink()
            for file in sorted(draft.iterdir(), key=lambda file: file.name != RECORD):
                shutil.move(file, target)
