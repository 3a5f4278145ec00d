"""An OpenAI-compatible server, asked for completions with the log-probabilities of its likeliest tokens."""

import math
import re
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.engine.run import Chunks
from workbench.errors import WorkbenchError
from workbench.model import Model
from workbench.runners.http import Client, Refused
from workbench.runners.replies import MALFORMED, Completion, Token, read_reply
from workbench.runners.runner import Can, Options, Runner, path_of

ADDRESS = re.compile(r"\w+://.*|[\w.-]+:\d+(/.*)?")
TOP = 20  # the most log-probabilities for one token that OpenAI's interface allows
# Nothing between the logits and the choice. Servers ignore the fields that they do not know.
OLLAMA_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repeat_penalty": 1.0}
NO_PENALTIES: dict[str, Any] = OLLAMA_PENALTIES | {"repetition_penalty": 1.0}
PLAIN = {"temperature": 0, "reasoning_format": "none"}
RAW = {"raw": True, "stream": False, "think": False}  # even in raw mode, ollama would take the thinking out of the text


class Request(NamedTuple):
    """As it goes over the wire."""

    path: str
    body: dict[str, Any]


class Server(Runner):
    takes = "a server's URL"
    can = Can.COMPLETE | Can.LOGITS | Can.LIVE | Can.TOP_K_ONLY
    vocab_size: int = 0

    def __init__(self, given: str, options: Options) -> None:
        self.client, self.served_model = Client(given, options.timeout), options.served_model
        self.name, self.by_piece = self.client.root, dict[bytes | None, int]()
        self.is_ollama = False  # as of its last reply

    @staticmethod
    def recognizes(given: Any) -> bool:
        return isinstance(given, str) and bool(ADDRESS.fullmatch(given)) and not path_of(given)

    def expect(self, probes: Sequence[Chunks], vocab_size: int, model: Model | None) -> None:
        """Some servers name a token only by what it prints."""
        self.vocab_size = vocab_size
        self.by_piece = {model.tokenizer.piece(id): id for id in range(vocab_size)} if model else {}

    @cached_property
    def named(self) -> dict[str, str]:
        """What a request needs to reach the model: the name that was given, or else the server's only one."""
        try:
            models = [{"id": self.served_model}] if self.served_model else self.client.ask("v1/models")["data"]
            names = [str(each["id"]) for each in models]
        except (Refused, *MALFORMED):
            return {}
        if len(names) > 1:
            listed = self.client.hidden(", ".join(names))
            raise WorkbenchError(f"The server has several models. Name one with --model: {listed}.")
        return {"model": names[0]} if any(names) else {}

    def identified(self, token: Token) -> Token:
        """With its id if that can be known, and with -inf where JSON had to write null."""
        id = self.by_piece.get(token.piece) if token.id is None else token.id
        logprob = -math.inf if math.isnan(token.logprob) else token.logprob
        known = id is not None and 0 <= id < self.vocab_size
        return Token(logprob, token.piece, id if known else None, tuple(map(self.identified, token.top)))

    def request(
        self, prompt: str | list, tokens: int = 1, top: int = TOP, cache: str | None = None, **settings: Any
    ) -> Request:
        """With the `top` likeliest at each step. The server's own penalties stay on unless they are set.

        It may reuse the prefixes of requests that named the same `cache`. With none, it is asked to reuse nothing.
        A setting of None is left out.
        """
        chat = isinstance(prompt, list) and isinstance(prompt[0], Mapping)
        body = PLAIN | self.named | {"messages" if chat else "prompt": prompt, "max_tokens": tokens}
        body |= {"cache_prompt": bool(cache), "cache_salt": cache or uuid.uuid4().hex}  # llama-server's; vLLM's
        if top:
            body |= {"logprobs": True, "top_logprobs": top} if chat else {"logprobs": top}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": top > 1}  # vLLM's
        body = {name: value for name, value in (body | settings).items() if value is not None}
        return Request("v1/chat/completions" if chat else "v1/completions", body)

    def send(self, request: Request) -> Completion:
        events = self.client.stream(*request) if request.body.get("stream") else [self.client.ask(*request)]
        with suppress(*MALFORMED):
            made = read_reply(events)
            self.is_ollama = events[0].get("system_fingerprint") == "fp_ollama"
            return self.with_ids(made)
        raise self.no_completion(events[-1] if events else "")

    def complete(self, prompt: str | list, tokens: int = 1, top: int = TOP, **settings: Any) -> Completion:
        return self.send(self.request(prompt, tokens, top, **settings))

    def complete_raw(self, text: str, tokens: int, top: int, context: int) -> Completion:
        """By ollama's own route. Its OpenAI routes put every prompt in a template, and keep its repetition penalty."""
        options = OLLAMA_PENALTIES | {"temperature": 0, "num_predict": tokens, "num_ctx": context, "stop": []}
        body = self.named | RAW | {"prompt": text, "logprobs": bool(top), "options": options}
        reply = self.client.ask("api/generate", body)
        with suppress(*MALFORMED):
            choice = {"text": reply["response"], "logprobs": reply.get("logprobs")}
            made = read_reply([{"choices": [choice | {"finish_reason": reply.get("done_reason")}]}])
            return self.with_ids(made._replace(thinking=reply.get("thinking", "")))
        raise self.no_completion(reply)

    def with_ids(self, made: Completion) -> Completion:
        return made._replace(tokens=[self.identified(each._replace(top=each.top or (each,))) for each in made.tokens])

    def no_completion(self, reply: Any) -> Refused:
        return Refused(f"The reply of {self.name} holds no completion: {self.client.hidden(reply)}")

    def reading_of(self, prompt: str | list) -> Any:
        """Returns the ids of a text or the text of a chat, which llama-server will tell; and None from any other."""
        with suppress(Refused, *MALFORMED):
            if isinstance(prompt, str):
                return self.client.ask("tokenize", {"content": prompt, "add_special": True})["tokens"]
            return str(self.client.ask("apply-template", PLAIN | self.named | {"messages": prompt})["prompt"])
        return None

    def takes_ids(self, ids: list[int]) -> bool:
        """Whether it runs a prompt of ids as it is, and says which tokens it finds likely."""
        with suppress(Refused):
            made = self.complete(ids, **NO_PENALTIES)
            named = any(each.id is not None for token in made.tokens for each in token.top)
            return (named or not made.text) and bool(made.tokens) and made.prompt[1] in (None, len(ids))
        return False

    def logits(self, chunks: Chunks) -> Tensor:
        """A token that is left out has -inf if it is less likely than all others, and else NaN."""
        ids, rows = list[int](), torch.full([len(chunks), self.vocab_size], math.nan)
        cache = uuid.uuid4().hex
        for row, chunk in zip(rows, chunks, strict=True):
            # A server that keeps its last prompt's cache runs only the new chunk.
            made = self.complete([*ids, *chunk], cache=cache, cache_prompt=bool(ids), **NO_PENALTIES)
            ids += chunk
            top = made.tokens[0].top if made.tokens else ()
            known = {each.id: each.logprob for each in top if each.id is not None}
            if top and all(each.id is not None for each in top):
                row.fill_(-math.inf)
            row[list(known)] = torch.tensor(list(known.values()))
        return rows
