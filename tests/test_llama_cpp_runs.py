"""`doctor` and `check` on files that the workbench cannot run, with a real build of llama.cpp in its place."""

import checkpoints
import pytest
import torch
import wrong_engines
from servers import program
from support import edited, norm_names, peer, run

import workbench as wb
from workbench.errors import Unsupported
from workbench.files.container import open_gguf
from workbench.files.conventions import interleaved_rows, reordered
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.runners.opening import open_runner

pytestmark = pytest.mark.slow
UNKNOWN_KEY = {"gemma2.not_yet_invented_gate": "sigmoid"}  # the workbench refuses it, and llama.cpp passes over it


@pytest.fixture(scope="module")
def build():
    return peer("llama/lib/libllama.so").parents[1]


def as_deci(path, source):
    """llama.cpp has an architecture that is Llama under another name, and the workbench does not."""
    keys = {key: value for key, value in open_gguf(source).encoded.items() if key.startswith("llama.")}
    renamed = {key.replace("llama.", "deci."): value for key, value in keys.items()}
    return edited(path, source, dict.fromkeys(keys) | renamed | {"general.architecture": "deci"})


@pytest.fixture(scope="module", params=[Quant.F32, Quant.Q8_0], ids=lambda quant: quant.name)
def foreign(request, tmp_path_factory):
    """A model of transformers with a GGUF's very weights, and that GGUF."""
    folder, model = tmp_path_factory.mktemp("foreign"), checkpoints.random_model("llama3")
    for weight in model.parameters():
        if weight.ndim == 2:
            weight.data = torch.from_numpy(QuantizedTensor.of(weight.detach().numpy(), request.param).values())
    return model, as_deci(folder / "m.gguf", checkpoints.write(folder / "llama.gguf", "llama3", model, request.param))


def test_doctor_passes_a_sound_file_and_says_what_ran_it(tmp_path, build):
    path = edited(tmp_path / "m.gguf", keys=UNKNOWN_KEY)
    assert wb.doctor(path).undecided
    checkup = wb.doctor(path, llama_cpp=build)
    assert checkup.ok and "a run of the model in llama.cpp" in checkup.checked and checkup.backend is None
    assert checkup.perplexity == pytest.approx(wb.doctor("specimen:gemma2").perplexity, rel=0.05)


def permuted():
    tensors = {
        name: t for name, t in open_gguf("specimen:gemma2").tensors.items() if name.endswith(("_q.weight", "_k.weight"))
    }
    return {name: reordered(t, interleaved_rows(t.rows, t.rows // 32)) for name, t in tensors.items()}


@pytest.mark.parametrize(
    ("damage", "words"),
    [(lambda: dict.fromkeys(norm_names(), lambda w: w + 1), "1 too high"), (permuted, "permuted out of the order")],
)
def test_doctor_finds_and_mends_damage(tmp_path, build, damage, words):
    path = edited(tmp_path / "m.gguf", keys=UNKNOWN_KEY, tensors=damage())
    before, checkup = path.read_bytes(), wb.doctor(path, llama_cpp=build)
    (error,) = (finding for finding in checkup.findings if finding.severity != "note")
    assert words in error.message and path.read_bytes() == before
    mended, sound = open_gguf(checkup.repair(tmp_path / "out.gguf")).tensors, open_gguf("specimen:gemma2").tensors
    assert all(abs(mended[name].values() - tensor.values()).max() < 1e-5 for name, tensor in sound.items())


def test_what_llama_cpp_cannot_run_either_is_undecided(tmp_path, build):
    checkup = wb.doctor(edited(tmp_path / "m.gguf", keys={"general.architecture": "novel"}), llama_cpp=build)
    assert checkup.undecided and "lacks the architecture 'novel'" in str(checkup)
    with pytest.raises(wb.WorkbenchError, match="There is no folder"):
        wb.doctor(llama_cpp=tmp_path / "nowhere")


def test_diagnose_and_the_command_pass_the_build_on(tmp_path, build):
    path = edited(tmp_path / "m.gguf", keys=UNKNOWN_KEY)
    assert wb.diagnose(path, llama_cpp=build).ok
    done = run("check", path, "--llama-cpp", build, "--context", 20, "--save-baseline", tmp_path / "b.npz")
    assert done.returncode == 0, done.stderr
    assert wb.check(tmp_path / "b.npz", wb.load("specimen:gemma2", "reference")).precision == "int8"


def test_check_passes_a_sound_engine_and_names_its_reference(foreign, build):
    model, path = foreign
    with pytest.raises(Unsupported, match="--llama-cpp DIR"):
        wb.check(path, open_runner(model).logits)
    checked = wb.check(path, open_runner(model).logits, llama_cpp=build)
    assert checked.ok and "llama.cpp, which was the reference" in checked.summary and checked.precision != "float32"


@pytest.mark.parametrize(
    ("bug", "stage"), [("last_tile_of_a_product_dropped", "single_token"), ("one_heads_query_lost", "attention")]
)
def test_check_finds_a_wrong_engine(foreign, build, bug, stage):
    with wrong_engines.wrong(foreign[0], bug) as engine:
        assert wb.check(foreign[1], engine, llama_cpp=build, context=40).stage == stage


def test_check_passes_llama_server_at_every_stage(tmp_path, build):
    path = edited(tmp_path / "m.gguf", keys=UNKNOWN_KEY)
    with program([build / "bin/llama-server", "-m", path, "--host", "127.0.0.1", "-t", 1], "/health") as url:
        checked = wb.check(path, url, llama_cpp=build, context=200)
    assert checked.ok and all(stage in checked.summary for stage in ("tokenizer", "template", "attention"))


def test_only_a_gguf_can_be_run_in_llama_cpp(gemma2, build):
    with pytest.raises(wb.WorkbenchError, match="only where the source names a GGUF"):
        wb.check(gemma2, gemma2, llama_cpp=build)
