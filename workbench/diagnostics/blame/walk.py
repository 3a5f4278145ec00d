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
CHARACTERS_PER_TOKEN = 12  # so much text is tokenized for each token that is to be drafted
LONGEST_CHARACTER = 4  # bytes, each of which may print as a broken one
NEARLY_GREEDY = 0.05  # a temperature under which rounding decides more than the sampler does
LOSS_PER_NAT = 0.1  # puts a sampled token's NLL on the scale of a greedy one's loss
HOPELESS = 1.0  # the loss from which a hypothesis has no say in the spelling, since it would have printed none
FREE_RANK = 8  # a token that is among so many of the best pays only for its logit gap
SPREAD_STRIDE = 8  # every so many logits are enough to measure their spread


class Point(NamedTuple):
    at: int = 0  # characters of the text that are printed
    pending: bytes = b""  # the start of a character
    hidden: int = 0  # tokens since the last that printed something
    stopped: bool = False


class Move(NamedTuple):
    token: int
    to: Point
    logit_gap: float = 0.0  # the top logit less this token's
    loss: float = 0.0
    logprob: float = math.nan


class Fork(NamedTuple):
    """A move at which longer tokens would have fitted too."""

    move: int
    logits: Tensor
    unpenalized: Tensor
    options: list[Move]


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


