"""Refuses work that cannot fit in memory, before it starts."""

import psutil

from workbench.errors import WorkbenchError
from workbench.files.config import Config

USABLE = 0.8  # of the available memory; the rest is for a forward pass's own arrays


def activation_bytes(config: Config) -> int:
    """Of one token at every tap but the logits."""
    heads = 2 * (config.heads + config.kv_heads) * config.head_size
    layer = 5 * config.width + heads + config.ffn_width * max(1, config.experts_used)
    return 4 * (config.layers * layer + 2 * config.width)


def check_room(what: str, tokens: int, bytes_per_token: int) -> None:
    room = USABLE * psutil.virtual_memory().available
    if tokens * bytes_per_token > room:
        raise WorkbenchError(
            f"{what} of {tokens:,} tokens would take {tokens * bytes_per_token / 1e9:.3g} GB of memory, and "
            f"{room / 1e9:.3g} GB can be had. Shorten the text to {int(room / bytes_per_token):,} tokens or fewer."
        )
