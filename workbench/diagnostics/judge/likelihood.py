"""A sound model's opinion of a text, which catches many a text of real words in no order."""

import math
from weakref import WeakKeyDictionary

from workbench.diagnostics.probes import FLUENT, english
from workbench.model import Model
from workbench.result import Skipped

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
        rates = [excerpt.bits_per_byte(excerpt.losses(model), model.tokenizer) for excerpt in english(model)]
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
