"""What a correct engine answers to the probes, and how far rounding moves that, in a few numbers for each token.

A row of logits is summed up by a sketch and by the log-probabilities of its top k. The sketch adds the centred logits
into a few buckets with random signs, so the distance between two sketches is the root-mean-square distance between
the rows, and a wrong logit anywhere in the vocabulary shows in it.
"""

import json
import math
import zipfile
import zlib
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gguf import TokenType
from more_itertools import sliced
from torch import Tensor

from workbench.diagnostics.check.advice import EXPERTS, RECURRENCE, SINKS, SLIDING_WINDOW
from workbench.diagnostics.check.probes import Probe, long_length, long_probes, probe_texts, short_probes
from workbench.diagnostics.check.prompts import plan_of_format_1
from workbench.errors import WorkbenchError, explained
from workbench.model import LOGIT_ROWS, Model
from workbench.numerics.tolerance import TOP_K, Tolerance
from workbench.output import Kind, atomic, holds_array
from workbench.progress import progress, working
from workbench.runners.rounding import PRECISIONS, coarsest
from workbench.runners.runner import WINDOW, Runner
from workbench.runners.spelling import Spellings

FORMAT_KEY, FORMAT = "baseline_version", 3
BASELINE = Kind("a baseline", holds_array(FORMAT_KEY))
BUCKETS = {"short": 64, "long": 16}  # the few short rows are what faults are fitted to
SAVED_ROWS = 1100  # of the long text, which at 140 bytes each keeps a file under 200 KB
SUMMED_ROWS = 16  # at once, which stay in the processor's cache
SIMULATED = ("bfloat16", "int8", "unquantized")  # the finer floats move the logits in proportion to bfloat16
RECURRENT_LAYERS = {"linear_attention", "mamba", "conv"}  # among a checkpoint's layer_types
RECURRENT_TENSORS = (".ssm_", ".shortconv.", ".time_mix_")  # in the names of a GGUF's


@dataclass(frozen=True)
class About:
    """All of a baseline but its arrays."""

    name: str
    vocab_size: int
    columns: int  # the ids that are compared: any after them are padding
    suppressed: list[int]  # an engine may set these to -inf
    texts: dict[str, list[int]]
    experts: bool
    beyond: str  # what the long text is too short to test
    serving: dict[str, Any] = field(default_factory=dict)  # what a server should make of text
    traits: dict[str, bool] = field(default_factory=dict)  # whether it has each part that the advice may name
    spellings: Spellings = field(default_factory=dict)  # of the leaders, once it is saved
    penalty: float = 1.0  # of repetition, which the publisher tells servers to apply by default
    least_rounding: str = "float32"  # of the reference itself, so nothing finer can be asked of an engine


def group_of(text: str) -> str:
    return "long" if text == "long" else "short"


