"""The known porting faults, by name."""

from dataclasses import replace

from workbench.arguments import public
from workbench.engine.model import Model
from workbench.errors import WorkbenchError, unknown
from workbench.faults.arithmetic import ARITHMETIC
from workbench.faults.fault import Fault
from workbench.faults.text import TEXT

KNOWN = (*ARITHMETIC, *TEXT)
FAULTS: dict[str, Fault] = {fault.name: fault for fault in KNOWN}


def find_fault(given: str | Fault) -> tuple[Fault, float | None]:
    """Returns the fault and the value in "name" or "name:value"."""
    if isinstance(given, Fault):
        return given, None
    name, colon, value = str(given).partition(":")
    if name not in FAULTS:
        raise unknown("fault", name, FAULTS)
    try:
        return FAULTS[name], float(value) if colon else None
    except ValueError:
        raise WorkbenchError(f"The value of {name} must be a number, not {value!r}.") from None


@public
def with_fault(model: Model, *faults: str | Fault) -> Model:
    parts, names = model.parts, []
    for given in faults:
        fault, value = find_fault(given)
        parts = fault.inject(parts, value)
        names.append(given if isinstance(given, str) else given.name)
    return replace(model, parts=parts, faults=(*model.faults, *names))
