"""Each kernel against the `gguf` package's dequantizer or the reference back end, on a GPU or under the interpreter."""

import gguf
import numpy as np
import pytest
import torch
from triton_samples import HALVES, random_blocks
from triton_support import DEVICE, DOT_TOLERANCE, runs_kernels, worst_error

from workbench.kernels.gpu import planes
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.quantized import FLOATS, Quant, QuantizedTensor
from workbench.kernels.reference import Backend, CosSin, Decay, KVCache, Scoring

pytestmark = runs_kernels
QUANTS = pytest.mark.parametrize("quant", sorted(planes.PACKABLE), ids=lambda quant: quant.name)
PRODUCTS = pytest.mark.parametrize("tokens", [1, 5], ids=["matvec", "matmul"])
UNTUNED = Quant.TQ2_0
REFERENCE = Backend(torch.device("cpu"), 1)


def backend(**tiles):
    """The tiles are a GPU's, under the interpreter too."""
    from workbench.kernels.gpu.backend import TritonBackend

    return TritonBackend(DEVICE, 1, Tiles(**tiles))


@pytest.fixture
def ops():
    torch.manual_seed(0)
    return backend()


def awkward_columns(quant):
    """A length that leaves a tile partly filled, if the type's blocks allow."""
    return {1: 172, 32: 288, 64: 320, 256: 512}[gguf.GGML_QUANT_SIZES[quant][0]]


def oracle(blocks):
    return torch.from_numpy(gguf.dequantize(blocks.data, blocks.quant).astype(np.float64))


def tolerance(tokens, *quants):
    return DOT_TOLERANCE if tokens > 4 and not set(quants) <= FLOATS else 2e-5


def check_linear(ops, x, *matrices):
    outs = ops.linear(x.to(DEVICE), *map(ops.matrix, matrices))
    for out, blocks in zip(outs, matrices, strict=True):
        assert worst_error(out, x.double() @ oracle(blocks).T) < tolerance(len(x), blocks.quant)


@QUANTS
def test_embedding_rows_are_the_dequantized_rows(ops, quant):
    table, ids = random_blocks(quant, 11, awkward_columns(quant)), torch.tensor([10, 0, 5, 10, 3])
    assert worst_error(ops.embed(ops.matrix(table), ids.to(DEVICE)), oracle(table)[ids]) < 1e-6


@pytest.mark.parametrize(("quant", "columns"), [(Quant.Q4_0, 1152), (Quant.F16, 3), (UNTUNED, 256)])
def test_embedding_of_long_short_and_untuned_rows(ops, quant, columns):
    table, ids = random_blocks(quant, 5, columns), torch.tensor([4, 1])
    assert worst_error(ops.embed(ops.matrix(table), ids.to(DEVICE)), oracle(table)[ids]) < 1e-6


@QUANTS
@PRODUCTS
def test_product_matches_the_dense_one(ops, quant, tokens):
    columns = awkward_columns(quant)
    check_linear(ops, torch.randn(tokens, columns), random_blocks(quant, 7, columns))


@pytest.mark.parametrize(
    ("quant", "tokens", "rows", "columns"),
    [
        (Quant.Q4_K, 1, 3, 2304),  # several warps, and a last step that is partly empty
        (Quant.Q8_0, 4, 5, 32),
        (Quant.F32, 2, 3, 13),  # rows of x that are not aligned
        (Quant.BF16, 17, 1, 13),
        (Quant.Q5_0, 65, 67, 96),  # several tiles each way
    ],
)
def test_product_of_awkward_sizes(ops, quant, tokens, rows, columns):
    check_linear(ops, torch.randn(tokens, columns), random_blocks(quant, rows, columns))


@PRODUCTS
@pytest.mark.parametrize("middle", [Quant.Q5_0, UNTUNED], ids=["fused", "one untuned"])
def test_q_k_and_v_may_differ_in_type_and_size(ops, tokens, middle):
    sizes = {Quant.Q4_K: 9, middle: 2, Quant.Q6_K: 5}
    check_linear(ops, torch.randn(tokens, 256), *(random_blocks(quant, rows, 256) for quant, rows in sizes.items()))


