"""What a replay takes on trust: that a sample's ids spell its text, and that all of the sample was read."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping, Sequence, Set

import numpy as np

from workbench.diagnostics.blame.replay import Routes
from workbench.diagnostics.blame.samples import Sample, Written
from workbench.display.document import some
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import FAULTS
from workbench.faults.fault import FaultSpec
from workbench.model import Model
from workbench.numerics.tokens import diverging, is_among
from workbench.result import Skipped
from workbench.text.tokenizer import Tokenizer

LONGEST_STOP = 40  # characters that a stop string may have cut from an output, and not from its ids
MISSPELT = 0.85  # difflib's ratio: "logprob" and "temprature" are above it, and "id" is below


def tidy(text: str) -> str:
    """Without what sound engines differ in: the ends, a last broken character, and spaces before punctuation."""
    return re.sub(r" (?=[.,!?']|n't)", "", text.strip().rstrip("\ufffd"))


def spellings(ids: Sequence[int], tokenizer: Tokenizer) -> list[str]:
    return [tidy(tokenizer.decode(ids, special)) for special in (False, True)]


def output_conflict(sample: Sample, tokenizer: Tokenizer) -> str | None:
    if not (sample.ids and sample.output):
        return None
    output, spelt = tidy(sample.output), spellings(sample.ids, tokenizer)
    cut = LONGEST_STOP if sample.stopped else 0
    if any(text.startswith(output) and len(text) - len(output) <= cut for text in spelt):
        return None
    return f"its ids do not spell its output: {diverging(spelt[0], output)}"


def tokenized_alike(sample: Sample, tokenizer: Tokenizer) -> bool:
    """Whether this tokenizer gives what the engine says of its prompt."""
    try:
        return is_among(sample.readings(tokenizer), sample.prompt_ids, sample.prompt_tokens)
    except WorkbenchError:  # under a fault, the template may fail
        return False


def rewritten_chat(sample: Sample, tokenizer: Tokenizer) -> bool:
    """Whether its prompt_ids spell another chat than the file's template writes, as with another system prompt."""
    if not (sample.chat and sample.prompt_ids):
        return False
    try:
        sound = sample.readings(tokenizer)
    except WorkbenchError:  # the file has no template for these messages
        return True
    bos = tokenizer.decode([] if tokenizer.bos_id is None else [tokenizer.bos_id], special=True)
    theirs, *ours = (tokenizer.decode(ids, True).replace(bos, "").split() for ids in [sample.prompt_ids, *sound])
    return theirs not in ours


def broken_reference(model: Model, routes: Routes) -> Iterator[Skipped]:
    """A file that gives NaN prints the same token in any engine, so a match says nothing of this one."""
    texts = ([*route.prompt, *route.tokens][: model.config.context_length] for route in routes.values())
    if any(ids[1:] and not np.isfinite(model.losses(ids)).all() for ids in texts):
        reason = "The file gives NaN or infinity in a correct engine too. Run `workbench doctor` on it."
        yield Skipped("the engine, since the file gives NaN", reason, essential=True)


def text_faults(model: Model, stages: Sequence[str], agrees: Callable[[Tokenizer], bool]) -> list[str]:
    """The faults of these stages that leave a tokenizer which `agrees`, each in the first form that does."""
    found = []
    for fault in (fault for fault in FAULTS.values() if fault.stage in stages and not fault.why_not(model.parts)):
        forms = (scope for scope in (None, *fault.variants) if agrees(fault.inject(model.parts, None, scope).tokenizer))
        found += [str(FaultSpec(fault.name, None, scope)) for scope in forms][:1]
    return found


def audit(
    model: Model, samples: Mapping[str, Sample], plausible: Set[str]
) -> tuple[list[str], list[str], list[Skipped]]:
    """Returns what is wrong whatever the arithmetic, the faults that would explain that, and what was not checked.

    A count of tokens is weak evidence, so it names only a fault that the replay leaves `plausible`.
    """
    tokenizer, faults, skipped = model.tokenizer, list[str](), list(unknown_fields(samples))
    if conflicts := [f"{place}: {why}" for place, s in samples.items() if (why := output_conflict(s, tokenizer))]:
        faults += text_faults(
            model, ["detokenizer"], lambda t: not any(output_conflict(s, t) for s in samples.values())
        )
    if any(sample.prompt_ids and not sample.prompt for sample in samples.values()):
        skipped.append(Skipped("the tokenizer", "A prompt is given as ids alone. Give its text too."))

    told = {place: s for place, s in samples.items() if s.prompt and (s.prompt_ids or s.prompt_tokens)}

    def explaining(stages: Sequence[str]) -> list[str]:
        return text_faults(model, stages, lambda faulty: all(tokenized_alike(s, faulty) for s in told.values()))

    rewritten = [place for place, sample in told.items() if rewritten_chat(sample, tokenizer)]
    if rewritten and not explaining(["template"]):
        skipped.append(
            Skipped("the chat template", f"{some(rewritten)}: prompt_ids spell another chat than it writes.")
        )
        told = {place: sample for place, sample in told.items() if place not in rewritten}
    if odd := [place for place, sample in told.items() if not tokenized_alike(sample, tokenizer)]:
        named = [name for name in explaining(["template", "tokenizer"]) if name in plausible or told[odd[0]].prompt_ids]
        if named or told[odd[0]].prompt_ids:
            conflicts.append(f"{odd[0]}: the engine's tokens for the prompt are not the file's")
            faults += named
        else:  # servers count in their own ways
            skipped.append(Skipped("the prompts' tokens", f"{some(odd)}: the engine counts other tokens than we do."))
    return conflicts, faults, skipped


def unknown_fields(samples: Mapping[str, Sample]) -> Iterator[Skipped]:
    fields = Written.model_fields
    for name in dict.fromkeys(name for sample in samples.values() for name in sample.unknown_fields):
        close = difflib.get_close_matches(name.lower(), fields, n=1, cutoff=MISSPELT)
        reason = f'Did you mean "{close[0]}"?' if close else f"The fields that are read are {', '.join(fields)}."
        yield Skipped(f'the field "{name}"', reason, essential=bool(close))


def unread(routes: Routes, context: int) -> Iterator[Skipped]:
    for place, route in routes.items():
        sample = route.sample
        left = len(sample.output) - route.ends[-1]
        if len(route.prompt) + len(route.tokens) > context and (left or len(route.tokens) < len(sample.ids or ())):
            reason = f"{place}: its last {left:,} characters lie past the {context:,} tokens. Cut them off."
            yield Skipped("text past the model's context", reason, essential=True)
        given = np.isfinite([entry.logprob for entry in sample.entries[: len(route.tokens)]]).sum()
        if 2 * np.isfinite(route.reported).sum() < given - 1:
            yield Skipped("log-probabilities", f"{place}: their tokens do not spell its output.", essential=True)
