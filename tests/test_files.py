"""Opening files, ordinary and broken."""

import json
import struct
from contextlib import suppress

import gguf
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import SHARED, edited

import workbench as wb
from workbench.files.container import open_gguf
from workbench.files.edit import write_gguf
from workbench.files.source import resolve
from workbench.kernels.quantized import Quant, QuantizedTensor

SEEDED = settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck))
EXPECTED = SHARED / "cases/odd/expected.json"
ODD = json.loads(EXPECTED.read_text()) if EXPECTED.exists() else [{"file": "none"}]
GOOD = resolve("specimen:gemma2").read_bytes()


@pytest.mark.parametrize("case", ODD, ids=lambda case: case["file"][:30])
def test_odd_files(shared, case):
    path = shared / "cases/odd" / case["file"]
    if case["expect"] == "same":
        expected = np.load(shared / f"cases/parity/{case['base']}.npz")
        assert np.abs(wb.load(path).logits(expected["ids"]).numpy() - expected["logits"]).max() < 1e-3
        return
    if case["expect"] == "refuse":
        with pytest.raises(wb.WorkbenchError) as refusal:
            wb.load(path)
        said = str(refusal.value).replace(str(path), "")
    else:
        said = " ".join(f"{f.subject} {f.message}" for f in wb.doctor(wb.load(path)).findings if f.severity != "note")
    assert any(word in said.lower() for word in case["words"]), said


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "empty"),
        (b"NOPE" + GOOD[4:999], "magic"),
        (b"GGUF\0\0\0\0" + GOOD[8:999], "version 0"),
        (b"GGUF\1\0\0\0" + GOOD[8:999], "version 1"),
        (b"GGUF\4\0\0\0" + GOOD[8:999], "newer"),
        (b"GGUF\0\0\0\3" + GOOD[8:999], "big-endian"),
        (GOOD[:999], "cut off"),
        (GOOD[:-1234], "1,234 bytes short"),
        (b"<!DOCTYPE html><html>", "web page"),
        (b"version https://git-lfs.github.com/spec/v1\n", "LFS"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 40), "limit"),
        (b"GGUF" + struct.pack("<IQQQ", 3, 0, 1, 1) + b"k\x09\0\0\0" + struct.pack("<IQ", 9, 1) * 99, "nesting"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_broken_header_has_its_own_error(tmp_path, data, cause):
    (tmp_path / "m.gguf").write_bytes(data)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(tmp_path / "m.gguf")


@pytest.mark.parametrize(
    ("keys", "tensors", "cause"),
    [
        ({"gemma2.block_count": None}, {}, "block_count is missing"),
        ({"gemma2.attention.head_count_kv": 3}, {}, "must divide"),
        ({"gemma2.embedding_length": "wide"}, {}, "must be one integer"),
        ({"gemma2.attention.layer_norm_rms_epsilon": float("nan")}, {}, "finite"),
        ({}, {"blk.1.ffn_up.weight": None}, "blk.1.ffn_up.weight is missing"),
        ({}, {"output_norm.weight": lambda w: w[:32]}, "has the shape"),
    ],
)
def test_impossible_models(tmp_path, keys, tensors, cause):
    path = edited(tmp_path / "m.gguf", keys=keys, tensors=tensors)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.load(path)
    assert cause in wb.inspect(path).problem
    assert not wb.doctor(path).ok


def test_sources_that_are_no_file(tmp_path):
    for source, cause in [(tmp_path / "x.gguf", "No such file"), (tmp_path, "a folder"), ("specimen:gemma9", "gemma3")]:
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.load(source)


def test_any_part_of_a_split_opens_the_whole(tmp_path, gemma2):
    file, names = gemma2.file, list(gemma2.file.tensors)[::-1]
    for number in range(3):
        keys = (file.encoded if number == 0 else {}) | {"split.no": number, "split.count": 3, "general.alignment": 256}
        write_gguf(
            tmp_path / f"m-{number + 1:05}-of-00003.gguf", keys, {n: file.tensors[n] for n in names[number::3]}, 256
        )
    assert torch.equal(wb.load(tmp_path / "m-00002-of-00003.gguf", "cpu").logits("All"), gemma2.logits("All"))
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(wb.WorkbenchError, match="Part 3 of 3"):
        wb.load(tmp_path / "m-00001-of-00003.gguf")


@pytest.mark.parametrize("architecture", ["bert", "clip"])
def test_inspect_and_doctor_take_any_architecture(tmp_path, architecture):
    tensors = {
        "blk.0.attn_output_norm.weight": QuantizedTensor.of(np.ones(32)),
        "w.weight": QuantizedTensor.of(np.full((2, 32), np.nan)),
    }
    write_gguf(tmp_path / "m.gguf", {"general.architecture": architecture}, tensors)
    assert wb.inspect(tmp_path / "m.gguf").norms.statistics[0]["mean"] == 1
    assert [f.subject for f in wb.doctor(tmp_path / "m.gguf").findings if f.severity != "note"] == ["w.weight"]


def test_the_load_report_hides_nothing(tmp_path):
    path = edited(
        tmp_path / "m.gguf",
        keys={"gemma2.attn_logit_softcapping": None},
        tensors={"v.x.weight": QuantizedTensor.of(np.ones(4))},
    )
    report = wb.load(path).load_report
    origins = {setting.name: setting.origin for setting in report.settings}
    assert (origins["gemma2.attn_logit_softcapping"], origins["gemma2.block_count"]) == ("assumed", "read")
    assert (list(report.unused), len(report.used)) == (["v.x.weight"], 46)


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A model whose header is nearly all settings and tensor descriptions, and that header's length."""
    file, cut = open_gguf("specimen:gemma2"), ["tokenizer.ggml." + key for key in ("tokens", "scores", "token_type")]
    keys = {key: file.metadata[key][:40] for key in cut} | {"gemma2.block_count": 1}
    tensors = {name: None for name in file.tensors if name.startswith("blk.") and not name.startswith("blk.0.")}
    tensors["token_embd.weight"] = file.tensors["token_embd.weight"].view(0, 40)
    path = edited(tmp_path_factory.mktemp("small") / "m.gguf", keys=keys, tensors=tensors)
    return path.read_bytes(), gguf.GGUFReader(path).data_offset


@settings(SEEDED, max_examples=400)
@given(seed=st.randoms(use_true_random=True), truncate=st.booleans())
def test_a_damaged_header_loads_or_is_refused(tmp_path, small, seed, truncate):
    data, at = bytearray(small[0]), seed.randrange(small[1])
    data[at] = seed.choice([0, 1, 0x7F, 0xFF, data[at] ^ 1, seed.randrange(256)])
    path = tmp_path / "m.gguf"
    path.unlink(missing_ok=True)
    path.write_bytes(small[0][:at] if truncate else data)
    for attempt in (
        lambda: wb.load(path).generate("a", 2),
        lambda: wb.inspect(path),
        lambda: wb.doctor(path, probe=False),
    ):
        with suppress(wb.WorkbenchError):
            assert repr(attempt()) and not truncate


VALUES = st.one_of(
    st.text(),
    st.integers(0, 2**32 - 1),
    st.booleans(),
    st.floats(width=32, allow_nan=False),
    st.lists(st.text(), min_size=1),
)


@SEEDED
@given(
    keys=st.dictionaries(st.text(min_size=1), VALUES, max_size=5),
    shapes=st.lists(
        st.tuples(st.integers(1, 5), st.sampled_from([32, 96]), st.sampled_from([Quant.F16, Quant.Q5_0])), max_size=3
    ),
    alignment=st.sampled_from([8, 32, 4096]),
)
def test_what_is_written_reads_back(tmp_path, keys, shapes, alignment):
    keys = keys | {"general.alignment": alignment}
    tensors = {
        f"t{n}": QuantizedTensor.of(np.random.default_rng(n).normal(size=shape[:2]), shape[2])
        for n, shape in enumerate(shapes)
    }
    write_gguf(tmp_path / "m.gguf", keys, tensors, alignment)
    ours, theirs = open_gguf(tmp_path / "m.gguf"), gguf.GGUFReader(tmp_path / "m.gguf")
    assert ours.metadata == keys == {key: theirs.fields[key].contents() for key in keys}
    assert [t.data.tobytes() for t in theirs.tensors] == [t.data.tobytes() for t in tensors.values()]
    assert [(t.shape, t.data.tobytes()) for t in ours.tensors.values()] == [
        (t.shape, t.data.tobytes()) for t in tensors.values()
    ]
