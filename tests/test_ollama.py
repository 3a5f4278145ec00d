"""Files of llama.cpp's converter, given the headers and layouts of ollama's. Each must run as its twin does."""

import json
import subprocess

import numpy as np
import pytest
import torch
from support import edited, peer

import workbench as wb
from workbench.diagnostics.probes import probe
from workbench.files.container import open_gguf
from workbench.files.edit import write_gguf
from workbench.kernels.quantized import Quant, QuantizedTensor

KEY, TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
SOURCE = "src/*/vendor/llama.cpp/models"
SECTIONS = np.array([2, 1, 1], np.int32)
ONES, ZERO = QuantizedTensor.of(np.ones((4, 32))), QuantizedTensor.of(np.zeros(1))
VISION = {"v.blk.0.attn_q.weight": ONES, "mm.input_projection.weight": ONES}
YARN_NAMES = {"yarn_beta": "beta", "yarn_log_multiplier": "mscale_all_dim"}
QWEN35 = {
    "keys": {
        "mrope_sections": SECTIONS, "rope.mrope_section": SECTIONS, "rope.dimension_sections": SECTIONS,
        "rope.mrope_interleaved": True, "ssm.v_head_reordered": True, "attention.recurrent_layers": None,
        "attention.head_count_kv": np.array([0, 0, 0, 2], np.uint32), "image_token_id": 77, "vision.block_count": 1,
        "vision_start_token_id": 75, "vision_end_token_id": 76,
    },
    "names": {"ssm_dt.bias": "ssm_dt"},
    "tensors": VISION | {"mtp.fc.weight": ONES, "mtp.layers.0.attn_q.weight": ONES},
}  # fmt: skip
GPT_OSS = {
    "architecture": "gptoss",
    "keys": dict.fromkeys(["expert_feed_forward_length", "rope.scaling.type", "rope.scaling.yarn_truncate"]),
    "names": {"attn_output": "attn_out", "sinks.weight": "sinks", "post_attention_norm": "ffn_norm"},
}
MISTRAL3 = {"spatial_merge_size": 2, "image_token_index": 10, "mm.projector_bias": False}
# name: the twin, how ollama's file differs from it, and what the load report must name
CASES = {
    "qwen35": ("qwen35", QWEN35, ["ssm_dt", "dimension_sections", "v_head_reordered", "mtp.fc"]),
    "qwen35moe": (
        "qwen35moe", QWEN35 | {"keys": QWEN35["keys"] | {"feed_forward_length": 0, "norm_top_k_prob": True}},
        ["ssm_dt", "head_count_kv"],
    ),
    "gpt-oss": ("gpt-oss", GPT_OSS, ["architecture", "attn_out", "attn_sinks", "ffn_norm", "rope.scaling.type"]),
    "gpt-oss-fused": ("gpt-oss", GPT_OSS | {"alternating": True}, ["ffn_gate_up_exps"]),
    "ministral": (
        "mistral3",
        {
            "keys": MISTRAL3 | {"rope.scaling.mscale": 1.0}, "tensors": VISION,
            "names": YARN_NAMES | {"attention.temperature_scale": "rope.scaling_beta"},
        },
        ["scaling_beta", "mscale_all_dim", "spatial_merge_size"],
    ),
    "gemma4-experts": (
        "gemma4-experts",
        {
            "keys": {KEY + "model": "llama", KEY + "pre": "gemma4", KEY + "add_bos_token": False,
                     KEY + "add_space_prefix": None, KEY + "scores": np.arange(384, dtype=np.float32)},
            "names": {"ffn_down_exps.scale": "ffn_gate_inp.per_expert_scale"},
            "tensors": VISION | {"model.vision_tower.std_bias": ONES, "a.blk.0.attn_q.input_min": ZERO},
        },
        ["per_expert_scale", KEY + "model", "add_bos_token", "model.vision_tower.std_bias"],
    ),
}  # fmt: skip


def alternated(tensors):
    for gate in [name for name in tensors if "ffn_gate_exps" in name]:
        halves = [tensors.pop(name).values() for name in (gate, gate.replace("gate", "up"))]
        experts, rows, *columns = halves[0].shape
        fused = np.stack(halves, 2).reshape(experts, 2 * rows, *columns)
        yield gate.replace("gate", "gate_up"), QuantizedTensor.of(fused)


