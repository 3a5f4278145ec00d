"""The front door: takes whatever the user has, runs the tools that fit, and gives one verdict."""

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any

from workbench.arguments import PathLike, public
from workbench.diagnostics.blame.blame import blame
from workbench.diagnostics.blame.samples import is_samples
from workbench.diagnostics.check.check import check
from workbench.diagnostics.compare.compare import compare
from workbench.diagnostics.doctor.doctor import doctor
from workbench.diagnostics.evidence import Case, Inquiry, name_of, sort_out
from workbench.diagnostics.ruling import Ruling, advice_of, distance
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

NO_ENGINE = Skipped("any engine", "None was given, so this says nothing about yours.")
WHAT_TELLS_MORE = {  # by the tool that would read it
    "blame": 'What the engine printed, as JSON such as {"prompt": ..., "output": ...}: it can name a known fault.',
    "check": "The engine's URL, or its function as MODULE:FUNCTION: it shows the stage that fails.",
    "compare": "Its saved activations, or a log of llama-eval-callback: they show the layer.",
}
ITS_CHECKPOINT = "The checkpoint that the file was converted from: it shows a wrong conversion."


@result
class Consultation(Conclusion):
    _inquiry: Inquiry = field(kw_only=True)
    _result: Verdict = field(kw_only=True)

    @property
    def names_the_cause(self) -> bool:
        return bool(self.advice and self.advice.named)

    @property
    def on(self) -> str:
        return name_of(self._inquiry.evidence)


@result
class Diagnosis(Ruling):
    _conclusions: Sequence[Consultation]
    _case: Case
    doctor: Verdict | None = None  # each tool's own result: if it ran more than once, the nearest to the cause
    compare: Verdict | None = None
    check: Verdict | None = None
    blame: Verdict | None = None
    _derived = ("cause", "faults", "remedy", "command", "bring", "steps", "unused")

    @property
    def evidence(self) -> Verdict | None:
        """The result that the cause rests on."""
        return next((step._result for step in self._conclusions if step is self._nearest), None)

    @property
    def steps(self) -> Sequence[Row]:
        return [{"tool": s.tool, "on": s.on, "result": s.outcome, "verdict": s.verdict} for s in self._conclusions]

    @property
    def unused(self) -> list[str]:
        """The evidence that was left once the cause was known."""
        used = {id(each) for step in self._conclusions for each in (step._inquiry.reference, step._inquiry.evidence)}
        return [name_of(each) for each in self._case.everything if id(each) not in used]

    @property
    def bring(self) -> list[str]:
        """What would tell more, unless the cause is known or an engine has passed."""
        if self.undecided:
            return list(dict.fromkeys(skipped.reason for skipped in self.unchecked if skipped.essential))
        if any(step.names_the_cause for step in self._conclusions) or (self.ok and self._case.engines):
            return []
        tried = {step.tool for step in self._conclusions} if self._case.engines else ()
        wanted = [what for tool, what in WHAT_TELLS_MORE.items() if tool not in tried]
        return wanted if self._case.checkpoints else [*wanted, ITS_CHECKPOINT]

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
    made from, if it does not say, and `precision` is the engine's arithmetic.
    """
    check_precision(precision)
    options = Options(meaning_of(backend), served_model, timeout)
    case = sort_out([source, *evidence], llama_cpp)
    case.engines[:] = [each if is_samples(each) else open_runner(each, options=options) for each in case.engines]
    steps = list[Consultation]()
    for inquiry in case.inquiries():
        steps.append(recorded(inquiry, consult(inquiry, text, precision, backend)))
        if steps[-1].names_the_cause:
            break
    return concluded(case, steps)


def consult(inquiry: Inquiry, text: Prompt | None, precision: str | None, backend: str) -> Verdict:
    tool, reference, evidence = inquiry.tool, inquiry.reference, inquiry.evidence
    try:
        if tool == "doctor":
            return examine(evidence, backend)
        if tool == "check":
            return check(reference, evidence, precision, backend=backend)
        if tool == "blame":
            return blame(as_model(reference, backend), evidence)
        return compare(reference, evidence, text, precision=precision)
    except Unsupported as error:
        return Conclusion(tool, str(error), unchecked=[Skipped(name_of(evidence), str(error), essential=True)])


def examine(file: Any, backend: str) -> Verdict:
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
    return doctor(file, backend=backend)


def spelling_of(file: Any) -> str:
    """As a command should have it."""
    return str(file.file.paths[0] if isinstance(file, Model) else file)


def recorded(inquiry: Inquiry, found: Verdict) -> Consultation:
    advice = advice_of(found, same_file=isinstance(inquiry.evidence, Own))
    if advice and (name := getattr(found, "file", None)):
        command = [spelling_of(inquiry.reference) if word == name else word for word in advice.command]
        advice = replace(advice, command=command)
    tool = "compare" if inquiry.tool == "port" else inquiry.tool  # only the notebooks tell the two apart
    said = found.summary.removeprefix("Undecided. ")  # which its outcome says
    step = Consultation(tool, said, advice, unchecked=found.unchecked, _inquiry=inquiry, _result=found)
    return inquiry.weighed(step)


def concluded(case: Case, steps: Sequence[Consultation]) -> Diagnosis:
    results = {step.tool: step._result for step in sorted(steps, key=distance)[::-1]}  # the nearest last, so it stays
    unchecked = [skipped for step in steps for skipped in step.unchecked] + ([] if case.engines else [NO_ENGINE])
    return Diagnosis(
        name_of(case.everything[0]), steps, case, **results,
        checked=list(dict.fromkeys(step.on for step in steps if not step.undecided)),
        unchecked=[] if any(step.advice for step in steps) else list(dict.fromkeys(unchecked)),
        backend=next(filter(None, (step._result.backend for step in steps)), None),
    )  # fmt: skip
