"""The arithmetic of an engine that does not state it. A fault must not pass for coarse rounding."""

import numpy as np

from workbench.diagnostics.check.prober import TRACE, Prober
from workbench.numerics.tolerance import MARGIN, TOP_K, exceeds

TYPICAL = MARGIN / 2  # the median error, in units of the noise, up to which a precision is the engine's own
# A prompt's median error, in units of float16's noise. On SmolLM2, an engine with every product in float16 is at 0.5,
# and one with only its cache in bfloat16 at 0.8.
PAST_FLOAT16 = 0.6
HALF_STEP = 2**-10  # of which any logit over 1/8 is a multiple in bfloat16
ON_A_STEP, MOST = 0.05, 0.8  # a tenth of float32's differences lie so near a step, by chance


def has_half_cache(prober: Prober) -> bool:
    """Whether keys and values alone are rounded to float16, which the sink mutes in a lone token.

    Such an engine leaves a trace in lone tokens, differs from itself, and errs in decoding too. A bug of attention
    leaves no trace, one in both paths leaves them together, and one in prefill spares decoding.
    """
    singles, attention = prober.planned("single_token"), prober.planned("attention")
    if prober.fails(attention, "float16") or not np.median(prober.ratios(singles, "float32")) > TRACE:
        return False
    return exceeds(prober.disagreement("float32")) and prober.fails(prober.planned("cache")[-1:], "float32")


def has_half_logits(prober: Prober) -> bool:
    """Log-probabilities hide the type of the logits, but their differences are those of the logits themselves."""
    tops = np.vstack([prober.ask(probe).own_summary[:, -TOP_K:] for probe in prober.planned("single_token")])
    steps = np.diff(tops[np.isfinite(tops).all(1)]) / HALF_STEP
    return bool(steps.size and (abs(steps - steps.round()) < ON_A_STEP).mean() > MOST)


def coarse_precision(prober: Prober) -> tuple[str, bool]:
    """Returns bfloat16 or int8, and whether an engine that rounds coarsely may be taken to have it.

    On a GGUF their errors are too near in size to be told apart. On a checkpoint int8's are four times as large, and
    would hide bugs, and few engines that run one have it.
    """
    baseline = prober.baseline
    noise = {each: np.median(baseline.tolerance("short", each).noise) for each in ("bfloat16", "int8")}
    if baseline.model or baseline.about.serving or noise["int8"] < MARGIN * noise["bfloat16"]:
        return max(noise, key=noise.__getitem__), True
    fits = not any(prober.fails(prober.planned(stage), "bfloat16") for stage in ("single_token", "attention"))
    return ("bfloat16", True) if fits or baseline.launched or has_half_logits(prober) else ("int8", False)


def infer_precision(prober: Prober) -> tuple[str, bool]:
    """Returns the precision, and whether the engine has shown it.

    It shows it by the type of its logits, or by differing from itself: the same tokens in other chunks are rounded
    otherwise, and no fault of the weights does that.
    """
    singles = prober.planned("single_token")
    if "float32" not in (held_in := {prober.ask(probe).held_in for probe in singles}):
        return "bfloat16" if held_in == {"bfloat16"} else "float16", True
    exact = not prober.fails(prober.planned("attention"), "float32")
    if not (prober.asked("single_token") and prober.asked("attention")):  # the server lost those replies
        return "bfloat16", True
    if exact:
        return "float32", True
    if not prober.fails(singles, "float32"):
        return "float16" if has_half_cache(prober) else "float32", True
    own = prober.disagreement("float32")
    if len(own) and not exceeds(own) and not prober.sparse:
        return "float32", True
    shown = bool(len(own)) or prober.sparse  # no server can be told its precision, and few run in float32
    errors = prober.ratios(singles, "float16"), prober.disagreement("float16")
    if not exceeds(errors[0]) and all(np.nanmedian(ratios) <= TYPICAL for ratios in errors if len(ratios)):
        return "float16", shown
    coarse, usual = coarse_precision(prober)
    return (coarse, shown and usual) if shown or not prober.fails(singles, coarse) else ("float32", True)


def partly_bfloat16(prober: Prober) -> bool:
    """Whether an engine that was taken for float16 may have steps in bfloat16, whose rare large errors fail it."""
    if prober.precision != "float16" or prober.ask(prober.planned("single_token")[0]).held_in != "float32":
        return False
    return bool(np.nanmedian(prober.ratios(prober.planned("attention"))) > PAST_FLOAT16)
