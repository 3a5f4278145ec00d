"""The diagnoses on the newer families. Those that need a model with some sense train one, on a few passages."""

import checkpoints
import numpy as np
import pytest
import torch
import transformers as hf
from support import edited, norm_names
from test_parity import SHARED_CASES

import workbench as wb
from workbench.diagnostics.probes import probe
from workbench.files.container import open_gguf
from workbench.kernels.quantized import Quant, QuantizedTensor

NEWER = ["mistral3", "phi3", "gpt-oss", "gemma4", "gemma4-experts", "qwen35", "qwen35moe", "deepseek-v3", "lfm2"]
PROMPTS = [probe("story")[:30], "The weather in the hills was", "Everyone has the right to"]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """From a case's name to a Q8_0 file that recites two of the doctor's passages."""
    folder, tokenizer = tmp_path_factory.mktemp("trained"), wb.load_tokenizer()
    ids = torch.tensor([tokenizer.encode(probe(name))[:96] for name in ("story", "facts")])

    def file(case):
        if not (folder / case).exists():
            model = checkpoints.random_model(case)
            for name, weight in model.named_parameters():
                if name.endswith("sinks"):
                    weight.data += 4  # or they would take too small a share of the attention to be missed
            optimizer = torch.optim.Adam(model.parameters(), 4e-3)
            for _ in range(50):
                torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].mT, ids[:, 1:]).backward()
                optimizer.step()
                optimizer.zero_grad()
            checkpoints.write(folder / case, case, model, Quant.Q8_0)
        return folder / case

    return file


def damage(diagnosis):
    return [finding for finding in diagnosis.findings if finding.severity != "note"]


def assert_repaired(path, sound, tmp_path, words):
    diagnosis = wb.doctor(path)
    (finding,) = damage(diagnosis)
    assert words in finding.message
    repaired, original = open_gguf(diagnosis.repair(tmp_path / "repaired.gguf")).tensors, open_gguf(sound).tensors
    assert list(repaired) == list(original)
    assert all(np.allclose(repaired[name].values(), original[name].values(), atol=1e-6) for name in original)


@pytest.mark.parametrize("name", SHARED_CASES)
def test_what_llama_cpps_converter_writes_is_no_damage(shared, name):
    diagnosis = wb.doctor(shared / f"cases/parity/{name}.gguf", probe=False)
    assert damage(diagnosis) == [] and "the list of tensors" in diagnosis.checked


@pytest.mark.parametrize(
    ("case", "name"),
    [
        ("gpt-oss", "blk.1.attn_sinks.weight"), ("gpt-oss", "blk.0.ffn_up_exps.bias"), ("gemma4", "rope_freqs.weight"),
        ("gemma4", "blk.2.layer_output_scale.weight"), ("phi3", "rope_factors_short.weight"), ("qwen35", "blk.0.ssm_a"),
        ("glm4moe", "blk.1.exp_probs_b.bias"), ("glm4moe", "blk.2.attn_q_norm.weight"),
    ],
)  # fmt: skip
def test_a_lost_tensor_is_named(tmp_path, case, name):
    sound = checkpoints.write(tmp_path / "sound.gguf", case, checkpoints.random_model(case))
    assert [each.subject for each in damage(wb.doctor(edited(tmp_path / "m.gguf", sound, tensors={name: None})))] == [
        name
    ]


@pytest.mark.parametrize(
    ("case", "kind", "vision"),
    [
        ("gemma4", "Gemma4", {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 2}),
        ("qwen35", "Qwen3_5", {"depth": 1, "num_heads": 2, "out_hidden_size": 64}),
        ("mistral3", "Mistral3", {"num_hidden_layers": 1, "num_attention_heads": 2}),
    ],
)
def test_a_checkpoint_as_published_has_a_vision_tower(tmp_path, case, kind, vision):
    text = checkpoints.random_model(case)
    config = getattr(hf, f"{kind}Config")(
        text_config=text.config.to_dict(),
        vision_config=vision | {"hidden_size": 32, "intermediate_size": 32},
        tie_word_embeddings=text.config.tie_word_embeddings,
    )
    whole = getattr(hf, f"{kind}ForConditionalGeneration")(config)
    whole.model.language_model.load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    whole.save_pretrained(tmp_path / "checkpoint")
    model, ids = wb.load(checkpoints.write(tmp_path / "m.gguf", case, text)), list(range(300, 340))
    assert wb.compare(tmp_path / "checkpoint", model, ids).ok
    assert (
        wb.compare(tmp_path / "checkpoint", model.with_fault("norm_plus_one"), ids).first_mismatch == "blk.0.attn_norm"
    )


