"""What the tests share: paths, the command, and files that they make."""

import os
import subprocess
import sys
from pathlib import Path

import gguf
import numpy as np
import platformdirs
import pytest
import torch

import workbench as wb
from workbench.files.container import open_gguf
from workbench.files.edit import write_gguf
from workbench.kernels.quantized import FLOATS, Quant, QuantizedTensor

ROOT = Path(__file__).parents[1]
SHARED = ROOT.parent / "shared"
PEERS = Path(os.environ.get("WORKBENCH_PEERS", platformdirs.user_cache_path("gguf-workbench") / "peers")).absolute()


def peer(name):
    """A program or model under $WORKBENCH_PEERS, as `make peers` installs them. The name may be a pattern."""
    path = max(PEERS.glob(name), default=None)
    if path is None:
        pytest.skip(f"{name} is not under $WORKBENCH_PEERS")
    return path


def run(*words, **options):
    command = [sys.executable, "-m", "workbench", *map(str, words)]
    return subprocess.run(command, capture_output=True, text=True, timeout=400, **options)


def edited(path, source="specimen:gemma2", keys=None, tensors=None):
    """Writes a copy of a GGUF. None removes a key or a tensor, and a function changes a tensor's values."""
    file = open_gguf(source)
    changed = {
        name: QuantizedTensor.of(change(file.tensors[name].values().copy())) if callable(change) else change
        for name, change in (tensors or {}).items()
    }
    write_gguf(
        path,
        {key: value for key, value in (file.encoded | (keys or {})).items() if value is not None},
        {name: tensor for name, tensor in (file.tensors | changed).items() if tensor is not None},
    )
    return path


def scripted(model, ids):
    """The model, made to print these tokens."""
    script = iter(ids)
    force = lambda logits: torch.eye(logits.shape[1])[next(script)]  # noqa: E731
    return model.with_fault(wb.Fault("scripted", "", lambda parts: parts.at("logits", force)))


def norm_names(source="specimen:gemma2"):
    return [name for name in open_gguf(source).tensors if name.endswith("norm.weight")]


def random_blocks(quant, rows, columns, seed=0):
    """Random bytes, with each block drawn again until its scales are finite and of an ordinary size."""
    random = np.random.default_rng(seed)
    if quant in FLOATS:
        return QuantizedTensor.of(random.standard_normal((rows, columns)), quant)
    weights, size = gguf.GGML_QUANT_SIZES[quant]
    needed, kept = rows * columns // weights, np.empty((0, size), np.uint8)
    while len(kept) < needed:
        drawn = random.integers(0, 256, (8 * needed + 64, size), np.uint8)
        with np.errstate(all="ignore"):
            peaks = np.abs(gguf.dequantize(drawn, quant)).max(1)
        kept = np.concatenate([kept, drawn[(peaks > 0.5) & (peaks < 8)]])
    return QuantizedTensor(Quant(quant), (rows, columns), kept[:needed].reshape(rows, -1))
