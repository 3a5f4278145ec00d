"""`quants`, its map and its recipe, against PyTorch's KL of all the logits, and against llama.cpp's own tools."""

import json
import re
import shlex
import subprocess
import tracemalloc
from struct import pack
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import edited, peer, run
from torch.nn.functional import kl_div

import workbench as wb
from workbench.files.container import open_gguf
from workbench.files.edit import write_gguf
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.measure.options import default_text
from workbench.measure.perplexity import CutText, Predictions
from workbench.measure.quants.imatrix import read_imatrix
from workbench.measure.quants.loss_map import relative_error
from workbench.measure.quants.recipe import ERRORS, TypeChoice, allot, usual_error

SPECIMEN = "specimen:gemma2"
TEXT = default_text()[:1500]


def matrices(source):
    return {name: tensor for name, tensor in open_gguf(source).tensors.items() if tensor.rows > 1}


def rounded(path, quant, source, only=""):
    chosen = {name: t for name, t in matrices(source).items() if only in name and t.columns % 32 == 0}
    return edited(path, source, tensors={name: QuantizedTensor.of(t.values(), quant) for name, t in chosen.items()})


def nudged(path, source, size):
    rng, values = np.random.default_rng(0), {name: tensor.values() for name, tensor in matrices(source).items()}
    moved = {name: x + size * x.std() * rng.standard_normal(x.shape, np.float32) for name, x in values.items()}
    return edited(path, source, tensors={name: QuantizedTensor.of(x) for name, x in moved.items()})


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quants")
    f32 = nudged(folder / "F32.gguf", SPECIMEN, 0.1)  # off the levels of Q4_0, to which it would round with no loss
    return SimpleNamespace(
        F32=f32, **{q.name: rounded(folder / f"{q.name}.gguf", q, f32) for q in (Quant.Q5_0, Quant.Q4_0)}
    )


@pytest.fixture(scope="module")
def costs(made):
    return wb.quants(made.F32, [made.Q4_0, made.F32, made.Q5_0], TEXT, context=64, chunks=4, backend="cpu")


def test_each_figure_equals_one_from_all_the_logits(made, costs):
    reference, model = (wb.load(path, "cpu") for path in (made.F32, made.Q4_0))
    ids = reference.tokenizer.encode(TEXT)
    chunks = [[ids[0], *ids[start + 1 : start + 64]] for start in range(0, 256, 64)]
    p, q = (torch.cat([m.logits(c)[32:-1] for c in chunks]).double().log_softmax(1) for m in (reference, model))
    kl, targets = kl_div(q, p, reduction="none", log_target=True).sum(1), [id for c in chunks for id in c[33:]]
    row = costs.table.iloc[0]
    assert list(costs.table.file) == ["Q4_0.gguf", "F32.gguf", "Q5_0.gguf"] and costs.tokens == len(kl) == 124
    assert (row.kl, row.kl_99) == pytest.approx((float(kl.mean()), float(kl.quantile(0.99))), rel=0.01)
    error = np.std([batch.mean() for batch in kl.tensor_split(20)], ddof=1) / 20**0.5
    assert (row.kl - row.kl_low, row.kl_high - row.kl) == pytest.approx([2.093 * error] * 2, rel=0.02)  # Student's t
    assert row.top_agreement == pytest.approx(float((p.argmax(1) == q.argmax(1)).double().mean()))
    assert row.perplexity_ratio == pytest.approx(float((p - q)[range(124), targets].mean().exp()), rel=1e-3)
    assert row["size"] == made.Q4_0.stat().st_size and 4.5 < row.bits_per_weight < 4.7
    assert costs.table.kl[1] == 0 and costs.ok
    assert costs.noise.model == "Q5_0.gguf" and 0 < costs.noise.kl < costs.table.kl[2] < row.kl


def test_validate_gives_the_same_kl_and_names_the_noise(made):
    row = wb.quants(made.F32, made.Q4_0, TEXT[:500], context=64).table.iloc[0]
    validation = wb.validate(made.F32, made.Q4_0, text=TEXT[:500], context=64)
    assert (validation.table.kl[1], validation.table.top_agreement[1]) == (row.kl, row.top_agreement)
    assert "same top token" in repr(validation) and "noise of its own" in repr(validation)


def test_memory_holds_a_few_numbers_a_token_and_no_states(gemma2):
    def peak(count):
        tracemalloc.start()
        Predictions(gemma2, CutText([list(range(2, 66))] * count, 1)).against(gemma2)
        found = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return found

    assert peak(40) - peak(4) < 36 * 63 * 100 < 36 * 63 * 4 * gemma2.config.hidden_size


