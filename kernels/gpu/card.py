"""What a card says of itself. One that will not say is left to fail at its first launch, with the driver's error."""

import math
from contextlib import suppress

import torch

from workbench.errors import WorkbenchError

LEAST_CAPABILITY = (8, 0)  # before it there is no bfloat16, and Triton's products use no tensor cores
NO_ANSWER = RuntimeError, AssertionError  # from the driver, and from a PyTorch built without CUDA


def check_card(device: torch.device) -> None:
    """Refuses a card that the kernels are not written for."""
    if torch.version.hip is not None:  # ROCm's builds of PyTorch call their cards "cuda" too
        raise WorkbenchError("The triton back end needs an NVIDIA card, and this PyTorch is built for AMD's ROCm.")
    with suppress(*NO_ANSWER):
        if (found := torch.cuda.get_device_capability(device)) < LEAST_CAPABILITY:
            needed, has = (f"{major}.{minor}" for major, minor in (LEAST_CAPABILITY, found))
            raise WorkbenchError(f"The triton back end needs compute capability {needed}, and this card has {has}.")


def free_bytes(device: torch.device) -> float:
    with suppress(*NO_ANSWER):
        torch.cuda.empty_cache()  # or what earlier models left with PyTorch's allocator would count as taken
        return torch.cuda.mem_get_info(device)[0]
    return math.inf
