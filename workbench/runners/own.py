"""The workbench's own engine."""

import os
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import is_dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from workbench.engine.memory import activation_bytes, room
from workbench.engine.placement import place
from workbench.engine.run import Chunks, Logits
from workbench.files.source import HUB_SOURCE
from workbench.kernels.quantized import QuantizedTensor
from workbench.model import Model, as_model, load
from workbench.runners.rounding import exactly, with_rounding
from workbench.runners.runner import ORIGINAL_CONTEXT, WINDOW, Activations, Can, Options, Runner, Settings, start_of
from workbench.runners.shelf import place_for_trace
from workbench.runners.spelling import Spellings, spellings_of

# These change no activation, or are no plain value.
NO_SETTINGS = ("family", "layer_specs", "own_settings", "draft_layers", "primed_by", "angles", "vocab_size")


def flattened(spec: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in vars(spec).items():
        if name not in NO_SETTINGS:
            own = "" if name == "mixer" else f"{name}."
            yield from flattened(value, own) if is_dataclass(value) else [(prefix + name, value)]


class Own(Runner):
    takes = "a GGUF, or a model from wb.load"
    can = Can.TOKENIZE | Can.LOGITS | Can.SIMULATE | Can.TRACE | Can.LIVE
    model: Model

    def __init__(self, given: Any, options: Options | None = None, quick_backend: str | None = None) -> None:
        self.model = model = given if isinstance(given, Model) else load(given, (options or Options()).backend)
        self.quick_backend = quick_backend
        config, rope = model.config, model.config.rope
        self.name = model.name if model.backend.name == "reference" else f"{model.name} on {model.backend.name}"
        self.file, self.precision, self.bytes_per_token = model.file, model.precision, activation_bytes(config)
        self.vocab_size, self.experts = config.vocab_size, bool(config.mixture)
        stated = model.file.metadata.get("general.sampling.penalty_repeat")
        self.penalty = stated if isinstance(stated, float) else 1.0
        # Past LongRoPE's limit, engines rightly differ in which factors the earlier tokens get.
        self.context = min(config.context_length, rope.long_after or config.context_length)
        original = rope.temperature_length if rope.temperature_scale else rope.long_after
        self.changes = {name: at for name, at in [(WINDOW, config.sliding_window), (ORIGINAL_CONTEXT, original)] if at}

    @staticmethod
    def recognizes(given: Any) -> bool:
        if not isinstance(given, str | os.PathLike):
            return isinstance(given, Model)
        name = os.fspath(given).lower()
        if start := start_of(given):
            return start.startswith(b"GGUF") or name.endswith(".gguf")
        hub = HUB_SOURCE.fullmatch(name)
        on_the_hub = hub and not hub["repo"].endswith(".py") and (hub["site"] or hub["quant"] or "-gguf" in hub["repo"])
        return name.startswith("specimen:") or bool(on_the_hub)

    @cached_property
    def quick_model(self) -> Model:
        """A fast back end holds a copy of all the weights, so it is taken up only now, and only if that fits."""
        if not self.quick_backend or (model := self.model).file.size > room():
            return self.model
        return as_model(replace(model, backend=place(model.self_test, self.quick_backend)))

    @property
    def weights(self) -> Mapping[str, QuantizedTensor]:
        return self.model.tensors

    @property
    def settings(self) -> Settings:
        config = self.model.config
        whole = {(name, None): value for name, value in [*flattened(config), ("num_layers", config.num_layers)]}
        specs = enumerate(config.layer_specs)
        return whole | {(name, layer): value for layer, spec in specs for name, value in flattened(spec)}

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        tokenizer = self.model.tokenizer
        return [tokenizer.encode(tokenizer.render_chat(text) if tokenizer.always_chat else text) for text in texts]

    def spell(self) -> Spellings:
        tokenizer = self.model.tokenizer
        return spellings_of(map(tokenizer.piece, range(len(tokenizer))), tokenizer.space_prefix)

    def logits(self, chunks: Chunks) -> Tensor:
        logits = self.model.run([chunks], stepwise=True)
        return torch.cat([logits[rows] for rows in torch.arange(logits.shape[0]).split(list(map(len, chunks)))])

    def simulate(self, texts: Sequence[list[int]], precision: str | None) -> Iterator[Logits]:
        model = with_rounding(self.model, precision) if precision else exactly(self.model)
        yield model.run([[ids] for ids in texts])

    def trace(self, ids: list[int]) -> Activations:
        taps = place_for_trace(len(ids) * self.bytes_per_token)
        return ChainMap[str, Any]({"logits": self.model.record(self.model.encode(ids), taps)}, taps)
