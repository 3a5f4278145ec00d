"""Refuses work that cannot fit in memory, before it starts.

Linux kills a process at its container's limit, however much the host has, so the limits of its cgroups count too.
"""

import math
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from workbench.errors import WorkbenchError
from workbench.files.specs import AttentionSpec, Config, DeltaNetSpec

USABLE = 0.8  # of the available memory; the rest is for a forward pass's own arrays
MEMBERSHIP, MOUNTS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


class Hierarchy(NamedTuple):
    controller: str  # its name in MEMBERSHIP, and its folder in MOUNTS
    limit: str
    usage: str
    page_cache: tuple[str, ...]  # the lines of memory.stat that count as used, but are given up on demand


HIERARCHIES = (
    Hierarchy("", "memory.max", "memory.current", ("active_file", "inactive_file")),  # version 2
    Hierarchy("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", ("total_active_file", "total_inactive_file")),
)


def words(path: Path) -> list[str]:
    with suppress(OSError):
        return path.read_text().split()
    return []


def groups(hierarchy: Hierarchy) -> set[Path]:
    """This process's group and all above it, since each limit binds. In a container the root is the container's own."""
    own = PurePosixPath()
    with suppress(OSError):
        for _, controllers, path in (line.split(":", 2) for line in MEMBERSHIP.read_text().splitlines()):
            own = PurePosixPath(path.lstrip("/")) if hierarchy.controller in controllers.split(",") else own
    return {MOUNTS / hierarchy.controller / group for group in (own, *own.parents)}


def left_in(group: Path, hierarchy: Hierarchy) -> float:
    """In bytes. It is infinite where there is no limit, or no Linux."""
    if (limit := words(group / hierarchy.limit)) in ([], ["max"]):
        return math.inf
    used, stat = sum(map(int, words(group / hierarchy.usage))), words(group / "memory.stat")
    cached = sum(int(size) for name, size in zip(stat[::2], stat[1::2], strict=True) if name in hierarchy.page_cache)
    return max(0, int(limit[0]) - max(0, used - cached))


def activation_bytes(config: Config) -> int:
    """Returns the size of one token at every tap but the logits."""
    features = 2 * config.hidden_size
    for spec in config.layer_specs:
        features += 5 * config.hidden_size + spec.intermediate_size
        if isinstance(mixer := spec.mixer, AttentionSpec):
            features += 2 * (mixer.num_heads + mixer.num_kv_heads) * mixer.cached_dim
        else:
            features += sum(mixer.sizes) + mixer.sizes[2] if isinstance(mixer, DeltaNetSpec) else mixer.size
        if spec.experts:
            features += spec.experts.used * spec.experts.intermediate_size
    return 4 * features


def room() -> float:
    """The bytes that a piece of work may take."""
    limits = [left_in(group, hierarchy) for hierarchy in HIERARCHIES for group in groups(hierarchy)]
    return USABLE * min(psutil.virtual_memory().available, *limits)


def check_room(what: str, tokens: int, bytes_per_token: int) -> None:
    if tokens * bytes_per_token > (most := room()):
        raise WorkbenchError(
            f"{what} of {tokens:,} tokens would take {tokens * bytes_per_token / 1e9:.3g} GB of memory, and "
            f"{most / 1e9:.3g} GB can be had. Shorten the text to {int(most / bytes_per_token):,} tokens or fewer."
        )
