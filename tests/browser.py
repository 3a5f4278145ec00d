"""Chromium, and JupyterLab in it. With $WORKBENCH_SCREENSHOTS set to a folder, the tests leave pictures there."""

import os
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from servers import program

in_chromium = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")]
PATIENCE = 180_000  # milliseconds
NOTEBOOK = "(window.jupyterapp?.shell.currentWidget)"
# The lowest contrast, as WCAG measures it, of any visible text under an element. Colours are read back from a canvas.
WORST_CONTRAST = """root => {
  const canvas = new OffscreenCanvas(1, 1).getContext("2d", {willReadFrequently: true});
  const luminance = colours => {
    for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
    const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map(c => (c / 255) ** 2.2);
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  };
  let worst = [21, ""];
  for (const each of root.querySelectorAll("*")) {
    if (!each.checkVisibility() || ![...each.childNodes].some(n => n.nodeType == 3 && n.data.trim())) continue;
    const behind = [];
    for (let up = each; up; up = up.parentElement) behind.unshift(getComputedStyle(up).backgroundColor);
    const [a, b] = [["white", ...behind], ["white", ...behind, getComputedStyle(each).color]].map(luminance);
    if (Math.max(a / b, b / a) < worst[0]) worst = [Math.max(a / b, b / a), each.outerHTML.slice(0, 200)];
  }
  return worst;
}"""


@contextmanager
def chromium():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"))


def screenshot(page, name):
    if folder := os.environ.get("WORKBENCH_SCREENSHOTS"):
        page.screenshot(path=Path(folder, f"{name}.png"), full_page=True)


@contextmanager
def jupyterlab(words, private):
    """Runs `python -m WORDS` as a JupyterLab on loopback, which asks nothing of any other host. Yields its URL."""
    options = [
        "--no-browser", "--allow-root", "--ip=127.0.0.1", "--IdentityProvider.token=t",
        "--LabApp.expose_app_in_browser=True", "--LabApp.news_url=None", "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
    ]  # fmt: skip
    kinds = "_CONFIG", "_DATA", "_RUNTIME", "LAB_WORKSPACES", "LAB_SETTINGS"
    folders = {f"JUPYTER{kind}_DIR": str(private / kind) for kind in kinds}
    (settings := private / "LAB_SETTINGS/@jupyterlab/notebook-extension").mkdir(parents=True, exist_ok=True)
    (settings / "tracker.jupyterlab-settings").write_text('{"windowingMode": "none"}')  # every cell is in the page
    with program([sys.executable, "-m", *words, *options], "/api", env=os.environ | folders) as url:
        yield url


class Notebook:
    """One that is open in JupyterLab. A cell is named by some of its source."""

    def __init__(self, page, url, path=""):
        self.page, self.url, self.path = page, url, path
        page.set_default_timeout(PATIENCE)
        self.open()

    def open(self):
        self.page.goto(f"{self.url}/lab/tree/{self.path}?token=t&reset" if self.path else f"{self.url}/?token=t")
        self.wait_until_idle()

    def wait_until_idle(self):
        self.page.wait_for_function(f"{NOTEBOOK}?.sessionContext?.session?.kernel?.status == 'idle'")

    def command(self, name, **arguments):
        self.page.evaluate(
            "async ([n, a]) => { await jupyterapp.commands.execute(n, a).catch(() => 0) }", [name, arguments]
        )

    def run_all(self):
        self.command("notebook:run-all-cells")
        self.wait_until_idle()
        return self

    def index(self, words):
        sources = self.page.evaluate(
            f"{NOTEBOOK}.content.widgets.map(c => c.model.type == 'code' && c.model.sharedModel.source)"
        )
        return next(index for index, source in enumerate(sources) if source and words in source)

    def run(self, words):
        self.page.evaluate(
            f"i => {{ {NOTEBOOK}.content.deselectAll(); {NOTEBOOK}.content.activeCellIndex = i }}", self.index(words)
        )
        self.command("notebook:run-cell")
        self.wait_until_idle()

    def edit(self, old, new):
        cell = f"{NOTEBOOK}.content.widgets[i].model.sharedModel"
        change = f"([i, a, b]) => {{ {cell}.source = {cell}.source.replace(a, () => b) }}"
        self.page.evaluate(change, [self.index(old), old, new])

    def output(self, words):
        return self.page.locator(".jp-Notebook:visible .jp-Cell").nth(self.index(words)).locator(".jp-OutputArea").first

    def shown(self):
        """The text of every output that can be seen."""
        return "\n".join(self.page.locator(".jp-Notebook:visible .jp-OutputArea").all_inner_texts())

    def errors(self):
        errors = self.page.locator('.jp-Notebook:visible [data-mime-type="application/vnd.jupyter.stderr"]')
        return [text.strip() for text in errors.all_inner_texts()]

    def restart_kernel(self):
        self.page.evaluate(f"{NOTEBOOK}.sessionContext.restartKernel()")
        self.wait_until_idle()

    def end_kernel(self):
        self.page.evaluate(f"{NOTEBOOK}.sessionContext.shutdown()")

    def screenshot(self, name):
        if os.environ.get("WORKBENCH_SCREENSHOTS"):
            size = self.page.viewport_size
            height = self.page.evaluate(
                f"{NOTEBOOK}.content.widgets.reduce((sum, cell) => sum + cell.node.offsetHeight, 200)"
            )
            self.page.set_viewport_size(size | {"height": min(height, 12000)})
            self.page.evaluate(f"{NOTEBOOK}.content.scrollToItem(0)")
            self.page.wait_for_timeout(1000)
            screenshot(self.page, f"lab-{name}")
            self.page.set_viewport_size(size)
