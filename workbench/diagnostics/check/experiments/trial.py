"""Two sets of requests, and how they are played. This code goes into scripts, so it needs only the standard library.

A body may hold placeholders, so that a trial is as cold each time that it is played:

    {a} {b} {c} {d}            openings that the server has never seen, each with another first token
    {letter}, {unique}         one letter; a string that no other request has
    {salt}                     the name of this play's prefix cache
    {answer}                   the text of the first answer, and pieces of it to stop at:
    {start}, {end}, {words}    its first and last characters; two whole words
    {within}, {inside}         the end of one token; from inside one word into the next
"""

import json
import random
import re
import string
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple


class Call(NamedTuple):
    path: str
    body: dict
    name: str = ""  # answers of one name must agree; a call with none only disturbs the others
    delay: float = 0  # seconds
    times: int = 1
    hang_up: bool = False  # as soon as the reply begins


class Trial(NamedTuple):
    first: list[Call]  # one after another
    second: list[Call]
    together: bool = False  # the second are sent at once


class Answer(NamedTuple):
    body: dict  # of its request
    text: str = ""
    thinking: str = ""
    calls: Any = ()  # of tools: each one's name and arguments
    others: Any = ()  # the texts of further choices
    steps: Any = ()  # each token, and the log-probabilities of the likeliest in its place
    finish: Any = None
    usage: Any = None
    error: str = ""

    @property
    def whole(self) -> str:
        """A short answer of a thinking model has no text yet."""
        return self.thinking + self.text


def pieces_of(answer: Answer) -> dict[str, str]:
    text, tokens = answer.text, [token for token, _ in answer.steps[1:]]
    patterns = {
        "words": r" [!-~]+ [!-~]+(?= )| [a-z]+(?= )",
        "inside": r"\B[a-z] [a-z]|[!-~]{3}",
        "end": r"[!-~]{1,3}$",
    }
    found = {name: re.search(pattern, text[2:]) for name, pattern in patterns.items()}
    found["within"] = re.search(r"(?<=[a-z])[a-z]{2}\b", " ".join([*tokens, text]))
    found["start"] = re.search(r"[!-~]{1,2}", text)
    return {"answer": text} | {name: match[0] for name, match in found.items() if match}


def play(trial: Trial, ask: Callable[[Call], Answer]) -> tuple[list[Answer], list[Answer]]:
    letter, *firsts = random.sample(string.ascii_letters, 5)
    values = {name: f"{first}{random.randrange(100, 1000)}." for name, first in zip("abcd", firsts)}  # noqa: B905
    values |= {"letter": letter, "salt": uuid.uuid4().hex}

    def filled(match: re.Match) -> str:
        return uuid.uuid4().hex if match[1] == "unique" else json.dumps(values.get(match[1], match[0]))[1:-1]

    def send(call: Call) -> Answer:
        time.sleep(call.delay)
        for number in range(call.times):
            values["number"] = str(number)
            answer = ask(call._replace(body=json.loads(re.sub(r"\{(\w+)\}", filled, json.dumps(call.body)))))
        if "answer" not in values:
            values.update(pieces_of(answer))
        return answer

    first = list(map(send, trial.first))
    with ThreadPoolExecutor(len(trial.second) if trial.together else 1) as pool:
        return first, list(pool.map(send, trial.second))


def compared(trial: Trial, first: list[Answer], second: list[Answer]) -> Iterator[tuple[str, list[Answer]]]:
    """Each named answer of the second set, after its namesakes of the first."""
    for index, call in enumerate(trial.second):
        namesakes = [first[place] for place, each in enumerate(trial.first) if each.name == call.name]
        if call.name and namesakes:
            yield call.name, [*namesakes, second[index]]
