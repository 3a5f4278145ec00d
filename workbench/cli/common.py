"""The options and the output that commands share."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import typer
from typer import Argument, Option

import workbench as wb

if TYPE_CHECKING:
    from workbench.model import Model

app = typer.Typer(help=wb.__doc__, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

Source = Annotated[str, Argument(help="A GGUF's path, owner/repo:QUANT on the Hub, or specimen:gemma2.")]
MoreEvidence = Annotated[
    list[str] | None,
    Argument(
        help='A server\'s URL, an engine\'s text as JSON of {"prompt": ..., "output": ...}, its MODULE:FUNCTION from '
        "lists of token ids to logits, a trace, a log of llama-eval-callback, a checkpoint, or another GGUF. A "
        "server's key goes in WORKBENCH_API_KEY."
    ),
]
Build = Annotated[
    Path | None, Option(metavar="DIR", help="Run the GGUF in this llama.cpp: a checkout with its build, or a prefix.")
]
Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]
Markdown = Annotated[bool, Option("--markdown", help="Print the result as Markdown, for a pull request.")]
Backend = Annotated[str, Option(help="auto, reference, cpu or triton.")]
Threads = Annotated[int | None, Option(help="By default, one for each core.")]
Thinking = Annotated[bool | None, Option("--thinking/--no-thinking", help="Set enable_thinking in the chat template.")]
InTurn = Annotated[
    bool | None,
    Option("--chat/--no-chat", help="Frame the text as the model's own turn. By default, if it cannot predict it raw."),
]
Faults = Annotated[list[str] | None, Option("--fault", help="A fault to make, as NAME or NAME:VALUE. Repeatable.")]


def finish(result: Any, as_json: bool, markdown: bool = False, **more: Any) -> NoReturn:
    """Prints a result and any that came with it, and exits with 1 unless it is ok."""
    more = {name: other for name, other in more.items() if other is not None}
    if as_json:
        print(json.dumps(result.to_dict() | {name: other.to_dict() for name, other in more.items()}, indent=2))
    else:
        print(*(each.to_markdown() if markdown else each for each in [result, *more.values()]), sep="\n\n")
    raise typer.Exit(0 if getattr(result, "ok", True) else 1)


def load(source: str, backend: str, threads: int | None, faults: list[str] | None = None) -> "Model":
    model = wb.load(source, backend, threads=threads)
    return model.with_fault(*faults) if faults else model
