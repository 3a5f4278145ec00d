"""The report's pages in Chromium, as a reviewer gets them: wide and narrow, light and dark."""

import hashlib
import io
import re
import shlex
import shutil
from pathlib import Path

import matplotlib.image
import numpy as np
import pytest
from browser import WORST_CONTRAST, chromium, in_chromium, screenshot
from support import ROOT, edited, norm_names, peer, run

import workbench as wb
from workbench.files.source import resolve
from workbench.report.notebooks import USUAL, defaults

pytestmark = in_chromium
FIGURES = {"index": 1, "gibberish": 1, "norms": 4, "doctor": 0, "compare": 3, "blame": 1, "throughput": 2}
SCREENS = {"wide": {"width": 1280, "height": 800}, "narrow": {"width": 390, "height": 844}}
# For each kind of file: the command's status, the verdict, and the model as every page must give it.
CASES = {
    "healthy": (0, "gemma2.gguf passes every check", ["gemma2 specimen", "1.64 million", "Q4_0", "1.4 MB"]),
    "damaged": (1, "my model.gguf is damaged: all 17 norms", ["gemma2 specimen", "1.64 million", "Q4_0", "1.4 MB"]),
    "cut off": (2, "half.gguf does not load", ["half.gguf", "0.7 MB"]),
    "SmolLM2": (0, "smol-Q4_K_M.gguf passes every check", ["llama", "135 million", "Q4_K_M"]),
}
# A figure's labels have 9 points or more, which is 12.5 pixels at the 100 to the inch that its width is given in.
SMALLEST_LABEL = """() => Math.min(99, ...[...document.images].map(image => {
  const source = [...image.parentElement.children].find(each => (each.srcset || each.src) == image.currentSrc);
  return 12.5 * image.clientWidth / source.getAttribute("width");
}))"""

# With every fold open, the elements that hold more than they show.
CLIPPED = """() => {
  document.querySelectorAll("details").forEach(each => each.open = true);
  const clipped = each => each.clientWidth && each.scrollWidth > each.clientWidth + 1;
  return [...document.querySelectorAll("body *")].filter(clipped).map(each => each.outerHTML.slice(0, 200));
}"""


@pytest.fixture(scope="module")
def reports(tmp_path_factory):
    """Makes each case's report once. Returns the model's path, the report's folder and the finished command."""
    made = {}

    def report(case):
        if case not in made:
            folder = tmp_path_factory.mktemp("private")
            source = resolve("specimen:gemma2")
            if case == "damaged":  # with a short context, which our own texts must fit
                shifted = dict.fromkeys(norm_names(), lambda w: w + 1)
                source = edited(folder / "my model.gguf", keys={"gemma2.context_length": 256}, tensors=shifted)
            elif case == "cut off":  # over the pages of a run that passed
                shutil.copytree(report("healthy")[1], folder / "out")
                (folder / "half.gguf").write_bytes(source.read_bytes()[:700_000])
                source = folder / "half.gguf"
            elif case == "SmolLM2":
                source = peer("models/smol-Q4_K_M.gguf")
            quick = [] if case == "healthy" else ["-p", "depths", "[0, 64]", "-p", "seconds", "1"]
            made[case] = source, folder / "out", run("report", source, "-o", folder / "out", *quick)
        return made[case]

    return report


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, reports):
    page = browser.new_page()

    def open_page(case, name="index", screen="wide", theme="light"):
        page.set_viewport_size(SCREENS[screen])
        page.emulate_media(color_scheme=theme)
        page.goto((reports(case)[1] / f"{name}.html").as_uri())
        return page

    yield open_page
    page.close()


@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("case", CASES)
def test_the_first_screen_holds_the_model_and_one_verdict(reports, visit, case, screen):
    (status, verdict, _), done, page = CASES[case], reports(case)[2], visit(case, screen=screen)
    assert done.returncode == status, done.stdout + done.stderr
    assert page.locator("h1").all_inner_texts() == [verdict] and page.locator(".verdict").count() == 1
    header, box = page.locator("header").bounding_box(), page.locator(".verdict").bounding_box()
    assert header["y"] < box["y"] and box["y"] + box["height"] < SCREENS[screen]["height"]


@pytest.mark.parametrize("case", CASES)
def test_every_page_names_its_model_and_no_local_path(reports, visit, case):
    source, folder, _ = reports(case)
    facts = [*CASES[case][2], source.name, hashlib.sha256(source.read_bytes()).hexdigest()]
    for name in FIGURES:
        header = visit(case, name).locator("header").inner_text()
        assert [fact for fact in facts if fact not in header] == []
        page = re.sub(r'base64,[^"]*', "", (folder / f"{name}.html").read_text())
        assert [path for path in (source.parent, folder.parent, ROOT, Path.home()) if f"{path}/" in page] == []
        assert "CheckFailed" not in page and "Traceback" not in page


