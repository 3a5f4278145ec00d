"""`blame`, and what it shows."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from workbench.arguments import public
from workbench.diagnose.blame.audit import Audit, broken_reference
from workbench.diagnose.blame.decide import Answer, Decision, investigate
from workbench.diagnose.blame.replay import Replayer
from workbench.diagnose.blame.samples import Samples, read_samples
from workbench.diagnose.blame.search import Search, Trial
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.engine.load import as_model
from workbench.engine.model import Model
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import Fault
from workbench.files.source import Source
from workbench.released import BLAME_COLUMNS
from workbench.result import Advice, Gap, Verdict, result

RUNNERS_UP = 5
OPTIONAL_BOS = "The chat template writes no BOS. llama.cpp adds one; transformers and vLLM do not, and mean not to."
CURVE_FACTORS = (0.5, 0.7, 0.85, 0.95, 1, 1.05, 1.18, 1.4, 2)
LEANING = "{} fits a little better, but not decisively. More samples would tell."
UNKNOWN_HINT = (
    "First check that the engine ran this very file, greedily or at the stated temperature, with no repetition "
    "penalty, and that the outputs do not repeat their prompts. Then save its activations and use `compare`."
)


@result
class Blame(Verdict):
    verdict: Answer
    faults: list[str]  # those that the verdict rests on, each with any value after a colon
    not_excluded: dict[str, str]  # from a fault that these samples could not have shown to a sample that would
    tokens: int
    unexplained: int  # the tokens that the correct model would not have printed
    logprob_error: float | None  # the mean distance from the correct model's, if that is more than rounding
    ranking: list[Row]
    curves: dict[str, dict[float, float]]  # for a fitted fault, the mean logit gap at each value
    notes: list[str]
    conflicts: list[str]  # what is wrong in the samples, whatever model printed them
    _text_fits: bool  # the correct model explains all that was replayed
    _passages: list[Passage]

    @property
    def _found(self) -> bool:
        return bool(self.conflicts) or not self._text_fits

    @property
    def _headline(self) -> str:
        names = " and ".join(self.faults) if self.verdict == "fault" else ", ".join(self.faults)
        if self._text_fits:
            fits = f"the correct model explains the engine's {self.tokens} tokens, within noise"
            if not self.conflicts:
                return fits if self.undecided else f"Healthy: {fits}"
            return f"{self.verdict.capitalize()}: {self.conflicts[0]}{names and f', as with {names}'}; otherwise {fits}"
        signs = []
        if self.unexplained:
            signs.append(f"the correct model leaves {self.unexplained} of {self.tokens} tokens unexplained")
        if self.logprob_error:
            signs.append(f"the log-probabilities are off by {self.logprob_error:.2g} on average, more than rounding")
        signs = signs or [f"the correct model misses slightly, but too often, in {self.tokens} tokens"]
        left = "; ".join([*signs, *self.conflicts[:1]])
        return {
            "fault": f"Fault: {names} explains the engine's text; {left}",
            "ambiguous": f"Ambiguous: {names} fit equally; {left}",
            "unknown": f"Unknown: no known fault explains the engine's text; {left}",
        }[self.verdict]

    def _with_gaps(self, gaps: Sequence[Gap]) -> "Blame":
        """An engine is not called healthy while the answer hangs on something that was not checked."""
        blamed = replace(self, unchecked=[*self.unchecked, *gaps])
        return replace(blamed, verdict="unknown") if blamed.undecided else blamed

    def _known(self) -> list[Fault]:
        return [FAULTS[name] for fault in self.faults if (name := fault.partition(":")[0]) in FAULTS]

    def _advice(self) -> Advice:
        mistakes = " ".join(fault.mistake for fault in self._known())
        fixes = " ".join(fault.fix for fault in self._known() if fault.fix)
        cause = f"{' and '.join(self.faults)}. {mistakes}" if self.verdict == "fault" else f"{self._headline}."
        return Advice("The engine's text is not what this file should print", cause, fixes or UNKNOWN_HINT)

    def plot(self) -> Any:
        from workbench.display.blame_plots import ranking_and_curves

        return ranking_and_curves(self.ranking, self.curves, self.faults)

    def _rows(self) -> Sequence[Row]:
        return self.ranking

    def _parts(self) -> Sequence[Part]:
        advice = [
            " ".join(
                filter(None, [f"{f.name}: {f.mistake}", f.fix and f"Fix: {f.fix}", f.report and f"See {f.report}"])
            )
            for f in self._known()
        ]
        curves = [
            Table(
                f"Fit of {name}",
                [{"value": value, "mean logit gap": logit_gap} for value, logit_gap in curve.items()],
                True,
            )
            for name, curve in self.curves.items()
        ]
        untested = [{"fault": name, "would show in": sample} for name, sample in self.not_excluded.items()]
        ranked = [{name: row[name] for name in row if name not in BLAME_COLUMNS} for row in self.ranking]
        return [
            *advice,
            *(f"{conflict}." for conflict in self.conflicts[1:]),
            UNKNOWN_HINT if self.verdict == "unknown" and not self._text_fits else "",
            *self.notes,
            *self._passages,
            Table("Faults that these samples could not have shown", untested),
            Table("Hypotheses, likeliest first", ranked, folded=True),
            *curves,
        ]


def ranking(search: Search, decision: Decision) -> Iterator[Row]:
    """One row for each set of faults. Pairs that only add something invisible or hopeless are left out."""
    leaders = decision.accused + decision.finalists
    if (
        decision.verdict == "healthy"
        and search.evidence(decision.finalists[0]).lead_over(search.evidence(leaders[0])) > 1
    ):
        leaders = decision.finalists
    others = sorted(search.trials.values(), key=lambda trial: (not trial.replay.routes, trial.replay.rate))
    rows: dict[frozenset[str], Trial] = {}
    for trial in [*leaders, *others]:
        if len(trial.hypothesis) <= 1 or trial in decision.accused:
            rows.setdefault(trial.faults, trial)
    for trial in rows.values():
        evidence = trial.evidence
        row = {
            "hypothesis": trial.name,
            "fits": bool(evidence and evidence.fits),
            "mean logit gap": trial.replay.logit_gap,
            "noise floor": evidence and float(evidence.floors.mean()),
            "unexplained": evidence and int(evidence.unexplained.sum()),
            "NLL": evidence and evidence.total,
            "replayed": "all" if trial.replay.routes else "until it lost",
        }
        yield row | {old: row[new] for old, new in BLAME_COLUMNS.items()}


def marked(search: Search) -> Iterator[Passage]:
    """The engine's text, with a mark on each token that the correct model does not explain."""
    healthy, tokenizer = search.trials[()], search.model.tokenizer
    evidence = search.evidence(healthy)
    steps = zip(evidence.unexplained.tolist(), evidence.favourites, strict=True)
    for sample, route in zip(search.replayer.samples, healthy.replay.routes, strict=True):
        spans = []
        for start, end, (odd, favourite) in zip([0, *route.ends], route.ends, steps, strict=False):
            text = sample.output[start:end] or ("∅" if odd else "")
            spans.append(Span(text, marked=odd, note=f"expected {tokenizer.decode([favourite], special=True)!r}"))
        prompt = sample.prompt if isinstance(sample.prompt, str) and sample.prompt else tokenizer.decode(route.prompt)
        yield Passage(f"After {prompt if len(prompt) <= 80 else '…' + prompt[-79:]!r}", spans)


