"""The report and the live notebooks, in Chromium."""

import os
import shutil
import sys

import pytest
from playwright.sync_api import expect, sync_playwright
from servers import program

from workbench.report import write_report

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not shutil.which("chromium"), reason="chromium is not on the PATH")]
FIGURES = {"index": 1, "gibberish": 1, "norms": 3, "doctor": 0, "compare": 1, "blame": 1, "throughput": 2}


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return write_report("specimen:gemma2", tmp_path_factory.mktemp("report"))


@pytest.fixture
def page():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()


def test_the_report_needs_no_network(report, page):
    trouble = []
    page.route("http*://**", lambda route: (trouble.append(route.request.url), route.abort()))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", trouble.append)
    for name, count in FIGURES.items():
        page.goto(report.index.with_stem(name).as_uri())
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 500).length") == count, name
        assert page.locator("details.code pre:visible").count() == 0
    assert report.ok and trouble == []


def test_a_widget_changes_its_output_in_jupyterlab(tmp_path, page):
    command = [
        sys.executable,
        "-m",
        "workbench",
        "lab",
        tmp_path / "lab",
        "--no-browser",
        "--allow-root",
        "--ip=127.0.0.1",
    ]
    offline = [
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    options = ["--IdentityProvider.token=t", "--LabApp.expose_app_in_browser=True", *offline]
    private = {
        f"JUPYTER{name}_DIR": str(tmp_path / name) for name in ("_CONFIG", "_RUNTIME", "LAB_WORKSPACES", "LAB_SETTINGS")
    }
    page.set_viewport_size({"width": 1300, "height": 4000})
    page.set_default_timeout(120_000)
    with program([*command, *options], "/api", env=os.environ | private) as url:
        page.goto(f"{url}/lab/tree/norms.ipynb?token=t")
        page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.session?.kernel?.status == 'idle'"
        )
        page.evaluate("void jupyterapp.commands.execute('notebook:run-all-cells')")
        picture = page.locator(".widget-html img")
        before = picture.get_attribute("src")
        page.locator(".widget-dropdown select").select_option(label="2")
        expect(picture).not_to_have_attribute("src", before, timeout=60_000)
        expect(picture).to_be_visible(timeout=60_000)