def test_strangers_are_refused_by_name(made, tmp_path):
    tokens = list(open_gguf(SPECIMEN).metadata["tokenizer.ggml.tokens"])
    tokens[300], tokens[301] = tokens[301], tokens[300]
    fine_tune = nudged(tmp_path / "tuned.gguf", made.F32, 0.02)
    for file, reason in [
        ("specimen:gemma3", "gemma3.gguf is another model than F32.gguf: its architecture"),
        (rounded(tmp_path / "tuned-Q4_0.gguf", Quant.Q4_0, fine_tune), "tuned-Q4_0.gguf is another model.*an update"),
        (
            edited(tmp_path / "a.gguf", made.Q5_0, keys={"tokenizer.ggml.tokens": tokens}),
            "a.gguf has another tok.*token 300",
        ),
        (
            edited(tmp_path / "b.gguf", made.Q5_0, keys={"tokenizer.ggml.add_bos_token": False}),
            "b.gguf has another tok.*BOS",
        ),
    ]:
        with pytest.raises(wb.WorkbenchError, match=reason):
            wb.quants(made.F32, [made.Q5_0, file])
    with pytest.raises(wb.WorkbenchError, match="at least one file"):
        wb.quants(made.F32, [])


def test_other_settings_are_named(made, tmp_path):
    file = edited(tmp_path / "a.gguf", made.Q5_0, keys={"gemma2.rope.freq_base": 500.0})
    assert "is 500.0, not 10000.0" in repr(wb.quants(made.F32, file, TEXT, context=32, chunks=1))


def test_the_map_finds_the_one_coarse_matrix_and_adds_up(made, tmp_path):
    name = "blk.2.ffn_down.weight"
    coarse = QuantizedTensor.of(matrices(made.F32)[name].values(), Quant.Q4_0)
    file = edited(
        tmp_path / "a.gguf", rounded(tmp_path / "b.gguf", Quant.Q8_0, made.F32, "blk."), tensors={name: coarse}
    )
    losses = wb.quants(made.F32, file, TEXT, context=128, chunks=1).map(tokens=64)
    assert losses.table.iloc[0][["tensor", "layer", "kind", "type"]].tolist() == [name, 2, "ffn_down", "Q4_0"]
    assert losses.total == pytest.approx(losses.kl, rel=0.3) and name in losses.summary
    assert losses.tokens == 63  # all but the one that the sink predicts


def test_nan_fails_and_the_map_says_where(made, tmp_path):
    file = edited(tmp_path / "nan.gguf", made.F32, tensors={"blk.1.attn_v.weight": lambda values: values * np.nan})
    costs = wb.quants(made.F32, [file, made.F32], TEXT, context=32, chunks=1)
    assert not costs.ok and "nan.gguf" in costs.summary
    losses = costs.map("nan.gguf")
    assert "because of blk.1.attn_v.weight" in losses.summary
    assert costs.plot()._repr_png_() and losses.plot()._repr_png_()
    with pytest.raises(wb.WorkbenchError, match="no recipe"):
        losses.recipe()
    with pytest.raises(wb.WorkbenchError, match="loses nothing"):
        costs.map("F32.gguf").recipe()
    with pytest.raises(wb.WorkbenchError, match=r"reference nan\.gguf gives NaN"):
        wb.quants(file, made.F32, TEXT, context=32, chunks=1)


def test_bytes_go_where_they_save_most():
    small, large = Quant.Q4_0, Quant.Q8_0
    choices = {name: [TypeChoice(size, kl, small), TypeChoice(2 * size, 0, large)] for name, size, kl in
               [("big", 100, 5.0), ("dear", 10, 4.0), ("cheap", 10, 0.1)]}  # fmt: skip
    for budget, raised in (129, []), (130, ["dear"]), (229, ["dear", "cheap"]), (230, ["big", "dear"]):
        assert [name for name, choice in allot(choices, budget).items() if choice.quant == large] == raised


def test_a_recipe_followed_has_its_size_and_less_kl(made, costs, tmp_path):
    losses = costs.map("Q5_0.gguf", 96)
    recipe, stored = losses.recipe(), matrices(made.F32)
    patterns = [flag.split("=") for flag in recipe.flags[1::2]]
    for name in stored:  # as llama-quantize reads them
        assert [quant.upper() for pattern, quant in patterns if re.search(pattern, name)] == [recipe.types[name]]
    alike = {"IQ4_NL": "Q4_0"}  # of the same size, and the gguf package can write it
    types = {name: Quant[alike.get(quant, quant)] for name, quant in recipe.types.items()}
    file = edited(tmp_path / "a.gguf", tensors={n: QuantizedTensor.of(stored[n].values(), q) for n, q in types.items()})
    assert file.stat().st_size == recipe.size <= made.Q5_0.stat().st_size
    new, stock = wb.quants(made.F32, [file, made.Q5_0], default_text()[3000:], context=128, chunks=6).table.kl
    assert new < stock and recipe.kl_ratio < 1
    assert shlex.split(recipe.command)[-3] == str(made.F32)  # so that it works in any folder
    with pytest.raises(wb.WorkbenchError, match="The least is"):
        losses.recipe(0.01)


