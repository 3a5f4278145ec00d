"""Makes a baseline from a GGUF or a checkpoint, or opens a saved one."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from gguf import TokenType
from torch import Tensor

from workbench.arguments import as_path
from workbench.diagnostics.check.baseline import About, Baseline, load_baseline
from workbench.diagnostics.check.probes import SHORT, SINGLES
from workbench.diagnostics.check.serving import expectations
from workbench.diagnostics.compare.control import taking_over
from workbench.diagnostics.compare.coverage import original_context
from workbench.diagnostics.compare.opening import is_npz
from workbench.diagnostics.compare.sides import CheckpointSide
from workbench.diagnostics.probes import paragraphs, probe
from workbench.engine.cache import CHUNK
from workbench.errors import WorkbenchError
from workbench.kernels.select import make_backend, meaning_of
from workbench.model import Model, as_model
from workbench.numerics.weights import NOISE, compare_weights
from workbench.runners.checkpoint import checkpoint_ids, open_checkpoint
from workbench.runners.rounding import PRECISIONS, exactly, with_rounding

LONG = 1024  # tokens, or as many as it takes to pass the window and the original context
PAST = 64  # tokens by which the long text passes each of those
LONGEST = 4096 + PAST  # unless more is asked for: Gemma 2's window, which takes minutes on a CPU
SHORTEST = 3  # tokens that a context must hold, to have a prompt and something after it


def long_length(context: int, changes: dict[str, int], asked: int | None) -> tuple[int, str]:
    """Returns the length of the long text, and the `changes` of the model's that lie past it."""
    wanted = max([LONG + PAST, *(at + PAST for at in changes.values() if at + PAST <= LONGEST)])
    if (length := min(asked or wanted, context)) < SHORTEST:
        raise WorkbenchError(f"A check needs a context of at least {SHORTEST} tokens, not {length}.")
    return length, " and ".join(f"{name} of {at:,}" for name, at in changes.items() if at >= length)


def probe_texts(
    encode: Callable[[str], list[int]], columns: int, length: int, window: int | None
) -> dict[str, list[int]]:
    """The single tokens come from all over the vocabulary, up to its last."""
    prose = [probe("story"), probe("code"), probe("facts"), *paragraphs("eng"), *paragraphs("spa"), *paragraphs("rus")]
    long = np.resize(encode("\n".join(prose)), length).tolist()
    singles = [long[0], *np.linspace(0, columns - 1, SINGLES).astype(int).tolist()[1:]]
    short = long[: max(SHORTEST, min(SHORT, window or SHORT))]
    return {**{f"single{index}": [id] for index, id in enumerate(singles)}, "short": short, "long": long}


def of_model(model: Model, context: int | None) -> Baseline:
    config, tokenizer = model.config, model.tokenizer

    def reference(texts: Sequence[list[int]], rounding: str | None) -> Iterator[Tensor]:
        decoder = (with_rounding(model, rounding) if rounding else exactly(model)).decoder
        states = decoder.extend([(decoder.new_cache(len(ids)), ids) for ids in texts])
        return (decoder.logits(rows) for rows in torch.cat(list(states)).split(CHUNK))

    changes = {"the sliding window": config.sliding_window, "the original context": original_context(config.rope)}
    # Past LongRoPE's limit, engines rightly differ in which factors the earlier tokens get.
    room = min(config.context_length, config.rope.long_after or config.context_length)
    length, beyond = long_length(room, {name: at for name, at in changes.items() if at}, context)
    columns = max(id for id, kind in enumerate(tokenizer.vocabulary.types) if kind != TokenType.UNUSED) + 1
    texts = probe_texts(tokenizer.encode, columns, length, config.sliding_window)
    suppressed = [id for id in tokenizer.suppressed_ids if id < columns]
    about = About(model.name, config.vocab_size, columns, suppressed, texts, bool(config.mixture), beyond)
    return Baseline(about, reference=reference, model=model)


