"""Which back end a model runs on. A card has to earn it, since a wrong kernel would make a wrong diagnosis.

Its self-test compares two things with the CPU. A few tokens go through the whole model, which runs every kernel, but
there bfloat16's rounding adds up from layer to layer, and could hide a small error. So each product is also tried
alone, with a tight limit.

Only the CPU's answers are remembered. The card is asked anew each time, so there is no pass that could go stale.
"""

import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

from workbench.engine.decoder import Decoder
from workbench.engine.memory import room
from workbench.engine.parts import Parts
from workbench.errors import WorkbenchError, is_full
from workbench.kernels.quantized import QuantizedTensor
from workbench.kernels.reference import BATCH, Activation, Backend, Matrix
from workbench.kernels.select import Device, check_room_on_card, make_backend, meaning_of, offers_card

COPIES = 3  # of the weights, at the peak of `blame`: a fault that rewrites them has its own. `doctor` holds 1.5.
TEXT = "The ferry left the harbour at six, and by noon the passengers could see the white cliffs of the island ahead. "
PROMPT, STEPS = BATCH + 4, 4  # tokens: too many for a batch's tiles, and then enough to replay a graph
# Limits on a relative error.
PRODUCT_LIMIT = 0.01  # bfloat16 gives about 0.003, and 8 columns lost of 32,768 give 0.016
GATED_LIMIT = 0.02  # two products and an activation, in which bfloat16 gives up to 0.007
EXACT_LIMIT = 0.01  # of logits in float32. The CPU's own 15 bits give 0.0004 on SmolLM2.
ROUNDED_LIMIT = 0.1  # of logits in bfloat16, which gives up to 0.03 there


class WrongResults(WorkbenchError):
    """The kernels run, and give other numbers than the CPU's."""


class Product(NamedTuple):
    tensors: tuple[QuantizedTensor, ...]  # that one launch multiplies by
    activation: Activation | None = None

    def __str__(self) -> str:
        return " and ".join(f"{tensor.quant.name} {list(tensor.shape)}" for tensor in self.tensors)

    def on(self, ops: Backend, tokens: int) -> Tensor:
        x = torch.randn(PROMPT, self.tensors[0].columns, generator=torch.Generator().manual_seed(0))
        x, matrices = x[:tokens].to(ops.device), [ops.matrix(tensor) for tensor in self.tensors]
        with ops.own_threads():
            if self.activation:
                return ops.gated_linear(x, matrices[0], matrices[1], self.activation).cpu()
            return torch.cat(list(ops.linear(x, *matrices)), 1).cpu()


class Survey(Backend):
    """Multiplies nothing, and notes one product for each set of types and shapes, since each compiles to a kernel."""

    def __init__(self) -> None:
        super().__init__()
        self.products: dict[tuple[str, Activation | None], Product] = {}

    def note(self, x: Tensor, matrices: Sequence[Matrix], activation: Activation | None = None) -> list[Tensor]:
        product = Product(tuple(matrix.tensor for matrix in matrices), activation)
        self.products.setdefault((str(product), activation), product)
        return [torch.zeros(len(x), tensor.rows) for tensor in product.tensors]

    def linear(self, x: Tensor, *matrices: Matrix) -> Sequence[Tensor]:
        return self.note(x, matrices)

    def gated_linear(self, x: Tensor, gate: Matrix, up: Matrix, activation: Activation) -> Tensor:
        return self.note(x, [gate, up], activation)[0]


def require_close(what: str, found: Tensor, expected: Tensor, limit: float, *, typical: bool = False) -> None:
    """Judges the worst row, or the `typical` one: rounding hits a few tokens hard, or sends them to other experts."""
    if not expected.isfinite().all():
        raise WrongResults(f"Nothing can vouch for the card: on the CPU, this file gives no finite numbers in {what}.")
    errors = (found - expected).norm(dim=1) / expected.norm(dim=1).clamp(min=1e-30)
    error = float(errors.median() if typical and errors.isfinite().all() else errors.max())
    if not error <= limit:
        differs = f"differs from the CPU by {error:.1%}, where {limit:.0%} is allowed"
        raise WrongResults(
            f"The card fails its self-test: in {what} it {differs if found.isfinite().all() else 'gives NaN'}."
        )


