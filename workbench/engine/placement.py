"""Which back end a model runs on. A card has to earn it, since a wrong kernel would make a wrong diagnosis."""

import warnings

from workbench.engine.self_test import SelfTest, WrongResults
from workbench.errors import WorkbenchError
from workbench.kernels.reference import Backend
from workbench.kernels.select import Device, check_room_on_card, make_backend, meaning_of, offers_card

COPIES = 3  # of the weights, at the peak of `blame`: a fault that rewrites them has its own. `doctor` holds 1.5.


def on_the_cpu_instead(reason: WorkbenchError, threads: int | None) -> Backend:
    backend = make_backend(threads=threads)
    warnings.warn(f"Running on {backend.name}, not on the GPU. {reason}", stacklevel=1)
    return backend


def place(test: SelfTest, name: str, device: Device | None = None, threads: int | None = None) -> Backend:
    """Returns the back end of that name, for the model that `test` is of."""
    name = meaning_of(name)
    if name == "auto" and offers_card(device):
        try:
            card = make_backend("triton", device, threads)
            check_room_on_card(card.device, test.parts.tensors.values(), COPIES)
            test.run(card)
        except WorkbenchError as reason:
            return on_the_cpu_instead(reason, threads)
        return card
    backend = make_backend(name, device, threads)
    try:
        if needs_proof(backend):
            test.run(backend)
    except WrongResults as wrong:  # it loads all the same, so that `compare` and `check` can find the kernel
        warnings.warn(f"{wrong} Do not trust its output. Diagnoses and measurements will use the CPU.", stacklevel=1)
    return backend


def needs_proof(backend: Backend) -> bool:
    """A subclass has its own name. It is its author's experiment, and runs as it is."""
    return backend.name == "triton" and backend.on_gpu


def proven(test: SelfTest, backend: Backend) -> Backend:
    """Returns the back end, unless it is a card that fails the test now."""
    try:
        if needs_proof(backend):
            test.run(backend)
    except WorkbenchError as reason:
        return on_the_cpu_instead(reason, backend.threads)
    return backend
