"""The table that a reviewer asks for: model, benchmark, score, and whether it matches the baseline."""

import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from workbench.arguments import PathLike, Threads, public
from workbench.display.document import Part, Row, Table
from workbench.errors import WorkbenchError
from workbench.faults.fault import Fault
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.source import DEFAULT_SOURCE, Source, packaged
from workbench.measure.divergence import BackendNoise, Divergence, Predictions, backend_noise, predictions
from workbench.measure.evaluation import pairing, published
from workbench.measure.evaluation.evaluate import prepare, run
from workbench.measure.evaluation.pairing import BASELINE, UNPAIRED, Line
from workbench.measure.evaluation.scores import Score
from workbench.measure.evaluation.settings import EvalSettings, names
from workbench.measure.perplexity import Chunks, Context, Perplexity, chunks_of, cut, score_chunks
from workbench.measure.speed import decode_speed
from workbench.model import Model, as_model
from workbench.numerics.statistics import BETTER, MARGIN, MATCHES, TOO_FEW, WORSE
from workbench.result import Advice, Skipped, Verdict, result
from workbench.text.turn import has_turn

if TYPE_CHECKING:
    import pandas as pd

SHOWN_FLIPS = 25  # for each line of the table; `flips` has them all


@dataclass(frozen=True)
class Entrant:
    name: str
    sha256: str
    size: int
    faults: tuple[str, ...]
    tokens_per_second: float | None  # of decoding. A fault's speed is not measured.
    _file: GGUFFile


@result
class Validation(Verdict):
    models: list[Entrant]  # the baseline first
    notes: list[str]
    _lines: list[Line]
    _derived = ("rows", "flipped")

    @property
    def _found(self) -> bool:
        """A candidate was shown to be worse. If none was, that is not to say that they all match."""
        return any(line.verdict == WORSE for line in self._lines)

    @property
    def rows(self) -> list[Row]:
        return [line.numbers() for line in self._lines]

    @property
    def flipped(self) -> list[Row]:
        return [flip for line in self._lines for flip in line._flips]

    @property
    def flips(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.flipped, columns=["model", "item", "flip", "baseline", "candidate"])

    @property
    def _headline(self) -> str:
        baseline, verdicts = self.models[0].name, [line.verdict for line in self._lines if line.verdict != BASELINE]
        if not verdicts:
            return f"{baseline} was scored alone. Give candidates or faults to compare with it"
        worse: dict[str, list[str]] = {}
        for line in self._lines:
            if line.verdict == WORSE:
                worse.setdefault(line.model, []).append(line.benchmark)
        if worse:
            return f"Worse than {baseline}: " + "; ".join(f"{name} on {', '.join(on)}" for name, on in worse.items())
        if set(verdicts) == {MATCHES}:
            return f"Every candidate matches {baseline}"
        counts = [
            f"{kind} in {verdicts.count(kind)}" for kind in (TOO_FEW, UNPAIRED, BETTER, MATCHES) if kind in verdicts
        ]
        return f"Against {baseline}: {', '.join(counts)} of {len(verdicts)} comparisons"

    def _advice(self) -> Advice | None:
        files = {model.name for model in self.models if not model.faults}
        if not (worse := [line for line in self._lines if line.verdict == WORSE and line.model in files]):
            return None
        name, baseline = worse[0].model, self.models[0].name
        cause = "; ".join(f"{line.model} is worse on {line.benchmark}" for line in worse)
        remedy = "To see whether quantization alone explains it:"
        return Advice(
            f"{name} scores worse than {baseline}", f"{cause}.", remedy, ["workbench", "compare", baseline, name]
        )

    def plot(self) -> Any:
        """Each score with its interval, and any figure that was published for the same model."""
        from workbench.display.measure_plots import score_intervals

        marks = {(m.name, mark.task): mark.value for m in self.models for mark in published.marks_for(m._file)}
        return score_intervals(self.table, marks, f"published in {published.CREDIT}")

    def plot_costs(self) -> Any:
        """Quality against size and speed, for the files as they are."""
        from workbench.display.measure_plots import quality_against_cost

        costs = {m.name: (m.size / 1e6, m.tokens_per_second) for m in self.models if m.tokens_per_second is not None}
        if not costs:
            raise WorkbenchError("Every model here has a fault, and only files as they are have their speed measured.")
        return quality_against_cost(self.table, costs)

    def _rows(self) -> Sequence[Row]:
        return self.rows

    def _parts(self) -> Sequence[Part]:
        flips = [flip for line in self._lines for flip in line._flips[:SHOWN_FLIPS]]
        count = len(self.flipped)
        files = [
            {"file": m.name, "MB": m.size / 1e6, "decode tok/s": m.tokens_per_second, "SHA-256": m.sha256[:16]}
            for m in self.models
        ]
        return [
            Table("Scores", [line.row() for line in self._lines]),
            Table(f"Items that flipped ({count if len(flips) == count else f'{len(flips)} of {count}'})", flips, True),
            Table("Models", files, folded=True),
            *self.notes,
        ]


