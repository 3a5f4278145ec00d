"""The commands that score models against each other."""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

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
from workbench.files.source import DEFAULT_SOURCE, read_passage

RESULTS = Path("workbench-results.jsonl")
FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")

Limit = Annotated[int | None, Option(help="Items for each task, over all of its subjects.")]
Data = Annotated[Path | None, Option(metavar="DIR", help="Read the data sets from this folder, not from the Hub.")]
Results = Annotated[Path | None, Option(metavar="FILE", help="Append each item here, and resume from what is here.")]
AllowCode = Annotated[bool, Option("--allow-code", help="Run the programs that the model writes, as HumanEval must.")]
Chat = Annotated[bool | None, Option(help="Use the chat template. By default, only IFEval and instruct tasks do.")]
Shots = Annotated[int | None, Option(help="Worked examples before each item. By default, the task's own number.")]
MaxTokens = Annotated[int | None, Option(help="Cap each answer at this many tokens.")]
Text = Annotated[Path | None, Option(metavar="FILE", help="For perplexity. By default, a short built-in text.")]
Context = Annotated[int, Option(help="Tokens in a chunk, for perplexity.")]
Variants = Annotated[
    list[str] | None, Option("--fault", help="Run with this fault too: NAME, NAME:VALUE or A,B. Repeatable.")
]


def passage(path: Path | None) -> str | None:
    return read_passage(path) if path else None


def as_text(cell: object) -> object:
    """A spreadsheet takes a cell that starts like a formula for one, unless an apostrophe comes first."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(FORMULA_STARTS) else cell


@app.command("eval")
def evaluate(
    source: Source,
    tasks: Annotated[list[str], Option(help="mmlu, humaneval, ifeval or other tasks of lm-eval, with commas.")],
    limit: Limit = None,
    data: Data = None,
    results: Results = RESULTS,
    allow_code: AllowCode = False,
    chat: Chat = None,
    shots: Shots = None,
    max_tokens: MaxTokens = None,
    thinking: Thinking = None,
    fault: Faults = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Score a model on benchmarks."""
    evaluation = wb.evaluate(
        load(source, backend, threads, fault), tasks, limit,
        data=data, results=results, allow_code=allow_code, chat=chat, shots=shots, max_tokens=max_tokens,
        enable_thinking=thinking,
    )  # fmt: skip
    finish(evaluation, as_json, markdown)


@app.command()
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
    limit: Limit = None,
    data: Data = None,
    results: Results = RESULTS,
    allow_code: AllowCode = False,
    chat: Chat = None,
    shots: Shots = None,
    max_tokens: MaxTokens = None,
    thinking: Thinking = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Do these files or faults match the baseline?"""
    from workbench.measure.evaluation.validate import validate

    validation = validate(
        baseline, candidates or (), fault or (), tasks or "perplexity",
        text=passage(text), context=context, margin=margin, backend=backend, threads=threads, limit=limit,
        data=data, results=results, allow_code=allow_code, chat=chat, shots=shots, max_tokens=max_tokens,
        enable_thinking=thinking,
    )  # fmt: skip
    finish(validation, as_json, markdown)


@app.command()
def quants(
    reference: Annotated[str, Argument(help="The GGUF that the others were made from, such as an F16.")],
    files: Annotated[list[str], Argument(help="Its quantizations.")],
    text: Annotated[Path | None, Option(metavar="FILE", help="To score on. By default, a short built-in text.")] = None,
    context: Annotated[int | None, Option(help="Tokens in a chunk. By default, 512.")] = None,
    chunks: Annotated[int | None, Option(help="Stop after this many chunks.")] = None,
    chat: InTurn = None,
    map: Annotated[bool, Option("--map", help="Find where the smallest file loses, and suggest a recipe.")] = False,
    size: Annotated[float | None, Option(metavar="MB", min=0, help="Of the recipe. Implies --map.")] = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """What does each quantization cost, and where?"""
    costs = wb.quants(
        reference, files, passage(text), context=context, chunks=chunks, chat=chat, backend=backend, threads=threads
    )
    losses, recipe = costs.map() if map or size is not None else None, None
    try:
        recipe = losses and losses.recipe(size)
    except wb.WorkbenchError as error:  # minutes of measuring are not to be lost with it
        warnings.warn(str(error), stacklevel=1)
    finish(costs, as_json, markdown, map=losses, recipe=recipe)


@app.command()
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
    limit: Limit = None,
    data: Data = None,
    results: Results = RESULTS,
    allow_code: AllowCode = False,
    chat: Chat = None,
    shots: Shots = None,
    max_tokens: MaxTokens = None,
    thinking: Thinking = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Run jobs on many files and faults, here or on Dask."""
    from workbench.measure.options import names
    from workbench.output import Kind, atomic, output_path, starts_with

    kind = Kind("a sweep's table", starts_with(b"file,faults,job,shard,"))
    csv = csv and output_path(csv, kind, [*sources, *names(jobs or ()), text, data, results])
    swept = wb.sweep(
        sources, fault or (), jobs or ("doctor", "perplexity"), shards=shards, scheduler=scheduler,
        text=passage(text), context=context, backend=backend, threads=threads, limit=limit,
        data=data, results=results, allow_code=allow_code, chat=chat, shots=shots, max_tokens=max_tokens,
        enable_thinking=thinking,
    )  # fmt: skip
    if csv:
        table = swept.table
        for column in table.select_dtypes(exclude="number"):
            table[column] = table[column].map(as_text)
        with atomic(csv) as stream:
            table.to_csv(stream, index=False, errors="backslashreplace")
    finish(swept, as_json, markdown)
