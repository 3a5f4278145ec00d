"""Each instruction set that this processor has, against the `gguf` package's dequantizer and plain PyTorch."""

import gguf
import numpy as np
import pytest
import torch
from support import random_blocks

from workbench.kernels.cpu import _native
from workbench.kernels.cpu.backend import CpuBackend
from workbench.kernels.quantized import DECODABLE, FLOATS, Quant, QuantizedTensor
from workbench.kernels.reference import Backend, CosSin, Decay, Scoring

CPU = torch.device("cpu")
REFERENCE = Backend(CPU, 1)
TUNED = pytest.mark.parametrize("quant", sorted(CpuBackend.tuned), ids=lambda quant: quant.name)


@pytest.fixture(params=_native.INSTRUCTION_SETS)
def ops(request):
    torch.manual_seed(0)
    return CpuBackend(CPU, 2, request.param)


def dense(blocks):
    return torch.from_numpy(gguf.dequantize(blocks.data, blocks.quant).astype(np.float64))


def worst(found, expected):
    return float((found - expected).abs().max() / expected.std())


def whole_numbers(tokens, columns):
    """Activations that 8 bits hold exactly, so that nothing hides behind their rounding."""
    x = torch.randint(-127, 128, (tokens, columns)).float()
    x[:, ::32] = 127
    return x


@TUNED
@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (33, 1), (33, 2), (70, 3), (130, 9), (40, 261)])
def test_product_is_exact_on_whole_numbers(ops, quant, rows, tokens):
    blocks = random_blocks(quant, rows, 768)
    x = whole_numbers(tokens, 768)
    expected = x.double() @ dense(blocks).T
    (found,) = ops.linear(x, ops.matrix(blocks))
    assert (found - expected).abs().max() < 1e-5 * (x.abs().double() @ dense(blocks).abs().T).max()


@TUNED
@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.parametrize("byte", [0x00, 0x7F, 0x80, 0xFF])
def test_extreme_values_do_not_overflow(ops, quant, tokens, byte):
    blocks = random_blocks(quant, 8, 256)
    if quant not in FLOATS:  # every byte that can be set without making a scale infinite
        for column in range(gguf.GGML_QUANT_SIZES[quant][1]):
            before = blocks.data[:, column].copy()
            blocks.data[:, column] = byte
            if (
                not 0.01 < np.abs(np.nan_to_num(blocks.values())[:, :32]).max(1).min() < 1e3
                or not np.isfinite(blocks.values()).all()
            ):
                blocks.data[:, column] = before
    x = torch.full((tokens, 256), -127.0)
    (found,) = ops.linear(x, ops.matrix(blocks))
    assert (found - x.double() @ dense(blocks).T).abs().max() < 1e-5 * 127 * dense(blocks).abs().sum(1).max()


@TUNED
def test_rounding_of_real_activations_is_small(ops, quant):
    blocks, x = random_blocks(quant, 64, 512), torch.randn(5, 512) * torch.logspace(-3, 3, 5)[:, None]
    expected = x.double() @ dense(blocks).T
    for backend, tolerance in (ops, 0.04), (ops.precise(), 3e-6), (ops.sparing().precise(), 3e-6):
        (found,) = backend.linear(x, backend.matrix(blocks))
        assert max(map(worst, found, expected)) < tolerance


@TUNED
@pytest.mark.parametrize(("rows", "tokens"), [(1, 1), (70, 5), (40, 261)])
def test_a_precise_product_is_as_exact_as_float32(ops, quant, rows, tokens):
    blocks, x = random_blocks(quant, rows, 768), torch.randn(tokens, 768)
    (found,) = ops.precise().linear(x, ops.matrix(blocks))
    assert (found - x.double() @ dense(blocks).T).abs().max() < 2e-7 * (x.abs().double() @ dense(blocks).abs().T).max()


def test_a_sparing_twin_multiplies_by_slices_and_keeps_none(ops, monkeypatch):
    monkeypatch.setattr("workbench.kernels.cpu.backend.PACK_BYTES", 1000)
    blocks, x, twin = random_blocks(Quant.Q4_K, 100, 256), whole_numbers(3, 256), ops.sparing()
    assert worst(twin.linear(x, twin.matrix(blocks))[0], x.double() @ dense(blocks).T) < 1e-4
    assert not twin._packed
    assert ops.matrix(blocks).packed is twin.matrix(blocks).packed


