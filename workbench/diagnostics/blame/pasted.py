"""Takes out of a sample what a terminal or a clipboard added, and sets aside what a client may have lost."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace

from workbench.diagnostics.blame.audit import output_conflict
from workbench.diagnostics.blame.replay import Replayer, prompt_ids
from workbench.diagnostics.blame.samples import Sample
from workbench.diagnostics.blame.trials import Trials
from workbench.display.document import some
from workbench.faults.catalogue import FAULTS
from workbench.model import Model
from workbench.result import Skipped

END_OF_TEXT = re.compile(r" ?\[end of text\]\s*\Z")  # what llama.cpp prints for a stop token
LAST_NEWLINES = re.compile(r"(?<=[^\r\n])(\r?\n){1,3}\Z")  # it prints two, and a shell may add one. More are evidence.
CLEARLY = 2.0  # times less that greedy text must cost. Junk costs about the same however it is read.
FLUENT = 0.05  # the mean cost of a token under the true hypothesis is far below this, and that of junk far above
ECHO = "the output repeats the prompt, and was read from where that ends"
NEWLINE = "the output follows the prompt without its last newline, so that was left out"
SPACES = "its no-break spaces, as a web page has them, were read as plain ones"
LOST = "has no text where some is due. Give all that was generated, thinking too, or its finish_reason."


def without_ending(sample: Sample) -> Sample:
    output, marks = END_OF_TEXT.subn("", sample.output)
    output = output if sample.ids or sample.entries else LAST_NEWLINES.sub("", output)
    return replace(sample, output=output, stopped=sample.stopped or marks > 0)


def without_newline(sample: Sample) -> list[Sample]:
    if not isinstance(sample.prompt, str) or sample.prompt_ids:
        return []
    prompts = dict.fromkeys([re.sub(r"\r?\n\Z", "", sample.prompt), sample.prompt.rstrip("\r\n")])
    return [replace(sample, prompt=prompt) for prompt in prompts if prompt.strip() and prompt != sample.prompt]


def with_plain_spaces(sample: Sample) -> Iterator[Sample]:
    if isinstance(sample.prompt, str) and "\xa0" in sample.prompt + sample.output:
        yield replace(sample, prompt=sample.prompt.replace("\xa0", " "), output=sample.output.replace("\xa0", " "))


def without_echo(model: Model, sample: Sample) -> tuple[Sample, list[str]] | None:
    """The prompt may be echoed as it was typed, or as its ids decode, with or without the special tokens."""
    tokenizer, output = model.tokenizer, sample.output.lstrip()
    for given in [] if sample.entries else [sample, *without_newline(sample)]:
        ids = prompt_ids(model, given)
        own = given.ids[len(ids) :] if given.ids and given.ids[: len(ids)] == ids else given.ids
        for echo in tokenizer.decode(ids, special=True), tokenizer.decode(ids), given.prompt:
            if isinstance(echo, str) and echo.strip() and output.startswith(echo.lstrip()):
                cut = replace(given, output=output.removeprefix(echo.lstrip()), ids=own or None)
                if not output_conflict(cut, tokenizer):
                    return cut, [ECHO] if given is sample else [ECHO, NEWLINE]
    return None


def as_printed(replayer: Replayer, sample: Sample, echoing: bool) -> tuple[Sample, list[str]]:
    """Returns the sample, and what was changed. A model may really repeat its prompt, so the correct one is asked."""

    def fits_better(other: Sample, usual: Sample) -> bool:
        return replayer.cost_of(other) * (1 if usual.temperature else CLEARLY) < replayer.cost_of(usual)

    cut = without_echo(replayer.model, sample)
    if cut and (not fits_better(sample, cut[0]) if echoing else fits_better(cut[0], sample)):
        return cut
    for change, others in (NEWLINE, without_newline(sample)), (SPACES, with_plain_spaces(sample)):
        if better := next((other for other in others if fits_better(other, sample)), None):
            return better, [change]
    return sample, []


def really_repeats(given: Replayer, cut: Mapping[str, Sample]) -> bool:
    """Whether a misread prompt prints all the outputs as they are: put in the template, a text is often said again."""
    model, routes = given.model, given.of(cut).replay(given.model)
    most = min(routes.cost + Trials.tie, FLUENT * len(routes.logit_gaps))
    faults = [f for f in FAULTS.values() if f.stage in ("template", "tokenizer") and not f.why_not(model.parts)]
    return any(not given.replay(model.with_fault(fault), lambda walked: walked.cost > most).lost for fault in faults)


def may_be_lost(replayer: Replayer, sample: Sample) -> bool:
    """Replayed as a stop, an output that a client lost would name a fault by one token."""
    return not (sample.output or sample.ids or sample.stopped) and (sample.cut_off or replayer.cost_of(sample) > 0)


def unpasted(model: Model, samples: Mapping[str, Sample]) -> tuple[dict[str, Sample], list[str], list[Skipped]]:
    """Returns the samples as the engine had them, notes on that, and the empty outputs that prove nothing."""
    given = {place: without_ending(sample) for place, sample in samples.items()}
    replayer = Replayer(model, given)  # first, since its errors name their sample
    # A terminal echoes every prompt. A broken model, too, often repeats a prompt of one word.
    several_words = any(len(str(sample.prompt).split()) > 1 for sample in given.values())
    echoing = several_words and all(without_echo(model, sample) for sample in given.values())
    read = {place: as_printed(replayer, sample, echoing) for place, sample in given.items()}
    changed = {change: [place for place in read if change in read[place][1]] for change in (ECHO, NEWLINE, SPACES)}
    printed = {place: sample for place, (sample, _) in read.items()}
    if changed[ECHO] and really_repeats(replayer, printed):
        printed, changed = given, {}
    notes = [f"{some(places)}: {change}." for change, places in changed.items() if places]
    kept = {place: sample for place, sample in printed.items() if not may_be_lost(replayer, sample)}
    lost = [Skipped("an empty output", f"{place} {LOST}", essential=True) for place in printed if place not in kept]
    return kept or printed, notes, lost
