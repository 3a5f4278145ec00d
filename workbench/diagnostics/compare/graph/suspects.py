"""The tensors and keys that could have made a node wrong, the likeliest first."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import gguf

from workbench.diagnostics.compare.graph.divergence import Divergence
from workbench.diagnostics.compare.graph.keys import Ranked, SuspectRank, keys
from workbench.diagnostics.compare.graph.relations import EQUAL, NO_PARTNER, PART, REORDERED, Partners
from workbench.diagnostics.compare.result import NodeSuspect
from workbench.engine.taps import layer_of
from workbench.files.container import GGUFFile
from workbench.runners.llama_cpp.graph import Graph, Node, upstream

MOST_SUSPECTS = 8
OTHER_LAYERS = 4  # whose tensor of the same kind shows what is usual


def stretch_of(node: Node, divergence: Divergence) -> list[Node]:
    """Returns the nodes between those that agree and this one."""
    nodes = [node]
    for each in nodes:
        nodes += [s for s in dict.fromkeys(each.sources) if s.origin not in divergence.agreed and s not in nodes]
    return nodes


def is_unusual(name: str, partners: Partners) -> str:
    """Returns how the same tensor relates in most other layers, if that is otherwise."""
    if (layer := layer_of(name)) is None:
        return ""
    kind = name.split(".", 2)[2]
    others = [each for each in partners.tensors if each != name and each == f"blk.{layer_of(each)}.{kind}"]
    others = sorted(others, key=lambda each: abs((layer_of(each) or 0) - layer))[:OTHER_LAYERS]
    patterns = Counter(partners.relation(each).pattern for each in others)
    usual = next((each for each in others if 2 * patterns[partners.relation(each).pattern] > len(others)), None)
    differs = usual and partners.relation(usual).pattern != partners.relation(name).pattern
    if not (usual and differs):
        return ""
    moved = partners.relation(usual).pattern[0] == partners.relation(name).pattern[0]
    return f"; but {usual} has its rows in another order" if moved else f"; but {usual} is {partners.relation(usual)}"


def tensors(divergence: Divergence, graph: Graph, stretch: list[Node], partners: Partners | None) -> Iterator[Ranked]:
    """Yields those of the stretch, then those that feed its start, then the layer's others."""
    own = set(graph.nodes[divergence.start :])
    starts = [source for node in graph.nodes if node in stretch for source in node.sources if source not in stretch]
    feeding = [[node for node in upstream(start) if node in own and node.weights] for start in starts]
    before = [node for nodes in itertools.zip_longest(*feeding) for node in nodes if node]
    others = [node for node in graph.nodes if any(layer_of(name) == divergence.layer for name in node.weights)]
    for node in [*(node for node in graph.nodes if node in stretch), *before, *others]:
        inherits = any(each.width and not each.weights for each in stretch_of(node, divergence)[1:] if each.sources)
        for name in node.weights:
            rank = SuspectRank.AT_START if node in stretch and not inherits else SuspectRank.UPSTREAM
            rank = SuspectRank.DOWNSTREAM if node in stretch and inherits and node.operation == "MUL_MAT" else rank
            if not partners and node is stretch[0]:  # with nothing to clear them, the node's own come first
                rank = SuspectRank.FOREIGN
            evidence = str(relation := partners.relation(name)) if partners else ""
            if partners and (unusual := is_unusual(name, partners)):
                rank, evidence = SuspectRank.UNUSUAL, evidence + unusual
            elif node not in stretch and node not in before:
                continue
            elif partners and node in stretch and relation.kind not in (EQUAL, REORDERED, PART):
                rank = SuspectRank.FOREIGN
            yield rank, NodeSuspect(name, node.operation, evidence)


def usual_name(weight: str, layer: int | None, partners: Partners) -> str:
    """Returns what a converter would call a checkpoint's weight: as its sibling is called, or as other models' are."""
    module, _, suffix = weight.rpartition(".")
    for name, relation in partners.known.items():
        if relation.partner == f"{module}.weight":
            return f"{name.rpartition('.')[0]}.{suffix}"
    for kind, names in (gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg).items():
        if module in (name.format(bid=layer) for name in names):
            return f"{gguf.TENSOR_NAMES[kind].format(bid=layer)}.{suffix}"
    return weight


def left_out(layer: int | None, module: str, partners: Partners) -> Iterator[Ranked]:
    """Yields the checkpoint's weights that no tensor was made from. `module` is where the two diverge."""
    own, held = partners.by_layer.get(layer, {}), [name for name in partners.tensors if layer_of(name) == layer]
    used = {own[each.partner].data_ptr() for each in map(partners.relation, held) if each.partner in own}  # tied, too
    strays = sum(math.prod(partners.tensors[name].shape) for name in held if partners.relation(name).kind == NO_PARTNER)
    for weight, values in own.items():
        if values.data_ptr() not in used and (name := usual_name(weight, layer, partners)) not in partners.tensors:
            near = weight.startswith(f"{module}.") and values.numel() > 1  # a single number may have become a key
            rank = SuspectRank.FOREIGN if near and strays < values.numel() else SuspectRank.UPSTREAM
            yield rank, NodeSuspect(name, "", f"missing: no tensor holds {weight}")


def name_suspects(
    divergence: Divergence, graph: Graph, file: GGUFFile | None, partners: Partners | None, config: Mapping[str, Any]
) -> list[NodeSuspect]:
    if not divergence.match:
        return []
    stretch = stretch_of(divergence.match.node, divergence)
    found = list(tensors(divergence, graph, stretch, partners))
    if partners:
        module = divergence.match.value.name.partition(" (")[0]
        found += left_out(None if divergence.layer == -1 else divergence.layer, module, partners)
    if file:
        ends = ["ends"] if divergence.layer in (-1, None) else []
        ends += ["router"] if any("moe" in node.name for node in stretch) else []
        used = [number for node in stretch for number in node.parameters]
        found += keys([*(node.operation for node in stretch), *ends], used, file, config)
    ranked = dict[str, NodeSuspect]()
    for _, suspect in sorted(found, key=lambda pair: -pair[0]):
        ranked.setdefault(suspect.name, suspect)
    return list(ranked.values())[:MOST_SUSPECTS]
