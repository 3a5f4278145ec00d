"""A forward pass of llama.cpp as a graph of nodes, whose values stay on disk or were printed in part."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

LAYOUT_OPERATIONS = {"RESHAPE", "VIEW", "PERMUTE", "TRANSPOSE", "CONT", "CPY", "DUP"}
WRITES = {"SET_ROWS", "CPY"}  # into a cache, which later nodes read by its own name
LAYER = re.compile(r"-(\d+)(?: \(.*)?$")
LAST_NODE = "result_output"
UNNAMED = re.compile(r"node_\d+")


@dataclass(eq=False, repr=False)
class Node:
    name: str
    operation: str
    shape: tuple[int, ...]  # in PyTorch's order
    sources: list["Node"] = field(default_factory=list)
    leaves: list[str] = field(default_factory=list)  # the other sources: weights, inputs and caches
    parameters: Sequence[float] = ()  # the operation's own numbers, such as an epsilon
    width: int = 0  # of a token's features; 0 if the values are not known

    @property
    def layer(self) -> int | None:
        return int(found[1]) if (found := LAYER.search(self.name)) else None

    @property
    def origin(self) -> "Node":
        """The node that computed these values, of which this may be only another arrangement."""
        source = self.sources[0] if self.operation in LAYOUT_OPERATIONS and self.sources else None
        return source.origin if source and source.width == self.width and source.size == self.size else self

    @property
    def weights(self) -> list[str]:
        """The GGUF's tensors that it reads."""
        own = [leaf.partition(" (")[0] for leaf in self.leaves if "." in leaf]
        views = [source for source in self.sources if source.operation in LAYOUT_OPERATIONS]
        return own + [name for view in views for name in view.weights]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def rows(self) -> Tensor:
        """Returns [tokens, width], of all tokens or of the last. NaN stands for unknown, and so infinity for NaN."""
        raise NotImplementedError


@dataclass(frozen=True)
class Graph:
    nodes: list[Node]  # in the order of their computation
    whole: bool = True  # or cut short, or filtered


@dataclass(eq=False, repr=False)
class StoredNode(Node):
    path: Path = Path()
    batches: list[tuple[int, tuple[int, ...], int]] = field(default_factory=list)  # offset, shape and tokens of each

    def rows(self) -> Tensor:
        return torch.cat([
            by_token(torch.from_numpy(values).view(shape), tokens).nan_to_num(math.inf, math.inf, -math.inf)
            for offset, shape, tokens in self.batches
            for values in [np.fromfile(self.path, np.float32, math.prod(shape), offset=4 * offset)]
        ])  # fmt: skip


def upstream(node: Node) -> Iterator[Node]:
    """Yields the node and all that it was computed from, the nearest first."""
    queue, seen = [node], {node}
    for each in queue:
        yield each
        queue += [source for source in dict.fromkeys(each.sources) if source not in seen]
        seen.update(each.sources)


def by_token(x: Tensor, tokens: int) -> Tensor:
    """Returns [tokens, features], from a tensor with an axis of that length."""
    return x.movedim(x.shape.index(tokens), 0).reshape(tokens, -1)


def link(node: Node, key: Hashable, sources: Iterable[tuple[Hashable, str]], earlier: dict[Hashable, Node]) -> None:
    """Finds the node's sources among the earlier nodes, by key or else by name, and adds it to them."""
    for source_key, name in sources:
        name = re.sub(r"^[^#]*#(.*)#\d+$", r"\1", name)  # a copy on another device
        if source := earlier.get(source_key) or earlier.get(name):
            node.sources.append(source)
        else:
            node.leaves.append(name)
    earlier[key] = earlier[node.name] = node
    if node.operation in WRITES and node.name.startswith("cache_"):
        earlier[node.name.partition(" ")[0]] = node


def numbers(words: str) -> list[float]:
    """Returns an operation's untyped parameters. No float that matters has the bits of a small integer."""
    bits = np.array(words.split(), np.int32)
    return [float(each) for each in np.where(abs(bits) < 1 << 24, bits, bits.view(np.float32)) if each]


def likenesses(nodes: Sequence[StoredNode]) -> Iterator[tuple[Hashable, StoredNode]]:
    """Yields each node with what marks it in any batch. A recurrent layer's graph differs when it decodes."""
    kinds = [(UNNAMED.sub("", n.name), n.operation, n.width, *n.weights) for n in nodes]
    counts, seen = Counter(kinds), Counter[Hashable]()
    for kind, node in zip(kinds, nodes, strict=True):
        seen[kind] += 1
        yield (kind, seen[kind], counts[kind]), node


def read_dump(folder: Path, prompt_length: int) -> Graph:
    """Returns the prompt's graph, with the rows of any tokens that were decoded after it joined on."""
    batches, earlier = defaultdict[str, list[StoredNode]](list), defaultdict[str, dict[Hashable, Node]](dict)
    for line in (folder / "nodes.tsv").read_text(errors="replace").splitlines():
        position, address, name, operation, sizes, offset, parameters, *sources = line.split("\t")
        shape, tokens = tuple(map(int, sizes.split())), prompt_length if position == "0" else 1
        node = StoredNode(name, operation, shape, parameters=numbers(parameters), path=folder / "values.bin")
        if int(offset) >= 0:
            node.width, node.batches = node.size // tokens, [(int(offset), shape, tokens)]
        link(node, address, zip(sources[::2], sources[1::2], strict=True), earlier[position])
        batches[position].append(node)
    prompt, *decoded = (dict(likenesses([n for n in nodes if n.width])) for nodes in batches.values())
    for likeness, node in prompt.items():
        if all(likeness in step for step in decoded):
            node.batches += [step[likeness].batches[0] for step in decoded]
        else:
            node.width = 0
    used = set(upstream(next((n for n in reversed(batches["0"]) if n.name == LAST_NODE), batches["0"][-1])))
    return Graph([node for node in batches["0"] if node in used])  # a graph may hold branches that were not taken
