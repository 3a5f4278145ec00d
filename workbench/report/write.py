"""Runs the notebooks on a model, and writes the pages."""

import hashlib
import os
import platform
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from workbench.diagnostics.evidence import Inquiry, runs_here, sort_out
from workbench.diagnostics.inspect import inspect
from workbench.display.html_export import page_html
from workbench.errors import Unsupported, WorkbenchError, unknown
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.source import Source
from workbench.report.folder import ReportFolder, held
from workbench.report.notebooks import EVIDENCE, NOTEBOOKS, USUAL, share_out
from workbench.report.page import Page, open_notebook, run_notebook
from workbench.report.paths import PATH_PARAMETERS, redactor
from workbench.report.verdict import Report
from workbench.result import Outcome, Skipped
from workbench.runners.llama_cpp.llama_cpp import LlamaCpp

LIBRARIES = ("gguf-workbench", "torch", "gguf", "numpy")
UNFINISHED = "The run that began this report has not finished."
UNLOADED = "Not run, because the file does not load."
Given = Mapping[str, Mapping[str, Any]]  # each notebook's parameters


def blank_report(index: Path, source: str) -> Report:
    versions = {name: version(name) for name in LIBRARIES} | {"Python": platform.python_version()}
    made = f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC, on {platform.system()} {platform.machine()}"
    return Report(Path(source).name or source, [], index, versions, made)


def about_bytes(report: Report, source: str) -> Report:
    """Adds what can be said of a file that is no GGUF."""
    if os.path.isfile(source):  # noqa: PTH113 (Path.is_file raises on a long name)
        with suppress(OSError), Path(source).open("rb") as stream:
            return replace(report, sha256=hashlib.file_digest(stream, "sha256").hexdigest(), size=stream.tell())
    return report


def about_model(report: Report, file: GGUFFile, source: str) -> Report:
    held = inspect(file.paths[0])
    name, local = file.metadata.get("general.name"), Path(os.path.expanduser(source)).exists()  # noqa: PTH111
    return replace(
        report, file=file.name, size=file.size, sha256=file.sha256(), model=name[:100] if isinstance(name, str) else "",
        architecture=held.architecture[:100], parameters=held.parameters, quantization=held.quantization,
        problem="" if held.unsupported else held.problem or "", _source="" if local else source,
    )  # fmt: skip


def left_open(pages: Sequence[Page], given: Given) -> Iterator[Skipped]:
    for page in pages:
        # A demonstration is owed only if it was asked for, by its own parameters or by running nothing else.
        asked_for = given[page.name].keys() - {"source", "backend"} or all(each.demonstration for each in pages)
        if page.outcome is Outcome.UNDECIDED or (page.demonstration and asked_for and not page.ok):
            yield Skipped(page.name, page.said, essential=True)
        elif page.outcome is Outcome.PARTIAL:
            yield Skipped(f"part of {page.name}", page.said)


def publish(folder: ReportFolder, report: Report, pages: list[Page], given: Given) -> Report:
    checked = [page.name for page in pages if not (page.undecided or page.demonstration)]
    report = replace(report, _conclusions=pages, checked=checked, unchecked=list(left_open(pages, given)))
    folder.replace({"index": page_html(report)} | {page.name: page_html(report, page) for page in pages})
    return report


def pages_for(inquiries: Sequence[Inquiry]) -> dict[str, Inquiry]:
    pages: dict[str, Inquiry] = {}
    for inquiry in inquiries:
        earlier = sum(each.tool == inquiry.tool for each in pages.values())
        pages[f"{inquiry.tool}.no{earlier + 1}" if earlier else inquiry.tool] = inquiry
    return pages


def parameters_for(inquiry: Inquiry, build: Path | None) -> dict[str, str]:
    reference, evidence = str(inquiry.reference), str(inquiry.evidence)
    if inquiry.tool == "port":
        run = {"build": str(build)} if isinstance(inquiry.evidence, LlamaCpp) else {"log": evidence}
        return {"checkpoint": reference} | run
    if inquiry.tool == "doctor" and build and not runs_here(inquiry.reference):
        return {"source": reference, "llama_cpp": str(build)}
    return {"source": reference} | ({EVIDENCE[inquiry.tool]: evidence} if inquiry.tool in EVIDENCE else {})


def write_report(
    source: Source, folder: Path, only: Sequence[str] = (), parameters: Mapping[str, str] = {},
    announce: Callable[[str], object] = str, evidence: Sequence[str] = (), build: Path | None = None,
) -> Report:  # fmt: skip
    """Writes index.html and a page for each notebook, whether or not their checks hold.

    The notebooks are those that fit the evidence and those in `only`, or with neither, the usual ones. Whatever goes
    wrong once the request has been understood, no page of an earlier report is left.
    """
    source, inquiries = os.fspath(parameters.get("source", source)), {}
    if evidence or build:
        if not (case := sort_out([source, *evidence], build)).files:
            raise WorkbenchError("A report is about a GGUF. Give that too.")
        source, inquiries = case.everything[0], pages_for(case.inquiries())
    names = [Path(name).stem for name in only]
    for name in set(names) - set(NOTEBOOKS):
        raise unknown("notebook", name, NOTEBOOKS)
    given = share_out([*inquiries, *names] or USUAL, {**parameters, "source": source})
    for name, inquiry in inquiries.items():
        given[name] |= parameters_for(inquiry, build)
    values = [value for own in given.values() for key, value in own.items() if key in PATH_PARAMETERS]
    paths = [str(each) for value in values for each in (value if isinstance(value, list) else [value])]
    with held(folder, [path for path in paths if os.path.isfile(path)], announce) as own:  # noqa: PTH113
        own.replaceable(["index", *given])
        return run_and_publish(own, source, given, inquiries, paths, announce)


def run_and_publish(
    folder: ReportFolder, source: str, given: Given, inquiries: Mapping[str, Inquiry], paths: list[str],
    announce: Callable[[str], object],
) -> Report:  # fmt: skip
    def blank_pages(reason: str) -> list[Page]:
        return [replace(open_notebook(name, given[name])[0], verdict=reason) for name in given]

    report = blank_report(folder.page("index"), source)
    try:
        file = open_gguf(source)
    except WorkbenchError as error:
        message, report = redactor(paths)(str(error)), about_bytes(report, source)
        reason, problem = (message, "") if isinstance(error, Unsupported) else (UNLOADED, message)
        publish(folder, replace(report, problem=problem), blank_pages(reason), given)
        raise
    report, redact = about_model(report, file, source), redactor([*paths, *map(str, file.paths)])
    report = replace(report, problem=redact(report.problem))
    publish(folder, report, blank_pages(UNFINISHED), given)

    pages = []
    for number, (name, parameters) in enumerate(given.items(), 1):
        announce(f"Running {name} ({number} of {len(given)})")
        on_disk = {"source": os.fspath(file.paths[0])} if parameters["source"] == source else {}
        page = run_notebook(name, {**parameters, **on_disk}, redact)
        if inquiry := inquiries.get(name):
            page = replace(inquiry.weighed(page), on=redact(str(inquiry.evidence)))
        pages.append(replace(page, verdict=UNLOADED) if page.stopped and report.problem else page)
    if not all(mapping.still_at_path for mapping in file.mappings):  # each notebook opened it anew
        raise WorkbenchError(f"{file.paths[0]} changed while the notebooks ran, so the report is blank. Run it again.")
    return publish(folder, report, pages, given)
