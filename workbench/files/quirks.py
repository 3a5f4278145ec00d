"""What a quirk of a published file is made of: the tests that find it, and the remedies that mend it."""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from workbench.display.document import some
from workbench.files.container import GGUFFile
from workbench.files.edit import Edit, set_key
from workbench.files.tensors import LAYER_TENSOR
from workbench.kernels.quantized import DECODABLE, QuantizedTensor

# As the file is, llama.cpp refuses it or misreads it; or llama.cpp knows better, and the file misleads other engines.
Harm = Literal["refuses", "misreads", "misleads"]
Test = Callable[[GGUFFile], object]


class Change(NamedTuple):
    subject: str  # as the file calls it
    value: Any  # what the loader takes in its place
    edit: Edit


Remedy = Callable[[GGUFFile], Change | None]  # None for a file that does not need it


class Quirk(NamedTuple):
    architectures: tuple[str, ...]
    remedy: Remedy
    harm: Harm | None
    why: str
    where: tuple[Test, ...] = ()


class Adaptation(NamedTuple):
    quirk: Quirk
    change: Change


def in_full(file: GGUFFile, key: str) -> str:
    return key if key.startswith("tokenizer.") else f"{file.architecture}.{key}"


def value_of(file: GGUFFile, key: str) -> Any:
    return file.metadata.get(in_full(file, key))


def holds(key: str, *values: str | float | None) -> Test:
    """None stands for a key that is absent."""
    return lambda file: not isinstance(value := value_of(file, key), np.ndarray) and value in values


def lacks(*keys: str) -> Test:
    return lambda file: all(value_of(file, key) is None for key in keys)


def has(key: str) -> Test:
    """A key that is 0 is unset."""
    return lambda file: not holds(key, None, 0)(file)


def reaches(key: str, least: float) -> Test:
    return lambda file: isinstance(value := value_of(file, key), int | float) and value >= least


def has_token(text: str) -> Test:
    return lambda file: isinstance(tokens := value_of(file, "tokenizer.ggml.tokens"), list) and text in tokens


def computed(key: str, compute: Callable[[GGUFFile], Any]) -> Remedy:
    """Gives the key the value that is computed, if any is."""

    def remedy(file: GGUFFile) -> Change | None:
        if (value := compute(file)) is None:
            return None
        return Change(in_full(file, key), f"{value}"[:60], set_key(in_full(file, key), value))

    return remedy


def given(key: str, value: str | float) -> Remedy:
    return computed(key, lambda _: value)


def dropped(*keys: str) -> Remedy:
    def remedy(file: GGUFFile) -> Change | None:
        if not (names := [name for key in keys if (name := in_full(file, key)) in file.metadata]):
            return None
        return Change(", ".join(names), None, Edit(f"Removed {', '.join(names)}.", dict.fromkeys(names)))

    return remedy


def moved(key: str, to: str) -> Remedy:
    def remedy(file: GGUFFile) -> Change | None:
        old, new = in_full(file, key), in_full(file, to)
        if not has(key)(file) or new in file.metadata:
            return None
        return Change(old, new, Edit(f"Renamed {old} to {new}.", names={old: new}))

    return remedy


def respelt(architecture: str) -> Remedy:
    def remedy(file: GGUFFile) -> Change:
        old = file.architecture
        names = {key: architecture + key.removeprefix(old) for key in file.metadata if key.startswith(f"{old}.")}
        keys = {"general.architecture": architecture}
        edit = Edit(f"Renamed the architecture {old}, and its keys, to {architecture}.", keys, names=names)
        return Change("general.architecture", architecture, edit)

    return remedy


def renamed(old: str, new: str) -> Remedy:
    """Renames a tensor in every layer. A module's name stands for its .weight and its .bias."""

    def remedy(file: GGUFFile) -> Change | None:
        names = {
            name: f"blk.{match['layer']}.{new}{suffix}"
            for name in file.tensors
            if (match := LAYER_TENSOR.fullmatch(name))
            for suffix in ("", ".weight", ".bias")
            if name == f"blk.{match['layer']}.{old}{suffix}" and not (suffix and new.startswith(f"{old}."))
        }
        if not (names := {name: to for name, to in names.items() if to not in file.tensors}):
            return None
        return Change(some(list(names), 2), new, Edit(f"Renamed {old} to {new} in {len(names)} tensors.", names=names))

    return remedy


def renamed_once(old: str, new: str) -> Remedy:
    """Renames a tensor that is in no layer."""
    change = Change(old, new, Edit(f"Renamed {old} to {new}.", names={old: new}))
    return lambda file: change if old in file.tensors and new not in file.tensors else None


def dealt(fused: str, *parts: str) -> Remedy:
    """Parts a stack of experts whose rows, or whose biases, alternate. The parts are copies."""

    def share(name: str, tensor: QuantizedTensor, index: int) -> QuantizedTensor:
        if name.endswith(".bias"):
            return QuantizedTensor.of(tensor.values()[..., index :: len(parts)])
        shape = (*tensor.shape[:-2], tensor.shape[-2] // len(parts), tensor.columns)
        return QuantizedTensor(tensor.quant, shape, tensor.read()[index :: len(parts)].copy())

    def remedy(file: GGUFFile) -> Change | None:
        stacks = {n: t for n, t in file.tensors.items() if f".{fused}." in n and t.shape[1:] and t.quant in DECODABLE}
        if not stacks:
            return None
        shares = {
            name.replace(fused, part): share(name, tensor, index)
            for name, tensor in stacks.items()
            for index, part in enumerate(parts)
        }
        edit = Edit(f"Parted {fused} into {' and '.join(parts)}.", tensors=dict.fromkeys(stacks) | shares)
        return Change(some(list(stacks), 2), ", ".join(parts), edit)

    return remedy
