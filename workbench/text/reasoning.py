"""Separates a model's thinking from the answer, as the text arrives."""

from __future__ import annotations

from workbench.errors import unknown

ANALYSIS = "<|channel|>analysis<|message|>"
# From what opens the thinking to what closes it.
TAGS = {"<think>": "</think>", "[THINK]": "[/THINK]", "<|channel>thought": "<channel|>", ANALYSIS: "<|end|>"}
# In the harmony format a turn is several messages, and these lead up to the next one or to the answer.
NEXT_MESSAGE, FINAL = "<|start|>assistant", "<|channel|>final<|message|>"
LEGACY_FORMAT = "deepseek-legacy"
FORMATS = ("auto", "none", "deepseek", LEGACY_FORMAT)


class Piece(str):
    """New text of the answer. New text of the thinking is in `reasoning`."""

    reasoning: str

    def __new__(cls, text: str = "", reasoning: str = "") -> Piece:
        piece = super().__new__(cls, text)
        piece.reasoning = reasoning
        return piece


def undecided_tail(text: str, tag: str) -> int:
    """Returns the length of the longest end of the text that could be the start of the tag."""
    return next((size for size in range(len(tag) - 1, 0, -1) if text.endswith(tag[:size])), 0)


class ReasoningSplitter:
    """Thinking opens the output, or the prompt has opened it. White space around it is dropped."""

    def __init__(self, reasoning_format: str, *, prompt: str, streaming: bool) -> None:
        if reasoning_format not in FORMATS:
            raise unknown("reasoning_format", reasoning_format, FORMATS)
        self.closer = next((TAGS[tag] for tag in TAGS if prompt.rstrip().endswith(tag)), "")
        self.state = "answer" if reasoning_format == "none" else "thinking" if self.closer else "start"
        self.keeps_tags = streaming and reasoning_format == LEGACY_FORMAT
        self.held = ""
        self.trims = self.state == "thinking"  # whether leading white space is still to be dropped
        self.between = ""  # what is to part the next thought from the last

    def feed(self, text: str, *, last: bool = False) -> Piece:
        """Returns as much of the answer and of the thinking as can be told apart so far."""
        self.held += text
        thought, answer, before = "", "", None
        while self.state != "answer" and (self.state, self.held) != before:
            before = self.state, self.held
            if self.state == "start":
                self._start(last)
            else:
                thought += self._think(last)
        if self.state == "answer":
            self._trim()
            answer, self.held = self.held, ""
        return Piece(text if self.keeps_tags else answer, thought)

    def _start(self, last: bool) -> None:
        opening, markers = self.held.lstrip(), (*TAGS, NEXT_MESSAGE, FINAL)
        if marker := next((marker for marker in markers if opening.startswith(marker)), None):
            self.held, self.closer, self.trims = opening.removeprefix(marker), TAGS.get(marker, ""), True
            self.state = "thinking" if self.closer else "answer" if marker == FINAL else "start"
        elif last or not any(marker.startswith(opening) for marker in markers):
            self.state = "answer"

    def _think(self, last: bool) -> str:
        self._trim()
        thought, closed, rest = self.held.partition(self.closer)
        if not (closed or last):
            thought = thought[: len(thought) - undecided_tail(thought, self.closer)]
        thought = thought.rstrip()
        self.held = rest if closed else self.held[len(thought) :]
        if thought:
            thought, self.between = self.between + thought, ""
        if closed:
            self.state, self.trims, self.between = "start" if closed == TAGS[ANALYSIS] else "answer", True, "\n"
        return thought

    def _trim(self) -> None:
        if self.trims:
            self.held = self.held.lstrip()
            self.trims = not self.held
