"""A checkpoint of any architecture, run by transformers."""

import importlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from workbench.arguments import as_path
from workbench.engine.cache import CHUNK
from workbench.engine.run import Chunks
from workbench.errors import Unsupported, WorkbenchError
from workbench.kernels.quantized import QuantizedTensor
from workbench.runners.conversion import conversion_of
from workbench.runners.pretrained import open_checkpoint
from workbench.runners.rounding import jitter_of
from workbench.runners.runner import WINDOW, Can, Options, Settings, path_of
from workbench.runners.spelling import Spellings, spellings_of
from workbench.runners.tapping import Tapping
from workbench.runners.torch_module import Hooks, TorchModule
from workbench.text.vocabulary import utf8

CACHE_FIELDS = ("cache", "past_key_values")  # transformers has called it both
TRACE_WIDTHS = 13  # a layer's taps take about so many times the hidden size
# Appended to a tokenizer.model, this sets add_dummy_prefix and clears remove_extra_whitespaces, as llama.cpp does.
SPACED = b"\x1a\x04\x18\x01\x20\x00"


def is_unchanged(given: tuple[Any, ...], out: Any) -> bool:
    return isinstance(out, Tensor) and any(isinstance(x, Tensor) and torch.equal(x, out) for x in given[:1])


class Checkpoint(TorchModule):
    takes = "a checkpoint: its folder, hf:owner/repo, or a model of transformers"
    can = TorchModule.can | Can.TOKENIZE | Can.LOGITS | Can.SIMULATE
    vocab_size: int

    def __init__(self, given: Any, options: Options) -> None:
        loaded = isinstance(given, torch.nn.Module)
        model = given if loaded else open_checkpoint(str(as_path(given)).removeprefix("hf:"))
        super().__init__(model, options)
        self.name = f"{Path(model.name_or_path).name or type(model).__name__} (transformers)"
        config = model.config.get_text_config()
        self.config, self.vocab_size = config.to_dict(), config.vocab_size
        self.context = getattr(config, "max_position_embeddings", None)
        if (rope := getattr(config, "rope_parameters", None) or {}).get("rope_type") == "longrope":
            self.context = rope.get("original_max_position_embeddings", self.context)
        self.changes = {WINDOW: window} if isinstance(window := getattr(config, "sliding_window", None), int) else {}
        self.penalty = getattr(getattr(model, "generation_config", None), "repetition_penalty", None) or 1.0
        self.conversion = conversion_of(model)
        self.width = getattr(config, "hidden_size", 0)
        self.bytes_per_token = 4 * (len(self.layers) * TRACE_WIDTHS * self.width + config.vocab_size)

    @staticmethod
    def recognizes(given: Any) -> bool:
        if isinstance(given, torch.nn.Module):
            return hasattr(given, "get_decoder") and hasattr(given, "config")
        path = path_of(given)
        return (path / "config.json").exists() if path else isinstance(given, str) and given.startswith("hf:")

    @cached_property
    def weights(self) -> Mapping[str, QuantizedTensor]:
        return self.conversion.tensors() if self.conversion else {}

    @property
    def settings(self) -> Settings:
        return dict(self.conversion.settings()) if self.conversion else {("hidden_size", None): self.width}

    @cached_property
    def tokenizer(self) -> Any:
        with suppress(OSError, ValueError, ImportError):
            auto = importlib.import_module("transformers").AutoTokenizer
            tokenizer = auto.from_pretrained(self.module.name_or_path, trust_remote_code=False)
            # With no tokenizer files, transformers makes an empty tokenizer from the config.
            return tokenizer if 2 * len(tokenizer) > self.vocab_size else None
        return None

    def by_sentencepiece(self, texts: Sequence[str], appended: bytes = b"") -> list[list[int]] | None:
        """Runs a lone tokenizer.model itself, since transformers' translation of one does not always give its ids."""
        folder, settings = Path(self.module.name_or_path), Path(self.module.name_or_path, "tokenizer_config.json")
        if (folder / "tokenizer.json").exists():
            return None
        try:
            message = (folder / "tokenizer.model").read_bytes() + appended
            pieces = importlib.import_module("sentencepiece").SentencePieceProcessor(model_proto=message)
            config = json.loads(settings.read_bytes()) if settings.exists() else {}
        except (OSError, RuntimeError, ValueError, ImportError):
            return None
        plain = pieces.encode(list(texts), add_bos=config.get("add_bos_token", True) and pieces.bos_id() >= 0)
        added = self.tokenizer.get_added_vocab() if self.tokenizer else ()
        special = [token for token in added if token.strip()]  # which sentencepiece would spell out
        return [
            self.tokenizer.encode(text, verbose=False) if any(token in text for token in special) else ids
            for text, ids in zip(texts, plain, strict=True)
        ]

    def tokenize(self, texts: Sequence[str]) -> list[list[int]]:
        if not (ids := self.by_sentencepiece(texts)) and not self.tokenizer:
            raise Unsupported(f"{self.name} has no tokenizer.")
        return ids or [self.tokenizer.encode(text, verbose=False) for text in texts]

    def spell(self) -> Spellings:
        texts = self.tokenizer.batch_decode([[id] for id in range(len(self.tokenizer))]) if self.tokenizer else ()
        return spellings_of(map(utf8, texts))

    def conventions(self, texts: Sequence[str]) -> Mapping[str, list[list[int]]]:
        return {"BOS": self.tokenize(texts), "leading space": self.by_sentencepiece(texts, SPACED) or []}

    def call(self, ids: Tensor) -> Any:
        return self.module(input_ids=ids, use_cache=False)

    def place(self, hooks: Hooks) -> None:
        if not self.conversion:
            return super().place(hooks)
        for index, layer in enumerate(self.layers):
            Tapping(self.conversion).record_layer(hooks, f"blk.{index}.", layer)
        hooks.record("output_norm", self.conversion.last_norm)

    @torch.no_grad()
    def logits(self, chunks: Chunks) -> Tensor:
        cache, logits = dict[str, Any](), []
        for chunk in chunks:
            output = self.module(input_ids=torch.tensor([chunk], device=self.module.device), use_cache=True, **cache)
            cache = {name: value for name, value in output.items() if name in CACHE_FIELDS}
            logits.append(output.logits[0])
        return torch.cat(logits).float().cpu()

    def simulate(self, texts: Sequence[list[int]], precision: str | None) -> Iterator[Tensor]:
        """Rounding is simulated at each module's output. Texts of one length share a reading of the weights."""
        if self.precision != "float32":
            raise WorkbenchError(f"A reference must be in float32, and this is in {self.precision}. Give its folder.")
        with Hooks() as hooks:
            jitter = jitter_of(precision or "float32")
            for module in self.module.modules() if precision else ():
                if not list(module.children()):
                    hooks.watch(module, lambda *call: jitter(call[-1]))
            for layer in self.layers if precision else ():  # the residual stream, if anything was added to it
                hooks.watch(layer, lambda _, given, __, out: out if is_unchanged(given, out) else jitter(out))
            batches = [self.forward(*alike).cpu() for _, alike in itertools.groupby(texts, len)]
        return (rows for logits in itertools.chain(*batches) for rows in logits.split(CHUNK))
