"""The inference loop, and how it chooses each token."""

import codecs
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import torch
from torch import Tensor

from workbench.display.document import Part, Passage, Row, Span
from workbench.engine.cache import CHUNK, Cache
from workbench.engine.decoder import Decoder
from workbench.engine.parts import Penalty
from workbench.engine.stems import Stems
from workbench.kernels.reference import BATCH
from workbench.progress import working
from workbench.result import Result, result
from workbench.text.reasoning import Piece, ReasoningSplitter, undecided_tail
from workbench.text.tokenizer import Tokenizer

Seat = tuple[Cache, Callable[..., Tensor]]  # a cache, and the step that was recorded on it
KEPT_TOKENS = 4096  # a larger cache is not kept for the next sequence: its memory is worth more than a recording


def greedy(logits: Tensor) -> int:
    return int(logits.numpy().argmax() if logits.is_cpu else logits.argmax())  # NumPy's is ten times as fast


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None, device: torch.device,
        penalty: Penalty | None = None,
    ) -> None:  # fmt: skip
        self.temperature, self.top_k, self.top_p, self.penalty = temperature, top_k, top_p, penalty
        self.generator = torch.Generator(device)
        self.generator.manual_seed(self.generator.seed() if seed is None else seed % 2**64)

    def __call__(self, logits: Tensor, prompt: Sequence[int] = (), output: Sequence[int] = ()) -> int:
        if self.penalty:
            logits = self.penalty(logits, prompt, output)
        if self.temperature == 0:
            return greedy(logits)
        logits = logits.nan_to_num()  # a broken model must still print something to be diagnosed by
        scores = (logits - logits.max()) / max(self.temperature, 1e-30)
        nucleus = self.top_p is not None and self.top_p < 1
        if not (self.top_k or nucleus):
            return self._draw(scores.softmax(-1))
        scores, tokens = scores.topk(min(self.top_k or len(scores), len(scores)))
        probs = scores.softmax(-1)
        if nucleus:
            probs[1:].masked_fill_(probs.cumsum(-1)[:-1] >= (self.top_p or 0), 0)
        return int(tokens[self._draw(probs)])

    def _draw(self, probs: Tensor) -> int:
        return int(torch.multinomial(probs, 1, generator=self.generator))


@result
class Generation(Result):
    text: str
    reasoning: str
    ids: list[int]  # without the stop token
    prompt_ids: list[int]
    stop_reason: str  # "stop", "length" or "context"
    tokens_per_second: float  # while decoding, or of the prefill if that gave the only token
    backend: str

    @property
    def summary(self) -> str:
        why = {"stop": "a stop", "length": "max_tokens", "context": "the end of the context"}[self.stop_reason]
        return f"{len(self.ids)} tokens at {self.tokens_per_second:.1f} a second on {self.backend}, up to {why}"

    def _rows(self) -> Sequence[Row]:
        return [{"position": position, "id": id} for position, id in enumerate(self.ids, len(self.prompt_ids))]

    def _parts(self) -> Sequence[Part]:
        thinking = [Passage("Reasoning", [Span(self.reasoning)])] if self.reasoning else []
        return [*thinking, Passage("Text", [Span(self.text)])]


