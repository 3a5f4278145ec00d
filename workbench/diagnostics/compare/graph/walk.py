"""Pairs the reference's values with the graph's nodes, a layer at a time, and finds where the two diverge.

A value that one of them never holds has no partner, but what follows it does. After a fault, little does.
"""

import math
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from torch import Tensor

from workbench.diagnostics.compare.graph.match import HIGHEST_TOLERANCE, Index, Match, is_telling, tolerances_of
from workbench.diagnostics.compare.inside import TapError
from workbench.runners.layers import LayerTrace, Value
from workbench.runners.llama_cpp.graph import Graph, Node, upstream

RELATED = 0.7  # the greatest `distance` at which a node is a wrong version of a value, and not another value
NEAR = 0.3  # the same, where the stage's result agrees, so that any fault must be slight
GROSS = 10.0  # times the tolerance: no such error could be gone a layer later, if it had been one


@dataclass(frozen=True)
class Divergence:
    layer: int | None  # as in LayerTrace
    match: Match | None  # the first pair that differs; None if no node is like any of the values that are left
    last: TapError | None  # the last that agrees, on the way to it
    start: int  # the place of the stage's first node
    agreed: dict[Node, TapError]
    slight: bool  # the stage's result agrees all the same


def fits_better(a: Match, b: Match) -> bool:
    return a.value is b.value and a.excess < b.excess and a.distance < b.distance


@dataclass
class Agreement:
    """What is known to agree so far. In the methods, `left` are a stage's values that agree with no node, and `end`
    is its result's partner, if that agrees."""

    graph: Graph
    module_of: Callable[[str], str]  # the reference's module that a tensor of the GGUF was made from, if known
    epsilons: list[float]  # of the reference's norms, if known
    agreed: dict[Node, TapError] = field(default_factory=dict)
    start: int = 0  # the place after the last result that agreed

    def vouched_for(self, through_sums: bool) -> set[Node]:
        """Returns the nodes that agree, or lead to one that does. A sum may drown a small branch's error."""
        vouched = set[Node]()
        for node in reversed(self.graph.nodes):
            if node in vouched or node.origin in self.agreed:
                vouched.add(node)
                if through_sums or node.operation != "ADD" or len(node.sources) < 2:
                    vouched.update(node.sources)
        return vouched

    def mismatches(self, stage: LayerTrace, left: list[Value], end: Match | None) -> Iterator[Match]:
        """Yields, in the graph's order, each node in doubt with the value that it should have been."""
        led_on = 0
        for value in stage.values:
            led_on |= value.ancestors if value not in left and is_telling(value) else 0
        stranded = [value for bit, value in enumerate(stage.values) if value in left and not led_on >> bit & 1]
        products = [value for value in left if value.has_weights]
        vouched, surely = self.vouched_for(through_sums=True), self.vouched_for(through_sums=False)
        for node in self.own_nodes(stage.layer, end):
            if node in surely and (node in self.agreed or not self.has_foreign_epsilon(node)):
                continue
            slight = node in vouched or end is not None
            values = stranded if not slight else products if node.weights else []
            matches = [Match(value, node).reorder() for value in values if value.rows.shape[1] == node.width]
            if node.weights and any(match.may_be_reordered for match in matches):
                continue
            is_module = node.weights and node.shape[-1] == node.width and not slight  # and not by head or by expert
            modules = [self.module_of(name) for name in node.weights] if is_module else []
            nearest = min(matches, key=lambda each: round(each.distance, 2), default=None)
            yield from (match for match in matches if match.value.name in modules)
            if nearest and nearest.distance < (NEAR if slight else RELATED):
                yield nearest
            elif is_module and all(each.origin in self.agreed for each in node.sources if each.width):
                # Its input is right and its weights are far off, so it stands for the first module in doubt.
                first = next((value for value in stranded if value.is_module), None)
                yield from (match for match in matches if match.value is first)

    def has_foreign_epsilon(self, node: Node) -> bool:
        """A wrong epsilon may move its norm by less than the next product's rounding, so nothing can vouch for it."""
        norms = [each for each in islice(upstream(node), 3) if each.operation.endswith("NORM") and each.parameters]
        foreign = [not any(math.isclose(n.parameters[0], e, rel_tol=1e-5) for e in self.epsilons) for n in norms]
        return bool(self.epsilons) and node.operation in ("ADD", "MUL") and any(foreign)

    def own_nodes(self, layer: int | None, end: Match | None) -> Iterator[Node]:
        """Yields the stage's nodes, but for those that a bias or a norm's weight has yet to complete."""
        nodes = self.graph.nodes[self.start : self.graph.nodes.index(end.node) if end else None]
        unfinished = {
            source.origin for node in nodes for source in node.sources
            if node.operation in ("ADD", "MUL") and node.weights and source.width == node.width
        }  # fmt: skip
        for node in nodes:
            if layer is not None and any(name.startswith(f"blk.{layer + 1}.") for name in node.weights):
                return
            is_input = not node.sources and node.layer is None  # a filtered log's nodes have no sources either
            if node.width and node.origin is node and node not in unfinished and (layer == -1 or not is_input):
                yield node

    def divergence(self, stage: LayerTrace, left: list[Value], end: Match | None) -> Divergence | None:
        found = [each for each in self.mismatches(stage, left, end) if each.excess > 1]
        match = next((each for each in found if not any(fits_better(other, each) for other in found)), None)
        if end and not match:
            return None
        match = match or self.nearest_to_result(stage)
        leading = set(upstream(match.node)) - {match.node} if match else set(self.graph.nodes[: self.start])
        last = [self.agreed[node] for node in self.graph.nodes if node in leading and node in self.agreed]
        return Divergence(stage.layer, match, last[-1] if last else None, self.start, dict(self.agreed), bool(end))

    def nearest_to_result(self, stage: LayerTrace) -> Match | None:
        """If a step is missing from the graph, every node may agree with something, and none with the result."""
        result = stage.values[-1]
        if stage.layer is None:
            return Match(result, self.graph.nodes[-1].origin)
        nodes = [node for node in self.own_nodes(stage.layer, None) if node.layer in (None, stage.layer)]
        alike = [Match(result, node) for node in reversed(nodes) if node.width == result.rows.shape[1]]
        return min(alike, key=lambda each: round(each.distance, 2), default=None) if self.graph.whole else None


