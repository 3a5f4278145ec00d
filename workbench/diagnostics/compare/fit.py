"""Fits the families of faults to the first tap that differs. Each runs from the input of that tap's layer."""

import math
from dataclasses import replace
from functools import cache

from torch import Tensor

from workbench.diagnostics.compare.inside import TapError, relative_error
from workbench.diagnostics.compare.pairing import Control, Pairing
from workbench.engine.cache import CHUNK
from workbench.engine.run import then_decoded
from workbench.engine.taps import LAYER_TAPS, Start, Taps, layer_of
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import Fault, FaultSpec
from workbench.model import Model
from workbench.numerics.resuming import first_needed
from workbench.numerics.search import HEALTHY, VALUE_SLACK, Hypothesis, Search, size_of
from workbench.numerics.tolerance import LEFT, MARGIN

FITTED_TOKENS = 16  # from the first that is wrong
# A fault that has only crept past the tolerance was at work in the layers before, so it is run from the embedding if
# they have no more weights than this, which take about a second on 2 cores.
CREEPING, FEW_WEIGHTS = MARGIN**2, 300_000_000


def applicable(pairing: Pairing, tap: str) -> list[Fault]:
    """The faults that the GGUF's model can have, and that would first show at this tap."""
    if not pairing.control:
        return []
    kinds, parts = {name.rpartition(".")[2] for name in pairing.unseen(tap)}, pairing.control.model.parts
    # A fault that misreads matrices shows at the embedding if it can read that too.
    showing = [f for f in FAULTS.values() if f.first_visible_at in kinds or (f.misreads and "embed" in kinds)]
    return [fault for fault in showing if not fault.why_not(parts, next(iter(fault.values), None))]


def layer_before(tap: str, model: Model) -> int:
    """Returns the layer whose input is the last before this tap. Past them all, it is their count."""
    return model.config.num_layers if tap in ("output_norm", "logits") else layer_of(tap) or 0


def layers_to(tap: str, pairing: Pairing, model: Model) -> range:
    """Those that lead to a tap from the last that was right, and any whose keys and values they share."""
    first, last = layer_before(pairing.unseen(tap)[0], model), layer_before(tap, model)
    return range(first_needed(model.config, first, last), last + 1)


def witnesses_of(tap: str, pairing: Pairing, model: Model) -> list[str]:
    """Returns the same tap in the first earlier layer of each kind. They were right, so a fault must spare them."""
    by_kind: dict[object, str] = {}
    for earlier in pairing.taps[: pairing.taps.index(tap)]:
        if earlier.rpartition(".")[2] == tap.rpartition(".")[2]:
            layer = layer_before(earlier, model)
            types = frozenset(tensor.quant for tensor in model.parts.matching(f"blk.{layer}.*").values())
            by_kind.setdefault((model.config.layer_specs[layer], types), earlier)
    return list(by_kind.values())


def layers_to_run(pairing: Pairing, error: TapError, model: Model) -> dict[str, range]:
    """For the tap, and for each of its witnesses."""
    spans = {tap: layers_to(tap, pairing, model) for tap in [error.tap, *witnesses_of(error.tap, pairing, model)]}
    earlier = [t for name, t in model.parts.matching("blk.*").items() if layer_of(name) in range(spans[error.tap].stop)]
    if error.unexplained < CREEPING * error.tolerance and sum(t.rows * t.columns for t in earlier) <= FEW_WEIGHTS:
        spans[error.tap] = range(spans[error.tap].stop)
    return spans


def confined_to(model: Model, spans: dict[str, range]) -> Model:
    """Spares the tensors that are not run, so that a fault does not copy them."""
    run = {layer for span in spans.values() for layer in span}
    idle = {name for name in model.parts.matching("blk.*") if layer_of(name) not in run}
    idle |= set() if "logits" in spans else {"output.weight"}
    return replace(model, parts=replace(model.parts, spared=frozenset(idle)))


