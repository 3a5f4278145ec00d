"""An OpenAI-compatible server, asked for completions with the log-probabilities of its likeliest tokens."""

import math
import operator
import re
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from workbench.engine.run import Chunks
from workbench.errors import WorkbenchError
from workbench.runners.dialects import COMMON, TOP, Dialect, dialect_of, penalties
from workbench.runners.http import Client, Refused
from workbench.runners.replies import MALFORMED, Completion, Token, read_reply
from workbench.runners.runner import Can, Options, Runner, path_of
from workbench.runners.spelling import Spellings

ADDRESS = re.compile(r"\w+://.*|[\w.-]+:\d+(/.*)?")
NO_PENALTIES = penalties(1.0)  # nothing between the logits and the choice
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
    reuses = True  # the chunks of a probe may share a prefix cache

    def __init__(self, given: str, options: Options) -> None:
        self.client, self.served_model = Client(given, options.timeout), options.served_model
        self.name, self.spellings = self.client.root, Spellings()

    @staticmethod
    def recognizes(given: Any) -> bool:
        return isinstance(given, str) and bool(ADDRESS.fullmatch(given)) and not path_of(given)

    def expect(self, probes: Sequence[Chunks], vocab_size: int, spellings: Callable[[], Spellings]) -> None:
        self.vocab_size, self.spellings = vocab_size, spellings()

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

    @cached_property
    def dialect(self) -> Dialect:
        """A server that breaks on the question has told nothing, so it is asked once more."""
        body = PLAIN | self.named | {"prompt": "Hello", "max_tokens": 1, "logprobs": 1, "cache_prompt": False}
        for _ in range(2):
            try:
                return dialect_of(str(self.client.ask("v1/completions", body)))
            except Refused as refusal:
                if not refusal.failed:
                    return dialect_of(str(refusal))
        return COMMON

    def request(
        self, prompt: str | list, tokens: int = 1, top: int = TOP, cache: str | None = None, **settings: Any
    ) -> Request:
        """With the `top` likeliest at each step. The server's own penalties stay on unless they are set.

        It may reuse the prefixes of requests that named the same `cache`. With none, it is asked to reuse nothing.
        A setting of None is left out.
        """
        dialect = self.dialect
        if dialect.templates_text and isinstance(prompt, str):  # the same prompt, by the route with log-probabilities
            prompt = [{"role": "user", "content": prompt}]
        chat = isinstance(prompt, list) and isinstance(prompt[0], Mapping)
        body = PLAIN | self.named | {"messages" if chat else "prompt": prompt, "max_tokens": tokens}
        body |= {"cache_prompt": bool(cache), "cache_salt": cache or uuid.uuid4().hex}  # llama-server's; vLLM's
        if top := min(top, dialect.top):
            body |= {"logprobs": True, "top_logprobs": top} if chat or dialect.flags_logprobs else {"logprobs": top}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": top > 1}  # vLLM's
        if dialect.hides_choice and (top == 1 or settings.get("temperature")):
            body |= {"top_logprobs": None}
        body = {name: value for name, value in (body | settings).items() if value is not None}
        return Request("v1/chat/completions" if chat else "v1/completions", body)

    def send(self, request: Request) -> Completion:
        events = self.client.stream(*request) if request.body.get("stream") else [self.client.ask(*request)]
        with suppress(*MALFORMED):
            return self.with_ids(read_reply(events))
        raise self.no_completion(events[-1] if events else "")

    def complete(self, prompt: str | list, tokens: int = 1, top: int = TOP, **settings: Any) -> Completion:
        """A text is run as it is, in no template."""
        if self.dialect.templates_text and isinstance(prompt, str):
            return self.complete_raw(prompt, tokens, top, **settings)
        return self.send(self.request(prompt, tokens, top, **settings))

    def complete_raw(self, text: str, tokens: int, top: int, **settings: Any) -> Completion:
        """By ollama's own route, which ignores the settings that it does not know."""
        options = {"temperature": 0, "num_predict": tokens, "stop": []} | settings
        body = self.named | RAW | {"prompt": text, "logprobs": bool(top), "top_logprobs": top, "options": options}
        reply = self.client.ask("api/generate", body)
        with suppress(*MALFORMED):
            message = {"content": reply["response"], "reasoning": reply.get("thinking")}
            choice = {"message": message, "logprobs": reply.get("logprobs"), "finish_reason": reply.get("done_reason")}
            usage = {"prompt_tokens": reply.get("prompt_eval_count"), "completion_tokens": reply.get("eval_count")}
            return self.with_ids(read_reply([{"choices": [choice], "usage": usage}]))
        raise self.no_completion(reply)

    def spelt(self, token: Token) -> list[int]:
        """The ids that print its text."""
        return [] if token.piece is None else self.spellings.get(token.piece.decode(errors="replace"), [])

    def identified(self, token: Token) -> Token:
        """With its id if that can be known, and with -inf where JSON had to write null."""
        ids = self.spelt(token) if token.id is None else [token.id]
        known = len(ids) == 1 and 0 <= ids[0] < (self.vocab_size or math.inf)
        logprob = -math.inf if math.isnan(token.logprob) else token.logprob
        return Token(logprob, token.piece, ids[0] if known else None)

    def ranked(self, token: Token) -> Token:
        """With the likeliest first. Where it is among them, its id is theirs too."""
        chosen = self.identified(token)
        top = [chosen if each[:2] == token[:2] and each.id is None else self.identified(each) for each in token.top]
        top = sorted(top or [chosen], key=lambda each: -each.logprob)
        return (top[0] if self.dialect.hides_choice else chosen)._replace(top=tuple(top))

    def with_ids(self, made: Completion) -> Completion:
        tokens, ids = made.tokens, made.sample.get("ids", ())
        if len(ids) == len(tokens):
            tokens = [token._replace(id=id) for token, id in zip(tokens, ids, strict=True)]
        return made._replace(tokens=list(map(self.ranked, tokens)))

    def no_completion(self, reply: Any) -> Refused:
        return Refused(f"The reply of {self.name} holds no completion: {self.client.hidden(reply)}")

    def reading_of(self, prompt: str | list, **fields: Any) -> Any:
        """Returns the ids of a text or the text of a chat, if the server will tell, and otherwise None."""
        with suppress(Refused, *MALFORMED):
            if isinstance(prompt, str):
                return self.client.ask("tokenize", {"content": prompt, "add_special": True})["tokens"]
            route = self.dialect.rendering
            reply = self.client.ask(route.path, PLAIN | self.named | route.fields | {"messages": prompt} | fields)
            return str(reduce(operator.getitem, route.answer, reply))
        return None

    def takes_ids(self, ids: list[int]) -> bool:
        """Whether it runs a prompt of ids as it is, and says which tokens it finds likely."""
        with suppress(Refused):
            made = self.complete(ids, **NO_PENALTIES)
            named = any(each.id is not None for token in made.tokens for each in token.top)
            return (named or not made.text) and bool(made.tokens) and made.prompt[1] in (None, len(ids))
        return False

    def row_of(self, top: Sequence[Token]) -> Tensor:
        """A token that is left out has -inf if it is less likely than all others, and else NaN."""
        row = torch.full([self.vocab_size], math.nan)
        known = {each.id: each.logprob for each in top if each.id is not None}
        doubtful = [self.spelt(each) for each in top if each.id is None]
        if top and all(doubtful):
            row.fill_(-math.inf)
            row[[id for ids in doubtful for id in ids]] = math.nan
        row[list(known)] = torch.tensor(list(known.values()))
        return row

    def logits(self, chunks: Chunks) -> Tensor:
        ids, rows = list[int](), []
        cache = uuid.uuid4().hex if self.reuses else None
        for chunk in chunks:
            # A server that keeps its last prompt's cache runs only the new chunk.
            made = self.complete([*ids, *chunk], cache=cache, cache_prompt=bool(ids and cache), **NO_PENALTIES)
            ids += chunk
            rows.append(self.row_of(made.tokens[0].top if made.tokens else ()))
        return torch.stack(rows)

    def continuation(self, prompt: list[int], tokens: int) -> tuple[list[int], list[Tensor]]:
        """Returns the tokens that it decoded after a prompt, and its rows of logits: the prompt's, and theirs."""
        try:
            made = self.complete(prompt, tokens, **NO_PENALTIES)
        except Refused:  # as llama-server does if the text is no UTF-8
            return [], []
        steps = made.known_steps if made.counted in (None, len(made.tokens)) else []
        return [step.id for step in steps[:-1] if step.id is not None], [self.row_of(step.top) for step in steps]
