"""Each stage's probes add one mechanism to those before, so the first that fails names the mechanism."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from workbench.diagnostics.probes import paragraphs, probe
from workbench.errors import Unsupported, WorkbenchError
from workbench.runners.llama_cpp.llama_cpp import CannotRun
from workbench.runners.runner import WINDOW, Runner

SINGLES = 8  # position 0 is an attention sink, which hides much, so one token is too few
SHORT = 16  # tokens, or the sliding window if that is shorter
PREFIXES = (2, 4, 10)  # of the short text, for an engine that gives only a chunk's last logits
SHORT_PROMPT, SHORT_CHUNK = 5, 6  # tokens: neither is a multiple of a kernel's tile
STEPS = 80  # tokens that are decoded in a row, which takes a cache past its first block or two
LONG_CHUNK, LAST_STEPS = 200, 3
LONG = 1024  # tokens, or as many as it takes to pass the window and the original context
PAST = 64  # tokens by which the long text passes each of those
LONGEST = 4096 + PAST  # unless more is asked for: Gemma 2's window, which takes minutes on a CPU
SHORTEST = 3  # tokens that a context must hold, to have a prompt and something after it


class Probe(NamedTuple):
    """The first `length` tokens of one of the baseline's texts, and how they are cut into chunks."""

    stage: str
    text: str  # the text's name
    length: int
    first: int = 0  # the size of the first chunk; 0 for all but the last `steps`
    size: int = 0  # of each later chunk
    steps: int = 0  # tokens at the end that go one at a time

    def sizes(self) -> list[int]:
        body = max(1, self.length - self.steps)
        starts = [0, *range(self.first or body, body, self.size or body), *range(body, self.length)]
        return [end - start for start, end in zip(starts, [*starts[1:], self.length], strict=True)]

    def chunks(self, ids: Sequence[int]) -> list[list[int]]:
        """A probe of the mask ends in another token than the text does."""
        rest = list(ids[: self.length])
        if self.stage == "mask":
            rest[-1] = next(id for id in reversed(ids) if id != rest[-1])
        return [[rest.pop(0) for _ in range(size)] for size in self.sizes()]


def short_probes(length: int) -> Iterator[Probe]:
    lengths = [*(each for each in PREFIXES if each < length), length]
    yield from (Probe("single_token", f"single{index}", 1) for index in range(SINGLES))
    yield from (Probe(stage, "short", each) for stage in ("mask", "attention") for each in lengths)
    for first, size in (SHORT_PROMPT, 1), (SHORT_PROMPT, SHORT_CHUNK), (1, 1):
        yield Probe("cache", "short", length, min(first, length - 1), size)


def long_probes(short: int, length: int) -> Iterator[Probe]:
    """Whole texts of growing length, then many steps of decoding, then the longest in chunks."""
    if length > short:
        yield from (Probe("long_context", "long", each + 1) for each in (32, 256) if short <= each < length - 1)
        yield Probe("long_context", "long", length)
        yield Probe("long_context", "long", min(length, STEPS), SHORT_PROMPT, 1)
        yield Probe("long_context", "long", length, LONG_CHUNK, LONG_CHUNK, LAST_STEPS)


def long_length(reference: Runner, asked: int | None) -> tuple[int, str]:
    """Returns the length of the long text, and the changes in the model that lie past it."""
    wanted = max([LONG + PAST, *(at + PAST for at in reference.changes.values() if at + PAST <= LONGEST)])
    if (length := min(asked or wanted, reference.context or LONGEST)) < SHORTEST:
        raise WorkbenchError(f"A check needs a context of at least {SHORTEST} tokens, not {length}.")
    return length, " and ".join(f"{name} of {at:,}" for name, at in reference.changes.items() if at >= length)


def probe_texts(reference: Runner, columns: int, length: int) -> dict[str, list[int]]:
    """The single tokens come from all over the vocabulary, up to its last."""
    prose = [probe("story"), probe("code"), probe("facts"), *paragraphs("eng"), *paragraphs("spa"), *paragraphs("rus")]
    try:
        long = np.resize(reference.tokenize(["\n".join(prose)])[0], length).tolist()
    except (Unsupported, CannotRun):  # a port's tokenizer may be the part that is still to come
        long = np.random.RandomState(0).randint(columns, size=length).tolist()
    singles = [long[0], *np.linspace(0, columns - 1, SINGLES).astype(int).tolist()[1:]]
    short = long[: max(SHORTEST, min(SHORT, reference.changes.get(WINDOW, SHORT)))]
    return {**{f"single{index}": [id] for index, id in enumerate(singles)}, "short": short, "long": long}
