"""Compares llama.cpp, or its log, with any other side."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from workbench.diagnostics.compare.graph.divergence import Agreement, Parting
from workbench.diagnostics.compare.graph.match import Match, rms
from workbench.diagnostics.compare.graph.references import rounding_between, walk_along
from workbench.diagnostics.compare.graph.relations import Weights, layer_of
from workbench.diagnostics.compare.graph.result import GraphComparison, Suspect
from workbench.diagnostics.compare.graph.suspects import name_suspects, stretch_of
from workbench.diagnostics.compare.graph.tokens import compare_tokenizers, filled_out, ids_of
from workbench.diagnostics.compare.graph.walk import Walk, pair_of
from workbench.diagnostics.compare.inside import Layout, look_inside
from workbench.diagnostics.compare.sides import LlamaCppSide, LogSide, Side, TransformersSide, backends_of, check_ids
from workbench.display.document import some, spans
from workbench.engine.memory import check_room
from workbench.files.container import GGUFFile
from workbench.kernels.quantized import FLOATS
from workbench.model import Prompt
from workbench.result import Skipped
from workbench.runners.llama_cpp.graph import Graph, Node, upstream
from workbench.runners.llama_cpp.llama_cpp import LlamaCpp
from workbench.runners.rounding import PRECISIONS, coarsest_type, rounding_error

COARSE = 0.025  # rounding beyond that of 6 bits hides too much for a pass
QUANTIZED_ERROR = 0.3  # the most that quantization makes of the first products
COPIES_OF_LOGITS = 14  # that are held at the peak, which far outweigh a layer's values
READ_IN_PART = ("GET_ROWS", "MUL_MAT_ID")  # only the rows of the tokens, or of the experts, that came up
ASK_FOR_F16 = "Convert with --outtype f16, and compare that file."
PLACES = {-1: "in the embedding", None: "after the last layer"}


def shows_less(side: Side) -> tuple[bool, bool]:
    return isinstance(side, LogSide), isinstance(side, LlamaCppSide)


def may_be_quantization(parting: Parting, match: Match) -> bool:
    """A log does not give its weights' type, but one product that agrees as in float16 shows it."""

    def has_product(nodes: Iterable[Node], *operations: str) -> bool:
        return any(node.operation in operations and node.weights for node in nodes)

    if any(has_product(upstream(node), "MUL_MAT") for node in parting.agreed):
        return False
    return (
        has_product(stretch_of(match.node, parting), "MUL_MAT", "GET_ROWS")
        and float(rms(match.errors)) < QUANTIZED_ERROR
    )


