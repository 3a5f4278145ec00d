"""Names that a release had, and that have since moved or changed."""

import importlib
import sys
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MODULES = {
    "kernels.blocks": "kernels.quantized",
    "measure.throughput": "measure.benchmark",
    "diagnose.judge.judgement": "diagnose.judge.judge",
    "diagnose.inspection": "diagnose.inspect",
    "diagnose.doctor.examination": "diagnose.doctor.doctor",
    "diagnose.compare.comparison": "diagnose.compare.compare",
    "diagnose.blame.verdict": "diagnose.blame.blame",
    "engine.catalogue": "faults.catalogue",
    "engine.fault": "faults.fault",
    "engine.mistakes": "faults.mistakes",
}
NAMES = {"Blocks": "QuantizedTensor"}  # within those modules
BLAME_COLUMNS = {"mean regret": "mean logit gap", "surprise": "NLL"}


class MovedModules(MetaPathFinder, Loader):
    """Serves an import of a former module from the present one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:  # type: ignore[override]
        moved = name.startswith("workbench.") and name.removeprefix("workbench.") in MODULES
        return ModuleSpec(name, self) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        present = importlib.import_module("workbench." + MODULES[module.__name__.removeprefix("workbench.")])
        vars(module)["__getattr__"] = lambda name: getattr(present, NAMES.get(name, name))


sys.meta_path.append(MovedModules())
