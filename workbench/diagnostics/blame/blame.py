"""`blame`: read the samples, replay them under each hypothesis, score the best, and decide."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from workbench.arguments import PathLike, public
from workbench.diagnostics.blame.audit import audit, broken_reference, unread
from workbench.diagnostics.blame.collect import SAMPLES, collect_samples
from workbench.diagnostics.blame.decide import Answer, Decision, as_if_sampled, decide
from workbench.diagnostics.blame.doubts import doubts, lost_outputs
from workbench.diagnostics.blame.pasted import unpasted
from workbench.diagnostics.blame.replay import mean_logit_gap, total_cost
from workbench.diagnostics.blame.result import Blame
from workbench.diagnostics.blame.samples import Sample, Samples, read_samples
from workbench.diagnostics.blame.signs import signs
from workbench.diagnostics.blame.trials import Trials
from workbench.display.document import Passage, Row, Span
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import FAULTS
from workbench.files.source import Source
from workbench.model import Model, as_model
from workbench.numerics.search import HEALTHY, Hypothesis, name_of, shape_of
from workbench.output import atomic, output_path
from workbench.result import Skipped
from workbench.runners.runner import Options
from workbench.runners.server import Server

RUNNERS_UP = 3  # that are replayed to the end, so that their figures compare with the winner's
QUOTED_PROMPT = 80  # characters
VOUCHING = 0.5  # the share of tokens with a log-probability, at which those vouch for a text that was sampled
UNSTATED = "whether the text was sampled (state the temperature)"
OPTIONAL_BOS = "The chat template writes no BOS. llama.cpp adds one; transformers and vLLM do not, and mean not to."
CHAOS = (
    "This fault magnifies rounding, so that two engines which have it print different junk within a few tokens. It is "
    "named because it foretells many of the very tokens. A quieter fault could hide behind it: mend it, and run again."
)


@public
def blame(
    model: Model | Source, samples: Samples, *, quantizations: Sequence[Model | Source] = (),
    served_model: str | None = None, timeout: float = 120, save_samples: PathLike | None = None,
) -> Blame:  # fmt: skip
    """Names the fault, if any, of the engine that printed the samples from this file.

    A sample is {"prompt": ..., "output": ...}, and may add "chat", "temperature", "ids", "logprobs" and more. `samples`
    is a list of them, the path of a file of JSON or JSON Lines, or the URL of a server to collect them from. Every
    fault in FAULTS is considered, in each of its scopes. `quantizations` are other files of the same model, which the
    engine may have run instead.
    """
    if Server.recognizes(samples):
        server = Server(str(samples), Options(served_model=served_model, timeout=timeout))
        return blame_server(model, server, quantizations, save_samples)
    parsed, sources = read_samples(samples), [model, *quantizations]
    models = [without_suppressed(as_model(each)) for each in sources]
    parsed, tidied = unpasted(models[0], parsed)
    lost = lost_outputs(models[0], parsed)
    parsed = {place: sample for place, sample in parsed.items() if place not in lost} or parsed
    files = {Trials(each, parsed): source for each, source in zip(models, sources, strict=True)}
    given, *others = files
    for other in others:
        if other.model.tokenizer.vocabulary.tokens != given.model.tokenizer.vocabulary.tokens:
            raise WorkbenchError(f"{other.model.name} has another vocabulary, so it is another model.")
    results = {}
    for trials in sorted(files, key=lambda trials: (trials.measure(HEALTHY), trials is not given)):
        source = files[trials]
        results[trials] = found = replace(
            conclude(trials, parsed, decide(trials), tidied)._with_gaps(list(lost.values())),
            _source=str(source.file.paths[0]) if isinstance(source, Model) else str(source),
        )
        if found.verdict != "unknown":
            note = f"This is the verdict on {found.file}, which fits the text better than {given.model.name}."
            return found if trials is given else replace(found, notes=[note, *found.notes], _other_file=True)
    tried = [f"No fault fits with {', '.join(other.model.name for other in others)} either."] if others else []
    return replace(results[given], notes=results[given].notes + tried)


def blame_server(
    source: Model | Source, server: Server, quantizations: Sequence[Model | Source] = (), save: PathLike | None = None
) -> Blame:
    kept, model = output_path(save, SAMPLES) if save else None, as_model(source)
    samples, skipped = collect_samples(model, server)
    if kept:
        with atomic(kept) as stream:
            stream.writelines(f"{json.dumps(sample)}\n".encode() for sample in samples)
    return replace(blame(model, samples, quantizations=quantizations), _endpoint=server.name)._with_gaps(skipped)


def without_suppressed(model: Model) -> Model:
    """A sound engine never prints the tokens that the file suppresses, however likely they are."""
    if not (ids := list(model.tokenizer.suppressed_ids)):
        return model

    def suppress(logits: Tensor) -> Tensor:
        logits[:, ids] = logits.amin(1, keepdim=True)
        return logits

    return replace(model, parts=model.parts.at("logits", suppress))


def conclude(trials: Trials, samples: Mapping[str, Sample], decision: Decision, tidied: Sequence[str]) -> Blame:
    model, healthy, routes = trials.model, trials.evidence(HEALTHY), list(trials.routes[HEALTHY].values())
    replayed, temperature, notes, gaps = decision.verdict, None, list(tidied), list(trials.gaps.values())
    if replayed == "unknown":
        replayed, temperature = allow_for_sampling(trials, notes, gaps)
    named = [guess for hypothesis in decision.accused for guess in hypothesis]
    conflicts, audited, unaudited = audit(model, samples, {*decision.hidden, *(guess.fault for guess in named)})
    verdict, faults = joined(replayed, list(map(str, named)), conflicts, audited)
    if "bos_missing" in faults and all(s.chat for s in samples.values()) and not model.tokenizer.template_has_bos:
        notes.append(OPTIONAL_BOS)
    notes += [CHAOS] if decision.chaotic else []
    gaps += [*unaudited, *unread(list(samples), trials.replayer.samples, routes, model.config.context_length)]
    gaps += broken_reference(model, routes) if verdict == "healthy" else ()
    gaps += doubts(trials, list(samples)) if verdict == decision.verdict == "healthy" else ()

    fitted = [g for g in named if replayed == "fault" and g.value is not None and not FAULTS[g.fault].whole]
    shown = replayed == "unknown" or any(gap.check == UNSTATED for gap in gaps)
    counted = f"{len(samples)} sample{'s' if len(samples) > 1 else ''}"
    return Blame(
        verdict=verdict,
        faults=faults,
        not_excluded={name: FAULTS[name].shown_by for name in decision.hidden if name not in faults},
        tokens=len(healthy.floors),
        unexplained=int(healthy.unexplained.sum()),
        logprob_error=None if healthy.logprobs_agree else healthy.logprob_error,
        ranking=list(ranking(trials, decision.accused)),
        curves={guess.fault: trials.curve(decision.accused[0], guess) for guess in fitted},
        notes=notes,
        conflicts=conflicts,
        file=model.file.name,
        temperature=temperature,
        signs=list(signs(trials.replayer.samples, routes, healthy.unexplained)) if shown else [],
        _text_fits=replayed == "healthy",
        _passages=list(marked(trials)),
        _by_position=[(range(len(r.prompt), len(r.prompt) + len(r.tokens)), r.logit_gaps.tolist()) for r in routes],
        checked=[f"{len(healthy.floors)} tokens and {healthy.logprobs} log-probabilities, in {counted}"],
        backend=model.backend.name,
    )._with_gaps(gaps)


def allow_for_sampling(trials: Trials, notes: list[str], gaps: list[Skipped]) -> tuple[Answer, float | None]:
    """An unknown fault's greedy text can look just like sampled text, so an estimate alone clears no engine."""
    stated = any(sample.temperature == 0 for sample in trials.replayer.samples)
    for hypothesis in dict.fromkeys([HEALTHY, trials.ranked[0]]):
        if not (fit := as_if_sampled(trials, hypothesis)):
            continue
        temperature, evidence = fit
        if hypothesis or stated:
            who = name_of(hypothesis) if hypothesis else "The correct model"
            notes.append(f"{who} would fit if the text was sampled at a temperature of about {temperature:g}.")
            break
        if evidence.logprobs < VOUCHING * len(evidence.floors):
            reason = f'If so, give "temperature": {temperature:g} in the samples. If it was greedy, it has a fault.'
            gaps.append(Skipped(UNSTATED, reason, essential=True))
        return "healthy", temperature
    return "unknown", None


