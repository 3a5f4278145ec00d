"""The table that a reviewer asks for: model, benchmark, score, and whether it matches the baseline."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from more_itertools import map_reduce

from workbench.arguments import PathLike, Threads, public
from workbench.display.document import Part, Row, Table
from workbench.errors import WorkbenchError
from workbench.faults.fault import Fault
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.measure.evaluation.evaluate import prepare, run
from workbench.measure.evaluation.pairing import BASELINE, FLIP_COLUMNS, UNPAIRED, Line, TextScore, line_of
from workbench.measure.evaluation.scores import Score
from workbench.measure.options import EvalSettings, distinct_name, listed, names, text_or_default
from workbench.measure.perplexity import Context, Predictions, backend_noise, cut
from workbench.measure.speed import decode_speed
from workbench.model import Model, as_model
from workbench.numerics.statistics import BETTER, MARGIN, MATCHES, TOO_FEW, WORSE
from workbench.result import Advice, Skipped, Verdict, result
from workbench.text.tokenizer import has_turn

if TYPE_CHECKING:
    import pandas as pd

SHOWN_FLIPS = 25  # for each line of the table; `flips` has them all
# The figures that were published with the fix for the norm fault, as (correct, total). They are never a baseline.
CREDIT = "vllm-project/vllm#31464"
PUBLISHED = {
    "gemma-2-2b-it": {"mmlu": (4, 10), "humaneval": (69, 164), "ifeval": (355, 541)},
    "gemma-3-1b": {"humaneval": (44, 164)},
}
# A file may be named for its publisher and its quantization. Anything more makes it another model, such as a fine-tune.
SUFFIXES = r"(?:-(?:it|gguf|ud|b?f16|f32|i?q\d(?:-(?:\d|k|[sml]|xl|xxs|xs|nl))*))*"


def published_as(file: GGUFFile) -> str | None:
    """Which of the published models a file is named as."""
    name = re.sub(r"[\W_]+", "-", str(file.metadata.get("general.name") or file.paths[0].stem).lower())
    return next((model for model in PUBLISHED if re.fullmatch(f"(?:google-)?{model}{SUFFIXES}", name)), None)


def published_note(model: str) -> str:
    marks = [f"{task} {correct / total:.1%} ({correct}/{total})" for task, (correct, total) in PUBLISHED[model].items()]
    return (
        f"Published for {model}: {', '.join(marks)} ({CREDIT}). "
        "Another engine made them, perhaps from other prompts, so no verdict rests on them."
    )


@dataclass(frozen=True)
class Entrant:
    name: str
    sha256: str
    size: int
    faults: tuple[str, ...]
    tokens_per_second: float | None  # of decoding. A fault's speed is not measured.
    _published_as: str | None


@result
class Validation(Verdict):
    models: list[Entrant]  # the baseline first
    notes: list[str]
    _lines: list[Line]
    _derived = ("rows", "flipped")

    @property
    def _worse(self) -> list[Line]:
        return [line for line in self._lines if line.verdict == WORSE]

    @property
    def _found(self) -> bool:
        """If no candidate was shown to be worse, that is not to say that they all match."""
        return bool(self._worse)

    @property
    def rows(self) -> list[Row]:
        return [line.numbers() for line in self._lines]

    @property
    def flipped(self) -> list[Row]:
        return [flip for line in self._lines for flip in line.flips]

    @property
    def flips(self) -> "pd.DataFrame":
        import pandas as pd

        return pd.DataFrame(self.flipped, columns=FLIP_COLUMNS)

    @property
    def _headline(self) -> str:
        baseline, verdicts = self.models[0].name, [line.verdict for line in self._lines if line.verdict != BASELINE]
        if not verdicts:
            return f"{baseline} was scored alone. Give candidates or faults to compare with it"
        if worse := map_reduce(self._worse, attrgetter("model"), attrgetter("benchmark")):
            return f"Worse than {baseline}: " + "; ".join(f"{name} on {', '.join(on)}" for name, on in worse.items())
        if set(verdicts) == {MATCHES}:
            return f"Every candidate matches {baseline}"
        kinds = [kind for kind in (TOO_FEW, UNPAIRED, BETTER, MATCHES) if kind in verdicts]
        counts = [f"{kind} in {verdicts.count(kind)}" for kind in kinds]
        return f"Against {baseline}: {', '.join(counts)} of {len(verdicts)} comparisons"

    def _advice(self) -> Advice | None:
        files = {model.name for model in self.models if not model.faults}
        if not (worse := [line for line in self._worse if line.model in files]):
            return None
        name, baseline = worse[0].model, self.models[0].name
        cause = "; ".join(f"{line.model} is worse on {line.benchmark}" for line in worse)
        remedy = "To see whether quantization alone explains it:", ["workbench", "compare", baseline, name]
        return Advice(f"{name} scores worse than {baseline}", f"{cause}.", *remedy)

    def plot(self) -> Any:
        """Each score with its interval, and any figure that was published for the same model."""
        from workbench.display.measure_plots import score_intervals

        marks = {
            (model.name, task): correct / total
            for model in self.models
            for task, (correct, total) in PUBLISHED.get(model._published_as or "", {}).items()
        }
        return score_intervals(self.table, marks, f"published in {CREDIT}")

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
        flips = [flip for line in self._lines for flip in line.flips[:SHOWN_FLIPS]]
        count = len(self.flipped)
        files = [
            {"file": m.name, "MB": m.size / 1e6, "decode tok/s": m.tokens_per_second, "SHA-256": m.sha256[:16]}
            for m in self.models
        ]
        return [
            Table("Scores", [line.shown() for line in self._lines]),
            Table(f"Items that flipped ({count if len(flips) == count else f'{len(flips)} of {count}'})", flips, True),
            Table("Models", files, folded=True),
            *self.notes,
        ]


class OnText:
    """Scores models on a text. The baseline decides for all whether it is framed as a turn."""

    def __init__(self, baseline: Model, text: str | None, context: int, chat: bool | None) -> None:
        self.baseline, self.context = baseline, context
        self.text, name = text_or_default(text)
        self.cut = cut(baseline, self.text, context, chat)
        self.expected = Predictions(baseline, self.cut)
        self.notes = [f"perplexity: llama-perplexity's method on {name}, in chunks of {context}.", self.cut.note]
        self.noise = ""  # of the first sound file that its back end rounds

    def score(self, model: Model) -> TextScore:
        chat = self.cut.chat and has_turn(model.tokenizer)
        own = self.cut if model is self.baseline else cut(model, self.text, self.context, chat)
        alike = own.chunks == self.cut.chunks and model.config.vocab_size == self.baseline.config.vocab_size
        found = self.expected.against(model) if alike else None
        tokens = model.tokenizer.encode(self.text, add_bos=False, special=False)
        score = TextScore(found.losses if found else own.losses(model), (tokens, chat), found)
        if score.finite and not (self.noise or model.faults or model.precision == "float32"):
            self.noise = str(backend_noise(model, own))
        return score


def left_out(baseline: Sequence[Score | TextScore], lines: Sequence[Line]) -> Iterator[Skipped]:
    broken = [score.task for score in baseline if not score.finite]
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


def method_note(margin: float) -> str:
    return (
        f"Each model is paired with the baseline, item by item. Worse or better: p < 0.05, and a change of at least "
        f"{margin * 20:g} in 100. Matches: the 95% interval of the change is within {margin * 100:g} in 100. Changes "
        "in accuracy are absolute, and others are relative. More gibberish, by the same test, is also worse."
    )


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

    # Mistakes in the request come to light before the first long run.
    base = as_model(baseline, backend, threads)
    faulty = [base.with_fault(*(names(fault) if isinstance(fault, str) else [fault])) for fault in listed(faults)]
    for candidate in candidates:
        if not isinstance(candidate, Model):
            open_gguf(candidate)
    benchmarks = prepare([task for task in tasks if task != "perplexity"], settings)
    on_text = OnText(base, text, context, settings.in_turn) if "perplexity" in tasks else None

    scores, entrants, evaluations = dict[str, list[Score | TextScore]](), [], []
    for source in base, *candidates, *faulty:
        model = as_model(source, backend, threads)
        name = distinct_name(model, list(scores))
        scores[name] = [on_text.score(model)] if on_text else []
        evaluations.append(evaluation := run(model, benchmarks))
        scores[name] += evaluation.scores
        speed = None if model.faults else decode_speed(model)
        published = published_as(model.file)
        entrants.append(Entrant(name, evaluation.sha256, model.file.size, model.faults, speed, published))

    expected = scores[base.name]
    lines = [line_of(name, first, scores[name][i], margin) for i, first in enumerate(expected) for name in scores]
    notes = [*on_text.notes, on_text.noise] if on_text else []
    notes += [score.note for each in evaluations for score in each.scores]
    notes += [published_note(each._published_as) for each in entrants if each._published_as]
    return Validation(
        entrants,
        [note for note in dict.fromkeys([*notes, method_note(margin)]) if note],
        lines,
        checked=list(dict.fromkeys(line.benchmark for line in lines if line.verdict != UNPAIRED)),
        unchecked=[*left_out(expected, lines), *evaluations[0].unchecked],
        backend=", ".join(dict.fromkeys(str(each.backend) for each in evaluations)),
    )
