"""Is this text gibberish? The judge sees a text's form and, given a model, how likely it is. Fluent nonsense passes."""

import math
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

from workbench.arguments import public
from workbench.diagnostics.judge.rules import objections
from workbench.diagnostics.judge.scripts import runs, script_shares
from workbench.diagnostics.probes import FLUENT, english
from workbench.display.colours import script_colour
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.model import Model
from workbench.result import Skipped, Verdict, result

FEWEST_TOKENS, MOST_TOKENS, PROMPT_TOKENS = 8, 256, 64
# As a share of the loss of blind guessing. To SmolLM2, real text costs up to 0.54 and shuffled words about 0.65.
# A short text gets the allowance too, spread over its tokens, since the first of them have no context.
LIMIT, ALLOWANCE = 0.6, 1.6
KNOWN_WORDS = 3.0  # bytes a token. To SmolLM2, English has about 4.7, and a language that it does not know 2.2.
CHECK = "how likely the text is"
_competent: WeakKeyDictionary[Model, bool] = WeakKeyDictionary()


def is_competent(model: Model) -> bool:
    """A model that knows one text, or is itself broken, is surprised by everything."""
    if model not in _competent:
        rates = [excerpt.bits_per_byte(model) for excerpt in english(model)]
        _competent[model] = bool(rates) and all(rate < FLUENT for rate in rates)
    return _competent[model]


def objection(text: str, prompt: str, model: Model) -> str | Skipped | None:
    """The objection, None if there is none, or why the model cannot say. Of a long text it reads the end."""
    if not is_competent(model):
        return Skipped(CHECK, f"{model.name} does not predict ordinary English, so its surprise would say nothing.")
    encode, room = model.tokenizer.encode, model.config.context_length // 2
    asked = encode(prompt, add_bos=False) or encode("\n", add_bos=False)
    before = encode("") + asked[-min(PROMPT_TOKENS, room - 2) :]
    ids = encode(text, add_bos=False, special=False)[-min(MOST_TOKENS, room) :]
    if len(ids) < FEWEST_TOKENS:
        return Skipped(CHECK, f"It is shorter than {FEWEST_TOKENS} tokens.")
    loss, guessing = float(model.losses(before + ids, len(before)).mean()), math.log(model.config.vocab_size)
    if loss <= guessing * (LIMIT + ALLOWANCE / len(ids)):
        return None
    if len(model.tokenizer.decode(ids).encode()) < KNOWN_WORDS * len(ids):
        reason = f"{model.name} is surprised, but spells it in small pieces, and may not know its language."
        return Skipped(CHECK, reason)
    return f"the model finds it very unlikely ({loss:.1f} nats a token, where guessing takes {guessing:.1f})"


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
        from workbench.diagnostics.judge.judge import CHECK, objection  # the rest has no need of PyTorch
        from workbench.model import as_model

        model = as_model(model)
        opinions.append(objection(text, prompt, model))
        checked += [] if isinstance(opinions[-1], Skipped) else [CHECK]
        backend = model.backend.name
    reasons = [opinion for opinion in opinions if isinstance(opinion, str)]
    skipped = [] if reasons else [opinion for opinion in opinions if isinstance(opinion, Skipped)]
    return Judgement(text, reasons, script_shares(text), checked=checked, unchecked=skipped, backend=backend)
