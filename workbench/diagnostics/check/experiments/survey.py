"""What a server offers and how far its rounding goes, found before any experiment, and the calls that suit it."""

import copy
import itertools
import math
import statistics
import time
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

from workbench.diagnostics.check.experiments.rules import Limits, gaps, resumed, spelt, strays
from workbench.diagnostics.check.experiments.trial import Answer, Call, Trial, play
from workbench.diagnostics.probes import paragraphs, probe
from workbench.runners.dialects import TOP
from workbench.runners.http import Refused, Unanswered
from workbench.runners.replies import Completion, Token
from workbench.runners.server import NO_PENALTIES, Request, Server

NEGLIGIBLE = -30.0  # a log-probability, below which all are alike
# A server's tolerance is so many times the gap between its own prefill and decoding, within bounds. Float32 has gaps
# of 1e-5, and 16 or 8 bits have 0.05 to 0.3. A gap of 0 shows nothing, so it gets the most.
NOISE_MARGIN, LEAST_GAP, MOST_GAP = 30, 0.05, 0.6
LEAST_BATCH_GAP = 0.2  # a batch may take coarser kernels than any lone request does
LONG = 256  # tokens: a multiple of every cache's block
TOKENS_A_WORD = 6  # at the most, which is with a vocabulary of bytes
EVICTING = 12  # prompts, for a cache that cannot be turned off. mlx_lm.server keeps 10.
HOT = 2.0  # the highest temperature that OpenAI's interface allows
THOUGHT = 768  # tokens, in which a model finishes thinking about a trifle
# The server takes thinking and calls out of the text, as it does for its users.
THINKING: dict[str, Any] = {"reasoning_format": None, "chat_template_kwargs": {"enable_thinking": True}}
PROSE = " ".join([probe("story"), probe("facts"), *paragraphs("eng")[:8]]).split()
BY_HEART = len(f"{probe('story')} {probe('facts')}".split())  # the word from which most models know it
BRIEF = [  # a chat whose next reply is short, since the last one was
    {"role": "user", "content": "Answer yes or no: is fire hot?"},
    {"role": "assistant", "content": "Yes, it is."},
    {"role": "user", "content": "Is ice cold?"},
]
ENDINGS = 16, 160  # tokens, in which that reply ends: for most models, and for one that rambles or thinks
REFRAIN = ["one", "two", "three", "four", "five", "six", "seven"]


class Exchange(NamedTuple):
    began: float
    ended: float
    tokens: int  # that were made
    reused: int | None


def name_of(token: Token) -> str:
    return f"token_id:{token.id}" if token.piece is None else token.piece.decode(errors="replace")


def answer_of(body: dict[str, Any], made: Completion) -> Answer:
    steps = [
        (name_of(token), {name_of(each): max(NEGLIGIBLE, each.logprob) for each in (*token.top[::-1], token)})
        for token in made.tokens
    ]
    ids, read = made.prompt
    usage = {"prompt_tokens": read, "completion_tokens": made.counted, "total_tokens": made.total}
    usage |= {"cached_tokens": made.reused, "prompt_ids": len(ids) if ids else None}
    usage |= {"finished": made.finished}
    told = {name: count for name, count in usage.items() if count is not None}
    return Answer(body, made.text, made.thinking, made.calls, made.others, steps, made.finish_reason, told)


