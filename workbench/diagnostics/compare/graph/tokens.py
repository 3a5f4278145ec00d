"""The ids to run, and whether the two tokenizers give the same ones."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from workbench.diagnostics.compare.result import TokenDifference, first_difference
from workbench.diagnostics.compare.sides import LlamaCppSide, LogSide, Side, TransformersSide
from workbench.diagnostics.probes import probe
from workbench.errors import WorkbenchError
from workbench.files.container import GGUFFile
from workbench.model import Prompt
from workbench.result import Skipped
from workbench.runners.checkpoint import sentencepiece_ids

DEFAULT_LENGTH = 43  # tokens: enough to tell features apart, and for BLAS and the kernels for long prompts to be used
SHORTEST = 11  # a smaller prime is too likely to be the length of some other axis
FILLER = 5  # the first of the ids that fill a text out; the very first few are special
AWKWARD = "It's 1234567.89,  isn't it?\n\n\tnaïve Привет 你好 🙂   x+=f(y);\n"
STARTS = {
    "BOS": "It belongs if the chat template starts with it, as Gemma's does; see tokenizer.ggml.add_bos_token.",
    "leading space": "It also keeps runs of spaces. If none belongs, set tokenizer.ggml.add_space_prefix to false.",
}


def token_counts(file: GGUFFile) -> Iterator[int]:
    """Yields the lengths by which a tensor's axis of tokens can be known: primes that divide none of its sizes."""
    sizes = {size for tensor in file.tensors.values() for size in tensor.shape}
    sizes |= {value for key, value in file.metadata.items() if type(value) is int and "count" in key and value}
    for count in itertools.count(SHORTEST):
        if all(count % factor for factor in range(2, int(count**0.5) + 1)) and all(size % count for size in sizes):
            yield count


def filled_out(ids: list[int], file: GGUFFile) -> tuple[list[int], int]:
    """Returns the ids, filled out to such a length, and the length before it, at which decoding is to begin."""
    prompt, count = next(pair for pair in itertools.pairwise(token_counts(file)) if pair[1] >= len(ids))
    return [*ids, *range(FILLER, FILLER + count - len(ids))], prompt


def some_ids(side: Side) -> list[int]:
    try:
        return (side.encode(probe("rights")) or [])[:DEFAULT_LENGTH]
    except WorkbenchError:  # a port's tokenizer may be the part that is still to come
        return list(range(DEFAULT_LENGTH))


def ids_of(text: Prompt | None, reference: Side, subject: Side) -> list[int]:
    """Returns the ids that were saved, or else those given, or the text's."""
    saved = [side for side in (subject, reference) if side.ids]
    if saved[1:] and saved[0].ids != saved[1].ids:
        raise WorkbenchError(f"{saved[0].name} and {saved[1].name} are of different tokens. Run both on one prompt.")
    ids: Any = saved[0].ids if saved else text
    if ids is None and isinstance(subject, LogSide):
        if isinstance(reference, LogSide):
            return []
        raise WorkbenchError(f"{subject.name} does not list its token ids. Give the text that was run, or its ids.")
    if ids is None:
        ids = some_ids(subject)
    elif isinstance(ids, str):
        ids = subject.encode(ids) or reference.encode(ids) or []
    if not (len(ids) and all(isinstance(id, int) and id >= 0 for id in ids)):
        raise WorkbenchError("There are no tokens to run. Give a text, or token ids as a list of whole numbers.")
    if isinstance(subject, LogSide) and len(ids) != subject.tokens:
        raise WorkbenchError(
            f"The last pass in {subject.name} is of {subject.tokens} tokens, and the prompt has {len(ids)}. If the log "
            "ends in the warm-up, run it again; otherwise give the ids that it ran."
        )
    return list(ids)


def encoded(side: Side, texts: list[str]) -> Sequence[list[int] | None]:
    if isinstance(side, LlamaCppSide) and texts:
        return side.engine.tokenize(texts)
    return [side.ids or side.encode(text) for text in texts]


def compare_tokenizers(a: Side, b: Side, text: Prompt | None) -> tuple[TokenDifference | None, Skipped | None]:
    """Returns the first difference, and what could not be checked. A log has only the ids of its own text."""
    model = next((side.module for side in (a, b) if isinstance(side, TransformersSide)), None)
    texts, own = [text] if isinstance(text, str) else [], [probe("rights"), probe("code"), AWKWARD]
    plain = None if not model or a.ids or b.ids else sentencepiece_ids(model, own)
    texts = own if plain else texts if a.ids or b.ids else texts + own  # sentencepiece knows no special tokens
    try:
        both = [plain if plain and isinstance(side, TransformersSide) else encoded(side, texts) for side in (a, b)]
    except WorkbenchError as error:
        return None, Skipped("the tokenizers", str(error))
    if not (pairs := [(x, y) for x, y in zip(*both, strict=True) if x and y]):
        return None, Skipped("the tokenizers", "One side has none, or the text that was run is not known.")
    if not (difference := next(filter(None, itertools.starmap(first_difference, pairs)), None)) or not model:
        return difference, None
    # Two things before a text are a convention, which a checkpoint may keep in its template or its tokenizer's class.
    checkpoint, theirs = map(list, zip(*pairs, strict=True))
    checkpoint, theirs = (checkpoint, theirs) if isinstance(a, TransformersSide) else (theirs, checkpoint)
    spaced = plain and sentencepiece_ids(model, texts, spaced=True)
    rest = [ids[1:] for ids in theirs]
    if start := "BOS" if checkpoint == rest else "leading space" if spaced in (theirs, rest) else "":
        reason = f"The ids agree but for one that llama.cpp adds. {STARTS[start]}"
        return None, Skipped(f"whether a {start} belongs", reason)
    return difference, None