class Examination:
    """The `subject` has the graph. Of two such sides, it is the one that shows less, or else B."""

    def __init__(self, a: Side, b: Side) -> None:
        self.a, self.b = a, b
        self.reference, self.subject = sorted((a, b), key=shows_less)
        self.file = self.subject.engine.file if isinstance(self.subject, LlamaCppSide) else None
        model = self.reference.module if isinstance(self.reference, TransformersSide) else None
        self.config = model.config.get_text_config().to_dict() if model else {}
        self.weights = Weights(model, self.file.tensors) if model and self.file else None
        self.checked, self.gaps = list[str](), list[Skipped]()

    def walk(self, ids: list[int], graph: Graph, exact: bool) -> Walk:
        epsilons = [value for name, value in self.config.items() if "eps" in name and isinstance(value, float)]
        walk = Walk(Agreement(graph, self.weights.module_of if self.weights else str, epsilons))
        walk_along(self.reference, ids, walk, rounding_between(self.reference, self.subject, graph, exact))
        return walk

    def pairs_of(self, walk: Walk) -> GraphComparison:
        return GraphComparison(self.a.name, self.b.name, list(walk.pairs.values()), None, [], None, [])

    def outcome(self, walk: Walk) -> GraphComparison:
        if walk.parting and (walk.parting.match or walk.graph.whole):
            return self.with_parting(walk, walk.parting)
        if walk.reached != "logits":
            if walk.blind:
                reason = f"Rounding there could hide any fault. {ASK_FOR_F16}"
            elif walk.graph.whole:
                reason = f"{self.reference.name} goes no further."
            else:
                reason = "The log is filtered or cut short. The tools sometimes lose their last lines, so run it again."
            self.gaps.append(Skipped(f"what follows {walk.reached or 'the tokens'}", reason, essential=True))
        return self.pairs_of(walk)

    def with_parting(self, walk: Walk, parting: Parting) -> GraphComparison:
        comparison = replace(
            self.pairs_of(walk), layer=parting.layer and max(0, parting.layer), last_agreeing=parting.last,
            _place=PLACES.get(parting.layer, f"in layer {parting.layer}"),
            _remedy="No node is like its result. Is that part in the graph, and are both sides the same model?",
        )  # fmt: skip
        if not (match := parting.match):
            return comparison
        first, counted = pair_of(match, parting.layer), match.floors.isfinite()
        heads = Layout(match.node.shape[-1] if match.a.shape[1] == match.node.width else None)
        a, b = (match.a, match.b) if self.reference is self.a else (match.b, match.a)
        return replace(
            comparison, first_differing=first, inside=look_inside(first, a[counted], b[counted], heads),
            evidence=name_suspects(parting, walk.graph, self.file, self.weights, self.config),
            _remedy=f"Read how the converter writes the suspects, and then the code that builds {first.node}.",
        )  # fmt: skip

    def of_a_log(self, log: LogSide, ids: list[int]) -> GraphComparison:
        walk = self.walk(ids, log.graph, exact=False)
        self.checked.append("the sums and corners of the log's nodes")
        self.gaps.append(Skipped("the values that the log leaves out", "It has the first and last three on each axis."))
        comparison, parting = self.outcome(walk), walk.parting
        if comparison.inside:
            comparison = replace(comparison, notes=["Positions and features are counted among those that the log has."])
        if log.precision in ("int8", "unquantized") and not comparison._place:
            self.gaps.append(Skipped("faults under the noise of quantization", ASK_FOR_F16, log.precision != "int8"))
        if log.precision or not (parting and parting.match and may_be_quantization(parting, parting.match)):
            return comparison
        first = pair_of(parting.match, parting.layer)
        reason = (
            f"{first.node} is off by {first.error:.2g}, which is a fault if the file is F16, and may be rounding if it "
            f"is not. State the precision, as `precision` or --precision: {', '.join(PRECISIONS)}."
        )
        self.gaps.insert(0, Skipped("whether the error is rounding (state the precision)", reason, essential=True))
        return self.pairs_of(walk)

    def of_a_build(self, engine: LlamaCpp, ids: list[int]) -> GraphComparison:
        ids, prompt_length = filled_out(ids, engine.file)
        with engine.graph(ids, len(ids), exact=True) as graph:
            comparison = self.outcome(self.walk(ids, graph, exact=True))
        self.checked.append(f"{len(ids)} tokens, with a float32 cache and no flash attention")
        if comparison._place:
            return comparison
        with engine.graph(ids, prompt_length, exact=False) as graph:
            usual = self.outcome(self.walk(ids, graph, exact=False))
        self.checked.append(f"the same with the build's defaults, decoding from position {prompt_length}")
        self.gaps += self.out_of_reach(engine.file, len(ids))
        if not usual._place:
            return self.with_unread_rows(comparison, graph)
        remedy = (
            "All agrees in one batch with a float32 cache, no flash attention and no GPU. So read the kernels and the "
            f"cache, not the converter. Positions from {prompt_length} on were decoded one by one."
        )
        return replace(usual, _place=f"{usual._place}, only with the build's defaults", evidence=(), _remedy=remedy)

    def with_unread_rows(self, comparison: GraphComparison, graph: Graph) -> GraphComparison:
        """No run reads every token's embedding or every expert, so these are held against the checkpoint's."""
        if not self.weights:
            return comparison
        read = {name: node.operation for node in graph.nodes if node.operation in READ_IN_PART for name in node.weights}
        rows = {name: self.weights.damaged_rows(name) for name in read}
        if unpaired := [name for name, found in rows.items() if found is None]:
            reason = f"No weight of the checkpoint was found equal to {some(unpaired)}."
            self.gaps.append(Skipped("embeddings or experts that the text does not use", reason))
        damaged = [
            Suspect(name, read[name], f"differs from the checkpoint in rows {spans(found.tolist())}")
            for name, found in rows.items() if found is not None and len(found)
        ]  # fmt: skip
        if not damaged:
            return comparison
        return replace(
            comparison, layer=layer_of(damaged[0].name) or 0, evidence=damaged,
            _place="in weights that the text does not use", _remedy="Read how the converter writes those rows.",
        )  # fmt: skip

    def out_of_reach(self, file: GGUFFile, tokens: int) -> Iterator[Skipped]:
        if (quant := coarsest_type(file.tensors)) not in FLOATS:
            yield Skipped(f"faults under the noise of {quant.name}", ASK_FOR_F16, rounding_error(quant) > COARSE)
        stored, asked = (
            file.metadata.get(f"{file.architecture}.attention.sliding_window"),
            self.config.get("sliding_window"),
        )
        if windows := [each for each in (asked, stored) if isinstance(each, int) and each >= tokens]:
            differ = len(set(windows)) > 1
            reason = f"The config has {asked} and the file {stored}, but" if differ else f"It is {windows[0]}, and"
            yield Skipped("the sliding window", f"{reason} only {tokens} tokens were run. Give a longer text.", differ)


def compare_graphs(a: Side, b: Side, text: Prompt | None) -> GraphComparison:
    exam = Examination(a, b)
    reference, subject = exam.reference, exam.subject
    ids = ids_of(text, reference, subject)
    if isinstance(reference, TransformersSide):
        check_ids(ids, vocabulary := reference.module.get_input_embeddings().num_embeddings, reference.name)
        check_room("A comparison", len(ids), 4 * COPIES_OF_LOGITS * vocabulary)
    if isinstance(subject, LlamaCppSide):
        comparison = exam.of_a_build(subject.engine, ids)
    else:
        assert isinstance(subject, LogSide)
        comparison = exam.of_a_log(subject, ids)
    difference, gap = compare_tokenizers(a, b, text)
    checked = exam.checked + ([] if gap else ["the token ids"])
    gaps = list(dict.fromkeys([*exam.gaps, *([gap] if gap else [])]))
    return replace(comparison, tokenizers=difference, checked=checked, unchecked=gaps, backend=backends_of(a, b))
