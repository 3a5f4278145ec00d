"""The commands that diagnose."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import workbench as wb
from workbench.cli.common import Backend, Build, Json, Markdown, MoreEvidence, Source, Threads, app, finish, load
from workbench.errors import WorkbenchError, explained
from workbench.files.source import DEFAULT_SOURCE, decode_text, read_passage
from workbench.output import output_path


def with_scheme(endpoint: str) -> str:
    return endpoint if "://" in endpoint else f"http://{endpoint}"


Endpoint = Annotated[
    str | None,
    Option(metavar="URL", parser=with_scheme, help="An OpenAI-compatible server. Its key goes in WORKBENCH_API_KEY."),
]
Arithmetic = Annotated[str | None, Option(help="The engine's arithmetic, such as bfloat16.")]
ServedModel = Annotated[str | None, Option("--model", help="The server's name for the model.")]
Timeout = Annotated[float, Option(help="Seconds to wait for each reply, in all.")]


@app.command()
def diagnose(
    source: Source,
    evidence: MoreEvidence = None,
    llama_cpp: Build = None,
    text: Annotated[str | None, Option(help="What a trace was made from, if it does not say.")] = None,
    precision: Arithmetic = None,
    served_model: ServedModel = None,
    timeout: Timeout = 120,
    backend: Backend = "auto",
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Start here: find the cause from a file and any evidence."""
    with redirect_stdout(sys.stderr):  # what an engine prints is no part of the result
        diagnosis = wb.diagnose(
            source, *(evidence or ()), llama_cpp=llama_cpp, text=text, precision=precision, served_model=served_model,
            timeout=timeout, backend=backend,
        )  # fmt: skip
    finish(diagnosis, as_json, markdown)


@app.command()
def inspect(source: Source = DEFAULT_SOURCE, as_json: Json = False, markdown: Markdown = False) -> None:
    """Show a file's metadata, settings, tensors and norm statistics."""
    finish(wb.inspect(source), as_json, markdown)