class SelfTest:
    def __init__(self, parts: Parts) -> None:
        self.parts = parts

    @cached_property
    def ids(self) -> list[int]:
        return self.parts.tokenizer.encode(2 * TEXT)[: min(PROMPT + STEPS, self.parts.config.context_length)]

    @cached_property
    def expected(self) -> tuple[Tensor, dict[Product, Tensor]]:
        """The logits, and each product. `cpu` holds a copy of the weights, and `reference` reads them as it goes."""
        fits = sum(tensor.data.nbytes for tensor in self.parts.tensors.values()) < room()
        ops, survey = make_backend().precise() if fits else Backend(), Survey()
        self.at_once(Decoder(self.parts, survey))
        logits = self.at_once(Decoder(self.parts, ops))
        return logits, {product: product.on(ops, PROMPT) for product in survey.products.values()}

    def at_once(self, decoder: Decoder) -> Tensor:
        return decoder.logits(decoder.extend([(decoder.new_cache(len(self.ids)), self.ids)])[0])

    def phases(self, decoder: Decoder) -> Iterator[tuple[str, slice, Tensor]]:
        """Yields each way of running the tokens, the positions that it covers, and their logits."""
        prompt, cache = max(1, len(self.ids) - STEPS), decoder.new_cache(len(self.ids))
        yield "prefill", slice(prompt), decoder.logits(decoder.extend([(cache, self.ids[:prompt])])[0])
        for phase, caches in ("decoding", [cache.fork()]), ("decoding a batch", [cache.fork(), cache]):
            step = decoder.stepper(*caches)
            for rows in torch.stack([step(*[token] * len(caches)) for token in self.ids[prompt:]]).unbind(1):
                yield phase, slice(prompt, None), rows

    def compare(self, card: Backend) -> None:
        decoders = {"fast": Decoder(self.parts, card), "precise": Decoder(self.parts, card.precise())}
        logits, products = self.expected
        for product, expected in products.items():
            for tokens in 1, BATCH, PROMPT:  # each has its own kernel or tiles
                found, what = product.on(card, tokens), f"the product by {product}, for {tokens} of the tokens,"
                require_close(what, found, expected[:tokens], GATED_LIMIT if product.activation else PRODUCT_LIMIT)
        for mode, decoder in decoders.items():
            exact = decoder.ops.is_precise or decoder.unquantized
            limit, typical = EXACT_LIMIT if exact else ROUNDED_LIMIT, not exact or bool(decoder.config.mixture)
            for phase, rows, found in self.phases(decoder):
                require_close(f"{mode} {phase}", found.cpu(), logits[rows], limit, typical=typical)

    def run(self, card: Backend) -> None:
        """Raises an error that says how the card failed, unless it passes."""
        try:
            self.compare(card)
        except WorkbenchError:
            raise
        except Exception as error:  # of Triton, its C compiler, ptxas or the driver, each of which has its own kinds
            if is_full(error):
                raise WorkbenchError("The model does not fit in the card's free memory.") from None
            cause = f"{type(error).__name__}: {' '.join(str(error).split())[-300:].rstrip('.')}"
            raise WorkbenchError(f"The kernels do not run on this card, so it fails its self-test. {cause}.") from error


def on_the_cpu_instead(reason: WorkbenchError, threads: int | None) -> Backend:
    backend = make_backend(threads=threads)
    warnings.warn(f"Running on {backend.name}, not on the GPU. {reason}", stacklevel=1)
    return backend


def place(test: SelfTest, name: str, device: Device | None = None, threads: int | None = None) -> Backend:
    """Returns the back end of that name, for the model that `test` is of."""
    name = meaning_of(name)
    if name == "auto" and offers_card(device):
        try:
            card = make_backend("triton", device, threads)
            check_room_on_card(card.device, test.parts.tensors.values(), COPIES)
            test.run(card)
        except WorkbenchError as reason:
            return on_the_cpu_instead(reason, threads)
        return card
    backend = make_backend(name, device, threads)
    try:
        if needs_proof(backend):
            test.run(backend)
    except WrongResults as wrong:  # it loads all the same, so that `compare` and `check` can find the kernel
        warnings.warn(f"{wrong} Do not trust its output. Diagnoses and measurements will use the CPU.", stacklevel=1)
    return backend


def needs_proof(backend: Backend) -> bool:
    """A subclass has its own name. It is its author's experiment, and runs as it is."""
    return backend.name == "triton" and backend.on_gpu


def proven(test: SelfTest, backend: Backend) -> Backend:
    """Returns the back end, unless it is a card that fails the test now."""
    try:
        if needs_proof(backend):
            test.run(backend)
    except WorkbenchError as reason:
        return on_the_cpu_instead(reason, backend.threads)
    return backend