def user(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


class Survey:
    def __init__(self, server: Server, context: int | None) -> None:
        self.server, self.context = server, context or math.inf
        self.cache: str | None = "{salt}"  # of the calls that are to be warm
        self.raw, self.top = self.way_in()
        self.log: list[Exchange] = []
        self.shift = 0  # words, by which all prose starts later

    def varied(self, attempt: int) -> "Survey":
        """With other prose, for when an answer was of no use. A new opening alone seldom changes it."""
        if not attempt:
            return self
        varied = copy.copy(self)
        varied.shift = 5 * attempt
        return varied

    def way_in(self) -> tuple[bool, int]:
        """Whether it takes a text outside a chat, and how many log-probabilities to ask for."""
        taken, refusals = [], []
        for top, raw in (TOP, True), (TOP, False), (0, True), (0, False):
            try:
                if self.greet("Once" if raw else user("Once"), top).tokens or not top:
                    return raw, top
                taken.append((raw, 0))
            except Refused as refusal:
                refusals.append(refusal)
        if not taken:
            raise refusals[0]
        return taken[0]

    def greet(self, prompt: str | list, top: int) -> Completion:
        """A server may be slow or break on its first request, while it loads or compiles, so it gets a second."""
        with suppress(Refused, Unanswered):
            return self.server.send(self.server.request(prompt, 2, top))
        return self.server.send(self.server.request(prompt, 2, top))

    def cold(self, prompt: str | list, tokens: int, name: str = "", **settings: Any) -> Call:
        """A greedy call that asks for no prefix to be reused."""
        given = prompt if self.raw or isinstance(prompt, list) else user(prompt)
        settings = {"top": self.top, **NO_PENALTIES, "return_tokens_as_token_ids": None} | settings
        path, body = self.server.request(given, tokens, **settings)
        salt = {"cache_salt": "{unique}"} if "cache_salt" in body and not settings.get("cache") else {}
        return Call(path, body | salt, name)

    def warm(self, prompt: str | list, tokens: int, name: str = "", **settings: Any) -> Call:
        return self.cold(prompt, tokens, name, cache=self.cache, **settings)

    def ask(self, call: Call) -> Answer:
        if call.hang_up:
            self.server.client.abandon(call.path, call.body)
            return Answer(call.body)
        began = time.monotonic()
        made = self.server.send(Request(call.path, call.body))
        tokens = made.counted or len(made.tokens) or len(made.text.split())
        self.log.append(Exchange(began, time.monotonic(), tokens, made.reused))
        return answer_of(call.body, made)

    @property
    def pace(self) -> float:
        """Seconds for a token, at the server's fastest."""
        return min(((each.ended - each.began) / each.tokens for each in self.log if each.tokens), default=0)

    @property
    def reuses_nothing(self) -> bool:
        return {each.reused for each in self.log} - {None} == {0}

    @property
    def queues(self) -> bool:
        """Whether each reply took all of its own time after the one before, as if there were never a batch."""
        ordered = sorted(self.log, key=lambda each: each.ended)
        return all(b.ended - a.ended > self.pace * b.tokens / 2 for a, b in itertools.pairwise(ordered))

    def answers(self, *calls: Call) -> list[Answer]:
        return play(Trial(list(calls), []), self.ask)[0]

    def words(self, count: int, start: int = 0) -> str:
        """As many of so many as are sure to fit the context."""
        return self.prose(int(min(count, self.context / TOKENS_A_WORD)), start)

    def prose(self, count: int, start: int = 0) -> str:
        """Prose, on which any mistake moves the odds. With only the text to go by, it ends in a sure refrain."""
        return " ".join(PROSE[self.shift + start :][:count] + ([] if self.top else (REFRAIN * 3)[:-5]))

    @cached_property
    def plain(self) -> tuple[Answer, Answer]:
        """One greedy request, twice."""
        prompt = "{a} " + self.words(12, 18)
        first, again = self.answers(self.cold(prompt, 12), self.cold(prompt, 1))
        return first, again

    @cached_property
    def evicting(self) -> list[Call]:
        """What makes a server forget, unless it has said that it reuses nothing when asked not to."""
        obeys = self.plain[1].usage.get("cached_tokens") == 0
        return [] if obeys else [self.cold("{number}", 1, top=0)._replace(times=EVICTING)]

    @property
    def is_cramped(self) -> bool:
        return self.context <= LONG + LONG // 4

    @cached_property
    def long(self) -> str:
        """A prompt of just so many tokens that it ends with a block, if the server counts them."""
        size = LONG // 4 if self.is_cramped else LONG
        words, count = size // 3, size + 1
        with suppress(Refused, KeyError):  # the experiments will meet the refusal again
            words = 15 * size // self.plain[0].usage["prompt_tokens"]
            while count > size and words > 1:
                count = self.answers(self.cold("{a} " + self.prose(words), 1))[0].usage["prompt_tokens"]
                words = words if count <= size else words * size // count - 2
        return "{a}" + " a" * max(0, size - count) + f" {self.prose(words)}"

    @cached_property
    def noise(self) -> float:
        """The largest gap between a few tokens as they are decoded, and after a prompt that holds the first two."""
        found = []
        for attempt in range(5 if self.top and self.raw and not self.server.dialect.templates_text else 0):
            prompt = "{a} " + self.varied(attempt).words(56, 9)  # some servers take other kernels from 64 tokens on
            try:
                (decoded,) = self.answers(self.cold(prompt, 8))
                longer = decoded.body["prompt"] + "".join(spelt(token) for token, _ in decoded.steps[:2])
                later = self.answers(*self.evicting, self.cold(longer, 6))[-1]
            except Refused:  # the prompt may be too long for it, which must not stop every experiment
                break
            if moved := list(gaps(resumed(decoded, later), later)):  # or its text was cut into other tokens
                found.append(max(moved))
            if len(found) == 3 or min(found, default=math.inf) < MOST_GAP / 2:
                break
        return statistics.median_low(found or [0.0])

    @property
    def strays(self) -> bool:
        """Whether a greedy choice was not the likeliest, where no penalty is known to be on."""
        return strays(self.plain[0]) > 0 and "repeat_penalty" not in self.server.dialect.lacks

    def limits(self, stage: str) -> Limits:
        gap = min(MOST_GAP, NOISE_MARGIN * self.noise or MOST_GAP)
        gap = max(gap, LEAST_BATCH_GAP if stage == "batch" else LEAST_GAP)
        # A penalty that cannot be turned off makes ties that the log-probabilities do not show.
        penalized = self.strays or "repeat_penalty" in self.server.dialect.lacks
        return Limits(gap, -NEGLIGIBLE if penalized else gap)

    @cached_property
    def chat(self) -> Answer:
        """Raises Refused if it takes none."""
        return self.answers(self.cold(user("Say hello, in one word."), 8, **THINKING))[0]

    @property
    def thinks(self) -> bool:
        return bool(self.chat.thinking) or "<think>" in self.chat.text

    @property
    def room_to_think(self) -> int:
        """In tokens, as many as leave a reply well within the timeout."""
        return min(THOUGHT, int(self.server.client.timeout / 4 / self.pace)) if self.thinks else 0

    @cached_property
    def room_to_end(self) -> int:
        """Tokens in which a brief chat's reply ends by itself, or 0."""
        for tokens in (each for each in ENDINGS if 2 * each < self.context):
            with suppress(Refused):
                (reply,) = self.answers(self.cold(BRIEF, tokens))
                if reply.finish != "length" or 0 < len(reply.steps) < tokens:
                    return tokens
        return 0

    @cached_property
    def samples(self) -> bool:
        prompt = "{a} " + self.words(6, 30)
        greedy, *hot = self.answers(self.cold(prompt, 8), *[self.cold(prompt, 8, temperature=HOT)] * 2)
        return any(map(strays, hot)) or len({each.whole for each in (greedy, *hot)}) == 3

    @cached_property
    def bias(self) -> dict[str, Any]:
        """The option that forces a token which is a word, if the server tells the id of one and takes the option."""
        made = self.server.send(self.server.request(self.words(4), 4, self.top, return_tokens_as_token_ids=None))
        words = [each for token in made.tokens for each in token.top if (each.piece or b"")[-2:].isalpha()]
        with suppress(Refused, StopIteration):
            bias: dict[str, Any] = {"logit_bias": {next(str(each.id) for each in words if each.id is not None): 100}}
            self.answers(self.cold(self.words(4), 1, **bias))
            return bias
        return {}

    def lack(self, need: str) -> str | None:
        """Why the server cannot be asked what needs this: an option or a trait."""
        dialect = self.server.dialect
        if need in dialect.lacks:
            return f"{dialect.name} is known to lack {need}."
        if need == "chat":
            return self.chat and None  # or it raises the server's own refusal
        if need == "raw" and (dialect.templates_text or not self.raw):
            return "The server puts every prompt in a chat."
        if need == "logprobs" and not self.top:
            return "The server gives no log-probabilities."
        if need == "sampling" and not self.samples:
            return f"The server gave its greedy text at a temperature of {HOT:g}."
        if need == "thinking" and not self.thinks:
            return "The server set no thinking apart."
        if need == "room" and self.context < 3 * LONG:
            return f"The context is under {3 * LONG} tokens."
        if need == "an end" and not self.room_to_end:
            return "The model did not stop."
        if need == "logit_bias" and not self.bias:
            return "The server tells no token's id, or refuses logit_bias."
        return None
