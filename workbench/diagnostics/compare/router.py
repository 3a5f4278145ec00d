"""The keys that a checkpoint's router needs and its GGUF lacks. Such a file has sound tensors, and runs wrongly."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from workbench.diagnostics.compare.result import NodeSuspect
from workbench.files import keys as key
from workbench.files.container import GGUFFile
from workbench.files.families import FAMILIES, SIGMOID
from workbench.files.publishers import adapted, has_choice_bias
from workbench.runners.llama_cpp.graph import Node
from workbench.runners.runner import Runner

# For each key: what configs call it, and what an engine does where nothing sets it.
ROUTER_KEYS = {
    key.GATING: (("scoring_func", "score_function", "score_func"), "the router takes a softmax"),
    key.WEIGHTS_NORM: (("norm_topk_prob", "route_norm"), "the experts' weights do not sum to 1"),
    key.WEIGHTS_SCALE: (("routed_scaling_factor", "route_scale"), "the routed experts are not scaled"),
    key.GROUPS: (("n_group",), "experts are chosen from all the groups"),
}
OPERATIONS = {key.GATING: "SIGMOID", key.WEIGHTS_NORM: "DIV", key.WEIGHTS_SCALE: "SCALE"}  # of ggml, that each brings


def needs_a_key(name: str, value: Any, config: Mapping[str, Any]) -> bool:
    if name == key.GROUPS:
        return (value or 1) > (config.get("topk_group") or value or 1) and config.get("topk_method") != "greedy"
    return value == "sigmoid" if name == key.GATING else value is True or value not in (None, 0, 1)


def unsaid(config: Mapping[str, Any], file: GGUFFile) -> Iterator[tuple[str, NodeSuspect]]:
    """Yields each key that the config calls for and the stored file lacks, whether or not an engine would miss it."""
    stored = file.original or file
    for name, (spellings, effect) in ROUTER_KEYS.items():
        reasons = [f"the config has {s} = {config[s]}" for s in spellings if needs_a_key(name, config.get(s), config)]
        if name == key.GATING and stored.architecture in FAMILIES and has_choice_bias(stored):
            reasons.append("the checkpoint's takes a sigmoid")  # which its code says, and its config need not
        if reasons and (in_full := f"{stored.architecture}.{name}") not in stored.metadata:
            yield name, NodeSuspect(in_full, "", f"missing, so {effect}; {reasons[0]}")


def missed_by_graph(config: Mapping[str, Any], file: GGUFFile, nodes: Iterable[Node]) -> list[NodeSuspect]:
    """`nodes` are a layer's. llama.cpp builds some of these steps into an architecture, and then needs no key."""
    done = {node.operation for node in nodes if "moe" in node.name}
    return [suspect for name, suspect in unsaid(config, file) if OPERATIONS.get(name) not in done]


def missed_by_family(checkpoint: Runner, other: Runner) -> list[NodeSuspect]:
    """The same from the family's record. A key counts even if our loader has made up for it, as others will not."""
    if not (checkpoint.config and other.model and other.model.config.mixture):
        return []
    family, file = other.model.config.family, adapted(other.model.file)
    assumed = {change.subject for quirk, change in file.adaptations if not quirk.harm}  # by llama.cpp as well
    if family.assumed_keys.get(key.GATING) == SIGMOID:
        assumed.add(f"{family.architecture}.{key.GATING}")
    return [each for name, each in unsaid(checkpoint.config, file) if family.reads(name) and each.name not in assumed]