@dataclass(frozen=True)
class Measured:
    entrant: Entrant
    perplexity: Perplexity | None
    divergence: Divergence | None  # from the baseline, where both are given the very same tokens
    tokens: list[int]  # of perplexity's text
    scores: list[Score]
    backend: str

    def lines(self, baseline: "Measured", margin: float) -> Iterator[Line]:
        name = self.entrant.name
        if self.perplexity is not None and baseline.perplexity is not None:
            # A loss per token depends on what the tokens are, and on what frames them.
            if self is baseline or (self.tokens, self.perplexity.chat) != (baseline.tokens, baseline.perplexity.chat):
                line = pairing.perplexity_line(name, self.perplexity)
                yield line if self is baseline else replace(line, verdict=UNPAIRED)
            else:
                line = pairing.pair_perplexities(name, baseline.perplexity, self.perplexity, margin)
                found = self.divergence
                yield replace(line, kl=found.mean_kl, top_agreement=float(found.agrees.mean())) if found else line
        for before, score in zip(baseline.scores, self.scores, strict=True):
            yield (
                pairing.score_line(name, score)
                if self is baseline
                else pairing.pair_scores(name, before, score, margin)
            )


def default_text() -> str:
    return packaged("data/udhr/eng.txt").read_text("utf-8").removesuffix("\n")


def name_of_text(text: str | None) -> str:
    return "the Universal Declaration of Human Rights" if text is None else f"a text of {len(text):,} characters"


def listed(given: Any) -> list[Any]:
    """A list, from a list or from one of its items."""
    return [given] if isinstance(given, str | os.PathLike | Model | Fault) else list(given)


def distinct_name(model: Model, taken: Sequence[str]) -> str:
    """Two files may share a name, as those of two publishers often do."""
    choices = [
        model.name,
        f"{model.file.paths[0].absolute().parent.name}/{model.name}",
        f"{model.name} ({len(taken) + 1})",
    ]
    return next(name for name in choices if name not in taken)


def gaps(baseline: Measured, lines: Sequence[Line]) -> Iterator[Skipped]:
    broken = [score.task for score in baseline.scores if not score.finite]
    if baseline.perplexity is not None and not baseline.perplexity.ok:
        broken.append("perplexity")
    for task in broken:
        yield Skipped(task, "The baseline gives NaN, so nothing can be measured against it.", essential=True)
    decided = {line.model for line in lines if line.verdict not in (UNPAIRED, TOO_FEW)}
    for line in lines:  # a candidate of which nothing was shown has not passed
        check, essential = f"{line.model} on {line.benchmark}", line.model not in decided
        if line.verdict == UNPAIRED and line.benchmark not in broken:
            reason = "Its tokens or their framing differ from the baseline's, or the metric is no mean over items."
            yield Skipped(check, reason, essential)
        elif line.verdict == TOO_FEW and essential:
            yield Skipped(check, "There are too few items to tell. Give more, or a longer text.", essential)
    yield from (gap for score in baseline.scores for gap in score.gaps)


def on_text(model: Model, expected: Predictions, chunks: Chunks) -> tuple[Perplexity, Divergence | None]:
    same_vocabulary = model.config.vocab_size == expected.reference.config.vocab_size
    if not same_vocabulary or chunks.ids != expected.chunks:
        return score_chunks(model, chunks), None
    found = expected.against(model)
    return Perplexity.of(model, chunks, found.losses), found


