"""Controls in a notebook, and what is left of them when it is opened without its kernel."""

import base64
import functools
import json
import os
import uuid
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import ipywidgets
from IPython.core.getipython import get_ipython
from IPython.display import DisplayHandle, display
from traitlets import TraitError

from workbench.display.document import escape_html, to_html
from workbench.errors import WorkbenchError
from workbench.output import atomic
from workbench.progress import StatusLine

WIDGET_TYPE = "application/vnd.jupyter.widget-view+json"
SETTINGS_TYPE = "application/vnd.gguf-workbench.settings+json"
HINT = "Run this cell to get its controls."
# A widget's state dies with its kernel, so each result also goes to a plain output, which is saved with the notebook.
# The style of the live widget hides that copy; the style of the copy hides a widget that did not come back.
WHILE_LIVE = (
    "<style>body:has(.{name}:not(.jupyter-widgets-disconnected)) #{name}-saved{{display:none}}"
    ".{name} .widget-html-content{{line-height:1.5!important}}</style>"
)
SAVED = (
    '<div id="{name}-saved"><style>.{name}.jupyter-widgets-disconnected,'
    ".jp-OutputArea:has(#{name}-saved) .jp-OutputArea-output.lm-Panel:not(:has(*)){{display:none}}</style>"
    f"<p><em>{HINT} "
    "They were last set to: {settings}.</em></p>{body}</div>"
)


def as_html(bundle: Mapping[str, Any], metadata: Mapping[str, Any]) -> str:
    """Returns the richest form of an output that HTML can hold."""
    if image := bundle.get("image/png"):
        data = image if isinstance(image, str) else base64.b64encode(image).decode()
        about = metadata.get("image/png", {})
        size = f'width="{about.get("width", "")}" style="max-width:100%;height:auto"'
        return f'<img {size} alt="{escape_html(about.get("alt", ""))}" src="data:image/png;base64,{data}">'
    return bundle.get("text/html") or f"<pre>{escape_html(bundle.get('text/plain', ''))}</pre>"


def item_html(item: Any) -> str:
    if hasattr(item, "_repr_png_"):
        image, about = item._repr_png_()
        return as_html({"image/png": image}, {"image/png": about})
    return item._repr_html_() if hasattr(item, "_repr_html_") else f"<p>{escape_html(str(item))}</p>"


def make_control(name: str, choice: Any) -> Any:
    if isinstance(choice, ipywidgets.Widget):
        control = choice
    elif not isinstance(choice, str):
        control = ipywidgets.Dropdown(options=list(choice))
    elif "\n" in choice:
        control = ipywidgets.Textarea(choice, rows=4)
    else:
        control = ipywidgets.Text(choice, continuous_update=False)
    control.description = control.description or name
    control.layout.width, control.layout.max_width = "40em", "98%"
    control.style.description_width = "7em"
    return control


class KeptSettings(dict[str, Any]):
    """What a reader has typed or chosen in each cell's controls, for the next run of that cell in any kernel.

    Running a cell clears its outputs, and a restart empties the kernel, so each change is written among the notebook's
    checkpoints. A notebook that was renamed or mailed comes without those, and has the settings that it was saved with.
    """

    def __init__(self, notebook: Path | None) -> None:
        self.path = notebook and notebook.parent / ".ipynb_checkpoints" / f"{notebook.stem}-controls.json"
        for cell in stored(notebook).get("cells", ()):
            for output in cell.get("outputs", ()):
                self.update(output.get("data", {}).get(SETTINGS_TYPE, {}))
        self.update(stored(self.path))

    def keep(self, cell: str, settings: Any) -> None:
        self[cell] = settings
        if self.path:
            with suppress(OSError, WorkbenchError):  # in a folder that is read-only, they last as long as the kernel
                self.path.parent.mkdir(exist_ok=True)
                with atomic(self.path) as stream:
                    stream.write(json.dumps(self).encode())


def stored(path: Path | None) -> dict[str, Any]:
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes()) if path else {}
    return {}


@functools.cache
def of_this_kernel() -> KeptSettings:
    notebook = os.environ.get("JPY_SESSION_NAME")  # Jupyter's server sets it to the notebook's path
    return KeptSettings(Path(notebook) if notebook else None)


def of_this_cell() -> tuple[KeptSettings, str]:
    """Returns the settings and the running cell's id. Outside a kernel, nothing is kept."""
    shell: Any = get_ipython()
    if not hasattr(shell, "kernel"):
        return KeptSettings(None), ""
    return of_this_kernel(), shell.kernel.get_parent()["metadata"].get("cellId", "")


