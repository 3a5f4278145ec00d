"""Runs every check on a file, and reports."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from gguf import TokenType

from workbench.arguments import PathLike, public
from workbench.diagnose.doctor import structure, suspects
from workbench.diagnose.doctor.finding import SEVERITIES, Edit, Finding, some
from workbench.diagnose.doctor.repair import Repair, write_repaired
from workbench.diagnose.doctor.scan import check_values, scan
from workbench.diagnose.doctor.suspects import Suspect
from workbench.diagnose.doctor.tokens import check_tokens
from workbench.diagnose.doctor.trial import Trial, perplexity
from workbench.diagnose.norms import find_norms
from workbench.display.document import Part, Row
from workbench.display.progress import progress
from workbench.engine.model import Model, build
from workbench.errors import WorkbenchError
from workbench.files.config import GEMMAS, read_config, why_not_runnable
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.output import output_path
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.kernels.blocks import DECODABLE
from workbench.kernels.select import make_backend
from workbench.result import Verdict, result
from workbench.text.tokenizer import read_tokenizer

TRIAL_BUDGET = 4e9  # weights times suspects: every norm of a tiny model is tried, and the likeliest 12 of a large one


@result
class Diagnosis(Verdict):
    file: str
    findings: list[Finding]  # the worst first
    perplexity: float | None  # of the probe on the file as it is, if the model could be run
    _file: GGUFFile

    @property
    def _found(self) -> bool:
        return any(finding.severity != "note" for finding in self.findings)

    @property
    def _headline(self) -> str:
        if self.ok:
            return f"No damage found in {self.file}"
        faults = [finding for finding in self.findings if finding.severity != "note"]
        mendable = sum(finding._edit is not None for finding in faults)
        return f"Damage in {self.file}: {some([f.subject for f in faults], 2)} ({mendable} of {len(faults)} repairable)"

    @public
    def repair(self, out_path: PathLike) -> Repair:
        """Writes a new file with every edit that the findings call for. Other tensors are copied byte for byte."""
        return write_repaired(self._file, self.findings, output_path(out_path, self._file.paths, gguf=True))

    def _rows(self) -> Sequence[Row]:
        return [
            {
                "severity": f.severity,
                "subject": f.subject,
                "message": f.message,
                "repair": f._edit and f._edit.description,
            }
            for f in self.findings
        ]

    def _parts(self) -> Sequence[Part]:
        scanned = f"{len(self._file.tensors)} tensors were examined."
        probed = f" The probe's perplexity is {self.perplexity:.4g}." if self.perplexity else ""
        return [*map(str, self.findings), scanned + probed]


def check_description(file: GGUFFile) -> tuple[list[Finding], np.ndarray]:
    """All that the header alone shows, and the ids of the tokens that text never becomes."""
    findings, spare = [*structure.check_overlaps(file), *structure.check_key_types(file)], np.empty(0, int)
    if reason := why_not_runnable(file):
        findings.append(Finding("note", "general.architecture", f"No model was built or run. {reason}"))
    else:
        try:
            config, _ = read_config(file)
            findings += [*structure.check_tensor_list(file, config), *structure.check_settings(file, config)]
        except WorkbenchError as error:
            findings.append(Finding("error", "settings", str(error)))
    try:
        tokenizer, _ = read_tokenizer(file)
        findings += check_tokens(file, tokenizer)
        spare = np.flatnonzero(np.array(tokenizer.vocabulary.types) != TokenType.NORMAL)
    except WorkbenchError as error:
        findings += [] if reason else [Finding("error", "tokenizer", str(error))]
    return findings, spare


def check_tensors(file: GGUFFile, spare: np.ndarray) -> tuple[list[Finding], list[Suspect]]:
    readable = {name: t for name, t in file.tensors.items() if t.quant in DECODABLE and t.data.size}
    findings, wild = list[Finding](), list[tuple[float, Suspect]]()
    for name, tensor in progress(readable.items(), "Reading tensors"):
        found = scan(name, tensor)
        findings += check_values(found, spare)
        wild += suspects.wild_values(found)
    if unread := [name for name in file.tensors if name not in readable]:
        findings.append(Finding("note", some(unread), "Not examined: empty, or of a type that cannot be dequantized."))
    return findings, [suspect for _, suspect in sorted(wild, key=lambda pair: -pair[0])]


def check_by_running(model: Model, wild: list[Suspect]) -> tuple[list[Finding], float | None, bool]:
    """The findings, the probe's perplexity before any change, and whether the probe told anything."""
    trial, norms = Trial(model), find_norms(model.parts.tensors)
    if not trial.passages:
        return [], None, False
    budget = max(12, int(TRIAL_BUDGET / sum(math.prod(tensor.shape) for tensor in model.parts.tensors.values())))
    trial.hear([*suspects.all_norms_shifted(norms, model.config), *suspects.rows_misordered(model.config)])
    trial.hear(suspects.one_norm_shifted(norms)[:budget] + [s for s in wild if s.subject in model.parts.tensors][:4])
    findings = list(trial.findings())
    if any(name not in model.file.tensors for name in model.parts.tensors):  # Q, K and V are fused in the file
        findings = [replace(f, _edit=None) if f.subject.startswith("attn_") else f for f in findings]
    known = trial.known(trial.undone)
    return findings, perplexity(trial.score([], known or trial.passages)), bool(known)


def check_gemma_norms(file: GGUFFile) -> Iterator[Finding]:
    """Where no run can decide, one sign remains: stored without their +1, untrained norms centre on zero."""
    norms = [norm for norm in find_norms(file.tensors) if norm.name.startswith(("blk.", "output_norm."))]
    if file.architecture in GEMMAS and norms and all(abs(norm.values.mean()) < 0.5 for norm in norms):
        suspect = suspects.shifted_norms(norms, -1)
        message = "The weights all centre on zero, so the converter's +1 is probably missing. No run confirmed it."
        yield Finding("warning", suspect.subject, message, Edit(str(suspect.repair), {}, suspect.undo(file.tensors)))


@public
def doctor(source: Source | Model = DEFAULT_SOURCE, *, probe: bool = True) -> Diagnosis:
    """Examines a GGUF for damage. Without `probe` the model is not run, which is faster and finds less."""
    file = source.file if isinstance(source, Model) else open_gguf(source)
    file.check_unchanged()
    findings, spare = check_description(file)
    runnable = not why_not_runnable(file)
    damage, wild = check_tensors(file, spare)
    findings += damage
    before, told = None, False
    if probe and runnable and any(finding.severity == "error" for finding in findings):
        findings.append(Finding("note", "probe", "The model was not run, because of the errors. They may hide others."))
    elif probe and runnable:
        backend = source.backend if isinstance(source, Model) else make_backend()
        found, before, told = check_by_running(build(file, backend), wild)
        findings += found
        if not told:
            message = "The model makes no sense of plain English, as it is or with any known damage undone."
            findings.append(Finding("note", "probe", f"{message} If it should, compare it with its checkpoint."))
    if not told:
        findings += check_gemma_norms(file)
    return Diagnosis(file.name, sorted(findings, key=lambda f: SEVERITIES.index(f.severity)), before, file)
