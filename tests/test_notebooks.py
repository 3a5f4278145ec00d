"""The notebooks as papermill runs them, controls included, and what `wb.notebook` gives them."""

import ast
import re
import struct
import sys

import ipywidgets
import nbformat
import papermill
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell, new_notebook
from support import ROOT, edited, norm_names

import workbench as wb
from workbench.display.controls import KeptSettings
from workbench.display.kernel import variables
from workbench.report.notebooks import NOTEBOOKS, defaults, notebook_path
from workbench.result import Conclusion

OUTSIDE = {"IPython.display", "ipywidgets", "pandas", "torch", "triton", "triton.language", *sys.stdlib_module_names}
# Our terms. A notebook that uses one sets it in italics somewhere, where it is explained.
TERMS = ("tap", "tolerance", "specimen", "fault", "perplexity", "logit gap", "hypothesis", "back end", "entropy")


def cells(name, kind):
    return [cell.source for cell in nbformat.read(notebook_path(name), 4).cells if cell.cell_type == kind]


def outputs(*sources):
    """Runs cells one by one, as Shift-Enter does. Returns the text that each is left showing."""
    notebook = new_notebook(cells=[new_code_cell(source) for source in sources])
    NotebookClient(notebook, allow_errors=True).execute()
    return [
        "\n".join(line for each in cell.outputs for line in each.get("traceback") or [each.data["text/plain"]])
        for cell in notebook.cells
    ]


