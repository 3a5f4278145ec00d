"""Damage is made on purpose; the doctor must name it, and the repair undo it."""

import subprocess

import gguf
import numpy as np
import pytest
from support import edited, norm_names, peer, run

import workbench as wb
from workbench.diagnostics.probes import probe
from workbench.files.container import open_gguf
from workbench.kernels.quantized import Quant, QuantizedTensor

KEY = "tokenizer.ggml."


def faults(path, **options):
    return [finding for finding in wb.doctor(path, **options).findings if finding.severity != "note"]


def permuted(tensor, heads, undo=False):
    """The converter's reordering for llama, on the quantized rows."""
    shape = (heads, -1, 2) if undo else (heads, 2, -1)
    return tensor.take(np.arange(tensor.rows).reshape(shape).swapaxes(1, 2).ravel())


def reordered(source, change):
    return {
        name: change(name, t)
        for name, t in open_gguf(source).tensors.items()
        if name.endswith(("_q.weight", "_k.weight"))
    }


def assert_repair_restores(path, source, tmp_path):
    diagnosis = wb.doctor(path)
    repair = diagnosis.repair(tmp_path / "repaired.gguf")
    assert repair.changes and not repair.unrepaired and wb.doctor(repair).ok
    original, repaired = open_gguf(source).tensors, gguf.GGUFReader(repair.path).tensors
    assert [tensor.name for tensor in repaired] == list(original)
    for tensor in repaired:
        if "norm" in tensor.name:
            assert np.allclose(tensor.data, original[tensor.name].values(), atol=1e-6), tensor.name
        else:
            assert tensor.data.tobytes() == original[tensor.name].data.tobytes(), tensor.name
    return diagnosis


def test_healthy_specimens(specimen):
    assert wb.doctor(specimen).ok


def test_a_healthy_real_model(shared):
    assert faults(shared / "data/stories260K/stories260K.gguf") == []


@pytest.mark.parametrize("source", ["specimen:gemma2", "specimen:gemma3"])
@pytest.mark.parametrize("shift", [1, -1])
def test_all_norms_shifted(tmp_path, source, shift):
    path = edited(tmp_path / "m.gguf", source, tensors=dict.fromkeys(norm_names(source), lambda w: w + shift))
    finding = assert_repair_restores(path, source, tmp_path).findings[0]
    assert ("too high" if shift > 0 else "too low") in finding.message
    assert finding.perplexity_before > 3 * finding.perplexity_after


@pytest.mark.parametrize("name", ["blk.0.attn_norm.weight", "blk.1.post_ffw_norm.weight"])
def test_one_norm_shifted(tmp_path, name):
    path = edited(tmp_path / "m.gguf", tensors={name: lambda w: w + 1})
    assert assert_repair_restores(path, "specimen:gemma2", tmp_path).findings[0].subject == name


