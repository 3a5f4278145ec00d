"""A text framed as the model's own answer. Some instruct models, such as Gemma 4's, can predict no other."""

import math

from workbench.errors import WorkbenchError
from workbench.text.tokenizer import Tokenizer

REQUEST = "Write a text."
ANSWER = "@answer@"  # marks where the template puts the assistant's words
DATE = "2025-01-01"  # for a template that prints today's, or a figure would change overnight
# Perplexities that others report for Gemma 4's instruct models are 600 to 1,000 times as high on raw prose as in a
# turn. Where a model reads both, they are within a factor of 2.
FAR_HIGHER = 4
GUESSING_SHARE = 0.6  # of the loss of blind guessing; a model that predicts a text stays under it


def turn_opening(tokenizer: Tokenizer, request: str = REQUEST) -> str:
    """What precedes the assistant's words in a finished turn.

    The prompt for generation will not do: it ends inside Qwen3.5's <think>, and before gpt-oss names its channel.
    """
    turns = [{"role": "user", "content": request}, {"role": "assistant", "content": ANSWER}]
    chat = tokenizer.render_chat(turns, add_generation_prompt=False, enable_thinking=False, fixed_date=DATE)
    if not (opening := chat.rpartition(ANSWER)[0]):
        raise WorkbenchError("This file's chat template writes no turn for the assistant. Try it without chat.")
    return opening


def has_turn(tokenizer: Tokenizer) -> bool:
    try:
        turn_opening(tokenizer)
    except WorkbenchError:
        return False
    return True


def only_in_turn(raw: float, framed: float, vocab_size: int) -> bool:
    """Whether a model with these mean losses on one text predicts it in its own turn, and far worse outside."""
    return framed < GUESSING_SHARE * math.log(vocab_size) and raw - framed > math.log(FAR_HIGHER)