def test_every_notebook_is_listed_and_start_leads_to_the_rest():
    assert sorted(NOTEBOOKS) == sorted(path.stem for path in (ROOT / "notebooks").glob("*.ipynb"))
    assert set(re.findall(r"\((\w+)\.ipynb\)", "".join(cells("start", "markdown")))) == set(NOTEBOOKS) - {"start"}


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_is_stored_clean_and_uses_public_names_only(name):
    assert not any(cell.get("outputs") for cell in nbformat.read(notebook_path(name), 4).cells)
    code = cells(name, "code")
    assert "wb.notebook.begin()" in code[1] and "wb.notebook.conclude(" in code[-1]
    public = {"wb": wb.__all__, "wb.notebook": wb.notebook.__all__, "wb.kernels": dir(wb.kernels)}
    manual = (ROOT / "docs/library.md").read_text() + (ROOT / "docs/notebooks.md").read_text()
    for node in ast.walk(ast.parse("\n".join(code))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert getattr(node, "module", node.names[0].name) in {*OUTSIDE, "workbench"}
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            assert not node.attr.startswith("_") and node.attr in public.get(owner, [node.attr])
            if owner in (*public, "model", "model.config"):
                assert re.search(rf"[`.]{node.attr}\b", manual), f"{owner}.{node.attr} is not in the manual"


@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_explains_the_terms_that_it_uses(name):
    prose = re.sub(r"`[^`]*`|^[#|].*", "", "\n".join(cells(name, "markdown")), flags=re.MULTILINE).lower()
    assert [term for term in TERMS if re.search(rf"\b{term}\b", prose) and not re.search(rf"\b{term}s?\*", prose)] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", NOTEBOOKS)
def test_a_notebook_passes_under_papermill(tmp_path, name):
    """On Gemma 4 with a short context, since the browser's tests have the default source."""
    path = edited(tmp_path / "m.gguf", "specimen:gemma4", keys={"gemma4.context_length": 96})
    quick = {"seconds": 1.0} if name == "throughput" else {}
    ran = papermill.execute_notebook(notebook_path(name), tmp_path / "out.ipynb", {"source": str(path), **quick})
    shown = [output.get("data", {}) for cell in ran.cells for output in cell.get("outputs", ())]
    assert shown[-1][Conclusion.MEDIA_TYPE]["failed"] == {}
    assert not any("Error: " in data.get("text/html", "") for data in shown if "controls" in data.get("text/plain", ""))


@pytest.mark.slow
def test_the_demonstration_of_quants_has_losses_to_show():
    shown = outputs(
        *cells("quants", "code"), "bool(costs.table.kl.min() > 0 and costs.table.kl.is_monotonic_increasing)"
    )
    assert shown[-1] == "True" and "loses most in" in shown[4] and "A recipe of" in shown[6]


@pytest.mark.slow
def test_the_recipe_of_quants_passes_on_an_imatrix(tmp_path):
    name, path = b"blk.0.ffn_down.weight", tmp_path / "imatrix.dat"
    columns = wb.load("specimen:gemma2").tensors[name.decode()].columns
    path.write_bytes(struct.pack(f"<ii{len(name)}sii{columns}f", 1, len(name), name, 1, columns, *[1.0] * columns))
    parameters, *steps = cells("quants", "code")
    shown = outputs(
        parameters, f"imatrix, chunks, map_tokens = {str(path)!r}, 1, 16", *steps, "losses.recipe().command"
    )
    assert f"--imatrix {path}" in shown[-1]


@pytest.mark.parametrize(
    ("cell", "reads", "writes"),
    [
        ("import a; from b import c; x = a.f(c, y); x", "y", "x"),
        ("x = x + [y * i for i in z]", "xyz", "x"),
        ("def f(n): return f(n) + g() + y\ndef g(): pass", "y", "fg"),
        ("for i in x: y = i\ndel z", "x", "iyz"),
    ],
)
def test_what_a_cell_needs_and_sets(cell, reads, writes):
    assert variables(ast.parse(cell)) == (set(reads), set(writes))


@pytest.mark.slow
def test_no_cell_runs_on_what_a_failed_cell_left():
    begin = "import workbench as wb; wb.notebook.begin(); model = wb.load(source); model"
    shown = outputs(
        "source = 'specimen:gemma2'; other = 'specimen:gemma2'", begin, "notes = [1]; notes",
        "result = wb.compare(model, other); result.ok", "verdict = result.summary", "model.name",
        "result = wb.compare(model, 'typo.gguf')", "verdict", "model.name, notes",
        "result = wb.compare(model, other); verdict = result.ok", "verdict",
    )  # fmt: skip
    assert shown[2] == "[1]" and shown[5] == "'gemma2.gguf'" and shown[8] == "('gemma2.gguf', [1])"
    assert shown[6].startswith("Error: No such file: typo.gguf") and "\n" not in shown[6]
    assert shown[7].startswith("Not run: verdict is out of date") and shown[10] == "True"


@pytest.mark.slow
def test_a_model_that_is_loaded_again_outdates_its_results():
    begin = "import workbench as wb; wb.notebook.begin(); model = wb.load()"
    shown = outputs(begin, "name = model.name", "name", "1 + 1", begin, "name", "[name for name in 'ab']")
    assert shown[2].startswith("Out of date") and shown[3] == "2"
    assert shown[5].startswith("Not run") and shown[6] == "['a', 'b']"


@pytest.mark.slow
@pytest.mark.parametrize("begin", ["wb.notebook.begin()", ""])
def test_a_long_cell_shows_progress_and_leaves_none(begin):
    code = """
import time
from workbench.progress import progress, working
seen = []
publisher = get_ipython().display_pub
publish = publisher.publish
publisher.publish = lambda data, *a, **k: seen.append(data["text/plain"]) or publish(data, *a, **k)
with working("waiting"):
    for _ in progress(range(3), "Nap"): time.sleep(0.7)
"""
    shown = outputs(f"import workbench as wb; {begin}", code, "seen[0]")
    assert shown[1] == "" and re.fullmatch(r"'waiting; Nap: \d of 3 \(\d+ s\)'", shown[2])


@pytest.mark.slow
def test_norms_names_a_missing_one_and_how_to_mend_it(tmp_path):
    path = edited(tmp_path / "m.gguf", tensors=dict.fromkeys(norm_names(), lambda w: w - 1))
    parameters, *rest = cells("norms", "code")
    last = outputs(f"{parameters}\nsource = {str(path)!r}", *rest)[-1].splitlines()[-1]
    assert last.startswith("Failed: ") and "+1 is missing" in last and "doctor m.gguf --repair" in last


@pytest.mark.parametrize(
    ("name", "parameter"), [("validation", "markdown_file"), ("doctor", "repair_to"), ("check", "baseline_to")]
)
def test_a_notebook_refuses_an_output_before_its_work(tmp_path, name, parameter):
    (mine := tmp_path / "notes.txt").write_text("mine")
    with pytest.raises(wb.WorkbenchError, match="would be lost"):
        exec(cells(name, "code")[1], defaults(name) | {"source": "absent.gguf", parameter: str(mine)})


def test_an_undecided_notebook_says_what_would_decide(gemma2):
    diagnosis = wb.doctor(gemma2, probe=False)
    with pytest.raises(wb.notebook.CheckFailed, match="shifted norms") as raised:
        wb.notebook.conclude(diagnosis.summary, {"0 errors": True}, of=diagnosis)
    assert raised.value.label == "Undecided"


def test_a_choice_is_kept_unless_its_menu_now_opens_elsewhere(monkeypatch):
    def layers(first):
        return wb.notebook.explore(lambda layer: layer, layer=ipywidgets.Dropdown(options=range(4), value=first))

    kept = KeptSettings(None)
    monkeypatch.setattr("workbench.display.controls.of_this_cell", lambda: (kept, "cell"))
    layers(1).controls["layer"].value = 3
    assert (layers(1).values(), layers(2).values()) == ({"layer": 3}, {"layer": 2})


def test_a_failed_check_says_what_was_found():
    with pytest.raises(wb.notebook.CheckFailed, match=r"^3 errors$"):
        wb.notebook.conclude("Damaged", {"No errors": (False, "3 errors"), "No warnings": (True, "None")})
    with pytest.raises(AssertionError, match=r"^Damaged$"):  # as the first release's notebooks call it
        wb.notebook.conclude("Damaged", {"No errors": False})


@pytest.mark.parametrize(
    ("error", "shown"),
    [(KeyboardInterrupt(), "Interrupted."), (wb.WorkbenchError("<b>"), "Error: &lt;b&gt;"), (KeyError(1), "KeyError")],
)
def test_a_control_that_stops_says_why(error, shown):
    def show(choice):
        if choice:
            raise error
        return "fine"

    explorer = wb.notebook.explore(show, choice=[0, 1])
    explorer.children[0].value = 1
    assert shown in explorer.output.value and "Working" not in explorer.output.value


def test_copies_point_at_a_source_from_any_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = edited(tmp_path / 'it\'s "my" \\1 модель.gguf')
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/norms.ipynb").write_text("mine")
    assert wb.notebook.copy("mine", path.name) == ["norms"] and (tmp_path / "mine/norms.ipynb").read_text() == "mine"
    for name in set(NOTEBOOKS) - {"norms"}:
        values = {}
        exec(nbformat.read(tmp_path / f"mine/{name}.ipynb", 4).cells[1].source, {}, values)
        assert values == defaults(name) | {"source": str(path)}
    with pytest.raises(wb.WorkbenchError, match="No such file"):
        wb.notebook.copy("other", "typo.gguf")
    assert not (tmp_path / "other").exists()


def test_a_fault_that_cannot_apply_is_left_out_with_a_notice(gemma2):
    with pytest.warns(match="qk_norm_skipped is left out"):
        assert wb.notebook.applicable(gemma2, ["rope_base:500", "qk_norm_skipped"]) == ["rope_base:500"]
