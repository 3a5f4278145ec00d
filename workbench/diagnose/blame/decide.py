"""From the search's likelihoods to a verdict."""

from typing import Literal, NamedTuple

from workbench.diagnose.blame.search import FAR_BETTER, NEARLY, Search, Trial

Answer = Literal["healthy", "fault", "ambiguous", "unknown"]
DECISIVE = 5.0  # nats of lead, beyond luck, that a further fault must earn: odds of 150 to 1
OVER_NOISE = 2.0  # nats by which it must also beat the plea that the engine is merely noisier


class Decision(NamedTuple):
    verdict: Answer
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
        return Decision("healthy" if evidence(accused[0]).logprobs_agree else "unknown", accused, alike, finalists)
    search.race([accused[0].hypothesis[:-1]], NEARLY)
    simpler = search.trials[accused[0].hypothesis[:-1]]
    if search.retry(simpler, accused[0]):
        return decide(search)
    if evidence(simpler).total_as_noise - evidence(accused[0]).total < OVER_NOISE:
        return Decision("unknown", accused, [], finalists)
    return Decision("fault" if len(accused) == 1 else "ambiguous", accused, alike, finalists)


def clean(search: Search, decision: Decision) -> bool:
    """Whether nothing is left for a fitted value or a second fault to explain."""
    return decision.verdict != "unknown" and search.evidence(decision.accused[0]).excess.sum() <= 0


def investigate(search: Search) -> Decision:
    search.add_each((), NEARLY)
    if not clean(search, decide(search)):
        for fault in search.fittable:
            search.fit((), fault)
    decision = decide(search)
    if decision.verdict == "fault":  # the pairs that tie are the faults that may hide behind this one
        search.add_each(decision.accused[0].hypothesis, NEARLY)
    elif decision.verdict == "unknown":
        for trial in [trial for trial in decision.finalists if trial.hypothesis][:2]:
            search.add_each(trial.hypothesis, FAR_BETTER)
    if decision.verdict in ("fault", "unknown") and not clean(search, decide(search)):
        fit_pairs(search)
    decision = decide(search)
    if decision.verdict == "unknown" and search.lost_to_rounding(decision.accused[0].hypothesis[:-1]):
        search.start_over_exactly()  # others may have lost in the same way, and would count as ruled out
        return investigate(search)
    return decision


def fit_pairs(search: Search) -> None:
    """Fits a second fault's value on top of the leader or, if the leader is a pair, each value on top of the other."""
    leader = search.finished[0].hypothesis
    for guess in leader:
        for fault in search.fittable:
            if fault != guess.fault and (len(leader) == 1 or fault in search.finished[0].faults):
                search.fit(tuple(other for other in search.finished[0].hypothesis if other.fault == guess.fault), fault)
