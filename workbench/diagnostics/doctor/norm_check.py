"""Do a file's norm weights hold the offset that they should? Only a model that predicts text can tell."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch

from workbench.arguments import public
from workbench.diagnostics.doctor.doctor import RUN, doctor
from workbench.diagnostics.doctor.result import Checkup, Finding
from workbench.diagnostics.inspect import NORM_NAME
from workbench.diagnostics.probes import passage_ids
from workbench.display.document import Part, Row, cell, command_line
from workbench.model import Model
from workbench.result import Advice, Skipped, Verdict, result

LEAST_RISE = 1.1  # of perplexity under a wrong shift: on so short a text, less could be chance
QUESTION = "whether the norm weights are right"


@result
class NormCheck(Verdict):
    stored: float  # perplexity, with the weights as they are
    shifted: float  # and the lower of those with 1 more and with 1 less
    _damage: Checkup  # with only the doctor's errors in norm weights
    _derived = ("remedy",)

    @property
    def _found(self) -> bool:
        return self._damage._found

    @property
    def _headline(self) -> str:
        if advice := self._advice():
            return advice.cause.removesuffix(".")
        stored, shifted = cell(self.stored), cell(self.shifted)
        return f"Perplexity is {stored} with the norm weights as stored, and at best {shifted} with 1 more or less"

    @property
    def summary(self) -> str:
        return f"Undecided. {self.unchecked[0].reason}" if self.undecided else self._headline

    @property
    def remedy(self) -> str:
        advice = self._advice()
        return f"{advice.remedy} {command_line(advice.command)}" if advice else ""

    def _advice(self) -> Advice | None:
        return self._damage._advice()

    def _rows(self) -> Sequence[Row]:
        return [{"weights": "as stored", "perplexity": self.stored}, {"weights": "shifted", "perplexity": self.shifted}]

    def _document(self) -> Sequence[Part]:
        return [self.remedy, f"Back end: {self.backend}."]


def about_norms(finding: Finding) -> bool:
    return finding.severity != "note" and bool(NORM_NAME.fullmatch(finding.subject) or " norms (" in finding.subject)


def doubt(checkup: Checkup, rise: float) -> str:
    """Why the weights cannot be called right, although the doctor has confirmed nothing against them."""
    leads = [f"The doctor's lead: {finding.message}" for finding in checkup.findings if about_norms(finding)]
    if errors := [finding for finding in checkup.findings if finding.severity == "error"]:
        return " ".join([f"Other damage may hide the effect of a shift, so mend it first. {errors[0]}", *leads])
    if checkup.undecided or RUN not in checkup.checked:
        return " ".join([*dict.fromkeys(each.reason for each in checkup.unchecked), *leads])
    if any(finding.subject == "probe" for finding in checkup.findings):
        lost = "The model cannot predict plain text with or without a shift of 1, so no run shows which is right."
        return " ".join([lost, *leads, "Compare the file with its checkpoint."])
    if not rise > LEAST_RISE:
        return "The model runs about as well with a shift of 1, or better. Compare the file with its checkpoint."
    return ""


@public
def check_norms(model: Model) -> NormCheck:
    """The doctor's verdict on the norm weights alone. A pass also needs a shift of 1 either way to harm the model."""
    precise, (ids, first) = model.precise(), passage_ids(model)
    engines = precise, precise.with_fault("norm_plus_one"), precise.with_fault("norm_minus_one")
    stored, more, less = (float(torch.tensor(engine.losses(ids, first)).double().mean().exp()) for engine in engines)
    shifted = min(math.inf if math.isnan(each) else each for each in (more, less))
    checkup = doctor(model)
    errors = [finding for finding in checkup.findings if finding.severity == "error" and about_norms(finding)]
    reason = "" if errors else doubt(checkup, shifted / stored)
    return NormCheck(
        stored, shifted, replace(checkup, findings=errors), checked=[] if reason else [QUESTION],
        unchecked=[Skipped(QUESTION, reason, essential=True)] if reason else [], backend=model.backend.name,
    )  # fmt: skip