def test_rows_reordered_for_a_family_that_needs_none_and_norms_shifted_too(tmp_path):
    tensors = reordered("specimen:gemma2", lambda _, t: permuted(t, t.rows // 32))
    path = edited(tmp_path / "m.gguf", tensors=tensors | dict.fromkeys(norm_names(), lambda w: w + 1))
    assert len(assert_repair_restores(path, "specimen:gemma2", tmp_path).findings) == 3  # and the usual note


@pytest.mark.parametrize("damage", ["checkpoint's order", "query head count"])
def test_llama_rows(shared, tmp_path, damage):
    def change(name, tensor):
        plain = permuted(tensor, tensor.rows // 8, undo=True)
        return plain if damage == "checkpoint's order" else permuted(plain, 8)

    source = shared / "data/stories260K/stories260K.gguf"
    path = edited(tmp_path / "m.gguf", source, tensors=reordered(source, change))
    assert damage in assert_repair_restores(path, source, tmp_path).findings[0].message


@pytest.mark.slow
@pytest.mark.parametrize(("kinds", "groups"), [("k", 8), ("q", 2), ("qk", 1)])
def test_rows_reordered_for_any_head_count(tmp_path, kinds, groups):
    tensors = reordered("specimen:gemma2", lambda name, t: permuted(t, groups) if name[-8] in kinds else t)
    diagnosis = assert_repair_restores(edited(tmp_path / "m.gguf", tensors=tensors), "specimen:gemma2", tmp_path)
    assert f"head count were {groups}," in diagnosis.findings[0].message


def mispacked(source, pack):
    """`pack` takes each Q4_0 block's 32 codes, in the order of their weights, to 16 bytes."""
    tensors = {name: tensor for name, tensor in open_gguf(source).tensors.items() if tensor.quant == Quant.Q4_0}
    for name, tensor in tensors.items():
        blocks = tensor.data.reshape(-1, 18).copy()
        blocks[:, 2:] = pack(np.hstack([blocks[:, 2:] & 15, blocks[:, 2:] >> 4]))
        tensors[name] = QuantizedTensor(tensor.quant, tensor.shape, blocks.reshape(tensor.data.shape))
    return tensors


PACKINGS = {
    "neighbouring pairs, as signed": lambda codes: (codes[:, ::2] - 8) & 15 | (codes[:, 1::2] - 8) << 4,
    "pairs, high nibble first": lambda codes: codes[:, 1::2] | codes[:, ::2] << 4,
    "high nibbles first": lambda codes: codes[:, 16:] | codes[:, :16] << 4,
    "right order, as signed": lambda codes: (codes[:, :16] - 8) & 15 | (codes[:, 16:] - 8) << 4,
}


@pytest.mark.parametrize("words", PACKINGS)
@pytest.mark.slow
def test_nibbles_in_another_layout(tmp_path, words):
    path = edited(tmp_path / "m.gguf", tensors=mispacked("specimen:gemma2", PACKINGS[words]))
    assert words in assert_repair_restores(path, "specimen:gemma2", tmp_path).findings[0].message


def shuffled_rows(source, kind):
    random = np.random.default_rng(0)
    return {name: t.take(random.permutation(t.rows)) for name, t in open_gguf(source).tensors.items() if kind in name}


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["attn_k.", "ffn_up."])
def test_a_model_that_cannot_predict_text_is_not_ok_though_no_cause_is_found(tmp_path, kind):
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", tensors=shuffled_rows("specimen:gemma2", kind)))
    assert not diagnosis.ok and "cannot predict plain text, and no cause" in diagnosis.summary
    assert diagnosis.repair(tmp_path / "out.gguf").changes == []


def test_a_model_need_not_know_english(monkeypatch):
    monkeypatch.setattr("workbench.diagnostics.probes.probe", lambda _: probe("facts"))  # which it never saw
    assert wb.doctor().ok


def test_a_diagnosis_without_a_run_is_no_pass(tmp_path):
    path = edited(tmp_path / "m.gguf", tensors=dict.fromkeys(norm_names(), lambda w: w + 1))
    diagnosis = wb.doctor(path, probe=False)
    assert diagnosis.undecided and diagnosis.summary.startswith("Undecided. Not checked: a run of the model")
    assert diagnosis.backend is None and wb.doctor(backend="reference").backend == "reference"


def test_an_architecture_that_cannot_be_run_is_undecided_and_the_ways_to_run_it_are_named(tmp_path):
    keys = {key.replace("gemma2.", "olmo2."): value for key, value in open_gguf("specimen:gemma2").encoded.items()}
    shifted = dict.fromkeys(norm_names(), lambda w: w + 1)
    done = run("doctor", edited(tmp_path / "m.gguf", keys=keys | {"general.architecture": "olmo2"}, tensors=shifted))
    assert done.returncode == 1 and done.stdout.startswith("Undecided") and "No damage" not in done.stdout
    assert "--llama-cpp DIR" in done.stdout and "check CHECKPOINT" in done.stdout


def test_a_missing_offset_that_no_run_confirms_leads_the_advice(shared):
    assert "+1 is probably missing" in wb.doctor(shared / "cases/odd/norms-without-one.gguf")._advice().cause


@pytest.mark.parametrize(
    ("keys", "tensors", "words"),
    [
        ({}, {"cls.output.weight": QuantizedTensor.of(np.ones((2, 160)))}, ""),
        ({}, {"v.patch_embd.weight": QuantizedTensor.of(np.ones((2, 32)))}, ""),
        ({}, {"output.bias": QuantizedTensor.of(np.full(4096, 0.01))}, ""),
        ({"gemma3.final_logit_softcapping": 80.0}, {}, ""),
        ({}, {"blk.0.attn_sinks.weight": QuantizedTensor.of(np.ones(4))}, "a run of the model"),
        ({"gemma3.rope.scaling.type": "longrope"}, {}, "the settings, the list of tensors, a run of the model"),
        ({"prism.hadamard.version": 1}, {}, "the settings, the list of tensors, a run of the model"),
        ({KEY + "model": "t5"}, {}, "the tokenizer; a run of the model"),
        ({"gemma3.context_length": 8}, {}, "a run of the model"),
        ({"gemma3.mood": 7}, {}, "gemma3.mood"),
    ],
)
def test_what_is_unusual_or_unsupported_is_no_damage_and_is_kept(tmp_path, keys, tensors, words):
    diagnosis = wb.doctor(path := edited(tmp_path / "m.gguf", "specimen:gemma3", keys, tensors))
    assert "; ".join(gap.check for gap in diagnosis.unchecked) == words
    assert diagnosis.undecided == ("a run" in words) != diagnosis.ok
    assert diagnosis.ok or "--llama-cpp" in repr(diagnosis)
    before, after = open_gguf(path), open_gguf(diagnosis.repair(tmp_path / "out.gguf", text_only=False))
    assert after.encoded.items() >= before.encoded.items() and list(after.tensors) == list(before.tensors)


def test_a_gemma3_with_a_cap_and_no_window_is_sound(tmp_path):
    keys = {"gemma3.final_logit_softcapping": 30.0, "gemma3.attention.sliding_window": None}
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", "specimen:gemma3", keys), probe=False)
    assert not diagnosis._found and diagnosis.repair(tmp_path / "out.gguf").changes == []


def test_a_missing_pre_tokenizer_is_ours_to_answer_for(tmp_path):
    keys = {KEY + "model": "gpt2", KEY + "merges": ["a b"], KEY + "pre": "not-yet-known"}
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", keys=keys))
    assert {finding.severity for finding in diagnosis.findings} == {"note"} and "not-yet-known" in diagnosis.summary
    assert diagnosis.undecided  # with these merges it cannot read the probe, and that is no pass either


def test_qwen2_may_have_no_biases_but_not_some(shared, tmp_path):
    source = shared / "cases/parity/qwen2.gguf"
    biases = [name for name in open_gguf(source).tensors if name.endswith(".bias")]
    for gone, expected in (biases, []), (biases[:1], biases[:1]):
        path = edited(tmp_path / "m.gguf", source, tensors=dict.fromkeys(gone))
        assert [finding.subject for finding in faults(path, probe=False) if finding.severity == "error"] == expected


def set_bytes(name, start, data):
    tensor = open_gguf("specimen:gemma2").tensors[name]
    damaged = tensor.data.copy()
    damaged.ravel()[start : start + len(data)] = list(data)
    return QuantizedTensor(tensor.quant, tensor.shape, damaged)


@pytest.mark.parametrize(
    ("start", "data", "words"),
    [
        (18 * 7, np.float16("nan").tobytes(), "NaN"),
        (18 * 7, np.float16("inf").tobytes(), "block scales"),
        (1000, bytes(4096), "zero"),
        (0, bytes(160 * 12 * 18), "Every value is zero"),
        (18 * 7, np.float16(3000).tobytes(), "Wild"),
        (18 * 7, np.float16(12).tobytes(), "perplexity"),
    ],
    ids=["nan", "inf", "hole", "zeroed", "wild", "wild by trial"],
)
def test_lost_values_are_named_and_not_repaired(tmp_path, start, data, words):
    name = "blk.1.ffn_down.weight"
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", tensors={name: set_bytes(name, start, data)}))
    repair = diagnosis.repair(tmp_path / "out.gguf")
    assert [(f.severity, f.subject) for f in repair.unrepaired] == [("error", name)] and not repair.changes
    assert words in repair.unrepaired[0].message


def with_dead_rows(name, rows, value, quant):
    values = open_gguf("specimen:gemma2").tensors[name].values().copy()
    values[rows] = value
    return {name: QuantizedTensor.of(values, quant)}


@pytest.mark.parametrize(("value", "quant"), [(0, Quant.F32), (1e-30, Quant.Q8_0), (0, Quant.Q4_0)])
def test_rows_that_training_left_dead_are_a_note(tmp_path, value, quant):
    name = "blk.1.ffn_up.weight"
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", tensors=with_dead_rows(name, slice(8, 16), value, quant)))
    assert diagnosis.ok and "8 whole rows" in next(f.message for f in diagnosis.findings if f.subject == name)


@pytest.mark.parametrize(
    ("name", "rows"), [("blk.1.ffn_down.weight", slice(80, None)), ("token_embd.weight", slice(270, 1800))]
)
def test_a_vast_stretch_of_empty_bytes_is_a_hole_though_it_starts_at_a_row(tmp_path, name, rows):
    path = edited(tmp_path / "m.gguf", tensors=with_dead_rows(name, rows, 0, Quant.F32))
    assert "unfinished download" in faults(path, probe=False)[0].message


@pytest.mark.slow
def test_dead_rows_are_named_where_the_model_predicts_nothing(tmp_path):
    tensors = with_dead_rows("token_embd.weight", slice(270, 4000), 1e-30, Quant.Q8_0)
    assert {f.subject for f in faults(edited(tmp_path / "m.gguf", tensors=tensors))} == {"token_embd.weight", "probe"}


def test_an_encoders_values_count_only_as_signs_of_an_unfinished_download(tmp_path):
    clamps = {f"v.blk.0.attn_q.{name}": np.full(1, value) for name, value in [("input_min", 0), ("input_max", np.inf)]}
    for tensors, expected in (clamps, []), ({"v.blk.9.ffn_up.weight": np.zeros((512, 512))}, ["error"]):
        path = edited(tmp_path / "m.gguf", tensors={name: QuantizedTensor.of(v) for name, v in tensors.items()})
        assert [finding.severity for finding in faults(path, probe=False)] == expected


def test_a_template_may_raise_but_must_be_jinja(tmp_path):
    path = edited(tmp_path / "m.gguf", keys={"tokenizer.chat_template": "{{ raise_exception('Give it parts') }}"})
    diagnosis = wb.doctor(path)
    assert diagnosis.ok and diagnosis.summary.endswith("Not checked: the chat template")
    path = edited(tmp_path / "cut.gguf", keys={"tokenizer.chat_template": "{% for turn in mess"})
    assert [finding.subject for finding in faults(path, probe=False)] == ["tokenizer.chat_template"]


def test_nan_in_one_expert(shared, tmp_path):
    def poison(values):
        values[2, 1, 1] = np.nan
        return values

    path = edited(
        tmp_path / "m.gguf", shared / "cases/parity/qwen3moe.gguf", tensors={"blk.0.ffn_up_exps.weight": poison}
    )
    assert "in expert 2 " in faults(path)[0].message


def retyped(id, kind):
    types = open_gguf("specimen:gemma2").metadata[KEY + "token_type"].copy()
    types[id] = kind
    return types


TOKENS = open_gguf("specimen:gemma2").metadata[KEY + "tokens"]
HEADER_DAMAGE = {
    "gemma2.attn_logit_softcapping": ("gemma2", {"gemma2.attn_logit_softcapping": None}),
    "gemma3.final_logit_softcapping": ("gemma3", {"gemma3.final_logit_softcapping": 30.0}),
    "gemma3.rope.freq_base": ("gemma3", {"gemma3.rope.freq_base": None}),
    "gemma3.attention.layer_norm_rms_epsilon": ("gemma3", {"gemma3.attention.layer_norm_rms_epsilon": None}),
    KEY + "add_space_prefix": ("gemma2", {KEY + "add_space_prefix": None}),
    KEY + "tokens": ("gemma2", {KEY + "tokens": TOKENS[:-5]}),
    "<start_of_turn>": ("gemma2", {KEY + "token_type": retyped(TOKENS.index("<start_of_turn>"), 1)}),
    "<pad>": ("gemma2", {"tokenizer.chat_template": "{% for m in messages %}{{ m.content }}<pad>{% endfor %}"}),
}


@pytest.mark.parametrize("subject", HEADER_DAMAGE)
def test_damage_to_the_header(tmp_path, subject):
    family, keys = HEADER_DAMAGE[subject]
    path = edited(tmp_path / "m.gguf", f"specimen:{family}", keys)
    assert [finding.subject for finding in faults(path, probe=False)] == [subject]
    assert_repair_restores(path, f"specimen:{family}", tmp_path)


@pytest.mark.parametrize(
    ("case", "keys", "tensors", "subject"),
    [
        ("qwen2", {KEY + "pre": None, KEY + "model": "gpt2", KEY + "merges": ["a b"]}, {}, KEY + "pre"),
        ("qwen2", {"qwen2.rope.freq_base": None}, {}, "qwen2.rope.freq_base"),
        (
            "llama3",
            {"llama.context_length": 131072, "llama.rope.freq_base": 5e5},
            {"rope_freqs.weight": None},
            "rope_freqs.weight",
        ),
        ("gemma2", {"tokenizer.chat_template": "<|im_start|>{{ messages[0].content }}"}, {}, "<|im_start|>"),
    ],
)
def test_damage_to_other_families(shared, tmp_path, case, keys, tensors, subject):
    source = shared / f"cases/parity/{case}.gguf"
    before = {finding.subject for finding in faults(source)}
    assert {finding.subject for finding in faults(edited(tmp_path / "m.gguf", source, keys, tensors))} - before == {
        subject
    }


def test_duplicate_tokens(tmp_path):
    (finding,) = faults(edited(tmp_path / "m.gguf", keys={KEY + "tokens": [*TOKENS[:-1], TOKENS[500]]}), probe=False)
    assert repr(TOKENS[500]) in finding.message


def test_a_wrong_setting_is_not_guessed_at(tmp_path):
    assert faults(edited(tmp_path / "m.gguf", keys={"gemma2.rope.freq_base": 3000.0})) == []


def test_a_repair_never_writes_over_its_input(tmp_path):
    path = edited(tmp_path / "m.gguf")
    (tmp_path / "link.gguf").symlink_to(path)
    for target in path, tmp_path / "link.gguf":
        with pytest.raises(wb.WorkbenchError, match="input"):
            wb.doctor(path, probe=False).repair(target)


@pytest.mark.slow
def test_llama_cpp_runs_the_specimens_and_a_repaired_file(tmp_path):
    keys = {"gemma3.attention.layer_norm_rms_epsilon": None, KEY + "tokens": TOKENS[:-1]}
    tensors = dict.fromkeys(norm_names("specimen:gemma3"), lambda w: w - 1) | {
        "v.x.weight": QuantizedTensor.of(np.ones(8))
    }
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", "specimen:gemma3", keys, tensors))
    repaired = diagnosis.repair(tmp_path / "out.gguf")
    for path in repaired.path, *(open_gguf(f"specimen:gemma{n}").paths[0] for n in (2, 3)):
        command = [peer("llama/bin/llama-completion"), "-m", path, "-p", "All human beings are born", "-n", "8"]
        done = subprocess.run(
            [*command, "--temp", "0", "-no-cnv"], capture_output=True, text=True, timeout=100, input=""
        )
        assert "born free and equal" in done.stdout, done.stderr


@pytest.mark.benchmark
@pytest.mark.parametrize("damage", ["attn_q and attn_k", "blk.11.ffn_norm.weight"])
def test_smollm(tmp_path, damage):
    source = peer("models/smol-Q8_0.gguf")
    rows = reordered(source, lambda _, tensor: permuted(tensor, tensor.rows // 64, undo=True))
    path = edited(tmp_path / "m.gguf", source, tensors={damage: lambda w: w + 1} if "norm" in damage else rows)
    assert assert_repair_restores(path, source, tmp_path).findings[0].subject == damage
    before, after = (wb.perplexity(file, probe("story"), 64).value for file in (source, tmp_path / "repaired.gguf"))
    assert after == pytest.approx(before, rel=0.02)


@pytest.mark.benchmark
@pytest.mark.parametrize("words", ["head count were 6", "neighbouring pairs, as signed"])
def test_smollm_packed_wrongly(tmp_path, words):
    source = peer("models/smol-Q4_0.gguf")
    rows = reordered(source, lambda name, t: permuted(permuted(t, 3, undo=True), 6) if "_k." in name else t)
    path = edited(
        tmp_path / "m.gguf", source, tensors=rows if "head count" in words else mispacked(source, PACKINGS[words])
    )
    (finding,) = assert_repair_restores(path, source, tmp_path).findings
    assert words in finding.message and finding.perplexity_before > 100


@pytest.mark.benchmark
def test_the_shortcuts_for_a_large_model_find_two_damages_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("workbench.diagnostics.doctor.ablation.KNOWS_ENGLISH", 0)
    source = peer("models/smol-Q4_0.gguf")
    rows = reordered(source, lambda _, tensor: permuted(tensor, tensor.rows // 64, undo=True))
    path = edited(tmp_path / "m.gguf", source, tensors=rows | dict.fromkeys(norm_names(source), lambda w: w + 1))
    assert len(assert_repair_restores(path, source, tmp_path).findings) == 2


@pytest.mark.slow
def test_smollm_is_run_without_its_pre_tokenizer(tmp_path):
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", peer("models/smol-Q8_0.gguf"), {KEY + "pre": "not-yet-known"}))
    assert diagnosis.ok and diagnosis.perplexity < 20
    assert diagnosis.summary.endswith("Not checked: the pre-tokenizer not-yet-known")
