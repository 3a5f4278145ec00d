"""Fits the families of faults to the first tap that differs."""

import math
from dataclasses import replace
from functools import lru_cache

from torch import Tensor

from workbench.diagnostics.compare.inside import TapError, relative_error
from workbench.diagnostics.compare.pairing import Pairing
from workbench.engine.cache import CHUNK
from workbench.engine.run import then_decoded
from workbench.engine.taps import LAYER_TAPS, Taps
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import Fault, FaultSpec
from workbench.model import Model
from workbench.numerics.search import HEALTHY, VALUE_SLACK, Hypothesis, Search, size_of
from workbench.numerics.tolerance import LEFT

FITTED_TOKENS = 16  # from the first that is wrong
KEPT_RUNS = 4  # the correct model and one hypothesis, at two taps
MOST_WEIGHTS = 300_000_000  # up to the tap. Each hypothesis runs them all, which takes about a second on 2 cores.


def applicable(pairing: Pairing, tap: str) -> list[Fault]:
    """The faults that the GGUF's model can have, and that would first show at this tap."""
    if not pairing.control:
        return []
    kinds, parts = {name.rpartition(".")[2] for name in pairing.unseen(tap)}, pairing.control.model.parts
    # A fault that misreads matrices shows at the embedding if it can read that too.
    showing = [f for f in FAULTS.values() if f.first_visible_at in kinds or (f.misreads and "embed" in kinds)]
    return [fault for fault in showing if not fault.why_not(parts, next(iter(fault.values), None))]


class TapFit(Search):
    """What a fault does to the tap in the control's model, against what the other runner did."""

    tie, halvings, digits = 0.01, 12, 5

    def __init__(self, pairing: Pairing, error: TapError, model: Model, difference: Tensor, norms: Tensor) -> None:
        names = {fault.name for fault in applicable(pairing, error.tap)}
        super().__init__(model, lambda fault: fault.name in names)
        self.tap, self.tolerance, self.unseen = error.tap, error.tolerance, pairing.unseen(error.tap)
        wrong = error._wrong_positions
        # If the other runner decoded, it began to where the error does. If it had no mask, its prompt ended with it.
        self.start, self.unmasked = wrong[0], pairing.ids[: wrong[-1] + 2]
        self.ids = pairing.ids[: self.start + FITTED_TOKENS]
        self.difference, self.norms = difference[: len(self.ids)], norms[: len(self.ids)]
        alike = [tap for tap in pairing.taps if tap.rpartition(".")[2] == error.tap.rpartition(".")[2]]
        self.witness = alike[0]  # if that is an earlier tap, it is right, and far quicker to reach
        self.values = lru_cache(KEPT_RUNS)(self.run_to)

    def run_to(self, tap: str, hypothesis: Hypothesis) -> Tensor:
        model = self.build(hypothesis)
        ids = self.ids if model.decoder.chunk == CHUNK else max(self.ids, self.unmasked)
        prompt = self.start or len(ids)
        logits = model.run([then_decoded(ids[:prompt], ids[prompt:])], Taps(until=tap))
        return (logits if tap == "logits" else logits.states)[: len(self.ids)]

    def cost(self, hypothesis: Hypothesis) -> float:
        if self.witness != self.tap:
            sound, faulty = (self.values(self.witness, each) for each in (HEALTHY, hypothesis))
            if not relative_error((faulty - sound).norm(dim=1), sound.norm(dim=1)) <= self.tolerance:
                return math.inf
        effect = self.values(self.tap, hypothesis) - self.values(self.tap, HEALTHY)
        error = relative_error((self.difference - effect[:, : self.difference.shape[1]]).norm(dim=1), self.norms)
        return math.inf if math.isnan(error) else error**2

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
    parts, order = control.model.parts, pairing.order
    reached = {tap.rpartition(".")[0] for tap in order[: order.index(error.tap) + 1]}
    run = {name for name in parts.tensors if ".".join(name.split(".")[:2]) in reached}
    run |= {"output.weight", "token_embd.weight"} & parts.tensors.keys() if error.tap == "logits" else set()
    if sum(math.prod(parts.tensors[name].shape) for name in run) > MOST_WEIGHTS or not (a + b).isfinite().all():
        return None
    model = replace(control.model, parts=replace(parts, spared=frozenset(parts.matching("blk.*").keys() - run)))
    search = TapFit(
        pairing, error, model, b - a if control.source is pairing.runners[0].model else a - b, a.norm(dim=1)
    )
    search.run()
    return search.best_fits()
