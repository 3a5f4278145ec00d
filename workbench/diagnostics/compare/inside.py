"""The error at one tap: how great it is, where it lies, and whether B is a plain rearrangement of A."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.display.document import spans
from workbench.engine.taps import layer_of
from workbench.numerics.tolerance import LEFT, MARGIN
from workbench.runners.runner import Runner

WITH_HEADS = ("q", "k", "v", "attn_heads")
FLOAT_SLACK = 1e-5  # what float32 leaves of an explanation's own arithmetic
SHIFTS = (1, -1, 2, -2, 3, -3)  # rows: an index that is off is seldom off by more
FEWEST_ROWS = 4  # with fewer, a number for each feature fits anything
MOST_MATCHED = 4096  # features, since matching them takes their square
STANDS_OUT = MARGIN**2  # times the error of the rest, for a few heads or features to be named

Explanations = Iterator[tuple[str, Tensor]]  # each in words, and as what it makes of A


@dataclass(frozen=True)
class TapError:
    tap: str
    error: float  # relative to A
    unexplained: float  # what is left of it once the effect of the two runners' quantization is taken away
    tolerance: float  # for `unexplained`
    _by_position: np.ndarray = field(repr=False, compare=False)  # of `unexplained`
    # Where it was paired by content: the reference's module or step, and llama.cpp's node.
    value: str = ""
    node: str = ""
    operation: str = ""
    reordered: bool = False  # the two have their features in different orders

    @property
    def mismatch(self) -> bool:
        return not self.unexplained <= self.tolerance  # NaN fails

    @property
    def _wrong_positions(self) -> list[int]:
        return np.flatnonzero(~(self._by_position <= self.tolerance)).tolist()


class HeadLayout(NamedTuple):
    """How a tap's features are arranged."""

    head_size: int | None = None
    radians: Tensor | None = None  # by which RoPE turns each pair for each position
    interleaved: bool = False


@dataclass(frozen=True, eq=False)
class Inside:
    tap: str
    by_position: np.ndarray  # relative errors, as the tap's `unexplained` is
    by_head: np.ndarray | None
    by_feature: np.ndarray  # within a head, if the tap has heads
    where: list[str]  # the positions, heads and features that the error is confined to
    explanation: str | None  # that leaves no more than the tolerance

    def sentences(self) -> Iterator[str]:
        yield f"In {self.tap}, the error lies in {'; '.join(self.where) or 'every position'}."
        yield f"{self.explanation or 'No scale, offset, transpose, permutation or shift in position explains it'}."


def token_errors(differences: Tensor, norms: Tensor) -> Tensor:
    return differences / norms.clamp(min=1e-3 * norms.median() + 1e-30)


def relative_error(differences: Tensor, norms: Tensor) -> float:
    """From each token's norms, so that the huge activations of the first token do not drown the rest."""
    return float(token_errors(differences, norms).square().mean().sqrt())


def layout_of(tap: str, runners: Sequence[Runner]) -> HeadLayout:
    if (kind := tap.rpartition(".")[2]) not in WITH_HEADS:
        return HeadLayout()
    layer, model = layer_of(tap) or 0, runners[0].model or runners[1].model
    if model and kind in "qk" and (spec := model.config.attention.get(layer)) and spec.rope.pairs and not spec.latent:
        return HeadLayout(spec.head_dim, model.decoder.ropes[spec.rope].short.cpu(), spec.rope.interleaved)
    names = ("head_dim", "key_dim") if kind in "qk" else ("latent.value_dim", "head_dim", "value_dim")
    settings = [runner.settings for runner in runners]
    return HeadLayout(next((each[name, layer] for each in settings for name in names if (name, layer) in each), None))


def factors(a: Tensor, b: Tensor, *axes: int) -> Tensor:
    """The least-squares factors from A to B, with one for all along these axes."""
    return ((a * b).sum(axes, keepdim=True) / a.square().sum(axes, keepdim=True)).nan_to_num(1, 1, 1)


def ranging(values: Tensor) -> str:
    return f"from {values.min():.4g} to {values.max():.4g}"


def nearest(a: Tensor, b: Tensor) -> Tensor:
    """For each row of B, the row of A that is most like it."""
    return torch.cdist(b, a).argmin(1)


def rearrangements(a: Tensor, b: Tensor, wrong: Tensor) -> Explanations:
    """Of whole rows. Both are [tokens, heads, features], and each explanation is of the `wrong` tokens alone."""
    tokens, heads, _ = a.shape
    for shift in SHIFTS:
        moved = a.roll(shift, 0)
        edge = slice(shift) if shift > 0 else slice(shift, None)
        moved[edge] = b[edge]  # nothing is known of what came in from outside
        if wrong.sum() > 2 * abs(shift):
            yield f"Shifted in position: B's row t is A's row t {'-' if shift > 0 else '+'} {abs(shift)}", moved[wrong]
    yield "Transposed: B is laid out as [features, tokens]", a.flatten(1).T.reshape(a.shape)[wrong]
    yield "Transposed: B was read as [features, tokens]", a.reshape(-1, tokens).T.reshape(a.shape)[wrong]
    if heads > 1:
        yield "Transposed: B is laid out as [heads, tokens, features]", a.transpose(0, 1).reshape(a.shape)[wrong]
        yield "Transposed: B is laid out as [tokens, features, heads]", a.mT.reshape(a.shape)[wrong]


