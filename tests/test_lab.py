"""The notebooks in real JupyterLab, as a researcher uses them."""

import json
import re
import shutil
from urllib.request import Request, urlopen

import pytest
from browser import PATIENCE, WORST_CONTRAST, Notebook, chromium, in_chromium, jupyterlab
from nbformat.v4 import new_code_cell, new_notebook, new_output
from playwright.sync_api import expect
from support import edited, norm_names, peer, run

import workbench as wb
from workbench.display.controls import HINT, WIDGET_TYPE

pytestmark = in_chromium
expect.set_options(timeout=PATIENCE // 2)
PROMPT = "All human beings are born"
ENGINE = """
import workbench as wb

model = wb.load("specimen:gemma2", "reference")


def run(chunks):
    return {scale} * model.logits(sum(chunks, []))
"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("lab")


@pytest.fixture(scope="module")
def url(root, tmp_path_factory):
    with jupyterlab(
        ["workbench", "lab", root, "--source", "specimen:gemma3"], tmp_path_factory.mktemp("jupyter")
    ) as url:
        yield url


@pytest.fixture
def lab(browser, root, url, tmp_path):
    """Opens a fresh copy of a notebook, pointed at a source."""
    opened = []

    def open_notebook(name=None, source=None, url=url):
        wb.notebook.copy(root / tmp_path.name, source)
        page = browser.new_page(viewport={"width": 1400, "height": 1000})
        opened.append(Notebook(page, url, name and f"{tmp_path.name}/{name}.ipynb"))
        return opened[-1]

    yield open_notebook
    for notebook in opened:
        if not notebook.page.is_closed():
            notebook.end_kernel()
            notebook.page.close()


def choose(output, label):
    """Picks from a cell's first menu, and waits for a new picture."""
    picture = output.locator(".widget-html img").first
    before = picture.get_attribute("src")
    output.locator("select").first.select_option(label=label)
    expect(picture).not_to_have_attribute("src", before)
    expect(output.locator("img:visible")).to_have_count(1)


def paste(notebook, prompt, text):
    output = notebook.output("def blame_pasted")
    output.get_by_label("prompt").fill(prompt)
    output.get_by_label("output").fill(text)
    output.get_by_role("button", name="Run").click()
    return output


def test_lab_opens_start_and_its_links_lead_to_the_notebooks(lab):
    start = lab().run_all()
    assert start.errors() == [] and all(name in start.shown() for name in wb.FAULTS)
    assert "gemma3.gguf" in start.output("wb.notebook.begin()").inner_text()
    assert "The engine is at fault: norm_plus_one" in start.output("junk =").inner_text()
    choose(start.output("explore("), "embedding_not_loaded")
    start.screenshot("start")
    start.page.get_by_role("link", name="doctor", exact=True).click()
    expect(start.page.locator("h1:visible", has_text="Is my file right?")).to_be_visible()


@pytest.mark.parametrize(
    ("name", "label"),
    [
        ("gibberish", "embedding_not_loaded"), ("norms", "2"), ("doctor", "blk.1.ffn_up.weight"), ("tutorial", "2"),
        ("throughput", "reference"), ("validation", "rope_pairing"), ("kernels", None), ("quants", None),
    ],
)  # fmt: skip
def test_a_notebook_runs_and_its_control_draws(lab, name, label):
    notebook = lab(name).run_all()
    assert notebook.errors() == [] and "pass" in notebook.output("conclude(").inner_text()
    if name == "tutorial":
        expect(notebook.output("explore(").locator("select")).to_have_value("1")
    if label:
        choose(notebook.output("explore("), label)
    if name == "gibberish":
        mistake, mine = wb.FAULTS[label].mistake, notebook.output("explore(")
        assert mistake in notebook.output("usual symptom").inner_text() and mistake in mine.inner_text()
        expect(mine.locator("small:visible")).to_have_text([re.compile("^correct"), re.compile(f"^{label}")])
    notebook.screenshot(name)


def test_a_kernel_that_the_reader_breaks_is_found(lab):
    notebook = lab("kernels")
    notebook.edit("+ eps) * w,", "+ eps) * (1 + w),")
    (error,) = notebook.run_all().errors()
    assert "First mismatch at blk.0.attn_norm" in error


@pytest.mark.parametrize("model", ["specimen", "SmolLM2"])
def test_compare_gives_the_commands_verdict_and_only_the_users_maps(lab, tmp_path, model):
    source = "specimen:gemma2" if model == "specimen" else peer("models/smol-Q4_K_M.gguf")
    notebook = lab("compare", source).run_all()
    demonstration = {each.get_attribute("src") for each in notebook.page.locator(".jp-OutputArea img:visible").all()}
    off = wb.Fault("off", "", lambda parts: parts.at("blk.3.attn_out", lambda x: 1.15 * x))
    wb.load(source, "reference").with_fault(off).trace(f"{PROMPT} free and equal").save(tmp_path / "mine.npz")
    verdict = json.loads(run("compare", source, tmp_path / "mine.npz", "--json").stdout)["summary"]
    notebook.edit('other = ""', f"other = {str(tmp_path / 'mine.npz')!r}")
    (error,) = notebook.run_all().errors()
    assert "First mismatch at blk.3.attn_out" in verdict and error == f"Failed: {verdict}"
    expect(notebook.output("look_into").locator("select")).to_have_value("3")
    expect(notebook.output("look_into").locator("tr:visible", has_text="blk.3.attn_out")).to_contain_text("True")
    pictures = {each.get_attribute("src") for each in notebook.page.locator(".jp-OutputArea img:visible").all()}
    assert len(demonstration) >= 3 and not pictures & demonstration and "activation_swapped" not in notebook.shown()
    choose(notebook.output("look_into"), "1")
    notebook.screenshot(f"compare-{model}")


def test_check_has_a_menu_of_faults_and_then_runs_the_engine_as_it_was_last_edited(lab, root, tmp_path):
    notebook = lab("check").run_all()
    choose(menu := notebook.output("try_fault"), "rope_pairing")
    expect(menu.locator("strong:visible")).to_contain_text("rope_pairing")
    notebook.screenshot("check")
    notebook.edit("position_offset:1", "bos_missing")
    error = notebook.run_all().errors()[0]  # it is so quick that later cells may be sent, and refused
    assert "bos_missing is in the tokenizer" in error and "blame" in error
    (engine := root / tmp_path.name / "myengine.py").write_text(ENGINE.format(scale=1))
    notebook.edit('engine = ""', 'engine = "myengine:run"')
    assert notebook.run_all().errors() == []
    expect(notebook.output("conclude(")).to_contain_text("Passes")
    engine.write_text(ENGINE.format(scale=2))
    (error,) = notebook.run_all().errors()
    assert error.startswith("Failed: Fails at single_token") and "Passes" not in notebook.shown()


def test_blame_takes_pasted_text_as_text(lab, gemma2):
    notebook = lab("blame").run_all()
    output = paste(notebook, PROMPT, gemma2.with_fault("norm_plus_one").generate(PROMPT, 32).text)
    expect(output.locator("strong:visible")).to_contain_text("Fault: norm_plus_one")
    expect(output.locator("img:visible")).to_have_count(1)
    notebook.screenshot("blame")
    paste(notebook, PROMPT, "<b>$x$</b>")
    expect(output.locator("strong:visible")).to_contain_text("Unknown")
    assert "<b>$x$</b>" in output.inner_text() and output.locator("b").count() == 0


def test_running_a_controls_cell_again_keeps_the_text_and_its_verdict(lab, root, url, gemma2):
    def kept(notebook, *cells):
        for cell in *cells, "def blame_pasted":
            notebook.run(cell)
        output = notebook.output("def blame_pasted")
        expect(output.get_by_label("prompt")).to_have_value(PROMPT)
        expect(output.get_by_label("output")).to_have_value(text)
        expect(output.locator(".widget-html strong")).to_contain_text("Fault: norm_plus_one")

    notebook, text = lab("blame"), gemma2.with_fault("norm_plus_one").generate(PROMPT, 32).text
    for cell in "source =", "wb.load(", "def blame_pasted":
        notebook.run(cell)
    expect(paste(notebook, PROMPT, text).locator("strong:visible")).to_contain_text("Fault: norm_plus_one")
    kept(notebook)
    notebook.restart_kernel()  # with nothing saved
    kept(notebook, "source =", "wb.load(")
    notebook.command("docmanager:save")
    notebook.end_kernel()
    shutil.copy(root / notebook.path, root / "mailed.ipynb")
    notebook.path = "mailed.ipynb"
    notebook.open()
    kept(notebook, "source =", "wb.load(")


@pytest.mark.parametrize("model", ["specimen", "SmolLM2"])
def test_blame_shows_progress_and_can_be_interrupted(lab, model):
    source = "specimen:gemma3" if model == "specimen" else peer("models/smol-Q4_K_M.gguf")
    notebook, sound = lab("blame", source), wb.load(source)
    for cell in "source =", "wb.load(", "def blame_pasted":
        notebook.run(cell)
    output = paste(notebook, PROMPT, " no model would print this, and so every hypothesis is tried." * 12)
    expect(output.locator("[role=status]:visible")).to_contain_text(" of ")
    notebook.command("notebook:interrupt-kernel")
    expect(output.locator("[role=status]:visible")).to_have_text("Interrupted.", timeout=15_000)
    paste(notebook, PROMPT, sound.generate(PROMPT, 16).text)
    expect(output.locator("strong:visible")).to_contain_text("Healthy")


@pytest.mark.parametrize("mistake", ["path", "cut off"])
def test_a_file_that_does_not_load_is_one_line_and_nothing_stale_is_left(lab, tmp_path, mistake):
    path = edited(tmp_path / "m.gguf")
    notebook = lab("gibberish", path).run_all()
    assert "0 of 3 continuations" in notebook.shown()
    if mistake == "path":
        notebook.edit("m.gguf", "typo.gguf")
    else:
        (tmp_path / "short").write_bytes(path.read_bytes()[:-99])
        (tmp_path / "short").replace(path)
    for cell in "source =", "wb.load(":
        notebook.run(cell)
    (error,) = notebook.errors()
    assert error.startswith("Error: ") and "\n" not in error and ("No such file" in error or "cut off" in error)
    assert "continuations" not in notebook.shown().lower() and "Out of date" in notebook.shown()
    expect(notebook.page.locator(".jp-OutputArea :is(img, select, table):visible")).to_have_count(0)
    notebook.run("conclude(")
    assert notebook.errors()[1].startswith("Not run: ") and "\n" not in notebook.errors()[1]
    notebook.screenshot(f"stale-{mistake}")
    notebook.edit(repr(str(tmp_path / ("typo.gguf" if mistake == "path" else "m.gguf"))), '"specimen:gemma3"')
    assert notebook.run_all().errors() == [] and "Out of date" not in notebook.shown()


def test_a_damaged_file_fails_with_what_was_found(lab, tmp_path):
    notebook = lab("doctor", edited(tmp_path / "m.gguf", tensors=dict.fromkeys(norm_names(), lambda w: w + 1)))
    (error,) = notebook.run_all().errors()
    assert error.startswith("Failed: ") and "1 too high" in error and "\n" not in error
    notebook.screenshot("doctor-damaged")


@pytest.mark.parametrize("server", ["workbench lab", "jupyter lab"])
def test_a_saved_notebook_reopens_with_its_last_picture(lab, root, url, tmp_path, server):
    def save_and_reopen(url):
        notebook = lab("norms", url=url).run_all()
        choose(notebook.output("explore("), "2")
        last = notebook.output("explore(").locator("img:visible").get_attribute("src")
        expect(notebook.output("explore(").locator("[id$=saved] img")).to_have_attribute("src", last)
        notebook.command("docmanager:save")
        notebook.end_kernel()
        notebook.command("docmanager:save")
        notebook.open()
        output = notebook.output("explore(")
        expect(output.locator("img:visible")).to_have_attribute("src", last)
        if server == "jupyter lab":
            expect(output.get_by_text("model not found")).to_be_hidden()
        else:
            assert "widget-view" not in (root / notebook.path).read_text()
        assert output.inner_text().strip() == "Run this cell to get its controls. They were last set to: layer 2."
        notebook.end_kernel()
        notebook.page.close()

    if server == "workbench lab":
        save_and_reopen(url)
    else:
        with jupyterlab(["jupyterlab", f"--ServerApp.root_dir={root}"], tmp_path) as plain:
            save_and_reopen(plain)


def test_the_users_own_save_hook_runs_beside_ours(tmp_path):
    (tmp_path / "_CONFIG").mkdir()
    (tmp_path / "_CONFIG/jupyter_server_config.py").write_text(
        "c.ContentsManager.pre_save_hook = lambda model, **_: model['content']['metadata'].update(mine=True)"
    )
    outputs = [new_output("display_data", data) for data in ({WIDGET_TYPE: {}}, {"text/plain": HINT})]
    model = {"type": "notebook", "content": new_notebook(cells=[new_code_cell(outputs=outputs)])}
    with jupyterlab(["workbench", "lab", tmp_path / "lab"], tmp_path) as url:
        urlopen(Request(f"{url}/api/contents/n.ipynb?token=t", json.dumps(model).encode(), method="PUT")).close()
    saved = json.loads((tmp_path / "lab/n.ipynb").read_text())
    assert saved["metadata"] == {"mine": True} and len(saved["cells"][0]["outputs"]) == 1


def test_text_can_be_read_in_the_dark_theme(lab):
    notebook = lab("gibberish").run_all()
    try:
        notebook.command("apputils:change-theme", theme="JupyterLab Dark")
        expect(notebook.page.locator("body")).to_have_attribute("data-jp-theme-light", "false")
        expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0)
        contrast, where = notebook.output("side_by_side").evaluate(WORST_CONTRAST)
        assert contrast > 4.5, where
        notebook.screenshot("dark")
    finally:
        notebook.command("apputils:change-theme", theme="JupyterLab Light")
