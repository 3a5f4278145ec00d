"""`check` on engines that are transformers models, sound or patched, and on answers and baselines in files."""

import json
import re

import checkpoints
import numpy as np
import pytest
import torch
from support import ROOT, run
from wrong_engines import wrong

import workbench as wb
from workbench.kernels.quantized import Quant
from workbench.numerics.tolerance import excess
from workbench.runners.opening import open_runner

CONTEXT = 100
SAVED = ROOT / "tests/stored/baseline-1.npz"  # of specimen:gemma2, with a context of 100


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """A transformers model, and its GGUF."""
    source = checkpoints.random_model("llama3")
    return source, checkpoints.write(tmp_path_factory.mktemp("llama") / "m.gguf", "llama3", source)


def bare(model, *faults):
    """A function, which says nothing of its precision."""
    return open_runner(model.on("reference").with_fault(*faults)).logits


def last_only(engine):
    return lambda chunks: engine(chunks)[np.cumsum(list(map(len, chunks))) - 1].numpy()


def test_a_sound_engine_passes(llama):
    result = wb.check(llama[1], open_runner(llama[0]).logits, context=CONTEXT)
    assert (result.ok, result.stage, result.faults, result.precision) == (True, None, [], "float32")
    assert list(result.table["stage"]) == ["single_token", "mask", "attention", "cache", "long_context"]


@pytest.mark.slow
@pytest.mark.parametrize("case", checkpoints.CASES)
@pytest.mark.parametrize("kind", [torch.float32, torch.bfloat16])
def test_sound_engines_of_every_family_pass(tmp_path, case, kind):
    source = checkpoints.random_model(case)
    path = checkpoints.write(tmp_path / "m.gguf", case, source)
    source.save_pretrained(tmp_path)
    engine = type(source).from_pretrained(tmp_path, dtype=kind, attn_implementation="eager")
    assert wb.check(path, open_runner(engine).logits, context=CONTEXT)


@pytest.mark.slow
@pytest.mark.parametrize("source", ["specimen:gemma2", "specimen:gemma4"])
def test_our_own_kernels_pass(source):
    assert wb.check(source, wb.load(source, "cpu"), context=CONTEXT).ok


def test_a_checkpoint_is_no_fault_against_its_quantized_file(llama, tmp_path):
    path = checkpoints.write(tmp_path / "m.gguf", "llama3", llama[0], Quant.Q4_0)
    assert wb.check(path, llama[0], context=CONTEXT).precision == "float32"
    assert wb.check(path, open_runner(llama[0]).logits, "unquantized", context=CONTEXT).ok


def test_a_checkpoint_as_the_source(llama):
    with wrong(engine := checkpoints.random_model("llama3"), "layer_norm_for_rms_norm") as faulty:
        assert wb.check(llama[0], faulty, context=CONTEXT).stage == "single_token"
    assert wb.check(llama[0], engine, context=CONTEXT).ok


@pytest.mark.parametrize(
    ("fault", "stage", "position"),
    [
        ("activation_swapped@blk.2", "single_token", 0),
        ("causal_mask_missing", "mask", 0),
        ("attention_scale:0.8", "attention", 1),
        ("position_offset:1", "cache", 5),
        ("sliding_window_ignored", "long_context", 32),
    ],
)
def test_a_known_fault_is_named(gemma2, fault, stage, position):
    result = wb.check(gemma2, bare(gemma2, fault), context=CONTEXT)
    assert (result.stage, result.faults, result.position) == (stage, [fault], position)
    assert stage == "mask" or sum(map(len, result.input)) == position + 1
    assert json.dumps(result.to_dict()) and result.plot().axes and not result.notes


@pytest.mark.parametrize(("fault", "stage"), [((), None), (("causal_mask_missing",), "mask")])
def test_an_engine_that_gives_only_the_last_logits(gemma2, fault, stage):
    result = wb.check(gemma2, last_only(bare(gemma2, *fault)), context=CONTEXT)
    assert (result.ok, result.stage) == (not fault, stage)


def test_a_quiet_fault_does_not_pass_for_rounding(gemma2):
    quiet = wb.Fault("quiet", "", lambda parts: parts.map_values("blk.1.post_ffw_norm.weight", lambda w: 1.01 * w))
    result = wb.check(gemma2, bare(gemma2, quiet), context=CONTEXT)
    assert (result.stage, result.faults, result.layer) == ("single_token", [], 1)


