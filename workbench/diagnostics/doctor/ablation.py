"""The ablation test: undo the supposed damage, run a probe, and see whether the model gets clearly better."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from workbench.diagnostics.doctor.repair import Finding
from workbench.diagnostics.doctor.suspects import Change, Suspect
from workbench.diagnostics.probes import BEYOND_DOUBT, FLUENT, Passage, english, others
from workbench.display.document import cell
from workbench.display.progress import progress
from workbench.files.edit import Edit
from workbench.files.fused import as_stored
from workbench.model import Model
from workbench.text.turn import has_turn

BUDGET = 4e9  # weights times suspects: all are tried on a tiny model, and the likeliest on a large one
OPENING_TOKENS = 32
LEAST_GAIN, LEAST_GAIN_IF_OUTLIER = 0.1, 0.02  # nats a token
LEAST_SCORE = 2.5  # standard errors of the paired differences
MOST_CONFIRMED = 4


def perplexity(losses: np.ndarray) -> float:
    return math.exp(min(700.0, losses.mean()))


def clearly_better(before: np.ndarray, after: np.ndarray, least: float) -> bool:
    gain = before - after
    return bool(gain.mean() > max(least, LEAST_SCORE * gain.std() / math.sqrt(len(gain))))


class Ablation:
    """A model is scored only on text that it knows. On other text, damage that makes it less sure would look good."""

    def __init__(self, model: Model, chat: bool) -> None:
        """With `chat`, each passage is the model's own answer to a request."""
        self.model, self.confirmed, self.passages = model, list[Suspect](), english(model, chat)
        self.chat, self.as_it_is = chat, self.best([])
        self.affordable = int(BUDGET / sum(math.prod(tensor.shape) for tensor in model.parts.tensors.values()))

    def look_further(self) -> None:
        """Adds a passage of code or of another language, if the model knows one."""
        known = (each for each in others(self.model, self.chat) if each.bits_per_byte(self.model) < FLUENT)
        self.passages += islice(known, 1)
        self.as_it_is = self.best([])

    def changed(self, changes: Sequence[Change]) -> Model:
        parts = self.model.parts
        for change in changes:
            parts = parts.with_tensors(change(parts.tensors))
        return replace(self.model, parts=parts)

    def rates(self, changes: Sequence[Change]) -> list[float]:
        model = self.changed(changes)
        return [each.bits_per_byte(model) for each in self.passages]

    def best(self, changes: Sequence[Change]) -> float:
        return min(self.rates(changes), default=math.inf)

    def known(self, changes: Sequence[Change]) -> list[Passage]:
        """The passages that the changed model predicts, best first."""
        rates = self.rates(changes)
        return [self.passages[index] for index in np.argsort(rates) if rates[index] < FLUENT]

    def score(self, changes: Sequence[Change], passages: Sequence[Passage]) -> np.ndarray:
        model = self.changed(changes)
        return np.concatenate([each.losses(model) for each in passages])

    @property
    def undone(self) -> list[Change]:
        return [suspect.undo for suspect in self.confirmed]

    def test_all(self, suspects: Sequence[Suspect]) -> None:
        """Leaves out the far-fetched ones only if the rest settle the matter, and none of them is a rival to those."""
        if len(suspects) > self.affordable:
            self.test([suspect for suspect in suspects if not suspect.far_fetched])
            contested = {suspect.subject for suspect in suspects if suspect.far_fetched}
            if self.best(self.undone) < BEYOND_DOUBT and not contested & {each.subject for each in self.confirmed}:
                return
            self.confirmed.clear()  # on a broken model, a wrong change often helps a little
        self.test(suspects)

    def test(self, suspects: Sequence[Suspect]) -> None:
        """Confirms, one at a time, whichever suspect's undoing helps most, for as long as that clearly helps."""
        while suspects and len(self.confirmed) < MOST_CONFIRMED:
            opening = [each.opening(OPENING_TOKENS) for each in self.known(self.undone)[:1] or self.passages]
            before = self.score(self.undone, opening).mean()
            gains = {
                s: before - self.score([*self.undone, s.undo], opening).mean() for s in progress(suspects, "Probing")
            }
            hopeful = sorted((s for s in suspects if gains[s] > LEAST_GAIN / 2), key=lambda s: -gains[s])
            outlier = [suspect for suspect in suspects if suspect.outlier]
            found = next(
                (suspect for suspect in dict.fromkeys(hopeful[:3] + outlier) if self.is_significant(suspect)), None
            )
            if found is None:
                return
            self.confirmed.append(found)
            suspects = [suspect for suspect in suspects if suspect is not found]
            if len(suspects) > self.affordable and self.best(self.undone) < BEYOND_DOUBT:
                suspects = [suspect for suspect in suspects if not suspect.far_fetched]

    def is_significant(self, suspect: Suspect) -> bool:
        others = [other.undo for other in self.confirmed if other is not suspect]
        passages = self.known([*others, suspect.undo]) or self.passages
        after = self.score([*others, suspect.undo], passages)
        least = LEAST_GAIN_IF_OUTLIER if suspect.outlier else LEAST_GAIN
        return clearly_better(self.score(others, passages), after, least) and all(
            after.mean() < self.score([*others, rival], passages).mean() for rival in suspect.rivals
        )

    def findings(self) -> Iterator[Finding]:
        """A confirmed suspect counts only if the model ends up understanding the probe, and still needs it then."""
        for suspect in self.confirmed[:-1]:
            if not self.is_significant(suspect):
                self.confirmed.remove(suspect)
        if not (passages := self.known(self.undone)):
            self.confirmed.clear()
            return
        mended, after = self.changed(self.undone).parts.tensors, perplexity(self.score(self.undone, passages))
        for suspect in self.confirmed:
            before = perplexity(self.score([other.undo for other in self.confirmed if other is not suspect], passages))
            evidence = f"With that undone, the probe's perplexity falls from {cell(before)} to {cell(after)}."
            touched = suspect.undo(mended).keys()
            stored = as_stored(touched, mended, self.model.file.tensors, self.model.config)
            edit = Edit(suspect.repair, tensors=stored) if suspect.repair else None
            yield Finding("error", suspect.subject, f"{suspect.damage} {evidence}", edit, before, after)


def framings(model: Model) -> list[Ablation]:
    """A test on raw text, and one in the model's own turn if it has one. First is the one that it predicts better."""
    tests = [Ablation(model, chat) for chat in (False, True) if not chat or has_turn(model.tokenizer)]
    for test in tests:
        if all(each.as_it_is >= FLUENT for each in tests):
            test.look_further()
    return sorted((test for test in tests if test.passages), key=lambda test: min(test.as_it_is, FLUENT))
