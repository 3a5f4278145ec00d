"""From the search's likelihoods to a verdict."""

from typing import Literal, NamedTuple

from workbench.diagnose.blame.search import Search, Trial

Verdict = Literal["healthy", "fault", "ambiguous", "unknown"]
DECISIVE = 5.0  # nats of lead, beyond luck, that a further fault must earn: odds of 150 to 1
OVER_NOISE = 2.0  # nats by which it must also beat the plea that the engine is merely noisier


class Decision(NamedTuple):
    verdict: Verdict
    accused: list[Trial]  # the simplest hypotheses that nothing beats decisively, best first
    alike: list[Trial]  # those with further faults, which fit no worse
    finalists: list[Trial]


def decide(search: Search) -> Decision:
    finalists, evidence = search.finalists(), search.evidence
    best = evidence(finalists[0])
    tied = [trial for trial in finalists if best.lead_over(evidence(trial)) < DECISIVE and evidence(trial).fits]
    if not tied:
        return Decision("unknown", finalists[:1], [], finalists)
    fewest = min(len(trial.hypothesis) for trial in tied)
    accused = [trial for trial in tied if len(trial.hypothesis) == fewest]
    alike = [trial for trial in tied if trial.faults > accused[0].faults]
    if not fewest:
        return Decision("healthy", accused, alike, finalists)
    simpler = search.trials[accused[0].hypothesis[:-1]]
    if evidence(simpler).total_as_noise - evidence(accused[0]).total < OVER_NOISE:
        return Decision("unknown", accused, [], finalists)
    return Decision("fault" if len(accused) == 1 else "ambiguous", accused, alike, finalists)


def clean(search: Search, decision: Decision) -> bool:
    """Whether nothing is left for a fitted value or a second fault to explain."""
    evidence = search.evidence(decision.accused[0])
    return decision.verdict != "unknown" and evidence.excess.sum() <= 0 and not evidence.unexplained.any()


def investigate(search: Search) -> Decision:
    search.add_each(())
    if not clean(search, decide(search)):
        for fault in search.fittable:
            search.fit((), fault)
    decision = decide(search)
    if decision.verdict == "fault":
        search.add_each(decision.accused[0].hypothesis)
    elif decision.verdict == "unknown":
        for trial in [trial for trial in decision.finalists if trial.hypothesis][:2]:
            search.add_each(trial.hypothesis)
    if decision.verdict in ("fault", "unknown") and not clean(search, decision := decide(search)):
        lead = decision.accused[0].hypothesis
        for base in [(guess,) for guess in lead]:
            for fault in search.fittable:
                if fault != base[0].fault and (len(lead) == 1 or fault in decision.accused[0].faults):
                    search.race([base], "Replaying")
                    search.fit(base, fault)
    return decide(search)