@PRODUCTS
@pytest.mark.parametrize(
    ("activation", "up_quant"),
    [("gelu", Quant.Q4_K), ("silu", Quant.Q8_0), ("clamped_swiglu", Quant.MXFP4), ("gelu", UNTUNED)],
)
def test_gated_product(ops, tokens, activation, up_quant):
    x, gate, up = torch.randn(tokens, 256), random_blocks(Quant.Q4_K, 6, 256), random_blocks(up_quant, 6, 256, seed=1)
    expected = REFERENCE.gate(x.double() @ oracle(gate).T, x.double() @ oracle(up).T, activation)
    out = ops.gated_linear(x.to(DEVICE), ops.matrix(gate), ops.matrix(up), activation)
    assert worst_error(out, expected) < 3 * tolerance(tokens, gate.quant)


@PRODUCTS
def test_activations_may_exceed_float16(ops, tokens):
    check_linear(ops, 1e7 * torch.randn(tokens, 64), random_blocks(Quant.Q4_0, 4, 64))


@PRODUCTS
@pytest.mark.parametrize("quant", [Quant.Q4_0, Quant.Q6_K, Quant.F16], ids=lambda quant: quant.name)
def test_a_nan_weight_spoils_its_own_row_only(ops, tokens, quant):
    blocks = random_blocks(quant, 6, 256)
    blocks.data.view(np.float16)[2, HALVES.get(quant, [0])[0] // 2] = np.nan
    (out,) = ops.linear(torch.randn(tokens, 256, device=DEVICE), ops.matrix(blocks))
    assert out.isnan().tolist() == [[row == 2 for row in range(6)]] * tokens


@pytest.mark.parametrize("quant", [Quant.MXFP4, Quant.Q6_K], ids=lambda quant: quant.name)
def test_each_token_may_choose_its_own_expert(ops, quant):
    blocks, x, chosen = random_blocks(quant, 3 * 8, 256), torch.randn(5, 256), torch.tensor([2, 0, 2, 1, 0])
    choose = ops.chooser(QuantizedTensor(quant, (3, 8, 256), blocks.data))
    (out,) = ops.linear(x.to(DEVICE), choose(chosen.to(DEVICE)))
    assert worst_error(out, torch.einsum("trc,tc->tr", oracle(blocks).view(3, 8, 256)[chosen], x.double())) < 2e-5


def test_mxfp4_scales_beyond_the_range_of_float16(ops):
    table = random_blocks(Quant.MXFP4, 6, 32)
    table.data[:, 0] = [0, 1, 2, 60, 128, 200]
    assert torch.equal(ops.embed(ops.matrix(table), torch.arange(6, device=DEVICE)).cpu().double(), oracle(table))


def test_packing_in_slices_changes_nothing(monkeypatch):
    blocks = random_blocks(Quant.Q5_K, 19, 256)
    whole = planes.repack(blocks, DEVICE)
    monkeypatch.setattr(planes, "PACK_WEIGHTS", 8 * 256)
    assert torch.equal(planes.repack(blocks, DEVICE).data, whole.data)


def test_packing_releases_every_mapped_row(monkeypatch):
    released = []
    monkeypatch.setattr(QuantizedTensor, "release", lambda part: released.append(part.rows))
    planes.repack(random_blocks(Quant.Q4_0, 19, 32), DEVICE)
    assert sum(released) == 19


def test_rows_beyond_two_gigabytes(ops):
    """Only the last panel is ever touched, so the rest costs no memory on a CPU."""
    last = random_blocks(Quant.F32, 4, 2304)
    layout = planes.lay_out(Quant.F32, 256000, 2304)
    data = torch.empty(64000, layout.panel_bytes, dtype=torch.uint8, device=DEVICE)
    data[-1:] = planes.repack(last, DEVICE).data
    table = ops.matrix(last)._replace(packed=planes.Planes(data, layout))
    assert worst_error(ops.embed(table, torch.tensor([255999], device=DEVICE)), oracle(last)[3:]) == 0


@pytest.mark.parametrize("activation", ["gelu", "silu", "clamped_swiglu"])
def test_gate(ops, activation):
    gate, up = 3 * torch.randn(2, 7, 172)
    gate[0, :4] = torch.tensor([-1e6, -100, 100, 1e6])
    out = ops.gate(gate.to(DEVICE), up.to(DEVICE), activation)
    torch.testing.assert_close(out.cpu(), REFERENCE.gate(gate, up, activation), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(("features", "width"), [(172, 172), (2304, 2304), (24, 8)])
def test_rms_norm(ops, features, width):
    x, weight = torch.randn(5, features) * torch.logspace(-4, 6, 5)[:, None], torch.randn(width)
    out = ops.rms_norm(x.to(DEVICE), weight.to(DEVICE), 1e-6)
    assert worst_error(out, REFERENCE.rms_norm(x, weight, 1e-6)) < 1e-5


@pytest.mark.parametrize("post_norm", [False, True])
def test_add_norm(ops, post_norm):
    inputs = [*torch.randn(2, 5, 172), torch.randn(172) if post_norm else None, torch.randn(172)]
    outs = ops.add_norm(*(x if x is None else x.to(DEVICE) for x in inputs), 1e-6)
    for out, expected in zip(outs, REFERENCE.add_norm(*inputs, 1e-6), strict=True):
        assert worst_error(out, expected) < 1e-5


def attend_in_steps(
    ops, scoring, steps, *, heads=2, kv_heads=1, slots=64, pairs=0, interleaved=False, exact=True, size=1, shared=False
):
    """Feeds the same tokens, of about this `size`, to both back ends. Returns the worst error of any step."""
    cache = ops.new_cache(kv_heads, slots, scoring.head_dim, exact=exact)
    plain = REFERENCE.new_cache(kv_heads, slots, scoring.head_dim, exact=True)
    cache.keys.fill_(torch.nan)  # a slot that is not written must not be read
    cache.values.fill_(torch.nan)
    on_device = scoring if scoring.sinks is None else scoring._replace(sinks=scoring.sinks.to(DEVICE))
    errors, start = [], torch.tensor([0])
    for tokens in steps:
        q, k, v = (size * torch.randn(tokens, count * scoring.head_dim) for count in (heads, kv_heads, kv_heads))
        angles = 6 * torch.rand(tokens, pairs)
        cos_sin = CosSin(torch.stack([angles.cos(), angles.sin()], 1), interleaved) if pairs else None
        expected = REFERENCE.attend(q, (k, v), cos_sin, plain, start, scoring)
        cos_sin = cos_sin and CosSin(cos_sin.table.to(DEVICE), interleaved)
        out = ops.attend(q.to(DEVICE), (k.to(DEVICE), v.to(DEVICE)), cos_sin, cache, start.to(DEVICE), on_device)
        if shared:
            out = ops.attend(q.to(DEVICE), None, cos_sin, cache, start.to(DEVICE), on_device)
        errors.append(worst_error(out, expected))
        start = start + tokens
    return np.max(errors)


@pytest.mark.parametrize("head_dim", [8, 32, 64, 80, 128, 256, 512])
def test_attention_at_every_head_size(head_dim):
    scoring = Scoring(head_dim, head_dim**-0.5, None, None)
    assert attend_in_steps(backend(splits=2), scoring, [3, 1], pairs=head_dim // 2) < 1e-4


@pytest.mark.parametrize(("pairs", "interleaved"), [(0, False), (8, True), (3, True), (3, False)])
def test_attention_with_every_kind_of_rope(pairs, interleaved):
    scoring = Scoring(16, 0.25, None, None)
    assert attend_in_steps(backend(splits=2), scoring, [5, 1], pairs=pairs, interleaved=interleaved) < 1e-4


@pytest.mark.parametrize("window", [1, 7, 40])
def test_attention_in_a_window_as_the_cache_wraps(window):
    scoring = Scoring(8, 1.0, 2.0, window)
    assert attend_in_steps(backend(splits=2), scoring, [24, 24, 1, 24, 1], heads=1, pairs=4) < 1e-4


def test_attention_with_groups_that_straddle_tiles():
    assert attend_in_steps(backend(splits=2), Scoring(8, 0.4, 50.0, None), [7, 1], heads=6, kv_heads=2) < 1e-4


@pytest.mark.parametrize("splits", [2, 32], ids=["several tiles a split", "empty splits"])
def test_decoding_merges_its_splits(splits):
    assert attend_in_steps(backend(splits=splits), Scoring(8, 2.0, None, None), [70, 1], heads=1, slots=96) < 1e-4


def test_the_16_bit_cache_holds_values_beyond_float16():
    scoring = Scoring(32, 1e-13, None, None)
    assert attend_in_steps(backend(splits=2), scoring, [9, 1], pairs=16, exact=False, size=1e6) < 4e-2


@pytest.mark.parametrize("tokens", [1, 3], ids=["decode", "prefill"])
def test_a_nan_key_gives_nan(tokens):
    ops, (q, k, v) = backend(splits=2), torch.randn(3, tokens, 8, device=DEVICE)
    k[0, 0] = torch.nan
    cache, start = ops.new_cache(1, 32, 8, exact=False), torch.tensor([0], device=DEVICE)
    assert ops.attend(q, (k, v), None, cache, start, Scoring(8, 1.0, 50.0, None)).isnan().all()


def test_attention_with_sinks():
    scoring = Scoring(8, 0.4, None, 5, torch.tensor([-2.0, 0.5, 3.0, 9.0]))
    assert attend_in_steps(backend(splits=2), scoring, [7, 1], heads=4, kv_heads=2) < 1e-4


def test_attention_to_another_layers_keys():
    assert attend_in_steps(backend(splits=2), Scoring(8, 0.4, None, None), [5, 1], pairs=4, shared=True) < 1e-4


def test_sequences_that_decode_together_keep_their_own_caches_and_positions():
    ops, scoring, lengths = backend(splits=8), Scoring(8, 0.4, 50.0, 20), [0, 45, 9]
    (q, k, v), angles, positions = torch.randn(3, 3, 16), 6 * torch.rand(3, 4), torch.tensor(lengths)
    table = torch.stack([angles.cos(), angles.sin()], 1)
    plain = [KVCache(*torch.randn(2, 2, slots, 8)) for slots in (64, 32, 96)]
    ours = [KVCache(*(x.to(DEVICE, copy=True) for x in (cache.keys, cache.values))) for cache in plain]

    def attend(ops, caches):
        *inputs, own_table, own_positions = (x.to(ops.device) for x in (q, k, v, table, positions))
        runs = [(cache, slice(i, i + 1)) for i, cache in enumerate(caches)]
        return ops.attend_many(inputs[0], inputs[1:], CosSin(own_table, False), runs, own_positions, scoring)

    assert worst_error(attend(ops, ours), attend(REFERENCE, plain)) < 1e-4
    for found, expected in zip(ours, plain, strict=True):
        assert max(worst_error(found.keys, expected.keys), worst_error(found.values, expected.values)) < 1e-5


@pytest.mark.parametrize(("taps", "features"), [(4, 80), (2, 21)])
def test_causal_conv(ops, taps, features):
    weight, history = torch.randn(taps, features), torch.randn(taps - 1, features)
    ours = history.to(DEVICE, copy=True)
    for x in torch.randn(22, features).split([1, 19, 2]):
        out = ops.causal_conv(x.to(DEVICE), weight.to(DEVICE), ours)
        assert worst_error(out, REFERENCE.causal_conv(x, weight, history)) < 1e-5
        assert torch.equal(ours.cpu(), history)


@pytest.mark.parametrize(("key_heads", "heads", "key_dim", "value_dim"), [(1, 1, 128, 16), (2, 4, 5, 3)])
def test_delta_rule(ops, key_heads, heads, key_dim, value_dim):
    state, decay = torch.randn(heads, key_dim, value_dim), Decay(-9 * torch.rand(heads), torch.randn(heads) - 5)
    ours = state.to(DEVICE, copy=True)
    for tokens in 4, 1:
        q, k = torch.randn(2, tokens, key_heads * key_dim) / key_dim**0.5
        inputs = q, k, torch.randn(tokens, heads * value_dim), *(3 * torch.randn(2, tokens, heads))
        out = ops.delta_rule(*(x.to(DEVICE) for x in inputs), Decay(*(x.to(DEVICE) for x in decay)), ours)
        assert worst_error(out, REFERENCE.delta_rule(*inputs, decay, state)) < 1e-4
        assert worst_error(ours, state) < 1e-4
