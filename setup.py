"""Builds the C extension. Everything else is in pyproject.toml."""

import sys
from glob import glob

from setuptools import Extension, setup

# Apple's compiler comes without OpenMP, so there the kernels run on one thread.
threads = ["-fopenmp"] if sys.platform == "linux" else []

native = Extension(
    "workbench.kernels.cpu._native",
    sources=sorted(glob("kernels/cpu/native/*.c")),
    depends=sorted(glob("kernels/cpu/native/*.h")),
    extra_compile_args=["-O3", "-g0", "-ffp-contract=fast", "-fno-math-errno", "-fopenmp-simd", *threads],
    extra_link_args=threads,
    optional=True,
)
setup(ext_modules=[native], options={"build_ext": {"parallel": True}})
