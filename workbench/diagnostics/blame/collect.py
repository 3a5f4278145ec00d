"""Collects samples from a server, allowing for what each kind does to a prompt."""

import re
from collections.abc import Iterator
from typing import Any

from workbench.diagnostics.probes import opening, paragraphs, probe
from workbench.errors import WorkbenchError
from workbench.model import Model
from workbench.numerics.tokens import diverging, is_among, likely_variables, readings
from workbench.output import Kind, starts_with
from workbench.progress import progress
from workbench.result import Skipped
from workbench.runners.http import Refused
from workbench.runners.replies import Completion
from workbench.runners.server import NO_PENALTIES, Server

NEW_TOKENS = 48
LONG_PROMPT = 400  # tokens; more if the sliding window is longer
MOST_REFUSED = 2  # probes that a sound server may not take: the chat, and the long one
NO_LOGPROBS = Skipped("log-probabilities", "The server gave none, so this rests on its text alone.")
SAMPLES = Kind(
    "a file of samples that the workbench saved", starts_with(rb'\{"prompt": [^\n]*"output": [^\n]*"chat": ')
)

Record = dict[str, Any]  # a sample, as `blame` reads it


def probes(model: Model) -> Iterator[tuple[str, bool]]:
    """Prompts that between them can show the quiet faults, and whether each is a chat."""
    for prompt in "Once", opening(probe("facts")), opening(probe("rights")), probe("code"):
        yield prompt, False
    config, text = model.config, "\n".join(line for language in ("spa", "rus", "eng") for line in paragraphs(language))
    length = min(max(LONG_PROMPT, (config.sliding_window or 0) + 100), config.context_length - 2 * NEW_TOKENS)
    ids = model.tokenizer.encode(text[: text.rindex(" ", 0, -200)], add_bos=False)
    if length > 0:
        yield model.tokenizer.decode(ids[-length:]).strip(" \ufffd"), False
    if model.tokenizer.chat_template:
        yield "Say hello, in one word.", True


def without_echo(made: Completion, prompt: str) -> str:
    """llama-server starts a reply with the markers that end its prompt, such as <think>, though it generated none."""
    generated = b"".join(token.piece or b"" for token in made.tokens).decode(errors="replace")
    endings = (prompt[marker.start() :] for marker in re.finditer(r"[<\[]", prompt))
    echo = next((end for end in endings if made.text.startswith(end) and not generated.startswith(end)), "")
    return made.text.removeprefix(echo)


def ask(model: Model, server: Server, prompt: str, chat: bool, top: int, skipped: list[Skipped]) -> Record:
    tokenizer, messages = model.tokenizer, [{"role": "user", "content": prompt}]
    raw = server.dialect.templates_text  # its chats cannot be asked without a penalty, so they go as text
    if raw:
        context = max(len(model.encode(*each)) for each in probes(model)) + 2 * NEW_TOKENS
        text = tokenizer.render_chat(prompt) if chat else prompt
        made = server.complete(text, NEW_TOKENS, top, num_ctx=context, **NO_PENALTIES)
    else:
        made = server.complete(messages if chat else prompt, NEW_TOKENS, top, **NO_PENALTIES)
    if made.thinking:
        raise Refused("The server took the thinking out of its reply, so the text cannot be replayed.")
    record = {"prompt": prompt, "output": made.text, "chat": chat} | made.sample
    if not chat:
        return record

    # The record gets the template's variables as the server set them.
    theirs = server.reading_of(messages)
    told = made.prompt if theirs is None else (tokenizer.encode(theirs), None)
    texts = [(tokenizer.render_chat(prompt, **variables), variables) for variables in likely_variables()]
    agreeing = [(text, variables) for text, variables in texts if is_among(readings(tokenizer, text, True), *told)]
    text, variables = (agreeing or texts)[0]
    if theirs is not None and not agreeing:
        reason = f"The two give {diverging(theirs, text)}."
        skipped.append(Skipped("the server's chat template, which is not the file's", reason, essential=True))
        return record if raw else record | {"prompt": theirs, "chat": False, "output": without_echo(made, theirs)}
    if raw:
        reason = "It would not show it, and the chat was sent in the file's."
        skipped += [Skipped(f"{server.dialect.name}'s chat template", reason)] if theirs is None else []
        return record
    return record | {"output": without_echo(made, text)} | ({"chat_template_kwargs": variables} if variables else {})


def collect_samples(model: Model, server: Server) -> tuple[list[Record], list[Skipped]]:
    """Returns samples for `blame`, and what the server would not give."""
    samples, skipped, refusals = list[Record](), list[Skipped](), 0
    for prompt, chat in progress(list(probes(model)), "Asking the server"):
        try:
            try:
                samples.append(ask(model, server, prompt, chat, 1, skipped))
            except Refused:  # some servers refuse a request for log-probabilities or ids that they cannot give
                samples.append(ask(model, server, prompt, chat, 0, skipped))
        except Refused as error:
            if (refusals := refusals + 1) == 2 and not samples:
                raise WorkbenchError(str(error)) from None
            which = "the chat probe" if chat else f"the probe of {len(model.encode(prompt))} tokens"
            skipped.append(Skipped(which, str(error), essential=error.failed or refusals > MOST_REFUSED))
    return samples, skipped + ([] if any("logprobs" in sample for sample in samples) else [NO_LOGPROBS])
