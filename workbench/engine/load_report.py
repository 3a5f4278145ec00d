"""What the loader did with each tensor and setting."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

from workbench.display.document import Part, Row, Table
from workbench.files.settings import Setting
from workbench.kernels.quantized import QuantizedTensor
from workbench.kernels.reference import Backend
from workbench.result import Result, result


@result
class LoadReport(Result):
    backend: str
    used: dict[str, str]  # from tensor name to type
    unused: dict[str, str]  # from tensor name to the reason
    untuned: list[str]  # matrices that take the reference route, because the back end has no kernel for their type
    settings: list[Setting]

    @property
    def summary(self) -> str:
        origins = [setting.origin for setting in self.settings]
        slow = f", {len(self.untuned)} of them by the slow reference route" if self.untuned else ""
        ignored = f", {origins.count('ignored')} ignored" if "ignored" in origins else ""
        return (
            f"{len(self.used)} tensors used{slow}, {len(self.unused)} not used; {origins.count('read')} settings read, "
            f"{origins.count('assumed')} assumed, {origins.count('repaired')} repaired{ignored}"
        )

    def _rows(self) -> Sequence[Row]:
        return [*self._tensor_rows(), *self._unused_rows(), *map(asdict, self.settings)]

    def _tensor_rows(self) -> list[Row]:
        return [
            {"name": name, "value": kind, "origin": "used", "note": "reference route" if name in self.untuned else ""}
            for name, kind in self.used.items()
        ]

    def _unused_rows(self) -> list[Row]:
        return [{"name": name, "origin": "not used", "note": reason} for name, reason in self.unused.items()]

    def _parts(self) -> Sequence[Part]:
        return [
            Table("Settings assumed, repaired or ignored", [asdict(s) for s in self.settings if s.origin != "read"]),
            Table("Tensors not used", self._unused_rows(), folded=len(self.unused) > 12),
            Table("Settings read", [asdict(s) for s in self.settings if s.origin == "read"], folded=True),
            Table("Tensors used", self._tensor_rows(), folded=True),
        ]


def report_load(
    backend: Backend, used: Mapping[str, QuantizedTensor], unused: dict[str, str], settings: list[Setting]
) -> LoadReport:
    untuned = [name for name, t in used.items() if backend.tuned and len(t.shape) > 1 and t.quant not in backend.tuned]
    return LoadReport(backend.describe(), {name: t.quant.name for name, t in used.items()}, unused, untuned, settings)
