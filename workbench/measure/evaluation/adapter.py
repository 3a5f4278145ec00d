"""A model as the harness sees it. `lm_eval.simple_evaluate(model=Adapter(model), ...)` works too."""

import warnings
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs
from more_itertools import consume

from workbench.engine.generation import Generation, decode_many
from workbench.engine.stems import Stems
from workbench.errors import WorkbenchError
from workbench.measure.evaluation.prefixes import Ids, Likelihood, likelihoods
from workbench.model import Model
from workbench.text.chat import template_variables


class Adapter(LM):
    def __init__(
        self, model: Model, max_tokens: int | None = None, enable_thinking: bool | None = None, chat: bool = False
    ) -> None:
        """`max_tokens` caps each task's own limit on new tokens."""
        super().__init__()
        self.model, self.max_tokens, self.variables = model, max_tokens, template_variables(enable_thinking)
        self.tokenizer, self.context, self.stems = model.tokenizer, model.config.context_length, Stems(model.decoder)
        self.chat, self.prompting = chat, {"apply_chat_template": chat, "fewshot_as_multiturn": chat}  # for the harness

    @property
    def tokenizer_name(self) -> str:
        return self.model.name

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.tokenizer.chat_template if chat_template else None

    def apply_chat_template(self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        try:
            text = self.tokenizer.render_chat(chat_history, add_generation_prompt, **self.variables)
        except WorkbenchError:  # Gemma 2's template refuses a system turn, and the harness's own models then drop it
            turns = [turn for turn in chat_history if turn["role"] != "system"]
            text = self.tokenizer.render_chat(turns, add_generation_prompt, **self.variables)
        if add_generation_prompt:
            return text
        # The model is to continue the last turn, so the marker that closes it goes. A template may have trimmed it.
        opening = chat_history[-1]["content"]
        before, found, _ = text.rpartition(opening if opening in text else opening.strip())
        return before + found or text

    def _start(self) -> list[int]:
        """What stands before a text that has no context."""
        first = self.tokenizer.eos_id if self.tokenizer.bos_id is None else self.tokenizer.bos_id
        return self.tokenizer.encode("") or [first or 0]

    def _fit(self, ids: Sequence[int], room: int) -> Ids:
        """Drops the oldest tokens, as the harness does, but keeps the BOS, without which a Gemma is lost."""
        if len(ids) <= room:
            return tuple(ids)
        warnings.warn(f"Some prompts lost their start, to fit a context of {self.context:,} tokens.", stacklevel=1)
        bos = self.tokenizer.encode("")[: room - 1]
        return (*bos, *ids[len(bos) - room :])

    def _pair(self, context: str, ending: str) -> tuple[Ids, Ids]:
        """The two are tokenized as one text, and white space between them goes with the ending."""
        whole, head = self.tokenizer.encode(context + ending), self.tokenizer.encode(context.rstrip())
        tail = tuple(whole[len(head) :])
        if len(tail) > self.context:
            raise WorkbenchError(f"An answer of {len(tail):,} tokens does not fit a context of {self.context:,}.")
        return self._fit(head or self._start(), self.context + 1 - max(len(tail), 1)), tail

    def loglikelihood(self, requests: Sequence[Instance]) -> list[Likelihood]:
        return likelihoods(self.stems, [self._pair(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        return [self._roll(*request.args) for request in requests]

    def _roll(self, text: str) -> float:
        """Every token of a text is scored once, in windows that are as full as they can be."""
        ids, total = self._start() + self.tokenizer.encode(text, add_bos=False), 0.0
        for first in range(1, len(ids), self.context):
            end = min(first + self.context, len(ids))
            start = max(0, end - 1 - self.context)
            total -= float(self.model.losses(ids[start:end], first - start).sum())
        return total

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        sequences, repeats = [], Counter[str]()
        for prompt, given in (request.args for request in requests):
            asked: Any = normalize_gen_kwargs(given)
            max_tokens = min(asked["max_gen_toks"], self.max_tokens or asked["max_gen_toks"])
            repeats[prompt] += 1
            seed = zlib.crc32(prompt.encode(errors="replace"), repeats[prompt])  # the same in any shard or rerun
            sampling = {name: asked[name] for name in ("temperature", "top_k", "top_p") if name in asked}
            options = {"max_tokens": max_tokens, "stop": asked["until"], "seed": seed, **sampling}
            ids: Sequence[int] = self.tokenizer.encode(prompt) or self._start()
            ids = self._fit(ids, max(self.context - max_tokens, self.context // 2))
            sequences.append(self.model.begin(ids, **options))
        consume(decode_many(self.stems, sequences))
        return [self._answer(sequence.result(self.model.backend.name)) for sequence in sequences]

    def _answer(self, generation: Generation) -> str:
        """Without control tokens, which the harness's own models do not show to a scorer."""
        text, vocabulary = generation.text, self.tokenizer.vocabulary
        for id in filter(vocabulary.is_control, dict.fromkeys(generation.ids)):
            text = text.replace(self.tokenizer.decode([id], special=True), "")
        return text