def distance(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Between two summaries, in logits, row by row: by the sketch or by the top k, whichever is more."""
    with np.errstate(all="ignore"):
        parts = np.split(np.square(a - b, dtype=np.float64), [-TOP_K], axis=1)
        return np.sqrt(np.fmax(*(np.nansum(part, 1) / (~np.isnan(part)).sum(1) for part in parts)))


@dataclass(frozen=True, eq=False, repr=False)
class Baseline:
    about: About
    arrays: dict[str, np.ndarray] = field(default_factory=dict)  # by group and kind; made on demand unless it was saved
    reference: Runner | None = None
    kept: np.ndarray | None = None  # the rows of the long text that are worth their logits, if not all
    launched: bool = False  # the engine is, so known faults wait for the block, which saves most of their search

    @property
    def model(self) -> Model | None:
        return self.reference.model if self.reference else None

    @property
    def quick_model(self) -> Model | None:
        return self.reference.quick_model if self.reference else None

    @property
    def probes(self) -> list[Probe]:
        short, long = (len(self.about.texts[name]) for name in ("short", "long"))
        return [*short_probes(short), *long_probes(short, long)]

    def reworded(self) -> "Baseline":
        """With the next id in place of each token, for a second opinion. It needs a reference."""
        texts = {name: [(id + 1) % self.about.columns for id in ids] for name, ids in self.about.texts.items()}
        return replace(self, about=replace(self.about, texts=texts), arrays={})

    def spellings(self) -> Spellings:
        return self.reference.spell() if self.reference else self.about.spellings

    def leaders_spellings(self) -> Spellings:
        """Of the rows that a server is asked for, which are the last of each chunk."""
        rows = [self.of(probe.text, "leaders")[np.cumsum(probe.sizes()) - 1] for probe in self.probes]
        leaders = set(np.concatenate(rows).flat)
        return {text: ids for text, ids in self.spellings().items() if not leaders.isdisjoint(ids)}

    def chunks(self, probe: Probe) -> list[list[int]]:
        return probe.chunks(self.about.texts[probe.text])

    def texts(self, group: str) -> dict[str, list[int]]:
        return {name: ids for name, ids in self.about.texts.items() if group_of(name) == group}

    @cached_property
    def signs(self) -> Tensor:
        bits = np.random.RandomState(0).randint(2, size=self.about.columns)  # a stream that NumPy never changes
        return torch.from_numpy(2.0 * bits - 1).float()

    def real(self, logits: Tensor) -> Tensor:
        """Without padding, and with the suppressed tokens out of the way."""
        logits = logits[:, : self.about.columns].float()
        if suppressed := self.about.suppressed:
            logits = logits.index_fill(1, torch.tensor(suppressed), math.nan)
            logits[:, suppressed] = logits.nanmean(1, keepdim=True)
        return logits

    def summary(self, logits: Tensor, top_k: np.ndarray, group: str) -> np.ndarray:
        """[rows, buckets + TOP_K]. A row that is not finite is infinite throughout."""
        if len(logits) > SUMMED_ROWS:
            starts = range(0, len(logits), SUMMED_ROWS)
            return np.vstack([self.summary(logits[n:][:SUMMED_ROWS], top_k[n:][:SUMMED_ROWS], group) for n in starts])
        logits, buckets = self.real(logits), BUCKETS[group]
        signed = torch.nn.functional.pad(
            (logits - logits.mean(1, keepdim=True)) * self.signs, (0, -len(self.signs) % buckets)
        )
        sketch = signed.view(len(logits), -1, buckets).sum(1) / math.sqrt(len(self.signs) / buckets)
        summary = torch.cat(
            [sketch, logits.gather(1, torch.from_numpy(top_k).long()) - logits.logsumexp(1)[:, None]], 1
        )
        return summary.where(summary.isfinite().all(1, keepdim=True), math.inf).numpy()

    def array(self, group: str, kind: str) -> np.ndarray:
        """A row for each token of a group: its top k ids ("leaders"), its "summary", or a precision's noise."""
        if f"{group}.{kind}" not in self.arrays:
            rounding = kind if kind in SIMULATED else None
            leaders, summary = self.run(group, rounding)
            if rounding:
                self.arrays[f"{group}.{kind}"] = distance(summary, self.array(group, "summary"))
            else:
                self.arrays.update({f"{group}.leaders": leaders, f"{group}.summary": summary})
        return self.arrays[f"{group}.{kind}"]

    def run(self, group: str, rounding: str | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns the exact run's leaders, and this run's summary by them. A row that is not kept is NaN."""
        assert self.reference
        texts = list(self.texts(group).values())
        length, done = sum(map(len, texts)), 0
        kept = self.kept if group == "long" and self.kept is not None else np.arange(length)
        leaders = self.array(group, "leaders") if rounding else np.zeros((length, TOP_K), np.int32)
        summary = np.full((length, BUCKETS[group] + TOP_K), np.nan, np.float32)
        with working(f"The {group} probes, {f'as {rounding} rounds' if rounding else 'exactly'}", always=True):
            for logits in self.reference.simulate(texts, rounding):
                here = kept[(done <= kept) & (kept < done + logits.shape[0])]
                for rows in progress(list(sliced(here, LOGIT_ROWS)), "Logits"):
                    some = logits[torch.from_numpy(rows - done)]
                    if not rounding:
                        leaders[rows] = self.real(some).topk(TOP_K).indices
                    summary[rows] = self.summary(some, leaders[rows], group)
                done += logits.shape[0]
        return leaders, summary

    def rows(self, text: str) -> slice:
        """Where a text lies among its group's."""
        lengths = {name: len(ids) for name, ids in self.texts(group_of(text)).items()}
        start = sum(list(lengths.values())[: list(lengths).index(text)])
        return slice(start, start + lengths[text])

    def of(self, text: str, kind: str) -> np.ndarray:
        return self.array(group_of(text), kind)[self.rows(text)]

    def tolerance(self, text: str, precision: str) -> Tolerance:
        """How far rounding may move each of a text's rows, in logits."""
        precision = coarsest(precision, self.about.least_rounding)
        simulated, group = precision if precision in SIMULATED else "bfloat16", group_of(text)
        scale = PRECISIONS[precision].at_taps / PRECISIONS[simulated].at_taps
        if precision == "float32" and group == "long":  # the least noise outgrows it there, which saves a long run
            drawn = np.full(len(self.about.texts[text]), scale * np.median(self.array("short", simulated)))
        else:
            drawn = scale * self.array(group, simulated).astype(float)
        spread = np.sqrt(np.square(self.of(text, "summary")[:, :-TOP_K]).mean(1))
        return Tolerance.of_logits(drawn[self.rows(text)], np.nanmedian(drawn), spread, simulated == "bfloat16")

    def save(self, path: Path) -> None:
        """Of a very long text, only some rows are kept: evenly spread ones, and the last of each planned chunk."""
        length = len(self.about.texts["long"])
        ends = {int(end) - 1 for p in self.probes if p.text == "long" for end in np.cumsum(p.sizes())}
        spread = np.linspace(0, length - 1, SAVED_ROWS - len(ends)).astype(int)
        kept = np.arange(length) if length <= SAVED_ROWS else np.array(sorted({*ends, *spread}))
        arrays: dict[str, Any] = {FORMAT_KEY: np.array(FORMAT), "long.kept": kept.astype(np.int32)}
        thinned = replace(self, kept=kept, arrays=dict(self.arrays))
        about = replace(self.about, spellings=thinned.leaders_spellings())
        arrays["about"] = np.frombuffer(json.dumps(asdict(about)).encode(), np.uint8)
        for group in BUCKETS:
            for kind in ("summary", "leaders", *SIMULATED):
                values = thinned.array(group, kind)[kept if group == "long" else slice(None)]
                arrays[f"{group}.{kind}"] = values.astype(np.float32) if kind in SIMULATED else values
        with atomic(path) as stream:
            np.savez_compressed(stream, **arrays)


def traits_of(reference: Runner) -> dict[str, bool]:
    if model := reference.model:
        names, recurrent = list(model.tensors), bool(model.config.recurrences)
    elif reference.file:
        names = list(reference.file.tensors)
        recurrent = any(word in name for name in names for word in RECURRENT_TENSORS)
    else:
        names, kinds = list(reference.module.state_dict()), reference.config.get("layer_types") or ()
        recurrent = getattr(reference.module, "_is_stateful", False) or not RECURRENT_LAYERS.isdisjoint(kinds)
    sinks, window = any("sinks" in name for name in names), WINDOW in reference.changes
    return {EXPERTS: reference.experts, RECURRENCE: recurrent, SLIDING_WINDOW: window, SINKS: sinks}


def make_baseline(reference: Runner, context: int | None) -> Baseline:
    assert reference.vocab_size
    name, columns, suppressed = (reference.model or reference).name, reference.vocab_size, []
    if tokenizer := reference.file_tokenizer:
        columns = max(id for id, kind in enumerate(tokenizer.vocabulary.types) if kind != TokenType.UNUSED) + 1
        suppressed = [id for id in tokenizer.suppressed_ids if id < columns]
    length, beyond = long_length(reference, context)
    texts = probe_texts(reference, columns, length)
    about = About(
        name, reference.vocab_size, columns, suppressed, texts, reference.experts, beyond, {}, traits_of(reference)
    )
    about = replace(about, penalty=reference.penalty, least_rounding=reference.least_rounding)
    return Baseline(about, reference=reference)


def from_format_1(about: About) -> About:
    serving = about.serving and about.serving | plan_of_format_1(about.serving["prompts"])
    return replace(about, serving=serving, traits={EXPERTS: about.experts})


def load_baseline(path: Path) -> Baseline:
    try:
        with explained(f"read {path}"), path.open("rb") as stream:
            arrays = dict(np.lib.npyio.NpzFile(stream))
        if FORMAT_KEY not in arrays:
            raise WorkbenchError(f"{path} is no baseline. Make one with `workbench check SOURCE --save-baseline OUT`.")
        if (version := int(arrays.pop(FORMAT_KEY))) > FORMAT:
            raise WorkbenchError(f"{path} is a baseline of a later release. Upgrade.")
        about, kept = About(**json.loads(arrays.pop("about").tobytes())), arrays.pop("long.kept")
        about = from_format_1(about) if version == 1 else about
        for kind in ("summary", "leaders", *SIMULATED):
            _, some = arrays[f"short.{kind}"], arrays[f"long.{kind}"]
            whole = np.full((len(about.texts["long"]), *some.shape[1:]), 0 if kind == "leaders" else np.nan, some.dtype)
            whole[kept], arrays[f"long.{kind}"] = some, whole
    except (ValueError, KeyError, TypeError, IndexError, zipfile.BadZipFile, zlib.error) as error:
        raise WorkbenchError(f"Cannot read {path} as a baseline: {error}.") from None
    return Baseline(about, arrays)
