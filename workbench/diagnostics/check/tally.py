"""A server's verdict in the making. Each stage is entered as it ends, so that no lost reply loses a finished one."""

from dataclasses import dataclass, field, replace

from workbench.diagnostics.check.advice import STAGES
from workbench.diagnostics.check.result import Check
from workbench.display.document import Row
from workbench.progress import announce
from workbench.result import Skipped


@dataclass
class Tally:
    checked: Check
    rows: dict[str, Row] = field(default_factory=dict)  # by stage
    skipped: list[Skipped] = field(default_factory=list)

    def end(self, stage: str, outcome: str) -> None:
        if self.rows.get(stage, {}).get("result") != outcome:
            announce(f"{stage}: {outcome}")
        self.rows[stage] = {**self.rows.get(stage, {}), "stage": stage, "result": outcome}

    def take(self, checked: Check) -> None:
        """The verdict on the logits."""
        self.checked = replace(checked, _served=True)
        for row in checked.stages:
            self.end(row["stage"], row["result"])
            self.rows[row["stage"]] = row

    def verdict(self) -> Check:
        stages = [self.rows[stage] for stage in STAGES if stage in self.rows]
        return replace(self.checked, stages=stages, unchecked=[*self.skipped, *self.checked.unchecked])
