"""The block that `check` finds with `launch`, and what is left inside it."""

import json
import sys

import checkpoints
import numpy as np
import pytest
import torch
import transformers as hf
from servers import serve
from support import edited, peer
from wrong_engines import TopTwenty, after

import workbench as wb
from workbench.diagnostics.check.bisection.blocks import blocks_of
from workbench.diagnostics.check.bisection.stored import Stored
from workbench.engine.run import then_decoded
from workbench.files.container import open_gguf
from workbench.runners.opening import open_runner

SOURCE, CONTEXT = "specimen:gemma2", 20
ATTENTION, FEED_FORWARD, OUTSIDE = "attention", "feed_forward", "outside"


def ours(*faults):
    def launch(path):
        model = wb.load(path, "reference").with_fault(*faults)
        return lambda chunks: model.run([chunks])[:]

    return wb.check(SOURCE, launch=launch, context=CONTEXT)


def at(tap, change):
    return wb.Fault("planted", "", lambda parts: parts.at(tap, change))


def place(result):
    return result.layer, result.block, result.bisection.part


def heads_lost(first, end, of=4):
    def change(x):
        heads = x.view(len(x), of, -1).clone()
        heads[:, first:end] = 0
        return heads.flatten(1)

    return change


def test_a_sound_engine_is_loaded_once_and_gets_no_block():
    result = ours()
    assert (result.ok, result.layer, result.block, result.bisection) == (True, None, None, None)


def test_a_head_is_found_and_the_advice_names_only_what_is_left():
    result = ours(at("blk.2.attn_heads", heads_lost(1, 2)))
    assert place(result) == (2, ATTENTION, "head 1") and result.bisection.later_blocks is False
    assert "in layer 2's attention (head 1)" in result.summary
    advice = result._advice().remedy
    assert "V" in advice and not any(word in advice for word in ("RoPE", "norm", "sinks", "feed-forward", "embedding"))
    assert "quantization" not in repr(result), "rounding is no excuse once the rest of the model has passed"
    assert len(result.plot().axes[0].get_yticks()) == len(result.bisection.loads)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "expected", "later"),
    [
        (at("blk.0.attn_heads", heads_lost(1, 3)), (0, ATTENTION, "heads 1 to 2"), False),
        (at("blk.3.ffn_act", lambda x: x.clamp(min=-0.3)), (3, FEED_FORWARD, None), False),
        (at("blk.[13].ffn_act", lambda x: x.clamp(min=-0.3)), (1, FEED_FORWARD, None), True),
        (at("blk.2.ffn_act", lambda x: (1e9 * x).half().float() / 1e9), (2, FEED_FORWARD, None), None),
        ("rope_pairing", (0, ATTENTION, None), True),
        ("position_offset:1@blk.2", (2, ATTENTION, None), False),
        (at("logits", lambda x: 1.1 * x), (None, OUTSIDE, None), None),
        (at("embed", lambda x: 1.3 * x), (None, OUTSIDE, None), None),
    ],
)
def test_the_block_in_a_gguf(fault, expected, later):
    result = ours(fault)
    assert (place(result), result.bisection.later_blocks) == (expected, later)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "why"),
    [(at("blk.1.out", lambda x: x + 1), "stray bias"), (at("blk.1.out", lambda x: 1.3 * x), "at the end of layer 1")],
)
def test_what_muting_cannot_place_gets_no_block(fault, why):
    result = ours(fault)
    assert place(result) == (None, None, None) and why in result.bisection.why and not result.ok


@pytest.mark.slow
def test_an_engine_that_ignores_its_path_gets_no_block():
    engine = wb.load(SOURCE, "reference").with_fault("rope_pairing")
    result = wb.check(SOURCE, launch=lambda path: engine, context=CONTEXT)
    assert result.block is None and "does not run the model that it is given" in result.bisection.why


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    model = checkpoints.perturbed(hf.Qwen2Config(**checkpoints.SIZES | {"num_hidden_layers": 4}))
    model.save_pretrained(folder := tmp_path_factory.mktemp("dense"))
    return folder


def theirs(folder, plant, kind=torch.float32, shown=lambda model: open_runner(model).logits, context=CONTEXT):
    def launch(path):
        model = hf.AutoModelForCausalLM.from_pretrained(path, dtype=kind, attn_implementation="eager")
        plant(model.model.layers)
        return shown(model)

    return wb.check(folder, launch=launch, context=context)


