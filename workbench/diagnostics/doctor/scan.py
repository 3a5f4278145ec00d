"""One streaming pass over every tensor's values."""

import math
from collections.abc import Iterator

import numpy as np

from workbench.diagnostics.doctor.result import Finding
from workbench.display.document import some
from workbench.kernels.quantized import FLOATS, QuantizedTensor
from workbench.kernels.select import dequantized

TOKEN_TABLES = ("token_embd.weight", "per_layer_token_embd.weight", "output.weight")
# How many times the typical peak a value must be to count as wild with no run of the model. Norms and biases range
# far more widely than matrices do.
WILD_IN_MATRIX, WILD_IN_VECTOR = 2e3, 1e5
HOLE_IN_FLOATS, HOLE_IN_BLOCKS = 128, 512  # values in a row that are zero, beyond what rounding would leave
FEW_ROWS = 4  # fewer dead ones together are not worth a note
# Shares of a matrix or an expert. A longer stretch of empty bytes is a hole, wherever it starts. A run uses few of the
# tokens, so it would not show the harm of a hole among them.
MOST_DEAD, MOST_DEAD_TOKENS = 0.5, 0.05
DEAD_ROWS = "Training leaves such rows."
DOWNLOAD_PIECE = 1 << 18  # values; an encoder has constants of any value, but no empty tensor as large as this


class Scan:
    def __init__(self, name: str, tensor: QuantizedTensor) -> None:
        self.name, self.tensor, self.group = name, tensor, math.gcd(tensor.columns, 32)
        peaks = []
        for part in tensor.slices():
            peaks.append(dequantized(part).abs().view(part.rows, -1, self.group).amax(-1).numpy())
            part.release()
        self.peaks = np.concatenate(peaks)  # [rows, groups]: the largest magnitude in each group; NaN if one is NaN
        sample = self.peaks.ravel()[:: 1 + self.peaks.size // 100_000]
        sample = sample[(sample > 0) & np.isfinite(sample)]
        self.typical_peak = float(np.median(sample)) if len(sample) else math.inf

    def where(self, rows: np.ndarray) -> str:
        if len(self.tensor.shape) == 1:
            return ""
        if len(self.tensor.shape) == 3 and "exps" in self.name:
            return f" in expert {some([str(expert) for expert in np.unique(rows // self.tensor.shape[1])])}"
        return f" in row {rows[0]:,}" if rows[0] == rows[-1] else f" between rows {rows[0]:,} and {rows[-1]:,}"

    def wild(self, limit: float) -> str:
        where, peak = self.where(np.flatnonzero((self.peaks > limit).any(1))), self.peaks.max()
        return f"Wild values{where} reach {peak:.3g}, where the typical block peaks at {self.typical_peak:.3g}."


def check_zeros(found: Scan, spare_rows: np.ndarray) -> Iterator[Finding]:
    """Training leaves whole rows dead. A download breaks off anywhere, and leaves bytes that are zero."""
    if found.name.endswith(".bias"):
        return
    if (zero := found.peaks == 0).all():
        yield Finding("error", found.name, "Every value is zero.")
        return
    if found.name in TOKEN_TABLES:
        zero[spare_rows[spare_rows < len(zero)]] = False
    starts, stops = np.flatnonzero(np.diff(zero.ravel(), prepend=False, append=False)).reshape(-1, 2).T
    tensor, per_row, lengths = found.tensor, zero.shape[1], (stops - starts) * found.group
    first, end = starts // per_row, -(-stops // per_row)
    dead = (starts % per_row == 0) & (stops % per_row == 0)
    most = (MOST_DEAD_TOKENS if found.name in TOKEN_TABLES else MOST_DEAD) * math.prod(tensor.shape[-2:-1])
    for vast in np.flatnonzero(dead & (end - first >= max(FEW_ROWS, most))):
        dead[vast] = tensor.read()[first[vast] : end[vast]].any()
    long = lengths >= (HOLE_IN_FLOATS if tensor.quant in FLOATS else HOLE_IN_BLOCKS)
    if (holes := long & ~dead).any():
        where = found.where(np.r_[first[holes], end[holes] - 1])
        message = f"A stretch of {lengths[holes].sum():,} values{where} is zero, as an unfinished download leaves it."
        yield Finding("error", found.name, message)
    elif (runs := long & (end - first >= FEW_ROWS)).any():
        where = found.where(np.r_[first[runs], end[runs] - 1])
        yield Finding("note", found.name, f"{(end - first)[runs].sum():,} whole rows{where} are zero. {DEAD_ROWS}")


def check_values(found: Scan, spare_rows: np.ndarray) -> Iterator[Finding]:
    """`spare_rows` are the tokens that text never becomes. Their rows of the embedding may well be zero."""
    if not (finite := np.isfinite(found.peaks)).all():
        where = found.where(np.flatnonzero(~finite.all(1)))
        kind = "NaN" if np.isnan(found.peaks).any() else "infinite"
        yield Finding("error", found.name, f"Values or block scales{where} are {kind}, in {(~finite).sum():,} places.")
        return
    yield from check_zeros(found, spare_rows)
    limit = found.typical_peak * (WILD_IN_MATRIX if len(found.tensor.shape) > 1 else WILD_IN_VECTOR)
    if found.peaks.max() > limit and not (found.name.startswith("rope_") or found.name.endswith(".ssm_a")):
        yield Finding("error", found.name, found.wild(limit))


def check_unused(found: Scan) -> Iterator[Finding]:
    """What the model does not use cannot harm it, though it may still show that the download is unfinished."""
    unfinished = (found.peaks == 0).sum() * found.group >= DOWNLOAD_PIECE
    holes = [each for each in check_zeros(found, np.empty(0, int)) if unfinished and each.severity == "error"]
    yield from holes
    if not holes and not np.isfinite(found.peaks).all():
        yield Finding("note", found.name, "It holds NaN or infinity, but the language model does not use it.")
