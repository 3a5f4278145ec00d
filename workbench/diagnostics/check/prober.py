"""Asks an engine the probes, finds the first stage that fails, and shrinks its probe."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from workbench.diagnostics.check.baseline import BUCKETS, Baseline, distance, group_of
from workbench.diagnostics.check.probes import Probe
from workbench.errors import WorkbenchError, is_full
from workbench.numerics.tolerance import MARGIN, OUTLIER, REROUTED, TOP_K, exceeds
from workbench.progress import progress
from workbench.runners.function import described
from workbench.runners.http import Refused, Unanswered
from workbench.runners.rounding import coarsest, held_in
from workbench.runners.runner import Can, Runner

LOGIT_STAGES = ("single_token", "mask", "attention", "cache", "long_context")
CONTRACT = (
    "An engine is given lists of token ids, which it runs one after another as one sequence. It returns an array of "
    "logits with a row for each token, or for each list's last."
)
TRACE = 0.3  # of the noise of float32. On SmolLM2, a sound engine's lone tokens are at a quarter of this.
UNDERFLOW = -85.0  # llama-server takes the logarithm of a probability in float32, which below this has lost its digits


class Answer(NamedTuple):
    """An engine's logits for one probe, summed up."""

    positions: np.ndarray
    summary: np.ndarray  # by the baseline's top k
    top_k: np.ndarray  # its own
    own_summary: np.ndarray  # by those
    held_in: str = "float32"  # the coarsest type that holds its logits
    crash: str = ""


def check_shape(logits: Tensor, probe: Probe, baseline: Baseline) -> None:
    chunks, columns = len(probe.sizes()), baseline.about.columns
    if logits.ndim != 2 or len(logits) not in (probe.length, chunks) or logits.shape[1] < columns:
        raise WorkbenchError(
            f"For {probe.length} tokens in {chunks} chunks, the engine gave logits of shape {list(logits.shape)}, and "
            f"this vocabulary has {columns:,} tokens. {CONTRACT}"
        )


def sparse_summary(rows: Tensor, top_k: np.ndarray, group: str, expected: np.ndarray | None = None) -> np.ndarray:
    """No sketch can be made. A top token that the server left out is at most as likely as the last that it gave."""
    given = rows.gather(1, torch.from_numpy(top_k).long()).numpy()
    last = rows.nan_to_num(math.inf, math.inf, math.inf).amin(1, keepdim=True).clamp(min=UNDERFLOW).numpy()
    bound = np.nan if expected is None else np.where(expected[:, -TOP_K:] > last, last, np.nan)
    return np.hstack([np.full((len(rows), BUCKETS[group]), np.nan), np.where(given < UNDERFLOW, bound, given)])


