"""Measures the peak memory of `compare` and `check` on a random checkpoint with Qwen2.5-7B's shapes, and its GGUF.

python tools/real_size.py FOLDER    # writes 23 GB there, and removes them
"""

import json
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import gguf
import numpy as np
import torch
import transformers as hf
from safetensors.torch import save_file

from workbench.files.container import open_gguf
from workbench.files.edit import write_gguf
from workbench.kernels.quantized import Quant, QuantizedTensor

SEVEN_B = {
    "vocab_size": 152064, "hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28,
    "num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False,
}  # fmt: skip
KEYS = {
    "block_count": "num_hidden_layers", "context_length": "max_position_embeddings", "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size", "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads", "attention.layer_norm_rms_epsilon": "rms_norm_eps",
}  # fmt: skip
BLOCK, POOL_BLOCKS = 32, 1 << 19
FAULT = "activation_swapped@blk.2"
# Each leaves what it found in `said`. A baseline takes every run that `check` ever asks of a reference.
JOBS = {
    "compare": "found = wb.compare('checkpoint', 'model.gguf'); said = found.outcome.value, found.summary",
    "fit": f"model = wb.load('model.gguf', 'reference'); faulty = model.with_fault('{FAULT}'); "
    "said = wb.compare(model, faulty, 'All human beings are born free').faults",
    "check": "wb.check('checkpoint', context=32).save_baseline('baseline.npz'); said = 'saved'",
    "check of the GGUF": "wb.check('model.gguf', context=32).save_baseline('baseline.npz'); said = 'saved'",
}
REPORT = "print(json.dumps([said, int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024 / 1e9]))"


class Pool:
    """Drawing and quantizing billions of numbers takes minutes. So each row is a window on one pool of them, which
    begins a block after that of the row before. No two rows of a matrix are alike."""

    def __init__(self) -> None:
        torch.manual_seed(0)
        self.values = (0.02 * torch.randn(POOL_BLOCKS, BLOCK)).bfloat16()
        self.blocks = QuantizedTensor.of(self.values.float().numpy(), Quant.Q8_0).data

    def draw(self, name: str, shape: torch.Size) -> tuple[torch.Tensor, QuantizedTensor]:
        """Returns one weight in bfloat16, and as a GGUF of Q8_0 has it."""
        if len(shape) == 1:
            vector = (0.1 * torch.randn(shape) + ("norm" in name)).bfloat16()
            return vector, QuantizedTensor.of(vector.float().numpy())
        rows, blocks, size = shape[0], shape[1] // BLOCK, self.blocks.shape[1]
        first = int(torch.randint(POOL_BLOCKS - rows - blocks, ()))
        data = np.lib.stride_tricks.as_strided(self.blocks[first:], (rows, blocks * size), (size, 1))
        return self.values[first:].as_strided(shape, (BLOCK, 1)), QuantizedTensor(Quant.Q8_0, tuple(shape), data)


def write(folder: Path, sizes: dict[str, int]) -> int:
    """Writes a shard for each weight, and the GGUF. Returns the number of weights."""
    config, pool, tensors, shards = hf.Qwen2Config(**sizes), Pool(), {}, {}
    config.save_pretrained(checkpoint := folder / "checkpoint")
    with torch.device("meta"):
        model = hf.Qwen2ForCausalLM(config)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN2, config.num_hidden_layers)
    for name, empty in model.named_parameters():
        weight, tensors[names.get_name(name, try_suffixes=[".weight", ".bias"])] = pool.draw(name, empty.shape)
        shards[name] = f"{name}.safetensors"
        save_file({name: weight.contiguous()}, checkpoint / shards[name])
    (checkpoint / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": shards}))
    keys = {f"qwen2.{key}": getattr(config, name) for key, name in KEYS.items()}
    keys |= {"general.architecture": "qwen2", "qwen2.rope.freq_base": config.rope_parameters["rope_theta"]}
    keys |= {key: value for key, value in open_gguf("specimen:gemma2").encoded.items() if key.startswith("tokenizer.")}
    write_gguf(folder / "model.gguf", keys, tensors)
    return model.num_parameters()


def measure(folder: Path, job: str) -> tuple[object, float]:
    """Returns what a job found, and its process's peak resident size in GB, with mapped pages."""
    code, started = f"import json, workbench as wb; {JOBS[job]}; {REPORT}", time.monotonic()
    said, peak = json.loads(subprocess.check_output([sys.executable, "-c", code], cwd=folder).splitlines()[-1])
    print(f"{job}: {peak:.2f} GB, {time.monotonic() - started:.0f} s, {said}", flush=True)
    return said, peak


def measure_all(folder: Path, layers: int = SEVEN_B["num_hidden_layers"]) -> dict[str, tuple[object, float]]:
    with TemporaryDirectory(dir=folder) as scratch:
        print(f"{write(Path(scratch), SEVEN_B | {'num_hidden_layers': layers}):,} weights", flush=True)
        return {job: measure(Path(scratch), job) for job in JOBS}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    measure_all(Path(sys.argv[1]))
