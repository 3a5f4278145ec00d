"""Takes the reference's stages in turn, and pairs their values with the graph's nodes."""

from torch import Tensor

from workbench.diagnostics.compare.graph.divergence import Agreement, Parting
from workbench.diagnostics.compare.graph.match import HIGHEST_FLOOR, Index, Match, floors_of, is_telling
from workbench.diagnostics.compare.graph.result import Pair, tap_of
from workbench.runners.layers import Stage, Value

GROSS = 10.0  # times the floor: no such error could be gone a layer later, if it had been one


def pair_of(match: Match, layer: int | None) -> Pair:
    errors, node, floor = match.errors, match.node, match.floor
    return Pair(
        tap_of(match.value.name, layer), float(errors.square().mean().sqrt()), match.excess * floor, floor,
        (errors / match.floors * floor).numpy(), match.value.name, node.name, node.operation, match.reordered,
    )  # fmt: skip


class Walk:
    def __init__(self, agreement: Agreement) -> None:
        self.agreement, self.graph, self.index = agreement, agreement.graph, Index(agreement.graph)
        self.pairs = dict[str, Pair]()  # of modules, by tap
        self.never_held = set[str]()  # the kinds of value that had no partner even while all was well
        self.parting: Parting | None = None
        self.fresh = False  # the parting is in the stage before this one
        self.reached: str | None = None  # the last result that agreed
        self.blind = False  # rounding has grown so great that nothing further can be told

    def settle(self, stage: Stage) -> Tensor | None:
        """Returns the graph's own rows for the stage's result if they agree, so that rounding does not build up."""
        result = stage.values[-1]
        self.blind |= not self.parting and bool(floors_of(result).median() > HIGHEST_FLOOR)
        if self.blind or (stage.layer is None and not self.graph.whole):
            return None
        best, left = self.pair_up(stage)
        end = best.get(result) if result not in left else None
        if end and self.fresh and self.parting and not self.parting.slight:
            differing = self.parting.match
            self.parting = self.parting if differing and differing.excess < GROSS else None
        before, self.fresh = self.parting, False
        self.parting = before or self.agreement.parting(stage, left, end)
        self.fresh = not before or not before.match
        self.note(stage, best, left, before)
        if not end:
            return None
        self.agreement.start = self.graph.nodes.index(end.node) + 1
        self.reached = "logits" if stage.layer is None else tap_of(result.name, stage.layer)
        return None if self.index.printed or end.reordered or stage.layer is None else end.b

    def pair_up(self, stage: Stage) -> tuple[dict[Value, Match], list[Value]]:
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

    def note(self, stage: Stage, best: dict[Value, Match], left: list[Value], parted: Parting | None) -> None:
        """Keeps the modules' pairs for the map. Past the parting, a value's partner is the nearest node."""
        first = self.parting.match if self.parting and not parted else None
        past = bool(parted and parted.match)
        for value in stage.values:
            match = first if first and value is first.value else best.get(value)
            is_step = value is stage.values[-1] or (stage.layer != -1 and value.is_module and "(" not in value.name)
            kind = tap_of(value.name, 0)
            if value in left and not past and match is not first:
                self.never_held.add(kind)
            if match and (match is first or (is_step and (value not in left or kind not in self.never_held))):
                self.pairs.setdefault(tap_of(value.name, stage.layer), pair_of(match, stage.layer))
            past |= match is first and first is not None
