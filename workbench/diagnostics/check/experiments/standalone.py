"""The parts of a script that stand in for the workbench's client. They need only the standard library."""

import json
import os
import sys
import urllib.request
from collections.abc import Callable
from typing import Any

from workbench.diagnostics.check.experiments.trial import Answer, Call, Trial, compared, play


def steps_of(logprobs: dict) -> list:
    if "tokens" in logprobs:
        rows = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"])  # noqa: B905
        return [(token, {**(top or {}), token: own}) for token, own, top in rows]
    steps = []
    for entry in logprobs.get("content") or ():
        listed = [*entry.get("top_logprobs", ()), entry]
        top = {each.get("token", str(each.get("id"))): each["logprob"] for each in listed}
        steps.append((entry.get("token", str(entry.get("id"))), top))
    return steps


def read(body: dict, events: list) -> Answer:
    texts, calls, usage = dict[int, str](), dict[int, tuple](), dict[str, int]()
    thinking, steps, finishes = "", [], dict[int, str]()
    for event in events:
        usage |= event.get("usage") or {}
        for choice in event.get("choices", ()):
            message = choice.get("message") or choice.get("delta") or {"content": choice.get("text")}
            texts[choice.get("index", 0)] = texts.get(choice.get("index", 0), "") + (message.get("content") or "")
            thinking += message.get("reasoning_content") or message.get("reasoning") or ""
            for place, call in enumerate(message.get("tool_calls") or ()):
                index, piece = call.get("index", place), call.get("function", {})
                name, arguments = calls.get(index, ("", ""))
                calls[index] = name + (piece.get("name") or ""), arguments + (piece.get("arguments") or "")
            if ids := choice.get("prompt_token_ids") or event.get("prompt_token_ids"):
                usage["prompt_ids"] = len(ids)
            steps += steps_of(choice.get("logprobs") or {})
            if choice.get("finish_reason"):
                finishes[choice.get("index", 0)] = choice["finish_reason"]
    finish, usage["finished"] = finishes.get(0), len(finishes)
    text, *others = texts.values() or [""]
    steps = [(token, {name: -30 if p is None else max(-30, p) for name, p in top.items()}) for token, top in steps]
    error = next((str(event["error"]) for event in events if event.get("error")), "")
    return Answer(body, text, thinking, list(calls.values()), others, steps, finish, usage, error)


def main(url: str, common: dict, trial: Trial, rule: Callable, limits: Any, choice_is_hidden: bool = False) -> None:
    def ask(call: Call) -> Answer:
        body, key = common | call.body, os.environ.get("WORKBENCH_API_KEY")
        request = urllib.request.Request(f"{url}/{call.path}", json.dumps(body).encode())
        request.add_header("Content-Type", "application/json")
        if key:
            request.add_unredirected_header("Authorization", f"Bearer {key}")
        try:
            with urllib.request.urlopen(request, timeout=600) as response:
                reply = response.read(1 if call.hang_up else None)
        except OSError as error:
            if getattr(error, "code", 0) >= 500 and rule.__name__ == "answered":
                return Answer(body, error=str(error))
            print(f"No answer from {request.full_url}: {error}", file=sys.stderr)
            sys.exit(2)
        lines = [line[5:] for line in reply.splitlines() if line.startswith(b"data:") and line[5:].strip() != b"[DONE]"]
        answer = read(body, list(map(json.loads, lines if body.get("stream") else [reply])))
        likeliest = [(max(top, key=top.get), top) for _, top in answer.steps]
        return answer._replace(steps=likeliest) if choice_is_hidden else answer

    failures = 0
    for _ in range(3):  # rounding may part two answers once
        wrong = [(rule(limits, *answers), answers) for _, answers in compared(trial, *play(trial, ask))]
        for detail, answers in [each for each in wrong if each[0]][:1]:
            print(ascii(detail), *(f"  {each.text!a}" for each in answers[-2:]), sep="\n")
            failures += 1
    print(f"The answers disagreed in {failures} of 3 tries.")
    sys.exit(failures >= 2)
