"""The commands that run models and measure them."""

import inspect
import json
import sys
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import workbench as wb
from workbench.cli.common import Backend, Faults, InTurn, Json, Markdown, Source, Thinking, Threads, app, finish, load
from workbench.errors import WorkbenchError, printable
from workbench.files.source import DEFAULT_SOURCE, read_passage

RESULTS = Path("workbench-results.jsonl")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Text = Annotated[Path | None, Option(metavar="FILE", help="The text to score. By default, a short built-in one.")]
Chunks = Annotated[int | None, Option(help="Score no more chunks than this.")]
Context = Annotated[int, Option(help="Tokens in a chunk, for perplexity.")]
Variants = Annotated[list[str] | None, Option("--fault", help="Also run with NAME, NAME:VALUE or A,B. Repeatable.")]


def scoring(
    limit: Annotated[int | None, Option(help="Items for each task, over all of its subjects.")] = None,
    data: Annotated[Path | None, Option(metavar="DIR", help="Read the data sets from here, not from the Hub.")] = None,
    results: Annotated[Path, Option(metavar="FILE", help="Append each item here, and resume from here.")] = RESULTS,
    allow_code: Annotated[bool, Option("--allow-code", help="Run the model's programs, as HumanEval must.")] = False,
    chat: Annotated[bool | None, Option(help="Use the chat template, as IFEval does by default.")] = None,
    shots: Annotated[int | None, Option(help="Worked examples before each item. By default, the task's own.")] = None,
    max_tokens: Annotated[int | None, Option(help="Cap each answer at this many tokens.")] = None,
    enable_thinking: Thinking = None,
    backend: Backend = "auto",
    threads: Threads = None,
) -> None:
    """The options of every command that runs the harness's tasks."""


def with_scoring(command: Callable[..., None]) -> Callable[..., None]:
    """Shows Typer those options in place of the command's `**options`."""
    *own, _ = inspect.signature(command).parameters.values()
    vars(command)["__signature__"] = inspect.Signature([*own, *inspect.signature(scoring).parameters.values()])
    return command


def passage(path: Path | None) -> str | None:
    return read_passage(path) if path else None


def as_text(cell: object) -> object:
    """A spreadsheet takes a cell that starts like a formula for one, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


@app.command()
def tiny(
    source: Annotated[str, Argument(help="A config.json, its folder, hf:owner/repo, or a GGUF here or on the Hub.")],
    out: Annotated[Path, Option("--out", "-o", help="A folder for a checkpoint, or a file for a GGUF.")],
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Write a tiny random model of the same architecture, with no download of weights."""
    finish(wb.tiny(source, out), as_json, markdown)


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
    repeats: Annotated[int, Option(help="Rounds. From 6 on, each ratio has an interval.")] = 3,
    batch: Annotated[int | None, Option(help="Also time so many sequences that decode together.")] = None,
    against: Annotated[Path | None, Option(help="A native llama-bench to take turns with.")] = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Time prefill and decode."""
    model = load(source, backend, threads)
    timed = wb.benchmark(model, prompt_tokens, new_tokens, depth=depth, repeats=repeats, against=against, batch=batch)
    finish(timed, as_json, markdown)


@app.command()
def perplexity(
    source: Source,
    text_file: Path,
    context: Context = 512,
    chunks: Chunks = None,
    chat: InTurn = None,
    fault: Faults = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Score a text file by llama-perplexity's method."""
    text = read_passage(text_file)
    finish(wb.perplexity(load(source, backend, threads, fault), text, context, chunks=chunks, chat=chat), as_json)


@app.command("eval")
@with_scoring
def evaluate(
    source: Source,
    tasks: Annotated[list[str], Option(help="mmlu, humaneval, ifeval or other tasks of lm-eval, with commas.")],
    fault: Faults = None,
    as_json: Json = False,
    markdown: Markdown = False,
    **options: Any,
) -> None:
    """Score a model on benchmarks."""
    model = load(source, options.pop("backend"), options.pop("threads"), fault)
    finish(wb.evaluate(model, tasks, **options), as_json, markdown)


