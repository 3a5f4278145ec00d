"""Compares a graph of llama.cpp's, from a build or a log, with any runner. Values and nodes pair by their content."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace

from workbench.diagnostics.compare.graph.match import rms
from workbench.diagnostics.compare.graph.references import rounding_between, walk_along
from workbench.diagnostics.compare.graph.relations import Partners
from workbench.diagnostics.compare.graph.suspects import name_suspects, stretch_of
from workbench.diagnostics.compare.graph.walk import Agreement, Divergence, GraphWalk, pair_of
from workbench.diagnostics.compare.inside import HeadLayout, look_inside
from workbench.diagnostics.compare.result import Comparison, NodeSuspect
from workbench.display.document import some, spans
from workbench.engine.memory import check_room
from workbench.engine.taps import layer_of
from workbench.errors import WorkbenchError
from workbench.files.container import GGUFFile
from workbench.kernels.quantized import FLOATS
from workbench.numerics.tolerance import MARGIN, unproven_precision
from workbench.result import Skipped
from workbench.runners.llama_cpp.graph import Node, upstream
from workbench.runners.rounding import coarsest_type, rounding_error
from workbench.runners.runner import Can, Runner

COARSE = 0.025  # rounding beyond that of 6 bits hides too much for a pass
QUANTIZED_ERROR = 0.3  # the most that quantization makes of the first products
COPIES_OF_LOGITS = 14  # that are held at the peak, which far outweigh a layer's values
READ_IN_PART = ("GET_ROWS", "MUL_MAT_ID")  # only the rows of the tokens, or of the experts, that came up
SHORTEST = 11  # tokens: a smaller prime is too likely to be the length of some other axis
FILLER = 5  # the first of the ids that fill a text out; the very first few are special
ASK_FOR_F16 = "Convert with --outtype f16, and compare that file."
PLACES = {-1: "in the embedding", None: "after the last layer"}


def shows_less(runner: Runner) -> tuple[bool, bool]:
    return (True, Can.LIVE not in runner.can) if Can.GRAPH in runner.can else (False, False)


def token_counts(file: GGUFFile) -> Iterator[int]:
    """Yields the lengths by which a tensor's axis of tokens can be known: primes that divide none of its sizes."""
    sizes = {size for tensor in file.tensors.values() for size in tensor.shape}
    sizes |= {value for key, value in file.metadata.items() if type(value) is int and "count" in key and value}
    for count in itertools.count(SHORTEST):
        if all(count % factor for factor in range(2, int(count**0.5) + 1)) and all(size % count for size in sizes):
            yield count


def may_be_quantization(divergence: Divergence | None) -> bool:
    """A log does not give its weights' type, but one product that agrees far better than this one shows it."""

    def has_product(nodes: Iterable[Node], *operations: str) -> bool:
        return any(node.operation in operations and node.weights for node in nodes)

    if not (divergence and (match := divergence.match)) or rms(match.errors) >= QUANTIZED_ERROR:
        return False
    closer = (node for node, pair in divergence.agreed.items() if MARGIN * pair.error < rms(match.errors))
    if any(has_product(upstream(node), "MUL_MAT") for node in closer):
        return False
    return has_product(stretch_of(match.node, divergence), "MUL_MAT", "GET_ROWS")


