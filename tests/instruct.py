"""A tiny model that, like Gemma 4's instruct models, predicts text in its own turn and nowhere else."""

import random

import checkpoints
import torch
from support import edited

import workbench as wb
from workbench.diagnostics.probes import probe
from workbench.kernels.quantized import Quant

TEXT = "\n".join(probe(name) for name in ("story", "facts"))
# As in Qwen3.5's, the prompt for generation ends inside the thinking, and a finished turn closes that.
TEMPLATE = (
    "{{ bos_token }}{% for turn in messages %}<start_of_turn>{{ turn.role }}\n"
    "{{ '<think></think>' if turn.role == 'assistant' }}{{ turn.content }}<end_of_turn>{% endfor %}"
    "{{ '<start_of_turn>assistant\n<think>' if add_generation_prompt }}"
)
REQUESTS = ["Write a text.", "Tell me a short story.", "Explain the water cycle."]
LENGTH, STEPS = 144, 120


def write_instruct(path):
    """Outside its turn, all that it expects is the end of one."""
    tokenizer, model, draw = wb.load_tokenizer(), checkpoints.random_model("qwen2"), random.Random(0)
    text, (stop,) = (tokenizer.encode(each, add_bos=False) for each in (TEXT, "<end_of_turn>"))
    starts = [0, len(tokenizer.encode(probe("story") + "\n", add_bos=False))]
    optimizer = torch.optim.Adam(model.parameters(), 6e-3)

    def example(in_turn, start):
        asked = f"<start_of_turn>user\n{draw.choice(REQUESTS)}<end_of_turn><start_of_turn>assistant\n<think></think>"
        opening = tokenizer.encode(asked if in_turn else "")
        ids = (opening + text[start:] + text)[:LENGTH]
        return ids, [-100] * len(opening) + (ids if in_turn else [stop] * LENGTH)[len(opening) :]

    for _ in range(STEPS):
        rows = [example(in_turn, at) for in_turn in (True, False) for at in (*starts, draw.randrange(len(text)))]
        ids, labels = map(torch.tensor, zip(*rows, strict=True))
        model(ids, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    plain = checkpoints.write(path.with_suffix(".plain"), "qwen2", model, Quant.Q8_0)
    return edited(path, plain, {"tokenizer.chat_template": TEMPLATE, "tokenizer.ggml.eot_token_id": stop})
