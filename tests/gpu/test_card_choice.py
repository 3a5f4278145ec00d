"""When a card is used, on a stand-in for one."""

import sys
import warnings

import pytest
import torch
from stand_in import last_octet_lost
from triton_samples import TINY, write_gemma2

import workbench as wb
from workbench.cli import main
from workbench.diagnostics.probes import probe
from workbench.kernels.quantized import Quant
from workbench.measure.speed import depth_curves
from workbench.runners.rounding import exactly, roughly

FILE = "specimen:gemma3"


def no_compiler(x):
    raise RuntimeError("Failed to find C compiler. Please specify via CC environment variable.")


def chosen_in_silence(**options):
    with warnings.catch_warnings(action="error"):
        return wb.load(FILE, **options).backend.name


@pytest.mark.parametrize("device", [None, 0, 1, "cuda:1"])
def test_a_sound_card_is_used(card, device):
    assert chosen_in_silence(device=device) == "triton"


@pytest.mark.parametrize(
    ("kernel", "spoil", "reason"),
    [
        ("matmul", last_octet_lost, "the product by .* for 16 of the tokens, it differs"),
        ("matvec", last_octet_lost, "the product by .* for 1 of the tokens, it differs"),
        ("matmul", lambda x: x * torch.nan, "gives NaN"),
        ("matvec", no_compiler, "do not run on this card.*C compiler"),
        ("prefill", lambda q: q * 0.9, "prefill it differs"),
        ("decode", lambda q: q * 0.9, "decoding it differs"),
    ],
)
def test_a_wrong_kernel_sends_the_work_to_the_cpu(card, kernel, spoil, reason):
    card.spoil[kernel] = spoil
    with pytest.warns(match=f"Running on cpu, not on the GPU.*{reason}"):
        assert wb.load(FILE).backend.name == "cpu"


def test_eight_columns_are_missed_even_in_a_row_of_thousands(card, tmp_path):
    path = write_gemma2(tmp_path / "wide.gguf", TINY._replace(layers=1, ffn_width=8192))
    assert wb.load(path).backend.name == "triton"
    card.spoil["matmul"] = lambda x: last_octet_lost(x) if x.shape[1] == 8192 else x
    with pytest.warns(match=r"\[256, 8192\]"):
        assert wb.load(path).backend.name == "cpu"


@pytest.mark.parametrize(("hip", "capability", "reason"), [("6.4", (11, 0), "AMD"), (None, (7, 5), "8.0.* has 7.5")])
def test_a_card_that_the_kernels_are_not_for(card, monkeypatch, hip, capability, reason):
    card.capability = capability
    monkeypatch.setattr(torch.version, "hip", hip)
    with pytest.warns(match=reason):
        assert wb.load(FILE).backend.name == "cpu"
    with pytest.raises(wb.WorkbenchError, match=reason):
        wb.load(FILE, "triton")


def test_auto_wants_room_for_the_copies_that_faults_make(card, gemma3):
    card.free = 2 * gemma3.file.size
    with pytest.warns(match="memory free"):
        assert wb.load(FILE).backend.name == "cpu" and card.packs == 0
    assert chosen_in_silence(backend="triton") == "triton"


def test_the_variable_sets_what_auto_means(card, monkeypatch):
    monkeypatch.setenv("WORKBENCH_BACKEND", "reference")
    assert (chosen_in_silence(), chosen_in_silence(backend="cpu"), card.packs) == ("reference", "cpu", 0)
    monkeypatch.setenv("WORKBENCH_BACKEND", "cuda")
    with pytest.raises(wb.WorkbenchError, match="WORKBENCH_BACKEND"):
        wb.load(FILE)


ROUTES = {
    "on": lambda model: model.on("auto").backend.name,
    "perplexity": lambda _: wb.perplexity(FILE, probe("story"), 32, chunks=1).backend,
    "sweep": lambda _: wb.sweep(FILE, jobs="perplexity", text=probe("story"), context=32).backend,
    "doctor": lambda _: wb.doctor(FILE).backend,
    "quants": lambda _: wb.quants(FILE, [FILE], context=32, chunks=1).backend,
}


@pytest.mark.slow
@pytest.mark.parametrize("route", ROUTES)
def test_every_route_tests_the_card_and_names_what_it_ran_on(card, gemma3, route):
    assert ROUTES[route](gemma3) == "triton"
    card.spoil["matmul"] = last_octet_lost
    with pytest.warns(match="self-test"):
        assert ROUTES[route](gemma3) == "cpu"


