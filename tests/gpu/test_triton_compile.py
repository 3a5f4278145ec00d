"""The machine code for three generations of GPU, which Triton can make without one."""

import re
from functools import partial

import pytest
import torch
from triton_support import INTERPRETED, needs_triton

from workbench.kernels.gpu.planes import PACKABLE, PANEL_ROWS, Planes, lay_out
from workbench.kernels.gpu.tiles import Tiles
from workbench.kernels.quantized import FLOATS, Quant
from workbench.kernels.reference import CosSin, Decay, Matrix, Scoring

pytestmark = [needs_triton, pytest.mark.skipif(INTERPRETED, reason="TRITON_INTERPRET=1 turns the compiler off")]
SHARED_BYTES = {80: 163 << 10, 90: 227 << 10, 120: 99 << 10}  # the most that one program may have
WIDTH, FFN_WIDTH = 2304, 9216  # as in gemma-2-2b


def matrix(quant, rows, columns=WIDTH):
    return Matrix(None, Planes(torch.empty(16, dtype=torch.uint8), lay_out(quant, rows, columns)))


def down(ops, tokens, quant):
    ops.linear(torch.empty(tokens, FFN_WIDTH), matrix(quant, WIDTH, FFN_WIDTH))


def qkv(ops, tokens):
    ops.linear(torch.empty(tokens, WIDTH), matrix(Quant.Q4_K, 2048), matrix(Quant.Q4_K, 1024), matrix(Quant.Q6_K, 1024))


def gated(ops, tokens, quant=Quant.Q4_K):
    ops.gated_linear(torch.empty(tokens, WIDTH), matrix(quant, FFN_WIDTH), matrix(quant, FFN_WIDTH), "gelu")


def precisely(ops, tokens):
    gated(ops.precise(), tokens)


def logits(ops, tokens):
    ops.linear(torch.empty(tokens, WIDTH), matrix(Quant.Q6_K, 256000))


def ragged(ops, tokens):
    ops.linear(torch.empty(tokens, 172), matrix(Quant.F32, 64, 172))


