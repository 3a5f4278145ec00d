"""Names that a release had, and that have since moved or changed."""

import importlib
import sys
from collections.abc import Callable
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

MODULES = {
    "kernels.blocks": "kernels.quantized",
    "measure.throughput": "measure.benchmark",
    "measure.evaluation.validation": "measure.evaluation.validate",
    "diagnose.judge.judgement": "diagnose.judge.judge",
    "diagnose.inspection": "diagnose.inspect",
    "diagnose.doctor.examination": "diagnose.doctor.doctor",
    "diagnose.compare.comparison": "diagnose.compare.compare",
    "diagnose.blame.verdict": "diagnose.blame.blame",
    "diagnose.blame.endpoint": "diagnose.interview",
    "diagnose.compare.checkpoint": "peers.checkpoint",
    "display.notebook": "notebook",
    "engine.catalogue": "faults.catalogue",
    "engine.fault": "faults.fault",
    "engine.mistakes": "faults.mistakes",
}
NAMES = {"Blocks": "QuantizedTensor"}  # within those modules
BLAME_COLUMNS = {"mean regret": "mean logit gap", "surprise": "NLL"}


def _attention(config: Any) -> Any:
    return next(iter(config.attention.values()))


# A config had one value of each for all layers. These give the first layer's.
CONFIG_FIELDS: dict[str, Callable[[Any], Any]] = {
    "vocabulary": lambda config: config.vocab_size,
    "width": lambda config: config.hidden_size,
    "layers": lambda config: config.num_layers,
    "ffn_width": lambda config: (config.mixture or config.layer_specs[0]).intermediate_size,
    "heads": lambda config: _attention(config).num_heads,
    "kv_heads": lambda config: _attention(config).num_kv_heads,
    "head_size": lambda config: _attention(config).head_dim,
    "attention_scale": lambda config: _attention(config).scale,
    "attention_softcap": lambda config: _attention(config).softcap,
    "local_layers": lambda config: tuple(layer for layer, spec in config.attention.items() if spec.local),
    "experts": lambda config: config.mixture.count if config.mixture else 0,
    "experts_used": lambda config: config.mixture.used if config.mixture else 0,
    "norm_offset": lambda config: float(config.family.norm_offset),
}
CONFIG_CHANGES: dict[str, Callable[[Any, Any], Any]] = {
    "attention_scale": lambda parts, value: parts.with_attention(scale=value),
    "attention_softcap": lambda parts, value: parts.with_attention(softcap=value),
    "sliding_window": lambda parts, value: parts.with_attention(where=lambda spec: spec.local, window=value),
    "rope": lambda parts, value: parts.with_attention(where=lambda spec: not spec.local, rope=value),
    "local_rope": lambda parts, value: parts.with_attention(where=lambda spec: spec.local, rope=value),
    "experts_used": lambda parts, value: parts.with_experts(used=value),
    "renormalize_experts": lambda parts, value: parts.with_experts(renormalize=value),
}


def config_field(config: Any, name: str) -> Any:
    if name not in CONFIG_FIELDS:
        raise AttributeError(f"A config has no {name!r}")
    return CONFIG_FIELDS[name](config)


def former_changes(parts: Any, changes: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Makes the changes that `with_config` was given under former names. Returns the parts, and the other changes."""
    for name in changes.keys() & CONFIG_CHANGES.keys():
        parts = CONFIG_CHANGES[name](parts, changes[name])
    return parts, {name: value for name, value in changes.items() if name not in CONFIG_CHANGES}


class MovedModules(MetaPathFinder, Loader):
    """Serves an import of a former module from the present one."""

    def find_spec(self, name: str, *_: object) -> ModuleSpec | None:
        moved = name.startswith("workbench.") and name.removeprefix("workbench.") in MODULES
        return ModuleSpec(name, self) if moved else None

    def exec_module(self, module: ModuleType) -> None:
        present = importlib.import_module("workbench." + MODULES[module.__name__.removeprefix("workbench.")])
        vars(module)["__getattr__"] = lambda name: getattr(present, NAMES.get(name) or name)


sys.meta_path.append(MovedModules())