def conclusion(replayed: Answer, accused: Sequence[Trial], audit: Audit) -> tuple[Answer, list[str]]:
    """The verdict and its faults, from the replay and the audit together."""
    if replayed == "healthy" and audit.conflicts:
        return "ambiguous" if audit.faults[1:] else "fault" if audit.faults else "unknown", audit.faults
    faults = [str(guess) for trial in accused for guess in trial.hypothesis]
    if replayed == "fault" and len(audit.faults) == 1:
        faults += audit.faults
    return replayed, list(dict.fromkeys(faults))


def without_suppressed(model: Model) -> Model:
    """A sound engine never prints the tokens that the file suppresses, however likely they are."""
    if not (ids := list(model.tokenizer.suppressed_ids)):
        return model

    def suppress(logits: Tensor) -> Tensor:
        logits[:, ids] = logits.amin(1, keepdim=True)
        return logits

    return replace(model, parts=model.parts.at("logits", suppress))


@public
def blame(model: Model | Source, samples: Samples) -> Blame:
    """Names the fault, if any, of the engine that printed the samples from this file.

    A sample is {"prompt": ..., "output": ...}, and may add "chat", "temperature", "ids", "logprobs" and more. `samples`
    is a list of them, or the path of a file of JSON or JSON Lines. Every fault in FAULTS is considered.
    """
    parsed = read_samples(samples)
    model = without_suppressed(as_model(model))
    search = Search(model, Replayer(model, parsed))
    decision = investigate(search)
    search.finish_runners_up(RUNNERS_UP)
    healthy, routes = search.evidence(search.trials[()]), search.trials[()].replay.routes
    accused = [] if decision.verdict == "unknown" else decision.accused
    fitted = [guess for guess in accused[0].hypothesis if guess.value] if decision.verdict == "fault" else []
    hidden = {name for trial in decision.alike if accused for name in trial.faults - accused[0].faults}
    audit = Audit(model, parsed, hidden.union(*(trial.faults for trial in accused)))
    verdict, faults = conclusion(decision.verdict, accused, audit)
    rows, notes = list(ranking(search, decision)), []
    if decision.verdict == "healthy" and rows[0]["hypothesis"] != "healthy":
        notes.append(LEANING.format(rows[0]["hypothesis"]))
    if "bos_missing" in faults and all(s.chat for s in parsed.values()) and not model.tokenizer.template_has_bos:
        notes.append(OPTIONAL_BOS)
    reported = sum(errors.shape[1] for errors in healthy.logprob_errors)
    counted = f"{len(parsed)} sample{'s' if len(parsed) > 1 else ''}"
    blamed = Blame(
        verdict=verdict,
        faults=faults,
        not_excluded={name: FAULTS[name].shown_by for name in FAULTS if name in hidden and name not in faults},
        tokens=len(healthy.logit_gaps),
        unexplained=int(healthy.unexplained.sum()),
        logprob_error=None if healthy.logprobs_agree else healthy.logprob_error,
        ranking=rows,
        curves={guess.fault: search.curve(accused[0].hypothesis, guess, CURVE_FACTORS) for guess in fitted},
        notes=notes,
        conflicts=audit.conflicts,
        _text_fits=decision.verdict == "healthy",
        _passages=list(marked(search)),
        checked=[f"{len(healthy.logit_gaps)} tokens and {reported} log-probabilities, in {counted}"],
    )
    gaps = [*audit.gaps, *audit.unread(search.replayer.samples, routes, model.config.context_length)]
    return blamed._with_gaps([*gaps, *(broken_reference(model, routes) if verdict == "healthy" else ())])
