"""An OpenAI-compatible server, asked for completions with the log-probabilities of its likeliest tokens."""

import math
import re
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
from workbench.runners.runner import Can, Options, Runner, path_of
from workbench.text.vocabulary import utf8

ADDRESS = re.compile(r"\w+://.*|[\w.-]+:\d+(/.*)?")
TOP = 20  # the most log-probabilities for one token that OpenAI's interface allows
# Nothing between the logits and the choice. Servers ignore the fields that they do not know.
OLLAMA_PENALTIES = {"frequency_penalty": 0, "presence_penalty": 0, "repeat_penalty": 1.0}
NO_PENALTIES: dict[str, Any] = OLLAMA_PENALTIES | {"repetition_penalty": 1.0}
PLAIN = {"temperature": 0, "cache_prompt": False, "reasoning_format": "none"}
RAW = {"raw": True, "stream": False, "think": False}  # even in raw mode, ollama would take the thinking out of the text
MALFORMED = (KeyError, IndexError, TypeError, ValueError, AttributeError)


class Token(NamedTuple):
    """One of an output. It is known by its id or its bytes if they are given, and otherwise by its place."""

    logprob: float
    piece: bytes | None = None
    id: int | None = None
    top: tuple["Token", ...] = ()  # the likeliest in its place


class Completion(NamedTuple):
    text: str
    tokens: list[Token]
    sample: dict[str, Any]  # what else the server said, under the names of a sample's fields
    thinking: bool  # it took that out of the text

    @property
    def prompt(self) -> tuple[list[int] | None, int | None]:
        """The ids that the server made of it, and their number, as far as it says."""
        return self.sample.get("prompt_ids"), self.sample.get("prompt_tokens")


def read_token(entry: Any) -> Token:
    if not isinstance(entry, Mapping):
        return Token(math.nan if entry is None else float(entry))
    piece = bytes(list(entry["bytes"])) if entry.get("bytes") else utf8(entry["token"])
    id = int(piece[9:]) if piece.startswith(b"token_id:") else entry.get("id")  # vLLM's way, and llama-server's
    top = tuple(map(read_token, entry.get("top_logprobs") or ()))
    return Token(read_token(entry["logprob"]).logprob, piece, id if type(id) is int else None, top)


def read_logprobs(logprobs: Any) -> list[Token]:
    """From a list of numbers, or from either shape that servers give. Raises one of MALFORMED on anything else."""
    if isinstance(logprobs, Mapping) and "token_logprobs" in logprobs:
        tops: Any = logprobs.get("top_logprobs") or [None] * len(logprobs["tokens"])
        logprobs = [
            {"token": token, "logprob": own, "top_logprobs": [{"token": t, "logprob": top[t]} for t in top or ()]}
            for token, own, top in zip(logprobs["tokens"], logprobs["token_logprobs"], tops, strict=True)
        ]
    elif isinstance(logprobs, Mapping) and logprobs:
        logprobs = logprobs["content"]
    return list(map(read_token, logprobs or ()))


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

    def complete(self, prompt: str | list, tokens: int = 1, top: int = TOP, **settings: Any) -> Completion:
        """With the `top` likeliest at each step. The server's own penalties stay on unless they are set."""
        chat = isinstance(prompt, list) and isinstance(prompt[0], Mapping)
        body = PLAIN | self.named | {"messages" if chat else "prompt": prompt, "max_tokens": tokens}
        if top:
            body |= {"logprobs": True, "top_logprobs": top} if chat else {"logprobs": top}
            body |= {"return_token_ids": True, "return_tokens_as_token_ids": top > 1}  # vLLM's
        reply = self.client.ask("v1/chat/completions" if chat else "v1/completions", body | settings)
        with suppress(*MALFORMED):
            choice, self.is_ollama = reply["choices"][0], reply.get("system_fingerprint") == "fp_ollama"
            message = choice["message"] if chat else {"content": choice["text"]}
            sample = {
                "logprobs": choice.get("logprobs"),
                "finish_reason": choice.get("finish_reason"),
                "ids": choice.get("token_ids"),
                "prompt_tokens": (reply.get("usage") or {}).get("prompt_tokens"),
                "prompt_ids": choice.get("prompt_token_ids") or reply.get("prompt_token_ids"),
            }
            thinking = bool(message.get("reasoning_content") or message.get("reasoning"))
            return self.completion(message["content"], sample, thinking)
        raise self.no_completion(reply)

    def complete_raw(self, text: str, tokens: int, top: int, context: int) -> Completion:
        """By ollama's own route. Its OpenAI routes put every prompt in a template, and keep its repetition penalty."""
        options = OLLAMA_PENALTIES | {"temperature": 0, "num_predict": tokens, "num_ctx": context, "stop": []}
        body = self.named | RAW | {"prompt": text, "logprobs": bool(top), "options": options}
        reply = self.client.ask("api/generate", body)
        with suppress(*MALFORMED):
            sample = {"logprobs": reply.get("logprobs"), "finish_reason": reply.get("done_reason")}
            return self.completion(reply["response"], sample, bool(reply.get("thinking")))
        raise self.no_completion(reply)

    def completion(self, text: str | None, sample: dict[str, Any], thinking: bool) -> Completion:
        tokens = [self.identified(each._replace(top=each.top or (each,))) for each in read_logprobs(sample["logprobs"])]
        return Completion(text or "", tokens, {name: value for name, value in sample.items() if value}, thinking)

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
        for row, chunk in zip(rows, chunks, strict=True):
            # A server that keeps its last prompt's cache runs only the new chunk.
            made = self.complete([*ids, *chunk], cache_prompt=bool(ids), **NO_PENALTIES)
            ids += chunk
            top = made.tokens[0].top if made.tokens else ()
            known = {each.id: each.logprob for each in top if each.id is not None}
            if top and all(each.id is not None for each in top):
                row.fill_(-math.inf)
            row[list(known)] = torch.tensor(list(known.values()))
        return rows
