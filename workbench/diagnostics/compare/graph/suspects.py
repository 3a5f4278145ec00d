"""The tensors and keys that could have made a node wrong, the likeliest first."""

import difflib
import itertools
import math
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from enum import IntEnum
from typing import Any

import gguf
import numpy as np

from workbench.diagnostics.compare.graph.relations import EQUAL, NO_PARTNER, PART, REORDERED, Partners
from workbench.diagnostics.compare.graph.walk import Divergence
from workbench.diagnostics.compare.result import NodeSuspect
from workbench.diagnostics.compare.router import missed_by_graph
from workbench.engine.taps import layer_of
from workbench.files.container import GGUFFile
from workbench.runners.llama_cpp.graph import Graph, Node, upstream

# The settings that bear on each of ggml's operations, by the words in their names, in a GGUF or in a config.
TOPICS = {
    "ROPE": r"rope|rotary",
    "SOFT_MAX|FLASH_ATTN_EXT": r"attention.(?:scale|multiplier|causal)|window|alibi|query_pre|attn_logit",
    "NORM|RMS_NORM|L2_NORM|GROUP_NORM": r"eps",
    "ARGSORT|TOP_K|router": r"experts?_(?:used|weights|gating|group|per_tok)|topk|top_k|routed_scaling|n_group",
    "ADD|SCALE|TANH|ends": r"(?:embedding|residual|logits?)_(?:scal|mult|softcap)|scale_(?:emb|depth)",
    ".*": r"clamp|clip",
    "ADD": r"parallel_res",
}
STANDARD_KEYS = [
    key.removeprefix("{arch}.") for group in (gguf.Keys.LLM, gguf.Keys.Attention, gguf.Keys.Rope)
    for key in vars(group).values() if isinstance(key, str) and key.startswith("{arch}.")
]  # fmt: skip
ROPE_TENSORS = {
    "llama3": "rope_freqs.weight",
    "proportional": "rope_freqs.weight",
    "longrope": "rope_factors_long.weight",
}
SYNONYMS = {"theta": "freq_base", "routed": "expert_weights", "norm_topk_prob": "expert_weights_norm"}
MOST_SUSPECTS = 8
OTHER_LAYERS = 4  # whose tensor of the same kind shows what is usual


class SuspectRank(IntEnum):
    """How strongly the evidence points at a suspect. The stretch is the nodes from those that agree to the mismatch."""

    PLAIN_KEY = 0  # it bears on the stretch, and the config has its value under a like name
    DOWNSTREAM = 1  # a sound-looking matrix whose input was already in doubt
    UPSTREAM = 2  # it feeds a node that agrees, though perhaps in the wrong order or the wrong role
    UNSURE = 3  # a key that may be derived from the config
    AT_START = 4  # of the stretch
    FOREIGN = 5  # nothing in the checkpoint is like it
    UNUSUAL = 6  # the other layers' tensors of its kind relate otherwise to the checkpoint
    UNSAID = 7  # a key of the router's that the config calls for, and whose step the graph lacks


Ranked = tuple[SuspectRank, NodeSuspect]


