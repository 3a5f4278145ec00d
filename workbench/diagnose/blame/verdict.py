"""`blame`, and what it shows."""

from collections.abc import Iterator, Sequence
from typing import Any

from workbench.arguments import public
from workbench.diagnose.blame.decision import Decision, Verdict, investigate
from workbench.diagnose.blame.replay import Replayer
from workbench.diagnose.blame.samples import Samples, read_samples
from workbench.diagnose.blame.search import Search, Trial
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.engine.catalogue import FAULTS
from workbench.engine.model import Model, as_model
from workbench.files.source import Source
from workbench.result import Result, result

RUNNERS_UP = 5
CURVE_FACTORS = (0.5, 0.7, 0.85, 0.95, 1, 1.05, 1.18, 1.4, 2)
LEANING = "{} fits a little better, but not decisively. More samples would tell."
UNKNOWN_HINT = (
    "First check that the engine ran this very file, greedily or at the stated temperature, with no repetition "
    "penalty, and that the outputs do not repeat their prompts. Then save its activations and use `compare`."
)


@result
class Blame(Result):
    verdict: Verdict
    faults: list[str]  # those that the verdict rests on, each with any value after a colon
    not_excluded: dict[str, str]  # from a fault that these samples could not have shown to a sample that would
    tokens: int
    unexplained: int  # the tokens that the correct model would not have printed
    ranking: list[Row]
    curves: dict[str, dict[float, float]]  # for a fitted fault, the mean regret at each value
    notes: list[str]
    _passages: list[Passage]

    @property
    def ok(self) -> bool:
        return self.verdict == "healthy"

    @property
    def summary(self) -> str:
        left = f"the correct model leaves {self.unexplained} of {self.tokens} tokens unexplained"
        left = (
            left if self.unexplained else f"the correct model misses slightly, but too often, in {self.tokens} tokens"
        )
        return {
            "healthy": f"Healthy: the correct model explains the engine's {self.tokens} tokens, within noise",
            "fault": f"Fault: {' and '.join(self.faults)} explains the engine's text; {left}",
            "ambiguous": f"Ambiguous: {', '.join(self.faults)} fit equally; {left}",
            "unknown": f"Unknown: no known fault explains the engine's text; {left}",
        }[self.verdict]

    def plot(self) -> Any:
        from workbench.display.blame_plots import ranking_and_curves

        return ranking_and_curves(self.ranking, self.curves, self.faults)

    def _rows(self) -> Sequence[Row]:
        return self.ranking

    def _parts(self) -> Sequence[Part]:
        faults = [FAULTS[name] for fault in self.faults if (name := fault.partition(":")[0]) in FAULTS]
        advice = [
            " ".join(
                filter(None, [f"{f.name}: {f.mistake}", f.fix and f"Fix: {f.fix}", f.report and f"See {f.report}"])
            )
            for f in faults
        ]
        curves = [
            Table(f"Fit of {name}", [{"value": value, "mean regret": regret} for value, regret in curve.items()], True)
            for name, curve in self.curves.items()
        ]
        untested = [{"fault": name, "would show in": sample} for name, sample in self.not_excluded.items()]
        return [
            *advice,
            UNKNOWN_HINT if self.verdict == "unknown" else "",
            *self.notes,
            *self._passages,
            Table("Faults that these samples could not have shown", untested),
            Table("Hypotheses, likeliest first", self.ranking, folded=True),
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
        yield {
            "hypothesis": trial.name,
            "fits": bool(evidence and evidence.fits),
            "mean regret": trial.replay.regret,
            "noise floor": evidence and float(evidence.floors.mean()),
            "unexplained": evidence and int(evidence.unexplained.sum()),
            "surprise": evidence and evidence.total,
            "replayed": "all" if trial.replay.routes else "until it lost",
        }


def marked(search: Search) -> Iterator[Passage]:
    """The engine's text, with a mark on each token that the correct model does not explain."""
    healthy, tokenizer = search.trials[()], search.model.tokenizer
    evidence = search.evidence(healthy)
    steps = zip(evidence.unexplained.tolist(), evidence.favourites, strict=True)
    for sample, route in zip(search.replayer.samples, healthy.replay.routes, strict=True):
        spans = []
        for start, end, (odd, favourite) in zip([0, *route.ends], route.ends, steps, strict=False):
            text = sample.output[start:end] or "∅" * odd
            spans.append(Span(text, marked=odd, note=f"expected {tokenizer.decode([favourite], special=True)!r}"))
        prompt = sample.prompt if isinstance(sample.prompt, str) and sample.prompt else tokenizer.decode(route.prompt)
        yield Passage(f"After {prompt if len(prompt) <= 80 else '…' + prompt[-79:]!r}", spans)


@public
def blame(model: Model | Source, samples: Samples) -> Blame:
    """Names the fault, if any, of the engine that printed the samples from this file.

    A sample is {"prompt": ..., "output": ...}, and may add "chat", "temperature", "ids", "prompt_ids", "logprobs" and
    "finish_reason". `samples` is a list of them or the path of a JSON Lines file. Every fault in FAULTS is considered.
    """
    parsed = read_samples(samples)
    model = as_model(model)
    search = Search(model, Replayer(model, parsed))
    decision = investigate(search)
    search.finish_runners_up(RUNNERS_UP)
    healthy = search.evidence(search.trials[()])
    accused = [] if decision.verdict == "unknown" else decision.accused
    fitted = [guess for guess in accused[0].hypothesis if guess.value] if decision.verdict == "fault" else []
    hidden = [name for trial in decision.alike for name in sorted(trial.faults - accused[0].faults)]
    rows = list(ranking(search, decision))
    return Blame(
        verdict=decision.verdict,
        faults=list(dict.fromkeys(str(guess) for trial in accused for guess in trial.hypothesis)),
        not_excluded={name: FAULTS[name].shown_by for name in FAULTS if name in hidden},
        tokens=len(healthy.regrets),
        unexplained=int(healthy.unexplained.sum()),
        ranking=rows,
        curves={guess.fault: search.curve(accused[0].hypothesis, guess, CURVE_FACTORS) for guess in fitted},
        notes=[LEANING.format(rows[0]["hypothesis"])]
        * (decision.verdict == "healthy" and rows[0]["hypothesis"] != "healthy"),
        _passages=list(marked(search)),
    )
