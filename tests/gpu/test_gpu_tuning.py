"""The parts of the search over tile sizes that need no GPU."""

import json
import math
from types import SimpleNamespace

import pytest
from stand_in import last_octet_lost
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


def test_saving_replaces_only_tiles():
    tiles.save_tiles("card", tiles.Tiles())
    (path := tiles.save_tiles("card", tiles.Tiles(splits=8))).write_text("my notes")
    with pytest.raises(wb.WorkbenchError, match="is not a file of tile sizes"):
        tiles.save_tiles("card", tiles.Tiles())
    assert path.read_text() == "my notes"


def test_saved_tiles_that_do_not_fit_give_way_to_the_defaults(monkeypatch):
    from triton.runtime.errors import OutOfResources

    from workbench.kernels.gpu import backend

    def prefill_attention(q, cache, start, scoring, sizes):
        if sizes.keys > 64:
            raise OutOfResources(200_000, 101_376, "shared memory")
        return sizes

    monkeypatch.setattr(backend, "check_card", lambda device: None)
    monkeypatch.setattr(backend, "rotate_and_store", lambda *_: None)
    monkeypatch.setattr(backend, "prefill_attention", prefill_attention)
    monkeypatch.setattr("torch.cuda.get_device_name", lambda device: "card")
    tiles.save_tiles("card", large := tiles.Tiles(keys=128))
    with pytest.warns(match="takes the defaults"):
        assert backend.TritonBackend("cuda").attend("two", *[None] * 5) == tiles.Tiles()
    with pytest.raises(OutOfResources):  # the search, which gives its own, must hear of it
        backend.TritonBackend("cuda", tiles=large).attend("two", *[None] * 5)


def test_nothing_is_tuned_after_parity_has_failed(monkeypatch):
    import gpu_check

    monkeypatch.setattr("sys.argv", ["gpu_check"])
    monkeypatch.setattr("torch.cuda.get_device_name", lambda: "card")
    monkeypatch.setattr(gpu_check, "why_not_here", lambda: None)
    monkeypatch.setattr(
        gpu_check, "check_at_full_size", lambda against: tiles.save_tiles("card", tiles.Tiles()).exists()
    )
    for passed in False, True:
        monkeypatch.setattr(gpu_check, "parity", lambda passed=passed: passed)
        assert (gpu_check.main() == 0) == tiles.path_of("card").exists() == passed


@pytest.mark.parametrize(("last_line", "passed"), [("9 passed in 1s", True), ("3 passed, 6 skipped in 1s", False)])
def test_a_skipped_test_is_no_parity(monkeypatch, last_line, passed):
    import gpu_check

    run = SimpleNamespace(returncode=0, communicate=lambda: (last_line, None))
    monkeypatch.setattr("subprocess.Popen", lambda *_, **__: run)
    assert gpu_check.parity() == passed


def test_tiles_that_are_wrong_only_for_a_batch_are_not_right(card):
    from gpu_check import is_right

    models = wb.load("specimen:gemma3", "triton"), wb.load("specimen:gemma3", "reference")
    assert is_right(*models)
    card.spoil["matmul"] = lambda x: last_octet_lost(x) if len(x) <= 16 else x
    assert not is_right(*models)


def test_the_tests_use_the_triton_that_owners_of_cards_get():
    pins = dict(line.split()[0].split("==") for line in (ROOT / "constraints.txt").read_text().splitlines())
    assert (pins["torch"], pins["triton"]) == ("2.13.0", "3.7.1")  # the CUDA build of the one requires the other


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
