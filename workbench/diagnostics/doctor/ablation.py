"""The ablation test: undo the supposed damage, run a probe, and see whether the model gets clearly better."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from workbench.diagnostics.doctor.foreign import ForeignModel
from workbench.diagnostics.doctor.result import Finding
from workbench.diagnostics.doctor.suspects import Change, Suspect
from workbench.diagnostics.probes import BEYOND_DOUBT, FLUENT, Excerpt, english, not_english
from workbench.display.document import cell
from workbench.files.edit import Edit
from workbench.files.tensors import as_stored
from workbench.kernels.quantized import QuantizedTensor
from workbench.model import Model
from workbench.progress import progress
from workbench.text.tokenizer import has_turn

Patient = Model | ForeignModel
BUDGET = 4e9  # weights times suspects: all are tried on a tiny model, and the likeliest on a large one
SCREEN_TOKENS, FINALISTS = 32, 3  # every suspect is screened on so few, and so many of the best are tested in full
LEAST_GAIN, LEAST_GAIN_IF_OUTLIER = 0.1, 0.02  # nats a token
LEAST_SCORE = 2.5  # standard errors of the paired differences
MOST_CONFIRMED = 4


def losses(model: Patient, excerpts: Sequence[Excerpt]) -> np.ndarray:
    return np.concatenate([each.losses(model) for each in excerpts])


def perplexity(model: Patient, excerpts: Sequence[Excerpt]) -> float:
    return math.exp(min(700.0, losses(model, excerpts).mean()))


def changed(model: Patient, *changes: Change) -> Patient:
    tensors, mended = model.tensors, dict[str, QuantizedTensor]()
    for change in changes:
        mended |= {name: mend(mended.get(name, tensors[name])) for name, mend in change.items()}
    if isinstance(model, ForeignModel):
        return model.with_tensors(mended)
    return replace(model, parts=model.parts.with_tensors(mended))


def to_store(model: Patient, names: set[str]) -> dict[str, QuantizedTensor]:
    """These tensors as its file must have them. Only the workbench's loader splits any."""
    if isinstance(model, ForeignModel):
        return {name: model.changed[name] for name in names}
    return as_stored(names, model.tensors, model.file.tensors, model.config)


class Ablation:
    """A model is scored only on text that it knows. On other text, damage that makes it less sure would look good."""

    def __init__(self, model: Patient, chat: bool) -> None:
        """With `chat`, each excerpt is the model's own answer to a request."""
        self.model, self.chat, self.confirmed = model, chat, list[Suspect]()
        self.excerpts = list(english(model, chat))
        self.as_it_is = self.best_rate(model)
        self.affordable = int(BUDGET / sum(math.prod(tensor.shape) for tensor in model.tensors.values()))

    def look_further(self) -> None:
        """Adds an excerpt of code or of another language, if the model knows one."""
        known = (each for each in not_english(self.model, self.chat) if each.bits_per_byte(self.model) < FLUENT)
        self.excerpts += islice(known, 1)
        self.as_it_is = self.best_rate(self.model)

    def mended(self, but: Suspect | None = None) -> Patient:
        """With all that is confirmed undone."""
        return changed(self.model, *(suspect.undo for suspect in self.confirmed if suspect is not but))

    def best_rate(self, model: Patient) -> float:
        return min((each.bits_per_byte(model) for each in self.excerpts), default=math.inf)

    def known(self, model: Patient) -> list[Excerpt]:
        """The excerpts that it predicts, best first."""
        rates = [each.bits_per_byte(model) for each in self.excerpts]
        return [self.excerpts[index] for index in np.argsort(rates) if rates[index] < FLUENT]

    def test_all(self, suspects: Sequence[Suspect]) -> None:
        """Leaves out the far-fetched ones only if the rest settle the matter, and none of them is a rival to those."""
        if len(suspects) > self.affordable:
            self.test([suspect for suspect in suspects if not suspect.far_fetched])
            rivalled = {s.subject for s in suspects if s.far_fetched} & {s.subject for s in self.confirmed}
            if self.best_rate(self.mended()) < BEYOND_DOUBT and not rivalled:
                return
            self.confirmed.clear()  # on a broken model, a wrong change often helps a little
        self.test(suspects)

    def test(self, suspects: Sequence[Suspect]) -> None:
        """Confirms, one at a time, whichever suspect's undoing helps most, for as long as that clearly helps."""
        while suspects and len(self.confirmed) < MOST_CONFIRMED:
            if not (found := next(filter(self.is_significant, self.finalists(suspects)), None)):
                return
            self.confirmed.append(found)
            suspects = [suspect for suspect in suspects if suspect is not found]
            if len(suspects) > self.affordable and self.best_rate(self.mended()) < BEYOND_DOUBT:
                suspects = [suspect for suspect in suspects if not suspect.far_fetched]

    def finalists(self, suspects: Sequence[Suspect]) -> list[Suspect]:
        """Those whose undoing helps most on a few tokens, and then those that statistics alone make likely."""
        model = self.mended()
        screen = [e._replace(ids=e.ids[: e.first + SCREEN_TOKENS]) for e in self.known(model)[:1] or self.excerpts]
        before = losses(model, screen).mean()
        gains = {s: before - losses(changed(model, s.undo), screen).mean() for s in progress(suspects, "Probing")}
        hopeful = sorted((s for s in suspects if gains[s] > LEAST_GAIN / 2), key=lambda s: -gains[s])
        return list(dict.fromkeys(hopeful[:FINALISTS] + [suspect for suspect in suspects if suspect.outlier]))

    def is_significant(self, suspect: Suspect) -> bool:
        damaged = self.mended(but=suspect)
        mended = changed(damaged, suspect.undo)
        excerpts = self.known(mended) or self.excerpts
        after = losses(mended, excerpts)
        gain, least = losses(damaged, excerpts) - after, LEAST_GAIN_IF_OUTLIER if suspect.outlier else LEAST_GAIN
        if gain.mean() <= max(least, LEAST_SCORE * gain.std() / math.sqrt(len(gain))):
            return False
        return all(after.mean() < losses(changed(damaged, rival), excerpts).mean() for rival in suspect.rivals)

    def findings(self) -> Iterator[Finding]:
        """A confirmed suspect counts only if the model ends up understanding the probe, and still needs it then."""
        for suspect in self.confirmed[:-1]:
            if not self.is_significant(suspect):
                self.confirmed.remove(suspect)
        mended = self.mended()
        if not (excerpts := self.known(mended)):
            self.confirmed.clear()
        for suspect in self.confirmed:
            before, after = perplexity(self.mended(but=suspect), excerpts), perplexity(mended, excerpts)
            evidence = f"With that undone, the probe's perplexity falls from {cell(before)} to {cell(after)}."
            edit = Edit(suspect.repair, tensors=to_store(mended, set(suspect.undo))) if suspect.repair else None
            yield Finding("error", suspect.subject, f"{suspect.damage} {evidence}", edit, before, after)


def framings(model: Patient) -> list[Ablation]:
    """A test on raw text, and one in the model's own turn if it has one. First is the one that it predicts better."""
    tests = [Ablation(model, chat) for chat in (False, True) if not chat or has_turn(model.tokenizer)]
    for test in tests:
        if all(each.as_it_is >= FLUENT for each in tests):
            test.look_further()
    return sorted((test for test in tests if test.excerpts), key=lambda test: min(test.as_it_is, FLUENT))