@app.command()
def judge(
    file: Annotated[Path, Argument(help="The text. By default, standard input.")] = Path("-"),
    prompt: Annotated[str | None, Option(help="What the text was an answer to.")] = None,
    model: Annotated[str | None, Option(metavar="SOURCE", help="A sound model, to say how likely the text is.")] = None,
    backend: Backend = "auto",
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Say whether a text is gibberish."""
    with explained(f"read {file}"):
        data = sys.stdin.buffer.read() if file == Path("-") else file.read_bytes()
    # A broken engine prints broken bytes, and they are evidence.
    finish(wb.judge(decode_text(data, "replace"), prompt, model and load(model, backend, None)), as_json, markdown)


@app.command()
def doctor(
    source: Source = DEFAULT_SOURCE,
    repair: Annotated[Path | None, Option(metavar="OUT", help="Write a repaired copy here.")] = None,
    probe: Annotated[bool, Option(help="Run the model, to confirm damage that leaves plausible values.")] = True,
    text_only: Annotated[
        bool, Option(help="Leave any encoder or draft head, with which llama.cpp refuses a file, out of the copy.")
    ] = True,
    llama_cpp: Build = None,
    backend: Backend = "auto",
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Examine a GGUF for damage, and write a repaired copy."""
    from workbench.diagnostics.doctor.result import REPAIRED

    repair = repair and output_path(repair, REPAIRED, [source])
    checkup = wb.doctor(source, probe=probe, backend=backend, llama_cpp=llama_cpp)
    finish(checkup, as_json, markdown, repair=repair and checkup.repair(repair, text_only=text_only))


@app.command()
def compare(
    a: Annotated[str, Argument(help="A GGUF source, a checkpoint's folder, hf:owner/repo, a trace, or a log.")],
    b: Annotated[str, Argument(help="The same, to hold against A.")],
    text: Annotated[str | None, Option(help="What to run both on.")] = None,
    text_file: Annotated[Path | None, Option(metavar="FILE", help="The same, from a file.")] = None,
    fault: Annotated[list[str] | None, Option(help="A fault for B to make. Repeatable.")] = None,
    llama_cpp: Build = None,
    precision: Arithmetic = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Find where two models, traces or logs first diverge."""
    from workbench.runners.own import Own

    if text is not None and text_file:
        raise WorkbenchError("Give --text or --text-file, and not both.")
    text = read_passage(text_file) if text_file else text
    if fault and llama_cpp:
        raise WorkbenchError("Only the workbench's engine can make a fault. Give --fault or --llama-cpp, and not both.")
    pair: list[object] = [a, load(b, "reference", None, fault) if fault else b]
    if llama_cpp:
        gguf = 0 if Own.recognizes(a) and not Own.recognizes(b) else 1
        pair[gguf] = wb.llama_cpp((a, b)[gguf], llama_cpp)
    finish(wb.compare(pair[0], pair[1], text, precision=precision), as_json, markdown)


@app.command()
def blame(
    source: Source,
    samples: Annotated[Path | None, Argument(help='JSON or JSON Lines of {"prompt": ..., "output": ...}.')] = None,
    endpoint: Endpoint = None,
    served_model: ServedModel = None,
    timeout: Timeout = 120,
    save_samples: Annotated[Path | None, Option(metavar="OUT", help="Keep the gathered samples here.")] = None,
    quantization: Annotated[
        list[str] | None, Option(metavar="SOURCE", help="Another file that the engine may have run. Repeatable.")
    ] = None,
    backend: Backend = "auto",
    threads: Threads = None,
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Name a known fault from the text that an engine printed."""
    from workbench.diagnostics.blame.collect import SAMPLES

    if not (given := samples or endpoint) or (samples and endpoint):
        raise WorkbenchError("Give a file of samples or --endpoint URL, and not both.")
    kept = save_samples and output_path(save_samples, SAMPLES, [source, samples])
    model, *others = (load(each, backend, threads) for each in [source, *(quantization or ())])
    found = wb.blame(model, given, quantizations=others, served_model=served_model, timeout=timeout, save_samples=kept)
    finish(found, as_json, markdown)


@app.command()
def check(
    source: Annotated[
        str | None,
        Argument(help="A GGUF source, a checkpoint's folder, hf:owner/repo, or a saved baseline. A server needs none."),
    ] = None,
    engine: Annotated[
        str | None, Option(metavar="MODULE:FUNCTION", help="A function from chunks of ids to logits.")
    ] = None,
    endpoint: Endpoint = None,
    launch: Annotated[
        str | None,
        Option(
            metavar="COMMAND",
            help='Start a server by a command such as "llama-server -m {model} --port {port}", and find the wrong '
            "block. Or MODULE:FUNCTION, from a model's path to an engine.",
        ),
    ] = None,
    answers: Annotated[Path | None, Option(metavar="FILE", help="An engine's logits for the saved probes.")] = None,
    save_probes: Annotated[Path | None, Option(metavar="OUT", help="Write the probes, for --answers.")] = None,
    save_baseline: Annotated[Path | None, Option(metavar="OUT", help="Write a small SOURCE for later checks.")] = None,
    save_script: Annotated[
        Path | None, Option(metavar="OUT", help="If a server's answers disagree, write a script that shows it.")
    ] = None,
    precision: Arithmetic = None,
    context: Annotated[int | None, Option(help="The length of the longest probe, in tokens.")] = None,
    llama_cpp: Build = None,
    served_model: ServedModel = None,
    timeout: Timeout = 120,
    backend: Backend = "auto",
    as_json: Json = False,
    markdown: Markdown = False,
) -> None:
    """Probe a running engine for the first stage that fails."""
    from workbench.diagnostics.check.baseline import BASELINE
    from workbench.diagnostics.check.experiments.script import SCRIPT
    from workbench.diagnostics.check.result import PROBES
    from workbench.runners.function import imported

    given = [each for each in (engine, endpoint, launch, answers) if each is not None]
    if given[1:] or not (given or save_probes or save_baseline):
        raise WorkbenchError(
            "Give one of --engine, --endpoint, --launch and --answers, or --save-probes or --save-baseline."
        )
    if source is None and (not endpoint or save_probes or save_baseline):
        raise WorkbenchError("Give a SOURCE. Only --endpoint can do without one.")
    if save_script and not (endpoint or launch):
        raise WorkbenchError("--save-script is for a server. Give --endpoint or --launch too.")
    probes_to = save_probes and output_path(save_probes, PROBES, [source, answers])
    baseline_to = save_baseline and output_path(save_baseline, BASELINE, [source, answers, probes_to])
    script_to = save_script and output_path(save_script, SCRIPT, [source, probes_to, baseline_to])
    with redirect_stdout(sys.stderr):  # what an engine prints is no part of the result
        asked = (answers or endpoint) if engine is None else imported(engine)
        checked = wb.check(
            source, asked, precision, context=context, served_model=served_model, timeout=timeout, backend=backend,
            llama_cpp=llama_cpp, launch=launch,
        )  # fmt: skip
    saves = [(probes_to, checked.save_probes), (baseline_to, checked.save_baseline)]
    for path, save in [*saves, (script_to if checked.script else None, checked.save_script)]:
        if path:
            save(path)
            print(f"Wrote {path}.", file=sys.stderr)
    if given:
        finish(checked, as_json, markdown)