class GraphPairing:
    """The `subject` has the graph. Of two such runners, it is the one that shows less, or else B."""

    def __init__(self, a: Runner, b: Runner) -> None:
        self.reference, self.subject = reference, subject = sorted((a, b), key=shows_less)
        self.blank = Comparison(a.name, b.name, [], backend=reference.model.backend.name if reference.model else None)
        self.reference_is_a = reference is a
        self.partners = Partners(reference, subject.weights) if reference.module and subject.weights else None
        self.checked, self.skipped = list[str](), list[Skipped]()

    def walk(self, ids: list[int], prompt_length: int, exact: bool) -> tuple[GraphWalk, Comparison]:
        config = self.reference.config
        epsilons = [value for name, value in config.items() if "eps" in name and isinstance(value, float)]
        with self.subject.graph(ids, prompt_length, exact) as graph:
            walk = GraphWalk(Agreement(graph, self.partners.module_of if self.partners else str, epsilons))
            walk_along(self.reference, ids, walk, rounding_between(self.reference, self.subject, graph, exact))
            return walk, self.outcome(walk)

    def outcome(self, walk: GraphWalk) -> Comparison:
        comparison = replace(self.blank, taps=list(walk.pairs.values()))
        if walk.divergence and (walk.divergence.match or walk.graph.whole):
            return self.with_cause(comparison, walk, walk.divergence)
        if walk.reached != "logits":
            if walk.blind:
                reason = f"Rounding there could hide any fault. {ASK_FOR_F16}"
            elif walk.graph.whole:
                reason = f"{self.reference.name} goes no further."
            else:
                reason = "The log is filtered or cut short. The tools sometimes lose their last lines, so run it again."
            self.skipped.append(Skipped(f"what follows {walk.reached or 'the tokens'}", reason, essential=True))
        return comparison

    def with_cause(self, comparison: Comparison, walk: GraphWalk, divergence: Divergence) -> Comparison:
        layer = divergence.layer
        comparison = replace(
            comparison,
            layer=layer and max(0, layer),
            last_agreeing=divergence.last,
            _place=PLACES.get(layer, f"in layer {layer}"),
            _remedy="No node is like its result. Is that part in the graph, and are both the same model?",
        )
        if not (match := divergence.match):
            return comparison
        first, counted = pair_of(match, layer), match.tolerances.isfinite()
        heads = HeadLayout(match.node.shape[-1] if match.a.shape[1] == match.node.width else None)
        a, b = (match.a, match.b) if self.reference_is_a else (match.b, match.a)
        return replace(
            comparison,
            first_differing=first,
            inside=look_inside(first, a[counted], b[counted], heads),
            evidence=name_suspects(divergence, walk.graph, self.subject.file, self.partners, self.reference.config),
            _remedy=f"Read how the suspects are written and loaded, and then the code that builds {first.node}.",
        )

    def of_a_log(self, ids: list[int]) -> Comparison:
        (walk, comparison), precision = self.walk(ids, len(ids), exact=False), self.subject.precision
        self.checked.append("the sums and corners of the log's nodes")
        if precision in ("int8", "unquantized") and not comparison._place:
            self.skipped.append(Skipped("faults under the noise of quantization", ASK_FOR_F16, precision != "int8"))
        if not precision and may_be_quantization(walk.divergence):
            self.skipped.insert(0, unproven_precision("The first products", "int8"))
            return replace(self.blank, taps=comparison.taps)
        note = "Positions and features are counted among those that the log has."
        return replace(comparison, notes=[note] if comparison.inside else [])

    def of_a_build(self, ids: list[int], file: GGUFFile) -> Comparison:
        """The text is filled out to one telling length, and decoding begins at the one before."""
        prompt_length, length = next(pair for pair in itertools.pairwise(token_counts(file)) if pair[1] >= len(ids))
        ids = [*ids, *range(FILLER, FILLER + length - len(ids))]
        _, comparison = self.walk(ids, length, exact=True)
        self.checked.append(f"{length} tokens, with a float32 cache and no flash attention")
        if comparison._place:
            return comparison
        walk, usual = self.walk(ids, prompt_length, exact=False)
        self.checked.append(f"the same with the build's defaults, decoding from position {prompt_length}")
        if (quant := coarsest_type(file.tensors)) not in FLOATS:
            too_coarse = rounding_error(quant) > COARSE
            self.skipped.append(Skipped(f"faults under the noise of {quant.name}", ASK_FOR_F16, too_coarse))
        if not usual._place:
            return self.with_unread_rows(comparison, walk.graph.nodes, self.partners) if self.partners else comparison
        remedy = (
            "All agrees in one batch with a float32 cache, no flash attention and no GPU. So read the kernels and the "
            f"cache, not the converter. Positions from {prompt_length} on were decoded one by one."
        )
        return replace(usual, _place=f"{usual._place}, only with the build's defaults", evidence=(), _remedy=remedy)

    def with_unread_rows(self, comparison: Comparison, nodes: list[Node], partners: Partners) -> Comparison:
        """No run reads every token's embedding or every expert, so these are held against the checkpoint's."""
        read = {name: node.operation for node in nodes if node.operation in READ_IN_PART for name in node.weights}
        rows = {name: partners.damaged_rows(name) for name in read}
        if unpaired := [name for name, found in rows.items() if found is None]:
            reason = f"No weight of the checkpoint was found equal to {some(unpaired)}."
            self.skipped.append(Skipped("embeddings or experts that the text does not use", reason))
        damaged = [
            NodeSuspect(name, read[name], f"differs from the checkpoint in rows {spans(found)}")
            for name, found in rows.items()
            if found
        ]
        if not damaged:
            return comparison
        place, remedy = "in weights that the text does not use", "Read how the converter writes those rows."
        return replace(comparison, layer=layer_of(damaged[0].name) or 0, evidence=damaged, _place=place, _remedy=remedy)


def compare_graphs(a: Runner, b: Runner, ids: list[int]) -> Comparison:
    if a.ids and b.ids and a.ids != b.ids:
        raise WorkbenchError(f"{a.name} and {b.name} are of different tokens. Run both on one prompt.")
    pairing = GraphPairing(a, b)
    if Can.WALK in pairing.reference.can:
        check_room("A comparison", len(ids), 4 * COPIES_OF_LOGITS * (pairing.reference.vocab_size or 0))
    comparison = pairing.of_a_build(ids, file) if (file := pairing.subject.file) else pairing.of_a_log(ids)
    return replace(comparison, checked=pairing.checked, unchecked=pairing.skipped)
