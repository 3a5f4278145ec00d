"""The faults that turn RoPE by the wrong angles."""

from collections.abc import Callable

from torch import Tensor

from workbench.engine.parts import Parts

PROMPTS_ADDED = {"prompt": 1, "-prompt": -1}  # the prompt's length is counted twice, or not at all


def turning(angles: Callable[[Tensor, Tensor, Tensor], Tensor]) -> Callable[[Parts], Parts]:
    """`angles` takes the positions, the radians per position, and the length of each token's prompt."""
    return lambda parts: parts.with_ropes(angles=angles)


def position_offset(parts: Parts, offset: float | str) -> Parts:
    def angles(position: Tensor, radians: Tensor, prompt: Tensor) -> Tensor:
        return (position + (PROMPTS_ADDED[offset] * prompt if isinstance(offset, str) else offset)) * radians

    return turning(angles)(parts)
