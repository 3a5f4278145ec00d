"""The checks that close a notebook, in a form that a report can read."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from IPython.display import display

from workbench.display import document
from workbench.display.document import Table
from workbench.errors import OneLine

VERDICT_TYPE = "application/vnd.gguf-workbench.verdict+json"


class CheckFailed(OneLine, AssertionError):
    label = "Failed"


class Undecided(CheckFailed):
    label = "Undecided"


class DemonstrationFailed(CheckFailed):
    label = "The demonstration did not work on this model, which is no finding"


def conclude(verdict: str, checks: Mapping[str, object], *, demonstration: bool = False, of: Any = None) -> None:
    """Shows the checks, and fails the notebook with what was found if one does not hold.

    `checks` maps each pass mark to whether it holds, or to a pair of that and what was found. A demonstration is kept
    apart in a report. `of` is the result that the checks are about: if it is undecided, so is the notebook.
    """
    undecided, unchecked = (of.undecided, [gap.check for gap in of.unchecked]) if of is not None else (False, [])
    if undecided and (unsaid := [gap.reason for gap in of.unchecked if gap.essential and gap.reason not in verdict]):
        verdict = " ".join([f"{verdict.removesuffix('.')}.", *dict.fromkeys(unsaid)])  # they say what to run next
    pairs = {
        mark: given if isinstance(given, tuple) else (given, "") for mark, given in checks.items() if not undecided
    }
    rows = [
        {"result": "pass" if holds else "FAIL", "found": found or ("" if holds else verdict), "needed": mark}
        for mark, (holds, found) in pairs.items()
    ]
    failed = {row["needed"]: row["found"] for row in rows if row["result"] == "FAIL"}
    advice = of._advice() if of is not None and failed else None
    ending = {
        "verdict": verdict, "failed": failed, "demonstration": demonstration, "undecided": undecided,
        "checks": {row["needed"]: row["needed"] not in failed for row in rows}, "unchecked": unchecked,
        "advice": advice and asdict(advice),
    }  # fmt: skip
    parts = [Table("Checks", [row | {"found": "See above"} if row["found"] == verdict else row for row in rows])]
    shown = {"text/plain": document.to_text(verdict, parts), "text/html": document.to_html(verdict, parts)}
    display(shown | {VERDICT_TYPE: ending}, raw=True)
    if undecided:
        raise Undecided(verdict.removeprefix("Undecided. "))
    if failed:
        raise (DemonstrationFailed if demonstration else CheckFailed)("; ".join(dict.fromkeys(failed.values())))
