"""Finds the nodes that hold a value of the reference, in whatever order their features are."""

import math
from collections import defaultdict
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from workbench.numerics.tolerance import MARGIN, Tolerance
from workbench.runners.layers import Value
from workbench.runners.llama_cpp.graph import Graph, Node
from workbench.runners.llama_cpp.log import CORNER, PRINT_ERROR, PrintedNode

QUANTILES = 16  # of each token's features, in a sketch
CANDIDATES = 4  # nodes with the nearest sketches, which are then compared in full
HIGHEST_TOLERANCE = 0.5  # unrelated values differ by 1 or more, so under a higher tolerance anything might agree
MOST_REORDERED = 1 << 15  # features, since matching them takes their square
ONE_TO_ONE = 0.8  # the share of features that must find a partner of their own, if they were only reordered


def rms(x: Tensor) -> Tensor:
    """Along the last axis, of what is known."""
    return x.square().nanmean(-1).sqrt()


def tolerances_of(value: Value) -> Tensor:
    return torch.from_numpy(Tolerance.of_activations(value.noise).by_token)


def is_telling(value: Value) -> bool:
    """Whether agreeing with it means anything, as it would not with zeros, a constant or mere noise."""
    varies = value.rows.any() if len(value.rows) == 1 else (value.rows != value.rows[0]).any()
    return bool(varies and tolerances_of(value).median() <= HIGHEST_TOLERANCE)


def nearest_columns(a: Tensor, b: Tensor) -> Tensor:
    """Returns, for each feature of A, the feature of B that is most like it over the tokens."""
    a, b = ((x / rms(a)[:, None]).nan_to_num(0, 0, 0).T.double() for x in (a, b))
    return torch.cat([torch.cdist(some, b).argmin(1) for some in a.split(1024)])


class Match:
    """A value beside a node, over the tokens and features that both have."""

    def __init__(self, value: Value, node: Node) -> None:
        self.value, self.node, self.reordered = value, node, False
        rows = node.rows()
        tokens, width = min(len(rows), len(value.rows)), min(node.width, value.rows.shape[1])
        self.a, self.b, self.tolerances = (
            value.rows[-tokens:, :width],
            rows[-tokens:, :width],
            tolerances_of(value)[-tokens:],
        )
        self.whole, self.size = self.a, rms(self.a).clamp(min=1e-30)
        if isinstance(node, PrintedNode):
            known = ~(self.a.isnan() | self.b.isnan())
            printed, features = known.any(1), known.any(0)
            self.a, self.b, self.size = self.a[printed][:, features], self.b[printed][:, features], self.size[printed]
            self.tolerances = self.tolerances[printed] + MARGIN * 2 * PRINT_ERROR / self.size

    def excess_of(self, a: Tensor, b: Tensor) -> float:
        ratios = (rms(b - a) / self.size / self.tolerances)[self.tolerances <= 2 * HIGHEST_TOLERANCE]
        return float(ratios.square().mean().sqrt().nan_to_num(math.inf, math.inf))

    def reorder(self, *, only_to_agree: bool = False) -> "Match":
        """Puts the node's features in the value's order, if they have another."""
        if self.excess <= 1 or isinstance(self.node, PrintedNode) or self.a.shape[1] > MOST_REORDERED:
            return self
        in_order = self.excess_of(*(torch.from_numpy(np.sort(x.numpy())) for x in (self.a, self.b)))
        if in_order <= (1 if only_to_agree else self.excess / 2):
            order = nearest_columns(self.a, self.b)
            excess = self.excess_of(self.a, self.b[:, order])
            if excess <= 1 or (excess < self.excess / 2 and len(order.unique()) > ONE_TO_ONE * len(order)):
                self.b, self.excess, self.reordered = self.b[:, order], excess, True
        return self

    @property
    def tolerance(self) -> float:
        return float(self.tolerances[self.tolerances.isfinite()].median().nan_to_num(HIGHEST_TOLERANCE))

    @property
    def errors(self) -> Tensor:
        return (rms(self.b - self.a) / self.size).where(self.tolerances.isfinite(), 0)

    @property
    def sum_difference(self) -> float:
        """Between a log's sum and the value's, where both are of the same tokens."""
        if not isinstance(self.node, PrintedNode) or self.node.size != self.whole.numel():
            return 0.0
        if self.whole.isnan().any():
            same = self.value.total is not None and self.value.rows.numel() == self.node.size
            return abs(self.node.total - (self.value.total or 0)) if same else 0.0
        return abs(self.node.total - float(self.whole.double().sum()))

    @cached_property
    def excess(self) -> float:
        """The error over its tolerance. A sum's errors may all lean one way, so it is held against the magnitudes'."""
        by_sum = self.sum_difference and self.sum_difference / (self.tolerance * self.node.size * float(rms(self.size)))
        return max(self.excess_of(self.a, self.b), math.inf if math.isnan(by_sum) else by_sum)

    @property
    def may_be_reordered(self) -> bool:
        """In a log, a sum that agrees closely is the only sign of that."""
        chance = self.tolerance * float(rms(self.size)) * self.node.size**0.5
        return isinstance(self.node, PrintedNode) and self.distance > 0.5 and self.sum_difference < chance

    @property
    def distance(self) -> float:
        """The sine of the angle between the two, less what all tokens share: 0 if they differ by a scale or a bias."""
        a, b = (x / self.size[:, None] for x in (self.a, self.b))
        if len(a) > 2 * CORNER:
            a, b = ((x - x.mean(0)) / self.size[:, None] for x in (self.a, self.b))
        cosine = float(((a * b).sum() / a.norm() / b.norm()).nan_to_num(0, 0, 0))
        return math.sqrt(max(0, 1 - cosine**2))


class Index:
    """A graph's nodes by width, each with a sketch that is small enough to keep in memory."""

    def __init__(self, graph: Graph) -> None:
        self.nodes, self.sketches = defaultdict[int, list[Node]](list), dict[int, Tensor]()
        self.printed = isinstance(graph.nodes[0], PrintedNode)
        for node in graph.nodes:
            if node.width and node.origin is node:
                self.nodes[node.width].append(node)

    def sketch(self, rows: Tensor) -> Tensor:
        """Quantiles of each token's features, which no reordering changes; for a log, the last token's corners."""
        if self.printed:
            return torch.cat([rows[-1:, :CORNER], rows[-1:, -CORNER:]], 1)
        places = np.linspace(0, rows.shape[1] - 1, QUANTILES).round().astype(int)
        return torch.from_numpy(np.sort(rows.numpy())[:, places])

    def candidates(self, value: Value) -> list[Match]:
        """Returns the likeliest nodes, the best first."""
        if not (nodes := self.nodes.get(width := value.rows.shape[1])):
            return []
        if width not in self.sketches:
            self.sketches[width] = torch.stack([self.sketch(node.rows()) for node in nodes])
        own = self.sketch(value.rows)
        distances = ((self.sketches[width] - own).norm(dim=2) / own.norm(dim=1)).nan_to_num(math.inf).median(1).values
        nearest = distances.argsort(stable=True)[:CANDIDATES].tolist()
        nearest = [index for index in nearest if self.printed or distances[index] <= MARGIN * distances[nearest[0]]]
        matches = [Match(value, nodes[index]).reorder(only_to_agree=True) for index in nearest]
        return sorted(matches, key=lambda match: match.excess)