@pytest.mark.parametrize("quant", [Quant.Q4_K, Quant.MXFP4, Quant.IQ2_XS, Quant.F16])
@pytest.mark.parametrize("chosen", [[3], [4, 0, 2], [1, 4, 1, 0, 1, 1, 4, 1, 1]])
def test_each_token_meets_the_expert_that_it_chose(ops, quant, chosen):
    blocks, x, experts = random_blocks(quant, 5 * 37, 256), whole_numbers(len(chosen), 256), torch.tensor(chosen)
    stack = QuantizedTensor(quant, (5, 37, 256), blocks.data)
    expected = torch.einsum("trc,tc->tr", dense(blocks).view(stack.shape)[experts], x.double())
    for backend in ops, ops.precise():
        matrix = backend.chooser(stack)(experts)
        assert all(worst(found, expected) < 1e-4 for found in backend.linear(x, matrix, matrix))
        assert worst(backend.linear(x[:1], backend.matrix(stack.matrices[chosen[0]]))[0], expected[:1]) < 1e-4
    with pytest.raises(ValueError, match="no such expert"):
        ops.linear(x, ops.chooser(stack)(experts + 5))


@pytest.mark.parametrize(
    ("quant", "columns"), [(Quant.F32, 172), (Quant.F16, 7), (Quant.Q4_0, 32), (Quant.Q8_0, 576), (Quant.Q5_0, 1152)]
)
@pytest.mark.parametrize("tokens", [1, 7])
def test_awkward_row_lengths(ops, quant, columns, tokens):
    blocks, x = random_blocks(quant, 19, columns), whole_numbers(tokens, columns)
    assert worst(ops.linear(x, ops.matrix(blocks))[0], x.double() @ dense(blocks).T) < 1e-4


@pytest.mark.parametrize("quant", sorted(DECODABLE - {Quant.Q1_0}), ids=lambda quant: quant.name)  # gguf has no Q1_0
@pytest.mark.parametrize("tokens", [1, 4])
def test_every_type_in_a_mixed_product_and_a_lookup(ops, quant, tokens):
    parts = [random_blocks(kind, rows, 256) for kind, rows in [(Quant.Q4_K, 40), (quant, 37), (Quant.Q8_0, 8)]]
    x, ids = whole_numbers(tokens, 256), torch.tensor([36, 0, 17])
    for found, blocks in zip(ops.linear(x, *map(ops.matrix, parts)), parts, strict=True):
        assert worst(found, x.double() @ dense(blocks).T) < 1e-4
    assert worst(ops.embed(ops.matrix(parts[1]), ids), dense(parts[1])[ids]) < 1e-5
    assert worst(ops.floats(parts[1]), dense(parts[1])) < 1e-6


@pytest.mark.parametrize("quant", [Quant.Q8_0, Quant.Q4_K])
@pytest.mark.parametrize("tokens", [1, 3])
def test_nan_comes_through(ops, quant, tokens):
    x = torch.randn(tokens, 256)
    x[0, 5] = torch.nan
    (found,) = ops.linear(x, ops.matrix(random_blocks(quant, 8, 256)))
    assert found[0].isnan().all() and found[1:].isfinite().all()


