"""Writes a disagreement as a script for a bug report, from the very code that found it."""

import ast
import inspect
import re
from types import ModuleType

from workbench.diagnostics.check.experiments import rules, standalone, trial
from workbench.diagnostics.check.experiments.disagreement import Disagreement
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


class Unannotated(ast.NodeTransformer):
    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.returns = None
        for argument in node.args.args:
            argument.annotation = None
        return self.generic_visit(node)


def statements(module: ModuleType) -> dict[str, ast.stmt]:
    """Those at its top, by the name that each defines."""
    named: dict[str, ast.stmt] = {}
    for node in Unannotated().visit(ast.parse(inspect.getsource(module))).body:
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            named[node.name] = node
        elif isinstance(node, ast.Assign):
            named[ast.unparse(node.targets[0])] = node
        elif isinstance(node, ast.Import | ast.ImportFrom) and "workbench" not in ast.unparse(node):
            named |= {alias.name.partition(".")[0]: node for alias in node.names}
    return named


def needed_for(*names: str) -> dict[str, ast.stmt]:
    defined = statements(trial) | statements(rules) | statements(standalone)
    wanted, waiting = set[str](), set(names)
    while waiting:
        wanted |= waiting
        used = {node.id for name in waiting for node in ast.walk(defined[name]) if isinstance(node, ast.Name)}
        waiting = used & defined.keys() - wanted
    return {name: node for name, node in defined.items() if name in wanted}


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
    imports, code = dict[str, list[str]](), []
    for name, node in needed_for("main", "Call", "Trial", "Limits", found.rule.__name__).items():
        if isinstance(node, ast.Import):
            imports.setdefault("import", []).append(node.names[0].name)
        elif isinstance(node, ast.ImportFrom):
            imports.setdefault(f"from {node.module} import", []).append(name)
        else:
            code.append(re.sub(r"\n\n+", "\n", ast.unparse(node)))
    lines = [f"{opening} {', '.join(sorted(names))}" for opening, names in imports.items()]
    return LAYOUT.format(
        opening=OPENING, name=found.experiment.name, key=KEY_VARIABLE, imports="\n".join(lines), url=url,
        code="\n\n".join(code), common=common, first=written(found.trial.first, common),
        second=written(found.trial.second, common), together=found.trial.together, rule=found.rule.__name__,
        limits=found.limits, more=", choice_is_hidden=True" if choice_is_hidden else "",
    )  # fmt: skip