@pytest.mark.parametrize("theme", ["light", "dark"])
@pytest.mark.parametrize("screen", SCREENS)
@pytest.mark.parametrize("case", CASES)
def test_every_page_can_be_read(visit, case, screen, theme):
    for name in FIGURES:
        page = visit(case, name, screen, theme)
        screenshot(page, f"{case}-{name}-{screen}-{theme}")
        assert page.evaluate("document.documentElement.scrollWidth") <= SCREENS[screen]["width"], name
        assert page.evaluate(SMALLEST_LABEL) > 11, name
        contrast, where = page.locator("body").evaluate(WORST_CONTRAST)
        assert contrast > 4, (name, where)
        assert (page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(255, 255, 255)") == (
            theme == "light"
        )
        assert page.evaluate(CLIPPED) == [], name


def test_a_phone_names_each_figure_of_a_wide_table(visit):
    cells = visit("healthy", "throughput", "narrow").locator("tbody tr").first.locator("td")
    names = cells.evaluate_all("cells => cells.map(cell => getComputedStyle(cell, '::before').content)")
    assert names[:3] == ['"program"', '"depth"', '"prefill tok/s"']


@pytest.mark.parametrize(("theme", "lightness"), [("light", 1), ("dark", 0.1)])
def test_a_figure_has_the_pages_background(visit, theme, lightness):
    for image in visit("healthy", "throughput", theme=theme).locator("img").all():
        pixels = matplotlib.image.imread(io.BytesIO(image.screenshot()))[..., :3]
        assert np.median(pixels) == pytest.approx(lightness, abs=0.05) and np.ptp(pixels) > 0.7


def test_every_failing_page_gives_the_cause_and_the_remedy(visit):
    for name in "gibberish", "norms", "doctor", "throughput":
        box = visit("damaged", name).locator(".verdict.fail").inner_text()
        assert "+1 was added twice" in box and "--repair 'my model-mended.gguf'" in box, name


def test_gibberish_says_what_its_faults_are_and_what_its_columns_count(visit):
    page = visit("healthy", "gibberish")
    assert all(wb.FAULTS[name].mistake in page.inner_text("body") for name in defaults("gibberish")["faults"])
    columns = [name for name in page.locator("thead th").all_inner_texts() if "scripts" in name]
    assert len(columns) == len(set(columns)) == 2
    assert wb.FAULTS["norm_plus_one"].mistake in visit("healthy").inner_text("#demonstrations")


def test_the_report_needs_no_network(visit):
    page, trouble = visit("healthy"), []
    page.route("http*://**", lambda route: (trouble.append(route.request.url), route.abort()))
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", trouble.append)
    for name, count in FIGURES.items():
        visit("healthy", name)
        assert page.evaluate("[...document.images].filter(image => image.naturalWidth > 500).length") == count, name
        assert page.locator("details.code pre:visible, script").count() == 0
    assert trouble == []


def test_a_damaged_files_index_gives_the_cause_its_evidence_and_a_command_that_mends_it(reports, visit):
    page, folder = visit("damaged"), reports("damaged")[0].parent
    assert "1 too high: the converter's +1 was added twice" in page.locator(".verdict").inner_text()
    program, *words = shlex.split(page.locator(".command").inner_text())
    run(*words, cwd=folder)
    assert program == "workbench" and run("doctor", words[-1], cwd=folder).returncode == 0
    page.locator(".verdict a").click()
    assert page.url.endswith("doctor.html") and "--repair" in page.locator(".verdict").inner_text()
    assert "1 too high" in page.locator("tr", has_text="FAIL").last.inner_text()


@pytest.mark.parametrize("case", ["healthy", "damaged", "SmolLM2"])
def test_demonstrations_stand_apart_from_findings(visit, case):
    page = visit(case)
    findings, demonstrations = page.locator("#findings").inner_text(), page.locator("#demonstrations").inner_text()
    assert not re.search("on purpose|norm_plus_one", findings) and not re.search("Fail|stopped", demonstrations)
    assert page.locator("#demonstrations .line b").all_inner_texts() == ["Demo", "Demo"]
    assert "First mismatch at blk.0.ffn_act" in demonstrations


def test_no_page_of_an_earlier_run_outlives_a_file_that_does_not_load(reports, visit):
    assert "cut off" in visit("cut off").locator(".verdict").inner_text()
    assert reports("cut off")[2].stderr.count("\n") == 1
    for name in "index", *USUAL:
        assert not re.search("[Pp]ass|gemma2", visit("cut off", name).locator("body").inner_text())


@pytest.mark.parametrize("case", ["healthy", "SmolLM2"])
def test_throughput_has_one_figure(visit, case):
    texts = [visit(case, name).locator("body").text_content() for name in ("index", "throughput")]
    ((prefill, _),) = {each for text in texts for each in re.findall(r"Prefill ([\d,.]+) and decode ([\d,.]+)", text)}
    page = visit(case, "throughput")
    at_depth_0 = page.locator("tr").filter(has=page.locator("td:first-child", has_text="cpu")).all()
    figures = [
        row.locator("td").nth(2).text_content() for row in at_depth_0 if row.locator("td").nth(1).text_content() == "0"
    ]
    number = float(prefill.replace(",", ""))
    assert [float(each.replace(",", "")) for each in figures] == pytest.approx([number, number], rel=1e-3)


def test_correct_russian_is_not_red(visit):
    page = visit("healthy", "gibberish")
    style = page.locator('span[title="Cyrillic"]').first.get_attribute("style")
    red, green, blue = bytes.fromhex(re.search(r"#(\w{6})", style)[1])
    assert red < max(green, blue)
