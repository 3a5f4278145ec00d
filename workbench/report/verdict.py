"""What a report concludes: the model, one verdict, its cause, and what to do."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from workbench.diagnostics.ruling import Ruling, distance
from workbench.display.document import Part, Row, Table
from workbench.errors import one_line
from workbench.report.notebooks import EVIDENCE, USUAL
from workbench.report.page import Page
from workbench.result import Advice, Conclusion, Outcome, result

UNTRIED = "A demonstration says nothing about your engine or your reference. To test those, give them after the file."
COUNTS = {"trillion": 1e12, "billion": 1e9, "million": 1e6}


def in_words(count: int) -> str:
    rounded = float(f"{count:.3g}")  # first, since 999.9 million is 1 billion
    return next((f"{rounded / size:g} {word}" for word, size in COUNTS.items() if rounded >= size), f"{count:,}")


@result
class Report(Ruling):
    _conclusions: Sequence[Page]
    index: Path
    versions: dict[str, str]
    made: str
    size: int | None = None
    sha256: str = ""
    model: str = ""  # the name that the file gives it
    architecture: str = ""
    parameters: int = 0
    quantization: str = ""
    problem: str = ""  # why it does not load, if that is the file's fault
    _source: str = ""  # what a command should call it, if not by its file's name
    _derived = ("cause", "faults", "remedy", "command", "pages")

    @property
    def pages(self) -> Sequence[Page]:
        return self._conclusions

    @property
    def outcome(self) -> Outcome:
        return Outcome.DEMO if self.ok and not self.checked else super().outcome

    def _advice(self) -> Advice | None:
        return self.advice_for(self._nearest)

    def advice_for(self, page: Conclusion | None) -> Advice | None:
        """A failing page that knows no cause takes one that was found in the file, never one found in an engine."""
        file = self._source or self.file  # a command is for a shell in the file's folder
        examine = "To look for the cause in the file:", ["workbench", "doctor", file]
        examined = any(each.tool == "doctor" for each in self.pages)
        of_the_file = sorted((each for each in self.pages if each.name in ("doctor", "norms")), key=distance)
        if page is not None and (advised := [each.advice for each in (page, *of_the_file) if each.advice]):
            return replace(advised[0], command=[file if word == self.file else word for word in advised[0].command])
        if self.problem:
            return Advice(f"{self.file} does not load", self.problem, *(() if examined else examine))
        if page is None:
            return None
        compare = "To see where it diverges from its checkpoint:", ["workbench", "compare", "CHECKPOINT", file]
        cause = f"Not known. {'. '.join(page.failed.values())}."
        return Advice(f"{self.file} fails the checks of {page.tool}", cause, *(compare if examined else examine))

    @property
    def not_run(self) -> list[str]:
        """The notebooks that a whole report would have checked the file with."""
        return [name for name in USUAL if name not in EVIDENCE and all(page.name != name for page in self.pages)]

    @property
    def _headline(self) -> str:
        """The verdict alone, where `summary` goes on to what was not checked."""
        if advice := self._advice():
            return advice.title
        if not self.checked:
            return f"Nothing about {self.file} was checked"
        which = f"the checks of {', '.join(self.checked)}" if self.not_run else "every check"
        return f"{self.file} passes {which}{' that ran' if self.unchecked else ''}"

    @property
    def title(self) -> str:
        return f"No verdict on {self.file}" if self.undecided else self._headline

    @property
    def scope(self) -> str:
        """What a pass does not cover."""
        not_run = f"Not run: {', '.join(self.not_run)}." if self.not_run else ""
        untried = any(page.demonstration and page.tool in EVIDENCE for page in self.pages)
        return f"{not_run} {UNTRIED}".strip() if untried else not_run

    @property
    def facts(self) -> list[str]:
        weights = self.parameters and f"{in_words(self.parameters)} weights"
        size = self.size is not None and (f"{self.size / 1e6:,.1f} MB" if self.size >= 1e5 else f"{self.size:,} bytes")
        return [each for each in (self.architecture, weights, self.quantization, size) if each]

    def _rows(self) -> Sequence[Row]:
        return [{"notebook": page.name, "result": page.outcome, "verdict": page.said} for page in self.pages]

    def _parts(self) -> Sequence[Part]:
        about = [self.model, self.file, *self.facts, self.sha256 and f"SHA-256 {self.sha256}"]
        demonstrations = [{"notebook": page.name, "shows": page.said} for page in self.pages if page.demonstration]
        return [
            f"Model: {', '.join(filter(None, about))}.",
            Table("Findings", [row for row in self._rows() if row["result"] is not Outcome.DEMO], folded=True),
            Table("Demonstrations, which say nothing about the file", demonstrations, folded=True),
            self.scope,
        ]

    def __repr__(self) -> str:
        return f"{super().__repr__()}\n\nWrote {one_line(str(self.index))}"
