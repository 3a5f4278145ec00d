"""Compiles what the launchers would launch, for a GPU that is not there, and reads the machine code."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from typing import NamedTuple
from unittest import mock

import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction


class Binary(NamedTuple):
    name: str
    registers: int
    stack_bytes: int  # where spilled registers go
    shared_bytes: int
    sass: str

    def loads(self) -> list[int]:
        """The width in bytes of each load from global memory."""
        widths = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
        suffixes = re.findall(r"\bLDG(?:STS)?((?:\.\w+)+)", self.sass)
        return [next((widths[part] for part in suffix.split(".") if part in widths), 4) for suffix in suffixes]

    def before_first_wait(self) -> str:
        """The code that may run while the kernel ahead is still writing."""
        return self.sass.partition("ACQBULK")[0]

    def loops(self) -> list[str]:
        """The code from each label to a later branch back to it."""
        return [match[2] for match in re.finditer(r"^(\.L_x_\d+):(?=(.*?)BRA[^;]*`\(\1\))", self.sass, re.M | re.S)]


class AbsentGpu:
    """As much of a driver as Triton consults before it compiles."""

    def __init__(self, capability: int) -> None:
        self.capability = capability

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self) -> str:
        return f"sm_{self.capability}"  # the key of Triton's cache in memory

    def get_current_stream(self, device: str) -> None:
        return None


def disassemble(kernel) -> Binary:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        sass = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return Binary(kernel.name, registers, stack, kernel.metadata.shared, sass)


def compile_launches(work: Callable[[], object], capability: int) -> list[Binary]:
    """Each launch stops after `triton.compile`, so it is specialized on its arguments exactly as a real one is."""
    kernels, run = [], JITFunction.run

    def compile_only(kernel, *arguments, warmup, **constants):
        kernels.append(run(kernel, *arguments, warmup=True, **constants))

    with (
        mock.patch.object(type(triton.runtime.driver), "active", AbsentGpu(capability)),
        mock.patch.object(JITFunction, "run", compile_only),
    ):
        work()
    return [disassemble(kernel) for kernel in kernels]
