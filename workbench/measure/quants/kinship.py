"""Whether a file is a quantization of the reference. If it is not, its KL says nothing about quantization."""

from workbench.display.document import some
from workbench.errors import WorkbenchError
from workbench.model import Model
from workbench.numerics.weights import classify, with_scales

SAMPLED_MATRICES, SAMPLED_ROWS = 7, 256  # training changes nearly every matrix, so a few tell


def other_tokenizer(reference: Model, model: Model, text: str) -> str | None:
    ours, theirs = (each.tokenizer.vocabulary.tokens for each in (reference, model))
    if len(ours) != len(theirs):
        return f"it has {len(theirs):,} tokens, not {len(ours):,}"
    if ids := [id for id in range(len(ours)) if ours[id] != theirs[id]]:
        return f"token {ids[0]} is {theirs[ids[0]]!r}, not {ours[ids[0]]!r}"
    if reference.tokenizer.encode("") != model.tokenizer.encode(""):
        return "only one of them begins a text with this BOS token"
    if reference.tokenizer.encode(text, special=False) != model.tokenizer.encode(text, special=False):
        return "it cuts the text into other tokens"
    return None


def other_shape(reference: Model, model: Model) -> str | None:
    for setting in "architecture", "num_layers":
        if (ours := getattr(reference.config, setting)) != (theirs := getattr(model.config, setting)):
            return f"its {setting} is {theirs}, not {ours}"
    for name, tensor in reference.tensors.items():
        if name in model.tensors and (shape := model.tensors[name].shape) != tensor.shape:
            return f"{name} has the shape {list(shape)}, not {list(tensor.shape)}"
    return None


def other_weights(reference: Model, model: Model) -> str | None:
    """A few wrong matrices are damage, for the map to find. If most are, it is a fine-tune or a stranger."""
    if model.file is reference.file:
        return None
    ours, theirs = with_scales(reference.tensors), with_scales(model.tensors)
    names = [name for name, tensor in ours.items() if tensor.shape[1:] and name in theirs]
    names = [names[len(names) * i // SAMPLED_MATRICES] for i in range(SAMPLED_MATRICES)]
    found = [classify(name, ours[name].view(0, SAMPLED_ROWS), theirs[name].view(0, SAMPLED_ROWS)) for name in names]
    wrong = [f"{each.name} ({each.difference})" for each in found if not each.explained]
    if 2 * len(wrong) > len(found):
        return f"rounding does not explain {len(wrong)} of {len(found)} sampled matrices: {some(wrong, 2)}"
    return None


def check_kinship(reference: Model, model: Model, name: str, text: str) -> None:
    advice = "`compare` says how two files differ, and `validate` scores any two."
    if reason := other_shape(reference, model) or other_weights(reference, model):
        raise WorkbenchError(f"{name} is another model than {reference.name}: {reason}. {advice}")
    if reason := other_tokenizer(reference, model, text):
        raise WorkbenchError(f"{name} has another tokenizer than {reference.name}: {reason}. {advice}")
