"""The search for the wrong block.

A copy that fails proves a bug in what is live in it. One that passes proves less, since the bug may be quiet there. So
the bisection only nominates a block, and a second experiment must convict it.
"""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from workbench.diagnostics.check.bisection.blocks import ATTENTION, Block, embedding_of
from workbench.diagnostics.check.bisection.trials import CLEAR, Trial, Trials
from workbench.diagnostics.check.bisection.working_copy import Piece, muted
from workbench.errors import WorkbenchError
from workbench.numerics.tolerance import TOP_K

JUMP = 10.0  # times by which one more block raises the error. Rounding is amplified too, so an old error never does.
FLAT = 1e-3  # logits: the most by which a correct engine's differ, if its last norm is given zeros

SAME_ANSWERS = "The engine answers the same with every block muted, so it does not run the model that it is given."
BREAKS = "It raises or gives NaN even with every block muted, so muting cannot place the bug."
ADDS = (
    "With every block muted and a token's embedding zero, the logits should be flat, and are not. Something is added "
    "that no weight accounts for, such as a stray bias or stale memory, in any block or in the head."
)
OUTSIDE_FAILS = "It fails with every block muted, and the blocks' other weights change nothing."
AROUND = "the embedding; the last norm; the head, with its scale or cap; how the residual stream is stored"
DROPS = "While it is muted, every token gets the same answer: its output takes the place of the residual stream."
STREAM = "Blocks of both kinds fail from {} on, and the residual stream has the wrong scale."
LEAKS = "Its output matrices are zero, and yet its other weights change the answers: something goes around them."
ALONE, TOGETHER = "It fails with every other block muted.", "It fails only together with other blocks."
REST_PASSES = "With it muted, all the rest passes the same probes."
LATER = {  # by whether those of its kind fail, and those of the other
    (True, True): "Later blocks of both kinds are wrong too, so suspect what all share: the norms and products.",
    (True, False): "Later blocks of its kind are wrong too.",
    (False, True): "Later blocks of its kind pass, but one of the other kind is wrong too.",
    (False, False): "With it muted the model still fails, though later blocks of each kind pass by themselves.",
}


class Found(NamedTuple):
    why: str
    block: Block | None = None
    shown_by: Trial | None = None  # the copy with the fewest live blocks that fails by it
    outside: bool = False  # of all blocks
    is_all: bool = False  # nothing else is wrong
    later_too: bool | None = None  # later blocks of its kind are wrong as well
    read: str = ""  # the code to which the search itself points


