"""The parts of the search over tile sizes that need no GPU."""

import json
import math

import pytest
from support import ROOT

import workbench as wb

pytest.importorskip("triton", reason="triton is not installed")
from workbench.kernels.gpu import tiles


@pytest.fixture(autouse=True)
def tools_and_an_empty_cache(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "tools")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))


def test_saved_tiles_serve_only_their_card():
    tuned = tiles.Tiles(matvec_rows=16, splits=8)
    path = tiles.save_tiles("NVIDIA H100 80GB/HBM3", tuned)
    assert tiles.load_tiles("NVIDIA H100 80GB/HBM3") == tuned != tiles.Tiles() == tiles.load_tiles("NVIDIA L4")
    for damaged in "{", '{"version": 2, "tiles": {}}', '{"version": 1, "tiles": {"rows": 4}}':
        path.write_text(damaged)
        with pytest.raises(wb.WorkbenchError, match=r"HBM3\.json does not hold tile sizes"):
            tiles.load_tiles("NVIDIA H100 80GB/HBM3")


def test_stored_tiles_open_whole():
    stored = (ROOT / "tests/stored/tiles-1.json").read_text()
    tiles.save_tiles("card", tiles.Tiles()).write_text(stored)
    assert tiles.load_tiles("card")._asdict().items() >= json.loads(stored)["tiles"].items()


def test_the_search_goes_downhill_and_around_what_does_not_fit():
    from gpu_search import descend

    best = {"decode": {"matvec_rows": 16, "splits": 16}, "batch": {}, "prefill": {"matmul_tokens": 256, "keys": 64}}

    def time_of(workload, tried):
        if workload == "prefill" and tried.matmul_tokens > 128:
            return math.inf
        return 10 + sum(abs(math.log2(getattr(tried, field) / value)) for field, value in best[workload].items())

    found = descend(tiles.Tiles(), lambda trials: {trial: time_of(*trial) for trial in trials})
    assert found == tiles.Tiles(matvec_rows=16, splits=16, matmul_tokens=128, keys=64)


def test_overlapping_kernels_are_not_charged_twice():
    from gpu_workloads import by_kernel

    shape = {"cat": "kernel", "args": {"grid": [8, 1, 1], "block": [128, 1, 1]}}
    spans = [("matvec", 0, 10), ("norm", 2, 11), ("matvec", 9, 14), ("at::native::fill", 25, 1)]
    events = [{"cat": "cpu_op"}, *({"name": name, "ts": ts, "dur": dur, **shape} for name, ts, dur in spans)]
    table = by_kernel(events, replays=1).set_index("kernel")
    assert table["µs"].to_dict() == {"matvec": 20, "norm": 3, "PyTorch's own": 3}
    assert table.loc["matvec", ["launches", "warps"]].tolist() == [2, 4]
