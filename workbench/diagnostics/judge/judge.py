"""Is this text gibberish? The judge sees a text's form and, given a model, how likely it is. Fluent nonsense passes."""

from collections.abc import Sequence
from typing import Any

from workbench.arguments import public
from workbench.diagnostics.judge.rules import objections
from workbench.diagnostics.judge.scripts import runs, script_shares
from workbench.display.colours import script_colour
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.result import Skipped, Verdict, result


@result
class Judgement(Verdict):
    text: str
    reasons: list[str]
    scripts: dict[str, float]  # each script's share of the letters
    _derived = ("gibberish",)

    @property
    def gibberish(self) -> bool:
        return bool(self.reasons)

    @property
    def _found(self) -> bool:
        return self.gibberish

    @property
    def _headline(self) -> str:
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
def judge(text: str, prompt: str | None = None, model: Any = None) -> Judgement:
    """Looks for mixed scripts, salads of tokens, repetition, wrongly printed bytes, and emptiness.

    The prompt tells what was asked for: its scripts, a translation or a repetition are not held against the text.
    `model` is a sound model or a source. With one, a text that it finds very unlikely is gibberish too.
    A text that is too short to judge, and shows none of these, is undecided.
    """
    prompt, checked, backend = prompt or "", ["the text's form"], None
    opinions = objections(text, prompt)
    if model is not None:
        from workbench.diagnostics.judge.likelihood import CHECK, objection  # the rest has no need of PyTorch
        from workbench.model import as_model

        model = as_model(model)
        opinions.append(objection(text, prompt, model))
        checked += [] if isinstance(opinions[-1], Skipped) else [CHECK]
        backend = model.backend.name
    reasons = [opinion for opinion in opinions if isinstance(opinion, str)]
    skipped = [] if reasons else [opinion for opinion in opinions if isinstance(opinion, Skipped)]
    return Judgement(text, reasons, script_shares(text), checked=checked, unchecked=skipped, backend=backend)
