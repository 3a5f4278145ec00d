"""Gathers samples from an OpenAI-compatible server, allowing for what each kind does to a prompt."""

import re
from collections.abc import Iterator
from contextlib import suppress
from datetime import date
from typing import Any

from workbench.diagnostics.blame.audit import parting
from workbench.diagnostics.probes import opening, paragraphs, probe
from workbench.display.progress import progress
from workbench.errors import WorkbenchError
from workbench.model import Model
from workbench.output import Kind, starts_with
from workbench.result import Skipped
from workbench.runners.http import Refused, Server
from workbench.runners.server import NO_PENALTIES, PLAIN, model_field
from workbench.text.chat import template_variables

NEW_TOKENS = 48
LONG_PROMPT = 400  # tokens; more if the sliding window is longer
MOST_REFUSED = 2  # probes that a sound server may not take: the chat, and the long one
SETTINGS = PLAIN | NO_PENALTIES | {"max_tokens": NEW_TOKENS}
GREEDY = {"temperature": 0, "frequency_penalty": 0, "presence_penalty": 0, "repeat_penalty": 1.0}  # ollama's options
RAW = {"raw": True, "stream": False, "think": False}  # even in raw mode, it would take the thinking out of the text
NO_THINKING = "The server took the thinking out of its reply, so the text cannot be replayed."

Record = dict[str, Any]  # a sample, as `blame` reads it
SAMPLES = Kind(
    "a file of samples that the workbench saved", starts_with(rb'\{"prompt": [^\n]*"output": [^\n]*"chat": ')
)


def probes(model: Model) -> Iterator[tuple[str, bool]]:
    """Prompts that between them can show the quiet faults, and whether each is a chat."""
    yield from (
        (prompt, False) for prompt in ["Once", opening(probe("facts")), opening(probe("rights")), probe("code")]
    )
    config, text = model.config, "\n".join(line for language in ("spa", "rus", "eng") for line in paragraphs(language))
    length = min(max(LONG_PROMPT, (config.sliding_window or 0) + 100), config.context_length - 2 * NEW_TOKENS)
    ids = model.tokenizer.encode(text[: text.rindex(" ", 0, -200)], add_bos=False)
    if length > 0:
        yield model.tokenizer.decode(ids[-length:]).strip(" \ufffd"), False
    if model.tokenizer.chat_template:
        yield "Say hello, in one word.", True


def likely_variables() -> list[dict[str, Any]]:
    """What a sound server may give a template beside the messages, least first."""
    dates = [{}, {"date_string": f"{date.today():%d %b %Y}"}]
    return [template_variables(enable, dated) for dated in dates for enable in (None, True, False)]


def present(record: Record) -> Record:
    return {name: value for name, value in record.items() if value or name in ("prompt", "output", "chat")}


def without_echo(record: Record, prompt: str) -> str:
    """llama-server starts a reply with the markers that end its prompt, such as <think>, though it generated none."""
    output, entries = record["output"], (record.get("logprobs") or {}).get("content") or []
    generated = "".join(entry["token"] for entry in entries)
    endings = (prompt[marker.start() :] for marker in re.finditer(r"[<\[]", prompt))
    return output.removeprefix(
        next((end for end in endings if output.startswith(end) and not generated.startswith(end)), "")
    )


