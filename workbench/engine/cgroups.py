"""What a container's limit leaves of the memory. Linux kills a process at that limit, however much the host has."""

import math
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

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
    if (limit := words(group / hierarchy.limit)) in ([], ["max"]):
        return math.inf
    used, stat = sum(map(int, words(group / hierarchy.usage))), words(group / "memory.stat")
    cached = sum(int(size) for name, size in zip(stat[::2], stat[1::2], strict=True) if name in hierarchy.page_cache)
    return max(0, int(limit[0]) - max(0, used - cached))


def left_by_limits() -> float:
    """In bytes. It is infinite where there is no limit, or no Linux."""
    return min(left_in(group, hierarchy) for hierarchy in HIERARCHIES for group in groups(hierarchy))
