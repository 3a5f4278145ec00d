"""`compare`: runs two runners on the same tokens, and says where they first diverge."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from workbench.arguments import public
from workbench.diagnostics.compare.graph.compare import compare_graphs, shows_less
from workbench.diagnostics.compare.result import Comparison
from workbench.diagnostics.compare.taps import compare_taps
from workbench.diagnostics.probes import probe
from workbench.errors import Unsupported, WorkbenchError
from workbench.model import Prompt
from workbench.numerics.tokens import TokenDifference, diff_tokens
from workbench.output import same_file
from workbench.result import Skipped
from workbench.runners.opening import open_runner
from workbench.runners.rounding import check_precision
from workbench.runners.runner import Can, Runner

SHORT_TEXT = 43  # tokens: enough to tell features apart, and for BLAS and the kernels for long prompts to be used
AWKWARD = "It's 1234567.89,  isn't it?\n\n\tnaïve Привет 你好 🙂   x+=f(y);\n"
RUN_IT_YOURSELF = "To compare it as your own llama.cpp runs it, give --llama-cpp DIR, or wb.llama_cpp(gguf, build=DIR)."


@public
def compare(a: Any, b: Any, text: Prompt | None = None, *, precision: str | None = None) -> Comparison:
    """Runs both on one text, or on token ids, and finds the first tap where they differ beyond rounding.

    Each is a model, a GGUF source, a transformers model or its folder or "hf:owner/repo", any PyTorch module with a
    list of layers, or activations under the tap names: a mapping, or an .npz or .safetensors file. It may also be
    `llama_cpp(gguf, build)`, or a log or logits that llama.cpp's tools wrote. `precision` says how whatever was saved
    had been computed.
    """
    if isinstance(text, str) and os.path.isfile(text):  # noqa: PTH113 (Path.is_file raises on a long name)
        raise WorkbenchError(f"The text {text!r} is the name of a file. Give its contents, or use --text-file.")
    a, b = open_both(a, b, precision)
    by_content = needs_pairing_by_content(a, b) or needs_pairing_by_content(b, a)
    ids = choose_ids(sorted((a, b), key=shows_less, reverse=True), text, short=by_content)
    check_same_model(a, b, ids)
    comparison = compare_graphs(a, b, ids) if by_content else compare_taps(a, b, ids)

    texts = [text] if isinstance(text, str) else []
    tokens = diff_tokens(a, b, texts if a.ids or b.ids else [*texts, probe("rights"), probe("code"), AWKWARD])
    unchecked = [*a.skipped, *b.skipped, *comparison.unchecked, *([] if comparison._found else out_of_reach(a, b, ids))]
    return replace(
        comparison,
        tokenizers=tokens if isinstance(tokens, TokenDifference) else None,
        notes=[*comparison.notes, *a.notes, *b.notes],
        _one_file=bool(a.file and b.file and same_file(a.file.paths[0], b.file.paths[0])),
        checked=[*comparison.checked, *([] if isinstance(tokens, Skipped) else ["the token ids"])],
        unchecked=list(dict.fromkeys([*unchecked, tokens] if isinstance(tokens, Skipped) else unchecked)),
    )


def open_both(a: Any, b: Any, precision: str | None) -> tuple[Runner, Runner]:
    check_precision(precision)
    try:
        a, b = (open_runner(given, Can.TRACE | Can.GRAPH) for given in (a, b))
    except Unsupported as error:
        raise Unsupported(f"{error} {RUN_IT_YOURSELF}") from None
    for runner, other in (a, b), (b, a):
        runner.beside(other)
        if Can.LIVE not in runner.can or not runner.precision:
            runner.precision = precision or runner.precision
        check_precision(runner.precision)
    return a, b


def needs_pairing_by_content(runner: Runner, other: Runner) -> bool:
    """A graph's nodes have no tap names. Only its logits need none."""
    only_logits = other.can == Can.TRACE and list(other.trace([])) == ["logits"]
    return Can.GRAPH in runner.can and not (only_logits and Can.TRACE in runner.can)


def default_text(runners: Sequence[Runner]) -> str:
    """Returns prose and code, or as much of them as the models' contexts hold."""
    text = f"{probe('rights')}\n{probe('code')}"
    for model in (runner.model for runner in runners if runner.model):
        while text[1:] and len(model.tokenizer.encode(text)) > model.config.context_length:
            text = text[: len(text) * 9 // 10]
    return text


def choose_ids(runners: Sequence[Runner], text: Prompt | None, short: bool) -> list[int]:
    """Returns the ids that were saved, or else those given, or else the first tokenizer's for the text."""
    saved = [runner for runner in runners if Can.LIVE not in runner.can]
    listed = next((runner for runner in saved if runner.ids), None)
    if text is not None and not isinstance(text, str):
        model = next((runner.model for runner in runners if runner.model), None)
        ids: Any = model.encode(text) if model else text
        if not (ids and all(isinstance(id, int) and id >= 0 for id in ids)):
            raise WorkbenchError("Token ids must be a list of whole numbers, 0 or more.")
        if listed and listed.ids != ids:
            raise WorkbenchError(f"{listed.name} was run on other ids than those given. Leave them out.")
        return ids
    if listed or saved[1:]:
        return listed.ids if listed and listed.ids else []
    if saved and text is None:
        raise WorkbenchError(
            f"{saved[0].name} does not list its token ids, as a trace does in an array named ids. Give the text that "
            "was run, or its ids."
        )
    errors = []
    for runner in runners:
        try:
            if text is None:
                return runner.tokenize([default_text(runners)])[0][: SHORT_TEXT if short else None]
            return choose_ids(runners, runner.tokenize([text])[0], short)
        except WorkbenchError as error:  # a port's tokenizer may be the part that is still to come
            errors.append(str(error))
    if text is None:
        return list(range(SHORT_TEXT))
    raise WorkbenchError(f"{' '.join(dict.fromkeys(errors))} Give another text, or token ids in its place.")


def check_same_model(a: Runner, b: Runner, ids: list[int]) -> None:
    """Any other setting may be a conversion's mistake, which is for the comparison to find."""
    settings = a.settings, b.settings
    for name, layer in ("hidden_size", None), ("intermediate_size", 0):
        ours, theirs = (each.get((name, layer)) for each in settings)
        if ours and theirs and ours != theirs:
            raise WorkbenchError(
                f"{a.name} and {b.name} are different models: {name} is {ours:,} in one and {theirs:,} in the other. "
                "Both must be the same model. `validate` scores any two."
            )
    for runner in a, b:
        if runner.vocab_size and ids and max(ids) >= runner.vocab_size:
            raise WorkbenchError(
                f"{runner.name} has {runner.vocab_size:,} tokens, and so no id {max(ids)}. Are they different models? "
                "Both must be the same model."
            )


def out_of_reach(a: Runner, b: Runner, ids: list[int]) -> Iterator[Skipped]:
    """What the text is too short to show. The answer hangs on it where the two have different lengths for it."""
    for name in {**a.changes, **b.changes}:
        lengths = [runner.changes[name] for runner in (a, b) if runner.changes.get(name, 0) >= len(ids) > 0]
        if lengths:
            said = " in A and ".join(f"{length:,}" for length in dict.fromkeys(lengths))
            reason = f"It is {said}, and only {len(ids)} tokens were run. Give a longer text."
            yield Skipped(name, reason, essential=len(set(lengths)) > 1)
