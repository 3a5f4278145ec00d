"""Checks the `triton` back end on a CUDA GPU: parity first, then speed. It needs no network and no model file.

Exit status: 0 if the results are right, whatever the speed; 1 if they are not; 2 if the check cannot run here.
"""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests" / "gpu"
sys.path[:0] = [str(ROOT), str(TESTS)]  # the checkout need not be installed

H100_TARGETS = {"prefill": 15_000, "decode": 600}  # tokens a second
MAX_KL = 0.01


def why_not_here() -> str | None:
    if not torch.cuda.is_available():
        return "gpu-check needs a CUDA GPU, and PyTorch finds none."
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "gpu-check runs compiled kernels. Unset TRITON_INTERPRET."
    if missing := [name for name in ("gguf", "pytest", "triton") if not importlib.util.find_spec(name)]:
        return f"gpu-check needs these packages: {', '.join(missing)}."
    return None


def parity() -> bool:
    """Compiling takes most of the time, and uses one core, so the kernels' tests are dealt out among processes."""
    kernels, models = TESTS / "test_triton_kernels.py", TESTS / "test_triton_models.py"
    shares = [
        [kernels, "-k", "product"],
        [kernels, "-k", "attention and not product"],
        [kernels, "-k", "not attention and not product"],
        [models],
        [TESTS / "test_triton_families.py"],
    ]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    runs = [subprocess.Popen([*pytest, *share], cwd=ROOT, stdout=subprocess.PIPE, text=True) for share in shares]
    for run in runs:
        print(run.communicate()[0], end="", flush=True)
    return all(run.returncode == 0 for run in runs)


def divergence(model: Any, reference: Any) -> float:
    """The worst KL divergence from the reference, over a short prefill and the decoding steps after it."""
    ids, cache = list(range(100, 124)), model.decoder.new_cache()
    (states,) = model.decoder.extend([(cache, ids[:-2])])
    step = model.decoder.stepper(cache)
    found = torch.cat([model.decoder.logits(states), *map(step, ids[-2:])]).cpu().log_softmax(-1)
    expected = reference.logits(ids).log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).max())


def measure(shape: Any, prompt_tokens: int, new_tokens: int) -> bool:
    """Times a random Q4_K_M model of this shape. Returns whether its logits are right."""
    from triton_samples import write_gemma2

    import workbench as wb

    with tempfile.TemporaryDirectory() as folder:
        path = write_gemma2(Path(folder) / "random-Q4_K_M.gguf", shape)
        model = wb.load(path, backend="triton")
        kl = divergence(model, wb.load(path, backend="reference"))
        print(f"Worst KL divergence from the reference back end: {kl:.1e} (limit {MAX_KL})", flush=True)
        result = wb.benchmark(model, prompt_tokens=prompt_tokens, new_tokens=new_tokens)
    print(result)
    for phase, target in H100_TARGETS.items():
        rate = getattr(result, f"{phase}_tokens_per_second")
        print(f"{phase}: {rate:,.0f} tokens a second, {rate / target:.0%} of the target for an H100 ({target:,})")
    return kl < MAX_KL


def main() -> int:
    if reason := why_not_here():
        print(reason, file=sys.stderr)
        return 2
    from triton_samples import GEMMA_2_2B

    began = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    passed = parity() & measure(GEMMA_2_2B, prompt_tokens=512, new_tokens=128)
    print(f"gpu-check {'passed' if passed else 'FAILED'} in {time.perf_counter() - began:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