def with_mask(attention, allowed):
    """`allowed` takes the queries' positions as a column, and the keys' as a row."""

    def change(_, arguments, named):
        queries = named["position_ids"][0, :, None]
        mask = torch.where(allowed(queries, torch.arange(int(queries[-1]) + 1)), 0.0, -1e30)
        return arguments, named | {"attention_mask": mask[None, None].to(named["hidden_states"].dtype)}

    attention.register_forward_pre_hook(change, with_kwargs=True)


def residual_after_the_norm(layers):
    layer, kept = layers[2], []
    layer.post_attention_layernorm.register_forward_hook(lambda _, x, normed: kept.append(normed - x[0]))
    after(layer.mlp, lambda out: out + kept.pop())


def residual_dropped(layers):
    layer, kept = layers[2], []
    layer.mlp.register_forward_hook(lambda _, __, out: kept.append(out))
    after(layer, lambda _: kept.pop())


def branches_in_parallel(layers):
    layer, kept = layers[2], []
    layer.input_layernorm.register_forward_pre_hook(lambda _, x: kept.append(x))
    layer.post_attention_layernorm.register_forward_pre_hook(lambda *_: kept.pop())


def neighbours_matrix(layers):
    layers[2].mlp.down_proj = layers[1].mlp.down_proj


def decode_drops_the_newest_key(layers):
    with_mask(layers[1].self_attn, lambda query, key: (key <= query - int(len(query) == 1)) | (key == 0))


def window_that_the_model_lacks(layers):
    with_mask(layers[2].self_attn, lambda query, key: (key <= query) & (key > query - 40))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "stage", "layer", "block", "read"),
    [
        (residual_after_the_norm, "single_token", 2, FEED_FORWARD, "the residual connection"),
        (residual_dropped, "single_token", 2, FEED_FORWARD, "the residual connection"),
        (branches_in_parallel, "single_token", 2, FEED_FORWARD, "which input it is given"),
        (neighbours_matrix, "single_token", 2, FEED_FORWARD, "which output matrix"),
        (decode_drops_the_newest_key, "cache", 1, ATTENTION, "its cache's writes"),
        (window_that_the_model_lacks, "long_context", 2, ATTENTION, "any window"),
    ],
)
def test_the_block_in_a_checkpoint(dense, plant, stage, layer, block, read):
    result = theirs(dense, plant, context=100)
    assert (result.stage, result.layer, result.block) == (stage, layer, block) and read in result.bisection.read


@pytest.mark.slow
def test_a_norm_after_the_attention_is_not_taken_for_the_next_blocks(tmp_path):
    checkpoints.random_model("gemma2").save_pretrained(tmp_path)

    def launch(path):
        model = hf.AutoModelForCausalLM.from_pretrained(path, dtype=torch.bfloat16, attn_implementation="eager")
        model.model.embed_tokens.embed_scale.fill_(1)
        return model

    result = wb.check(tmp_path, launch=launch, context=CONTEXT)
    assert result.block == OUTSIDE and result.bisection.read.startswith("the embedding's scale")


@pytest.mark.slow
def test_the_block_that_only_shows_anothers_error_is_not_blamed(dense):
    """A missing mask spares the last token, which is all that a server shows, until a later layer reads the others."""
    result = theirs(dense, lambda layers: with_mask(layers[1].self_attn, lambda q, k: k + q >= 0), shown=TopTwenty)
    assert (result.layer, result.block) == (1, ATTENTION)


def one_expert(layers):
    layers[1].mlp.experts.gate_up_proj.data[5] *= 1.5


def router_without_its_bias(layers):
    layers[1].mlp.gate.e_score_correction_bias.zero_()


def shared_expert(layers):
    after(layers[1].mlp.shared_experts, lambda x: 0.5 * x)


def routed_scale_twice(layers):
    for layer in layers[1:]:
        after(layer.mlp.experts, lambda x: 2.5 * x)


@pytest.fixture(scope="module")
def mixture(tmp_path_factory):
    sizes = {"num_hidden_layers": 3, "n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
    model = checkpoints.perturbed(hf.Glm4MoeConfig(**checkpoints.SIZES | sizes, routed_scaling_factor=2.5))
    model.save_pretrained(folder := tmp_path_factory.mktemp("mixture"))
    return folder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "part"),
    [
        (one_expert, "expert 5"),
        (router_without_its_bias, "the router or its use"),
        (shared_expert, "the shared expert"),
        (routed_scale_twice, "the routed experts"),
    ],
)
def test_the_part_of_a_mixture(mixture, plant, part):
    result = theirs(mixture, plant)
    assert place(result) == (1, FEED_FORWARD, part)
    assert result.bisection.later_blocks == (plant is routed_scale_twice)


