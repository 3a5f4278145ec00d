"""Which quantization to ship: each file's size and speed, and how far its predictions are from the reference's."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Annotated, Any

import numpy as np

from workbench.arguments import Positive, Threads, Within, public
from workbench.display.document import Part, Row, Table, some
from workbench.errors import WorkbenchError, unknown
from workbench.files.source import Source
from workbench.measure.divergence import BackendNoise, Divergence, backend_noise, predictions
from workbench.measure.evaluation.validate import default_text, distinct_name, listed, name_of_text
from workbench.measure.perplexity import Chunks, Context, chunks_of
from workbench.measure.quants.kinship import check_kinship
from workbench.measure.quants.loss_map import LossMap, loss_map
from workbench.measure.speed import decode_speed
from workbench.model import Model, as_model
from workbench.numerics import statistics
from workbench.numerics.settings import compare_settings, settings_of
from workbench.result import Advice, Verdict, result

CONTEXT = 512  # llama-perplexity's default
MAP_TOKENS = 192  # a matrix's KL is then known to about a fifth, and matrices differ a hundredfold


@dataclass(frozen=True)
class Cost:
    file: str
    size: int  # bytes
    bits_per_weight: float
    kl: float
    kl_low: float
    kl_high: float
    kl_99: float
    top_agreement: float
    perplexity_ratio: float
    tokens_per_second: float  # of decoding

    @classmethod
    def of(cls, name: str, model: Model, found: Divergence) -> "Cost":
        stored = sum(tensor.data.size for tensor in model.tensors.values())
        weights = sum(math.prod(tensor.shape) for tensor in model.tensors.values())
        size = model.file.size
        if model.faults:  # as if it were written out
            size += stored - sum(tensor.data.size for tensor in model.file.tensors.values())
        _, low, high = statistics.mean(found.kl.ravel())
        return cls(
            name, size, 8 * stored / weights, found.mean_kl, max(low, 0), high, float(np.quantile(found.kl, 0.99)),
            float(found.agrees.mean()), found.perplexity_ratio, decode_speed(model),
        )  # fmt: skip

    def beats(self, other: "Cost") -> bool:
        return self.size <= other.size and self.kl_high < other.kl_low

    def shown(self, others: Sequence["Cost"]) -> Row:
        row = {
            "file": self.file, "MB": self.size / 1e6, "bits a weight": f"{self.bits_per_weight:.2f}",
            "mean KL": f"{self.kl:.3g}", "95% interval": f"{self.kl_low:.3g} to {self.kl_high:.3g}",
            "99th percentile": f"{self.kl_99:.3g}", "same top token": f"{self.top_agreement:.1%}",
            "perplexity ratio": self.perplexity_ratio, "decode tok/s": self.tokens_per_second,
        }  # fmt: skip
        better = [other.file for other in others if other.beats(self)]
        return row | ({"beaten by": some(better)} if better else {})


@result
class Quants(Verdict):
    reference: str
    files: list[Cost]
    tokens: int
    noise: BackendNoise | None
    notes: list[str]
    chat: bool  # whether each chunk was framed as the reference's own turn
    _reference: Model
    _chunks: Chunks
    _open: Callable[[int], Model]  # only one file is in memory at a time

    @property
    def _broken(self) -> list[str]:
        return [cost.file for cost in self.files if not math.isfinite(cost.kl)]

    @property
    def _found(self) -> bool:
        return bool(self._broken)

    @property
    def _headline(self) -> str:
        if self._broken:
            return f"NaN or infinity in the predictions of {some(self._broken)}"
        ranked = sorted(self.files, key=lambda cost: cost.kl)
        ends = [f"{c.kl:.3g} for {c.file} ({c.size / 1e6:,.4g} MB)" for c in (ranked[0], ranked[-1])]
        where = ", in its own chat turn" if self.chat else ""
        return f"Mean KL from {self.reference}{where}: " + (f"from {ends[0]} to {ends[1]}" if ranked[1:] else ends[0])

    def _advice(self) -> Advice | None:
        if not (broken := self._broken):
            return None
        look = "To look for the cause in the file:", ["workbench", "doctor", broken[0]]
        return Advice(f"{broken[0]} gives NaN or infinity", f"{self._headline}.", *look)

    def plot(self) -> Any:
        """KL against size."""
        from workbench.display.measure_plots import kl_against_size

        return kl_against_size(self.table, self.noise.kl if self.noise else None)

    @public
    def map(self, file: str | None = None, tokens: Annotated[int, Within(8)] = MAP_TOKENS) -> LossMap:
        """Measures where a file's loss comes from: by default, the smallest file's. Each matrix runs `tokens`."""
        names = [cost.file for cost in self.files]
        if file is not None and file not in names:
            raise unknown("file", file, names)
        index = names.index(min(self.files, key=lambda cost: cost.size).file if file is None else file)
        return loss_map(self._reference, self._open(index), names[index], self.files[index].size, self._chunks, tokens)

    def _rows(self) -> Sequence[Row]:
        return [asdict(cost) for cost in self.files]

    def _parts(self) -> Sequence[Part]:
        return [Table("Files", [cost.shown(self.files) for cost in self.files]), *self.notes]


def other_settings(reference: Model, model: Model, name: str) -> Iterator[str]:
    differences = compare_settings(settings_of(reference.config), settings_of(model.config))
    if found := [f"{each.setting} is {each.b}, not {each.a}" for each in differences]:
        yield f"Not all the loss of {name} need be quantization's, since its settings differ: {some(found)}."


@public
def quants(
    reference: Model | Source, files: Model | Source | Iterable[Model | Source], text: str | None = None, *,
    context: Context | None = None, chunks: Positive | None = None, chat: bool | None = None, backend: str = "auto",
    threads: Threads | None = None,
) -> Quants:  # fmt: skip
    """Scores each file against the reference, such as the F16 that it was made from, by llama-perplexity's method.

    `chat` frames the text as the reference's own turn. By default that is done only if it cannot predict raw text.
    """

    def loaded(model: Model | Source, on: str = backend) -> Model:
        return as_model(model, on, threads)

    if not (sources := listed(files)):
        raise WorkbenchError("Give at least one file to set against the reference.")
    base, passage = loaded(reference), default_text() if text is None else text
    context = context or min(CONTEXT, base.config.context_length)
    cut = chunks_of(base, passage, context, chat).only(chunks)
    names, notes = list[str](), list[str]()
    for source in sources:  # strangers come to light before the first long run, and this back end packs nothing
        names.append(distinct_name(model := loaded(source, "reference"), names))
        check_kinship(base, model, names[-1], passage)
        notes += other_settings(base, model, names[-1])

    costs, rounded, backends = list[Cost](), [], [base.backend.name]
    with predictions(base, cut.ids, cut.first) as expected:
        for index, name in enumerate(names):
            found = expected.against(model := loaded(sources[index]))
            if not np.isfinite(found.reference_losses).all():
                raise WorkbenchError(f"The reference {base.name} gives NaN or infinity. `doctor` may say why.")
            costs.append(Cost.of(name, model, found))
            rounded += [index] if model.precision != "float32" and math.isfinite(found.mean_kl) else []
            backends.append(model.backend.name)
            del model
    closest = min(rounded, key=lambda index: costs[index].kl, default=None)  # where noise matters most
    noise = None if closest is None else backend_noise(loaded(sources[closest]), cut)
    notes += [str(note) for note in (noise, cut.note) if note]
    notes.append(
        f"llama-perplexity's method on {name_of_text(text)}: {found.kl.size:,} tokens, the second halves of "
        f"{len(cut.ids)} chunks of {context}. KL is in nats. "
        "A file is beaten by one that is no larger and clearly closer."
    )
    return Quants(
        base.name, costs, found.kl.size, noise, notes, cut.chat, base, cut, lambda index: loaded(sources[index]),
        checked=["that the files are of one model and tokenizer", "that every prediction is finite"],
        backend=", ".join(dict.fromkeys(backends)),
    )  # fmt: skip
