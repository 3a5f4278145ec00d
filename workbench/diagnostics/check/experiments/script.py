"""Writes a disagreement as a script for a bug report, from the very code that found it."""

import ast
import inspect
import re
from types import ModuleType

from workbench.diagnostics.check.experiments import rules, standalone, trial
from workbench.diagnostics.check.experiments.experimenter import Disagreement
from workbench.diagnostics.check.experiments.trial import Call
from workbench.output import Kind, starts_with
from workbench.runners.http import KEY_VARIABLE

OPENING = "# A server's answers that should agree"
SCRIPT = Kind("a script that the workbench saved", starts_with(re.escape(OPENING).encode()))
LAYOUT = """{opening}, and do not: {name}.
# Usage: python SCRIPT [URL]. It exits with 1 if they disagree, 0 if they agree, and 2 if the server does not answer.
# Any key goes in {key}. `play` fills in each {{placeholder}} anew, so that no cache has seen the prompts.
{imports}

{code}

URL = sys.argv[1].rstrip("/") if sys.argv[1:] else {url!a}
COMMON = {common!a}
FIRST = [
{first}]
SECOND = [
{second}]
main(URL, COMMON, Trial(FIRST, SECOND, together={together}), {rule}, {limits!a}{more})
"""


def statements(module: ModuleType) -> dict[str, ast.stmt]:
    """Those at its top, by the name that each defines."""
    named = {}
    for node in ast.parse(inspect.getsource(module)).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            named[node.name] = node
        elif isinstance(node, ast.Assign):
            named[ast.unparse(node.targets[0])] = node
        elif isinstance(node, ast.Import | ast.ImportFrom) and "workbench" not in ast.unparse(node):
            named |= {alias.name.partition(".")[0]: node for alias in node.names}
    return named


def needed_for(*names: str) -> list[ast.stmt]:
    defined = statements(trial) | statements(rules) | statements(standalone)
    wanted, waiting = set[str](), set(names)
    while waiting:
        wanted |= waiting
        used = {node.id for name in waiting for node in ast.walk(defined[name]) if isinstance(node, ast.Name)}
        waiting = used & defined.keys() - wanted
    return [node for name, node in defined.items() if name in wanted]


def written(calls: list[Call], common: dict) -> str:
    """Every string is a literal, so a server's text stays data."""
    lines = []
    for call in calls:
        own = {name: value for name, value in call.body.items() if name not in common}
        changed = [name for name, default in Call._field_defaults.items() if getattr(call, name) != default]
        more = "".join(f", {name}={getattr(call, name)!a}" for name in changed)
        lines.append(f"    Call({call.path!a}, {own!a}{more}),\n")
    return "".join(lines)


def script_of(found: Disagreement, url: str, choice_is_hidden: bool) -> str:
    bodies = [call.body for call in found.calls]
    common = {
        name: value
        for name, value in bodies[0].items()
        if "{" not in str(value) and all(name in body and body[name] == value for body in bodies)
    }
    sources = dict.fromkeys(map(ast.unparse, needed_for("main", "Limits", found.rule.__name__)))
    imports = sorted(source for source in sources if source.startswith(("import ", "from ")))
    code = "\n\n".join(re.sub(r"\n\n+", "\n", source) for source in sources if source not in imports)
    return LAYOUT.format(
        opening=OPENING, name=found.experiment.name, key=KEY_VARIABLE, imports="\n".join(imports), code=code, url=url,
        common=common, first=written(found.trial.first, common), second=written(found.trial.second, common),
        together=found.trial.together, rule=found.rule.__name__, limits=found.limits,
        more=", choice_is_hidden=True" if choice_is_hidden else "",
    )  # fmt: skip
