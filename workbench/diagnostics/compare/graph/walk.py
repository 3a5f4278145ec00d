"""Takes the reference's stages in turn, and pairs their values with the graph's nodes."""

import re

from torch import Tensor

from workbench.diagnostics.compare.graph.divergence import Agreement, Divergence
from workbench.diagnostics.compare.graph.match import HIGHEST_TOLERANCE, Index, Match, is_telling, tolerances_of
from workbench.diagnostics.compare.inside import TapError
from workbench.runners.layers import LayerTrace, Value

GROSS = 10.0  # times the tolerance: no such error could be gone a layer later, if it had been one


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
