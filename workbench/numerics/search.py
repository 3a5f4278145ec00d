"""The search for the faults that explain an engine, whatever is known of it: its text, its logits or one tap.

The catalogue is multiplied out into values, scopes and pairs, which makes hundreds of hypotheses. They are tried in
rounds, simplest first. In a round each is screened, the most promising are measured, and their values are fitted.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from workbench.engine.parts import Parts
from workbench.engine.taps import LAYER_TAPS
from workbench.errors import Unsupported, WorkbenchError
from workbench.faults.catalogue import FAULTS, inject
from workbench.faults.fault import PHASES, Fault, FaultSpec, layer_scopes
from workbench.kernels.quantized import Quant
from workbench.model import Model
from workbench.progress import progress
from workbench.result import Skipped

Hypothesis = tuple[FaultSpec, ...]  # the empty one is the correct model
HEALTHY: Hypothesis = ()

FINALISTS, MOST_FINALISTS = 6, 24  # that a round measures: at least, and at most where a screen cannot part them
OF_ONE_SHAPE = 3  # finalists that differ only in a value, so that one fault cannot crowd out the rest
FITTED = 3  # finalists whose value is narrowed down
PAIRED = 2  # single faults on top of which a second is tried
BEYOND_THE_GRID = 4  # a value may lie so many times past the last that its fault lists
VALUE_SLACK = 2e-3  # the share of an error that a fitted value's last digits may leave
KEPT_MODELS = 3  # a fault may hold a copy of every weight


def name_of(hypothesis: Hypothesis) -> str:
    return " + ".join(map(str, hypothesis)) or "healthy"


def shape_of(hypothesis: Hypothesis) -> frozenset[tuple[str, str | None]]:
    """Its faults and their scopes, without the values."""
    return frozenset((spec.fault, spec.scope) for spec in hypothesis)


def size_of(hypothesis: Hypothesis) -> tuple[int, int]:
    """Of two hypotheses that fit, the one with fewer faults is named, and then the one with fewer scopes."""
    return len(hypothesis), sum(spec.scope is not None for spec in hypothesis)


def rounded(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def numbers(fault: Fault) -> list[float]:
    return sorted(value for value in fault.values if not isinstance(value, str))


def type_scopes(parts: Parts, fault: Fault) -> list[str]:
    """Each type that it can garble, and the K-quants and the older types together, which tend to share a kernel."""
    present = {tensor.quant for tensor in parts.matching("blk.*").values() if tensor.shape[1:]}
    types = sorted(quant.name for quant in present & fault.misreads - {Quant.F32})
    kinds = ["+".join(name for name in types if name.endswith("_K") == k_quant) for k_quant in (True, False)]
    return [scope for scope in dict.fromkeys([*types, *kinds]) if scope and scope != "+".join(types)]


class Search(ABC):
    tie: float  # screens that differ by less say nothing
    halvings, digits = 5, 3  # how far a value is narrowed down

    def __init__(self, model: Model, admits: Callable[[Fault], object] = lambda _: True) -> None:
        self.model, self.skipped = model, dict[str, Skipped]()
        self.faults = [f for f in FAULTS.values() if model.config.architecture in f.families and admits(f)]
        self.costs: dict[Hypothesis, float] = {}  # of those that were measured; infinite if cut short
        self.parts, self.build = lru_cache(KEPT_MODELS)(self._parts), lru_cache(KEPT_MODELS)(self._build)

    @abstractmethod
    def screen(self, hypothesis: Hypothesis) -> float:
        """A quick sign of how much its last fault helps. Lower is better."""

    @abstractmethod
    def cost(self, hypothesis: Hypothesis) -> float:
        """How badly it fits all that is known. It may give up, with infinity, on one that has lost."""

    @abstractmethod
    def explained(self) -> bool:
        """Whether the leader leaves nothing for another round to explain."""

    @abstractmethod
    def worth_a_layer(self, spec: FaultSpec) -> bool:
        """From what a fault does in every layer, whether it could be the cause in one."""

    @abstractmethod
    def worth_a_second(self, hypothesis: Hypothesis) -> bool:
        """Whether a fault explains enough to be one of a pair."""

    def layers(self) -> list[str]:
        """The scopes of the layers that faults are tried in."""
        return layer_scopes(self.model.parts)

    def phases(self, fault: Fault) -> Iterable[str]:
        """Those to which a fault may be confined, for all that is known."""
        return PHASES

    def _parts(self, hypothesis: Hypothesis) -> Parts:
        return inject(self.parts(hypothesis[:-1]), str(hypothesis[-1])) if hypothesis else self.model.parts

    def _build(self, hypothesis: Hypothesis) -> Model:
        return replace(self.model, parts=self.parts(hypothesis)) if hypothesis else self.model

    def attempt(self, step: Callable[[Hypothesis], float], hypothesis: Hypothesis) -> float:
        try:
            return step(hypothesis)
        except Unsupported as error:
            self.skipped[hypothesis[-1].fault] = Skipped(f"the fault {hypothesis[-1].fault}", str(error))
        except WorkbenchError:  # it changes nothing in that scope, or the first fault took away what it needs
            pass
        return math.inf

    def measure(self, hypothesis: Hypothesis) -> float:
        if hypothesis not in self.costs:
            self.costs[hypothesis] = self.attempt(self.cost, hypothesis)
        return self.costs[hypothesis]

    @property
    def ranked(self) -> list[Hypothesis]:
        """Of each shape that was measured to the end, the best values. The leader is first."""
        best: dict[frozenset, Hypothesis] = {}
        for hypothesis in sorted(self.costs, key=self.costs.__getitem__):
            if self.costs[hypothesis] < math.inf:
                best.setdefault(shape_of(hypothesis), hypothesis)
        return list(best.values())

    def plain(self, fault: Fault, scope: str | None = None) -> list[FaultSpec]:
        """The fault with its usual value, if it can have that here."""
        if fault.why_not(self.model.parts):
            return []
        return [FaultSpec(fault.name, fault.default and rounded(fault.default(self.model.parts), 4), scope)]

    def forms(self, fault: Fault) -> Iterator[FaultSpec]:
        """The fault with each value that it lists, and each of its variants."""
        for scope in None, *fault.variants:
            yield from self.plain(fault, scope)
            listed = [FaultSpec(fault.name, value, scope) for value in fault.values]
            yield from self.few_forms(fault, scope) if scope and fault.stage else listed

    def few_forms(self, fault: Fault, scope: str | None = None) -> list[FaultSpec]:
        """Where there are many scopes, a low value and a high one stand for all, and the fit does the rest."""
        if fault.whole or not (values := numbers(fault)):
            return self.plain(fault, scope)
        return [FaultSpec(fault.name, values[index], scope) for index in (len(values) // 4, 3 * len(values) // 4)]

    def pairs(self, base: Hypothesis) -> Iterator[Hypothesis]:
        others = [fault for fault in self.faults if not fault.misreads and fault.name != base[0].fault]
        others.sort(key=lambda fault: not fault.stage)
        return ((*base, spec) for fault in others for spec in [*self.plain(fault), *self.few_forms(fault)])

    def rounds(self) -> Iterator[tuple[str, Iterable[Hypothesis]]]:
        text = [fault for fault in self.faults if fault.stage]
        quick = [fault for fault in self.faults if not (fault.stage or fault.misreads)]
        slow = [fault for fault in self.faults if fault.misreads]
        for doing, faults in ("the text's way in and out", text), ("the arithmetic", quick), ("the weights", slow):
            yield doing, ((spec,) for fault in faults for spec in self.forms(fault))

        scoped = [(fault, scope) for fault in quick + slow if not fault.phase for scope in self.phases(fault)]
        scoped += [
            (fault, scope) for fault in slow if not fault.values for scope in type_scopes(self.model.parts, fault)
        ]
        yield "scopes", ((spec,) for f, at in scoped for spec in [*self.plain(f, at), *self.few_forms(f, at)])

        for base in [h for h in self.ranked if len(h) == 1 and self.worth_a_second(h)][:PAIRED]:
            yield "pairs", self.pairs(base)

        layered = [g for f in quick + slow if f.first_visible_at in LAYER_TAPS for g in self.few_forms(f)]
        layered = [g for g in layered if self.attempt(lambda h: self.worth_a_layer(h[0]), (g,)) is True]
        yield "layers", ((g._replace(scope=scope),) for g in layered for scope in self.layers())

    def run(self) -> None:
        self.measure(HEALTHY)
        rounds = self.rounds()
        while not self.explained() and (next_round := next(rounds, None)):
            self.rank(*next_round)

    def rank(self, doing: str, hypotheses: Iterable[Hypothesis]) -> None:
        new = [hypothesis for hypothesis in dict.fromkeys(hypotheses) if hypothesis not in self.costs]
        screens = {hypothesis: self.attempt(self.screen, hypothesis) for hypothesis in progress(new, f"Trying {doing}")}
        finalists, shapes = list[Hypothesis](), Counter[frozenset]()
        for hypothesis in sorted(new, key=screens.__getitem__):
            room = MOST_FINALISTS if screens[hypothesis] <= min(screens.values()) + self.tie else FINALISTS
            shapes[shape_of(hypothesis)] += 1
            crowded = len(finalists) >= room or shapes[shape_of(hypothesis)] > OF_ONE_SHAPE
            finalists += [] if crowded or screens[hypothesis] == math.inf else [hypothesis]
        for hypothesis in progress(finalists, f"Measuring {doing}"):
            self.measure(hypothesis)
        best = {shape_of(hypothesis): hypothesis for hypothesis in self.ranked}
        for shape in [shape for shape in dict.fromkeys(map(shape_of, finalists)) if shape in best][:FITTED]:
            hypothesis = best[shape]
            for index in reversed(range(len(hypothesis))):
                hypothesis = self.fit(hypothesis, index)

    def fit(self, hypothesis: Hypothesis, index: int) -> Hypothesis:
        """Narrows down one fault's value: along the values that it lists, and then by halving the gaps beside it."""
        spec, fault = hypothesis[index], FAULTS[hypothesis[index].fault]
        if not isinstance(spec.value, int | float) or not (grid := numbers(fault)) or not self.costs[hypothesis]:
            return hypothesis

        def with_value(value: float) -> Hypothesis:
            return *hypothesis[:index], spec._replace(value=value), *hypothesis[index + 1 :]

        def between(a: float, b: float) -> float:
            return (a + b) // 2 if fault.whole else rounded(math.sqrt(a * b), self.digits)

        best = spec.value
        values = {best, *grid, grid[0] * BEYOND_THE_GRID ** (1 if grid[0] < 0 else -1), grid[-1] * BEYOND_THE_GRID}
        for _ in range(self.halvings + len(grid)):
            below = max((value for value in values if value < best), default=best)
            above = min((value for value in values if value > best), default=best)
            tried = [value for value in (below, above) if with_value(value) not in self.costs]
            tried = tried or [value for value in (between(below, best), between(best, above)) if value not in values]
            values |= set(tried)
            best = min([best, *tried], key=lambda value: self.measure(with_value(value)))
            if not tried or self.hopeless(with_value(best)) or len(values) > len(grid) + 2 * self.halvings + 2:
                break
        return with_value(best)

    def tidied(self, hypothesis: Hypothesis) -> Hypothesis:
        """With values of as few digits as fit about as well."""
        for digits in range(1, self.digits):
            short = tuple(
                g._replace(value=rounded(g.value, digits)) if isinstance(g.value, float) else g for g in hypothesis
            )
            if self.measure(short) <= self.costs[hypothesis] + min(self.costs[hypothesis], self.costs[HEALTHY] / 100):
                return short
        return hypothesis

    def hopeless(self, hypothesis: Hypothesis) -> bool:
        """Whether a better value is not worth looking for."""
        return not self.costs[hypothesis]
