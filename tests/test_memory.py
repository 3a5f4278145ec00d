"""The memory guard, in containers and for checkpoints."""

import pytest

import workbench as wb
from workbench.engine import memory
from workbench.engine.memory import USABLE, room

MB, NO_LIMIT = 10**6, 2**63 - 4096


@pytest.fixture
def contain(tmp_path, monkeypatch):
    def contain(membership, files):
        for name, text in {"membership": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{text}\n")

    monkeypatch.setattr(memory, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(memory, "MOUNTS", tmp_path)
    return contain


V1 = "5:cpu,cpuacct:/other\n4:memory:/docker/abc\n0::/"
CONTAINERS = {
    "version 2": ("0::/", {"memory.max": 50 * MB, "memory.current": 20 * MB}),
    "page cache": ("0::/", {
        "memory.max": 50 * MB, "memory.current": 49 * MB,
        "memory.stat": f"anon {15 * MB}\nfile {34 * MB}\nshmem {5 * MB}\ninactive_file {20 * MB}\nactive_file {9 * MB}",
    }),
    "a limit further up": ("0::/pod/box", {
        "pod/box/memory.max": "max", "pod/box/memory.current": MB, "pod/memory.max": 90 * MB,
        "pod/memory.current": 60 * MB,
    }),
    "version 1, from inside": (V1, {
        "memory/memory.limit_in_bytes": 50 * MB, "memory/memory.usage_in_bytes": 45 * MB,
        "memory/memory.stat": f"inactive_file {MB}\ntotal_inactive_file {25 * MB}",
    }),
    "version 1, on a host": (V1, {
        "memory/memory.limit_in_bytes": NO_LIMIT, "memory/docker/abc/memory.limit_in_bytes": 40 * MB,
        "memory/docker/abc/memory.usage_in_bytes": 10 * MB,
    }),
}  # fmt: skip


@pytest.mark.parametrize("name", CONTAINERS)
def test_a_limit_counts(contain, name):
    contain(*CONTAINERS[name])
    assert room() == USABLE * 30 * MB


def test_work_is_refused_only_under_a_limit(contain, gemma2):
    ids = list(range(300, 340))
    contain("0::/", {"memory.max": "max", "memory.current": MB})
    assert gemma2.trace(ids).ids == ids
    contain("0::/", {"memory.max": 2 * MB, "memory.current": 3 * MB // 2})
    with pytest.raises(wb.WorkbenchError, match=r"0.0004 GB can be had"):
        gemma2.trace(ids)


@pytest.mark.slow
def test_a_pickled_checkpoint_is_measured_before_its_weights_are_read(contain, tmp_path):
    hf = pytest.importorskip("transformers", "5", reason="needs the compare extra")
    hf.LlamaConfig(intermediate_size=11008).save_pretrained(tmp_path / "llama")  # Llama 2 7B has 6,738,415,616 weights
    (tmp_path / "llama/pytorch_model.bin").touch()
    contain("0::/", {"memory.max": 100 * MB})
    with pytest.raises(wb.WorkbenchError, match=r"In float32 .* would take 27 GB of memory, and 0.08 GB"):
        wb.compare(tmp_path / "llama", "specimen:gemma2")