def test_gemma4_needs_the_size_of_its_local_rope(tmp_path):
    key = "gemma4.rope.dimension_count_swa"
    diagnosis = wb.doctor(edited(tmp_path / "m.gguf", "specimen:gemma4", {key: None}), probe=False)
    assert [finding.subject for finding in damage(diagnosis)] == [key]
    repaired = open_gguf(diagnosis.repair(tmp_path / "repaired.gguf"))
    assert repaired.encoded[key] == open_gguf("specimen:gemma4").encoded[key]


def test_gemma3s_rule_carried_over_to_gemma4(tmp_path):
    source = "specimen:gemma4"
    assert "neither holds a +1" in wb.inspect(source).norms.summary and wb.doctor(source).ok
    path = edited(tmp_path / "m.gguf", source, tensors=dict.fromkeys(norm_names(source), lambda w: w + 1))
    assert_repaired(path, source, tmp_path, "a Gemma 4 checkpoint's norms get no +1")


@pytest.mark.slow
@pytest.mark.parametrize("case", NEWER)
def test_a_sound_file_and_engine_pass(trained, case):
    diagnosis, model = wb.doctor(trained(case)), wb.load(trained(case), "cpu")
    assert diagnosis.ok and not diagnosis.unchecked
    assert wb.blame(model, printed(model)).verdict == "healthy"


@pytest.mark.slow
def test_qwen35s_offset_goes_on_every_norm_but_one(trained, tmp_path):
    sound = trained("qwen35")
    shifted = dict.fromkeys([name for name in norm_names(sound) if "ssm" not in name], lambda w: w - 1)
    assert_repaired(edited(tmp_path / "a.gguf", sound, tensors=shifted), sound, tmp_path, "+1 is missing")
    # So tiny a model survives a doubled branch. Its twin, with the gain moved into ssm_out, is harmed by the +1.
    apart = [name for name in norm_names(sound) if "ssm" in name]
    moved = dict.fromkeys(apart, lambda w: w / 8) | {name.replace("norm", "out"): lambda w: w * 8 for name in apart}
    sound, shifted = edited(tmp_path / "twin.gguf", sound, tensors=moved), dict.fromkeys(apart, lambda w: w + 1)
    assert_repaired(edited(tmp_path / "b.gguf", sound, tensors=shifted), sound, tmp_path, "this kind alone gets no +1")


@pytest.mark.slow
def test_value_heads_left_in_the_checkpoints_order(trained, tmp_path):
    sound, tensors = trained("qwen35"), {}
    for name, tensor in open_gguf(sound).tensors.items():
        if ("ssm" in name and "norm" not in name) or "attn_qkv" in name or "attn_gate" in name:
            values = tensor.values()
            for _ in range(3):  # tiling 2 groups of 3 four times leaves them as they were
                values = checkpoints.tiled(name.replace("ssm_out", "out_proj"), values)
            tensors[name] = QuantizedTensor.of(values, tensor.quant)
    assert_repaired(edited(tmp_path / "m.gguf", sound, tensors=tensors), sound, tmp_path, "grouped by key head")


@pytest.mark.slow
def test_rows_are_mended_inside_a_fused_tensor(trained, tmp_path):
    sound = trained("phi3")
    order = np.r_[np.arange(96).reshape(6, 2, 8).swapaxes(1, 2).ravel(), 96:128]
    tensors = {name: t.take(order) for name, t in open_gguf(sound).tensors.items() if "attn_qkv" in name}
    assert_repaired(edited(tmp_path / "m.gguf", sound, tensors=tensors), sound, tmp_path, "which Phi-3 does not have")


def printed(model, *faults):
    made = model.on("reference").with_fault(*faults).generate_many(PROMPTS, 32)
    return [
        {"prompt": prompt, "output": each.text, "ids": each.ids} for prompt, each in zip(PROMPTS, made, strict=True)
    ]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "fault"),
    [
        ("qwen35", "recurrent_state_not_reset"), ("qwen35", "value_heads_grouped"),
        ("gpt-oss", "attention_sinks_dropped"), ("qwen35moe", "shared_expert_dropped"),
        ("gemma4", "shared_kv_recomputed"), ("gemma4", "norm_plus_one"), ("deepseek-v3", "routed_scale_twice"),
    ],
)  # fmt: skip
def test_blame_names_a_familys_own_fault(trained, case, fault):
    model = wb.load(trained(case), "cpu")
    samples = printed(model, fault)
    assert wb.blame(model, samples).faults == [fault]
    assert wb.blame(model, [sample | {"ids": None} for sample in samples]).faults == [fault]
