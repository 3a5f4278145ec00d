"""The ablation test: undo the supposed damage, run a probe, and see whether the model gets clearly better."""

import math
from collections.abc import Callable, Iterator, Sequence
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
KNOWS_ENGLISH = 1e9  # weights, from which any one excerpt shows a cure. A tiny model may know only one of them.
SCREEN_TOKENS, FINALISTS = 32, 3  # every suspect is screened on so few, and so many of the best are tested in full
CURE_TOKENS = 24  # are enough where a large model predicts nothing, since its cure gains nats a token
LEAST_GAIN, LEAST_GAIN_IF_OUTLIER = 0.1, 0.02  # nats a token
LEAST_SCORE = 2.5  # standard errors of the paired differences
MOST_CONFIRMED = 4


def changed(model: Patient, *changes: Change) -> Patient:
    tensors, mended = model.tensors, dict[str, QuantizedTensor]()
    for change in changes:
        mended |= {name: mend(mended.get(name, tensors[name])) for name, mend in change.items()}
    if isinstance(model, ForeignModel):
        return model.with_tensors(mended)
    return replace(model, parts=model.parts.with_tensors(mended), backend=model.backend.sparing())


def to_store(model: Patient, names: set[str]) -> dict[str, QuantizedTensor]:
    """These tensors as its file must have them. Only the workbench's loader splits any."""
    if isinstance(model, ForeignModel):
        return {name: model.changed[name] for name in names}
    return as_stored(names, model.tensors, model.file.tensors, model.config)


class Mended:
    """A model with some changes. It is built only when a run needs it, and no run is made twice."""

    def __init__(self, build: Callable[[], Patient]) -> None:
        self.build, self.known = build, dict[tuple[int, ...], np.ndarray]()

    def of(self, excerpt: Excerpt) -> np.ndarray:
        if (ids := tuple(excerpt.ids)) not in self.known:
            self.known[ids] = excerpt.losses(self.build())
        return self.known[ids]

    def losses(self, excerpts: Sequence[Excerpt]) -> np.ndarray:
        return np.concatenate(list(map(self.of, excerpts)))

    def perplexity(self, excerpts: Sequence[Excerpt]) -> float:
        return math.exp(min(700.0, self.losses(excerpts).mean()))


