"""Runs every check on a file, and reports."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from gguf import TokenType

from workbench.arguments import PathLike, as_path, public
from workbench.diagnostics.doctor import header
from workbench.diagnostics.doctor.ablation import Ablation, Patient, framings
from workbench.diagnostics.doctor.foreign import ForeignModel
from workbench.diagnostics.doctor.result import NO_OFFSET, Checkup, Finding
from workbench.diagnostics.doctor.scan import DEAD_ROWS, Scan, check_unused, check_values
from workbench.diagnostics.doctor.suspects import Suspect, nominees, shifted_norms, wild_values
from workbench.diagnostics.inspect import find_norms
from workbench.diagnostics.probes import FLUENT
from workbench.display.document import some
from workbench.errors import Unsupported, WorkbenchError
from workbench.files.config import read_config, why_not_runnable
from workbench.files.container import GGUFFile, open_gguf
from workbench.files.families import FAMILIES
from workbench.files.publishers import adapted
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.files.tensors import beside_the_model
from workbench.kernels.quantized import DECODABLE
from workbench.kernels.reference import Backend
from workbench.kernels.select import meaning_of
from workbench.model import Model, as_model, build
from workbench.progress import progress
from workbench.result import Skipped
from workbench.runners.llama_cpp.build import find_build
from workbench.runners.llama_cpp.llama_cpp import CannotRun, LlamaCpp
from workbench.text.pre_tokenizers import DEFAULT, PRE_TOKENIZERS
from workbench.text.tokenizer import Tokenizer, read_tokenizer

RUN, PRE = "a run of the model", "tokenizer.ggml.pre"
IN_LLAMA_CPP = "To run it in your own llama.cpp: `workbench doctor FILE --llama-cpp DIR`."
RUN_THERE = f"{RUN} in llama.cpp"
OR_THE_PORT = "The fault may also be that llama.cpp's. `workbench compare CHECKPOINT FILE --llama-cpp DIR` shows where."
NOT_NEEDED = "The workbench runs this file itself, so llama.cpp was not used."
NOT_KNOWN = "The workbench does not know this kind of model, so only a run in llama.cpp tests them."
NO_TOKENIZER = "The probe needs a tokenizer that the workbench has. `check` and `compare` use llama.cpp's own."
NOT_RUN = "It was not run, because of the errors. They may hide others."
NOT_PROBED = "The probe was turned off, and only a run shows shifted norms and misplaced weights. Turn it back on."
SEVERITIES = ("error", "warning", "note")


def is_a_model(file: GGUFFile) -> bool:
    """And no adapter, projector or bare vocabulary, which llama.cpp cannot run either."""
    return "token_embd.weight" in file.tensors.keys() | file.opaque.keys()


class Examiner:
    """The checks, in the order in which they are to be made, and what they have come to so far."""

    def __init__(self, file: GGUFFile, llama_cpp: LlamaCpp | None = None) -> None:
        self.file, self.llama_cpp = file, llama_cpp
        self.tokenizer: Tokenizer | None = None
        self.findings = list(header.check_container(file))
        self.checked, self.skipped = list[str](), list[Skipped]()
        self.doubts = list[str]()  # why a sound file might predict poorly when we run it
        self.perplexity: float | None = None
        self.backend: str | None = None
        self.fluent = self.chat = False

    def unsupported(self, subject: str, reason: str, *checks: str) -> None:
        """Only a run finds most damage, so without one there is no pass."""
        if RUN in checks and "--llama-cpp" not in reason and not self.llama_cpp:
            reason = f"{reason} {IN_LLAMA_CPP}"
        self.findings.append(Finding("note", subject, reason))
        self.skipped.append(Skipped(", ".join(checks), reason, essential=RUN in checks))

    def check_settings(self) -> bool:
        """Returns whether there is something to run this kind of model in."""
        if np.any(self.file.metadata.get(f"{self.file.architecture}.pooling_type", 0) != 0):
            self.doubts.append("It is made to embed or rank texts.")
        if self.file.metadata.get(f"{self.file.architecture}.attention.causal") is False:
            self.doubts.append("It sees a whole text at once, and is not made to predict the next token.")
        try:
            config, settings = read_config(self.file)
        except Unsupported as error:
            subject = "general.architecture" if why_not_runnable(self.file) else "settings"
            in_theirs = bool(self.llama_cpp) and is_a_model(self.file)
            reason, left = (NOT_KNOWN, []) if in_theirs else (str(error), [RUN])
            self.unsupported(subject, reason, "the settings", "the list of tensors", *left)
            self.findings += header.check_layers(self.file)
            self.checked.append("the layers against block_count and one another")
            return in_theirs
        except WorkbenchError as error:
            self.findings.append(Finding("error", "settings", str(error)))
            return True
        self.findings += [*header.check_tensor_list(self.file, config), *header.check_settings(self.file, config)]
        self.checked += ["the settings", "the list of tensors"]
        if ignored := [setting.name for setting in settings if setting.origin == "ignored"]:
            self.doubts.append(f"The workbench does not know what {some(ignored)} means.")
            self.unsupported(some(ignored), self.doubts[-1], some(ignored))
        return True

    def check_tokenizer(self) -> np.ndarray:
        """Returns the ids of the tokens that text never becomes."""
        kind, pre = self.file.metadata.get("tokenizer.ggml.model"), self.file.metadata.get(PRE)
        if kind == "gpt2" and isinstance(pre, str) and pre not in PRE_TOKENIZERS:
            # They all split plain English much alike, so the other checks can go on.
            self.doubts.append(f"The workbench lacks the pre-tokenizer {pre!r}, so `load` refuses the file.")
            self.unsupported(PRE, self.doubts[-1], f"the pre-tokenizer {pre}")
            self.file = replace(self.file, metadata=self.file.metadata | {PRE: DEFAULT})
        try:
            tokenizer, _ = read_tokenizer(self.file)
        except WorkbenchError as error:
            if isinstance(error, Unsupported) or why_not_runnable(self.file):
                self.unsupported("tokenizer", str(error), "the tokenizer")
            else:
                self.findings.append(Finding("error", "tokenizer", str(error)))
            return np.empty(0, int)
        self.tokenizer = tokenizer
        self.findings += (found := list(header.check_tokens(self.file, tokenizer)))
        if unrendered := [f for f in found if f.severity == "note" and f.subject == header.TEMPLATE]:
            self.doubts.append("Its chat template takes no plain chat, so the text could not be put in its own turn.")
            self.skipped.append(Skipped("the chat template", unrendered[0].message))
        self.checked.append("the vocabulary" if unrendered else "the vocabulary and the chat template")
        return np.flatnonzero(np.array(tokenizer.vocabulary.types) != TokenType.NORMAL)

    def check_values(self, spare: np.ndarray) -> list[Suspect]:
        """Returns the tensors with values far out, the farthest first."""
        readable = {name: t for name, t in self.file.tensors.items() if t.quant in DECODABLE and t.data.size}
        wild, unused = list[tuple[float, Suspect]](), set(beside_the_model(self.file))
        for name, tensor in progress(readable.items(), "Reading tensors"):
            found = Scan(name, tensor)
            self.findings += check_unused(found) if name in unused else check_values(found, spare)
            wild += wild_values(found)
        self.checked.append(f"the values of {len(readable)} tensors")
        if unread := [name for name in [*self.file.tensors, *self.file.opaque] if name not in readable]:
            reason = f"Empty, or of a type that cannot be dequantized: {some(unread)}."
            self.unsupported(some(unread), reason, f"the values of {len(unread)} of the tensors")
        return [suspect for _, suspect in sorted(wild, key=lambda pair: -pair[0])]

    def check_by_running(self, backend: str | Backend, wild: list[Suspect]) -> None:
        if any(finding.severity == "error" for finding in self.findings):
            self.skipped.append(Skipped(RUN, NOT_RUN, essential=True))
            return
        if not (model := self.runnable(backend)):
            return
        try:
            if not (tests := framings(model)):
                self.unsupported("context_length", "Its context is too short for the probe.", RUN)
                return
            self.probe(model, tests, wild)
            self.checked.append(RUN if self.backend else RUN_THERE)
        except CannotRun as error:
            self.skipped.append(Skipped(RUN_THERE, str(error), essential=True))

    def runnable(self, backend: str | Backend) -> Patient | None:
        """The workbench's own engine knows more kinds of damage, so llama.cpp is for what that cannot vouch for."""
        try:
            if not (self.llama_cpp and self.doubts):
                model = as_model(build(self.file, backend))
                self.backend = model.backend.name
                self.findings += [Finding("note", "llama.cpp", NOT_NEEDED)] if self.llama_cpp else []
                return model
        except Unsupported as error:
            if not self.llama_cpp:
                self.unsupported("model", str(error), RUN)
        if self.llama_cpp and not self.tokenizer:
            self.skipped.append(Skipped(RUN_THERE, NO_TOKENIZER, essential=True))
        return ForeignModel(self.llama_cpp, self.tokenizer) if self.llama_cpp and self.tokenizer else None

    def probe(self, model: Patient, tests: list[Ablation], wild: list[Suspect]) -> None:
        nominate = model.nominees if isinstance(model, ForeignModel) else partial(nominees, model.config, model.tensors)
        for test in tests:
            test.test_all(list(nominate(wild, test.affordable)))
            self.findings += test.findings()
            if known := test.known(test.mended()):
                self.fluent, self.chat, self.perplexity = True, test.chat, test.with_changes().perplexity(known)
                return
        best = min(tests, key=lambda test: test.as_it_is)
        self.chat, self.perplexity = best.chat, best.with_changes().perplexity(best.excerpts)
        self.not_fluent(best.as_it_is)

    def not_fluent(self, rate: float) -> None:
        message = (
            f"The model cannot predict plain text, as it is or with any known damage undone: it takes "
            f"{rate:.3g} bits a byte, where a sound one takes under {FLUENT}."
        )
        if self.doubts:
            reason = " ".join([message, *self.doubts, OR_THE_PORT if self.llama_cpp else IN_LLAMA_CPP])
            self.skipped.append(Skipped("whether it predicts text", reason, essential=True))
            return
        for index, finding in enumerate(self.findings):
            if finding.message.endswith(DEAD_ROWS):
                accusing = finding.message.replace(DEAD_ROWS, "That may be why it predicts no text.")
                self.findings[index] = Finding("warning", finding.subject, accusing)
        advice = "Compare it with its checkpoint." if self.backend else OR_THE_PORT
        self.findings.append(Finding("warning", "probe", f"{message} {advice}"))