@pytest.mark.parametrize("activation", ["gelu", "silu", "clamped_swiglu"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_gated_product(ops, activation, tokens):
    gate, up = (QuantizedTensor.of(np.random.default_rng(seed).normal(0, 1, (45, 20))) for seed in (0, 1))
    x = torch.randn(tokens, 20) * 3
    expected = REFERENCE.gated_linear(x, REFERENCE.matrix(gate), REFERENCE.matrix(up), activation)
    assert worst(ops.gated_linear(x, ops.matrix(gate), ops.matrix(up), activation), expected) < 1e-5


def test_norms(ops):
    x, branch, weight, post = torch.randn(3, 172) * 1e5, torch.randn(3, 172), torch.randn(172), torch.randn(172)
    assert worst(ops.rms_norm(x, weight, 1e-6), torch.rms_norm(x, [172], weight, 1e-6)) < 1e-5
    total, normed = ops.add_norm(x, branch, post, weight, 1e-6)
    assert worst(total, x + torch.rms_norm(branch, [172], post, 1e-6)) < 1e-5
    assert worst(normed, torch.rms_norm(total, [172], weight, 1e-6)) < 1e-5


@pytest.mark.parametrize(("heads", "kv_heads", "size"), [(4, 4, 8), (9, 3, 64), (8, 4, 256), (4, 1, 40), (10, 2, 32)])
@pytest.mark.parametrize(
    ("window", "softcap", "exact", "sinks"),
    [(None, None, True, True), (20, 5.0, True, False), (20, None, False, False)],
)
def test_attention_through_a_ring(ops, heads, kv_heads, size, window, softcap, exact, sinks):
    scoring, start = Scoring(size, size**-0.5, softcap, window, 3 * torch.randn(heads) if sinks else None), 0
    caches = [backend.new_cache(kv_heads, 64 if window else 128, size, exact=exact) for backend in (ops, REFERENCE)]
    for tokens in 37, 1, 30, 1, 2, 41:
        q, k, v = (torch.randn(tokens, count * size) for count in (heads, kv_heads, kv_heads))
        angles = torch.rand(tokens, size // 2) * 6
        cos_sin = CosSin(torch.stack([angles.cos(), angles.sin()], 1), interleaved=heads == 9)
        found, expected = (
            backend.attend(q.clone(), (k.clone(), v), cos_sin, cache, torch.tensor([start]), scoring)
            for backend, cache in zip((ops, REFERENCE), caches, strict=True)
        )
        assert worst(found, expected) < (1e-4 if exact else 2e-2)
        assert torch.equal(ops.attend(q, None, cos_sin, caches[0], torch.tensor([start]), scoring), found)
        start += tokens


def test_sequences_attend_together_as_each_does_alone(ops):
    scoring, lengths = Scoring(40, 0.2, None, 20), [3, 1, 21, 1]
    rows = [slice(end - length, end) for end, length in zip(np.cumsum(lengths).tolist(), lengths, strict=True)]
    caches = {each: [each.new_cache(2, 32 * n, 40, exact=True) for n in (1, 3, 2, 1)] for each in (ops, REFERENCE)}
    for turn in range(3):
        q, k, v = (torch.randn(sum(lengths), heads * 40) for heads in (6, 2, 2))
        positions = torch.cat([torch.arange(turn * length, (turn + 1) * length) for length in lengths])
        found, expected = (
            each.attend_many(q, (k, v), None, list(zip(own, rows, strict=True)), positions, scoring)
            for each, own in caches.items()
        )
        assert worst(found, expected) < 1e-4


@pytest.mark.parametrize(("taps", "features"), [(4, 128), (2, 21), (1, 3)])
def test_causal_conv_in_pieces_is_pytorchs_in_one(ops, taps, features):
    x, weight = torch.randn(12, features), torch.randn(taps, features)
    expected = torch.conv1d(x.T, weight.T[:, None], padding=taps - 1, groups=features).T[:12]
    for backend in ops, REFERENCE:
        history = torch.zeros(taps - 1, features)
        found = torch.cat([backend.causal_conv(part, weight, history) for part in x.split([1, 2, 8, 1])])
        assert worst(found, torch.nn.functional.silu(expected)) < 1e-5


@pytest.mark.parametrize(
    ("key_heads", "heads", "key_dim", "value_dim"), [(2, 4, 128, 128), (1, 3, 5, 77), (2, 2, 16, 3)]
)
def test_delta_rule_in_pieces_is_transformers_in_one(ops, key_heads, heads, key_dim, value_dim):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    q, k = torch.nn.functional.normalize(torch.randn(2, 20, key_heads, key_dim), dim=-1)
    v, (alpha, beta) = torch.randn(20, heads, value_dim), 2 * torch.randn(2, 20, heads)
    decay = Decay(-torch.rand(heads), torch.randn(heads))
    tiled = [x.repeat(1, heads // key_heads, 1)[None] for x in (q, k)]
    gates = decay.rate * torch.nn.functional.softplus(alpha + decay.bias), beta.sigmoid()
    expected = torch_chunk_gated_delta_rule(*tiled, v[None], *(x[None] for x in gates))[0].view(20, -1)
    for backend in ops, REFERENCE:
        state = torch.zeros(heads, key_dim, value_dim)
        pieces = zip(*(x.flatten(1).split([1, 11, 1, 7]) for x in (q, k, v, alpha, beta)), strict=True)
        assert worst(torch.cat([backend.delta_rule(*piece, decay, state) for piece in pieces]), expected) < 1e-4


def test_wrong_shapes_are_refused(ops):
    matrix = ops.matrix(random_blocks(Quant.Q4_0, 8, 64))
    with pytest.raises(ValueError, match="do not fit"):
        ops.linear(torch.zeros(2, 32), matrix)
    with pytest.raises(ValueError, match="out of range"):
        ops.embed(matrix, torch.tensor([8]))
    q, cache = torch.zeros(2, 8), ops.new_cache(1, 32, 8, exact=True)
    with pytest.raises(ValueError, match="too short"):
        ops.attend(q, (q, q), None, cache, torch.tensor([31]), Scoring(8, 1.0, None, None))


def test_mxfp4_at_every_exponent(ops):
    data = np.random.default_rng(0).integers(0, 256, (250, 17), np.uint8)
    data[:, 0] = np.arange(250)  # beyond these, a weight is more than float32 can hold
    tensor = QuantizedTensor(Quant.MXFP4, (250, 32), data)
    assert torch.equal(ops.embed(ops.matrix(tensor), torch.arange(250)).double(), dense(tensor))
