"""Narrows a bug down inside its block by muting heads or experts, and names the code that is left."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from workbench.diagnostics.check.bisection.blocks import ATTENTION, ROUTED, Block
from workbench.diagnostics.check.bisection.trials import Trial, Trials
from workbench.diagnostics.check.bisection.working_copy import Piece, muted
from workbench.display.document import spans
from workbench.numerics.tolerance import MARGIN

# What each stage is the first to try in a block.
IN_ATTENTION = {
    "single_token": "V; the grouping of heads; any gate on them; the output projection",
    "attention": "Q and K with their norms and row order; RoPE; the scores' scale, mask and softmax; gathering K and V",
    "cache": "its cache's writes and reads; the positions of later chunks; its kernels for one token",
    "long_context": "any window; RoPE's base and scaling; anything of a fixed size, such as a page of its cache",
}
IN_RECURRENCE = {
    "single_token": "its projections, gates and inner norm; the order of its heads",
    "attention": "its convolution, decay and scan",
    "cache": "how its state and its convolution's history pass from chunk to chunk; its kernels for one token",
    "long_context": "its scan by chunks; the precision of its state",
}
IN_FEED_FORWARD = {  # after the part itself, which sees one token at a time
    "attention": "its kernels for several tokens, and for values or experts that lone tokens do not reach",
    "cache": "its kernels for one token, or for a later chunk",
    "long_context": "its kernels for many tokens",
}
MLP = "its norms; the gate, up and down projections; the activation"
EXPERT = "how that part's weights are loaded and indexed; its own arithmetic; its weight from the router"
SHARED = "the shared expert; any gate or scale on it; how it is added"
ROUTER = "the router's scores, bias, groups and choice; how a chosen expert's matrices, bias and weight are looked up"
EXPERTS = "the experts' arithmetic; the sum and the scale of the router's weights"
BOTH = "what the shared and the routed experts have in common: the norms, the activation and their sum"


class Left(NamedTuple):
    part: str | None  # of the block
    read: str  # the code


class Inside:
    def __init__(self, trials: Trials, block: Block, shown_by: Trial) -> None:
        self.trials, self.block, self.shown_by = trials, block, shown_by

    def run(self) -> Left:
        if self.block.kind == ATTENTION:
            heads, code = self.wrong_heads(), dict(IN_RECURRENCE if self.block.recurs else IN_ATTENTION)
            code["single_token"] += "; the sinks" if any("sinks" in name for name in self.block.tensors) else ""
            code["single_token"] += "" if heads else "; the norms around it"  # which all heads share
            return Left(heads, self.by_stage(code))
        part, read = self.among_experts() if len(self.block.experts()) > 1 else (None, MLP)
        return Left(part, self.by_stage({"single_token": read} | IN_FEED_FORWARD, always="single_token"))

    def by_stage(self, code: dict[str, str], always: str = "") -> str:
        """An earlier stage clears its code only if the block is alone, and is far nearer there than where it fails."""
        levels, alone = self.shown_by.levels, len(self.shown_by.live) == 1
        failing = next(stage for stage, level in levels.items() if level > 1)
        stages = list(levels)[: list(levels).index(failing) + 1]
        left = [each for each in stages if not alone or each == always or MARGIN * levels[each] >= levels[failing]]
        return "; ".join(code[stage] for stage in left)

    def fails_without(self, name: str, pieces: Sequence[Piece]) -> bool:
        return self.trials.run(f"there, {name}", self.shown_by.live, muted(pieces)).fails

    def wrong_heads(self) -> str | None:
        count = self.trials.copy.original.heads_in(self.block.layer, self.block.recurs)
        groups = self.block.heads(count)
        return self.wrong_ones("head", [[group] for group in groups], count // len(groups)) if groups[1:] else None

    def wrong_ones(self, noun: str, units: Sequence[Sequence[Piece]], size: int = 1) -> str | None:
        """The run of units that fails by itself, and without which the block passes. Each holds so many heads."""
        count, every = len(units), range(len(units))

        def named(kept: Sequence[int]) -> str:
            numbers = [unit * size + n for unit in kept for n in range(size)]
            return f"{noun}{'s' if numbers[1:] else ''} {spans(numbers)}"

        def fail(kept: Sequence[int]) -> bool:
            pieces = [piece for unit in every if unit not in kept for piece in units[unit]]
            return bool(kept) and self.fails_without(f"only {named(kept)}", pieces)

        third = max(1, count // 3)
        early = fail(every[:third])
        if early and fail(every[-third:]):  # they are wrong throughout
            return None
        low, high = (0, third - 1) if early else (third, count - 1)
        first = bisect_left(every, True, low, high, key=lambda unit: fail(every[: unit + 1]))
        end = first + 1
        if fail([*every[:first], *every[end:]]):
            end = bisect_left(every, True, first + 2, count, key=lambda unit: not fail(every[unit:]))
        is_all = fail(every[first:end]) and not fail([*every[:first], *every[end:]])
        return named(every[first:end]) if is_all and end - first < count else None

    def among_experts(self) -> Left:
        experts, outputs = self.block.experts(), {piece.whole for piece in self.block.outputs}
        downs = [[piece for piece in pieces if piece.whole in outputs] for pieces in experts]
        unrouted = {tensor for name, tensor in self.block.tensors.items() if not ROUTED.search(name)}
        if shared := list(map(Piece, outputs & unrouted)):
            in_shared = self.fails_without("only the shared expert", [piece for down in downs for piece in down])
            in_routed = self.fails_without("only the routed experts", shared)
            if in_shared or not in_routed:
                return Left("the shared expert", SHARED) if in_shared and not in_routed else Left(None, BOTH)
        if wrong := self.wrong_ones("expert", downs):
            return Left(wrong, EXPERT)
        # If all experts are the same, it does not matter which are chosen.
        clones = {piece: model for pieces in experts[1:] for piece, model in zip(pieces, experts[0], strict=True)}
        if self.trials.run("there, all experts alike", self.shown_by.live, clones).fails:
            return Left("the routed experts", EXPERTS)
        return Left("the router or its use", ROUTER)