class Continuation:
    """One sequence on its way from a prompt to a Generation."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: list[int], max_tokens: int, context: int,
        sampler: Sampler, splitter: ReasoningSplitter, stop: Sequence[str],
    ) -> None:  # fmt: skip
        self.tokenizer, self.prompt, self.max_tokens, self.context = tokenizer, prompt, max_tokens, context
        self.sampler, self.splitter, self.stop = sampler, splitter, [text for text in stop if text]
        self.planned = len(prompt) + max_tokens - 1  # the last token is never fed
        self.ids: list[int] = []
        self.pieces: list[Piece] = []
        self.times: list[float] = []  # of the start, and of each token
        self.stop_reason = None if max_tokens else "length"
        self.characters = codecs.getincrementaldecoder("utf-8")("replace")
        self.held = ""  # text that may turn out to be the start of a stop string

    def advance(self, logits: Tensor) -> Piece:
        if self.tokenizer.suppressed_ids:
            logits[list(self.tokenizer.suppressed_ids)] = -torch.inf
        token = self.sampler(logits, self.prompt, self.ids)
        self.times.append(time.perf_counter())
        if token in self.tokenizer.stop_ids:
            self.stop_reason = "stop"
        else:
            self.ids.append(token)
            self.held += self.characters.decode(self.tokenizer.piece(token))
            if len(self.ids) == self.max_tokens:
                self.stop_reason = "length"
            elif len(self.prompt) + len(self.ids) >= self.context:
                self.stop_reason = "context"
        if found := [self.held.index(text) for text in self.stop if text in self.held]:
            self.stop_reason, self.held = "stop", self.held[: min(found)]
        elif self.stop_reason:
            self.held += self.characters.decode(b"", final=True)
        undecided = 0 if self.stop_reason else max((undecided_tail(self.held, text) for text in self.stop), default=0)
        text, self.held = self.held[: len(self.held) - undecided], self.held[len(self.held) - undecided :]
        self.pieces.append(self.splitter.feed(text, last=self.stop_reason is not None))
        return self.pieces[-1]

    def result(self, backend: str) -> Generation:
        times = self.times[1:] if len(self.times) > 2 else self.times
        rate = (len(times) - 1) / (times[-1] - times[0]) if len(times) > 1 else 0.0
        text, reasoning = "".join(self.pieces), "".join(piece.reasoning for piece in self.pieces)
        return Generation(text, reasoning, self.ids, self.prompt, self.stop_reason or "length", rate, backend)


def start(decoder: Decoder, sequence: Continuation, stem: Cache | None = None, vacant: Cache | None = None) -> Cache:
    """Starts the sequence's clock, and returns its cache, with room to spare since growing it has a cost."""
    sequence.times.append(time.perf_counter())
    if vacant:
        vacant.restart(sequence.planned, stem)
    cache = vacant or (stem.fork() if stem else decoder.new_cache(sequence.planned))
    cache.reserve(min(sequence.planned, len(sequence.prompt) + CHUNK, sequence.context))
    return cache


def decode_one(decoder: Decoder, sequence: Continuation, spare: list[Seat]) -> Iterator[Piece]:
    """Takes the seat in `spare` if there is one, and leaves its own there if it comes to its end."""
    if sequence.stop_reason:
        return
    vacant = step = None
    with suppress(IndexError):
        vacant, step = spare.pop()
    cache = start(decoder, sequence, vacant=vacant)
    with working("Reading the prompt"):
        logits = decoder.logits(decoder.prefill([(cache, sequence.prompt)]))[0]
    yield sequence.advance(logits)
    step = step or decoder.decoding.stepper(cache)
    while not sequence.stop_reason:
        yield sequence.advance(step(sequence.ids[-1])[0])
    if decoder.keeps_steps and cache.capacity <= KEPT_TOKENS:
        spare[:] = [(cache, step)]


def decode_many(stems: Stems, sequences: Sequence[Continuation]) -> Iterator[Continuation]:
    """Yields each sequence as it ends."""
    yield from (sequence for sequence in sequences if sequence.stop_reason)
    sequences = [sequence for sequence in sequences if not sequence.stop_reason]
    for group in stems.groups([sequence.planned for sequence in sequences]):
        alike = [sequences[index] for index in group]
        yield from decode_rolling(stems.decoder, alike, stems.of([each.prompt for each in alike], alike[0].planned))


def decode_rolling(decoder: Decoder, sequences: Sequence[Continuation], stem: Cache) -> Iterator[Continuation]:
    """Gives the place of a sequence that ends to one that is waiting. Each prompt begins with the tokens in `stem`.

    Where steps are kept, a newcomer takes over the cache of one that has ended, and with no newcomer that cache idles
    along, until half of them do.
    """
    waiting = list(reversed(sequences))
    running: dict[Cache, Continuation] = {}
    seats: list[Cache] = []
    while waiting or running:
        vacant = [cache for cache in seats if cache not in running] if decoder.keeps_steps else []
        while waiting and len(running) < BATCH:
            sequence = waiting.pop()
            running[start(decoder, sequence, stem, vacant.pop() if vacant else None)] = sequence
        batches: dict[Decoder, dict[Cache, Continuation]] = {}
        for cache, sequence in running.items():
            batches.setdefault(decoder.decoding if sequence.ids else decoder, {})[cache] = sequence
        for phase, batch in batches.items():
            states = phase.prefill([(cache, its.ids[-1:] or its.prompt[stem.length :]) for cache, its in batch.items()])
            for sequence, logits in zip(batch.values(), phase.logits(states), strict=True):
                sequence.advance(logits)
        if not (decoder.keeps_steps and len(vacant) < len(seats) / 2):
            seats, vacant, step = list(running), [], decoder.decoding.stepper(*running)
        while not any(sequence.stop_reason for sequence in running.values()):
            for cache in vacant:
                cache.length = 0
            rows = step(*(running[cache].ids[-1] if cache in running else 0 for cache in seats))
            for cache, logits in zip(seats, rows, strict=True):
                if cache in running:
                    running[cache].advance(logits)
        yield from [running.pop(cache) for cache, sequence in list(running.items()) if sequence.stop_reason]
