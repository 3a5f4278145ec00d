"""Separates <think>...</think> from the answer, as the text arrives."""

from __future__ import annotations

from workbench.errors import unknown

OPEN, CLOSE = "<think>", "</think>"
FORMATS = ("auto", "none", "deepseek", "deepseek-legacy")


class Piece(str):
    """New text of the answer. New text of the thinking is in `reasoning`."""

    reasoning: str

    def __new__(cls, text: str = "", reasoning: str = "") -> Piece:
        piece = super().__new__(cls, text)
        piece.reasoning = reasoning
        return piece


def undecided_tail(text: str, tag: str) -> int:
    """The length of the longest end of the text that could be the start of the tag."""
    return next((size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), 0)


class ReasoningSplitter:
    """Thinking opens the output, or the prompt has opened it. White space around it is dropped."""

    def __init__(self, reasoning_format: str, *, prompt: str, streaming: bool) -> None:
        if reasoning_format not in FORMATS:
            raise unknown("reasoning_format", reasoning_format, FORMATS)
        opened = prompt.rstrip().endswith(OPEN)
        self.state = "answer" if reasoning_format == "none" else "thinking" if opened else "start"
        self.keeps_tags = streaming and reasoning_format == "deepseek-legacy"
        self.held = ""
        self.trims = self.state == "thinking"  # whether leading white space is still to be dropped

    def feed(self, text: str, *, last: bool = False) -> Piece:
        self.held += text
        thought = answer = ""
        if self.state == "start":
            opening = self.held.lstrip()
            if opening.startswith(OPEN):
                self.state, self.held, self.trims = "thinking", opening.removeprefix(OPEN), True
            elif last or not OPEN.startswith(opening):
                self.state = "answer"
        if self.state == "thinking":
            self._trim()
            thought, closed, rest = self.held.partition(CLOSE)
            if closed:
                thought, self.state, self.held, self.trims = thought.rstrip(), "answer", rest, True
            else:
                thought = thought[: len(thought) - (0 if last else undecided_tail(thought, CLOSE))].rstrip()
                self.held = self.held[len(thought) :]
        if self.state == "answer":
            self._trim()
            answer, self.held = self.held, ""
        return Piece(text if self.keeps_tags else answer, thought)

    def _trim(self) -> None:
        if self.trims:
            self.held = self.held.lstrip()
            self.trims = not self.held