def with_serving(baseline: Baseline) -> Baseline:
    """With what a server should make of text, which takes a few more runs."""
    if not baseline.model or baseline.about.serving:
        return baseline
    return replace(baseline, about=replace(baseline.about, serving=expectations(baseline.model)))


def of_checkpoint(model: Any, context: int | None) -> Baseline:
    """Of any architecture that transformers has. Its rounding is simulated at the output of each module."""
    if model.dtype != torch.float32:
        raise WorkbenchError(f"A reference must be in float32, and this model is in {model.dtype}. Give its folder.")

    def reference(texts: Sequence[list[int]], rounding: str | None) -> Iterator[Tensor]:
        generator, precision = torch.Generator().manual_seed(0), PRECISIONS[rounding or "float32"]
        size = precision.overall if rounding == "int8" else precision.at_taps

        def jitter(_: Any, __: Any, x: Any) -> Any:
            floats = isinstance(x, Tensor) and x.is_floating_point()
            return x * (1 + size * torch.randn(x.shape, generator=generator).to(x.device)) if floats else x

        with ExitStack() as hooks, torch.no_grad():
            for module in (each for each in model.modules() if rounding and not list(each.children())):
                hooks.callback(module.register_forward_hook(jitter).remove)
            runs = [model(input_ids=torch.tensor([ids], device=model.device), use_cache=False) for ids in texts]
        return (rows.cpu() for run in runs for rows in run.logits[0].split(CHUNK))

    config = model.config.get_text_config()
    rope, window = getattr(config, "rope_parameters", None) or {}, getattr(config, "sliding_window", None)
    room = getattr(config, "max_position_embeddings", LONGEST)
    room = rope.get("original_max_position_embeddings", room) if rope.get("rope_type") == "longrope" else room
    length, beyond = long_length(room, {"the sliding window": window} if window else {}, context)
    random = np.random.RandomState(0).randint(config.vocab_size, size=length).tolist()  # if it has no tokenizer
    texts = probe_texts(lambda text: checkpoint_ids(model, text) or random, config.vocab_size, length, window)
    experts = any("expert" in name for name, _ in model.named_parameters())
    name = f"{os.path.basename(model.name_or_path) or type(model).__name__} (transformers)"  # noqa: PTH119
    return Baseline(About(name, config.vocab_size, config.vocab_size, [], texts, experts, beyond), reference=reference)


def with_weights_of(model: Model, checkpoint: Any) -> Model:
    """Takes over each of a transformers model's tensors that the file has merely rounded, so that floors stay low."""
    with suppress(WorkbenchError, AttributeError):  # it is of another family, or its modules were replaced
        side = CheckpointSide(checkpoint)
        rounded = [each.name for each in compare_weights(model.tensors, side.tensors) if each.difference == NOISE]
        return replace(model, parts=taking_over(model.parts, side, rounded))
    return model


def open_source(source: Any, engine: Any, context: int | None, backend: str) -> Baseline:
    if isinstance(source, torch.nn.Module):
        return of_checkpoint(source, context)
    if isinstance(source, str | os.PathLike):
        path = as_path(source)
        if str(source).startswith("hf:") or (path / "config.json").exists():
            return of_checkpoint(open_checkpoint(str(path).removeprefix("hf:")), context)
        if path.is_file() and is_npz(path):
            if context:
                raise WorkbenchError("A baseline has the context that it was saved with. Save another for a new one.")
            return load_baseline(path)
    elif not isinstance(source, Model):
        raise WorkbenchError(
            f"Cannot check against a {type(source).__name__}. Give a GGUF, a checkpoint or a baseline."
        )
    # The engine under test often holds most of the card, and a check that passes would run nothing there.
    model = as_model(source, make_backend().name if meaning_of(backend) == "auto" else backend)
    if isinstance(engine, torch.nn.Module) and not model.decoder.unquantized:
        model = with_weights_of(model, engine)
    return of_model(model, context)
