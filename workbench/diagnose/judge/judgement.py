"""Is this text gibberish? The judge sees the form of a text and never its sense: fluent nonsense passes."""

from collections.abc import Sequence
from typing import Any

from workbench.arguments import public
from workbench.diagnose.judge.repetition import ASKS_FOR_REPEATS, few_words, loop
from workbench.diagnose.judge.signs import broken_characters, emptiness, script_mix, special_tokens, stray_commas
from workbench.diagnose.scripts import runs, script_shares
from workbench.display.colours import script_colour
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.result import Result, result


@result
class Judgement(Result):
    text: str
    reasons: list[str]
    scripts: dict[str, float]  # each script's share of the letters
    _derived = ("gibberish",)

    @property
    def gibberish(self) -> bool:
        return bool(self.reasons)

    @property
    def summary(self) -> str:
        return f"Gibberish: {'; '.join(self.reasons)}" if self.reasons else "No sign of gibberish"

    def coloured(self) -> list[Span]:
        """The text, with each letter in its script's colour."""
        spans, at = [], 0
        for script, start, end in runs(self.text):
            spans += [Span(self.text[at:start]), Span(self.text[start:end], script_colour(script), note=script)]
            at = end
        return [span for span in [*spans, Span(self.text[at:])] if span.text]

    def plot(self) -> Any:
        from workbench.display.text_plots import script_bars

        return script_bars({"text": self.scripts})

    def _rows(self) -> Sequence[Row]:
        return [{"script": script, "share": share} for script, share in self.scripts.items()]

    def _parts(self) -> Sequence[Part]:
        return [Passage("Text", self.coloured()), Table("Scripts", self._rows())]


@public
def judge(text: str, prompt: str | None = None) -> Judgement:
    """Looks for mixed scripts, repetition, special or broken tokens, and emptiness.

    The prompt tells what was asked for: its scripts, a translation or a repetition are not held against the text.
    """
    prompt = prompt or ""
    repetition = None if ASKS_FOR_REPEATS.search(prompt) else loop(text) or few_words(text)
    reasons = [emptiness(text), script_mix(text, prompt), special_tokens(text), broken_characters(text), repetition]
    reasons.append(stray_commas(text))
    return Judgement(text, [reason for reason in reasons if reason], script_shares(text))
