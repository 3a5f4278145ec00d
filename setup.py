"""Builds the C extension. Everything else is in pyproject.toml."""

import sys
from concurrent.futures import ThreadPoolExecutor
from glob import glob
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# Apple's compiler comes without OpenMP, so there the kernels have threads of their own.
threads = ["-fopenmp" if sys.platform == "linux" else "-pthread"]

native = Extension(
    "workbench.kernels.cpu._native",
    sources=sorted(glob("kernels/cpu/native/*.c")),
    depends=sorted(glob("kernels/cpu/native/*.h")),
    extra_compile_args=["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd", *threads],
    extra_link_args=threads,
    optional=True,
)


class BuildInParallel(build_ext):
    """Each instruction set is a source file of its own, and setuptools would compile them one by one."""

    def build_extensions(self) -> None:
        compile_some = self.compiler.compile

        def compile_all(sources: list[str], **options: Any) -> list[str]:
            with ThreadPoolExecutor() as pool:
                return [objects[0] for objects in pool.map(lambda source: compile_some([source], **options), sources)]

        self.compiler.compile = compile_all
        super().build_extensions()


setup(ext_modules=[native], cmdclass={"build_ext": BuildInParallel})
