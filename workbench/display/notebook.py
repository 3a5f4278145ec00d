"""What notebooks need beyond results: controls, and a closing verdict that a report can read."""

import base64
from collections.abc import Callable, Mapping
from typing import Any

import ipywidgets
from IPython.display import display

from workbench.display import document
from workbench.display.document import Table
from workbench.errors import WorkbenchError

VERDICT_TYPE = "application/vnd.gguf-workbench.verdict+json"


class CheckFailed(AssertionError):
    pass


class Undecided(CheckFailed):
    pass


def conclude(verdict: str, checks: Mapping[str, object], *, demonstration: bool = False, of: Any = None) -> None:
    """Shows the checks, and fails the notebook if one does not hold. A demonstration is labelled so in a report.

    `of` is the result that the checks are about. If it is undecided, so is the notebook.
    """
    undecided, unchecked = (of.undecided, [gap.check for gap in of.unchecked]) if of else (False, [])
    held = {} if undecided else {claim: bool(holds) for claim, holds in checks.items()}
    parts = [
        Table("Checks", [{"result": "pass" if holds else "FAIL", "check": claim} for claim, holds in held.items()])
    ]
    shown = {"text/plain": document.to_text(verdict, parts), "text/html": document.to_html(verdict, parts)}
    ending = {"verdict": verdict, "checks": held, "demonstration": demonstration, "unchecked": unchecked}
    display(shown | {VERDICT_TYPE: ending}, raw=True)
    if undecided:
        raise Undecided(verdict)
    if failed := [claim for claim, holds in held.items() if not holds]:
        raise CheckFailed("; ".join(failed))


def explore(show: Callable[..., Any], **choices: Any) -> Any:
    """A control for each argument of `show`: a text box for a string, and otherwise a menu. A tuple shows each item."""
    controls = {
        name: ipywidgets.Text(options, description=name, continuous_update=False, layout={"width": "40em"})
        if isinstance(options, str)
        else ipywidgets.Dropdown(options=list(options), description=name)
        for name, options in choices.items()
    }
    output = ipywidgets.HTML()  # an Output widget now and then hangs papermill: jupyter/nbclient#312

    def refresh(_: object = None) -> None:
        output.value = "<p>Working…</p>"
        try:
            shown = show(**{name: control.value for name, control in controls.items()})
        except WorkbenchError as error:
            output.value = document.to_html(str(error), [])
        else:
            output.value = "".join(map(as_html, shown if isinstance(shown, tuple) else [shown]))

    for control in controls.values():
        control.observe(refresh, "value")
    refresh()
    return ipywidgets.VBox([*controls.values(), output])


def as_html(shown: Any) -> str:
    if hasattr(shown, "_repr_png_"):
        image, metadata = shown._repr_png_()
        return f'<img width="{metadata["width"]}" src="data:image/png;base64,{base64.b64encode(image).decode()}">'
    return shown._repr_html_()