def write_imatrix(path, sums):
    """As a GGUF or in the older format, by the suffix."""
    if path.suffix == ".gguf":
        tensors = {f"{name}.in_sum2": QuantizedTensor.of(values) for name, values in sums.items()}
        write_gguf(path, {"general.type": "imatrix"}, tensors)
    else:
        entries = [pack(f"<i{len(n)}sii{len(x)}f", len(n), n.encode(), 1, len(x), *x) for n, x in sums.items()]
        path.write_bytes(pack("<i", len(sums)) + b"".join(entries))
    return path


@pytest.mark.parametrize("name", ["an imatrix.gguf", "imatrix.dat"])
def test_a_recipe_counts_on_an_imatrix_and_passes_it_on(made, tmp_path, name):
    even, peaked, massive = (f"blk.{layer}.ffn_down.weight" for layer in (1, 2, 0))
    columns = np.arange(matrices(made.F32)[even].columns)
    sums = {even: np.ones(len(columns)), peaked: 1 + 400.0 * (columns % 32 == 3), massive: 1 + 1e6 * (columns == 3)}
    path = write_imatrix(tmp_path / name, sums)
    losses = wb.quants(made.F32, made.Q5_0, TEXT, context=32, chunks=1, imatrix=path).map(tokens=16)
    cells, shape = {cell.tensor: cell for cell in losses.cells}, (8, 32)
    assert (cells[even].spread, cells[peaked].spread) == pytest.approx((31 / 32, 31 / 432))
    assert cells[massive].spread is None
    gain = {n: cells[n].as_type(Quant.Q4_1, shape).kl / cells[n].as_type(Quant.Q4_0, shape).kl for n in (even, peaked)}
    assert gain[peaked] < 0.15 and gain[even] > 0.7  # a minimum lets a block fit its one important weight
    words = shlex.split(losses.recipe().command)
    assert words[words.index("--imatrix") + 1] == str(path) and losses.recipe().size <= made.Q5_0.stat().st_size


