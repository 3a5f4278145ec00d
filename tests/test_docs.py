"""The manual's examples run, and its names, commands, flags, paths and links exist.

A page's blocks run in order, among the files of stand_ins.py. A line that ends in a comment `# needs ...` is left out.
So is a block that opens with one.
"""

import ast
import operator
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import stand_ins
import typer
from markdown_it import MarkdownIt
from servers import serve
from support import ROOT, peer
from test_check_servers import server

import workbench as wb
from workbench.cli import app

MANUAL = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
COMMANDS = typer.main.get_command(app).commands
OTHER_PROGRAMS_FLAGS = {
    "--imatrix",
    "--no-mtp",
    "--outtype",
    "--save-logits",
    "--kl-divergence",
    "--kl-divergence-base",
}
each_page = pytest.mark.parametrize("page", MANUAL, ids=lambda page: page.stem)


def tokens(page):
    for token in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        yield from [token, *(token.children or [])]


def code_in(page):
    """Each span of code, and each line of a block."""
    found = [token.content for token in tokens(page) if token.type == "code_inline" or token.info in ("sh", "python")]
    return [line for code in found for line in code.replace("\\\n", " ").splitlines()]


def examples(page):
    for block in tokens(page):
        if block.type in ("fence", "code_block"):
            assert block.info in ("python", "sh", "text"), f"line {block.map[0] + 1} has no language that is known here"
            if block.info != "text" and not block.content.startswith("# needs "):
                yield block.info, re.sub(r".*# needs .*\n", "", block.content)


def run_python(code, names):
    """An expression whose comment is a literal must have that value."""
    for statement in ast.parse(code).body:
        comment = code.splitlines()[statement.end_lineno - 1].partition("  # ")[2]
        if isinstance(statement, ast.Expr) and re.fullmatch(r'True|False|None|\d+|"[^"]*"|\[.*\]', comment):
            assert eval(ast.unparse(statement), names) == ast.literal_eval(comment), ast.unparse(statement)
        else:
            exec(ast.unparse(statement), names)


def run_shell(code):
    """The workbench may exit with 1, which is a finding."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for line in code.replace("\\\n", " ").splitlines():
        done = subprocess.run(line, shell=True, env=os.environ | {"PATH": path}, capture_output=True, text=True)
        allowed = (0, 1) if line.startswith("workbench") else (0,)
        assert done.returncode in allowed and "Traceback" not in done.stderr, f"{line}\n{done.stdout}{done.stderr}"


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    stand_ins.write_all(folder := tmp_path_factory.mktemp("stand-ins"))
    return folder


@pytest.fixture
def faults_restored():
    known = dict(wb.FAULTS)
    yield
    wb.FAULTS.clear()
    wb.FAULTS.update(known)


@pytest.mark.slow
@each_page
def test_the_examples_run(page, files, gemma2, tmp_path, monkeypatch, faults_restored):
    monkeypatch.chdir(shutil.copytree(files, tmp_path / "work", symlinks=True))
    monkeypatch.syspath_prepend(Path.cwd())
    names, left_out = {"wb": wb}, False
    with serve(server(gemma2)) as url:
        for language, code in examples(page):
            code = code.replace("http://localhost:8080", url)
            if re.search(r'[ "]llama\.cpp\b', re.sub("#.*", "", code)) and not Path("llama.cpp").exists():
                left_out = True
            elif language == "python":
                run_python(code, names)
            else:
                run_shell(code)
    if left_out:
        peer("llama")


@pytest.mark.parametrize(
    "block",
    [
        "```python\nwb.load('absent.gguf')\n```",
        "```python\nwb.judge('A plain sentence, and no more.').gibberish  # True\n```",
        "```sh\ntrue  # needs nothing\nworkbench judge --absent\n```",
        "```bash\ntrue\n```",
    ],
)
def test_a_wrong_example_fails(tmp_path, block):
    (tmp_path / "page.md").write_text(block)
    with pytest.raises((AssertionError, wb.WorkbenchError)):
        for language, code in examples(tmp_path / "page.md"):
            run_python(code, {"wb": wb}) if language == "python" else run_shell(code)


def flags_of(command):
    return {flag for each in command.params for flag in (*each.opts, *each.secondary_opts)} | {"--help"}


@each_page
def test_names_commands_flags_and_paths_exist(page):
    ours = set().union(*map(flags_of, COMMANDS.values()))
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.M)
    for code in code_in(page):
        for name in re.findall(r"\bwb\.(\w+(?:\.\w+)*)", code):
            operator.attrgetter(name)(wb)
        for command, rest in re.findall(r"(?:^|\| )workbench (\w+)([^|#]*)", code):
            assert set(re.findall(r" (--?[a-z][\w-]*)", re.sub(r'".*?"', "", rest))) <= flags_of(COMMANDS[command]), (
                code
            )
        if code.startswith("--"):
            assert code.split()[0] in ours | OTHER_PROGRAMS_FLAGS
        if made := re.search(r"(?:^|=1 )make ([\w-]+)", code):
            assert made[1] in targets
        for path in re.findall(r"(?:^| )([\w/]+/\w+\.(?:py|c|json))\b", code):
            assert (ROOT / path).exists() or (ROOT / "workbench" / path).exists(), code


def test_every_public_name_and_command_is_in_the_manual():
    code = "\n".join(line for page in MANUAL for line in code_in(page))
    assert [name for name in wb.__all__ if not re.search(rf"\bwb\.{name}\b", code)] == []
    assert [name for name in COMMANDS if not re.search(rf"^(workbench )?{name}\b", code, re.M)] == []


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*MANUAL, ROOT / "CHANGELOG.md", ROOT / "data/README.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    links = [token.attrGet("href") or token.attrGet("src") for token in tokens(page)]
    for link in filter(None, links):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_the_readme_links_every_page():
    readme = MANUAL[0].read_text("utf-8")
    assert [page.name for page in MANUAL[1:] if f"(docs/{page.name}" not in readme] == []
