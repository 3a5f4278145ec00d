"""The metric that HumanEval and MBPP ask `evaluate` for. The one on the Hub would be downloaded and run."""

from typing import Any

import datasets
import evaluate  # type: ignore[import-untyped]

from workbench.measure.evaluation.programs import pass_at_k


class CodeEval(evaluate.Metric):
    def _info(self) -> evaluate.MetricInfo:
        return evaluate.MetricInfo(description="pass@k", citation="", features=datasets.Features())

    def compute(self, **arguments: Any) -> tuple[dict[str, float], None]:
        """pass@k by name, and no details of each program."""
        return pass_at_k(**arguments), None
