"""The commands that run one model."""

import json
import sys
from pathlib import Path
from typing import Annotated

from typer import Option

import workbench as wb
from workbench.cli.common import (
    Backend,
    Faults,
    InTurn,
    Json,
    Markdown,
    Source,
    Thinking,
    Threads,
    app,
    finish,
    load,
)
from workbench.errors import WorkbenchError, printable
from workbench.files.source import DEFAULT_SOURCE, read_passage


@app.command()
def generate(
    source: Source,
    prompt: str,
    max_tokens: int = 64,
    temperature: Annotated[float, Option(help="0 is greedy.")] = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    seed: int | None = None,
    chat: Annotated[bool, Option("--chat", help="Put the prompt in the file's chat template.")] = False,
    reasoning_format: Annotated[str, Option(help="auto, none, deepseek or deepseek-legacy.")] = "auto",
    thinking: Thinking = None,
    chat_template_kwargs: Annotated[
        str, Option(metavar="JSON", help='Variables for the chat template: {"reasoning_effort": "low"}.')
    ] = "{}",
    fault: Faults = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Continue a prompt. Any thinking goes to standard error."""
    model = load(source, backend, threads, fault)
    options = {"top_k": top_k, "top_p": top_p, "seed": seed, "reasoning_format": reasoning_format}
    try:
        options |= {"enable_thinking": thinking, "chat_template_kwargs": json.loads(chat_template_kwargs)}
    except ValueError as error:
        raise WorkbenchError(f"--chat-template-kwargs must be a JSON object: {error}.") from None
    if as_json:
        finish(model.generate(prompt, max_tokens, temperature, chat, **options), as_json)
    for piece in model.stream(prompt, max_tokens, temperature, chat, **options):
        print(printable(piece.reasoning), end="", file=sys.stderr, flush=True)
        print(printable(piece), end="", flush=True)
    print()


@app.command()
def bench(
    source: Source = DEFAULT_SOURCE,
    prompt_tokens: int = 256,
    new_tokens: int = 64,
    depth: Annotated[int, Option(help="Tokens already in the cache.")] = 0,
    repeats: int = 3,
    against: Annotated[Path | None, Option(help="A native llama-bench to take turns with.")] = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Time prefill and decode."""
    model = load(source, backend, threads)
    finish(
        wb.benchmark(model, prompt_tokens, new_tokens, depth=depth, repeats=repeats, against=against), as_json, markdown
    )


@app.command()
def perplexity(
    source: Source,
    text_file: Path,
    context: Annotated[int, Option(help="Tokens in a chunk.")] = 512,
    chunks: Annotated[int | None, Option(help="Score no more chunks than this.")] = None,
    chat: InTurn = None,
    fault: Faults = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Score a text file by llama-perplexity's method."""
    text = read_passage(text_file)
    finish(wb.perplexity(load(source, backend, threads, fault), text, context, chunks=chunks, chat=chat), as_json)