def tap_of(name: str, layer: int | None) -> str:
    """Returns a short name in the form of the workbench's taps: blk.2.mlp.up_proj for model.layers.2.mlp.up_proj."""
    if layer in (-1, None):
        return name.rpartition(".")[2]
    within = re.sub(r"^.*?\.\d+\b\.?|-\d+\b", "", name)
    return f"blk.{layer}.{within if within[:1].isalpha() else f'out{within}'}"


def pair_of(match: Match, layer: int | None) -> TapError:
    errors, node, tolerance = match.errors, match.node, match.tolerance
    return TapError(
        tap_of(match.value.name, layer), float(errors.square().mean().sqrt()), match.excess * tolerance, tolerance,
        (errors / match.tolerances * tolerance).numpy(), match.value.name, node.name, node.operation, match.reordered,
    )  # fmt: skip


class GraphWalk:
    def __init__(self, agreement: Agreement) -> None:
        self.agreement, self.graph, self.index = agreement, agreement.graph, Index(agreement.graph)
        self.pairs = dict[str, TapError]()  # of modules, by tap
        self.never_held = set[str]()  # the kinds of value that had no partner even while all was well
        self.divergence: Divergence | None = None
        self.fresh = False  # the divergence is in the stage before this one
        self.reached: str | None = None  # the last result that agreed
        self.blind = False  # rounding has grown so great that nothing further can be told

    def settle(self, stage: LayerTrace) -> Tensor | None:
        """Returns the graph's own rows for the stage's result if they agree, so that rounding does not build up."""
        result = stage.values[-1]
        self.blind |= not self.divergence and bool(tolerances_of(result).median() > HIGHEST_TOLERANCE)
        if self.blind or (stage.layer is None and not self.graph.whole):
            return None
        best, left = self.pair_up(stage)
        end = best.get(result) if result not in left else None
        if end and self.fresh and self.divergence and not self.divergence.slight:
            differing = self.divergence.match
            self.divergence = self.divergence if differing and differing.excess < GROSS else None
        before, self.fresh = self.divergence, False
        self.divergence = before or self.agreement.divergence(stage, left, end)
        self.fresh = not before or not before.match
        self.note(stage, best, left, before)
        if not end:
            return None
        self.agreement.start = self.graph.nodes.index(end.node) + 1
        self.reached = "logits" if stage.layer is None else tap_of(result.name, stage.layer)
        return None if self.index.printed or end.reordered or stage.layer is None else end.b

    def pair_up(self, stage: LayerTrace) -> tuple[dict[Value, Match], list[Value]]:
        """Returns each value's best match, and the values that agree with no node."""
        best, left = {}, []
        for value in [*filter(is_telling, stage.values[:-1]), stage.values[-1]]:
            is_logits = stage.layer is None and value is stage.values[-1]
            matches = [Match(value, self.graph.nodes[-1].origin)] if is_logits else self.index.candidates(value)
            for match in matches:
                if match.excess <= 1 and (value.is_module or match.node not in self.agreement.agreed):
                    self.agreement.agreed[match.node] = pair_of(match, stage.layer)
            if matches:
                best[value] = matches[0]
            if not matches or matches[0].excess > 1:
                left.append(value)
        return best, left

    def note(self, stage: LayerTrace, best: dict[Value, Match], left: list[Value], diverged: Divergence | None) -> None:
        """Keeps the modules' pairs for the map. Past the divergence, a value's partner is the nearest node."""
        first = self.divergence.match if self.divergence and not diverged else None
        past = bool(diverged and diverged.match)
        for value in stage.values:
            match = first if first and value is first.value else best.get(value)
            is_step = value is stage.values[-1] or (stage.layer != -1 and value.is_module and "(" not in value.name)
            kind = tap_of(value.name, 0)
            if value in left and not past and match is not first:
                self.never_held.add(kind)
            if match and (match is first or (is_step and (value not in left or kind not in self.never_held))):
                self.pairs.setdefault(tap_of(value.name, stage.layer), pair_of(match, stage.layer))
            past |= match is first and first is not None
