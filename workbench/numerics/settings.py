"""The settings in which two runners differ."""

import math
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from workbench.display.document import spans
from workbench.runners.runner import Settings

FLOAT32 = 1e-6  # a GGUF holds its numbers in float32


@dataclass(frozen=True)
class SettingDifference:
    setting: str
    a: Any
    b: Any
    layers: str  # in which they differ so


def compare_settings(a: Settings, b: Settings) -> list[SettingDifference]:
    """Of those that both have."""
    layers = defaultdict[tuple, list[int]](list)
    for name, layer in (key for key in a if key in b):
        x, y = a[name, layer], b[name, layer]
        numbers = isinstance(x, int | float) and isinstance(y, int | float)
        if not (math.isclose(x, y, rel_tol=FLOAT32) if numbers else x == y):
            layers[name, x, y] += [] if layer is None else [layer]
    return [SettingDifference(name, x, y, spans(found) or "all") for (name, x, y), found in layers.items()]