class TextWalk:
    def __init__(self, sample: Sample, tokenizer: Tokenizer, spelling: Spelling, known: dict[Point, int]) -> None:
        self.sample, self.text, self.tokenizer, self.spelling = sample, sample.output, tokenizer, spelling
        self.known = known  # the tokens that earlier walks took from each point
        self.moves, self.forks = list[Move](), list[Fork]()
        # An empty output, or a stop that the engine reported, was one more token that we cannot see.
        self.owes_stop = (sample.stopped or not self.text) and not sample.ids

    @property
    def point(self) -> Point:
        return self.moves[-1].to if self.moves else Point()

    @property
    def at_end(self) -> bool:
        if self.sample.ids:
            return len(self.moves) == len(self.sample.ids)
        rest = len(self.text) - self.point.at
        return rest == 0 or (rest == 1 and bool(self.point.pending) and self.text.endswith(BROKEN))

    @property
    def done(self) -> bool:
        return self.at_end and (self.point.stopped or not self.owes_stop)

    def after(self, point: Point, token: int) -> Point | None:
        """Where the token leads, if it prints what comes next. Engines trim outputs and hide control tokens."""
        piece, rest = self.spelling.pieces[token], self.text[point.at : point.at + self.spelling.longest + 2]
        data = point.pending + piece
        printed, used = codecs.utf_8_decode(data, "replace", False)
        if point.at == 0 and not rest[:1].isspace():
            printed = printed.lstrip()
        pending, upcoming = data[used:], rest[len(printed) : len(printed) + 1]
        if printed.startswith(rest) and rest and not (printed[len(rest) :].strip() or pending):
            return Point(len(self.text))
        may_go_on = not pending or upcoming in (BROKEN, "") or utf8(upcoming).startswith(pending)
        fits = rest.startswith(printed) and may_go_on
        if fits and (printed or len(pending) > len(point.pending)):
            return Point(point.at + len(printed), pending)
        silent = fits or self.spelling.vocabulary.is_control(token)
        return point._replace(hidden=point.hidden + 1) if silent and point.hidden < MOST_HIDDEN else None

    def candidates(self, point: Point) -> list[int]:
        rest = self.text[point.at : point.at + self.spelling.longest]
        data = utf8(rest[1:]) if point.pending and rest.startswith(BROKEN) else utf8(rest)[len(point.pending) :]
        found = [*self.spelling.starting(data), *(self.spelling.starting(b" " + data) if point.at == 0 else ())]
        return found + (self.spelling.fragments if BROKEN in rest[:LONGEST_CHARACTER] else [])

    def draft(self, count: int) -> list[int]:
        """The likely next tokens: those that an earlier walk took from the same points, or else the tokenizer's."""
        if self.sample.ids:
            return self.sample.ids[len(self.moves) :][:count]
        point, drafted, fresh = self.point, list[int](), list[int]()
        while len(drafted) < count and point.at < len(self.text):
            if point in self.known:
                fresh = [self.known[point]]
            elif not fresh or not self.after(point, fresh[0]):
                text = self.text[point.at : point.at + CHARACTERS_PER_TOKEN * count]
                fresh = self.spelling.encode(text, add_bos=False)
            tokens = [*fresh[:1], *self.candidates(point)]
            if not (move := next((Move(token, to) for token in tokens if (to := self.after(point, token))), None)):
                break
            drafted.append(move.token)
            point, fresh = move.to, fresh[1:]
        return drafted

    def options(self, logits: Tensor, draft: int | None) -> list[Move]:
        """The token that the hypothesis likes best here, and then each runner-up that prints more than those before."""
        if self.sample.ids:
            token = self.sample.ids[len(self.moves)]
            data = self.point.pending + self.spelling.pieces[token]
            printed, used = codecs.utf_8_decode(data, "replace", False)
            return [Move(token, Point(self.point.at + len(printed), data[used:]))]
        top = greedy(logits)
        if self.at_end:
            stops = [*self.tokenizer.stop_ids, *self.spelling.ids.get(b"", ())] or [top]
            silent = self.spelling.vocabulary.is_control(top) or not self.spelling.pieces[top].strip()
            return [Move(top if silent else stops[greedy(logits[stops])], self.point._replace(stopped=True))]
        tokens, point = list(dict.fromkeys([top, *self.candidates(self.point)])), self.point
        moves = []
        for score, token in zip(logits.numpy()[tokens].tolist(), tokens, strict=True):
            if to := self.after(point, token):
                if token == draft:
                    score += USUAL_SPELLING_LEAD * (self.sample.temperature or 0)
                if to.hidden:
                    score -= HIDDEN_HANDICAP
                moves.append((score, Move(token, to)))
        options: list[Move] = []
        for _, move in sorted(moves, reverse=True):
            if not options or move.to.at > options[-1].to.at:
                options.append(move)
        drafted = [move for _, move in moves if move.token == draft]
        if drafted and options[0].token != draft and self.priced(options[0], logits).loss > HOPELESS:
            return drafted
        return options or [Move(int(logits.argmin()), Point(point.at + 1))]  # no token prints this character

    def take(self, logits: Tensor, unpenalized: Tensor, options: list[Move]) -> None:
        move, *longer = options
        self.forks = [fork for fork in self.forks if self.point.at < fork.options[0].to.at]
        self.forks += [Fork(len(self.moves), logits, unpenalized, longer)] if longer else []
        self.known[self.point] = move.token
        logprob = float(unpenalized.log_softmax(0)[move.token]) if self.sample.entries else math.nan
        self.moves.append(self.priced(move, logits)._replace(logprob=logprob))

    def step(self, logits: Tensor, unpenalized: Tensor, draft: int | None) -> bool:
        """Takes one token, and says whether it was the draft. A short token that leads nowhere is taken back."""
        self.take(logits, unpenalized, self.options(logits, draft))
        for index, fork in enumerate(self.forks):
            since = self.moves[fork.move :]
            if since[1:] and sum(move.loss for move in since) > self.priced(fork.options[0], fork.logits).loss:
                del self.moves[fork.move :], self.forks[index:]
                self.take(fork.logits, fork.unpenalized, fork.options)
                return False
        return self.moves[-1].token == draft

    def priced(self, move: Move, logits: Tensor) -> Move:
        """Greedy text is charged its logit gap, in units of the logits' spread: or flat logits would fit any text."""
        row, temperature = logits.numpy(), self.sample.temperature or 0
        logit_gap, loss = float(row.max() - row[move.token]), 0.0
        if temperature > NEARLY_GREEDY:
            loss = -LOSS_PER_NAT * float((logits / temperature).log_softmax(0)[move.token])
        elif logit_gap:  # where a soft cap makes thousands of logits tie, only the rank tells
            spread, rank = float(row[::SPREAD_STRIDE].std()) or math.ulp(1), (row >= row[move.token]).sum()
            loss = max(logit_gap / spread, LOSS_PER_NAT * math.log(rank / FREE_RANK))
        return move._replace(logit_gap=logit_gap, loss=loss)
