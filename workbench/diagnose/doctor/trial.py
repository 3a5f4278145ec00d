"""Puts suspects on trial: undo the supposed damage, run a probe, and see whether the model gets clearly better."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from workbench.diagnose.doctor.finding import Edit, Finding
from workbench.diagnose.doctor.passages import Passage, english, others
from workbench.diagnose.doctor.suspects import Change, Suspect
from workbench.display.progress import progress
from workbench.engine.model import Model

# In bits a byte, on the passage that a model predicts best. Sound ones as small as stories260K and SmolLM2-135M take
# 0.5 to 0.7, and with Q or K in the wrong order they take 1.5 or more. Counting letter triples takes about 3.
FLUENT, BEYOND_DOUBT = 1.25, 0.9
BUDGET = 4e9  # weights times suspects: all are tried on a tiny model, and the likeliest on a large one
GLANCE_TOKENS = 32
LEAST_GAIN, LEAST_GAIN_IF_GLARING = 0.1, 0.02  # nats a token
LEAST_SCORE = 2.5  # standard errors of the paired differences
MOST_CONVICTIONS = 4


def perplexity(losses: np.ndarray) -> float:
    return math.exp(min(700.0, losses.mean()))


def clearly_better(before: np.ndarray, after: np.ndarray, least: float) -> bool:
    gain = before - after
    return bool(gain.mean() > max(least, LEAST_SCORE * gain.std() / math.sqrt(len(gain))))


class Trial:
    """A model is scored only on text that it knows. On other text, damage that makes it less sure would look good."""

    def __init__(self, model: Model) -> None:
        self.model, self.convicted, self.passages = model, list[Suspect](), english(model)
        if self.best([]) >= FLUENT:
            self.passages += [each for each in others(model) if each.bits_per_byte(model) < FLUENT][:1]
        self.affordable = int(BUDGET / sum(math.prod(tensor.shape) for tensor in model.parts.tensors.values()))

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
        return [suspect.undo for suspect in self.convicted]

    def hear_all(self, suspects: Sequence[Suspect]) -> None:
        """Leaves out the far-fetched ones only if the rest settle the matter, and none of them is a rival to those."""
        if len(suspects) > self.affordable:
            self.hear([suspect for suspect in suspects if not suspect.far_fetched])
            contested = {suspect.subject for suspect in suspects if suspect.far_fetched}
            if self.best(self.undone) < BEYOND_DOUBT and not contested & {each.subject for each in self.convicted}:
                return
            self.convicted.clear()  # on a broken model, a wrong change often helps a little
        self.hear(suspects)

    def hear(self, suspects: Sequence[Suspect]) -> None:
        """Convicts, one at a time, whichever suspect's undoing helps most, for as long as that clearly helps."""
        while suspects and len(self.convicted) < MOST_CONVICTIONS:
            glance = [each.opening(GLANCE_TOKENS) for each in self.known(self.undone)[:1] or self.passages]
            before = self.score(self.undone, glance).mean()
            gains = {
                s: before - self.score([*self.undone, s.undo], glance).mean() for s in progress(suspects, "Probing")
            }
            hopeful = sorted((s for s in suspects if gains[s] > LEAST_GAIN / 2), key=lambda s: -gains[s])
            glaring = [suspect for suspect in suspects if suspect.glaring]
            guilty = next((suspect for suspect in dict.fromkeys(hopeful[:3] + glaring) if self.stands(suspect)), None)
            if guilty is None:
                return
            self.convicted.append(guilty)
            suspects = [suspect for suspect in suspects if suspect is not guilty]
            if len(suspects) > self.affordable and self.best(self.undone) < BEYOND_DOUBT:
                suspects = [suspect for suspect in suspects if not suspect.far_fetched]

    def stands(self, suspect: Suspect) -> bool:
        others = [other.undo for other in self.convicted if other is not suspect]
        passages = self.known([*others, suspect.undo]) or self.passages
        after = self.score([*others, suspect.undo], passages)
        least = LEAST_GAIN_IF_GLARING if suspect.glaring else LEAST_GAIN
        return clearly_better(self.score(others, passages), after, least) and all(
            after.mean() < self.score([*others, rival], passages).mean() for rival in suspect.rivals
        )

    def findings(self) -> Iterator[Finding]:
        """A conviction counts only if the model ends up understanding the probe, and still needs it then."""
        for suspect in self.convicted[:-1]:
            if not self.stands(suspect):
                self.convicted.remove(suspect)
        if not (passages := self.known(self.undone)):
            self.convicted.clear()
            return
        mended, after = self.changed(self.undone).parts.tensors, perplexity(self.score(self.undone, passages))
        for suspect in self.convicted:
            before = perplexity(self.score([other.undo for other in self.convicted if other is not suspect], passages))
            evidence = f"With that undone, the probe's perplexity falls from {before:.4g} to {after:.4g}."
            touched = {name: mended[name] for name in suspect.undo(mended)}
            in_file = touched.keys() <= self.model.file.tensors.keys()  # not so if Q, K and V are one tensor there
            edit = Edit(suspect.repair, tensors=touched) if suspect.repair and in_file else None
            yield Finding("error", suspect.subject, f"{suspect.damage} {evidence}", edit, before, after)