@app.command()
@with_scoring
def validate(
    baseline: Source = DEFAULT_SOURCE,
    candidates: Annotated[list[str] | None, Argument(help="Other files, to set against the baseline.")] = None,
    fault: Variants = None,
    tasks: Annotated[
        list[str] | None, Option(help="perplexity (the default), mmlu, humaneval, ifeval and so on, with commas.")
    ] = None,
    margin: Annotated[float, Option(help="How large a change a match must rule out.")] = 0.05,
    text: Text = None,
    context: Context = 512,
    as_json: Json = False,
    markdown: Markdown = False,
    **options: Any,
) -> None:
    """Do these files or faults match the baseline?"""
    options |= {"text": passage(text), "context": context, "margin": margin}
    finish(wb.validate(baseline, candidates or (), fault or (), tasks or "perplexity", **options), as_json, markdown)


@app.command()
def quants(
    reference: Annotated[str, Argument(help="The GGUF that the others were made from, such as an F16.")],
    files: Annotated[list[str], Argument(help="Its quantizations.")],
    text: Text = None,
    context: Annotated[int | None, Option(help="Tokens in a chunk. By default, 512.")] = None,
    chunks: Chunks = None,
    chat: InTurn = None,
    map: Annotated[bool, Option("--map", help="Find where the smallest file loses, and suggest a recipe.")] = False,
    size: Annotated[float | None, Option(metavar="MB", min=0, help="Of the recipe. Implies --map.")] = None,
    imatrix: Annotated[
        Path | None, Option(metavar="FILE", help="An importance matrix for the recipe. Implies --map.")
    ] = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """What does each quantization cost, and where?"""
    costs = wb.quants(
        reference, files, passage(text), context=context, chunks=chunks, chat=chat, backend=backend, threads=threads,
        imatrix=imatrix,
    )  # fmt: skip
    losses, recipe = costs.map() if map or imatrix or size is not None else None, None
    try:
        recipe = losses and losses.recipe(size)
    except wb.WorkbenchError as error:  # minutes of measuring are not to be lost with it
        warnings.warn(str(error), stacklevel=1)
    finish(costs, as_json, markdown, map=losses, recipe=recipe)


@app.command()
@with_scoring
def sweep(
    sources: Annotated[list[str], Argument(help="GGUFs: paths, owner/repo:QUANT on the Hub, or specimen:gemma2.")],
    fault: Variants = None,
    jobs: Annotated[
        list[str] | None, Option(help="doctor and perplexity (the defaults), or tasks of lm-eval, with commas.")
    ] = None,
    shards: Annotated[int, Option(help="Cut each task into this many jobs.")] = 1,
    scheduler: Annotated[str | None, Option(metavar="ADDRESS", help="Run on this Dask scheduler.")] = None,
    csv: Annotated[Path | None, Option(metavar="OUT", help="Write the table here too.")] = None,
    text: Text = None,
    context: Context = 512,
    as_json: Json = False,
    markdown: Markdown = False,
    **options: Any,
) -> None:
    """Run jobs on many files and faults, here or on Dask."""
    from workbench.measure.options import names
    from workbench.output import Kind, atomic, output_path, starts_with

    kind = Kind("a sweep's table", starts_with(b"file,faults,job,shard,"))
    csv = csv and output_path(csv, kind, [*sources, *names(jobs or ()), text, options["data"], options["results"]])
    options |= {"shards": shards, "scheduler": scheduler, "text": passage(text), "context": context}
    swept = wb.sweep(sources, fault or (), jobs or ("doctor", "perplexity"), **options)
    if csv:
        table = swept.table
        for column in table.select_dtypes(exclude="number"):
            table[column] = table[column].map(as_text)
        with atomic(csv) as stream:
            table.to_csv(stream, index=False, errors="backslashreplace")
    finish(swept, as_json, markdown)
