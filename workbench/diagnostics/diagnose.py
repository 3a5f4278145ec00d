"""The front door: takes whatever the user has, runs the tools that fit, and gives one verdict."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from workbench.arguments import PathLike, public
from workbench.diagnostics.blame.blame import blame
from workbench.diagnostics.blame.samples import is_samples
from workbench.diagnostics.check.check import check
from workbench.diagnostics.compare.compare import compare
from workbench.diagnostics.doctor.doctor import doctor
from workbench.diagnostics.evidence import THE_ENGINE, Case, Inquiry, name_of, runs_here, sort_out
from workbench.diagnostics.ruling import Ruling, distance
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.errors import Unsupported, WorkbenchError
from workbench.files.container import open_gguf
from workbench.files.header import AGAIN
from workbench.files.source import resolve
from workbench.kernels.select import meaning_of
from workbench.model import Model, Prompt, as_model
from workbench.result import Advice, Conclusion, Skipped, Verdict, result
from workbench.runners.opening import open_runner
from workbench.runners.own import Own
from workbench.runners.rounding import check_precision
from workbench.runners.runner import Options
from workbench.runners.server import Server

NO_ENGINE = Skipped("any engine", "None was given, so this says nothing about yours.")
NO_ORIGINAL = Skipped(
    "the file's conversion", "If the text is wrong all the same, suspect the file, and add its checkpoint."
)
ON_TRUST = (
    "This takes the file to be right, and the engine to have run this very file. If it ran another, or the checkpoint, "
    "add that before you change the engine: the mistake may be the file's."
)
WHAT_TELLS_MORE = {  # by the tool that would read it
    "blame": 'What the engine printed, as JSON such as {"prompt": ..., "output": ...}: it can name a known fault.',
    "check": "The engine's URL, or its function as MODULE:FUNCTION: it shows the stage that fails.",
    "compare": "Its saved activations, or a log of llama-eval-callback: they show the layer.",
}
ITS_GGUF = "The GGUF that the server runs: it shows a wrong model, tokenizer or template."
ITS_CHECKPOINT = "The checkpoint that the file was converted from: it shows a wrong conversion."


@result
class Diagnosis(Ruling):
    _results: Sequence[Verdict]  # one for each conclusion
    unused: Sequence[str]  # the evidence that was left once the cause was known
    bring: Sequence[str]  # what would tell more
    assumed: str = ""  # what an accusation of the engine takes on trust
    doctor: Verdict | None = None  # each tool's own result: if it ran more than once, the nearest to the cause
    compare: Verdict | None = None
    check: Verdict | None = None
    blame: Verdict | None = None
    _derived = ("cause", "faults", "remedy", "command", "steps")

    @property
    def evidence(self) -> Verdict | None:
        """The result that the cause rests on."""
        return None if self._nearest is None else self._results[self._conclusions.index(self._nearest)]

    @property
    def steps(self) -> Sequence[Row]:
        return [{"tool": s.tool, "on": s.on, "result": s.outcome, "verdict": s.said} for s in self._conclusions]

    @property
    def _headline(self) -> str:
        if advice := self._advice():
            return advice.title
        return f"Nothing wrong was found in {' or '.join(self.checked)}" if self.checked else "Nothing wrong was found"

    def _rows(self) -> Sequence[Row]:
        return self.steps

    def _parts(self) -> Sequence[Part]:
        bring = Passage("To learn more, bring any of these:", [Span("\n".join(self.bring))])
        return [
            self.assumed,
            bring if self.bring and not self.undecided else "",  # or it has just been shown, as what was not checked
            Table("Evidence", self.steps),
            f"Not used, since the cause was found: {', '.join(self.unused)}." if self.unused else "",
            *([] if self.evidence is None else filter(self._adds, self.evidence._parts())),
        ]

    def _adds(self, detail: Part) -> bool:
        """Whether a tool's detail is short and new. A known fault needs only the text or the input that shows it."""
        if isinstance(detail, Passage):
            return detail.caption != self.remedy
        if isinstance(detail, str):
            return not self.faults and detail.rpartition(": ")[2] not in f"{self.cause} {self.remedy}"
        return not self.faults and not (isinstance(detail, Table) and detail.folded)


