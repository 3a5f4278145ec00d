"""`blame`: read the samples, replay them under each hypothesis, score the best, and decide."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from torch import Tensor

from workbench.arguments import PathLike, public
from workbench.diagnostics.blame.audit import audit, broken_reference, unread
from workbench.diagnostics.blame.collect import SAMPLES, collect_samples
from workbench.diagnostics.blame.decide import Answer, decide
from workbench.diagnostics.blame.doubts import doubts, signs
from workbench.diagnostics.blame.pasted import unpasted
from workbench.diagnostics.blame.result import Blame
from workbench.diagnostics.blame.samples import Sample, Samples, read_samples
from workbench.diagnostics.blame.trials import Trials
from workbench.display.document import Passage, Row, Span
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import FaultSpec
from workbench.files.source import Source
from workbench.model import Model, as_model
from workbench.numerics.search import HEALTHY, Hypothesis, name_of, rounded, shape_of, size_of
from workbench.output import atomic, output_path
from workbench.progress import progress
from workbench.runners.runner import Options
from workbench.runners.server import Server

RUNNERS_UP = 3  # that are replayed to the end, so that their figures compare with the winner's
QUOTED_PROMPT = 80  # characters
CURVE_FACTORS = (0.5, 0.7, 0.85, 0.95, 1, 1.05, 1.18, 1.4, 2)
BY_COUNT: dict[int, Answer] = {0: "unknown", 1: "fault"}  # of the faults that explain a conflict
OPTIONAL_BOS = "The chat template writes no BOS. llama.cpp adds one; transformers and vLLM do not, and mean not to."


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
    if save_samples:
        raise WorkbenchError("Only samples that are collected from a server can be saved. Give its URL.")
    parsed, sources = read_samples(samples), [model, *quantizations]
    models = [without_suppressed(as_model(each)) for each in sources]
    parsed, tidied, lost = unpasted(models[0], parsed)
    files = {Trials(each, parsed): source for each, source in zip(models, sources, strict=True)}
    given, *others = files
    for other in others:
        if other.model.tokenizer.vocabulary.tokens != given.model.tokenizer.vocabulary.tokens:
            raise WorkbenchError(f"{other.model.name} has another vocabulary, so it is another model.")
    results = {}
    for trials in sorted(files, key=lambda trials: (trials.measure(HEALTHY), trials is not given)):
        source = files[trials]
        path = source.file.paths[0] if isinstance(source, Model) else source
        results[trials] = found = conclude(trials, parsed, tidied, str(path))._with_skipped(lost)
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
    return replace(blame(model, samples, quantizations=quantizations), _endpoint=server.name)._with_skipped(skipped)


def without_suppressed(model: Model) -> Model:
    """A sound engine never prints the tokens that the file suppresses, however likely they are."""
    if not (ids := list(model.tokenizer.suppressed_ids)):
        return model

    def suppress(logits: Tensor) -> Tensor:
        logits[:, ids] = logits.amin(1, keepdim=True)
        return logits

    return replace(model, parts=model.parts.at("logits", suppress))


def conclude(trials: Trials, samples: Mapping[str, Sample], tidied: Sequence[str], source: str) -> Blame:
    model, decision = trials.model, decide(trials)
    healthy, routes = trials.evidence(HEALTHY), trials.routes[HEALTHY]
    named = [spec for hypothesis in decision.best_fits for spec in hypothesis]
    conflicts, audited, unaudited = audit(model, samples, {*decision.hidden, *(spec.fault for spec in named)})
    verdict, faults = joined(decision.verdict, list(map(str, named)), conflicts, audited)
    notes = [*tidied, *decision.notes]
    if "bos_missing" in faults and all(s.chat for s in samples.values()) and not model.tokenizer.template_has_bos:
        notes.append(OPTIONAL_BOS)
    skipped = [*trials.skipped.values(), *decision.skipped, *unaudited, *unread(routes, model.config.context_length)]
    if verdict == "healthy":
        skipped += broken_reference(model, routes)
        skipped += () if decision.temperature else doubts(trials)

    fitted = [s for s in named if decision.verdict == "fault" and s.value is not None and not FAULTS[s.fault].whole]
    counted = f"{len(samples)} sample{'s' if len(samples) > 1 else ''}"
    return Blame(
        verdict=verdict,
        faults=faults,
        not_excluded={name: FAULTS[name].shown_by for name in decision.hidden if name not in faults},
        tokens=healthy.tokens,
        unexplained=int(healthy.unexplained.sum()),
        logprob_error=None if healthy.logprobs_agree else healthy.logprob_error,
        ranking=list(ranking(trials, decision.best_fits)),
        curves={spec.fault: dict(curve(trials, decision.best_fits[0], spec)) for spec in fitted},
        notes=notes,
        conflicts=conflicts,
        file=model.file.name,
        temperature=decision.temperature,
        signs=list(signs(routes, healthy.unexplained)) if decision.verdict == "unknown" or decision.skipped else [],
        _text_fits=decision.verdict == "healthy",
        _passages=list(marked(trials)),
        _routes=routes,
        _source=source,
        checked=[f"{healthy.tokens} tokens and {healthy.logprobs} log-probabilities, in {counted}"],
        backend=model.backend.name,
    )._with_skipped(skipped)


def joined(replayed: Answer, named: list[str], conflicts: list[str], audited: list[str]) -> tuple[Answer, list[str]]:
    """The verdict and its faults, from the replay and the audit together."""
    if replayed == "healthy" and conflicts:
        return BY_COUNT.get(len(audited), "ambiguous"), audited
    if replayed == "ambiguous" and len(audited) == 1 and audited[0] in named:  # the prompt's tokens break the tie
        return "fault", audited
    return replayed, list(dict.fromkeys(named + (audited if replayed == "fault" and len(audited) == 1 else [])))


def ranking(trials: Trials, best_fits: Sequence[Hypothesis]) -> Iterator[Row]:
    """The best fits, then the single faults. If all of those lost, their order means nothing, and they are left out."""
    walked = trials.partial | trials.routes

    def rate(hypothesis: Hypothesis) -> tuple[bool, float]:
        return hypothesis not in trials.routes, walked[hypothesis].cost / len(walked[hypothesis].logit_gaps)

    rows = {shape_of(hypothesis): hypothesis for hypothesis in [*best_fits, HEALTHY]}
    singles = [h for h in walked if size_of(h) == (1, 0) and walked[h] is not walked[HEALTHY]]
    for hypothesis in sorted(singles, key=rate) if best_fits else ():
        rows.setdefault(shape_of(hypothesis), hypothesis)
    for place, hypothesis in enumerate(rows.values()):
        evidence, whole = trials.evidences.get(hypothesis), hypothesis in trials.routes
        runner_up = not whole and place <= len(best_fits) + RUNNERS_UP
        gap = trials.logit_gap(hypothesis, best_fits[0]) if runner_up else float(walked[hypothesis].logit_gaps.mean())
        yield {
            "hypothesis": name_of(hypothesis),
            "fits": hypothesis in best_fits or (evidence and evidence.fits),
            "mean logit gap": gap,
            "tolerance": evidence and evidence.tolerance,
            "unexplained": evidence and int(evidence.unexplained.sum()),
            "NLL": evidence and evidence.total,
            "replayed": "all" if whole or runner_up else "until it lost",
        }


def curve(trials: Trials, hypothesis: Hypothesis, spec: FaultSpec) -> Iterator[tuple[float, float]]:
    """The mean logit gap, as one fault's value is varied."""
    fitted = float(spec.value or 1)
    for factor in progress(CURVE_FACTORS, "Drawing the curve"):
        value = fitted if factor == 1 else rounded(fitted * factor, trials.digits)
        varied = tuple(each._replace(value=value) if each == spec else each for each in hypothesis)
        yield value, trials.logit_gap(varied, hypothesis)


def marked(trials: Trials) -> Iterator[Passage]:
    """The engine's text, with a mark on each token that the correct model does not explain."""
    tokenizer, evidence = trials.model.tokenizer, trials.evidence(HEALTHY)
    steps = zip(evidence.unexplained.tolist(), evidence.favourites, strict=True)
    for route in trials.routes[HEALTHY].values():
        sample, spans = route.sample, []
        for start, end, (odd, favourite) in zip([0, *route.ends], route.ends, steps, strict=False):
            text = sample.output[start:end] or ("∅" if odd else "")
            spans.append(Span(text, marked=odd, note=f"expected {tokenizer.decode([favourite], special=True)!r}"))
        prompt = sample.prompt if isinstance(sample.prompt, str) and sample.prompt else tokenizer.decode(route.prompt)
        yield Passage(f"After {prompt if len(prompt) <= QUOTED_PROMPT else '…' + prompt[1 - QUOTED_PROMPT :]!r}", spans)
