"""Which quantization to ship: each file's size and speed, and how far its predictions are from the reference's."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import numpy as np

from workbench.arguments import PathLike, Positive, Threads, Within, as_path, public
from workbench.display.document import Part, Row, Table, some
from workbench.errors import WorkbenchError, unknown
from workbench.files.source import Source
from workbench.measure.options import distinct_name, listed, text_or_default
from workbench.measure.perplexity import BackendNoise, ByToken, Context, CutText, Predictions, backend_noise, cut
from workbench.measure.quants.imatrix import Imatrix, read_imatrix
from workbench.measure.quants.loss_map import LossMap, loss_map
from workbench.measure.speed import decode_speed
from workbench.model import Model, as_model
from workbench.numerics import statistics
from workbench.numerics.settings import compare_settings
from workbench.numerics.weights import classify, with_scales
from workbench.result import Advice, Verdict, result
from workbench.runners.own import Own

CONTEXT = 512  # llama-perplexity's default
MAP_TOKENS = 192  # a matrix's KL is then known to about a fifth, and matrices differ a hundredfold
SAMPLED_MATRICES, SAMPLED_ROWS = 7, 256  # training changes nearly every matrix, so a few tell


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
    def of(cls, name: str, model: Model, found: ByToken) -> "Cost":
        stored = sum(tensor.data.size for tensor in model.tensors.values())
        weights = sum(math.prod(tensor.shape) for tensor in model.tensors.values())
        size = model.file.size
        if model.faults:  # as if it were written out
            size += stored - sum(tensor.data.size for tensor in model.file.tensors.values())
        _, low, high = statistics.mean(found.kl.ravel())
        kls = found.mean_kl, max(low, 0), high, float(np.quantile(found.kl, 0.99))
        agreement, speed = float(found.agrees.mean()), decode_speed(model)
        return cls(name, size, 8 * stored / weights, *kls, agreement, found.perplexity_ratio, speed)

    def beats(self, other: "Cost") -> bool:
        return self.size <= other.size and self.kl_high < other.kl_low

    def shown(self, others: Sequence["Cost"]) -> Row:
        row = {
            "file": self.file,
            "MB": self.size / 1e6,
            "bits a weight": f"{self.bits_per_weight:.2f}",
            "mean KL": f"{self.kl:.3g}",
            "95% interval": f"{self.kl_low:.3g} to {self.kl_high:.3g}",
            "99th percentile": f"{self.kl_99:.3g}",
            "same top token": f"{self.top_agreement:.1%}",
            "perplexity ratio": self.perplexity_ratio,
            "decode tok/s": self.tokens_per_second,
        }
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
    _text: CutText
    _imatrix: Imatrix | None
    _loaders: dict[str, Callable[[], Model]]  # by name, since only one file is in memory at a time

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
        sizes = {cost.file: cost.size for cost in self.files}
        file = min(sizes, key=sizes.__getitem__) if file is None else file
        if file not in sizes:
            raise unknown("file", file, sizes)
        return loss_map(self._reference, self._loaders[file](), file, sizes[file], self._text, tokens, self._imatrix)

    def _rows(self) -> Sequence[Row]:
        return [asdict(cost) for cost in self.files]

    def _parts(self) -> Sequence[Part]:
        return [Table("Files", [cost.shown(self.files) for cost in self.files]), *self.notes]


def other_tokenizer(reference: Model, model: Model, text: str) -> str | None:
    ours, theirs = (each.tokenizer.vocabulary.tokens for each in (reference, model))
    if len(ours) != len(theirs):
        return f"it has {len(theirs):,} tokens, not {len(ours):,}"
    if ids := [id for id in range(len(ours)) if ours[id] != theirs[id]]:
        return f"token {ids[0]} is {theirs[ids[0]]!r}, not {ours[ids[0]]!r}"
    if reference.tokenizer.encode("") != model.tokenizer.encode(""):
        return "only one of them begins a text with this BOS token"
    if reference.tokenizer.encode(text, special=False) != model.tokenizer.encode(text, special=False):
        return "it cuts the text into other tokens"
    return None


def other_shape(reference: Model, model: Model) -> str | None:
    for setting in "architecture", "num_layers":
        if (ours := getattr(reference.config, setting)) != (theirs := getattr(model.config, setting)):
            return f"its {setting} is {theirs}, not {ours}"
    for name, tensor in reference.tensors.items():
        if name in model.tensors and (shape := model.tensors[name].shape) != tensor.shape:
            return f"{name} has the shape {list(shape)}, not {list(tensor.shape)}"
    return None


def other_weights(reference: Model, model: Model) -> str | None:
    """A few wrong matrices are damage, for the map to find. If most are, it is a fine-tune or a stranger."""
    if model.file is reference.file:
        return None
    ours, theirs = with_scales(reference.tensors), with_scales(model.tensors)
    names = [name for name, tensor in ours.items() if tensor.shape[1:] and name in theirs]
    names = [names[len(names) * i // SAMPLED_MATRICES] for i in range(SAMPLED_MATRICES)]
    found = [classify(name, ours[name].view(0, SAMPLED_ROWS), theirs[name].view(0, SAMPLED_ROWS)) for name in names]
    wrong = [f"{each.name} ({each.difference})" for each in found if not each.explained]
    if 2 * len(wrong) > len(found):
        return f"rounding does not explain {len(wrong)} of {len(found)} sampled matrices: {some(wrong, 2)}"
    return None


def check_kinship(reference: Model, model: Model, name: str, text: str) -> list[str]:
    """Refuses a file that is no quantization of the reference. Returns a note if its settings differ."""
    advice = "`compare` says how two files differ, and `validate` scores any two."
    if reason := other_shape(reference, model) or other_weights(reference, model):
        raise WorkbenchError(f"{name} is another model than {reference.name}: {reason}. {advice}")
    if reason := other_tokenizer(reference, model, text):
        raise WorkbenchError(f"{name} has another tokenizer than {reference.name}: {reason}. {advice}")
    differences = compare_settings(Own(reference).settings, Own(model).settings)
    found = some([f"{each.setting} is {each.b}, not {each.a}" for each in differences])
    return [f"Not all the loss of {name} need be quantization's, since its settings differ: {found}."] if found else []


@public
def quants(
    reference: Model | Source, files: Model | Source | Iterable[Model | Source], text: str | None = None, *,
    context: Context | None = None, chunks: Positive | None = None, chat: bool | None = None, backend: str = "auto",
    threads: Threads | None = None, imatrix: PathLike | None = None,
) -> Quants:  # fmt: skip
    """Scores each file against the reference, such as the F16 that it was made from, by llama-perplexity's method.

    `chat` frames the text as the reference's own turn. By default that is done only if it cannot predict raw text.
    `imatrix` is an importance matrix of the reference, for a recipe to count on.
    """
    if not (sources := listed(files)):
        raise WorkbenchError("Give at least one file to set against the reference.")
    base = as_model(reference, backend, threads)
    importance = None if imatrix is None else read_imatrix(as_path(imatrix), base.file.original or base.file)
    text, text_name = text_or_default(text)
    context = context or min(CONTEXT, base.config.context_length)
    scored = cut(base, text, context, chat).only(chunks)
    loaders, notes = dict[str, Callable[[], Model]](), list[str]()
    for source in sources:  # strangers come to light before the first long run, and this back end packs nothing
        model = as_model(source, "reference", threads)
        name = distinct_name(model, list(loaders))
        notes += check_kinship(base, model, name, text)
        loaders[name] = partial(as_model, source, backend, threads)

    expected = Predictions(base, scored)
    costs, rounding, backends = [], {}, [base.backend.name]
    for name, load in loaders.items():
        found = expected.against(model := load())
        if not np.isfinite(found.reference_losses).all():
            raise WorkbenchError(f"The reference {base.name} gives NaN or infinity. `doctor` may say why.")
        costs.append(Cost.of(name, model, found))
        if model.precision != "float32" and math.isfinite(found.mean_kl):
            rounding[name] = found.mean_kl
        backends.append(model.backend.name)
        del model
    # The back end's noise matters most to the closest file.
    noise = backend_noise(loaders[min(rounding, key=rounding.__getitem__)](), scored) if rounding else None
    notes += [str(note) for note in (noise, scored.note) if note]
    notes.append(
        f"llama-perplexity's method on {text_name}: {found.kl.size:,} tokens, the second halves of {len(found.kl)} "
        f"chunks of {context}. KL is in nats. A file is beaten by one that is no larger and clearly closer."
    )
    checked = ["that the files are of one model and tokenizer", "that every prediction is finite"]
    used, tokens = ", ".join(dict.fromkeys(backends)), found.kl.size
    return Quants(
        base.name, costs, tokens, noise, notes, scored.chat, base, scored, importance, loaders,
        checked=checked, backend=used,
    )  # fmt: skip