def method_notes(measured: Sequence[Measured], margin: float, text_name: str, noise: BackendNoise | None) -> list[str]:
    notes = list[str]()
    if (first := measured[0].perplexity) is not None:
        notes.append(f"perplexity: llama-perplexity's method on {text_name}, in chunks of {first.context}.")
        notes.append(first._note)
    notes += [str(noise)] if noise else []
    notes += [score.note for each in measured for score in each.scores]
    notes += [published.note_for(each.entrant._file) for each in measured]
    notes.append(
        f"Each model is paired with the baseline, item by item. Worse or better: p < 0.05, and a change of at least "
        f"{margin * 20:g} in 100. Matches: the 95% interval of the change is within {margin * 100:g} in 100. Changes "
        "in accuracy are absolute, and others are relative. More gibberish, by the same test, is also worse."
    )
    return [note for note in dict.fromkeys(notes) if note]


@public
def validate(
    baseline: Model | Source = DEFAULT_SOURCE, candidates: Model | Source | Iterable[Model | Source] = (),
    faults: str | Fault | Iterable[str | Fault] = (), tasks: PathLike | Iterable[PathLike] = "perplexity", *,
    text: str | None = None, context: Context = 512, margin: float = MARGIN,
    backend: str = "auto", threads: Threads | None = None, **options: Any,
) -> Validation:  # fmt: skip
    """Scores the baseline, each candidate, and the baseline with each fault. "a,b" makes two faults at once.

    `tasks` are "perplexity", of `text`, and those of `evaluate`, whose options apply.
    """
    settings, tasks, candidates = EvalSettings(**options), names(tasks), listed(candidates)
    if not tasks:
        raise WorkbenchError("Name at least one task, such as perplexity, mmlu, humaneval or ifeval.")
    if not 0 < margin < 1:
        raise WorkbenchError(f"The margin is a share between 0 and 1, such as 0.05 for 5 points, not {margin}.")

    def loaded(model: Model | Source) -> Model:
        return as_model(model, backend, threads)

    # Mistakes in the request come to light before the first long run.
    base = loaded(baseline)
    faulty = [base.with_fault(*(names(fault) if isinstance(fault, str) else [fault])) for fault in listed(faults)]
    for candidate in candidates:
        if not isinstance(candidate, Model):
            open_gguf(candidate)
    benchmarks = prepare([task for task in tasks if task != "perplexity"], settings)
    passage, measured = default_text() if text is None else text, list[Measured]()

    # The baseline decides for all whether the text is framed as a turn. `chat` asks that only of the harness's tasks.
    chat = False if settings.chat is False else None
    chunks = chunks_of(base, passage, context, chat) if "perplexity" in tasks else None
    noise = None
    with predictions(base, chunks.ids, chunks.first) if chunks else nullcontext() as expected:
        for model in map(loaded, [base, *candidates, *faulty]):
            scored, found = None, None
            if chunks and expected:
                alike = chunks.chat and has_turn(model.tokenizer)
                own = chunks if model is base else cut(model, passage, context, alike)
                scored, found = on_text(model, expected, own)
                if scored.ok and not (noise or model.faults or model.precision == "float32"):
                    noise = backend_noise(model, own)
            tokens = model.tokenizer.encode(passage, add_bos=False, special=False) if scored is not None else []
            evaluation = run(model, benchmarks)
            speed = None if model.faults else decode_speed(model)
            name = distinct_name(model, [each.entrant.name for each in measured])
            entrant = Entrant(name, evaluation.sha256, model.file.size, model.faults, speed, model.file)
            measured.append(Measured(entrant, scored, found, tokens, evaluation.scores, model.backend.name))

    by_model = [list(each.lines(measured[0], margin)) for each in measured]
    lines = [line for on_benchmark in zip(*by_model, strict=True) for line in on_benchmark]
    return Validation(
        [each.entrant for each in measured],
        method_notes(measured, margin, name_of_text(text), noise),
        lines,
        checked=list(dict.fromkeys(line.benchmark for line in lines if line.verdict != UNPAIRED)),
        unchecked=list(gaps(measured[0], lines)),
        backend=", ".join(dict.fromkeys(each.backend for each in measured)),
    )
