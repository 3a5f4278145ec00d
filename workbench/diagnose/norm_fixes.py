"""The double-adding engine and its two fixes, run on one text. The first release's norms notebook calls it."""

import math
from collections.abc import Sequence

import torch

from workbench.diagnose.probes import familiar
from workbench.display.document import Part, Row, Table
from workbench.engine.model import Model
from workbench.result import Result, result

PLAIN, SUBTRACTING = "plain norm", "subtracts 1 at load, then adds 1"
ENGINES = {
    PLAIN: ("w", ()),
    SUBTRACTING: ("1 + (w - 1)", ("norm_minus_one", "norm_plus_one")),
    "adds 1 again": ("1 + w", ("norm_plus_one",)),
    "subtracts 1, with a plain norm": ("w - 1", ("norm_minus_one",)),
}


@result
class NormFixes(Result):
    perplexity: dict[str, float]  # by engine
    logit_change: dict[str, float]  # the largest difference from the plain norm's logits
    _logit_spread: float

    @property
    def fixes_agree(self) -> bool:
        return self.logit_change[SUBTRACTING] < 0.01 * self._logit_spread

    @property
    def stored_is_right(self) -> bool:
        """Whether the model runs clearly better on the weights as stored than with 1 more or less."""
        others = [value for engine, value in self.perplexity.items() if engine not in (PLAIN, SUBTRACTING)]
        return all(1.1 * self.perplexity[PLAIN] < value for value in others)

    @property
    def summary(self) -> str:
        return (
            f"Perplexity is {self.perplexity[PLAIN]:.4g} with the norm weights as stored, and "
            f"{self.perplexity['adds 1 again']:.4g} if an engine adds 1 again; "
            f"the two fixes' logits differ by {self.logit_change[SUBTRACTING]:.1g}"
        )

    def _rows(self) -> Sequence[Row]:
        return [
            {"engine": engine, "multiplies by": formula, "perplexity": self.perplexity[engine],
             "largest change in a logit": self.logit_change[engine]}
            for engine, (formula, _) in ENGINES.items()
        ]  # fmt: skip

    def _parts(self) -> Sequence[Part]:
        return [Table("Four ways to treat a stored weight w", self._rows())]


def norm_fixes(model: Model, text: str | None = None) -> NormFixes:
    ids = model.tokenizer.encode(text or familiar(model)[0])[: min(64, model.config.context_length)]
    logits = {engine: model.precise().with_fault(*faults).logits(ids) for engine, (_, faults) in ENGINES.items()}
    losses = {engine: torch.nn.functional.cross_entropy(x[:-1], torch.tensor(ids[1:])) for engine, x in logits.items()}
    return NormFixes(
        {engine: math.exp(loss.clamp(max=700)) for engine, loss in losses.items()},
        {engine: float((x - logits[PLAIN]).abs().max()) for engine, x in logits.items()},
        float(logits[PLAIN].std()),
    )
