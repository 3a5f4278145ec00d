"""Takes out of a sample what a terminal or a clipboard added, and no engine chose."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import islice

from workbench.diagnostics.blame.audit import output_conflict
from workbench.diagnostics.blame.replay import Replayer, cost_of, prompt_ids, total_cost
from workbench.diagnostics.blame.samples import Sample
from workbench.diagnostics.blame.trials import Trials
from workbench.display.document import some
from workbench.faults.catalogue import FAULTS
from workbench.model import Model

END_OF_TEXT = re.compile(r" ?\[end of text\]\s*\Z")  # what llama.cpp prints for a stop token
LAST_NEWLINES = re.compile(r"(?<=[^\r\n])(\r?\n){1,3}\Z")  # it prints two, and a shell may add one. More are evidence.
CLEARLY = 2.0  # times less that greedy text must cost. Junk costs about the same however it is read.
FLUENT = 0.05  # the mean cost of a token under the true hypothesis is far below this, and that of junk far above
ECHO = "the output repeats the prompt, and was read from where that ends"
NEWLINE = "the output follows the prompt without its last newline, so that was left out"
SPACES = "its no-break spaces, as a web page has them, were read as plain ones"


def without_ending(sample: Sample) -> Sample:
    output, marks = END_OF_TEXT.subn("", sample.output)
    exact = sample.ids or sample.entries
    return replace(
        sample, output=output if exact else LAST_NEWLINES.sub("", output), stopped=sample.stopped or marks > 0
    )


def without_newline(sample: Sample) -> Iterator[Sample]:
    if isinstance(sample.prompt, str) and not sample.prompt_ids:
        for prompt in dict.fromkeys([re.sub(r"\r?\n\Z", "", sample.prompt), sample.prompt.rstrip("\r\n")]):
            yield from [replace(sample, prompt=prompt)] if prompt.strip() and prompt != sample.prompt else []


def with_plain_spaces(sample: Sample) -> Iterator[Sample]:
    if isinstance(sample.prompt, str) and "\xa0" in sample.prompt + sample.output:
        yield replace(sample, prompt=sample.prompt.replace("\xa0", " "), output=sample.output.replace("\xa0", " "))


def without_echo(model: Model, sample: Sample) -> Iterator[Sample]:
    """The prompt may be echoed as it was typed, or as its ids decode, with or without the special tokens."""
    tokenizer, ids, output = model.tokenizer, prompt_ids(model, sample), sample.output.lstrip()
    echoes = [tokenizer.decode(ids, special=True), tokenizer.decode(ids), sample.prompt]
    for echo in (each.lstrip() for each in echoes if isinstance(each, str) and each.strip()):
        if output.startswith(echo) and not sample.entries:
            own = sample.ids[len(ids) :] if sample.ids and sample.ids[: len(ids)] == ids else sample.ids
            cut = replace(sample, output=output.removeprefix(echo), ids=own or None)
            yield from [] if output_conflict(cut, tokenizer) else [cut]


def fits_better(model: Model, other: Sample, usual: Sample) -> bool:
    return cost_of(model, other) * (1 if usual.temperature else CLEARLY) < cost_of(model, usual)


def readings_without_echo(model: Model, sample: Sample) -> Iterator[tuple[Sample, list[str]]]:
    for given in sample, *without_newline(sample):
        yield from ((cut, [ECHO] if given is sample else [ECHO, NEWLINE]) for cut in without_echo(model, given))


def as_printed(model: Model, sample: Sample, echoing: bool) -> tuple[Sample, list[str]]:
    """Returns the sample, and what was changed. A model may really repeat its prompt, so the correct one is asked."""
    for cut, changes in islice(readings_without_echo(model, sample), 1):
        if not fits_better(model, sample, cut) if echoing else fits_better(model, cut, sample):
            return cut, changes
    for change, others in (NEWLINE, without_newline(sample)), (SPACES, with_plain_spaces(sample)):
        if better := next((other for other in others if fits_better(model, other, sample)), None):
            return better, [change]
    return sample, []


def really_repeats(model: Model, given: Replayer, cut: Mapping[str, Sample]) -> bool:
    """Whether a misread prompt prints all the outputs as they are: put in the template, a text is often said again."""
    routes, _ = Replayer(model, cut).replay(model)
    most = min(total_cost(routes) + Trials.tie, FLUENT * sum(len(route.tokens) for route in routes.values()))
    faults = [f for f in FAULTS.values() if f.stage in ("template", "tokenizer") and not f.why_not(model.parts)]
    return any(not given.replay(model.with_fault(f), lambda walked: total_cost(walked) > most)[1] for f in faults)


def unpasted(model: Model, samples: Mapping[str, Sample]) -> tuple[dict[str, Sample], list[str]]:
    """Returns the samples as the engine had them, and notes on that."""
    given = {place: without_ending(sample) for place, sample in samples.items()}
    replayer = Replayer(model, given)  # first, since its errors name their sample
    # A terminal echoes every prompt. A broken model, too, often repeats a prompt of one word.
    several_words = any(len(str(sample.prompt).split()) > 1 for sample in given.values())
    echoing = several_words and all(any(readings_without_echo(model, sample)) for sample in given.values())
    read = {place: as_printed(model, sample, echoing) for place, sample in given.items()}
    changed = {change: [place for place in read if change in read[place][1]] for change in (ECHO, NEWLINE, SPACES)}
    cut = {place: sample for place, (sample, _) in read.items()}
    if changed[ECHO] and really_repeats(model, replayer, cut):
        return given, []
    return cut, [f"{some(places)}: {change}." for change, places in changed.items() if places]
