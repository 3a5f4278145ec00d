"""Checks and tunes the `triton` back end on a CUDA GPU. It needs no network and no model file.

In turn: parity; a search over tile sizes, saved for this card if the logits stay right; speed; a profile by kernel.
It stops at the first step that fails.
Exit status: 0 if the results are right, whatever the speed; 1 if they are not; 2 if the check cannot run here.
"""

import argparse
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

ROOT = Path(__file__).resolve().parents[1]
TESTS = ROOT / "tests" / "gpu"
OUTSIDE_CASES = ROOT.parent / "shared" / "cases"  # more files of families that the tests also make for themselves
sys.path[:0] = [str(ROOT), str(TESTS)]  # the checkout need not be installed

H100_TARGETS = {"prefill": 15_000, "decode": 600}  # tokens a second
MAX_KL = 0.01
LONG = 300  # tokens: more than the largest tile, and than one pass


def why_not_here() -> str | None:
    if not torch.cuda.is_available():
        return "gpu-check needs a CUDA GPU, and PyTorch finds none."
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "gpu-check runs compiled kernels. Unset TRITON_INTERPRET."
    if missing := [name for name in ("gguf", "pytest", "transformers", "triton") if not importlib.util.find_spec(name)]:
        return f"gpu-check needs these packages: {', '.join(missing)}."
    from workbench.errors import WorkbenchError
    from workbench.kernels.gpu.card import check_card
    from workbench.kernels.gpu.tiles import output_for

    try:
        check_card(torch.device("cuda"))
        output_for(torch.cuda.get_device_name())
    except WorkbenchError as error:
        return str(error)
    return None


def parity() -> bool:
    """Compiling takes most of the time, and uses one core, so the kernels' tests are dealt out among processes."""
    kernels, models = TESTS / "test_triton_kernels.py", TESTS / "test_triton_models.py"
    shares = [
        [kernels, "-k", "product"],
        [kernels, "-k", "attention and not product"],
        [kernels, "-k", "not attention and not product"],
        [models],
        [TESTS / "test_triton_families.py", *([] if OUTSIDE_CASES.is_dir() else ["-k", "not converter"])],
    ]
    pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]
    runs = [subprocess.Popen([*pytest, *share], cwd=ROOT, stdout=subprocess.PIPE, text=True) for share in shares]
    print(printed := "".join(run.communicate()[0] for run in runs), end="", flush=True)
    return all(run.returncode == 0 for run in runs) and not re.search(r"\d+ skipped", printed)  # nor is a skip a pass


def divergence(model: Any, reference: Any) -> float:
    """The worst KL divergence from the reference, over a prefill of several tiles and the decoding steps after it."""
    ids, cache = [100 + i % 200 for i in range(LONG if model.backend.on_gpu else 24)], model.decoder.new_cache()
    (states,) = model.decoder.extend([(cache, ids[:-2])])
    step = model.decoder.stepper(cache)
    found = torch.cat([model.decoder.logits(states), *map(step, ids[-2:])]).cpu().log_softmax(-1)
    expected = reference.logits(ids).log_softmax(-1)
    return float((expected.exp() * (expected - found)).sum(-1).max())


def is_right(model: Any, reference: Any) -> bool:
    """The self-test runs each kernel for one token, for a batch and for a prefill, and so with every set of tiles."""
    from workbench.errors import WorkbenchError

    try:
        model.self_test.run(model.backend)
    except WorkbenchError as error:
        print(error, flush=True)
        return False
    kl = divergence(model, reference)
    print(f"Worst KL divergence from the reference back end: {kl:.1e} (limit {MAX_KL})", flush=True)
    return kl < MAX_KL


def tune(model: Any, path: Path, reference: Any) -> bool:
    """Returns whether the logits are right with the tiles that were found. Only then are they kept."""
    from gpu_search import search

    from workbench.kernels.gpu.tiles import save_tiles

    model.backend.tiles = search(path)
    print(model.backend.tiles)
    if right := is_right(model, reference):
        print(f"Saved in {save_tiles(model.backend.card, model.backend.tiles)}", flush=True)
    return right


def print_speed(model: Any, prompt_tokens: int, new_tokens: int, against: Path | None = None) -> None:
    import workbench as wb

    result = wb.benchmark(model, prompt_tokens, new_tokens, against=against)
    print(result)
    for phase, target in H100_TARGETS.items():
        rate = getattr(result, f"{phase}_tokens_per_second")
        print(f"{phase}: {rate:,.0f} tokens a second, {rate / target:.0%} of the target for an H100 ({target:,})")


def print_profiles(model: Any) -> None:
    from gpu_workloads import WORKLOADS, profile

    for name, workload in WORKLOADS.items():
        table = profile(model.decoder, workload)
        print(f"\n{name}, {workload}: {table['µs'].sum():,.0f} µs")
        print(table.to_string(index=False, float_format="{:.2f}".format), flush=True)


def check_at_full_size(against: Path | None) -> bool:
    """On a random Q4_K_M model with the shapes of gemma-2-2b."""
    from triton_samples import GEMMA_2_2B, write_gemma2

    import workbench as wb
    from workbench.kernels.gpu.backend import TritonBackend
    from workbench.kernels.gpu.tiles import Tiles

    with tempfile.TemporaryDirectory() as folder:
        path = write_gemma2(Path(folder) / "random-Q4_K_M.gguf", GEMMA_2_2B)
        model, reference = wb.load(path, TritonBackend(tiles=Tiles())), wb.load(path, "reference")
        if not (is_right(model, reference) and tune(model, path, reference)):
            return False
        print_speed(model, prompt_tokens=512, new_tokens=128, against=against)
        print_profiles(model)
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--against", type=Path, help="a llama-bench built with CUDA, to time in the same run")
    against = parser.parse_args().against
    if reason := why_not_here():
        print(reason, file=sys.stderr)
        return 2
    began = time.perf_counter()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}", flush=True)
    passed = parity() and check_at_full_size(against)
    print(f"gpu-check {'passed' if passed else 'FAILED'} in {time.perf_counter() - began:.0f} s")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