def test_an_error_that_16_bits_would_make_is_said_to_be_so(gemma2):
    engine = bare(gemma2, wb.Fault("half", "", lambda parts: parts.at("blk.*.v", lambda x: x.half().float())))
    assert "such as its cache" in wb.check(SAVED, engine).notes[-1] and wb.check(SAVED, engine, "float16").ok
    assert not any("its cache" in note for note in wb.check(SAVED, bare(gemma2, "attention_scale:0.8")).notes)


def test_a_long_failure_in_float32_needs_no_long_run_with_rounding(gemma2):
    sound = bare(gemma2)
    result = wb.check(gemma2, lambda chunks: sound(chunks) if sum(map(len, chunks)) <= 70 else [][0], context=CONTEXT)
    assert result.stage == "long_context" and "long.bfloat16" not in result._baseline.arrays


def test_a_crash_is_a_finding(gemma2):
    sound = bare(gemma2)
    result = wb.check(gemma2, lambda chunks: sound(chunks) if sum(map(len, chunks)) <= 70 else [][0], context=CONTEXT)
    assert (result.stage, result.position) == ("long_context", 70) and "IndexError" in result.detail


def test_an_assertion_prints_the_diagnosis(gemma2):
    with pytest.raises(AssertionError, match="Fails at cache"):
        assert wb.check(SAVED, bare(gemma2, "position_offset")).ok


@pytest.mark.slow
def test_a_baseline_is_small_and_needs_no_model(gemma2, tmp_path):
    unchecked = wb.check(gemma2)
    unchecked.save_baseline(path := tmp_path / "baseline")
    assert not unchecked.ok and path.stat().st_size < 200_000
    for baseline in path, SAVED:
        assert wb.check(baseline, bare(gemma2)).ok and wb.check(baseline, gemma2).ok
        assert wb.check(baseline, bare(gemma2, "sliding_window_ignored")).position == 32


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((SAVED, lambda chunks: None), "array of logits"),
        ((SAVED, lambda chunks: np.zeros((1, 5))), "shape"),
        ((SAVED, lambda: 0), "first probe.*lists of token ids"),
        ((SAVED, 3), "Give one of.*function"),
        ((SAVED, "nowhere:engine"), "Cannot import"),
        ((SAVED, ROOT / "LICENSE"), "LICENSE"),
        ((SAVED, print, "fp8"), "precision"),
        ((next((ROOT / "tests/stored").glob("trace*")), print), "no baseline"),
    ],
)
def test_bad_input(arguments, cause):
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.check(*arguments)


def test_a_damaged_or_later_baseline(tmp_path):
    (tmp_path / "cut.npz").write_bytes(SAVED.read_bytes()[:9000])
    np.savez(tmp_path / "later.npz", **dict(np.load(SAVED)) | {"baseline_version": 4})
    for name, cause in ("cut.npz", "Cannot read"), ("later.npz", "later release"):
        with pytest.raises(wb.WorkbenchError, match=cause):
            wb.check(tmp_path / name, print)


@pytest.mark.parametrize(("fault", "stage"), [((), None), (("rope_pairing",), "attention")])
def test_the_example_of_answers_in_the_docs(gemma2, tmp_path, monkeypatch, fault, stage):
    monkeypatch.chdir(tmp_path)
    wb.check(SAVED).save_probes("probes.txt")
    engine = last_only(bare(gemma2, *fault))
    with (tmp_path / "answers.f32").open("wb") as answers, (tmp_path / "probes.txt").open() as probes:
        for line in probes:
            engine(json.loads(line)).tofile(answers)
    result = wb.check(SAVED, "answers.f32")
    assert (result.ok, result.stage) == (not fault, stage)