def test_a_wrong_imatrix_is_refused_before_anything_is_scored(made, tmp_path, monkeypatch):
    name, whole = "blk.0.attn_q.weight", np.ones(matrices(made.F32)["blk.0.attn_q.weight"].columns)
    (tmp_path / "cut.dat").write_bytes(write_imatrix(tmp_path / "a.dat", {name: whole}).read_bytes()[:-9])
    (tmp_path / "text.txt").write_text(TEXT)
    monkeypatch.setattr(Predictions, "__init__", None)
    for path, reason in [
        (tmp_path / "absent.dat", "Cannot read"),
        (tmp_path / "cut.dat", "cut off"),
        (tmp_path / "text.txt", "no importance matrix"),
        (made.Q5_0, "no importance matrix"),
        (write_imatrix(tmp_path / "b.gguf", {name: whole[1:]}), "another model.*columns for blk.0.attn_q"),
        (write_imatrix(tmp_path / "c.gguf", {"blk.99.attn_q.weight": whole}), "another model.*no blk.99"),
        (write_imatrix(tmp_path / "d.dat", {name: whole * np.nan}), "damaged"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=reason):
            wb.quants(made.F32, made.Q5_0, imatrix=path)


def test_a_recipe_says_when_it_lacks_the_mapped_files_imatrix(made, tmp_path):
    file = edited(tmp_path / "a.gguf", made.Q5_0, keys={"quantize.imatrix.file": "imatrix.gguf"})
    assert "the recipe has none" in repr(wb.quants(made.F32, file, TEXT, context=32, chunks=1).map(tokens=8).recipe())


@pytest.mark.slow
@pytest.mark.parametrize("case", ["phi3", "qwen35moe", "gemma4-experts"])
def test_fused_tensors_and_experts_are_mapped_as_they_are_stored(shared, tmp_path, case):
    reference = shared / f"cases/parity/{case}.gguf"
    file = rounded(tmp_path / "a.gguf", Quant.Q4_0, reference, only="blk.")
    losses = wb.quants(reference, file, context=32, chunks=2).map(tokens=24)
    assert set(losses.table.tensor) == {name for name, t in matrices(file).items() if t.quant == Quant.Q4_0}
    assert losses.recipe().size <= file.stat().st_size


@pytest.mark.slow
def test_the_command(made, tmp_path):
    (tmp_path / "text.txt").write_text(TEXT)
    done = run("quants", made.F32, made.Q5_0, made.Q4_0, "--text", tmp_path / "text.txt", "--size", 1.1, "--json")
    found = json.loads(done.stdout)
    assert done.returncode == 0 and [cost["file"] for cost in found["files"]] == ["Q5_0.gguf", "Q4_0.gguf"]
    assert found["map"]["file"] == "Q4_0.gguf" and 1.08e6 < found["recipe"]["size"] <= 1.1e6


def llama_cpps_kl(reference, files, text, folder):
    (folder / "text.txt").write_text(text + "\n")
    words = [peer("llama/bin/llama-perplexity"), "-f", folder / "text.txt", "--kl-divergence-base", folder / "base"]
    subprocess.run([*words, "-m", reference], check=True, capture_output=True)
    runs = [subprocess.run([*words, "--kl-divergence", "-m", file], capture_output=True, text=True) for file in files]
    return [float(re.search(r"Mean +KLD: +([\d.]+)", done.stdout + done.stderr)[1]) for done in runs]


@pytest.mark.benchmark
def test_kl_and_a_recipe_by_llama_cpps_own_tools(tmp_path):
    reference, stock, text = peer("models/smol-f16.gguf"), peer("models/smol-Q4_0.gguf"), default_text()[:5600]
    ours = wb.quants(reference, stock, text).table.kl[0]
    recipe = wb.quants(reference, stock, default_text()[5600:]).map(tokens=48).recipe()
    subprocess.run(f"{peer('llama/bin')}/{recipe.command}", shell=True, cwd=tmp_path, check=True, capture_output=True)
    file = tmp_path / "smol-f16-recipe.gguf"
    assert {name: tensor.quant.name for name, tensor in matrices(file).items()} == recipe.types
    assert file.stat().st_size == pytest.approx(recipe.size, abs=256) and file.stat().st_size <= stock.stat().st_size
    theirs, improved = llama_cpps_kl(reference, [stock, file], text, tmp_path)
    assert ours == pytest.approx(theirs, rel=0.15) and improved < 0.8 * theirs


@pytest.mark.benchmark
def test_the_errors_of_the_types_are_llama_quantizes(tmp_path):
    reference, names = peer("models/smol-f16.gguf"), {q: f"blk.{i + 5}.ffn_down.weight" for i, q in enumerate(ERRORS)}
    flags = [word for quant, name in names.items() for word in ("--tensor-type", f"{name}={quant.name}")]
    words = [peer("llama/bin/llama-quantize"), *flags, reference, tmp_path / "a.gguf", "Q8_0"]
    subprocess.run(words, check=True, capture_output=True)
    for quant, name in names.items():
        exact, found = (matrices(file)[name].values() for file in (reference, tmp_path / "a.gguf"))
        assert np.linalg.norm(found - exact) / np.linalg.norm(exact) == pytest.approx(ERRORS[quant], rel=0.05), quant


@pytest.mark.benchmark
def test_the_errors_with_an_imatrix_are_llama_quantizes(tmp_path):
    reference, (text, imatrix, file) = peer("models/smol-f16.gguf"), (tmp_path / x for x in ("t", "i.gguf", "a.gguf"))
    names = {f"blk.{layer}.ffn_down.weight": list(ERRORS)[layer % len(ERRORS)] for layer in range(30)}
    flags = [word for name, quant in names.items() for word in ("--tensor-type", f"{name}={quant.name}")]
    text.write_text(default_text())
    for program, *words in [
        ("imatrix", "-m", reference, "-f", text, "-o", imatrix, "-c", "256", "--chunks", "1", "--no-ppl", "-t", "1"),
        ("imatrix", "-m", reference, "--in-file", imatrix, "-o", tmp_path / "i.dat", "--output-format", "dat"),
        ("quantize", "--imatrix", imatrix, *flags, reference, file, "Q8_0"),
    ]:
        subprocess.run([peer(f"llama/bin/llama-{program}"), *words], check=True, capture_output=True)
    new, old = (read_imatrix(path, open_gguf(reference)) for path in (imatrix, tmp_path / "i.dat"))
    exact, rounded = matrices(reference), matrices(file)
    for name, quant in names.items():
        assert old.columns[name] == pytest.approx(new.columns[name], rel=1e-4)
        if spread := new.spread(name):
            found = relative_error(exact, {name: rounded[name]}, new.columns[name])
            assert found == pytest.approx(usual_error(quant, spread), rel=0.3), (name, quant)
    assert sum(map(bool, map(new.spread, names))) > 20
