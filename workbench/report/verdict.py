"""What a report concludes: the model, one verdict, its cause, and what to do."""

from collections.abc import Sequence
from pathlib import Path

from workbench.display.document import Part, Passage, Row, Span, Table, command_line
from workbench.errors import one_line
from workbench.report.notebooks import EVIDENCE, USUAL
from workbench.report.page import Page
from workbench.result import Advice, Verdict, result

# A damaged file fails most checks, so the verdict goes to the notebook that comes nearest to the cause.
NEAREST_THE_CAUSE = (
    "doctor", "port", "compare", "check", "blame", "validation", "quants", "a suspicion", "norms", "gibberish",
    "throughput",
)  # fmt: skip
LEFT_OUT = {
    "compare": "a reference",
    "blame": "your engine",
    "check": "your engine's logits",
    "port": "its checkpoint, in your llama.cpp",
    "validation": "other files' scores",
    "quants": "its quantizations",
}
COUNTS = {"trillion": 1e12, "billion": 1e9, "million": 1e6}


def distance(page: Page) -> int:
    return NEAREST_THE_CAUSE.index("a suspicion" if page._advice and not page._advice.certain else page.name)


def in_words(count: int) -> str:
    rounded = float(f"{count:.3g}")  # first, since 999.9 million is 1 billion
    return next((f"{rounded / size:g} {word}" for word, size in COUNTS.items() if rounded >= size), f"{count:,}")


@result
class Report(Verdict):
    index: Path
    file: str
    size: int | None
    sha256: str
    versions: dict[str, str]
    made: str
    pages: list[Page]
    model: str = ""  # the name that the file gives it
    architecture: str = ""
    parameters: int = 0
    quantization: str = ""
    problem: str = ""  # why it does not load, if that is the file's fault
    _source: str = ""  # what a command should call it, if not by its file's name
    _derived = ("cause", "remedy", "command")

    @property
    def findings(self) -> list[Page]:
        return [page for page in self.pages if not page.demonstration]

    @property
    def demonstrations(self) -> list[Page]:
        return [page for page in self.pages if page.demonstration]

    @property
    def evidence(self) -> Page | None:
        return min((page for page in self.pages if page.outcome == "Fail"), key=distance, default=None)

    @property
    def _found(self) -> bool:
        return bool(self.problem or self.evidence)

    @property
    def outcome(self) -> str:
        if not self.ok:
            return "Undecided" if self.undecided else "Fail"
        return "Demo" if not self.checked else "Partial" if self.unchecked else "Pass"

    def _advice(self) -> Advice | None:
        return self.advice_for(self.evidence)

    def advice_for(self, page: Page | None) -> Advice | None:
        """A failing page that knows no cause takes one that was found in the file, never one found in an engine."""
        examine = "To look for the cause in the file:", ["workbench", "doctor", self.file]
        examined = any(page.name == "doctor" for page in self.pages)
        of_the_file = sorted((each for each in self.pages if each.name in ("doctor", "norms")), key=distance)
        if page and (advised := [each._advice for each in (page, *of_the_file) if each._advice]):
            return advised[0]
        if self.problem:
            return Advice(f"{self.file} does not load", self.problem, *(() if examined else examine))
        if page:
            compare = "To see where it parts from its checkpoint:", ["workbench", "compare", "CHECKPOINT", self.file]
            cause = f"Not known. {'. '.join(page.found)}."
            return Advice(f"{self.file} fails the checks of {page.name}", cause, *(compare if examined else examine))
        return None

    def command_for(self, advice: Advice) -> str:
        """For a shell in the file's folder."""
        return command_line(self._source if word == self.file and self._source else word for word in advice.command)

    @property
    def cause(self) -> str:
        return advice.cause if (advice := self._advice()) else ""

    @property
    def remedy(self) -> str:
        return advice.remedy if (advice := self._advice()) else ""

    @property
    def command(self) -> str:
        return self.command_for(advice) if (advice := self._advice()) else ""

    @property
    def not_run(self) -> list[str]:
        """The notebooks that a whole report would have checked the file with."""
        return [name for name in USUAL if name not in EVIDENCE and all(page.name != name for page in self.pages)]

    @property
    def _headline(self) -> str:
        if advice := self._advice():
            return advice.headline
        if not self.checked:
            return f"Nothing about {self.file} was checked"
        if self.not_run:
            return f"{self.file} passes the checks of {', '.join(self.checked)}{' that ran' if self.unchecked else ''}"
        return f"{self.file} passes every check{' that ran' if self.unchecked else ''}"

    @property
    def title(self) -> str:
        """The verdict alone, where `summary` goes on to what was not checked."""
        return f"No verdict on {self.file}" if self.undecided else self._headline

    @property
    def scope(self) -> str:
        """What a pass does not cover, and the parameter that would."""
        left = [f"{LEFT_OUT[p.name]} (give -p {EVIDENCE[p.name]})" for p in self.demonstrations if p.name in EVIDENCE]
        untried = f"The file was not tried against {' or '.join(left)}." if left else ""
        return f"Not run: {', '.join(self.not_run)}. {untried}".strip() if self.not_run else untried

    @property
    def facts(self) -> list[str]:
        weights = self.parameters and f"{in_words(self.parameters)} weights"
        size = self.size is not None and (f"{self.size / 1e6:,.1f} MB" if self.size >= 1e5 else f"{self.size:,} bytes")
        return [each for each in (self.architecture, weights, self.quantization, size) if each]

    def _rows(self) -> Sequence[Row]:
        return [{"notebook": page.name, "result": page.outcome, "verdict": page.said} for page in self.pages]

    def _parts(self) -> Sequence[Part]:
        about = [self.model, self.file, *self.facts, self.sha256 and f"SHA-256 {self.sha256}"]
        findings = [row for row in self._rows() if row["result"] != "Demo"]
        demonstrations = [{"notebook": page.name, "shows": page.said} for page in self.demonstrations]
        return [
            f"Model: {', '.join(filter(None, about))}.",
            Table("Findings", findings, folded=True),
            Table("Demonstrations, which say nothing about the file", demonstrations, folded=True),
            self.scope,
        ]

    def _document(self) -> Sequence[Part]:
        remedy = Passage(self.remedy, [Span(self.command)]) if self.command else self.remedy
        return [self.cause and f"Cause: {self.cause}", remedy, *super()._document()]

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\nWrote {one_line(str(self.index))}"
