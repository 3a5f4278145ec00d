"""Finds where, within one stage, a graph and its reference diverge.

A value that one runner never holds has no partner, but what follows it does. After a fault, little does.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from workbench.diagnostics.compare.graph.match import Match, is_telling
from workbench.diagnostics.compare.inside import TapError
from workbench.runners.layers import LayerTrace, Value
from workbench.runners.llama_cpp.graph import Graph, Node, upstream

RELATED = 0.7  # the greatest `distance` at which a node is a wrong version of a value, and not another value
NEAR = 0.3  # the same, where the stage's result agrees, so that any fault must be slight


@dataclass(frozen=True)
class Divergence:
    layer: int | None  # as in LayerTrace
    match: Match | None  # the first pair that differs; None if no node is like any of the values that are left
    last: TapError | None  # the last that agrees, on the way to it
    start: int  # the place of the stage's first node
    agreed: frozenset[Node]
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
        return Divergence(stage.layer, match, last[-1] if last else None, self.start, frozenset(self.agreed), bool(end))

    def nearest_to_result(self, stage: LayerTrace) -> Match | None:
        """If a step is missing from the graph, every node may agree with something, and none with the result."""
        result = stage.values[-1]
        if stage.layer is None:
            return Match(result, self.graph.nodes[-1].origin)
        nodes = [node for node in self.own_nodes(stage.layer, None) if node.layer in (None, stage.layer)]
        alike = [Match(result, node) for node in reversed(nodes) if node.width == result.rows.shape[1]]
        return min(alike, key=lambda each: round(each.distance, 2), default=None) if self.graph.whole else None
