"""GGUF files on the Hugging Face Hub. Cache, token, progress and offline mode are huggingface_hub's."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub import errors

from workbench.errors import WorkbenchError, explained

PART = re.compile(r"-\d{5}-of-\d{5}(?=\.gguf$)", re.IGNORECASE)
QUANT = re.compile(
    r"(?:^|[-_.])((?:UD-|i1-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3})*|B?FP?(?:16|32)|(?:MX|NV)FP4\w*|F8_E\dM\d))(?=[-_.])",
    re.IGNORECASE,
)
SIDECAR = re.compile("(?i:mmproj)|mtp-|eagle3-|dflash-|dspark-")  # a projector, or a draft model for speculation
PREFERRED = ("Q4_K_M", "Q8_0")  # where none is asked for, as in llama.cpp


def quant_of(name: str) -> str:
    """The quantization that a file's name gives, or the whole name if it gives none."""
    found = QUANT.findall(PurePosixPath(name).name)
    return found[-1].upper() if found else name


def is_model(name: str) -> bool:
    """A model that was quantized with an importance matrix may say so in its name; the matrix names no type."""
    base = PurePosixPath(name).name
    return not SIDECAR.search(base) and not ("imatrix" in base.lower() and not QUANT.search(base))


def tagged(models: Iterable[str], tag: str) -> list[str]:
    """Those of exactly this quantization or, failing that, those with the tag as a word of their name."""
    word = re.compile(rf"(?:^|[-./]){re.escape(tag)}[-.]", re.IGNORECASE)
    return [name for name in models if quant_of(name) == tag.upper()] or list(filter(word.search, models))


def choose(repo: str, names: list[str], quant: str | None, file: str | None) -> list[str]:
    """The files of the one model that is asked for: several, if it is split."""
    models: dict[str, list[str]] = {}
    for name in sorted(names):
        if name.lower().endswith(".gguf") and (name == file or is_model(name)):
            models.setdefault(PART.sub("", name), []).append(name)
    if not models:
        raise WorkbenchError(f"The repository {repo} holds no GGUF model. Look for one whose name ends in -GGUF.")
    if file:
        matches = [model for model in models if model == PART.sub("", file)]
    elif quant:
        matches = tagged(models, quant)
    else:
        matches = next(filter(None, (tagged(models, tag) for tag in PREFERRED)), list(models))
    if len(matches) == 1:
        return models[matches[0]]
    if matches and quant:
        offer = ", ".join(f"{repo}/{models[model][0]}" for model in matches)
        raise WorkbenchError(f"{repo}:{quant} is ambiguous. Name one file: {offer}.")
    problem = f"{repo} has no {file or quant}" if file or quant else f"{repo} holds several models; add :QUANT"
    raise WorkbenchError(f"{problem}. On offer: {', '.join(sorted({quant_of(model) for model in models}))}.")


@contextmanager
def hub_errors(repo: str) -> Iterator[None]:
    with explained(f"download from {repo}"):
        try:
            yield
        except errors.GatedRepoError as error:
            raise WorkbenchError(
                f"The repository {repo} is gated. Accept its terms at huggingface.co/{repo}, then run `hf auth login`."
            ) from error
        except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
            raise WorkbenchError(
                f"No such file, and the repository {repo} was not found on the Hub. "
                "Check the name; if it is private, run `hf auth login`."
            ) from error
        except errors.RevisionNotFoundError as error:
            raise WorkbenchError(f"The repository {repo} has no such branch, tag or commit.") from error
        except errors.LocalEntryNotFoundError as error:
            raise unreachable(repo) from error


def unreachable(repo: str) -> WorkbenchError:
    why = "HF_HUB_OFFLINE is set" if hub.constants.HF_HUB_OFFLINE else "the Hub cannot be reached"
    return WorkbenchError(f"No such file here or in the cache of {repo}, and {why}. Go online, or give a path.")


def cached_files(repo: str, revision: str | None) -> dict[str, Path]:
    """Of that revision; or of the main branch, and failing that the newest that is no other branch's or tag's."""
    cache = Path(hub.constants.HF_HUB_CACHE)
    repos = hub.scan_cache_dir(cache).repos if cache.is_dir() else ()
    snapshots = [snapshot for each in repos if each.repo_id == repo for snapshot in each.revisions]
    wanted = revision or hub.constants.DEFAULT_REVISION
    return {
        file.file_path.relative_to(snapshot.snapshot_path).as_posix(): file.file_path
        for snapshot in sorted(snapshots, key=lambda snapshot: (wanted in snapshot.refs, snapshot.last_modified))
        if wanted in snapshot.refs or (snapshot.commit_hash.startswith(revision) if revision else not snapshot.refs)
        for file in snapshot.files
    }


def listed(repo: str, revision: str | None) -> list[str]:
    return [sibling.rfilename for sibling in hub.model_info(repo, revision=revision, timeout=20).siblings or []]


def download(repo: str, revision: str | None, quant: str | None, file: str | None) -> Path:
    with hub_errors(repo):
        try:
            names = listed(repo, revision)
        except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
            raise
        except Exception as error:  # offline, a server error, or a transport error of whichever HTTP client it uses
            cached = cached_files(repo, revision)
            try:
                return cached[choose(repo, list(cached), quant, file)[0]]
            except WorkbenchError:
                if isinstance(error, errors.HfHubHTTPError):
                    status = error.response.status_code
                    raise WorkbenchError(f"The Hub answered HTTP {status} for {repo}. Try again later.") from error
                raise unreachable(repo) from error
        first, *_ = [hub.hf_hub_download(repo, name, revision=revision) for name in choose(repo, names, quant, file)]
        return Path(first)