@pytest.mark.slow
def test_a_mixture_in_bfloat16_and_its_sound_twin(mixture):
    assert place(theirs(mixture, shared_expert, torch.bfloat16)) == (1, FEED_FORWARD, "the shared expert")
    assert theirs(mixture, lambda layers: None, torch.bfloat16).ok


def with_first_block_alone(tensors, others):
    """The tensors that must be zeroed for that: the outputs of the other blocks, or the whole of them."""
    blocks = blocks_of(Stored(name, "", 0, 1, tuple(tensor.shape)) for name, tensor in tensors.items())
    assert [each.kind for each in blocks] == [ATTENTION, FEED_FORWARD] * (1 + blocks[-1].layer)
    return [piece.whole.name for block in blocks[1:] for piece in getattr(block, others)]


@pytest.mark.slow
@pytest.mark.parametrize("case", checkpoints.CASES)
def test_once_a_blocks_outputs_are_zero_none_of_its_weights_matter(tmp_path, case):
    """In both formats. They would if an output were missed, or if a live block's norm were counted among them."""
    model = checkpoints.random_model(case)
    path = checkpoints.write(tmp_path / "m.gguf", case, model)
    ours, theirs = [], []
    for others in "outputs", "whole":
        zeros = dict.fromkeys(with_first_block_alone(open_gguf(path).tensors, others), np.zeros_like)
        ours.append(wb.load(edited(tmp_path / "z.gguf", path, tensors=zeros), "reference").logits([5, 6, 7]))
        for name in with_first_block_alone(model.state_dict(), others):
            model.state_dict()[name].zero_()
        theirs.append(open_runner(model).logits([[5, 6, 7]]))
    for logits in *ours[1:], *theirs:
        torch.testing.assert_close(logits, ours[0], atol=1e-3, rtol=0)


@pytest.mark.slow
def test_a_bug_of_decoding_in_a_server_that_keeps_no_cache():
    """No prompt reaches that code, so each copy must be made to generate."""

    def launch(path):
        model = wb.load(path, "cpu").with_fault("position_offset:3@blk.2")

        def answer(request):
            asked = json.loads(request.body or "{}")
            if not isinstance(prompt := asked.get("prompt"), list):
                return 400, b"{}", {}
            ids = model.generate(prompt, asked["max_tokens"]).ids or [0]
            rows = model.run([then_decoded(prompt, ids[:-1])])[len(prompt) - 1 :].log_softmax(1)
            tops = [{f"token_id:{id}": float(row[id]) for id in row.topk(20).indices.tolist()} for row in rows]
            chosen = {"tokens": [next(iter(top)) for top in tops], "token_logprobs": rows.amax(1).tolist()}
            choice = {"text": model.tokenizer.decode(ids), "logprobs": chosen | {"top_logprobs": tops}}
            return 200, json.dumps({"choices": [choice]}).encode(), {}

        return serve(answer)

    result = wb.check(SOURCE, launch=launch, context=60)
    assert (result.stage, result.layer, result.block) == ("cache", 2, ATTENTION), result


# It stands for an engine whose loader is wrong: llama-server, on a copy with one tensor's rows out of order.
LOADER = """
import os, shutil, sys, gguf
shutil.copy(sys.argv[2], sys.argv[1])
(tensor,) = (each for each in gguf.GGUFReader(sys.argv[1], "r+").tensors if each.name == "blk.2.attn_v.weight")
tensor.data[:] = tensor.data[::-1].copy()
os.execv(sys.argv[3], [*sys.argv[3:], "-m", sys.argv[1]])
"""


@pytest.mark.slow
def test_llama_cpp_as_the_reference_of_each_copy():
    def launch(path):
        return wb.load(path, "cpu").with_fault("rope_pairing@blk.1")

    result = wb.check(SOURCE, launch=launch, llama_cpp=peer("llama/lib/libllama.so").parents[1], context=CONTEXT)
    assert (result.layer, result.block) == (1, ATTENTION) and "llama.cpp" in result.source


@pytest.mark.slow
@pytest.mark.parametrize("wrong", [False, True])
def test_a_real_llama_server(tmp_path, wrong):
    server = [str(peer("llama/bin/llama-server")), "--host", "127.0.0.1", "--port", "{port}", "-t", "1"]
    loader = [sys.executable, "-c", LOADER, str(tmp_path / "loaded.gguf"), "{model}"]
    result = wb.check(SOURCE, launch=[*loader, *server] if wrong else [*server, "-m", "{model}"], context=100)
    assert (result.ok, result.layer, result.block) == ((False, 2, ATTENTION) if wrong else (True, None, None)), result
