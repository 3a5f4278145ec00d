"""What a comparison left out, and what it assumed."""

import difflib
from collections.abc import Iterator, Sequence

from workbench.diagnostics.compare.pairing import Pairing
from workbench.diagnostics.compare.sides import BaseSide, SavedSide
from workbench.display.document import some
from workbench.files.specs import Rope
from workbench.numerics.weights import CODEBOOKS, NOISE, WeightDifference
from workbench.result import Skipped

PADDING = 0.05  # the most that a vocabulary is padded by


def original_context(rope: Rope) -> int:
    """Returns the length up to which LongRoPE and the attention temperature do nothing new, or 0 if it has neither."""
    return rope.temperature_length if rope.temperature_scale else rope.long_after or 0


def gaps(pairing: Pairing, weights: Sequence[WeightDifference]) -> Iterator[Skipped]:
    for side, other in pairing.sides, pairing.sides[::-1]:
        if not isinstance(side, SavedSide):
            continue
        if isinstance(side, BaseSide) and side.chunks > 1:
            yield Skipped(f"{side.chunks - 1} of the {side.chunks} chunks", f"Only the first of {side.name} is run.")
        unpaired = [tap for tap in side.taps if tap not in pairing.taps]
        if lost := side.misnamed + (unpaired if other.model else []):
            close = difflib.get_close_matches(lost[0], pairing.order, n=1, cutoff=0.7)
            hint = f" Did you mean {close[0]}?" if close and close != lost[:1] else ""
            reason = f"No tap of {other.name} has such a name.{hint} Rename such arrays, or leave them out."
            yield Skipped(some(lost), reason, essential=True)
        if unpaired and not other.model:
            yield Skipped(some(unpaired), f"{other.name} does not have these taps.")
    if pairing.taps[-1] != "logits":
        yield Skipped(f"what follows {pairing.taps[-1]}", "No later tap is on both sides.")
    elif (columns := pairing.shape("logits")[1]) < (1 - PADDING) * max(
        t["logits"].shape[1] for t in (pairing.a, pairing.b)
    ):
        yield Skipped(
            f"the logits from id {columns:,} on", "One side has no more. Is it the same model?", essential=True
        )
    if pairing.control and (window := pairing.control.model.config.sliding_window or 0) >= len(pairing.ids):
        yield Skipped("the sliding window", f"The {len(pairing.ids)} tokens fit in its {window}. Give a longer text.")
    if pairing.control and (original := original_context(pairing.control.model.config.rope)) >= len(pairing.ids):
        reason = f"The model changes after {original:,} tokens, and the text has {len(pairing.ids)}. Give a longer one."
        yield Skipped("positions past the original context", reason)
    rounded = [each.name for each in weights if each.difference == NOISE]
    types = {side.tensors[name].quant for side in pairing.sides for name in rounded if name in side.tensors}
    if coarse := sorted(quant.name for quant in types & CODEBOOKS):
        yield Skipped(
            f"small updates under {some(coarse)}", "These types' noise cannot be told from a change to a weight."
        )


def remarks(pairing: Pairing, precisions: list[str]) -> Iterator[str]:
    for side, precision in zip(pairing.sides, precisions, strict=True):
        if isinstance(side, SavedSide):
            yield f"The floors take the precision of {side.name} to be {precision}. To change that, give `precision`."
            if others := [name for name in side.ignored if name not in side.misnamed]:
                yield f"Not activations, and so not compared: {some(others, 8)}."
    if pairing.control is None:
        yield "With no GGUF on either side, the floors are estimated from the precision and not simulated."
