"""Each kind of side as a reference: a run of stages, with the noise that rounding gives their values."""

import itertools
import math
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from workbench.diagnostics.compare.graph.walk import Walk
from workbench.diagnostics.compare.sides import LlamaCppSide, LogSide, Side, TransformersSide, run
from workbench.display.progress import progress
from workbench.engine.taps import tap_names
from workbench.kernels.quantized import FLOATS, Quant
from workbench.runners.layers import Rounding, Stage, Value, relative, run_stages
from workbench.runners.llama_cpp.graph import Graph
from workbench.runners.llama_cpp.log import PrintedNode
from workbench.runners.rounding import PRECISIONS, coarsest_type, rounding_error, with_rounding

GELU_TABLE = 5e-4  # ggml takes GELU from a table of float16, in its tanh form
DEFAULTS = 1e-3  # a cache of float16, and flash attention's sums in it
STEPS_IN_A_LAYER = 8  # that round. Their errors add up like the steps of a random walk.


def weight_type(side: Side) -> Quant | None:
    tensors = side.engine.file.tensors if isinstance(side, LlamaCppSide) else side.model and side.tensors
    return coarsest_type(tensors) if tensors else None


def rounding_of(side: Side, other: Side) -> Rounding:
    """Returns the error of each product in this side, as against the other in exact arithmetic."""
    quant, precision = weight_type(side), side.precision or "float16"
    of_weights = rounding_error(quant) if quant is not None and weight_type(other) != quant else 0
    of_weights *= not isinstance(other, LogSide)  # which is taken to be of the same file
    if isinstance(side, LlamaCppSide) and quant == Quant.F32:
        precision = "float32"  # as its cache then is, in the exact run
    in_blocks = precision in ("int8", "unquantized") or bool(of_weights and quant not in FLOATS)
    return Rounding(math.hypot(PRECISIONS[precision].overall, of_weights), in_blocks)


def rounding_between(reference: Side, subject: Side, graph: Graph, exact: bool) -> Rounding:
    both = rounding_of(reference, subject), rounding_of(subject, reference)
    has_gelu = any("GELU" in node.operation or "GEGLU" in node.operation for node in graph.nodes)
    errors = *(each.error for each in both), GELU_TABLE * has_gelu, 0 if exact else DEFAULTS
    return Rounding(math.hypot(*errors), any(each.in_blocks for each in both))


def saved_value(name: str, rows: Tensor, layers: int, rounding: Rounding, total: float | None = None) -> Value:
    noise = rounding.error * math.sqrt(STEPS_IN_A_LAYER * (layers + 1))
    return Value(name, rows, torch.full([len(rows)], noise), total=total)


def stages_of_taps(side: Side, ids: list[int], rounding: Rounding) -> Iterator[Stage]:
    """Where the workbench runs the side, its noise is simulated: in the finest precision that is as coarse."""
    taps, rounded = side.trace(ids), None
    if side.model:
        coarse = (name for name, each in PRECISIONS.items() if each.overall >= rounding.error / 2)
        precision = next(coarse, "unquantized")
        rounded = run(with_rounding(side.model, precision), ids)
    depth = 1 + max((int(tap.split(".")[1]) for tap in taps if "." in tap), default=0)

    def layer_of(tap: str) -> int | None:
        return int(tap.split(".")[1]) if "." in tap else -1 if tap == "embed" else None

    for layer, names in itertools.groupby([tap for tap in tap_names(depth) if tap in taps], layer_of):
        values = [saved_value(tap, taps[tap][:], depth if layer is None else layer + 1, rounding) for tap in names]
        for value in values:
            value.noise = relative(rounded[value.name][:] - value.rows, value.rows) if rounded else value.noise
        if layer is not None or "logits" in taps:
            yield Stage(layer, values)


def stages_of_graph(graph: Graph, rounding: Rounding) -> Iterator[Stage]:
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
            yield Stage(layer, values)


def walk_along(reference: Side, ids: list[int], walk: Walk, rounding: Rounding) -> None:
    def follow(stages: Iterable[Stage]) -> None:
        for stage in progress(stages, "Pairing layers"):
            walk.settle(stage)

    if isinstance(reference, TransformersSide):
        run_stages(reference.module, ids, set(walk.index.nodes), rounding, walk.settle)
    elif isinstance(reference, LlamaCppSide):
        with reference.engine.graph(ids, len(ids), exact=True) as own:
            follow(stages_of_graph(own, rounding))
    elif isinstance(reference, LogSide):
        follow(stages_of_graph(reference.graph, rounding))
    else:
        follow(stages_of_taps(reference, ids, rounding))
