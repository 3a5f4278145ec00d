"""transformers' models, patched to have bugs that are in no table of faults. Each is undone when its block ends.

    python tests/wrong_engines.py CHECKPOINT [GGUF]

That prints what `check` makes of each bug that applies to the architecture, and exits with 1 if it misses one.
"""

import sys
import time
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import numpy as np
import torch
import transformers as hf

import workbench as wb
from workbench.runners.opening import open_runner
from workbench.runners.pretrained import open_checkpoint
from workbench.runners.runner import Can, Runner

BUGS = {}  # from a name to the stage that should fail, the layer if it is in one, and what makes it
APPLIES = {}  # from a name to whether a model has what the bug needs


def bug(stage, layer=None, applies=lambda model: True):
    def register(make):
        BUGS[make.__name__], APPLIES[make.__name__] = (stage, layer, make), applies

    return register


@contextmanager
def wrong(model, name):
    """Yields the engine as a bare function, which says nothing of its precision."""
    with ExitStack() as stack:
        for change in BUGS[name][2](model):
            stack.enter_context(change)
        yield open_runner(model).logits


def nth(model, layer, having="mlp"):
    layers = [each for each in model.get_decoder().layers if hasattr(each, having)]
    return layers[layer % len(layers)]


def code_of(model):
    return sys.modules[type(model.get_decoder()).__module__]


def after(module, change):
    def hook(_, inputs, output):
        return (change(output[0]), *output[1:]) if isinstance(output, tuple) else change(output)

    return module.register_forward_hook(hook)


def attention(model, change):
    """`change` takes q, k, v, the mask and the window, and returns the first four."""
    sound = code_of(model).eager_attention_forward

    def attend(module, q, k, v, mask, **options):
        if mask is None:
            mask = torch.full((q.shape[2], k.shape[2]), -1e30).triu(1 + k.shape[2] - q.shape[2])[None, None]
        return sound(module, *change(q, k, v, mask, getattr(module, "sliding_window", None)), **options)

    return patch.object(code_of(model), "eager_attention_forward", attend)


def masking(model, allowed):
    """`allowed` takes the queries' positions as a column, the keys' as a row, and where the chunk starts."""

    def change(q, k, v, mask, window):
        keys, start = torch.arange(k.shape[2]), k.shape[2] - q.shape[2]
        near = keys > keys[start:, None] - (window or len(keys))
        return q, k, v, torch.where(allowed(keys[start:, None], keys, start) & near, 0.0, -1e30).to(q)[None, None]

    return attention(model, change)


def positions(model, change):
    rotary = model.get_decoder().rotary_emb
    sound = rotary.forward
    return patch.object(rotary, "forward", lambda x, position_ids, *kind: sound(x, change(position_ids), *kind))


@bug("single_token", 17, applies=lambda model: not hasattr(nth(model, 17), "post_feedforward_layernorm"))
def one_matrix_scaled(model):
    """A norm after the branch would undo it."""
    mlp = nth(model, 17).mlp
    yield after(mlp.experts if hasattr(mlp, "experts") else mlp.down_proj, lambda x: 0.8 * x)


@bug("single_token", 17)
def last_tile_of_a_product_dropped(model):
    mlp = nth(model, 17).mlp
    product = mlp.experts if hasattr(mlp, "experts") else mlp.down_proj
    yield product.register_forward_pre_hook(
        lambda _, x: (torch.cat([x[0][..., :-32], 0 * x[0][..., -32:]], -1), *x[1:])
    )


@bug("single_token", 9)
def layer_skipped(model):
    layer = nth(model, 9, "self_attn")
    for module in layer.mlp, layer.self_attn.o_proj:
        yield after(module, torch.zeros_like)


@bug("single_token")
def layer_norm_for_rms_norm(model):
    for layer in model.get_decoder().layers:
        yield layer.input_layernorm.register_forward_pre_hook(lambda _, x: x[0] - x[0].mean(-1, keepdim=True))


@bug("single_token")
def last_logits_never_written(model):
    yield after(model.lm_head, lambda x: torch.cat([x[..., :-7], torch.zeros_like(x[..., -7:])], -1))


@bug("single_token")
def top_bit_of_ids_lost(model):
    kept = 2 ** ((model.config.get_text_config().vocab_size - 1).bit_length() - 1)
    yield model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: ids[0] % kept)


@bug("single_token", 24)
def norms_of_one_layer_swapped(model):
    layer = nth(model, 24)
    swapped = {"input_layernorm": layer.post_attention_layernorm, "post_attention_layernorm": layer.input_layernorm}
    yield patch.dict(layer._modules, swapped)


@bug("mask")
def mask_off_by_one(model):
    yield masking(model, lambda query, key, _: key <= query + 1)