def as_ollamas(path, twin, architecture=None, keys=(), names=(), tensors=(), alternating=False):
    file = open_gguf(twin)
    architecture, stored = architecture or file.architecture, dict(file.tensors)

    def renamed(name):
        for old, new in {f"{file.architecture}.": f"{architecture}.", **dict(names)}.items():
            name = name.replace(old, new)
        return name

    stored |= dict(alternated(stored)) if alternating else {}
    header = {renamed(key): value for key, value in file.encoded.items()} | {"general.architecture": architecture}
    header |= {key if key.startswith("tok") else f"{architecture}.{key}": value for key, value in dict(keys).items()}
    stored = {renamed(name): tensor for name, tensor in stored.items()} | dict(tensors)
    write_gguf(path, {key: value for key, value in header.items() if value is not None}, stored)
    return path


def with_vocabulary(path, source, name, keys=()):
    """A tiny model around one of llama.cpp's real vocabularies."""
    file, vocabulary = open_gguf(source), open_gguf(peer(f"{SOURCE}/ggml-vocab-{name}.gguf"))
    rows = np.arange(len(vocabulary.metadata[KEY + "tokens"])) % 384
    header = {key: None for key in file.metadata if key.startswith("tokenizer.") or key.endswith("vocab_size")}
    header |= {key: value for key, value in vocabulary.encoded.items() if key.startswith("tokenizer.")} | dict(keys)
    tables = {name: tensor.take(rows) for name, tensor in file.tensors.items() if tensor.shape[0] == 384}
    return edited(path, source, header, tables)


@pytest.fixture(params=CASES)
def pair(request, shared, tmp_path):
    name, differences, reported = CASES[request.param]
    twin = shared / f"cases/parity/{name}.gguf"
    if name == "qwen35":  # this one has fused projections, which ollama does not write and older llama.cpps refuse
        model = wb.load(twin)
        twin = edited(tmp_path / "twin.gguf", twin, tensors=dict.fromkeys(model.file.tensors) | model.parts.tensors)
    return as_ollamas(tmp_path / "ollama.gguf", twin, **differences), twin, reported


@pytest.mark.filterwarnings("error:.*ignores")
def test_it_runs_as_its_twin_and_says_what_was_adapted(pair):
    (model, twin), ids = (wb.load(path, "reference") for path in pair[:2]), list(range(20, 84))
    assert torch.equal(model.logits(ids), twin.logits(ids))
    assert model.encode(probe("story")[:99]) == twin.encode(probe("story")[:99])
    table = model.load_report.table
    noted = " ".join(table[table.origin.isin(["repaired", "not used"])].name)
    assert [name for name in pair[2] if name not in noted] == []
    assert wb.inspect(pair[0]).problem is None


def test_the_doctor_says_why_and_repairs_it(pair, tmp_path):
    diagnosis = wb.doctor(pair[0], probe=False)
    assert not diagnosis.ok and "needs mending for other engines" in diagnosis.summary
    assert any("llama.cpp" in finding.message for finding in diagnosis.findings if finding.severity == "warning")
    repair = diagnosis.repair(tmp_path / "mended.gguf")
    assert not repair.unrepaired and all(f.severity == "note" for f in wb.doctor(repair, probe=False).findings)
    mended, twin = (open_gguf(path).tensors for path in (repair, pair[1]))
    assert mended.keys() == twin.keys() and all(np.array_equal(mended[name].data, twin[name].data) for name in twin)


def llama_cpps_logits(path, folder):
    words = [peer("llama/bin/llama-debug"), "-m", path, "-p", probe("story")[:60], "-t", "1", "-c", "256"]
    done = subprocess.run([*words, "--save-logits", "--logits-output-dir", folder], capture_output=True, timeout=100)
    return None if done.returncode else np.fromfile(folder / f"llamacpp-{path.stem}.bin", np.float32)


@pytest.mark.slow
def test_llama_cpp_refuses_it_and_runs_the_repair_as_the_twin(pair, tmp_path):
    if (expected := llama_cpps_logits(pair[1], tmp_path)) is None:
        pytest.skip(f"this llama.cpp cannot run {pair[1].name}")
    repair = wb.doctor(pair[0], probe=False).repair(tmp_path / "mended.gguf")
    assert llama_cpps_logits(pair[0], tmp_path) is None
    assert np.array_equal(llama_cpps_logits(repair.path, tmp_path), expected)


def test_mistral_small_has_empty_keys_for_the_scaling_that_it_lacks(shared, tmp_path):
    source = shared / "cases/parity/mistral3.gguf"
    plain = {key: None for key in open_gguf(source).metadata if "scaling" in key or "temperature" in key}
    twin = edited(tmp_path / "twin.gguf", source, plain)
    empty = {"rope.scaling.type": ""} | {f"rope.scaling.{name}": 0.0 for name in ("factor", "beta_fast", "beta_slow")}
    path = as_ollamas(tmp_path / "ollama.gguf", twin, keys=MISTRAL3 | empty)
    assert torch.equal(*(wb.load(file).logits(list(range(40))) for file in (path, twin)))


