"""What `check` shows."""

import json
from collections.abc import Sequence
from dataclasses import field
from typing import Any

from workbench.arguments import PathLike, public
from workbench.diagnostics.check.advice import code_to_read, what_passed
from workbench.diagnostics.check.baseline import BASELINE, Baseline
from workbench.diagnostics.check.bisection.finding import Bisection
from workbench.diagnostics.check.experiments.disagreement import Disagreement
from workbench.diagnostics.check.experiments.exhibits import exhibits, picture
from workbench.diagnostics.check.experiments.script import SCRIPT
from workbench.diagnostics.check.prober import LOGIT_STAGES
from workbench.diagnostics.check.serving import with_serving
from workbench.display.document import Part, Passage, Row, Span, Table
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import described, faults_named, with_faults
from workbench.output import Kind, atomic, output_path, starts_with
from workbench.result import Advice, Verdict, result

PASSES, FAILS, NOT_CHECKED = "passes", "fails", "not checked"  # how a stage ends
SHOWN_IDS, SHOWN_CHUNKS = 16, 8
SAVE_IT = "For a bug report, --save-script or result.save_script writes a script that shows it without the workbench."
LAUNCH_IT = "To find the very block, let check start the engine itself: --launch, or launch= in Python."
PROBES = Kind("a file of probes", starts_with(rb"(\[\[[][0-9, ]+\]\]\n)+[][0-9, ]*\Z"))


def abridged(given: Any) -> str:
    """Python for an input, with the middle of a long list left out."""
    if not isinstance(given, list):
        return repr(given)
    most = SHOWN_CHUNKS if isinstance(given[0], list) else SHOWN_IDS
    items = list(map(abridged, given))
    if len(items) > most:
        items[most // 2 : -most // 2] = [f"…{len(items) - most} more…"]
    return f"[{', '.join(items)}]"


@result
class Check(Verdict):
    source: str | None
    engine: str
    stage: str | None = None  # the first that fails
    faults: list[str] = field(default_factory=list)  # that explain the error down to the noise
    precision: str | None = None
    stages: Sequence[Row] = ()
    detail: str = ""  # what went wrong
    input: Any = None  # the smallest that shows it: chunks of ids or, for a server, a prompt or requests
    position: int | None = None  # the first that is wrong
    layer: int | None = None  # of the wrong block or the named fault, or else an estimate
    block: str | None = None  # attention (any mixer), feed_forward or outside, if the engine was launched
    bisection: Bisection | None = None  # how that was found
    notes: Sequence[str] = ()
    script: str | None = None  # Python that shows a server's disagreement with itself, without the workbench
    _disagreement: Disagreement | None = None  # if that is what fails
    _tied: bool = False  # the faults are alternatives
    _served: bool = False  # the engine is a server
    _curves: Sequence[tuple[str, Any, Any, Any]] = ()  # for each probe: its stage, positions, errors and tolerances
    _inputs: Sequence[PathLike] = ()  # the source and the answers, if they were given as paths
    _baseline: Baseline | None = field(kw_only=True)

    @property
    def _found(self) -> bool:
        return self.stage is not None

    @property
    def _passed(self) -> list[str]:
        return [row["stage"] for row in self.stages if row["result"] == PASSES]

    @property
    def _headline(self) -> str:
        if not self.stage:
            precision = f", within the rounding of {self.precision}" if self.precision else ""
            return f"Passes {', '.join(self._passed)}{precision}" if self._passed else "No stage was run"
        if self._disagreement:
            return f"Fails at {self.stage}{self._within}: {self._disagreement.experiment.name}"
        where = f" from position {self.position}" if self.position and self.stage != "mask" else ""
        layer = "" if self.layer is None or self.block else f"; the error points to layer {self.layer}"
        cause = (" or " if self._tied else " and ").join(self.faults) or f"no known fault explains it{layer}"
        return f"Fails at {self.stage}{where}{self._within}: {cause}"

    @property
    def _within(self) -> str:
        return f", in {self.bisection.where}" if self.bisection and self.block else ""

    @property
    def _may_find_a_block(self) -> bool:
        launched = self._baseline and self._baseline.launched
        return self.stage in LOGIT_STAGES and not (self.faults or launched)

    def _to_read(self, stage: str) -> str:
        if self.bisection and self.block:
            return f"Read this code: {self.bisection.read}."
        return code_to_read(stage, self._baseline.about.traits if self._baseline else {}, self._served)

    def _advice(self) -> Advice | None:
        if not self.stage:
            return None
        headline = "The server differs from itself" if self._disagreement else f"The engine differs from {self.source}"
        cause = f"{self._headline}. {self.detail}"
        guess = "" if self.layer is None else f", perhaps in layer {self.layer}"
        culprit = f"it fails the {self.stage} stage{self._within or guess}"
        advice = Advice(headline, cause, self._to_read(self.stage), culprit=culprit)
        return with_faults(advice, self.faults, self._tied, f", at the {self.stage} stage")

    @property
    def _reference(self) -> Baseline:
        if not self._baseline:
            raise WorkbenchError("A baseline and its probes are made from a source, and this check had none.")
        return self._baseline

    @public
    def save_script(self, path: PathLike) -> None:
        """Writes `script`, for a bug report."""
        if not self.script:
            raise WorkbenchError("There is no script, since no two answers of a server were found to disagree.")
        with atomic(output_path(path, SCRIPT, self._inputs)) as stream:
            stream.write(self.script.encode())

    @public
    def save_baseline(self, path: PathLike) -> None:
        """Writes what a correct engine answers, whatever this one did. It can be the source of a later check."""
        target = output_path(path, BASELINE, self._inputs)
        with_serving(self._reference).save(target)

    @public
    def save_probes(self, path: PathLike) -> None:
        """Writes the probes for an engine in another language: on each line, a JSON list of chunks of ids."""
        with atomic(output_path(path, PROBES, self._inputs)) as stream:
            stream.writelines(f"{json.dumps(self._reference.chunks(p))}\n".encode() for p in self._reference.probes)

    def plot(self) -> Any:
        from workbench.display.error_plots import errors_by_stage, loads_by_block

        if self.bisection:
            return loads_by_block(self.bisection.loads, self.bisection._layers, self.bisection._index)
        if self._disagreement:
            return picture(self._disagreement)
        return errors_by_stage(self._curves, self.stage)

    def _rows(self) -> Sequence[Row]:
        return self.stages

    def _parts(self) -> Sequence[Part]:
        against = f"{self.source}; errors and tolerances are in logits" if self.source else "itself"
        table = Table(f"{self.engine} against {against}", self.stages)
        if not self.stage:
            return [*self.notes, table]
        smallest = Passage("The smallest input that shows it", [Span(abridged(self.input))])
        return [
            self.detail,
            *(exhibits(self._disagreement) if self._disagreement else [] if self.input is None else [smallest]),
            *map(described, faults_named(self.faults)),
            what_passed(self._passed, self.stage),
            self.bisection.finding if self.bisection else "",
            self._to_read(self.stage),
            *self.notes,
            LAUNCH_IT if self._may_find_a_block else "",
            SAVE_IT if self.script else "",
            table,
            self.bisection.table if self.bisection else "",
        ]