def joined(replayed: Answer, named: list[str], conflicts: list[str], audited: list[str]) -> tuple[Answer, list[str]]:
    """The verdict and its faults, from the replay and the audit together."""
    if replayed == "healthy" and conflicts:
        return "ambiguous" if audited[1:] else "fault" if audited else "unknown", audited
    return replayed, list(dict.fromkeys(named + (audited if replayed == "fault" and len(audited) == 1 else [])))


def ranking(trials: Trials, accused: Sequence[Hypothesis]) -> Iterator[Row]:
    """The accused, then the single faults. If all of those lost, their order means nothing, and they are left out."""
    walked = trials.partial | trials.routes

    def rate(hypothesis: Hypothesis) -> tuple[bool, float]:
        routes = walked[hypothesis]
        return hypothesis not in trials.routes, total_cost(routes) / sum(len(r.costs) for r in routes.values())

    rows = {shape_of(hypothesis): hypothesis for hypothesis in [*accused, HEALTHY]}
    singles: list[Hypothesis] = [
        h for h in walked if len(h) == 1 and not h[0].scope and walked[h] is not walked[HEALTHY]
    ]
    for hypothesis in sorted(singles, key=rate) if accused else ():
        rows.setdefault(shape_of(hypothesis), hypothesis)
    for place, hypothesis in enumerate(rows.values()):
        evidence, whole = trials.evidences.get(hypothesis), hypothesis in trials.routes
        runner_up = not whole and place <= len(accused) + RUNNERS_UP
        logit_gap = trials.logit_gap(hypothesis, accused[0]) if runner_up else mean_logit_gap(walked[hypothesis])
        yield {
            "hypothesis": name_of(hypothesis),
            "fits": hypothesis in accused or (evidence and evidence.fits),
            "mean logit gap": logit_gap,
            "noise floor": evidence and float(evidence.floors.mean()),
            "unexplained": evidence and int(evidence.unexplained.sum()),
            "NLL": evidence and evidence.total,
            "replayed": "all" if whole or runner_up else "until it lost",
        }


def marked(trials: Trials) -> Iterator[Passage]:
    """The engine's text, with a mark on each token that the correct model does not explain."""
    tokenizer, evidence = trials.model.tokenizer, trials.evidence(HEALTHY)
    steps = zip(evidence.unexplained.tolist(), evidence.favourites, strict=True)
    for sample, route in zip(trials.replayer.samples, trials.routes[HEALTHY].values(), strict=True):
        spans = []
        for start, end, (odd, favourite) in zip([0, *route.ends], route.ends, steps, strict=False):
            text = sample.output[start:end] or ("∅" if odd else "")
            spans.append(Span(text, marked=odd, note=f"expected {tokenizer.decode([favourite], special=True)!r}"))
        prompt = sample.prompt if isinstance(sample.prompt, str) and sample.prompt else tokenizer.decode(route.prompt)
        yield Passage(f"After {prompt if len(prompt) <= QUOTED_PROMPT else '…' + prompt[1 - QUOTED_PROMPT :]!r}", spans)