class BlockSearch:
    def __init__(self, trials: Trials) -> None:
        self.trials, self.blocks, self.whole = trials, trials.blocks, trials.whole

    def first(self, count: int) -> Trial:
        return self.trials.run(f"up to {self.blocks[count - 1]}" if count else "no block", self.blocks[:count])

    def alone(self, block: Block) -> Trial:
        return self.trials.run(f"only {block}", [block])

    def without(self, block: Block) -> Trial:
        return self.trials.run(f"all but {block}", [each for each in self.blocks if each != block])

    def window(self, start: int, end: int) -> Trial:
        name = f"{self.blocks[start]} to {self.blocks[end - 1]}"
        return self.trials.run(name, self.blocks[start:end])

    def run(self) -> Found:
        if not self.blocks:
            raise WorkbenchError("The names of the model's tensors do not show its layers.")
        end = bisect_left(range(len(self.blocks)), True, key=lambda count: self.first(count).fails)
        if not end:
            return self.leak(self.first(0)) or self.outside()
        found = self.convicted(end)
        if not found.block:
            return found
        if not self.without(found.block).fails:
            return found._replace(why=f"{found.why} {REST_PASSES}", is_all=True, later_too=False)
        return self.leak(self.first(end)) or self.with_later_blocks(found, found.block)

    def convicted(self, end: int) -> Found:
        """The last of these blocks may only bring out an earlier one's error, or may need its input to go wrong."""
        last = self.blocks[end - 1]
        if self.alone(last).fails:
            return Found(ALONE, last, self.alone(last))
        start = bisect_left(range(1, end - 1), True, key=lambda start: not self.window(start, end).fails)
        first, window = self.blocks[start], self.window(start, end)
        if self.alone(first).fails:
            return Found(ALONE, first, self.alone(first))
        needed = [each for each in (first, last) if self.without(each).level < min(1, self.whole.level / CLEAR)]
        # Where every token's logits show, an earlier block's error cannot have lain so well hidden.
        sudden = not self.trials.last_only and self.first(end).level > JUMP * self.first(end - 1).level
        if needed == [first] or needed == [last] or (last in needed and sudden):
            return Found(TOGETHER, needed[-1], window, read="which input it is given")
        return Found(f"The blocks from {first} to {last} fail together, and no one of them can be told for the cause.")

    def with_later_blocks(self, found: Found, block: Block) -> Found:
        sound, later = [each for each in self.blocks if each < block], [each for each in self.blocks if each > block]

        def fail(name: str, blocks: Sequence[Block]) -> bool:
            return bool(blocks) and self.trials.run(name, [*sound, *blocks]).fails

        alike = fail("later blocks of its kind", [each for each in later if each.kind == block.kind])
        others = fail("later blocks of the other kind", [each for each in later if each.kind != block.kind])
        if alike and others and self.scales_the_stream():
            return self.wrong_scale(found, block)
        return found._replace(why=f"{found.why} {LATER[alike, others]}", later_too=alike)

    def scales_the_stream(self) -> bool:
        """The last norm hides a wrong scale, until its epsilon is as large as its input."""
        edits = {Piece(setting): one for setting, one in self.trials.copy.original.epsilons.items()}
        return bool(edits) and self.trials.run("no block, and an epsilon of 1", [], edits, "bfloat16").fails

    def wrong_scale(self, found: Found, block: Block) -> Found:
        """A norm opens each block, so a scale at its start is the same arithmetic as one at the end of the last."""
        why = STREAM.format(block)
        if block == self.blocks[0]:
            return Found(why, outside=True, read="the embedding's scale; or else the last norm and the head")
        if block.kind == ATTENTION:
            return Found(f"{why} It changes at the end of layer {block.layer - 1}, or at the start of the next.")
        return Found(why, block, read="the residual connection")

    def leak(self, failing: Trial) -> Found | None:
        """A muted block that is not silent would put the blame on another. Zeros in all its weights give it away."""
        later = self.blocks[len(failing.live) :]

        def matter(count: int) -> bool:
            edits = muted(piece for block in later[:count] for piece in block.whole)
            trial = self.trials.run(f"all weights zero up to {later[count - 1]}", failing.live, edits)
            return trial.should_agree_with(failing) and trial.differs_from(failing)

        if not later or not matter(len(later)):
            return None
        block = later[bisect_left(range(1, len(later)), True, key=matter)]
        return Found(LEAKS, block, read="the residual connection; which output matrix is used; any overflow inside it")

    def outside(self) -> Found:
        empty = self.first(0)
        if not np.isfinite(empty.level):
            return Found(BREAKS)
        if not empty.differs_from(self.whole):
            return Found(SAME_ANSWERS)
        if empty.is_deaf and not self.whole.is_deaf:
            count = bisect_left(range(len(self.blocks)), True, key=lambda count: not self.first(count).is_deaf)
            return Found(DROPS, self.blocks[count - 1], read="the residual connection")
        if self.adds_a_constant():
            return Found(ADDS)
        return Found(OUTSIDE_FAILS, outside=True, read=AROUND)

    def adds_a_constant(self) -> bool:
        """Only that half of the embedding is zeroed which holds the token, since the other may serve as the head."""
        if not (table := embedding_of(self.trials.copy.original.tensors)):
            return False
        probe = self.trials.probes[0]
        ((id,),) = self.trials.baseline.chunks(probe)
        half = Piece(table, int(2 * id >= table.shape[0]), 2)
        prober = self.trials.run("no block, and no embedding", [], muted([half])).prober
        rows = prober.ask(probe).own_summary, prober.baseline.of(probe.text, "summary")
        theirs, ours = (np.ptp(row[0, -TOP_K:]) for row in rows)
        return bool(ours < FLAT < theirs)