def permutations(a: Tensor, b: Tensor) -> Explanations:
    tokens, heads, size = a.shape
    if heads > 1:
        order = nearest(*(x.transpose(0, 1).flatten(1) for x in (a, b)))
        yield f"The heads are permuted: B has A's heads {', '.join(map(str, order.tolist()))}", a[:, order]
    if size % 2 == 0:
        for what, shape in ("split into halves", (-1, 2)), ("interleaved", (2, -1)):
            yield f"The pairs are permuted: B has A's features {what}", a.unflatten(2, shape).mT.flatten(2)
        swapped = a.unflatten(2, (-1, 2)).flip(3).flatten(2)
        yield "The pairs are permuted: B has the two features of each swapped", swapped
        yield "The pairs are permuted: B has the two halves swapped", a.roll(size // 2, 2)
    if size <= MOST_MATCHED and tokens * heads >= FEWEST_ROWS:
        order = nearest(*(x.flatten(0, 1).T for x in (a, b)))
        yield f"The features are permuted: B has A's {', '.join(map(str, order[:8].tolist()))}, …", a[..., order]


def turned(a: Tensor, b: Tensor, layout: HeadLayout, reach: int) -> Explanations:
    """RoPE at a position that is off by k multiplies each pair, as a complex number, by exp(i k radians)."""
    if (radians := layout.radians) is None:
        return
    pair = torch.arange(len(radians))
    real, imaginary = (2 * pair, 2 * pair + 1) if layout.interleaved else (pair, pair + len(pair))
    x, y = (torch.complex(each[..., real], each[..., imaginary]) for each in (a, b))
    turns = torch.exp(1j * torch.arange(-reach, reach + 1)[:, None] * radians)
    best = int((turns.conj() @ (x.conj() * y).sum((0, 1))).real.argmax())
    moved, x = a.clone(), x * turns[best]
    moved[..., real], moved[..., imaginary] = x.real, x.imag
    yield f"Shifted in position: B's RoPE takes each position to be off by {best - reach:+}", moved


def scalings(a: Tensor, b: Tensor) -> Explanations:
    """Those with the fewest numbers first."""
    factor, offset = factors(a, b, 0, 1, 2), (b - a).mean()
    yield f"Scaled: B is A times {factor.item():.6g}" if b.any() else "B is all zeros", factor * a
    yield f"Offset: B is A plus {offset:.4g}", a + offset
    if a.shape[1] > 1:
        yield f"Scaled head by head, {ranging(factor := factors(a, b, 0, 2))}", factor * a
    factor = factors(a, b, 1, 2)
    yield f"Scaled token by token, {ranging(factor)}, as by a norm's epsilon or its sum of squares", factor * a
    if len(a) >= FEWEST_ROWS:
        yield "Offset by one vector at every token, as by a bias", a + (b - a).mean(0)
        yield f"Scaled feature by feature, {ranging(factor := factors(a, b, 0))}, as by a norm's weights", factor * a


def explanation(a: Tensor, b: Tensor, tolerance: float, layout: HeadLayout) -> str | None:
    def error(x: Tensor, y: Tensor) -> float:
        return relative_error(*(each.flatten(1).norm(dim=1) for each in (y - x, x)))

    wrong = token_errors(*(each.flatten(1).norm(dim=1) for each in (b - a, a))) > tolerance
    if not (wrong.any() and a.isfinite().all() and b.isfinite().all()):
        return None
    x, y = a[wrong], b[wrong]
    allowed = min(max(tolerance, FLOAT_SLACK), LEFT * error(x, y))
    tried = scalings(x, y), rearrangements(a, b, wrong), permutations(x, y), turned(x, y, layout, len(a))
    return next((words for each in tried for words, made in each if error(made, y) <= allowed), None)


def standing_out(errors: np.ndarray) -> Sequence[int]:
    """The indices above the widest step between two errors, if that step is wide."""
    ranked = np.sort(errors := np.nan_to_num(errors, nan=np.inf)).clip(1e-30, 1e30)
    steps = ranked[1:] / ranked[:-1]
    return np.flatnonzero(errors > ranked[steps.argmax()]).tolist() if steps.max(initial=0) > STANDS_OUT else []


def look_inside(error: TapError, a: Tensor, b: Tensor, layout: HeadLayout) -> Inside:
    """`a` and `b` are [tokens, features], and may be only some of the tap's tokens."""
    tap, by_position, tolerance = error.tap, error._by_position, error.tolerance
    size = layout.head_size if layout.head_size and a.shape[1] % layout.head_size == 0 else a.shape[1]
    a, b = (x.unflatten(1, (-1, size)) for x in (a, b))
    norms = a.square().mean((1, 2), keepdim=True)
    squares = (b - a).square() / norms.clamp(min=1e-6 * norms.nanmedian() + 1e-30)
    by_head, by_feature = (squares.mean(axes).sqrt().numpy() for axes in ((0, 2), (0, 1)))

    wrong = error._wrong_positions
    where = [f"positions {spans(wrong)} of {len(by_position)}"] if 0 < len(wrong) < len(by_position) else []
    for name, errors in ("heads", by_head), ("features", by_feature):
        if indices := standing_out(errors):
            each = " in each head" if name == "features" and len(by_head) > 1 else ""
            where.append(f"{name} {spans(indices)} of {len(errors)}{each}")
    found = explanation(a, b, tolerance, layout)
    return Inside(tap, by_position, by_head if len(by_head) > 1 else None, by_feature, where, found)
