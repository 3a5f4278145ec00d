"""Opens a GGUF as a model."""

import warnings
from dataclasses import replace

import torch

from workbench.arguments import Threads, public
from workbench.engine.load_report import report_load
from workbench.engine.parts import Parts
from workbench.engine.placement import place, proven
from workbench.engine.self_test import SelfTest
from workbench.errors import WorkbenchError
from workbench.files.config import read_config
from workbench.files.container import GGUFFile, naming, open_gguf
from workbench.files.publishers import adapted
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.files.tensors import select_tensors
from workbench.kernels.reference import Backend
from workbench.kernels.select import Device, backend_class, meaning_of
from workbench.model import Model
from workbench.text.load_tokenizer import read_tokenizer


def build(
    file: GGUFFile, backend: str | Backend = "auto", device: Device | None = None, threads: int | None = None
) -> Model:
    file = adapted(file)
    with naming(file.paths[0]):
        config, settings = read_config(file)
        used, unused = select_tensors(file, config)
        tokenizer, more_settings = read_tokenizer(file)
    spare = {name: file.tensors[name] for name in unused if name in file.tensors}
    test = SelfTest(parts := Parts(config, used, tokenizer, unused=spare))
    chosen = backend if isinstance(backend, Backend) else place(test, backend, device, threads)
    return Model(file, parts, chosen, report_load(chosen, used, unused, settings + more_settings), test)


@public
def load(
    source: Source = DEFAULT_SOURCE,
    backend: str | Backend = "auto",
    *,
    device: str | int | torch.device | None = None,
    threads: Threads | None = None,
) -> Model:
    """Opens a GGUF as a model. `backend` is "auto", "reference", "cpu", "triton" or an instance of a Backend."""
    if isinstance(backend, Backend) and (device is not None or threads):
        raise WorkbenchError(f"The back end {backend.name} has its own device and threads. Give them to its class.")
    if isinstance(backend, str) and (name := meaning_of(backend)) != "auto":
        backend_class(name)  # one that cannot be had is refused before any download
    model = build(open_gguf(source), backend, device, threads)
    if ignored := [setting.name for setting in model.load_report.settings if setting.origin == "ignored"]:
        warnings.warn(f"{model.name} has keys that the workbench ignores: {', '.join(ignored)}.", stacklevel=3)
    return model


def as_model(model: Model | Source, backend: str = "auto", threads: int | None = None) -> Model:
    """Returns the model for a diagnosis or a measurement to rely on: never on a card that fails its self-test.

    `backend` and `threads` are for a source. A model has its own.
    """
    model = model if isinstance(model, Model) else load(model, backend, threads=threads)
    return model if (ops := proven(model.self_test, model.backend)) is model.backend else replace(model, backend=ops)
