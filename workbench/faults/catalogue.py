"""The known porting faults, by name."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from workbench.engine.parts import Parts
from workbench.errors import unknown
from workbench.faults.arithmetic import ARITHMETIC
from workbench.faults.fault import Fault, FaultSpec
from workbench.faults.routing import ROUTING
from workbench.faults.text import TEXT
from workbench.result import Advice

FAULTS: dict[str, Fault] = {fault.name: fault for fault in (*ARITHMETIC, *ROUTING, *TEXT)}


def find_fault(given: str | Fault) -> tuple[Fault, float | str | None]:
    """Returns the fault and the value in "name[:value][@scope]"."""
    if isinstance(given, Fault):
        return given, None
    name, value, _ = FaultSpec.parse(str(given))
    if name not in FAULTS:
        raise unknown("fault", name, FAULTS)
    if value is not None:
        FAULTS[name].check_value(value)
    return FAULTS[name], value


def faults_named(names: Iterable[str]) -> list[Fault]:
    return [FAULTS[name] for name in dict.fromkeys(FaultSpec.parse(name).fault for name in names) if name in FAULTS]


def described(fault: Fault) -> str:
    fix, report = fault.fix and f" Fix: {fault.fix}", fault.report and f" See {fault.report}"
    return f"{fault.name}: {fault.mistake}{fix}{report}"


def with_faults(advice: Advice, names: Sequence[str], tied: bool, place: str = "") -> Advice:
    """Makes these faults, if there are any, the cause. `tied` ones are alternatives."""
    if not names:
        return advice
    known, culprit = faults_named(names), (" or " if tied else " and ").join(names) + place
    cause = " ".join([f"{culprit}.", *(fault.mistake for fault in known)])
    advice = replace(advice, cause=cause, culprit=culprit, named=True, either=False, faults=names)
    fixes = " ".join(fault.fix for fault in known if fault.fix)
    return replace(advice, remedy=fixes, command=()) if fixes else advice


def inject(parts: Parts, given: str | Fault) -> Parts:
    fault, value = find_fault(given)
    return fault.inject(parts, value, None if isinstance(given, Fault) else FaultSpec.parse(given).scope)
