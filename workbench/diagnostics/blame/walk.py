"""Recovers an engine's tokens from its text.

Tokenizing the text afresh gives other tokens than the engine chose: 48 commas come back as a few long ones. So each
hypothesis walks the text, and at each step takes the token that it likes best among those that print what comes next.
"""

import codecs
import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from workbench.diagnostics.blame.samples import Sample
from workbench.engine.generation import greedy
from workbench.text.tokenizer import Tokenizer
from workbench.text.vocabulary import utf8

BROKEN = "\ufffd"
MOST_HIDDEN = 4  # tokens in a row that print nothing
# In temperatures. A sampler may well have taken a less likely token, so the usual spelling stays unless far worse.
USUAL_SPELLING_LEAD = 5
HIDDEN_HANDICAP = 1.0  # logits, by which a token that leaves no trace in the text must lead
CHARACTERS_PER_TOKEN = 12  # so much text is tokenized for each token that is to be guessed
LONGEST_CHARACTER = 4  # bytes, each of which may print as a broken one
NEARLY_GREEDY = 0.05  # a temperature under which rounding decides more than the sampler does
LOSS_PER_NAT = 0.1  # puts a sampled token's NLL on the scale of a greedy one's loss
HOPELESS = 1.0  # the loss from which a hypothesis has no say in the spelling, since it would have printed none
FREE_RANK = 8  # a token that is among so many of the best pays only for its logit gap
SPREAD_STRIDE = 8  # every so many logits are enough to measure their spread


class Place(NamedTuple):
    at: int = 0  # characters of the text that are printed
    pending: bytes = b""  # the start of a character
    hidden: int = 0  # tokens since the last that printed something
    stopped: bool = False


class Step(NamedTuple):
    token: int
    to: Place
    logit_gap: float = 0.0  # the top logit less this token's
    loss: float = 0.0
    logprob: float = math.nan


class Fork(NamedTuple):
    """A step at which longer tokens would have fitted too."""

    step: int
    logits: Tensor
    unpenalized: Tensor
    options: list[Step]