@pytest.mark.parametrize(
    ("name", "key", "value"), [("qwen35", "ssm.v_head_reordered", False), ("mistral3", "rope.scaling.mscale", 0.7)]
)
def test_a_value_that_would_change_the_arithmetic_is_still_refused(shared, tmp_path, name, key, value):
    with pytest.raises(wb.WorkbenchError, match=key):
        wb.load(as_ollamas(tmp_path / "m.gguf", shared / f"cases/parity/{name}.gguf", keys={key: value}))


def llama_cpps_ids(path, text):
    words = [peer("llama/bin/llama-tokenize"), "-m", path, "--stdin", "--ids", "--log-disable"]
    return json.loads(subprocess.run(words, input=text, capture_output=True, text=True, check=True).stdout)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "vocabulary", "own", "published"),
    [
        ("gemma4-shared-kv", "gemma-4", {}, {KEY + "add_bos_token": False}),
        ("gemma4-shared-kv", "gemma-4", {},
         CASES["gemma4-experts"][1]["keys"] | {KEY + "scores": np.arange(262144, dtype=np.float32)}),
        ("gpt-oss", "qwen2", {KEY + "pre": "gpt-4o"}, {KEY + "pre": "default"}),
        ("mistral3", "qwen2", {KEY + "pre": "tekken"}, {KEY + "pre": "default"}),
        ("llama3", "llama-bpe", {}, {KEY + "pre": None}),
    ],
)  # fmt: skip
def test_the_ids_are_those_that_llama_cpp_gives_the_twin(shared, tmp_path, name, vocabulary, own, published):
    twin = with_vocabulary(tmp_path / "twin.gguf", shared / f"cases/parity/{name}.gguf", vocabulary, own)
    path, text = edited(tmp_path / "m.gguf", twin, published), "\n\n".join(map(probe, ["rights", "code", "facts"]))
    assert wb.load_tokenizer(path).encode(text) == (expected := llama_cpps_ids(twin, text))
    assert llama_cpps_ids(wb.doctor(path, probe=False).repair(tmp_path / "mended.gguf").path, text) == expected


@pytest.mark.slow
def test_gemma_4_without_a_template_chats_as_googles_template_has_it(shared, tmp_path):
    googles = {TEMPLATE: peer(f"{SOURCE}/templates/google-gemma-4-31B-it.jinja").read_text()}
    twin = with_vocabulary(tmp_path / "twin.gguf", shared / "cases/parity/gemma4-experts.gguf", "gemma-4", googles)
    ours, theirs = map(wb.load_tokenizer, [edited(tmp_path / "m.gguf", twin, {TEMPLATE: None}), twin])
    turns = [{"role": role, "content": f" {role} says "} for role in ("system", "user", "assistant", "user")]
    for chat in turns, turns[1:], turns[1:2]:
        for options in {}, {"enable_thinking": True}, {"add_generation_prompt": False}:
            assert ours.render_chat(chat, **options) == theirs.render_chat(chat, **options)


def test_the_small_gemma_4_answers_with_no_empty_thought(tmp_path):
    tokenizer = wb.load_tokenizer(edited(tmp_path / "m.gguf", "specimen:gemma4", {TEMPLATE: None}))
    assert tokenizer.render_chat("Hi") == "<|turn>user\nHi<turn|>\n<|turn>model\n"


def test_an_early_gemma_4_gets_its_bos(tmp_path):
    model = wb.load(edited(tmp_path / "m.gguf", "specimen:gemma4", {KEY + "add_bos_token": False}))
    assert model.encode("All") == wb.load("specimen:gemma4").encode("All") and model.encode("All")[0] == 2


def test_gpt_oss_in_ollamas_types(shared, tmp_path):
    """Its experts are in MXFP4, and their biases and all other matrices in BF16."""
    source = shared / "cases/parity/gpt-oss.gguf"
    matrices = {name: tensor.values() for name, tensor in open_gguf(source).tensors.items() if tensor.rows > 1}
    typed = {n: QuantizedTensor.of(v, Quant.MXFP4 if v.ndim == 3 else Quant.BF16) for n, v in matrices.items()}
    twin = edited(tmp_path / "twin.gguf", source, tensors=typed)
    path = as_ollamas(tmp_path / "ollama.gguf", twin, **GPT_OSS)
    assert torch.equal(*(wb.load(file).logits(list(range(40))) for file in (path, twin)))