def flattened(config: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in config.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{name}.")
        elif value is not None:
            yield f"{prefix}{name}", value


def is_form_of(value: Any, setting: Any) -> bool:
    """Converters store some numbers as their inverse or their root."""
    if type(value) is float and type(setting) in (int, float) and setting > 0:
        return any(math.isclose(value, setting**power, rel_tol=1e-5) for power in (1, -1, -0.5))
    return np.array_equal(value, setting) and (type(value) is type(setting) or isinstance(setting, list))


def likeliest_key(setting: str, choices: list[str]) -> str:
    words = re.sub("|".join(SYNONYMS), lambda found: SYNONYMS[found[0]], setting.rpartition(".")[2])
    return max(choices, key=lambda key: difflib.SequenceMatcher(None, key, words).ratio())


def judged(value: Any, asked: Mapping[str, Any], settings: Mapping[str, Any]) -> tuple[SuspectRank, str]:
    """`asked` are the config's settings on this key's topic."""
    shown = f"{value:g}" if isinstance(value, float) else str(value)
    names = [name for name, setting in {**asked, **settings}.items() if is_form_of(value, setting)]
    if names and names[0] in asked:
        return SuspectRank.PLAIN_KEY, f"{shown}, as the config's {names[0]}"
    if not settings:
        return SuspectRank.UNSURE, shown
    rivals = [f"{name} = {setting}" for name, setting in asked.items() if type(setting) is type(value)]
    evidence = f"{shown}, where the config has {', '.join(rivals)}" if rivals else f"{shown}, which the config lacks"
    if isinstance(value, str) and value in ("none", "linear") and "default" in asked.values():  # these scale nothing
        return SuspectRank.PLAIN_KEY, evidence
    return SuspectRank.FOREIGN if rivals or not (names or type(value) is int) else SuspectRank.UNSURE, evidence


def with_rotary_size(settings: dict[str, Any]) -> dict[str, Any]:
    """A config gives the share of a head that RoPE turns, and a GGUF the count."""
    size = settings.get("head_dim") or settings.get("hidden_size", 0) // settings.get("num_attention_heads", 1)
    share = next((value for name, value in settings.items() if name.endswith("partial_rotary_factor")), 1)
    return settings | {"rotary size": int(size * share)} if type(size) is int and size else settings


def outside_the_topics(operations: list[str], file: GGUFFile, settings: Mapping[str, Any]) -> Iterator[Ranked]:
    """Yields the keys that are named after an activation, and a kind of RoPE that should have become a tensor."""
    for operation in (each for each in operations if each not in ("ROPE", "SCALE")):
        named = [key for key in file.metadata if operation.lower() in key.split(".")]
        yield from ((SuspectRank.AT_START, NodeSuspect(key, operation, str(file.metadata[key]))) for key in named)
    if "ROPE" in operations and not any(name.startswith("rope_") for name in file.tensors):
        for kind in {value for name, value in settings.items() if name.endswith("rope_type")} & ROPE_TENSORS.keys():
            evidence = f"missing: the config's RoPE is of type {kind}"
            yield SuspectRank.FOREIGN, NodeSuspect(ROPE_TENSORS[kind], "ROPE", evidence)


def keys(operations: list[str], used: list[float], file: GGUFFile, config: Mapping[str, Any]) -> Iterator[Ranked]:
    """`used` are the numbers that the operations were given."""
    prefix, settings = f"{file.architecture}.", with_rotary_size(dict(flattened(config)))
    own = {key.removeprefix(prefix): value for key, value in file.metadata.items() if key.startswith(prefix)}
    yield from outside_the_topics(operations, file, settings)
    for kinds, topic in TOPICS.items():
        if not (operation := next((each for each in operations if re.fullmatch(kinds, each)), None)):
            continue
        operation = operation if operation.isupper() else ""
        held = {key: value for key, value in own.items() if re.search(topic, key)}
        asked = {name: value for name, value in settings.items() if re.search(topic, name)}
        verdicts = {key: judged(value, asked, settings) for key, value in held.items()}
        yield from ((rank, NodeSuspect(prefix + key, operation, said)) for key, (rank, said) in verdicts.items())
        for name, value in asked.items():
            matters = value is True or (type(value) in (int, float) and value not in (0, 1) and name != "rotary size")
            if matters and not any(is_form_of(each, value) for each in [*held.values(), *used]):
                key = likeliest_key(name, [each for each in STANDARD_KEYS if re.search(topic, each)])
                # A switch is often built into the graph, and a share is often stored as a count.
                unsure = value is True or ("factor" in name and "rotary" in name)
                if all(each < SuspectRank.FOREIGN for each, _ in verdicts.values()):
                    evidence = f"{'' if key in held else 'missing: '}no key has the config's {name} = {value}"
                    yield (
                        SuspectRank.UNSURE if unsure else SuspectRank.FOREIGN,
                        NodeSuspect(prefix + key, operation, evidence),
                    )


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
        if any("moe" in node.name for node in stretch):
            ends.append("router")
            in_layer = [node for node in graph.nodes if node.layer == divergence.layer]
            found += [(SuspectRank.UNSAID, each) for each in missed_by_graph(config, file, in_layer)]
        used = [number for node in stretch for number in node.parameters]
        found += keys([*(node.operation for node in stretch), *ends], used, file, config)
    ranked = dict[str, NodeSuspect]()
    for _, suspect in sorted(found, key=lambda pair: -pair[0]):
        ranked.setdefault(suspect.name, suspect)
    return list(ranked.values())[:MOST_SUSPECTS]
