"""Refuses work that cannot fit in memory, before it starts."""

import psutil

from workbench.engine.cgroups import left_by_limits
from workbench.errors import WorkbenchError
from workbench.files.specs import AttentionSpec, Config

USABLE = 0.8  # of the available memory; the rest is for a forward pass's own arrays


def activation_bytes(config: Config) -> int:
    """Returns the size of one token at every tap but the logits."""
    features = 2 * config.hidden_size
    for spec in config.layer_specs:
        features += 5 * config.hidden_size + spec.intermediate_size
        if isinstance(mixer := spec.mixer, AttentionSpec):
            features += 2 * (mixer.num_heads + mixer.num_kv_heads) * mixer.head_dim
        else:
            features += sum(mixer.sizes) + mixer.sizes[2]
        if spec.experts:
            features += spec.experts.used * spec.experts.intermediate_size
    return 4 * features


def room() -> float:
    """The bytes that a piece of work may take."""
    return USABLE * min(psutil.virtual_memory().available, left_by_limits())


def check_room(what: str, tokens: int, bytes_per_token: int) -> None:
    if tokens * bytes_per_token > (most := room()):
        raise WorkbenchError(
            f"{what} of {tokens:,} tokens would take {tokens * bytes_per_token / 1e9:.3g} GB of memory, and "
            f"{most / 1e9:.3g} GB can be had. Shorten the text to {int(most / bytes_per_token):,} tokens or fewer."
        )