class Ablation:
    """A model is scored only on text that it knows. On other text, damage that makes it less sure would look good."""

    def __init__(self, model: Patient, chat: bool) -> None:
        """With `chat`, each excerpt is the model's own answer to a request."""
        self.model, self.chat, self.confirmed = model, chat, list[Suspect]()
        self.excerpts, self.tried = list(english(model, chat)), dict[tuple[int, ...], Mended]()
        self.built: tuple[Mended, Patient] | None = None  # only the last, since each may hold a copy of the weights
        weights = sum(math.prod(tensor.shape) for tensor in model.tensors.values())
        self.affordable, self.large = int(BUDGET / weights), weights > KNOWS_ENGLISH

    def with_changes(self, *changes: Change) -> Mended:
        def build() -> Patient:
            if not (self.built and self.built[0] is mended):
                self.built = None
                self.built = mended, changed(self.model, *changes) if changes else self.model
            return self.built[1]

        mended = self.tried.setdefault(tuple(map(id, changes)), Mended(build))  # which keeps the changes alive
        return mended

    def mended(self, *more: Change, but: Suspect | None = None) -> Mended:
        """With all that is confirmed undone."""
        return self.with_changes(*(suspect.undo for suspect in self.confirmed if suspect is not but), *more)

    def rate(self, model: Mended, excerpt: Excerpt) -> float:
        return excerpt.bits_per_byte(model.of(excerpt), self.model.tokenizer)

    def best_rate(self, model: Mended) -> float:
        return min((self.rate(model, each) for each in self.excerpts), default=math.inf)

    @property
    def as_it_is(self) -> float:
        return self.best_rate(self.with_changes())

    def look_further(self) -> None:
        """Adds an excerpt of code or of another language, if the model knows one."""
        others = progress(list(not_english(self.model, self.chat)), "Other languages")
        self.excerpts += islice((each for each in others if self.rate(self.with_changes(), each) < FLUENT), 1)

    def known(self, model: Mended) -> list[Excerpt]:
        """The excerpts that it predicts, best first."""
        rates = [self.rate(model, each) for each in self.excerpts]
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
            if not (found := next(filter(self.is_significant, progress(self.finalists(suspects), "Testing")), None)):
                return
            self.confirmed.append(found)
            suspects = [suspect for suspect in suspects if suspect is not found]
            if len(suspects) > self.affordable and self.best_rate(self.mended()) < BEYOND_DOUBT:
                suspects = [suspect for suspect in suspects if not suspect.far_fetched]

    def finalists(self, suspects: Sequence[Suspect]) -> list[Suspect]:
        """Those whose undoing helps most on a few tokens, and then those that statistics alone make likely."""
        known = self.known(model := self.mended())[:1]
        texts, tokens = (self.excerpts[:1], CURE_TOKENS) if self.large and not known else (known, SCREEN_TOKENS)
        screen = [e._replace(ids=e.ids[: e.first + tokens]) for e in texts or self.excerpts]
        before = model.losses(screen).mean()
        gains = {s: before - self.mended(s.undo).losses(screen).mean() for s in progress(suspects, "Probing")}
        hopeful = sorted((s for s in suspects if gains[s] > LEAST_GAIN / 2), key=lambda s: -gains[s])
        return list(dict.fromkeys(hopeful[:FINALISTS] + [suspect for suspect in suspects if suspect.outlier]))

    def to_score(self, before: Mended, after: Mended) -> list[Excerpt]:
        """What the mended model knows, or else all. One will do for a large model that knew none and is not cured."""
        if self.large and not self.known(before) and self.rate(after, self.excerpts[0]) >= FLUENT:
            return self.excerpts[:1]
        return self.known(after) or self.excerpts

    def is_significant(self, suspect: Suspect) -> bool:
        mended = self.mended(suspect.undo, but=suspect)
        excerpts = self.to_score(self.mended(but=suspect), mended)
        after, least = mended.losses(excerpts), LEAST_GAIN_IF_OUTLIER if suspect.outlier else LEAST_GAIN
        gain = self.mended(but=suspect).losses(excerpts) - after
        if gain.mean() <= max(least, LEAST_SCORE * gain.std() / math.sqrt(len(gain))):
            return False
        return all(after.mean() < self.mended(rival, but=suspect).losses(excerpts).mean() for rival in suspect.rivals)

    def findings(self) -> Iterator[Finding]:
        """A confirmed suspect counts only if the model ends up understanding the probe, and still needs it then."""
        for suspect in self.confirmed[:-1]:
            if not self.is_significant(suspect):
                self.confirmed.remove(suspect)
        mended = self.mended()
        if not (excerpts := self.known(mended)):
            self.confirmed.clear()
        for suspect in self.confirmed:
            before, after = self.mended(but=suspect).perplexity(excerpts), mended.perplexity(excerpts)
            evidence = f"With that undone, the probe's perplexity falls from {cell(before)} to {cell(after)}."
            edit = Edit(suspect.repair, tensors=to_store(mended.build(), set(suspect.undo))) if suspect.repair else None
            yield Finding("error", suspect.subject, f"{suspect.damage} {evidence}", edit, before, after)


def framings(model: Patient) -> list[Ablation]:
    """A test on raw text, and one in the model's own turn if it has one. First is the one that it predicts better."""
    tests = [Ablation(model, chat) for chat in (False, True) if not chat or has_turn(model.tokenizer)]
    for test in tests:
        if all(each.as_it_is >= FLUENT for each in tests):
            test.look_further()
    return sorted((test for test in tests if test.excerpts), key=lambda test: min(test.as_it_is, FLUENT))
