"""Describes what programs can lean on: signatures, attributes, flags and notebook parameters.

`python tests/interface.py` prints the description, for a release to keep in tests/released/.
"""

import dataclasses
import inspect
import json
import pkgutil

import typer

import workbench as wb
from workbench.cli import app
from workbench.report import NOTEBOOKS, defaults

NOTEBOOK_IMPORTS = [
    "workbench.diagnose.norm_fixes:norm_fixes",
    "workbench.diagnose.probes:familiar",
    "workbench.diagnose.probes:opening",
    "workbench.diagnose.probes:probe",
    "workbench.diagnose.symptoms:symptoms",
    "workbench.display.notebook:conclude",
    "workbench.display.notebook:explore",
    "workbench.errors:explained",
    "workbench.measure.depths:depth_curves",
    "workbench.measure.evaluation.validation:validate",
]
FUNCTIONS = [name for name in wb.__all__ if inspect.isfunction(getattr(wb, name))]
MODEL_METHODS = ["generate", "generate_many", "logits", "stream", "trace", "with_fault"]


def signature(function):
    """Each parameter's name, kind and default."""
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def callables():
    model = wb.load("specimen:gemma2")
    found = {f"wb.{name}": getattr(wb, name) for name in [*FUNCTIONS, "Fault"]}
    found |= {name: pkgutil.resolve_name(name) for name in NOTEBOOK_IMPORTS}
    found |= {f"model.{name}": getattr(model, name) for name in MODEL_METHODS}
    found |= {f"tokenizer.{name}": getattr(model.tokenizer, name) for name in ("encode", "decode")}
    return found | {"trace.save": model.trace("All").save, "diagnosis.repair": wb.doctor(model, probe=False).repair}


def attributes():
    """The public attributes of what each function returns."""
    found = {}
    for name in FUNCTIONS:
        kind = inspect.signature(getattr(wb, name), eval_str=True).return_annotation
        names = {*dir(kind), *(field.name for field in dataclasses.fields(kind))}
        found[name] = sorted(each for each in names if not each.startswith("_"))
    return found


def flags():
    """For each command, each argument's and option's default."""
    return {
        name: {flag: str(each.default) for each in command.params for flag in each.opts + each.secondary_opts}
        for name, command in typer.main.get_command(app).commands.items()
    }


def describe():
    return {
        "signatures": {name: signature(function) for name, function in callables().items()},
        "attributes": attributes(),
        "faults": list(wb.FAULTS),
        "flags": flags(),
        "parameters": {name: defaults(name) for name in NOTEBOOKS},
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1, ensure_ascii=False))