@pytest.fixture(scope="module")
def answers(gemma2):
    baseline, engine = wb.check(SAVED)._baseline, last_only(bare(gemma2))
    return np.concatenate([engine(baseline.chunks(probe)) for probe in baseline.probes])


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda stream, x: np.savez(stream, x), "npz"),
        (lambda stream, x: np.save(stream, x[:, :0]), r"no logits.*, 0\]"),
        (lambda stream, x: np.save(stream, x.astype(int)), "int64"),
        (lambda stream, x: x.astype(np.float16).tofile(stream), "float16"),
        (lambda stream, x: x.astype(np.float64).tofile(stream), "float64"),
        (lambda stream, x: stream.write(x.tobytes()[:-1]), "cut off"),
        (lambda stream, x: x[1:].tofile(stream), "The probes need"),
        (lambda stream, x: None, "empty"),
    ],
)
@pytest.mark.parametrize("name", ["answers.npy", "answers.bin"])
def test_answers_that_cannot_be_read_name_the_cause(tmp_path, answers, name, write, cause):
    with (tmp_path / name).open("wb") as stream:
        write(stream, answers)
    with pytest.raises(wb.WorkbenchError, match=cause):
        wb.check(SAVED, tmp_path / name)


@pytest.mark.parametrize("kind", ["<f4", ">f4", "<f8"])
def test_an_array_of_answers_is_known_under_any_name(tmp_path, answers, kind):
    with (tmp_path / "answers.f32").open("wb") as stream:
        np.save(stream, answers.astype(kind))
    assert wb.check(SAVED, tmp_path / "answers.f32").ok


def test_the_example_of_an_engine_in_the_docs(llama):
    names = {"model": llama[0]}
    exec(re.search(r"```python\n(import torch.*?)```", (ROOT / "docs/check.md").read_text(), re.S)[1], names)
    assert wb.check(llama[1], names["engine"], context=CONTEXT).ok


@pytest.mark.slow
def test_the_command(tmp_path):
    (tmp_path / "mine.py").write_text(
        "import workbench as wb\nprint('loading')\nengine = wb.load('specimen:gemma2').with_fault('rope_pairing')"
    )
    saved = run("check", "specimen:gemma2", "--save-baseline", "b.npz", "--save-probes", "p.txt", cwd=tmp_path)
    assert saved.returncode == 0 and (tmp_path / "p.txt").exists(), saved.stderr
    done = run("check", "b.npz", "--engine", "mine:engine", "--json", cwd=tmp_path)
    assert (done.returncode, json.loads(done.stdout)["stage"]) == (1, "attention")
    for words in [], ["--save-probes", "b.npz"], ["--engine", "mine:engine", "--answers", "a"]:
        assert run("check", "b.npz", *words, cwd=tmp_path).returncode == 2


@pytest.mark.parametrize(
    ("ratios", "tolerated", "times"),
    [([], 0, 0), ([np.nan], 0, 0), ([6] * 8, 0, 2), ([15] + [0] * 99, 0.25, 0), ([99, 99, 6, 0, 0, 0, 0, 0], 0.25, 2)],
)
def test_how_many_times_their_tolerance_errors_are(ratios, tolerated, times):
    assert excess(np.array(ratios, float), tolerated) == pytest.approx(times)


@pytest.mark.slow
def test_an_early_token_that_rounding_reroutes_does_not_fail_a_sound_engine(tmp_path):
    """The engine stands in for that: it is wrong after the second token of one text. Its twin is wrong in any text."""
    path = checkpoints.write(tmp_path / "m.gguf", "qwen3moe", checkpoints.random_model("qwen3moe"))
    sound = bare(wb.load(path))
    start = wb.check(path, context=CONTEXT)._baseline.about.texts["short"][:2]

    def engine(is_wrong):
        def run(chunks):
            logits = sound(chunks)
            logits[1:] *= 1.5 if is_wrong([id for chunk in chunks for id in chunk]) else 1
            return logits.bfloat16()

        return run

    result = wb.check(path, engine(lambda ids: ids[:2] == start), context=CONTEXT)
    assert result.ok and "Not checked: a bug that only some tokens show" in result.summary
    assert wb.check(path, engine(lambda ids: True), context=CONTEXT).stage == "attention"


@pytest.mark.parametrize(("size", "outcome"), [(0.003, "Pass"), (0.06, "Undecided")])
def test_an_error_that_only_int8_explains_is_no_pass_against_a_checkpoint(llama, size, outcome):
    """It differs from call to call, as rounding does, and as a bug in a kernel's tiles does too."""
    sound, generator = open_runner(llama[0]).logits, torch.Generator().manual_seed(0)

    def engine(chunks):
        logits = sound(chunks)
        return logits + size * torch.randn(logits.shape, generator=generator)

    assert wb.check(llama[0], engine, context=CONTEXT).outcome == outcome