def check_norm_offset(file: GGUFFile) -> Iterator[Finding]:
    """Where no run can decide, one sign remains: stored without their +1, untrained norms centre on zero."""
    family = FAMILIES.get(file.architecture)
    norms = [norm for norm in find_norms(file.tensors) if norm.name.startswith(("blk.", "output_norm."))]
    norms = [norm for norm in norms if family and family.offset_of(norm.name)]
    if norms and all(abs(norm.values.mean()) < 0.5 for norm in norms):
        yield Finding("warning", shifted_norms(norms, -1).subject, NO_OFFSET)


@public
def doctor(
    source: Source | Model = DEFAULT_SOURCE, *, probe: bool = True, backend: str = "auto",
    llama_cpp: PathLike | None = None,
) -> Checkup:  # fmt: skip
    """Examines a GGUF for damage. Without `probe` the model is not run, which can find damage but not rule it out.

    `backend` is for a source. A model has its own. `llama_cpp` is your own build, for a file that the workbench cannot
    run.
    """
    chosen = source.backend if isinstance(source, Model) else meaning_of(backend)
    their_build = find_build(as_path(llama_cpp)) if llama_cpp else None
    file = adapted(source.file if isinstance(source, Model) else open_gguf(source))
    file.check_unchanged()
    examiner = Examiner(file, LlamaCpp(file.original or file, their_build) if their_build else None)
    runnable = examiner.check_settings()
    wild = examiner.check_values(examiner.check_tokenizer())
    if runnable and probe:
        examiner.check_by_running(chosen, wild)
    elif runnable:
        examiner.skipped.append(Skipped(RUN, NOT_PROBED, essential=True))
    if not examiner.fluent:
        examiner.findings += check_norm_offset(file)
    findings = sorted(examiner.findings, key=lambda finding: SEVERITIES.index(finding.severity))
    return Checkup(
        file.name, findings, examiner.perplexity, file, examiner.chat,
        checked=examiner.checked, unchecked=examiner.skipped, backend=examiner.backend,
    )  # fmt: skip
