"""Text is framed as the model's own turn for a model that needs that, and for no other."""

import json
from dataclasses import replace

import numpy as np
import pytest
from instruct import TEXT
from support import edited, norm_names, peer, run

import workbench as wb
from workbench.files.container import open_gguf
from workbench.files.families import HARMONY_TEMPLATE
from workbench.kernels.quantized import Quant, QuantizedTensor
from workbench.measure.options import default_text
from workbench.text.tokenizer import turn_opening

TEMPLATE, FINAL = "tokenizer.chat_template", "<|end|><|start|>assistant<|channel|>final<|message|>"


@pytest.mark.parametrize(
    ("name", "ending"),
    [
        ("Qwen3.5-4B", "<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ("openai-gpt-oss-120b", FINAL),
        ("google-gemma-4-31B-it", "<turn|>\n<|turn>model\n"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "[/INST]"),
    ],
)
def test_the_frame_ends_where_a_real_template_puts_the_answer(gemma2, name, ending):
    template = peer(f"src/*/vendor/llama.cpp/models/templates/{name}.jinja").read_text()
    assert turn_opening(replace(gemma2.tokenizer, chat_template=template)).endswith(ending)


def test_gpt_oss_has_a_frame_without_a_template(gemma2):
    assert turn_opening(replace(gemma2.tokenizer, chat_template=HARMONY_TEMPLATE)).endswith(FINAL)


def test_the_frame_is_the_same_every_day(gemma2):
    dated = replace(gemma2.tokenizer, chat_template="{{ strftime_now('%Y') }}{{ messages[-1].content }}")
    assert turn_opening(dated) == "2025" != dated.render_chat("")


def test_a_model_that_reads_raw_text_is_given_it_even_where_a_frame_would_hide_its_fault(gemma2):
    text = default_text()[:900]
    for model in gemma2, gemma2.with_fault("bos_missing"):
        found = wb.perplexity(model, text, 64)
        assert not found.chat and found.value == wb.perplexity(model, text, 64, chat=False).value
    assert found.backend == "cpu" and wb.notebook.passage_ids(gemma2)[1] == 1


@pytest.mark.parametrize("context", [64, 512])
def test_a_frame_leaves_the_scored_tokens_as_they_are(gemma2, tmp_path, context):
    model = wb.load(edited(tmp_path / "m.gguf", keys={"gemma2.context_length": 512}))
    ids = model.tokenizer.encode(text := default_text()[:3000])
    frame = model.tokenizer.encode("<start_of_turn>user\nWrite a text.<end_of_turn>\n<start_of_turn>model\n")
    given, scored = frame + ids[1:context][len(frame) - 512 :], context // 2 - 1
    expected = np.exp(model.losses(given, len(given) - scored).mean())
    found = wb.perplexity(model, text, context, chunks=1, chat=True)
    assert found.value == pytest.approx(expected) and found.tokens == scored


def test_a_frame_needs_a_template(tmp_path):
    path = edited(tmp_path / "m.gguf", keys={TEMPLATE: "{{ raise_exception('Parts only') }}"})
    assert not wb.perplexity(path, default_text()[:400], 32).chat
    with pytest.raises(wb.WorkbenchError, match="Parts only"):
        wb.perplexity(path, default_text()[:400], 32, chat=True)


@pytest.mark.slow
class TestAModelThatPredictsOnlyItsOwnTurn:
    @pytest.fixture
    def rounded(self, instruct, tmp_path):
        matrices = {n: t for n, t in open_gguf(instruct).tensors.items() if n.startswith("blk.") and t.rows > 1}
        tensors = {name: QuantizedTensor.of(tensor.values(), Quant.Q4_0) for name, tensor in matrices.items()}
        return edited(tmp_path / "rounded.gguf", instruct, tensors=tensors)

    def test_is_sound(self, instruct):
        diagnosis = wb.doctor(instruct)
        assert diagnosis.ok and diagnosis.chat and diagnosis.perplexity < 2 and "own turn" in repr(diagnosis)

    def test_has_its_damage_named(self, instruct, tmp_path):
        path = edited(tmp_path / "m.gguf", instruct, tensors=dict.fromkeys(norm_names(instruct), lambda w: w - 1))
        diagnosis = wb.doctor(path)
        assert "1 too low" in diagnosis.findings[0].message and wb.doctor(diagnosis.repair(tmp_path / "out.gguf")).ok

    def test_is_not_accused_if_its_template_takes_no_plain_chat(self, instruct, tmp_path):
        assert wb.doctor(edited(tmp_path / "m.gguf", instruct, {TEMPLATE: "{{ raise_exception('No') }}"})).undecided

    def test_is_scored_there_and_says_so(self, instruct, tmp_path):
        found = wb.perplexity(instruct, TEXT, 64)
        assert found.chat and found.value < 3 and "own chat turn" in found.summary and "--no-chat" in repr(found)
        (tmp_path / "text").write_text(TEXT)
        done = run("perplexity", instruct, tmp_path / "text", "--context", 64, "--no-chat", "--json")
        assert json.loads(done.stdout)["value"] > 1000

    def test_has_its_quantizations_ranked_there(self, instruct, rounded):
        costs, raw = (wb.quants(instruct, rounded, TEXT, context=64, chat=chat) for chat in (None, False))
        assert costs.chat and "own chat turn" in costs.summary and not raw.chat and costs.tokens == raw.tokens
        framed = [wb.perplexity(path, TEXT, 64, chat=True).value for path in (instruct, rounded)]
        assert costs.files[0].perplexity_ratio == pytest.approx(framed[1] / framed[0], rel=1e-3)
        losses, raw_losses = (each.map(tokens=48) for each in (costs, raw))
        assert losses.chat and losses.tokens == 48 and losses.kl > 3 * raw_losses.kl

    def test_sets_the_frame_for_all_that_is_compared_with_it(self, instruct, rounded, tmp_path):
        bare = edited(tmp_path / "bare.gguf", instruct, {TEMPLATE: None})
        validation = wb.validate(instruct, [rounded, bare], "norm_minus_one", text=TEXT, context=64)
        baseline, candidate, unframed, faulty = validation._lines
        assert baseline.tally.score < 3 and candidate.kl is not None and faulty.kl > 1
        assert unframed.kl is None and [gap.check for gap in validation.unchecked] == ["bare.gguf on perplexity"]
        swept = wb.sweep(instruct, "norm_minus_one", "perplexity", text=TEXT, context=64)
        assert list(swept.table.metric) == ["perplexity in a turn"] * 2

    def test_gives_the_notebooks_prompts_that_it_continues(self, instruct):
        model = wb.load(instruct)
        assert model.generate(wb.notebook.openings(model)[0], 12).text.strip() in TEXT
        assert wb.notebook.openings(model, chat=True)[0] in TEXT
        assert model.losses(*wb.notebook.passage_ids(model)).mean() < 1
