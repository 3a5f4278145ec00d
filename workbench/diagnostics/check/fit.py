"""Fits the families of faults to an engine's logits or, if none fits, looks for the layer."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
import torch

from workbench.diagnostics.check.baseline import distance, group_of
from workbench.diagnostics.check.prober import Prober
from workbench.diagnostics.check.probes import SINGLES, Probe
from workbench.engine.taps import LAYER_TAPS, Start, Taps
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import PHASES, FaultSpec
from workbench.files.families import Has
from workbench.model import Model
from workbench.numerics.resuming import LayerInputs
from workbench.numerics.search import HEALTHY, VALUE_SLACK, Hypothesis, Search, size_of
from workbench.numerics.tolerance import LEFT, MARGIN, exceeds, pooled
from workbench.progress import progress
from workbench.runners.rounding import exactly, with_rounding

NOT_FINITE = 1e4  # stands for such a logit, so that an overflow can be fitted too
OURS = 0.03  # the share of an error that our own fast arithmetic may leave, before the exact run decides
TYPICAL = MARGIN * 2 / 3  # the root mean square of what a named fault leaves, in units of the noise
PAIRED_BELOW = 0.7  # of the squared error: the larger of two faults leaves about half
BY_POSITION = ("q", "k", "attn_heads", "out", None)  # the taps at which a fault of long texts alone can first show
CONFIRMED = 4  # the most hypotheses of a round that get an exact run
NEIGHBOURS = 3  # further long prompts in that run
# A layer is weakened in each of these ways. A bug in it tends to move the logits along some mix of them.
WEAKENINGS = {"ffn_out": 0.7, "attn_out": 0.7, "q": 0.7, "*_out": 0.0}
POST_NORMS = {"attn_out": "post_attention_norm", "ffn_out": "post_ffw_norm"}
SUSPECTED = 4  # layers that get every weakening, and in which each fault is tried
LOCATING, LEAD = 0.7, 2.0  # a layer must account for this share of the error, and the next must leave so much more


def fitted_probes(prober: Prober, smallest: Probe) -> list[Probe]:
    """Enough rows to tell faults apart, in few tokens."""
    attention = prober.planned("attention")
    whole = attention if len(prober.ask(attention[-1]).positions) == 1 else attention[-1:]
    stage = {"single_token": prober.planned("single_token") + whole, "mask": whole, "attention": whole}
    return stage.get(smallest.stage) or (prober.planned("cache")[:2] if smallest.stage == "cache" else [smallest])


def neighbours(prober: Prober, smallest: Probe) -> list[Probe]:
    """A long prompt may give one row alone, which some fault fits by chance. The bisection has left more."""
    if smallest.stage != "long_context" or len(prober.ask(smallest).positions) > 1:
        return []
    alike = [probe for probe in prober.answers if probe._replace(length=smallest.length) == smallest]
    return sorted(alike, key=lambda probe: abs(probe.length - smallest.length))[1 : 1 + NEIGHBOURS]


class Fit(Search):
    tie, halvings, digits = 0.01, 12, 5

    def __init__(self, model: Model, prober: Prober, smallest: Probe) -> None:
        # A server's log-probabilities may come after its penalty.
        penalty = prober.sparse
        super().__init__(model.precise(), lambda f: not f.stage or (penalty and f.name == "repetition_penalty"))
        self.prober, self.stage, self.probes = prober, smallest.stage, fitted_probes(prober, smallest)
        # A server may run each request afresh, so how it cut the probes of the cache is not known.
        stages = ("single_token", "attention", *([] if prober.sparse else ["cache"]))
        short = [probe for stage in stages for probe in prober.planned(stage)]
        confirming = dict.fromkeys([*short, *self.probes, *neighbours(prober, smallest)])
        self.all_probes = [probe for probe in confirming if not prober.ask(probe).crash]
        self.exact = exactly(model)
        self.lone_decodes = self.stage == "single_token" and not prober.fails(prober.planned("attention"))
        # Prefill and decoding can differ only in an engine that disagrees with itself.
        self.phased = self.stage in ("cache", "long_context") or exceeds(prober.disagreement(prober.precision))
        self.positional: set[str] = set()  # the faults that were seen to spare a lone token
        self.effect = cache(lambda h: self.change(self.build(h), h[0].layer if len(h) == 1 else None))
        self.confirmed = cache(self.confirm)

        answers = [np.nan_to_num(prober.ask(probe).own_summary, nan=np.nan, posinf=NOT_FINITE) for probe in self.probes]
        self.scale = np.concatenate([prober.noise(probe) for probe in self.probes])[:, None]
        error = (np.vstack(answers) - np.vstack(self.summaries(self.exact, self.probes))) / self.scale
        self.known = ~np.isnan(error)
        self.error, self.healthy = error[self.known], np.vstack(self.summaries(self.model, self.probes))

    def summaries(self, model: Model, probes: Sequence[Probe], start: Start | None = None) -> list[np.ndarray]:
        """Of the rows that the engine gave, by its top_k."""
        baseline, answers = self.prober.baseline, list(map(self.prober.ask, probes))
        starts = np.cumsum([0, *(probe.length for probe in probes[:-1])])
        judged = np.concatenate([start + answer.positions for start, answer in zip(starts, answers, strict=True)])
        logits = model.run(list(map(baseline.chunks, probes)), Taps(start=start), lone_decodes=self.lone_decodes)
        every, found = logits[torch.from_numpy(judged)], []
        for probe, answer, rows in zip(probes, answers, every.split([len(a.positions) for a in answers]), strict=True):
            if penalty := model.parts.penalty:
                ids = baseline.about.texts[probe.text]
                rows = torch.stack(
                    [penalty(x, ids[: at + 1], []) for x, at in zip(rows, answer.positions, strict=True)]
                )
            found.append(np.minimum(baseline.summary(rows, answer.top_k, group_of(probe.text)), NOT_FINITE))
        return found

    @cached_property
    def layer_inputs(self) -> LayerInputs:
        chunks = list(map(self.prober.baseline.chunks, self.probes))
        return LayerInputs(self.model, chunks, lone_decodes=self.lone_decodes)

    def change(self, model: Model, layer: int | None = None) -> np.ndarray:
        """What sets a model's answers apart from the correct one's, in units of the noise. It may be in one `layer`."""
        start = None if layer is None else self.layer_inputs.start(model, layer)
        return ((np.vstack(self.summaries(model, self.probes, start)) - self.healthy) / self.scale)[self.known]

    def spares_short_text(self, hypothesis: Hypothesis) -> bool:
        """Or else it cannot be what a long one shows, and a long run is saved."""
        probe = self.prober.planned("cache")[0]
        (summary,) = self.summaries(self.build(hypothesis), [probe])
        return not exceeds(distance(summary, self.short_text) / self.prober.noise(probe))

    @cached_property
    def short_text(self) -> np.ndarray:
        return self.summaries(self.model, self.prober.planned("cache")[:1])[0]

    def possible(self, hypothesis: Hypothesis) -> bool:
        """Whether the stages' findings leave room for it. Most of a search is saved so."""
        spec, fault = hypothesis[-1], FAULTS[hypothesis[-1].fault]
        decodes = "decode" in (spec.scope, fault.phase)
        if spec.scope in PHASES and not self.phased:
            return False
        if self.stage == "long_context":  # whole prompts are asked first, so a probe in chunks fails by its decoding
            by_position = fault.first_visible_at in BY_POSITION and not fault.misreads
            in_phase = decodes == bool(self.probes[0].first) and spec.scope != "prefill"
            return by_position and in_phase and self.spares_short_text(hypothesis)
        if self.stage == "mask":
            return fault.phase == "prefill" or bool(hypothesis[1:])
        if self.stage == "cache":  # a whole prompt was right, though a server shows that for only a few of its tokens
            return decodes or bool(fault.stage or self.model.config.recurrences or self.prober.sparse)
        if self.stage == "single_token" and not hypothesis[1:] and fault.name not in self.positional:
            felt = abs(self.effect(hypothesis)) > MARGIN
            if felt.any() and not (spec.scope or felt[: self.known[:SINGLES].sum()].any()):
                self.positional.add(fault.name)
        return bool(hypothesis[1:]) or fault.name not in self.positional

    def worth_a_second(self, hypothesis: Hypothesis) -> bool:
        return self.costs[hypothesis] < PAIRED_BELOW * self.costs[HEALTHY]

    def screen(self, hypothesis: Hypothesis) -> float:
        """By the direction of its effect alone, so that a fault is found even if its value is far off."""
        if not self.possible(hypothesis):
            return math.inf
        base = self.effect(hypothesis[:-1])
        return -accounted(self.error - base, [self.effect(hypothesis) - base]) or math.inf

    def cost(self, hypothesis: Hypothesis) -> float:
        return float(np.square(self.error - self.effect(hypothesis)).mean())

    def hopeless(self, hypothesis: Hypothesis) -> bool:
        base = self.effect(hypothesis[:-1])
        far_off = accounted(self.error - base, [self.effect(hypothesis) - base]) < LEFT
        return far_off and self.costs[hypothesis] > LEFT * self.costs[HEALTHY]

    def worth_a_layer(self, spec: FaultSpec) -> bool:
        if self.stage == "long_context" or not self.possible((spec,)):
            return False
        return bool(FAULTS[spec.fault].misreads or self.effect((spec,)).any())

    @cached_property
    def shares(self) -> dict[int | None, float]:
        """How much of the error the weakenings of each layer account for, best first. None is all layers at once."""

        @cache
        def weakened(layer: int | None, tap: str) -> np.ndarray:
            parts, prefix = self.model.parts, f"blk.{'*' if layer is None else layer}."
            if tap in POST_NORMS and parts.config.family.has(Has.POST_NORMS):  # which would undo any scale before them
                parts = parts.map_values(f"{prefix}{POST_NORMS[tap]}.weight", lambda weight: WEAKENINGS[tap] * weight)
            else:
                parts = parts.at(prefix + tap, lambda x: WEAKENINGS[tap] * x)
            return self.change(replace(self.model, parts=parts), layer)

        def ranked(layers: Iterable[int | None], taps: Collection[str]) -> dict[int | None, float]:
            shares = {n: accounted(self.error, [weakened(n, tap) for tap in taps]) for n in layers}
            return dict(sorted(shares.items(), key=lambda item: -item[1]))

        if self.stage == "long_context":
            return {}
        telling = ["ffn_out", "attn_out", *([] if self.stage == "single_token" else ["q"])]
        first = ranked(progress(range(self.model.config.num_layers), "Weakening each layer"), telling)
        return ranked([None, *list(first)[:SUSPECTED]], WEAKENINGS)

    def layers(self) -> list[str]:
        return [f"blk.{layer}" for layer in self.shares if layer is not None]

    def layer(self) -> int | None:
        """The layer that the error points to, if one stands out."""
        (best, share), (_, second), *_ = [*self.shares.items(), (None, 0.0), (None, 0.0)]
        return best if share >= LOCATING and 1 - second >= LEAD * (1 - share) else None

    def near(self, hypothesis: Hypothesis) -> bool:
        left, whole = math.sqrt(self.measure(hypothesis)), math.sqrt(self.costs[HEALTHY])
        return left <= LEFT * whole and (left <= max(MARGIN, OURS * whole) or self.prober.precision != "float32")

    def confirm(self, hypothesis: Hypothesis) -> bool:
        """Runs it exactly on every probe, and again with rounding, since a fault can make a model far noisier."""
        prober, probes, exact = self.prober, self.all_probes, replace(self.exact, parts=self.parts(hypothesis))
        summaries, rough = (self.summaries(each, probes) for each in (exact, with_rounding(exact, prober.precision)))
        drawn = list(map(distance, summaries, rough))
        slack = VALUE_SLACK * any(spec.value and not FAULTS[spec.fault].whole for spec in hypothesis)
        ratios = []
        for probe, summary, own in zip(probes, summaries, drawn, strict=True):
            noise = np.maximum(prober.noise(probe), pooled(own, np.median(np.concatenate(drawn))))
            left = distance(np.minimum(prober.ask(probe).own_summary, NOT_FINITE), summary)
            ratios.append(left / (noise + slack * np.nan_to_num(prober.errors(probe), posinf=0)))
        joined = np.concatenate(ratios)
        return not exceeds(joined, prober.tolerated()) and bool(np.nanmedian(joined) <= TYPICAL)

    def best_fits(self) -> list[Hypothesis]:
        """The simplest hypotheses that explain the error down to the noise."""
        best = self.costs[self.ranked[0]]
        near = [h for h in self.ranked if h and self.near(h) and self.costs[h] <= 2 * best + 1]
        for size in sorted(set(map(size_of, near))):
            tidy = [self.tidied(hypothesis) for hypothesis in near if size_of(hypothesis) == size][:CONFIRMED]
            if confirmed := [hypothesis for hypothesis in tidy if self.confirmed(hypothesis)]:
                return confirmed
        return []

    def explained(self) -> bool:
        return bool(self.best_fits())


class FitInLayer(Fit):
    """Where the layer is known."""

    def __init__(self, model: Model, prober: Prober, smallest: Probe, layer: int) -> None:
        super().__init__(model, prober, smallest)
        self.shares = {layer: 1.0}

    def rounds(self) -> Iterator[tuple[str, Iterable[Hypothesis]]]:
        forms = (spec for fault in self.faults if fault.first_visible_at in LAYER_TAPS for spec in self.forms(fault))
        yield "that layer", ((spec._replace(scope=self.layers()[0]),) for spec in forms if not spec.scope)


def accounted(error: np.ndarray, directions: Sequence[np.ndarray]) -> float:
    """The share of an error's square that the best mix of the directions accounts for."""
    basis = np.stack(directions, 1).astype(float)
    left = error - basis @ np.linalg.lstsq(basis, error, rcond=None)[0]
    return float(1 - left @ left / (error @ error or 1))
