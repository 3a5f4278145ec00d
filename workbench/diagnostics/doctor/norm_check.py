"""Do a file's norm weights hold the offset that they should? Only a model that predicts text can tell."""

import math
from collections.abc import Sequence
from dataclasses import replace

from workbench.arguments import public
from workbench.diagnostics.doctor.doctor import RUN, Diagnosis, doctor
from workbench.diagnostics.doctor.result import Finding
from workbench.diagnostics.inspect import NORM_NAME
from workbench.diagnostics.probes import passage_ids
from workbench.display.document import Part, Row, cell, command_line
from workbench.measure.perplexity import exp
from workbench.model import Model
from workbench.result import Advice, Skipped, Verdict, result

LEAST_RISE = 1.1  # of perplexity under a wrong shift: on so short a text, less could be chance
QUESTION = "whether the norm weights are right"


@result
class NormCheck(Verdict):
    stored: float  # perplexity, with the weights as they are
    shifted: float  # and the lower of those with 1 more and with 1 less
    _damage: Diagnosis  # with only the doctor's errors in norm weights
    _derived = ("remedy",)

    @property
    def _found(self) -> bool:
        return bool(self._damage.findings)

    @property
    def _headline(self) -> str:
        if advice := self._advice():
            return advice.cause.removesuffix(".")
        return (
            f"Perplexity is {cell(self.stored)} with the norm weights as stored, "
            f"and at best {cell(self.shifted)} with 1 more or less"
        )

    @property
    def summary(self) -> str:
        return f"Undecided. {self.unchecked[0].reason}" if self.undecided else self._headline

    @property
    def remedy(self) -> str:
        advice = self._advice()
        return f"{advice.remedy} {command_line(advice.command)}" if advice else ""

    def _advice(self) -> Advice | None:
        return self._damage._advice() if self._found else None

    def _rows(self) -> Sequence[Row]:
        return [{"weights": "as stored", "perplexity": self.stored}, {"weights": "shifted", "perplexity": self.shifted}]

    def _document(self) -> Sequence[Part]:
        return [self.remedy, f"Back end: {self.backend}."]


def about_norms(finding: Finding) -> bool:
    return finding.severity != "note" and bool(NORM_NAME.fullmatch(finding.subject) or " norms (" in finding.subject)


def doubt(diagnosis: Diagnosis, rise: float) -> str:
    """Why the weights cannot be called right, although the doctor has confirmed nothing against them."""
    leads = [f"The doctor's lead: {finding.message}" for finding in diagnosis.findings if about_norms(finding)]
    if errors := [finding for finding in diagnosis.findings if finding.severity == "error"]:
        return " ".join([f"Other damage may hide the effect of a shift, so mend it first. {errors[0]}", *leads])
    if diagnosis.undecided or RUN not in diagnosis.checked:
        return " ".join([*dict.fromkeys(gap.reason for gap in diagnosis.unchecked), *leads])
    if any(finding.subject == "probe" for finding in diagnosis.findings):
        lost = "The model cannot predict plain text with or without a shift of 1, so no run shows which is right."
        return " ".join([lost, *leads, "Compare the file with its checkpoint."])
    if not rise > LEAST_RISE:
        return "The model runs about as well with a shift of 1, or better. Compare the file with its checkpoint."
    return ""


@public
def check_norms(model: Model) -> NormCheck:
    """The doctor's verdict on the norm weights alone. A pass also needs a shift of 1 either way to harm the model."""
    ids, first = passage_ids(model)
    precise = model.precise()
    engines = precise, precise.with_fault("norm_plus_one"), precise.with_fault("norm_minus_one")
    stored, *shifted = (exp(float(engine.losses(ids, first).mean())) for engine in engines)
    best = min(math.inf if math.isnan(each) else each for each in shifted)
    diagnosis = doctor(model)
    errors = [finding for finding in diagnosis.findings if finding.severity == "error" and about_norms(finding)]
    reason = "" if errors else doubt(diagnosis, best / stored)
    return NormCheck(
        stored, best, replace(diagnosis, findings=errors), checked=[] if reason else [QUESTION],
        unchecked=[Skipped(QUESTION, reason, essential=True)] if reason else [], backend=model.backend.name,
    )  # fmt: skip
