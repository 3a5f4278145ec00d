"""What each stage shows, and the code to read if it fails: for this model, and this kind of engine.

A stage that passes clears no code. Position 0 mutes the middle layers, eight tokens reach few experts, and a short
prompt hardly turns RoPE's slow pairs, so a bug in one layer can first show at any later stage.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

# What a model or an engine may have. A baseline stores the first four.
EXPERTS, RECURRENCE, SLIDING_WINDOW, SINKS, SERVER = "experts", "recurrence", "sliding_window", "sinks", "server"


class Suspect(NamedTuple):
    code: str
    needs: str  # it is named only where there is this


class Stage(NamedTuple):
    probes: str  # what was right, if it passes
    adds: Sequence[str | Suspect]  # the code that it is the first to try
    hides: Sequence[str | Suspect] = ()  # the code that earlier stages ran, and in which they can miss a bug


ROUTING = Suspect("the experts and their routing", EXPERTS)
PREFIX_CACHE = Suspect("the prefix cache", SERVER)
SPECULATION = Suspect("any speculative decoding", SERVER)
EACH_TOKEN = ("V and the output projection", "the norms", "the feed-forward network", ROUTING, "the embedding and head")
SCORES = ("Q", "K", "RoPE", "the softmax", "the mask", Suspect("the recurrent layers", RECURRENCE))

# fmt: off
STAGES = {
    "history": Stage("requests after others", [
        "how the prefix cache matches, copies and evicts its blocks", "positions and the mask after a cached prefix",
        "what a slot keeps of its last request",
        Suspect("the recurrent state's reset and its snapshots", RECURRENCE),
        Suspect("cached blocks that have left the sliding window", SLIDING_WINDOW), SPECULATION,
    ]),
    "request": Stage("a request's options", [
        "how a request's options reach the sampler", "the conditions for stopping", "the counts of tokens",
        "any proxy on the way", SPECULATION,
    ]),
    "stream": Stage("streamed replies", [
        "how text is held back for a broken character or a stop string", "what is flushed at the end",
        "the parsers of thinking and of tool calls", "any proxy on the way", SPECULATION,
    ]),
    "batch": Stage("requests at the same time", [
        "a batch's padding, mask and positions", "which slot and which blocks each request is given",
        "each request's sampler and random generator", "the kernels that are chosen by a batch's size",
        Suspect("each sequence's recurrent state", RECURRENCE),
        Suspect("how tokens are sorted among the experts", EXPERTS), SPECULATION,
    ]),
    "tokenizer": Stage("the tokens of texts", [
        "any trimming or normalizing of the text", "the pre-tokenizer's pattern", "the order of merges",
        "special tokens", "whether BOS is added",
    ]),
    "template": Stage("the tokens of chats", [
        "which template is chosen", "its variables", "how messages and tools are handed to it",
        "any system prompt that the server adds",
    ], ["the tokenizer"]),
    "single_token": Stage("eight lone tokens", [
        "loading and dequantizing the weights", *EACH_TOKEN, Suspect("the recurrent layers", RECURRENCE),
        Suspect("the attention sinks, with the Q and K that they are weighed against", SINKS),
    ]),
    "mask": Stage("prompts that differ in their last token", [
        "where the causal mask is built", "whether the attention kernel is given it",
        Suspect("the recurrent layers' scan and the padding of their convolution", RECURRENCE),
        "anything else that is computed over a whole chunk",
    ]),
    "attention": Stage("short prompts", [
        "Q and K with their norms and row order", "RoPE", "the scores' scale, mask and softmax",
        "the grouping of heads", Suspect("the recurrent layers' convolution, decay and state", RECURRENCE),
    ], EACH_TOKEN),
    "cache": Stage("a short text in chunks", [
        "the positions of later chunks", "the cache's writes, reads and reset", "the kernels for one token",
        Suspect("how the recurrent state passes from chunk to chunk", RECURRENCE), PREFIX_CACHE, SPECULATION,
    ], [*SCORES, *EACH_TOKEN]),
    "long_context": Stage("a long text", [
        Suspect("the sliding window", SLIDING_WINDOW), "RoPE's base and scaling", "the precision of positions",
        Suspect("the recurrent layers' scan by chunks and the precision of their state", RECURRENCE),
        Suspect("prefill by chunks", SERVER), PREFIX_CACHE, "anything of a fixed size, such as a page of the cache",
    ], [*SCORES, *EACH_TOKEN]),
    "sampler": Stage("greedy choices", [
        "the sampler's defaults, above all its penalties", "the stop tokens", SPECULATION,
    ]),
    "detokenizer": Stage("printed text", ["how tokens' bytes are joined and decoded as UTF-8"]),
}
# fmt: on


def listed(suspects: Sequence[str | Suspect], has: Mapping[str, bool]) -> str:
    """What `has` does not mention is not known, as when there is no source."""
    named = []
    for suspect in suspects:
        if isinstance(suspect, str):
            named.append(suspect)
        elif suspect.needs not in has:
            named.append(f"{suspect.code} (if the model has any)")
        elif has[suspect.needs]:
            named.append(suspect.code)
    return "; ".join(named)


def code_to_read(stage: str, traits: Mapping[str, bool], served: bool) -> str:
    has, row = {**traits, SERVER: served}, STAGES[stage]
    advice = f"Read this code: {listed(row.adds, has)}."
    if not row.hides:
        return advice
    return f"{advice} A bug that is quiet, or in one layer, can first show here from: {listed(row.hides, has)}."


def what_passed(passed: Sequence[str], failed: str) -> str:
    before = list(STAGES)[: list(STAGES).index(failed)]
    probes = [STAGES[stage].probes for stage in before if stage in passed]
    return f"No error showed in: {'; '.join(probes)}." if probes else ""
