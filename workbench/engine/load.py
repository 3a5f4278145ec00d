"""Opens a GGUF as a model."""

import warnings

import torch

from workbench.arguments import Threads, public
from workbench.engine.load_report import report_load
from workbench.engine.model import Model
from workbench.engine.parts import Parts
from workbench.errors import WorkbenchError
from workbench.files.config import read_config
from workbench.files.container import GGUFFile, naming, open_gguf
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.files.tensors import select_tensors
from workbench.kernels.reference import Backend
from workbench.kernels.select import make_backend
from workbench.text.load_tokenizer import read_tokenizer


def build(file: GGUFFile, backend: Backend) -> Model:
    with naming(file.paths[0]):
        config, settings = read_config(file)
        used, unused = select_tensors(file, config)
        tokenizer, more_settings = read_tokenizer(file)
    report = report_load(backend, used, unused, settings + more_settings)
    spare = {name: file.tensors[name] for name in unused if name in file.tensors}
    return Model(file, Parts(config, used, tokenizer, unused=spare), backend, report)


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
    chosen = backend if isinstance(backend, Backend) else make_backend(backend, device, threads)
    model = build(open_gguf(source), chosen)
    if ignored := [setting.name for setting in model.load_report.settings if setting.origin == "ignored"]:
        warnings.warn(f"{model.name} has keys that the workbench ignores: {', '.join(ignored)}.", stacklevel=3)
    return model


def as_model(model: Model | Source) -> Model:
    return model if isinstance(model, Model) else load(model)