@bug("mask")
def mask_by_tiles(model):
    yield masking(model, lambda query, key, _: key // 8 <= query // 8)


@bug("attention")
def rope_turns_backwards(model):
    yield positions(model, lambda ids: -ids)


@bug("attention")
def keys_not_rotated(model):
    def spare_keys(sound):
        def turn(x, *rest, **options):
            turned = sound(x, *rest, **options)
            if isinstance(turned, tuple):
                return turned[0], rest[0]
            return turned if x.shape[2] == model.config.get_text_config().num_attention_heads else x  # one at a time

        return turn

    for name, sound in list(vars(code_of(model)).items()):
        if name.startswith("apply_rotary_pos_emb"):
            yield patch.object(code_of(model), name, spare_keys(sound))


@bug("attention")
def token_does_not_see_itself(model):
    yield masking(model, lambda query, key, _: (key < query) | (key == 0))


@bug("attention", 12)
def one_heads_query_lost(model):
    mixer = nth(model, 12, "self_attn").self_attn
    yield after(
        getattr(mixer, "q_b_proj", None) or mixer.q_proj, lambda q: torch.cat([0 * q[..., :64], q[..., 64:]], -1)
    )


@bug("cache")
def mask_of_a_later_chunk_starts_at_zero(model):
    yield masking(model, lambda query, key, start: key <= (query - start if len(query) > 1 else query))


@bug("cache")
def decode_drops_the_newest_key(model):
    yield masking(model, lambda query, key, start: key <= query - int(start > 0 and len(query) == 1))


@bug("cache")
def cached_values_in_eight_bits(model):
    def change(q, k, v, mask, _):
        old, step = k.shape[2] - q.shape[2], v.abs().amax(-1, keepdim=True) / 127
        return q, k, torch.cat([((v / step).round() * step)[:, :, :old], v[:, :, old:]], 2), mask

    yield attention(model, change)


@bug("cache")
def cache_outlives_a_call(model):
    kept = hf.DynamicCache(config=model.config)
    yield patch.object(code_of(model), "DynamicCache", lambda **_: kept)


@bug("long_context")
def window_that_the_model_lacks(model):
    yield masking(model, lambda query, key, _: (key <= query) & (key > query - 300))


@bug("long_context")
def rope_table_too_short(model):
    yield positions(model, lambda ids: ids.clamp(max=699))


@bug("long_context")
def decode_reads_one_page(model):
    yield masking(model, lambda query, key, _: (key <= query) & ((key > query - 128) | (len(query) > 1)))


@contextmanager
def sound(model):
    """The twin of those engines: it is patched in the same places, and rightly."""
    with masking(model, lambda query, key, _: key <= query), positions(model, lambda ids: ids):
        yield open_runner(model).logits


def rolled(size):
    return lambda x: x.roll(size, -1)


def interleaved_rope():
    """As vLLM does with is_neox_style=False: neighbours are paired, whatever the order of the rows."""

    def turn(q, k, cos, sin, **_):
        cos, sin = (x[:, None, :, : x.shape[-1] // 2].repeat_interleave(2, -1) for x in (cos, sin))
        return [x * cos + torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2) * sin for x in (q, k)]

    return turn


# A bug in one part of one layer, by the words in which the advice must name that part.
PARTS = {
    "V and the output projection": lambda layer: after(layer.self_attn.v_proj, rolled(layer.self_attn.head_dim)),
    "the output projection": lambda layer: after(layer.self_attn.o_proj, lambda x: 0.5 * x),
    "the norms": lambda layer: after(layer.post_attention_layernorm, lambda x: 1.3 * x),
    "the feed-forward network": lambda layer: after(layer.mlp.up_proj, lambda x: 0.5 * x),
    "Q": lambda layer: after(layer.self_attn.q_proj, lambda x: 8 * x),
    "K": lambda layer: after(layer.self_attn.k_proj, rolled(layer.self_attn.head_dim)),
}


class TopTwenty(Runner):
    """An engine as a server shows it: the log-probabilities of the likeliest tokens, after each chunk."""

    can, name = Can.LOGITS | Can.LIVE | Can.TOP_K_ONLY, "a server"

    def __init__(self, model):
        self.engine = open_runner(model)

    def logits(self, chunks):
        rows = self.engine.logits(chunks)[np.cumsum(list(map(len, chunks))) - 1].log_softmax(1)
        return rows.masked_fill(rows < rows.topk(20).values[:, -1:], -torch.inf)


def applying(model):
    return [name for name in BUGS if APPLIES[name](model)]


def missed(model, source, bugs=None):
    """The bugs that do not fail at their own stage, or that are given a known fault's name."""
    names, bugs = [], bugs or applying(model)
    for name in bugs:
        start, stage = time.monotonic(), BUGS[name][0]
        with wrong(model, name) as engine:
            result = wb.check(source, engine)
        if result.stage != stage or result.faults:
            names.append(name)
        print(f"{name} ({stage}), {time.monotonic() - start:.0f} s: {result.summary}", flush=True)
    print(f"The verdict is right for {len(bugs) - len(names)} of {len(bugs)}.")
    return names


if __name__ == "__main__":
    sys.exit(bool(missed(open_checkpoint(sys.argv[1]), sys.argv[-1])))
