"""How saved activations were computed, where nobody says. A fault must not pass for coarse arithmetic."""

from workbench.diagnostics.compare.pairing import Pairing
from workbench.numerics.tolerance import MARGIN
from workbench.runners.rounding import PRECISIONS, held_in

FIRST_PRODUCTS = ("blk.0.q", "blk.0.k", "blk.0.v")
BEFORE_ANY_PRODUCT = ("embed", "blk.0.attn_norm")


def taken_as(pairing: Pairing, precision: str) -> list[str]:
    return [side.precision or precision for side in pairing.sides]


def stored_in(pairing: Pairing) -> str:
    """The narrowest float type that holds the first product of the side whose precision is not known."""
    unstated = [taps for side, taps in zip(pairing.sides, (pairing.a, pairing.b), strict=True) if not side.precision]
    held = held_in(*(taps[first_product(pairing)][:] for taps in unstated))
    return max(held, *(side.finest for side in pairing.sides), key=list(PRECISIONS).index)


def first_product(pairing: Pairing) -> str:
    later = [tap for tap in pairing.taps if tap not in BEFORE_ANY_PRODUCT] or pairing.taps
    return "blk.0.v" if "blk.0.v" in pairing.taps else later[0]


def infer_precision(pairing: Pairing) -> str:
    """The finest arithmetic that explains the first product, and is no finer than the type that it is stored in."""
    names, first = list(PRECISIONS)[list(PRECISIONS).index(stored_in(pairing)) :], first_product(pairing)
    return next((name for name in names if not pairing.error_at(first, taken_as(pairing, name)).mismatch), names[-1])


def is_shown(pairing: Pairing, precision: str) -> bool:
    """Whether the activations bear the marks of this arithmetic, and do not merely fit under its floor."""
    if precision in (
        "float32",
        *(side.finest for side in pairing.sides),
    ):  # there is nothing finer for a fault to hide behind
        return True
    if precision == stored_in(pairing) and first_product(pairing).startswith(("embed", "blk.0.")):
        return True

    def as_predicted(tap: str) -> bool:
        error = pairing.error_at(tap, taken_as(pairing, precision))
        return error.floor / MARGIN**2 <= error.unexplained <= error.floor

    # Rounding moves all three products, each by about what is simulated; a fault seldom does, with their input right.
    if not {*FIRST_PRODUCTS, "blk.0.attn_norm"} <= set(pairing.taps) or not all(map(as_predicted, FIRST_PRODUCTS)):
        return False
    exact_input = not pairing.error_at("blk.0.attn_norm", taken_as(pairing, "float32")).mismatch
    return exact_input or ("embed" in pairing.taps and as_predicted("embed"))