class Prober:
    def __init__(
        self, baseline: Baseline, engine: Runner, tell: Callable[[str, str], object] = lambda *_: None
    ) -> None:
        """`tell` is given each stage that passes, as it ends."""
        self.baseline, self.engine, self.precision, self.tell = baseline, engine, "float32", tell
        self.live, self.sparse = Can.LIVE in engine.can, Can.TOP_K_ONLY in engine.can
        engine.expect(list(map(baseline.chunks, baseline.probes)), baseline.about.vocab_size, baseline.spellings)
        self.answers: dict[Probe, Answer] = {}
        self.refusals: dict[Probe, Refused | Unanswered] = {}  # a server's. Their answers are NaN, which is no error.

    @property
    def precision(self) -> str:
        """The engine's, or the reference's where that is coarser."""
        return coarsest(self._precision, self.baseline.about.least_rounding)

    @precision.setter
    def precision(self, precision: str) -> None:
        self._precision = precision

    def ask(self, probe: Probe) -> Answer:
        if probe not in self.answers:
            self.answers[probe] = self.ask_anew(probe)
        return self.answers[probe]

    def ask_anew(self, probe: Probe) -> Answer:
        baseline, group, ends = self.baseline, group_of(probe.text), np.cumsum(probe.sizes()) - 1
        try:
            logits = self.engine.logits(baseline.chunks(probe))
        except (Refused, Unanswered) as refusal:
            self.refusals[probe] = refusal
            logits = torch.full([len(ends), baseline.about.vocab_size], math.nan)
        except WorkbenchError:
            raise
        except (Exception, SystemExit) as error:  # the engine is the user's, and a crash on a later probe is a finding
            if is_full(error):
                raise
            crash = described(error)
            if not self.answers:
                message = f"On its first probe, {baseline.chunks(probe)}, the engine raised {crash}. {CONTRACT}"
                raise WorkbenchError(message) from error
            lost = np.full((1, BUCKETS[group] + TOP_K), np.inf)
            return Answer(ends[-1:], lost, np.zeros((1, TOP_K), int), lost, crash=crash)
        return self.summed_up(probe, logits)

    def summed_up(self, probe: Probe, logits: Tensor) -> Answer:
        baseline, group = self.baseline, group_of(probe.text)
        check_shape(logits, probe, baseline)
        positions = np.arange(probe.length) if len(logits) == probe.length else np.cumsum(probe.sizes()) - 1
        theirs, expected = (baseline.of(probe.text, kind)[positions] for kind in ("leaders", "summary"))
        if self.sparse:
            known = logits[:, : baseline.about.columns].nan_to_num(-math.inf, neginf=-math.inf)
            own = known.topk(TOP_K).indices.numpy()
            by_theirs, by_own = sparse_summary(logits, theirs, group, expected), sparse_summary(logits, own, group)
            return Answer(positions, by_theirs, own, by_own)
        own = baseline.real(logits).topk(TOP_K).indices.numpy()
        by_theirs, by_own = (baseline.summary(logits, top_k, group) for top_k in (theirs, own))
        return Answer(positions, by_theirs, own, by_own, held_in(logits[-1]))

    def errors(self, probe: Probe) -> np.ndarray:
        """In logits. The mask needs no reference: before the last token, two prompts must give the same."""
        answer = self.ask(probe)
        if probe.stage != "mask":
            return distance(answer.summary, self.baseline.of(probe.text, "summary")[answer.positions])
        twin = self.ask(probe._replace(stage="attention"))
        if len(twin.positions) != len(answer.positions):
            return np.full(len(answer.positions), np.nan)
        return np.r_[distance(answer.summary, twin.summary)[:-1], np.nan]

    def noise(self, probe: Probe, precision: str | None = None) -> np.ndarray:
        return self.baseline.tolerance(probe.text, precision or self.precision).noise[self.ask(probe).positions]

    def ratios(self, probes: Sequence[Probe], precision: str | None = None) -> np.ndarray:
        with np.errstate(all="ignore"):  # flat logits have no noise
            return np.concatenate([self.errors(probe) / self.noise(probe, precision) for probe in probes])

    def tolerated(self, precision: str | None = None) -> float:
        about = self.baseline.about
        rounded = coarsest(precision or self.precision, about.least_rounding) != "float32"
        return REROUTED if about.experts and rounded else 0.0

    def fails(self, probes: Sequence[Probe], precision: str | None = None) -> bool:
        return exceeds(self.ratios(probes, precision), self.tolerated(precision))

    def planned(self, stage: str) -> list[Probe]:
        return [probe for probe in self.baseline.probes if probe.stage == stage]

    def asked(self, stage: str) -> list[Probe]:
        return [probe for probe in self.planned(stage) if probe in self.answers and probe not in self.refusals]

    def failing(self, stage: str) -> Probe | None:
        """The stage's first probe that fails, if the stage does. Long ones are asked only as far as need be."""
        if stage != "long_context":
            worst = max(self.planned(stage), key=lambda probe: np.nan_to_num(self.ratios([probe])).max())
            first = next((probe for probe in self.planned(stage) if self.fails([probe])), worst)
            return first if self.fails(self.planned(stage)) else None
        for probe in progress(self.planned(stage), "Asking longer probes"):
            too_long = any(each.stage == stage and each.length <= probe.length for each in self.refusals)
            if not too_long and self.shows(probe):
                return probe
        return None

    def shows(self, probe: Probe) -> bool:
        """One row alone is too few to average over, so it is taken together with the short rows, which were right."""
        context = self.planned("attention") if probe.stage == "long_context" else []
        return self.fails([*context, probe])

    def run_stages(self) -> Probe | None:
        for stage in LOGIT_STAGES:
            if probe := self.failing(stage):
                return self.planned("single_token")[0] if stage == "attention" and self.masked_by_sink() else probe
            if self.is_whole(stage) and not np.isnan(self.ratios(self.asked(stage))).all():
                self.tell(stage, "passes")
        return None

    def is_whole(self, stage: str) -> bool:
        """Whether it has answers, and lost none."""
        lost = (refusal.failed for probe, refusal in self.refusals.items() if probe.stage == stage)
        return bool(self.asked(stage)) and not any(lost)

    def masked_by_sink(self) -> bool:
        """Whether lone tokens pass, and yet bear a bug's trace. Their huge activations mute the middle layers."""
        singles, own = self.planned("single_token"), self.disagreement("float32")
        if self.precision != "float32" or self.fails(singles) or not len(own):
            return False
        return bool(np.median(self.ratios(singles)) > max(TRACE, MARGIN * np.median(own)))

    def first_wrong(self, probe: Probe) -> int:
        ratios = np.nan_to_num(self.ratios([probe]))
        limit = next((limit for limit in (OUTLIER, MARGIN) if ratios.max() > limit), 0)
        index = int((ratios > limit).argmax())
        while index and ratios[index - 1] > MARGIN:
            index -= 1
        return int(self.ask(probe).positions[index])

    def shrunk(self, probe: Probe) -> Probe:
        """Bisects for the fewest tokens that still fail. The first wrong row is the best guess, so it goes first."""
        if not self.live or probe.stage in ("single_token", "mask"):
            return probe
        known = np.isfinite(self.baseline.tolerance(probe.text, self.precision).noise)  # a baseline may lack some rows
        lengths = [length for length in range(2, probe.length + 1) if known[length - 1]]
        guess = int(np.searchsorted(lengths, self.first_wrong(probe) + 1))
        good, bad, guesses = -1, len(lengths) - 1, [guess, guess - 1]
        while bad - good > 1:
            geometric = max(good + 1, math.isqrt((good + 1) * bad))  # short probes are the cheap ones
            middle = next((each for each in guesses if good < each < bad), geometric)
            good, bad = (good, middle) if self.shows(probe._replace(length=lengths[middle])) else (middle, bad)
        return probe._replace(length=lengths[bad])

    def leaks_state(self) -> bool:
        """Whether the very first probe was right, and is wrong now: then something outlives a call."""
        first = self.baseline.probes[0]
        if not self.live or self.fails([first]):
            return False
        return exceeds(distance(self.ask_anew(first).summary, self.ask(first).summary) / self.noise(first))

    def disagreement(self, precision: str) -> np.ndarray:
        """How far the engine is from itself, where two short probes give it the same tokens, in units of the noise."""
        rows, ratios = dict[int, np.ndarray](), [0.0]
        noise = self.baseline.tolerance("short", precision).noise
        for probe in [self.baseline.probes[0], *self.planned("attention"), *self.planned("cache")]:
            for position, row in zip(*self.ask(probe)[:2], strict=True):
                ratios.append(distance(rows.setdefault(position, row)[None], row[None])[0] / noise[position])
        return np.array([ratio for ratio in ratios if 0 < ratio < math.inf])
