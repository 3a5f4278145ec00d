"""Sorts out what a user has, and says which tools to run on it, in what order."""

import os
import reprlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from workbench.arguments import PathLike
from workbench.diagnostics.blame.samples import is_samples, read_samples
from workbench.diagnostics.ruling import NEAREST_THE_CAUSE
from workbench.errors import Unsupported, WorkbenchError
from workbench.files.source import resolve
from workbench.model import Model, as_model
from workbench.result import Conclusion
from workbench.runners.checkpoint import Checkpoint
from workbench.runners.llama_cpp.llama_cpp import LlamaCpp, llama_cpp
from workbench.runners.opening import RUNNERS, runner_for
from workbench.runners.own import Own
from workbench.runners.runner import Can, Runner, path_of, start_of
from workbench.runners.server import Server

C = TypeVar("C", bound=Conclusion)
THE_ENGINE = "The engine is at fault"
SAMPLES = 'samples, as JSON or a list: {"prompt": ..., "output": ...}'


class Inquiry(NamedTuple):
    """One tool, on one piece of evidence."""

    tool: str  # which is also the name of its notebook
    reference: Any  # what the tool holds to be right
    evidence: Any
    claim: str = ""  # what a finding would mean, where the tool cannot know
    optional: bool = False  # another inquiry answers what this one cannot

    def weighed(self, conclusion: C) -> C:
        advice, unchecked = conclusion.advice, conclusion.unchecked
        if advice and self.claim and not (self.claim == THE_ENGINE and advice.either):
            advice = replace(advice, headline=self.claim)
        if self.optional:
            unchecked = [replace(skipped, essential=False) for skipped in unchecked]
        return replace(conclusion, advice=advice, unchecked=unchecked)


class Case(NamedTuple):
    files: dict[Path, Any]  # the GGUFs as they were given, by their real paths. The first is the one in question
    checkpoints: list[Any]
    engines: list[Any]  # or what they left: samples, traces and logs

    @property
    def everything(self) -> list[Any]:
        return [*self.files.values(), *self.checkpoints, *self.engines]

    def inquiries(self) -> list[Inquiry]:
        """All that examine a file come before any that could accuse an engine, and each kind goes cheapest first."""
        if not (self.files or self.checkpoints):  # servers, which can be held against themselves
            return [Inquiry("check", None, engine, THE_ENGINE) for engine in self.engines]
        file = self.everything[0]
        # If the workbench cannot run the file, an engine that agrees with the checkpoint vouches for both.
        ported = bool(self.checkpoints and self.engines) and not (self.files and runs_here(file))
        of_files = [Inquiry("doctor", each, each, optional=ported) for each in self.files.values()]
        if not ported:
            of_files += [Inquiry("compare", file, other) for other in list(self.files.values())[1:]]
            claim = f"{name_of(file)} differs from its checkpoint"
            of_files += [Inquiry("compare", file, checkpoint, claim) for checkpoint in self.checkpoints]
        of_engines = [
            Inquiry(tool, self.checkpoints[0], engine)
            if ported and tool != "blame"
            else Inquiry(tool, self.files.get(file_of(engine), file), engine, THE_ENGINE)
            for engine in self.engines
            if ported or not stands_in(engine)
            for tool in tools_for(engine)
        ]
        return of_files + sorted(of_engines, key=lambda inquiry: NEAREST_THE_CAUSE.index(inquiry.tool))


def tools_for(engine: Any) -> list[str]:
    if is_samples(engine) or not (kind := runner_for(engine)):
        return ["blame"]
    traced = ["port"] if Can.GRAPH in kind.can else ["compare"] if Can.TRACE in kind.can else []
    # A trace is one short prompt, so whatever can be questioned is also checked for its cache and long positions.
    return [*traced, "check"] if kind.can & (Can.LOGITS | Can.COMPLETE) else traced


def runs_here(file: Any) -> bool:
    try:
        as_model(file, "reference")
    except WorkbenchError as error:
        return not isinstance(error, Unsupported)  # any other error is damage, for the doctor to find
    return True


def stands_in(engine: Any) -> bool:
    """Whether it is a llama.cpp that runs a file in the workbench's place, and so has nothing to be held against."""
    return isinstance(engine, LlamaCpp) and not runs_here(file_of(engine))


def file_of(engine: Any) -> Any:
    """The real path of the GGUF that an engine runs, if it says."""
    return engine.file.paths[0].resolve() if isinstance(engine, Model | Runner) and engine.file else None


def name_of(given: Any) -> str:
    if isinstance(given, str | os.PathLike):
        return Path(given).name
    return "the samples" if is_samples(given) else getattr(given, "name", type(given).__name__)


def unrecognized(given: Any) -> WorkbenchError:
    if not isinstance(given, str | os.PathLike):
        problem = f"{reprlib.repr(given)} ({type(given).__name__}) is of no use as evidence"
    else:
        strange = f"Cannot tell what {given} is. If it is an engine's text, put it in a sample, with its prompt"
        problem = strange if path_of(given) else f"No such file: {given}"
    return WorkbenchError(f"{problem}. Evidence is any of: {'; '.join([SAMPLES, *(kind.takes for kind in RUNNERS)])}.")


def sort_out(given: Sequence[Any], build: PathLike | None = None) -> Case:
    """Takes the source and the evidence in any order, and refuses what it does not know. It runs nothing."""
    case, kinds = Case({}, [], []), list(map(runner_for, given))
    for index, (each, kind) in enumerate(zip(given, kinds, strict=True)):
        is_path = isinstance(each, str | os.PathLike)
        alone = index == 0 and Own not in kinds  # the source, with no GGUF that could take its place
        if kind is not Own and is_samples(each):
            read_samples(each)
            case.engines.append(each)
        elif is_path and (kind is Own or (alone and kind is None and not start_of(each))):  # which `resolve` explains
            case.files.setdefault(resolve(each).resolve(), each)
        elif kind is None or (is_path and Can.LIVE not in kind.can and not path_of(each)):
            raise unrecognized(each)
        elif kind is Own and index == 0 and not each.faults:
            case.files[file_of(each)] = each
        elif kind is Checkpoint and (is_path or alone):
            case.checkpoints.append(each)
        else:
            case.engines.append(each)
    for path in filter(None, map(file_of, case.engines)):
        case.files.setdefault(path, path)
    if not (case.checkpoints or build) and set(kinds) == {Server}:
        return case
    # A checkpoint can stand in for the file, but only the workbench's own engine can replay samples.
    if not case.files and (build or not (case.checkpoints and case.engines) or any(map(is_samples, case.engines))):
        raise WorkbenchError("Give the GGUF too: a path, owner/repo:QUANT on the Hub, or specimen:gemma2.")
    if build:
        case.engines.append(llama_cpp(next(iter(case.files)), build))
    return case