class Spelling:
    """A vocabulary, indexed by what its tokens print."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.vocabulary, self.encode = tokenizer.vocabulary, tokenizer.encode
        self.pieces = list(map(tokenizer.piece, range(len(tokenizer))))
        self.ids: dict[bytes, list[int]] = {}
        for id, piece in enumerate(self.pieces):
            self.ids.setdefault(piece, []).append(id)
        self.longest = max(map(len, self.pieces))
        self.fragments = [id for id, piece in enumerate(self.pieces) if BROKEN in piece.decode("utf-8", "replace")]

    def starting(self, data: bytes) -> Iterator[int]:
        """The tokens that print a start of these bytes, longest first."""
        return (id for size in range(min(len(data), self.longest), 0, -1) for id in self.ids.get(data[:size], ()))


class Walk:
    def __init__(self, sample: Sample, tokenizer: Tokenizer, spelling: Spelling, known: dict[Place, int]) -> None:
        self.sample, self.text, self.tokenizer, self.spelling = sample, sample.output, tokenizer, spelling
        self.known = known  # the tokens that earlier walks took from each place
        self.steps, self.forks = list[Step](), list[Fork]()
        # An empty output, or a stop that the engine reported, was one more token that we cannot see.
        self.owes_stop = (sample.stopped or not self.text) and not sample.ids

    @property
    def place(self) -> Place:
        return self.steps[-1].to if self.steps else Place()

    @property
    def at_end(self) -> bool:
        if self.sample.ids:
            return len(self.steps) == len(self.sample.ids)
        rest = len(self.text) - self.place.at
        return rest == 0 or (rest == 1 and bool(self.place.pending) and self.text.endswith(BROKEN))

    @property
    def done(self) -> bool:
        return self.at_end and (self.place.stopped or not self.owes_stop)

    def after(self, place: Place, token: int) -> Place | None:
        """Where the token leads, if it prints what comes next. Engines trim outputs and hide control tokens."""
        piece, rest = self.spelling.pieces[token], self.text[place.at : place.at + self.spelling.longest + 2]
        data = place.pending + piece
        printed, used = codecs.utf_8_decode(data, "replace", False)
        if place.at == 0 and not rest[:1].isspace():
            printed = printed.lstrip()
        pending, upcoming = data[used:], rest[len(printed) : len(printed) + 1]
        if printed.startswith(rest) and rest and not (printed[len(rest) :].strip() or pending):
            return Place(len(self.text))
        fits = rest.startswith(printed) and (
            not pending or upcoming in (BROKEN, "") or utf8(upcoming).startswith(pending)
        )
        if fits and (printed or len(pending) > len(place.pending)):
            return Place(place.at + len(printed), pending)
        silent = fits or self.spelling.vocabulary.is_control(token)
        return place._replace(hidden=place.hidden + 1) if silent and place.hidden < MOST_HIDDEN else None

    def candidates(self, place: Place) -> list[int]:
        rest = self.text[place.at : place.at + self.spelling.longest]
        data = utf8(rest[1:]) if place.pending and rest.startswith(BROKEN) else utf8(rest)[len(place.pending) :]
        found = [*self.spelling.starting(data), *(self.spelling.starting(b" " + data) if place.at == 0 else ())]
        return found + (self.spelling.fragments if BROKEN in rest[:LONGEST_CHARACTER] else [])

    def guess(self, count: int) -> list[int]:
        """The likely next tokens: those that an earlier walk took from the same places, or else the tokenizer's."""
        if self.sample.ids:
            return self.sample.ids[len(self.steps) :][:count]
        place, guessed, fresh = self.place, list[int](), list[int]()
        while len(guessed) < count and place.at < len(self.text):
            if place in self.known:
                fresh = [self.known[place]]
            elif not fresh or not self.after(place, fresh[0]):
                text = self.text[place.at : place.at + CHARACTERS_PER_TOKEN * count]
                fresh = self.spelling.encode(text, add_bos=False)
            tokens = [*fresh[:1], *self.candidates(place)]
            if not (step := next((Step(token, to) for token in tokens if (to := self.after(place, token))), None)):
                break
            guessed.append(step.token)
            place, fresh = step.to, fresh[1:]
        return guessed

    def options(self, logits: Tensor, guess: int | None) -> list[Step]:
        """The token that the hypothesis likes best here, and then each runner-up that prints more than those before."""
        if self.sample.ids:
            token = self.sample.ids[len(self.steps)]
            data = self.place.pending + self.spelling.pieces[token]
            printed, used = codecs.utf_8_decode(data, "replace", False)
            return [Step(token, Place(self.place.at + len(printed), data[used:]))]
        top = greedy(logits)
        if self.at_end:
            stops = [*self.tokenizer.stop_ids, *self.spelling.ids.get(b"", ())] or [top]
            silent = self.spelling.vocabulary.is_control(top) or not self.spelling.pieces[top].strip()
            return [Step(top if silent else stops[greedy(logits[stops])], self.place._replace(stopped=True))]
        tokens, place = list(dict.fromkeys([top, *self.candidates(self.place)])), self.place
        steps = []
        for score, token in zip(logits.numpy()[tokens].tolist(), tokens, strict=True):
            if to := self.after(place, token):
                if token == guess:
                    score += USUAL_SPELLING_LEAD * (self.sample.temperature or 0)
                if to.hidden:
                    score -= HIDDEN_HANDICAP
                steps.append((score, Step(token, to)))
        options: list[Step] = []
        for _, step in sorted(steps, reverse=True):
            if not options or step.to.at > options[-1].to.at:
                options.append(step)
        guessed = [step for _, step in steps if step.token == guess]
        if guessed and options[0].token != guess and self.priced(options[0], logits).loss > HOPELESS:
            return guessed
        return options or [Step(int(logits.argmin()), Place(place.at + 1))]  # no token prints this character

    def take(self, logits: Tensor, unpenalized: Tensor, options: list[Step]) -> None:
        step, *longer = options
        self.forks = [fork for fork in self.forks if self.place.at < fork.options[0].to.at]
        self.forks += [Fork(len(self.steps), logits, unpenalized, longer)] if longer else []
        self.known[self.place] = step.token
        logprob = float(unpenalized.log_softmax(0)[step.token]) if self.sample.entries else math.nan
        self.steps.append(self.priced(step, logits)._replace(logprob=logprob))

    def step(self, logits: Tensor, unpenalized: Tensor, guess: int | None) -> bool:
        """Takes one token, and says whether it was the guess. A short token that leads nowhere is taken back."""
        self.take(logits, unpenalized, self.options(logits, guess))
        for index, fork in enumerate(self.forks):
            since = self.steps[fork.step :]
            if since[1:] and sum(step.loss for step in since) > self.priced(fork.options[0], fork.logits).loss:
                del self.steps[fork.step :], self.forks[index:]
                self.take(fork.logits, fork.unpenalized, fork.options)
                return False
        return self.steps[-1].token == guess

    def priced(self, step: Step, logits: Tensor) -> Step:
        """Greedy text is charged its logit gap, in units of the logits' spread: or flat logits would fit any text."""
        row, temperature = logits.numpy(), self.sample.temperature or 0
        logit_gap, loss = float(row.max() - row[step.token]), 0.0
        if temperature > NEARLY_GREEDY:
            loss = -LOSS_PER_NAT * float((logits / temperature).log_softmax(0)[step.token])
        elif logit_gap:  # where a soft cap makes thousands of logits tie, only the rank tells
            spread, rank = float(row[::SPREAD_STRIDE].std()) or math.ulp(1), (row >= row[step.token]).sum()
            loss = max(logit_gap / spread, LOSS_PER_NAT * math.log(rank / FREE_RANK))
        return step._replace(logit_gap=logit_gap, loss=loss)