@public
def diagnose(
    source: Any, *evidence: Any, llama_cpp: PathLike | None = None, text: Prompt | None = None,
    precision: str | None = None, served_model: str | None = None, timeout: float = 120, backend: str = "auto",
) -> Diagnosis:  # fmt: skip
    """Finds what is wrong with a GGUF, or with the engine that runs it.

    Evidence is a server's URL, an engine's function or module, samples of its text, a trace, a log of llama.cpp, a
    checkpoint or another GGUF, in any order. `llama_cpp` is a build to run the file in. `text` is what a trace was
    made from, if it does not say, and `precision` is the engine's arithmetic. A server's URL will do alone.
    """
    check_precision(precision)
    options = Options(meaning_of(backend), served_model, timeout)
    case = sort_out([source, *evidence], llama_cpp)
    case.engines[:] = [each if is_samples(each) else open_runner(each, options=options) for each in case.engines]
    inquiries, steps, results = case.inquiries(), list[Conclusion](), list[Verdict]()
    for inquiry in inquiries:
        results.append(consult(inquiry, text, precision, backend, llama_cpp))
        steps.append(recorded(inquiry, results[-1]))
        if (advice := steps[-1].advice) and advice.named:
            break

    used = {id(each) for inquiry in inquiries[: len(steps)] for each in (inquiry.reference, inquiry.evidence)}
    unused = [name_of(each) for each in case.everything if id(each) not in used]
    on_trust = bool(case.engines and case.files) and not (case.checkpoints or list(case.files)[1:])
    if findings := [step for step in steps if step.advice]:  # whose headline names only what they hang on
        unchecked = [skipped for step in findings for skipped in step.unchecked if skipped.essential]
    else:
        unchecked = [skipped for step in steps for skipped in step.unchecked]
        unchecked += [NO_ORIGINAL] if on_trust else [] if case.engines else [NO_ENGINE]
    nearest_last = sorted(zip(steps, results, strict=True), key=lambda pair: distance(pair[0]))[::-1]
    by_tool: dict[str, Any] = {step.tool: found for step, found in nearest_last}
    diagnosis = Diagnosis(
        name_of(case.everything[0]), steps, results, unused, bring=[], **by_tool,
        checked=list(dict.fromkeys(step.on for step in steps if not step.undecided)),
        unchecked=list(dict.fromkeys(unchecked)),
        backend=next((found.backend for found in results if found.backend), None),
    )  # fmt: skip
    advice = diagnosis._advice()
    by_itself = getattr(diagnosis.evidence, "_disagreement", None)
    assumed = ON_TRUST if on_trust and advice and advice.headline == THE_ENGINE and not by_itself else ""
    return replace(diagnosis, bring=what_to_bring(diagnosis, case), assumed=assumed)


def consult(
    inquiry: Inquiry, text: Prompt | None, precision: str | None, backend: str, build: PathLike | None
) -> Verdict:
    """The `build` of llama.cpp stands in for the workbench's engine only where that cannot run the file."""
    tool, reference, evidence = inquiry.tool, inquiry.reference, inquiry.evidence
    build = build if build and Own.recognizes(reference) and not runs_here(reference) else None
    try:
        if tool == "doctor":
            return examine(evidence, backend, build)
        if tool == "check":
            return check(reference, evidence, precision, backend=backend, llama_cpp=build)
        if tool == "blame":
            return blame(as_model(reference, backend), evidence)
        return compare(reference, evidence, text, precision=precision)
    except Unsupported as error:
        skipped = Skipped(name_of(evidence), str(error), essential=True)
        if tool == "check" and isinstance(evidence, Server):
            alone = check(None, evidence)
            return replace(alone, unchecked=[*alone.unchecked, replace(skipped, check="the model")])
        return Conclusion(tool, str(error), unchecked=[skipped])


def examine(file: Any, backend: str, build: PathLike | None) -> Verdict:
    """The doctor refuses a file that does not open. Here that is the very answer."""
    try:
        open_gguf(spelling_of(file))
    except WorkbenchError as error:
        if isinstance(error, Unsupported) or isinstance(error.__cause__, OSError):
            raise
        problem = str(error).removeprefix(f"{resolve(file)}: ")
        what, _, remedy = problem.rpartition(". ")  # its last sentence says what to do
        advice = Advice(f"{name_of(file)} does not load", problem, remedy if what else AGAIN, culprit=what, named=True)
        return Conclusion("doctor", "It does not load", advice)
    return doctor(file, backend=backend, llama_cpp=build)


def spelling_of(file: Any) -> str:
    """As a command should have it."""
    return str(file.file.paths[0] if isinstance(file, Model) else file)


def recorded(inquiry: Inquiry, found: Verdict) -> Conclusion:
    advice = found._advice() if found._found else None
    if advice and (name := getattr(found, "file", None)):
        command = [spelling_of(inquiry.reference) if word == name else word for word in advice.command]
        advice = replace(advice, command=command)
    tool = "compare" if inquiry.tool == "port" else inquiry.tool  # only the notebooks tell the two apart
    step = Conclusion(tool, found.summary, advice, on=name_of(inquiry.evidence), unchecked=found.unchecked)
    return inquiry.weighed(step)


def what_to_bring(diagnosis: Diagnosis, case: Case) -> list[str]:
    """Nothing, once the cause is named or an engine has passed `check`, which asks the most of it."""
    if diagnosis.undecided:
        return list(dict.fromkeys(skipped.reason for skipped in diagnosis.unchecked if skipped.essential))
    if not (case.files or case.checkpoints):
        return [ITS_GGUF]
    if ((advice := diagnosis._advice()) and advice.named) or (diagnosis.ok and diagnosis.check is not None):
        return []
    wanted = [what for tool, what in WHAT_TELLS_MORE.items() if not case.engines or getattr(diagnosis, tool) is None]
    return wanted if case.checkpoints else [*wanted, ITS_CHECKPOINT]
