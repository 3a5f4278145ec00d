"""A change in one layer leaves the layers before it as they were, so a search runs those only once."""

from collections.abc import Sequence

import torch

from workbench.engine.run import Chunks
from workbench.engine.taps import Start, Taps
from workbench.files.specs import Config
from workbench.model import Model


def first_needed(config: Config, first: int, last: int) -> int:
    """Returns where to begin in order to run these layers, which may read an earlier one's keys and values."""
    for layer in reversed(range(last + 1)):
        if layer >= first and (spec := config.attention.get(layer)) and spec.kv_layer is not None:
            first = min(first, spec.kv_layer)
    return first


class LayerInputs:
    """What entered each layer of a model, on some probes."""

    def __init__(self, model: Model, probes: Sequence[Chunks], *, lone_decodes: bool = False) -> None:
        self.config, taps = model.config, Taps()
        self.inputs = taps.inputs = {}
        model.run(probes, taps, lone_decodes=lone_decodes)

    def start(self, changed: Model, layer: int) -> Start | None:
        """For a run of the same probes. A model with two phases feeds their tokens otherwise, so it runs whole."""
        if changed.parts.decoding:
            return None
        first = first_needed(self.config, layer, self.config.num_layers)
        return Start(first, torch.cat(self.inputs[first]))
