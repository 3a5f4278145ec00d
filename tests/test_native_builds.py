"""Other builds of the C kernels: under AddressSanitizer, with AVX-512 emulated, and for Arm under QEMU."""

import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import ROOT, peer

pytestmark = [pytest.mark.kernels, pytest.mark.skipif(not shutil.which("gcc"), reason="gcc is not on the PATH")]
NATIVE = ROOT / "kernels/cpu/native"
SHARED_SOURCES = [NATIVE / "module.c", NATIVE / "codebooks.c", NATIVE / "threads.c"]  # by every instruction set
FLAGS = ["-fPIC", "-fopenmp-simd", "-pthread", "-Wno-psabi", f"-I{NATIVE}"]  # no OpenMP, so with our own threads
ARM_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", ["qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"]
WITH_THIS_BUILD = """
import sys, torch, pytest
{}
sys.modules["workbench.kernels.cpu._native"] = _native
sys.exit(pytest.main(["-q", "-x", "-p", "no:cacheprovider", *sys.argv[1:]]))
"""


def call(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, timeout=900, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout


def build(folder, sources, flags, compiler="gcc", headers=None):
    flags = [*FLAGS, *flags, f"-I{headers or sysconfig.get_path('include')}"]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda source: call(compiler, *flags, "-c", source, cwd=folder), sources))
    call(compiler, "-shared", *flags, *folder.glob("*.o"), "-lm", "-o", folder / "_native.so")


def run_tests(folder, selection, importing="import _native", **environment):
    words = [WITH_THIS_BUILD.format(importing), ROOT / "tests/test_cpu_kernels.py", "-k", selection]
    assert " passed" in call(sys.executable, "-c", *words, cwd=folder, env=os.environ | environment)


def test_under_address_sanitizer(tmp_path):
    library = call("gcc", "-print-file-name=libasan.so").strip()
    if "/" not in library:
        pytest.skip("gcc has no AddressSanitizer here")
    from workbench.kernels.cpu import _native

    # An instruction set that this processor lacks cannot run, so an empty table stands in for it.
    absent = [name for name in ("avx2", "avx512", "vnni") if name not in _native.INSTRUCTION_SETS]
    (tmp_path / "absent.c").write_text(
        '#include "kernels.h"\n' + "".join(f"const Kernels {n}_kernels;" for n in absent)
    )
    sources = [tmp_path / "absent.c", *SHARED_SOURCES, *(NATIVE / f"{name}.c" for name in _native.INSTRUCTION_SETS)]
    environment = {"LD_PRELOAD": library, "ASAN_OPTIONS": "detect_leaks=0"}
    build(tmp_path, sources, ["-O1", "-fsanitize=address", "-DUNROLL="])
    run_tests(tmp_path, "not extreme", **environment)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the AVX-512 paths are built for x86-64 alone")
def test_avx512_and_vnni_with_their_instructions_emulated(tmp_path):
    """The two take the places of avx2 and portable, which every x86-64 processor of this decade offers."""
    head = f'#include "{ROOT}/tests/native/emulated.h"\n#define LANES 16\n'
    (tmp_path / "a.c").write_text(
        head + '#define NAME portable\n#include "instantiate.h"\nconst Kernels avx512_kernels;'
    )
    (tmp_path / "b.c").write_text(
        head + '#define VNNI\n#define NAME avx2\n#include "instantiate.h"\nconst Kernels vnni_kernels;'
    )
    from workbench.kernels.cpu import _native

    if "avx512" in _native.INSTRUCTION_SETS:
        pytest.skip("this processor runs AVX-512 itself")
    build(tmp_path, [tmp_path / "a.c", tmp_path / "b.c", *SHARED_SOURCES], ["-O1", "-DUNROLL="])
    run_tests(tmp_path, "not 261")


@pytest.mark.skipif(
    not (shutil.which(ARM_COMPILER) and shutil.which(EMULATOR[0])), reason=f"needs {ARM_COMPILER} and {EMULATOR[0]}"
)
def test_neon_under_qemu_and_an_older_arm_without_it(tmp_path):
    python = peer("arm/bin/python3")
    flags = ["-O3", "-ffp-contract=fast", "-fno-math-errno", "-Werror"]
    build(tmp_path, list(NATIVE.glob("*.c")), flags, ARM_COMPILER, peer("arm/include/python3*"))
    shutil.copy(ROOT / "tests/native/remote.py", tmp_path)
    for processor, sets, selection in [
        ("neoverse-n1", ("neon", "portable"), "neon"),
        ("cortex-a72", ("portable",), "test_every_type or test_norms"),
    ]:
        command = [*EMULATOR, "-cpu", processor, str(python)]
        importing = f"import remote; _native = remote.Remote({command}); assert _native.INSTRUCTION_SETS == {sets}"
        run_tests(tmp_path, selection, importing)