class TapFit(Search):
    """What a fault does to the tap in the control's model, against what the other runner did."""

    tie, halvings, digits = 0.01, 12, 5

    def __init__(self, pairing: Pairing, error: TapError, control: Control, difference: Tensor, norms: Tensor) -> None:
        names = {fault.name for fault in applicable(pairing, error.tap)}
        self.spans, self.sound = layers_to_run(pairing, error, control.model), control.run()
        super().__init__(confined_to(control.model, self.spans), lambda fault: fault.name in names)
        self.tap, self.tolerance, self.unseen = error.tap, error.tolerance, pairing.unseen(error.tap)
        wrong = error._wrong_positions
        # If the other runner decoded, it began to where the error does. If it had no mask, its prompt ended with it.
        self.start, self.unmasked = wrong[0], pairing.ids[: wrong[-1] + 2]
        self.ids = pairing.ids[: self.start + FITTED_TOKENS]
        self.difference, self.norms = difference[: len(self.ids)], norms[: len(self.ids)]
        self.healthy = cache(lambda tap: self.run_to(tap, HEALTHY))

    def run_to(self, tap: str, hypothesis: Hypothesis) -> Tensor:
        model, first = self.build(hypothesis), self.spans[tap].start
        ids = self.ids if model.decoder.chunk == CHUNK else max(self.ids, self.unmasked)
        prompt, start = self.start or len(ids), Start(first, self.sound[f"blk.{first - 1}.out"][:]) if first else None
        logits = model.run([then_decoded(ids[:prompt], ids[prompt:])], Taps(until=tap, start=start))
        return (logits if tap == "logits" else logits.states)[: len(self.ids)]

    def effect(self, tap: str, hypothesis: Hypothesis) -> Tensor:
        return (self.run_to(tap, hypothesis) if hypothesis else self.healthy(tap)) - self.healthy(tap)

    def spares(self, witness: str, hypothesis: Hypothesis) -> bool:
        change, size = self.effect(witness, hypothesis).norm(dim=1), self.healthy(witness).norm(dim=1)
        return relative_error(change, size) <= self.tolerance

    def cost(self, hypothesis: Hypothesis) -> float:
        left = self.difference - self.effect(self.tap, hypothesis)[:, : self.difference.shape[1]]
        cost = relative_error(left.norm(dim=1), self.norms) ** 2
        # One that does not help is never named, so its witnesses are not run.
        witnesses = list(self.spans)[1:] if cost < self.costs.get(HEALTHY, 0) else []
        return cost if not math.isnan(cost) and all(self.spares(tap, hypothesis) for tap in witnesses) else math.inf

    def screen(self, hypothesis: Hypothesis) -> float:
        return self.measure(hypothesis) / self.costs[HEALTHY]

    def layers(self) -> list[str]:
        return list(dict.fromkeys(tap.rpartition(".")[0] for tap in self.unseen if tap.startswith("blk.")))

    def worth_a_second(self, hypothesis: Hypothesis) -> bool:
        return False  # two faults seldom first show at one tap

    def worth_a_layer(self, spec: FaultSpec) -> bool:
        return self.layers() != ["blk.0"]

    def best_fits(self) -> list[Hypothesis]:
        whole = math.sqrt(self.costs[HEALTHY])
        allowed = min(self.tolerance + VALUE_SLACK * whole, LEFT * whole)
        fitting = [hypothesis for hypothesis in self.ranked if math.sqrt(self.costs[hypothesis]) <= allowed]
        return [self.tidied(each) for each in fitting if size_of(each) == min(map(size_of, fitting))]

    def explained(self) -> bool:
        return bool(self.best_fits())


def fitted(pairing: Pairing, error: TapError, a: Tensor, b: Tensor) -> list[Hypothesis] | None:
    """The faults that turn the GGUF's runner into the other at this tap, or None if they cannot be tried."""
    control = pairing.control
    if not control or len(a) != len(pairing.ids) or len(pairing.unseen(error.tap)) > len(LAYER_TAPS):
        return None
    if not (a + b).isfinite().all():
        return None
    search = TapFit(
        pairing, error, control, b - a if control.source is pairing.runners[0].model else a - b, a.norm(dim=1)
    )
    search.run()
    return search.best_fits()
