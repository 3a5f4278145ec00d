"""Choosing the next token, on the device that holds the logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from workbench.engine.parts import Penalty


def greedy(logits: Tensor) -> int:
    return int(logits.numpy().argmax() if logits.is_cpu else logits.argmax())  # NumPy's is ten times as fast


class Sampler:
    def __init__(
        self, temperature: float, top_k: int | None, top_p: float | None, seed: int | None, device: torch.device,
        penalty: Penalty | None = None,
    ) -> None:  # fmt: skip
        self.temperature, self.top_k, self.top_p, self.penalty = temperature, top_k, top_p, penalty
        self.generator = torch.Generator(device)
        self.generator.manual_seed(self.generator.seed() if seed is None else seed % 2**64)

    def __call__(self, logits: Tensor, prompt: Sequence[int] = (), output: Sequence[int] = ()) -> int:
        if self.penalty:
            logits = self.penalty(logits, prompt, output)
        if self.temperature == 0:
            return greedy(logits)
        logits = logits.nan_to_num()  # a broken model must still print something to be diagnosed by
        scores = (logits - logits.max()) / max(self.temperature, 1e-30)
        nucleus = self.top_p is not None and self.top_p < 1
        if not (self.top_k or nucleus):
            return self._draw(scores.softmax(-1))
        scores, tokens = scores.topk(min(self.top_k or len(scores), len(scores)))
        probs = scores.softmax(-1)
        if nucleus:
            probs[1:].masked_fill_(probs.cumsum(-1)[:-1] >= (self.top_p or 0), 0)
        return int(tokens[self._draw(probs)])

    def _draw(self, probs: Tensor) -> int:
        return int(torch.multinomial(probs, 1, generator=self.generator))