def test_the_curves_of_speed_leave_out_a_wrong_card(card, gemma3, monkeypatch):
    monkeypatch.setattr(wb.kernels.Backend, "bandwidth", lambda _: 1e9)
    start = wb.benchmark(gemma3, 2, 1, repeats=1)
    assert "triton" in depth_curves(gemma3, [0], 1, 1, start=start).summary
    card.spoil["matmul"] = last_octet_lost
    with pytest.warns(match="self-test"):
        assert "triton" not in depth_curves(gemma3, [0], 1, 1, start=start).summary


def test_a_pass_at_load_does_not_cover_a_kernel_that_has_gone_wrong_since(card, gemma3):
    model, sound = wb.load(FILE), wb.perplexity(gemma3, probe("story"), 32, chunks=1)
    card.spoil["matmul"] = last_octet_lost
    with pytest.warns(match="Running on cpu"):
        assert wb.perplexity(model, probe("story"), 32, chunks=1).value == sound.value


def test_wrong_kernels_that_are_asked_for_can_be_examined(card):
    card.spoil["matmul"] = last_octet_lost
    with pytest.warns(match="Do not trust its output"):
        model = wb.load(FILE, "triton")
    assert (
        model.backend.name == "triton"
        and (model.logits(probe("facts")) - exactly(model).logits(probe("facts"))).norm() > 1
    )
    card.spoil["matmul"] = no_compiler
    with pytest.raises(wb.WorkbenchError, match="C compiler"):
        wb.load(FILE, "triton")


@pytest.mark.slow
def test_wrong_kernels_that_are_asked_for_do_not_clear_a_broken_engine(card, gemma3):
    broken = gemma3.with_fault(
        wb.Fault("skipped", "A block is skipped.", lambda parts: parts.at("blk.3.ffn_out", torch.zeros_like))
    )
    samples = [
        {"prompt": p, "output": broken.generate(p, 24).text} for p in ("Say hello to my cat", "Once upon a time a")
    ]
    card.spoil["matmul"] = last_octet_lost
    with pytest.warns(match="self-test"):
        model = wb.load(FILE, "triton")
        blamed = wb.blame(model, samples)
        assert not blamed.ok and not wb.check(FILE, model, context=64).ok


def test_a_card_that_is_full_at_load(card):
    card.most_packs = 3
    with pytest.warns(match="does not fit"):
        assert wb.load(FILE).backend.name == "cpu"
    with pytest.raises(wb.WorkbenchError, match="does not fit"):
        wb.load(FILE, "triton")


def test_a_card_that_fills_up_later_is_an_error_and_no_finding(card, monkeypatch, capsys):
    model = wb.load(FILE)
    card.most_packs = card.packs
    with pytest.raises(wb.WorkbenchError, match=r"ran out of memory.*WORKBENCH_BACKEND=cpu"):
        model.with_fault("weights_transposed")

    def full(x):
        if len(x) > 24:  # more than the self-test has
            raise RuntimeError("CUDA error: out of memory")
        return x

    card.most_packs, card.spoil["matmul"] = None, full
    monkeypatch.setattr(sys, "argv", ["workbench", "generate", FILE, probe("facts")])
    monkeypatch.setattr(warnings, "showwarning", warnings.showwarning)
    with pytest.raises(SystemExit, match="2"):
        main()
    assert capsys.readouterr().err.startswith("Error: The GPU ran out of memory")


def test_an_unquantized_model_is_in_float32_on_a_card_but_no_baseline_comes_from_there(card, tmp_path):
    model = wb.load(write_gemma2(tmp_path / "f16.gguf", TINY, lambda *_: Quant.F16))
    assert (model.backend.name, model.precision, exactly(model).backend.name) == ("triton", "float32", "reference")
    assert wb.load(FILE).precision == "bfloat16"


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_rough_arithmetic_is_as_rough_as_the_cpus(card, gemma3, backend):
    def noise(model):
        return float((roughly(model).logits(probe("story")) - exact).norm(dim=1).median())

    exact = exactly(gemma3).logits(probe("story"))
    assert noise(gemma3.on(backend)) == pytest.approx(noise(gemma3), rel=0.15)
    assert roughly(gemma3).backend is gemma3.backend


def test_a_generation_and_a_benchmark_name_their_back_end(gemma3, monkeypatch):
    monkeypatch.setattr(wb.kernels.Backend, "bandwidth", lambda _: 1e9)
    for model in gemma3, gemma3.on("reference"):
        for result in model.generate("All", 2), *model.generate_many(["All"], 2), wb.benchmark(model, 2, 1, repeats=1):
            assert result.to_dict()["backend"] == model.backend.name and f" on {model.backend.name}" in repr(result)
