"""Any runner as the reference for a graph: a layer at a time, with the noise that rounding gives each value."""

import itertools
import math
from collections.abc import Iterator
from contextlib import nullcontext

import torch
from torch import Tensor

from workbench.diagnostics.compare.graph.walk import GraphWalk
from workbench.engine.taps import layer_of, tap_names
from workbench.kernels.quantized import FLOATS, Quant
from workbench.numerics.tolerance import Tolerance
from workbench.progress import progress
from workbench.runners.layers import LayerTrace, Rounding, Value, relative
from workbench.runners.llama_cpp.graph import Graph
from workbench.runners.llama_cpp.log import PrintedNode
from workbench.runners.own import Own
from workbench.runners.rounding import PRECISIONS, coarsest_type, rounding_error, with_rounding
from workbench.runners.runner import Can, Runner

GELU_TABLE = 5e-4  # ggml takes GELU from a table of float16, in its tanh form
DEFAULTS = 1e-3  # a cache of float16, and flash attention's sums in it
STEPS_IN_A_LAYER = 8  # that round


def rounding_of(runner: Runner, other: Runner) -> Rounding:
    """Returns the error of each product in this runner, as against the other in exact arithmetic."""
    quant, theirs = (coarsest_type(each.weights) if each.file else None for each in (runner, other))
    same_weights = quant == theirs or other.can == Can.GRAPH  # a log is taken to be of the same file
    of_weights = 0 if quant is None or same_weights else rounding_error(quant)
    precision = runner.precision or "float16"
    if Can.GRAPH in runner.can and quant == Quant.F32:
        precision = "float32"  # as its cache then is, in the exact run
    in_blocks = precision in ("int8", "unquantized") or bool(of_weights and quant not in FLOATS)
    return Rounding(math.hypot(PRECISIONS[precision].overall, of_weights), in_blocks)


def rounding_between(reference: Runner, subject: Runner, graph: Graph, exact: bool) -> Rounding:
    both = rounding_of(reference, subject), rounding_of(subject, reference)
    has_gelu = any("GELU" in node.operation or "GEGLU" in node.operation for node in graph.nodes)
    errors = *(each.error for each in both), GELU_TABLE * has_gelu, 0 if exact else DEFAULTS
    return Rounding(math.hypot(*errors), any(each.in_blocks for each in both))


def saved_value(name: str, rows: Tensor, layers: int, rounding: Rounding, total: float | None = None) -> Value:
    tolerance = Tolerance.estimated(rounding.error, STEPS_IN_A_LAYER * (layers + 1), len(rows))
    return Value(name, rows, torch.from_numpy(tolerance.noise).float(), total=total)


def stages_of_taps(runner: Runner, ids: list[int], rounding: Rounding) -> Iterator[LayerTrace]:
    """Where the workbench runs the model, its noise is simulated: in the finest precision that is as coarse."""
    taps, rounded = runner.trace(ids), None
    if runner.model:
        coarse = (name for name, each in PRECISIONS.items() if each.overall >= rounding.error / 2)
        rounded = Own(with_rounding(runner.model, next(coarse, "unquantized"))).trace(ids)
    depth = 1 + max(layer_of(tap) or 0 for tap in taps)
    in_order = [tap for tap in tap_names(depth) if tap in taps]
    for layer, names in itertools.groupby(in_order, lambda tap: -1 if tap == "embed" else layer_of(tap)):
        values = [saved_value(tap, taps[tap][:], depth if layer is None else layer + 1, rounding) for tap in names]
        for value in values:
            value.noise = relative(rounded[value.name][:] - value.rows, value.rows) if rounded else value.noise
        if layer is not None or "logits" in taps:
            yield LayerTrace(layer, values)


def stages_of_graph(graph: Graph, rounding: Rounding) -> Iterator[LayerTrace]:
    """A layer ends at the last node that bears its number, and the embedding where the first layer's nodes begin."""
    nodes = [node for node in graph.nodes if node.width and node.origin is node]
    ends: dict[int | None, int] = {node.layer: place + 1 for place, node in enumerate(nodes) if node.layer is not None}
    ends = {-1: next((place for place, node in enumerate(nodes) if node.layer is not None), 0)} | ends
    ends |= {None: len(nodes)} if graph.whole else {}
    for depth, (start, (layer, end)) in enumerate(zip([0, *ends.values()], ends.items(), strict=False)):
        values = [
            saved_value(node.name, node.rows(), depth, rounding, node.total if isinstance(node, PrintedNode) else None)
            for node in nodes[start:end]
        ]
        if values:
            yield LayerTrace(layer, values)


def walk_along(reference: Runner, ids: list[int], walk: GraphWalk, rounding: Rounding) -> None:
    if Can.WALK in reference.can:
        return reference.walk(ids, set(walk.index.nodes), rounding, walk.settle)
    with reference.graph(ids, len(ids), exact=True) if Can.GRAPH in reference.can else nullcontext() as graph:
        stages = stages_of_graph(graph, rounding) if graph else stages_of_taps(reference, ids, rounding)
        for stage in progress(stages, "Pairing layers"):
            walk.settle(stage)