def attention(ops, tokens, size=256, exact=False, sinks=False):
    q, k, v = (torch.empty(tokens, heads * size) for heads in (8, 4, 4))
    cos_sin, cache = CosSin(torch.empty(tokens, 2, size // 2), size <= 64), ops.new_cache(4, 64, size, exact=exact)
    ops.attend(
        q,
        (k, v),
        cos_sin,
        cache,
        torch.tensor([0]),
        Scoring(size, size**-0.5, 50.0, 4096, torch.empty(8) if sinks else None),
    )


def recurrence(ops, tokens):
    """In the sizes of Qwen3.5-4B."""
    ops.causal_conv(torch.empty(tokens, 8192), torch.empty(4, 8192), torch.empty(3, 8192))
    q, v, gate = torch.empty(tokens, 2048), torch.empty(tokens, 4096), torch.empty(tokens, 32)
    ops.delta_rule(q, q, v, gate, gate, Decay(gate[0], gate[0]), torch.empty(32, 128, 128))


def small_kernels(ops):
    x, weight = torch.empty(1, WIDTH), torch.empty(WIDTH)
    ops.embed(matrix(Quant.Q6_K, 256000), torch.tensor([0]))
    ops.rms_norm(x, torch.empty(256), 1e-6)
    ops.add_norm(x, x, weight, weight, 1e-6)
    ops.gate(x, x, "silu")


def case(work, *, capabilities=SHARED_BYTES, quick=False, **options):
    name = "-".join([work.__name__, *(f"{key}={getattr(value, 'name', value)}" for key, value in options.items())])
    marks = {sm: () if quick and sm == 90 else pytest.mark.kernels for sm in capabilities}
    return [pytest.param(partial(work, **options), sm, id=f"{name}-sm_{sm}", marks=marks[sm]) for sm in capabilities]


COMMON = (Quant.Q4_0, Quant.Q5_0, Quant.Q8_0, Quant.Q4_K, Quant.Q6_K, Quant.F16)  # the rest share their code
CASES = [
    case(small_kernels, quick=True),
    case(gated, tokens=1, quick=True),
    case(gated, tokens=256, quick=True),
    case(gated, tokens=256, quant=Quant.F32),
    case(precisely, tokens=256),
    case(logits, tokens=1),
    case(logits, tokens=8),
    *(case(work, tokens=tokens) for work in (qkv, ragged) for tokens in (1, 256)),
    *(case(attention, tokens=tokens, quick=True) for tokens in (1, 256)),
    case(attention, tokens=256, exact=True),
    *(case(attention, tokens=tokens, size=size, capabilities=[90]) for tokens in (1, 256) for size in (8, 64, 128)),
    *(case(attention, tokens=tokens, size=512) for tokens in (1, 256)),
    *(case(attention, tokens=tokens, size=64, sinks=True, capabilities=[90]) for tokens in (1, 256)),
    case(recurrence, tokens=256),
    *(
        case(down, tokens=tokens, quant=quant, capabilities=SHARED_BYTES if quant in COMMON else [90])
        for quant in sorted(PACKABLE - FLOATS | {Quant.F16, Quant.BF16})
        for tokens in (1, 256)
    ),
]


@pytest.mark.parametrize(("quant", "most"), [(Quant.Q4_K, 4.0), (Quant.Q6_K, 4.8)])
def test_decoding_takes_few_instructions_for_each_weight(quant, most):
    """With a scale decoded for every 8 weights, they take 4.9 and 5.2."""
    from triton_compiler import compile_launches

    from workbench.kernels.gpu.backend import TritonBackend

    ops, wide = TritonBackend(torch.device("cpu"), 1, Tiles()), matrix(quant, 32768, 8192)
    (binary,) = compile_launches(lambda: ops.linear(torch.empty(1, 8192), wide), 90)
    instructions = len(re.findall(r"/\*[0-9a-f]{4}\*/", max(binary.loops(), key=len)))
    assert instructions / (PANEL_ROWS * wide.packed.layout.group) < most


@pytest.mark.parametrize(("work", "capability"), [param for params in CASES for param in params])
def test_machine_code(work, capability):
    from triton_compiler import compile_launches

    from workbench.kernels.gpu.backend import TritonBackend

    binaries = compile_launches(partial(work, TritonBackend(torch.device("cpu"), 1, Tiles())), capability)
    assert binaries
    for binary in binaries:
        loads = binary.loads()
        assert binary.stack_bytes == 0, f"{binary.name} spills registers"
        assert binary.shared_bytes <= SHARED_BYTES[capability], binary.name
        if binary.name in ("matvec_kernel", "matmul_kernel", "embed_kernel"):
            assert not re.search(r"\b(FMUL|FFMA)\S*\.FTZ", binary.sass), (
                "codes are subnormal, and would be flushed to 0"
            )
        if capability >= 90:
            assert "ACQBULK" in binary.sass, f"{binary.name} does not wait for the kernel ahead"
            assert not re.search(r"\b(LDG|STG)", binary.before_first_wait()), (
                f"{binary.name} races with the kernel ahead"
            )
        if binary.name in ("matvec_kernel", "matmul_kernel"):
            assert min(loads) >= 4, "even the scales of four rows come as one word"
        tiny_heads = work.keywords.get("size") == 8  # a whole tile of keys is then less than 16 bytes a thread
        if binary.name in ("matvec_kernel", "matmul_kernel", "decode_kernel") and not tiny_heads:
            assert 16 * loads.count(16) >= 0.5 * sum(loads), f"{binary.name} loads narrowly: {loads}"
        if binary.name == "matvec_kernel":
            assert binary.registers <= Tiles().matvec_registers, "many warps must fit on a processor, to hide latency"
            assert not any("BAR." in loop for loop in binary.loops()), "threads wait for each other at each step"
        if binary.name in ("matmul_kernel", "prefill_kernel"):
            assert "MMA" in binary.sass, f"{binary.name} leaves the tensor cores idle"
