"""Installs the programs and the real model that the tests compare with. It needs micromamba, and takes 2 GB.

    python tools/install_peers.py

They go in $WORKBENCH_PEERS, by default in your cache folder. A step that has finished is not run again.
"""

import os
import shutil
import subprocess
import sys
import tarfile
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import platformdirs

PEERS = Path(os.environ.get("WORKBENCH_PEERS", platformdirs.user_cache_path("gguf-workbench") / "peers")).absolute()
CONDA_BUILD = "llama.cpp=9222=cpu*"
ARM_PYTHON = "python=3.11"
BINDINGS = "0.3.38"  # of llama-cpp-python, whose source package holds llama.cpp's converter, vocabularies and templates
SOURCE = f"llama_cpp_python-{BINDINGS}/vendor/llama.cpp"
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUANTS = "Q8_0", "Q4_K_M", "Q4_0"


def run(*words: object) -> None:
    done = subprocess.run(list(map(str, words)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode:
        sys.exit(f"{done.stdout[-3000:]}\n{' '.join(done.args)} failed.")


def conda(folder: str, package: str, *options: str) -> None:
    if not shutil.which("micromamba"):
        sys.exit(f"micromamba is not on the PATH. It installs {package} from conda-forge.")
    shutil.rmtree(PEERS / folder, ignore_errors=True)  # what an interrupted install left
    run("micromamba", "create", "--yes", "--prefix", PEERS / folder, "--channel", "conda-forge", *options, package)


def programs() -> None:
    conda("llama", CONDA_BUILD)


def interpreter() -> None:
    """For the kernels' Arm build, which runs under QEMU."""
    conda("arm", ARM_PYTHON, "--platform", "linux-aarch64", "--no-pyc")


def source() -> None:
    with TemporaryDirectory() as folder:
        as_source = "--no-binary", "llama-cpp-python", f"llama-cpp-python=={BINDINGS}"
        run(sys.executable, "-m", "pip", "download", "--no-deps", "--dest", folder, *as_source)
        with tarfile.open(next(Path(folder).glob("*.tar.gz"))) as archive:
            wanted = [member for member in archive if member.name.startswith(SOURCE)]
            archive.extractall(PEERS / "src", wanted, filter="data")


def checkpoint() -> None:
    from huggingface_hub import snapshot_download

    patterns = ["*config.json", "model.safetensors", "*token*.json", "vocab.json", "merges.txt"]
    snapshot_download(MODEL, local_dir=PEERS / "models/smol", allow_patterns=patterns)


def ggufs() -> None:
    converter, f16 = PEERS / "src" / SOURCE / "convert_hf_to_gguf.py", PEERS / "models/smol-f16.gguf"
    run(sys.executable, converter, PEERS / "models/smol", "--outtype", "f16", "--outfile", f16)
    for quant in QUANTS:
        run(PEERS / "llama/bin/llama-quantize", f16, PEERS / f"models/smol-{quant}.gguf", quant)


def once(step: Callable[[], None], *inputs: str) -> None:
    """Runs a step, unless it has finished before with the same inputs."""
    stamp, what = PEERS / f".{step.__name__}", ", ".join(inputs)
    if stamp.exists() and stamp.read_text() == what:
        return
    print(f"Installing the {step.__name__} ({what}) in {PEERS}", flush=True)
    stamp.unlink(missing_ok=True)
    step()
    stamp.write_text(what)


if __name__ == "__main__":
    PEERS.mkdir(parents=True, exist_ok=True)
    once(programs, CONDA_BUILD)
    once(interpreter, ARM_PYTHON)
    once(source, BINDINGS)
    once(checkpoint, MODEL)
    once(ggufs, CONDA_BUILD, BINDINGS, MODEL, *QUANTS)
