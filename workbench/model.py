"""A loaded model, and `load`. The core ends here."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial, reduce
from types import MappingProxyType
from typing import Annotated, Any

import numpy as np
import torch
from more_itertools import consume
from torch import Tensor
from torch.nn.functional import cross_entropy

from workbench.arguments import Count, Threads, Within, public
from workbench.engine.cache import check_fits
from workbench.engine.decoder import Decoder
from workbench.engine.generation import Continuation, Generation, Sampler, Seat, decode_many, decode_one
from workbench.engine.load_report import LoadReport, report_load
from workbench.engine.memory import activation_bytes, check_room
from workbench.engine.parts import Parts
from workbench.engine.placement import SelfTest, place, proven
from workbench.engine.run import Chunks, Logits, run, then_decoded
from workbench.engine.stems import Stems
from workbench.engine.taps import Taps, Trace
from workbench.errors import WorkbenchError
from workbench.faults.catalogue import inject
from workbench.faults.fault import Fault
from workbench.files.config import offering_other_ways, read_config
from workbench.files.container import GGUFFile, naming, open_gguf
from workbench.files.publishers import adapted
from workbench.files.source import DEFAULT_SOURCE, Source
from workbench.files.specs import Config
from workbench.files.tensors import select_tensors
from workbench.kernels.quantized import QuantizedTensor
from workbench.kernels.reference import Backend
from workbench.kernels.select import Device, backend_class, meaning_of
from workbench.progress import progress, working
from workbench.text.chat import template_variables
from workbench.text.reasoning import Piece, ReasoningSplitter
from workbench.text.tokenizer import Messages, Tokenizer, read_tokenizer

Prompt = str | Sequence[int] | Messages
LOGIT_ROWS = 64  # how many positions' logits to hold at once, where they are only a step to something smaller


@dataclass(frozen=True, repr=False, eq=False)
class Model:
    """Made by `load`. No call leaves anything that changes the next one's result, even if it is interrupted."""

    file: GGUFFile
    parts: Parts
    backend: Backend
    load_report: LoadReport
    self_test: SelfTest  # of the file as it is, whatever the faults
    faults: tuple[str, ...] = ()
    decoder: Decoder = field(init=False)
    _spare: list[Seat] = field(init=False, default_factory=list)  # on a card, for the next `generate`

    def __post_init__(self) -> None:
        object.__setattr__(self, "decoder", Decoder(self.parts, self.backend))

    @property
    def config(self) -> Config:
        return self.parts.config

    @property
    def tokenizer(self) -> Tokenizer:
        return self.parts.tokenizer

    @property
    def context_length(self) -> int:
        return self.config.context_length

    @property
    def tensors(self) -> Mapping[str, QuantizedTensor]:
        """The weights by their GGUF names, still quantized."""
        return MappingProxyType(self.parts.tensors)

    @property
    def name(self) -> str:
        return " + ".join([self.file.name, *self.faults])

    @property
    def precision(self) -> str:
        """The coarsest arithmetic in a forward pass, as `compare` names it."""
        ops = self.backend
        unrounded = (self.decoder.unquantized or ops.is_precise) and ops.precision == ops.blocks_only
        return "float32" if unrounded else ops.precision

    def __repr__(self) -> str:
        config = self.config
        return f"Model({self.name!r}: {config.architecture}, {config.num_layers} layers, {self.backend.describe()})"

    @public
    def with_fault(self, *faults: str | Fault) -> Model:
        """Returns a second model with these faults, each a name or a Fault. It shares the tensors that they spare."""
        names = [given if isinstance(given, str) else given.name for given in faults]
        return replace(self, parts=reduce(inject, faults, self.parts), faults=(*self.faults, *names))

    def on(self, backend: str) -> Model:
        """Returns the same model on another back end."""
        if backend == self.backend.name:
            return self
        return replace(self, backend=place(self.self_test, backend, threads=self.backend.threads))

    def precise(self) -> Model:
        """Returns the same model, computed in float32 on its own back end."""
        return self if (backend := self.backend.precise()) is self.backend else replace(self, backend=backend)

    def encode(
        self, prompt: Prompt, chat: bool = False, enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:  # fmt: skip
        """Returns the ids that the model is given for a text, a list of ids, or a list of chat messages."""
        given: Any = prompt
        variables = template_variables(enable_thinking, chat_template_kwargs)
        messages = isinstance(given, list | tuple) and given and all(isinstance(turn, Mapping) for turn in given)
        if messages or ((chat or self.tokenizer.always_chat) and isinstance(given, str)):
            given = self.tokenizer.render_chat(given, **variables)
        elif variables:
            raise WorkbenchError(f"{next(iter(variables))} is a variable of the chat template, so it needs chat.")
        ids = self.tokenizer.encode(given) if isinstance(given, str) else self.tokenizer.checked(given)
        if not ids:
            raise WorkbenchError("The input is empty. The model needs at least one token.")
        check_fits(len(ids), self.config)
        return ids

    def run(
        self, probes: Sequence[Chunks], taps: Taps | None = None, *, stepwise: bool = False, lone_decodes: bool = False
    ) -> Logits:
        """Runs each probe's chunks on a fresh cache. Returns the logits of all their tokens, in order.

        A chunk of one token is decoded, unless it is the first and not `lone_decodes`. With `stepwise`, no chunks are
        joined, so that the back end's kernels for one token run too. `taps` may record a lone probe, or end it early.
        """
        return run(self.decoder, probes, Taps() if taps is None else taps, stepwise, lone_decodes)

    def states(self, text_or_ids: Prompt) -> Tensor:
        """Returns [tokens, hidden_size], after the final norm."""
        return self.run([[self.encode(text_or_ids)]]).states

    @public
    def logits(self, ids: Prompt) -> Tensor:
        """Returns float32 [len(ids), vocab_size], on the CPU."""
        ids = self.encode(ids)
        check_room("The logits", len(ids), 4 * self.config.vocab_size)
        return self.run([[ids]])[:]

    def losses(self, ids: Sequence[int], first: int = 1) -> np.ndarray:
        """Returns the NLL of each token from `first` on, given those before it."""
        states, targets = self.states(ids[:-1])[first - 1 :], torch.tensor(ids[first:], device=self.backend.device)
        chunks = zip(states.split(LOGIT_ROWS), targets.split(LOGIT_ROWS), strict=True)
        return torch.cat([cross_entropy(self.decoder.logits(x), y, reduction="none") for x, y in chunks]).cpu().numpy()

    @public
    def trace(self, text_or_ids: Prompt) -> Trace:
        """Returns the activations at every tap."""
        ids = self.encode(text_or_ids)
        check_room("A trace", len(ids), activation_bytes(self.config) + 4 * self.config.vocab_size)
        taps = dict[str, Tensor]()
        logits = self.record(ids, taps)
        return Trace(ids, taps | {"logits": logits[:]}, self.precision)

    def record(self, ids: list[int], records: MutableMapping[str, Tensor]) -> Logits:
        """Fills in each tap. Where decoding differs from prefill, a trace must show both, so its last third decodes."""
        prompt = len(ids) - (len(ids) // 3 if self.parts.decoding else 0)
        taps = Taps(tokens=len(ids))
        taps.records = records
        return self.run([then_decoded(ids[:prompt], ids[prompt:])], taps)

    def generate(
        self, prompt: Prompt, max_tokens: int = 64, temperature: float = 0.0, chat: bool = False, **options: Any
    ) -> Generation:
        """Continues a prompt. Returns the text, its ids and any thinking.

        The options are top_k, top_p, seed, stop, reasoning_format, enable_thinking and chat_template_kwargs.
        """
        sequence = self.begin(prompt, max_tokens, temperature, chat, **options)
        with working("generate"):
            consume(progress(decode_one(self.decoder, sequence, self._spare), "Token"))
        return sequence.result(self.backend.name)

    def stream(
        self, prompt: Prompt, max_tokens: int = 64, temperature: float = 0.0, chat: bool = False, **options: Any
    ) -> Iterator[Piece]:
        """As `generate`, but yields strings of whole characters as they come, with any thinking in `.reasoning`."""
        sequence = self.begin(prompt, max_tokens, temperature, chat, streaming=True, **options)
        return (piece for piece in decode_one(self.decoder, sequence, self._spare) if piece or piece.reasoning)

    @public
    def generate_many(
        self,
        prompts: Iterable[Prompt],
        max_tokens: int = 64,
        temperature: float = 0.0,
        chat: bool = False,
        **options: Any,
    ) -> list[Generation]:
        """As `generate` for each prompt, but decoded together, and what they all begin with is run once."""
        sequences = list(
            map(partial(self.begin, max_tokens=max_tokens, temperature=temperature, chat=chat, **options), prompts)
        )
        consume(progress(decode_many(Stems(self.decoder), sequences), "Prompt", len(sequences)))
        return [sequence.result(self.backend.name) for sequence in sequences]

    @public
    def begin(
        self, prompt: Prompt, max_tokens: Count, temperature: Annotated[float, Within(0)] = 0.0, chat: bool = False, *,
        top_k: Count | None = None, top_p: Annotated[float, Within(0, 1)] | None = None, seed: int | None = None,
        stop: str | Sequence[str] = (), reasoning_format: str = "auto", enable_thinking: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None, streaming: bool = False,
    ) -> Continuation:  # fmt: skip
        """Prepares one sequence. The three ways of generating have their arguments checked here."""
        ids = self.encode(prompt, chat, enable_thinking, chat_template_kwargs)
        sampler = Sampler(temperature, top_k, top_p, seed, self.backend.device, self.parts.penalty)
        ending = self.tokenizer.decode(ids[-16:], special=True)
        splitter = ReasoningSplitter(reasoning_format, prompt=ending, streaming=streaming)
        stops = [stop] if isinstance(stop, str) else stop
        return Continuation(self.tokenizer, ids, max_tokens, self.config.context_length, sampler, splitter, stops)


def build(
    file: GGUFFile, backend: str | Backend = "auto", device: Device | None = None, threads: int | None = None
) -> Model:
    file = adapted(file)
    with naming(file.paths[0]), offering_other_ways(file):
        config, settings = read_config(file)
        used, unused = select_tensors(file, config)
        tokenizer, more_settings = read_tokenizer(file)
    spare = {name: file.tensors[name] for name in unused if name in file.tensors}
    test = SelfTest(parts := Parts(config, used, tokenizer, unused=spare))
    chosen = backend if isinstance(backend, Backend) else place(test, backend, device, threads)
    return Model(file, parts, chosen, report_load(chosen, used, unused, settings + more_settings), test)


@public
def load(
    source: Source = DEFAULT_SOURCE,
    backend: str | Backend = "auto",
    *,
    device: str | int | torch.device | None = None,
    threads: Threads | None = None,
) -> Model:
    """Opens a GGUF as a model. `backend` is "auto", "reference", "cpu", "triton" or an instance of a Backend."""
    if isinstance(backend, Backend) and (device is not None or threads):
        raise WorkbenchError(f"The back end {backend.name} has its own device and threads. Give them to its class.")
    if isinstance(backend, str) and (name := meaning_of(backend)) != "auto":
        backend_class(name)  # one that cannot be had is refused before any download
    model = build(open_gguf(source), backend, device, threads)
    if ignored := [setting.name for setting in model.load_report.settings if setting.origin == "ignored"]:
        warnings.warn(f"{model.name} has keys that the workbench ignores: {', '.join(ignored)}.", stacklevel=3)
    return model


def as_model(model: Model | Source, backend: str = "auto", threads: int | None = None) -> Model:
    """Returns the model for a diagnosis or a measurement to rely on: never on a card that fails its self-test.

    `backend` and `threads` are for a source. A model has its own.
    """
    model = model if isinstance(model, Model) else load(model, backend, threads=threads)
    return model if (ops := proven(model.self_test, model.backend)) is model.backend else replace(model, backend=ops)