class Interview:
    def __init__(self, model: Model, server: Server, name: str | None) -> None:
        self.model, self.server, self.gaps = model, server, list[Skipped]()
        self.named = model_field(server, name)
        self.ollama = False

    def sample(self, prompt: str, chat: bool) -> Record:
        try:
            return self.complete(prompt, chat, details=True)
        except Refused:  # some servers refuse a request for log-probabilities or ids that they cannot give
            return self.complete(prompt, chat, details=False)

    def complete(self, prompt: str, chat: bool, *, details: bool) -> Record:
        if self.ollama:
            return self.complete_raw(prompt, chat, details)
        asked = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        wanted = {"logprobs": True, "top_logprobs": 1} if chat else {"logprobs": 1}
        body = SETTINGS | self.named | asked | (wanted | {"return_token_ids": True} if details else {})
        reply = self.server.ask("v1/chat/completions" if chat else "v1/completions", body)
        try:
            if reply.get("system_fingerprint") == "fp_ollama":
                self.ollama = True
                return self.complete_raw(prompt, chat, details)
            choice = reply["choices"][0]
            if chat and (choice["message"].get("reasoning_content") or choice["message"].get("reasoning")):
                raise Refused(NO_THINKING)
            record = {
                "prompt": prompt, "output": (choice["message"]["content"] or "") if chat else choice["text"],
                "chat": chat, "logprobs": choice.get("logprobs"), "finish_reason": choice.get("finish_reason"),
                "ids": choice.get("token_ids"), "prompt_tokens": (reply.get("usage") or {}).get("prompt_tokens"),
                "prompt_ids": choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
            }  # fmt: skip
            return self.as_templated(present(record), asked) if chat else present(record)
        except (KeyError, IndexError, TypeError, AttributeError):
            raise Refused(f"The reply of {self.server.root} holds no completion: {self.server.hidden(reply)}") from None

    def complete_raw(self, prompt: str, chat: bool, details: bool) -> Record:
        """ollama's OpenAI routes put every prompt in a template of its own, and keep its repetition penalty."""
        text = self.model.tokenizer.render_chat(prompt) if chat else prompt
        longest = max(len(self.model.encode(*each)) for each in probes(self.model))
        options = GREEDY | {"num_predict": NEW_TOKENS, "num_ctx": longest + 2 * NEW_TOKENS, "stop": []}
        body = self.named | RAW | {"prompt": text, "logprobs": details, "options": options}
        reply = self.server.ask("api/generate", body)
        if not isinstance(reply, dict) or "response" not in reply:
            raise Refused(f"The reply of {self.server.root} holds no completion: {self.server.hidden(reply)}")
        if reply.get("thinking"):
            raise Refused(NO_THINKING)
        if chat:
            self.gaps.append(Skipped("ollama's chat template", "It has its own, so the chat was sent in the file's."))
        record = {"prompt": prompt, "output": reply["response"], "chat": chat, "logprobs": reply.get("logprobs")}
        return present(record | {"finish_reason": reply.get("done_reason")})

    def as_templated(self, record: Record, asked: Record) -> Record:
        """Adds the template's variables as the server set them, and cuts any echo of the prompt from the output."""
        tokenizer, theirs = self.model.tokenizer, None
        with suppress(Refused, KeyError, TypeError):  # llama-server will say what it made of the messages
            theirs = str(self.server.ask("apply-template", SETTINGS | self.named | asked)["prompt"])

        def agrees(text: str) -> bool:
            if theirs is not None:
                return tokenizer.encode(text) == tokenizer.encode(theirs)
            ids = [tokenizer.encode(text), tokenizer.encode(text, add_bos=False)]
            return (
                record["prompt_ids"] in ids
                if "prompt_ids" in record
                else record.get("prompt_tokens") in [len(each) for each in ids]
            )

        texts = [(variables, tokenizer.render_chat(record["prompt"], **variables)) for variables in likely_variables()]
        variables, text = next((each for each in texts if agrees(each[1])), texts[0])
        if theirs is not None and not agrees(text):
            reason = f"The two give {parting(theirs, text)}."
            self.gaps.append(Skipped("the server's chat template, which is not the file's", reason, essential=True))
            record, variables, text = record | {"prompt": theirs, "chat": False}, {}, theirs
        record["output"] = without_echo(record, text)
        return present(record | {"chat_template_kwargs": variables})


def gather(
    model: Model, url: str, *, served_model: str | None = None, timeout: float = 120
) -> tuple[list[Record], list[Skipped]]:
    """Samples for `blame`, and what the server would not give."""
    interview, samples, refusals = Interview(model, Server(url, timeout), served_model), list[Record](), 0
    for prompt, chat in progress(list(probes(model)), "Asking the server"):
        try:
            samples.append(interview.sample(prompt, chat))
        except Refused as error:
            if (refusals := refusals + 1) == 2 and not samples:
                raise WorkbenchError(str(error)) from None
            which = "the chat probe" if chat else f"the probe of {len(model.encode(prompt))} tokens"
            interview.gaps.append(Skipped(which, str(error), essential=error.failed or refusals > MOST_REFUSED))
    if not any("logprobs" in sample for sample in samples):
        interview.gaps.append(Skipped("log-probabilities", "The server gave none, so this rests on its text alone."))
    return samples, interview.gaps
