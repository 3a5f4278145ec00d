"""The settings in which two sides differ."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, is_dataclass
from typing import Any

from workbench.display.document import spans
from workbench.files.specs import Config

Settings = Mapping[tuple[str, int | None], Any]  # by name and layer, which is None for one of the whole model
# These change no activation, or are no plain value.
LEFT_OUT = ("family", "layer_specs", "own_settings", "draft_layers", "primed_by", "angles", "vocab_size")
FLOAT32 = 1e-6  # a GGUF holds its numbers in float32


@dataclass(frozen=True)
class SettingDifference:
    setting: str
    a: Any
    b: Any
    layers: str  # in which they differ so


def flattened(spec: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in vars(spec).items():
        if name not in LEFT_OUT:
            own = "" if name == "mixer" else f"{name}."
            yield from flattened(value, own) if is_dataclass(value) else [(prefix + name, value)]


def settings_of(config: Config) -> Settings:
    whole = {(name, None): value for name, value in [*flattened(config), ("num_layers", config.num_layers)]}
    specs = enumerate(config.layer_specs)
    return whole | {(name, layer): value for layer, spec in specs for name, value in flattened(spec)}


def compare_settings(a: Settings, b: Settings) -> list[SettingDifference]:
    """Of those that both sides have."""
    layers = defaultdict[tuple, list[int]](list)
    for name, layer in (key for key in a if key in b):
        x, y = a[name, layer], b[name, layer]
        if x != y and not (
            isinstance(x, int | float) and isinstance(y, int | float) and math.isclose(x, y, rel_tol=FLOAT32)
        ):
            layers[name, x, y] += [] if layer is None else [layer]
    return [SettingDifference(name, x, y, spans(found) or "all") for (name, x, y), found in layers.items()]