class Explorer(ipywidgets.VBox):
    """The result is an HTML widget, since an Output widget now and then hangs papermill: jupyter/nbclient#312."""

    def __init__(self, show: Callable[..., Any], controls: Mapping[str, Any]) -> None:
        self.show, self.controls, self.name = show, controls, f"controls-{uuid.uuid4().hex}"
        self.output, self.saved = ipywidgets.HTML(), DisplayHandle()
        self.output.add_class("jp-RenderedHTMLCommon")  # so that tables look as they do under other cells
        self.kept, cell = of_this_cell()
        self.key, self.defaults = " ".join([cell, *controls]), self.values()
        self.was_run = self.restore(**self.kept.get(self.key, {}))  # by the button, with the values as they are
        buttons = []
        if any(isinstance(control, ipywidgets.Textarea) for control in controls.values()):
            buttons = [ipywidgets.Button(description="Run", button_style="primary")]
            buttons[0].on_click(self.run)
        for control in controls.values():
            control.observe(self.clear if buttons else self.refresh, "value")
        style = ipywidgets.HTML(WHILE_LIVE.format(name=self.name))
        super().__init__([*controls.values(), *buttons, style, self.output])
        self.add_class(self.name)
        # A restored result is worked out once the controls show, so that the reader can interrupt it and change them.
        self.due = self.was_run if buttons else self.values() != self.defaults
        self.output.value = "" if buttons or self.due else self.result()

    def values(self) -> dict[str, Any]:
        return {name: control.value for name, control in self.controls.items()}

    def settings(self) -> dict[str, Any]:
        """Each value that the reader has changed, with the one that its control opened at."""
        pairs = {name: [self.defaults[name], value] for name, value in self.values().items()}
        plain = {name: pair for name, pair in pairs.items() if all(isinstance(x, str | int | float) for x in pair)}
        return {"changed": {name: pair for name, pair in plain.items() if pair[0] != pair[1]}, "was_run": self.was_run}

    def restore(self, changed: Mapping[str, Any] = {}, was_run: bool = False) -> bool:
        """A menu that now opens elsewhere, as at another first mismatch, is left there."""
        for name, (default, value) in changed.items():
            if not hasattr(self.controls[name], "options") or default == self.defaults[name]:
                with suppress(TraitError):  # it is no longer among the choices
                    self.controls[name].value = value
        return was_run

    def result(self) -> str:
        try:
            shown = self.show(**self.values())
            if not isinstance(shown, tuple):  # a result brings its plot; a DataFrame's `plot` is no method of ours
                shown = (shown, shown.plot()) if hasattr(shown, "summary") and hasattr(shown, "plot") else (shown,)
            return "".join(map(item_html, shown))
        except WorkbenchError as error:
            return to_html(f"Error: {error}", [])

    def say(self, text: str) -> None:
        self.output.value = f'<p role="status">{escape_html(text)}</p>'

    def clear(self, _: object = None) -> None:
        self.was_run, self.output.value = False, ""
        self.kept.keep(self.key, self.settings())
        self.saved.update(self.copy(), raw=True)

    def run(self, _: object = None) -> None:
        self.was_run = True
        self.refresh()

    def refresh(self, _: object = None) -> None:
        self.kept.keep(self.key, self.settings())
        self.say("Working…")
        try:
            with StatusLine(lambda text: self.say(f"Working… {text}"), delay=0):
                result = self.result()
            self.output.value = result
        except KeyboardInterrupt:
            self.say("Interrupted.")
        except Exception as error:  # a callback's traceback goes to a log that nobody opens
            self.say(f"{type(error).__name__}: {error}")
        self.saved.update(self.copy(), raw=True)

    def copy(self) -> dict[str, Any]:
        settings = ", ".join(f"{name} {value!r}" for name, value in self.values().items())
        page = SAVED.format(name=self.name, settings=escape_html(settings), body=self.output.value)
        return {"text/html": page, "text/plain": HINT, SETTINGS_TYPE: {self.key: self.settings()}}

    def _ipython_display_(self) -> None:
        display(self._repr_mimebundle_() | {"text/plain": ""}, raw=True)
        self.saved.display(self.copy(), raw=True)
        if self.due:
            self.refresh()


def explore(show: Callable[..., Any], **choices: Any) -> Any:
    """A control for each argument of `show`: a text box for a string, a menu for a list, or a widget of your own.

    What `show` returns is drawn below them: a result with its plot, or each item of a tuple. With a Textarea among the
    controls, it waits for a button. Running the cell again keeps what the reader has set.
    """
    return Explorer(show, {name: make_control(name, choice) for name, choice in choices.items()})


def drop_widgets(model: dict[str, Any], **_: Any) -> None:
    """A Jupyter server's `pre_save_hook`. It leaves only the saved copy of each `explore`, for any viewer to show."""
    for cell in model["content"].get("cells", ()) if model.get("type") == "notebook" else ():
        if any("".join(output.get("data", {}).get("text/plain", "")) == HINT for output in cell.get("outputs", ())):
            cell["outputs"] = [output for output in cell["outputs"] if WIDGET_TYPE not in output.get("data", ())]
