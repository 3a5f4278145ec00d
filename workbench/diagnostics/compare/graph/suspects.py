"""The tensors and keys that could have made a node wrong, the likeliest first."""

import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import gguf

from workbench.diagnostics.compare.graph.divergence import Parting
from workbench.diagnostics.compare.graph.keys import keys
from workbench.diagnostics.compare.graph.relations import EQUAL, NO_PARTNER, PART, REORDERED, Weights, layer_of
from workbench.diagnostics.compare.graph.result import Accused, Suspect, SuspectRank
from workbench.files.container import GGUFFile
from workbench.runners.llama_cpp.graph import Graph, Node, upstream

MOST_SUSPECTS = 8
OTHER_LAYERS = 4  # whose tensor of the same kind shows what is usual


def stretch_of(node: Node, parting: Parting) -> list[Node]:
    """Returns the nodes between those that agree and this one."""
    nodes = [node]
    for each in nodes:
        nodes += [s for s in dict.fromkeys(each.sources) if s.origin not in parting.agreed and s not in nodes]
    return nodes


def is_unusual(name: str, weights: Weights) -> str:
    """Returns how the same tensor relates in most other layers, if that is otherwise."""
    if (layer := layer_of(name)) is None:
        return ""
    kind = name.split(".", 2)[2]
    others = [each for each in weights.tensors if each != name and each == f"blk.{layer_of(each)}.{kind}"]
    others = sorted(others, key=lambda each: abs((layer_of(each) or 0) - layer))[:OTHER_LAYERS]
    patterns = Counter(weights.relation(each).pattern for each in others)
    usual = next((each for each in others if 2 * patterns[weights.relation(each).pattern] > len(others)), None)
    differs = usual and weights.relation(usual).pattern != weights.relation(name).pattern
    if not (usual and differs):
        return ""
    moved = weights.relation(usual).pattern[0] == weights.relation(name).pattern[0]
    return f"; but {usual} has its rows in another order" if moved else f"; but {usual} is {weights.relation(usual)}"


def tensors(parting: Parting, graph: Graph, stretch: list[Node], weights: Weights | None) -> Iterator[Accused]:
    """Yields those of the stretch, then those that feed its start, then the layer's others."""
    own = set(graph.nodes[parting.start :])
    starts = [source for node in graph.nodes if node in stretch for source in node.sources if source not in stretch]
    feeding = [[node for node in upstream(start) if node in own and node.weights] for start in starts]
    before = [node for nodes in itertools.zip_longest(*feeding) for node in nodes if node]
    others = [node for node in graph.nodes if any(layer_of(name) == parting.layer for name in node.weights)]
    for node in [*(node for node in graph.nodes if node in stretch), *before, *others]:
        inherits = any(each.width and not each.weights for each in stretch_of(node, parting)[1:] if each.sources)
        for name in node.weights:
            guilt = SuspectRank.AT_START if node in stretch and not inherits else SuspectRank.UPSTREAM
            guilt = SuspectRank.DOWNSTREAM if node in stretch and inherits and node.operation == "MUL_MAT" else guilt
            if not weights and node is stretch[0]:  # with nothing to clear them, the node's own come first
                guilt = SuspectRank.FOREIGN
            evidence = str(relation := weights.relation(name)) if weights else ""
            if weights and (unusual := is_unusual(name, weights)):
                guilt, evidence = SuspectRank.UNUSUAL, evidence + unusual
            elif node not in stretch and node not in before:
                continue
            elif weights and node in stretch and relation.kind not in (EQUAL, REORDERED, PART):
                guilt = SuspectRank.FOREIGN
            yield guilt, Suspect(name, node.operation, evidence)


def usual_name(weight: str, layer: int | None, weights: Weights) -> str:
    """Returns what a converter would call a checkpoint's weight: as its sibling is called, or as other models' are."""
    module, _, suffix = weight.rpartition(".")
    for name, relation in weights.known.items():
        if relation.partner == f"{module}.weight":
            return f"{name.rpartition('.')[0]}.{suffix}"
    for kind, names in (gguf.TensorNameMap.mappings_cfg | gguf.TensorNameMap.block_mappings_cfg).items():
        if module in (name.format(bid=layer) for name in names):
            return f"{gguf.TENSOR_NAMES[kind].format(bid=layer)}.{suffix}"
    return weight


def left_out(layer: int | None, module: str, weights: Weights) -> Iterator[Accused]:
    """Yields the checkpoint's weights that no tensor was made from. `module` is where the sides part."""
    own, held = weights.by_layer.get(layer, {}), [name for name in weights.tensors if layer_of(name) == layer]
    used = {own[each.partner].data_ptr() for each in map(weights.relation, held) if each.partner in own}  # tied, too
    strays = sum(math.prod(weights.tensors[name].shape) for name in held if weights.relation(name).kind == NO_PARTNER)
    for weight, values in own.items():
        if values.data_ptr() not in used and (name := usual_name(weight, layer, weights)) not in weights.tensors:
            near = weight.startswith(f"{module}.") and values.numel() > 1  # a single number may have become a key
            guilt = SuspectRank.FOREIGN if near and strays < values.numel() else SuspectRank.UPSTREAM
            yield guilt, Suspect(name, "", f"missing: no tensor holds {weight}")


def name_suspects(
    parting: Parting, graph: Graph, file: GGUFFile | None, weights: Weights | None, config: Mapping[str, Any]
) -> list[Suspect]:
    if not parting.match:
        return []
    stretch = stretch_of(parting.match.node, parting)
    found = list(tensors(parting, graph, stretch, weights))
    if weights:
        module = parting.match.value.name.partition(" (")[0]
        found += left_out(None if parting.layer == -1 else parting.layer, module, weights)
    if file:
        ends = ["ends"] if parting.layer in (-1, None) else []
        ends += ["router"] if any("moe" in node.name for node in stretch) else []
        used = [number for node in stretch for number in node.parameters]
        found += keys([*(node.operation for node in stretch), *ends], used, file, config)
    ranked = dict[str, Suspect]()
    for _, suspect in sorted(found, key=lambda pair: -pair[0]):
        ranked.setdefault(suspect.name, suspect)
    return list(ranked.values())[:MOST_SUSPECTS]
