"""The contract that every runner keeps. Each runs one model here, and is held against transformers."""

from contextlib import ExitStack

import checkpoints
import numpy as np
import pytest
import torch
from servers import serve
from support import edited, peer
from test_check_servers import server
from torch import nn

import workbench as wb
from workbench.runners import opening
from workbench.runners.layers import Rounding
from workbench.runners.llama_cpp.llama_cpp import LlamaCpp
from workbench.runners.llama_cpp.log import Log
from workbench.runners.opening import RUNNERS, open_runner, runner_for
from workbench.runners.runner import Can, Runner

IDS = list(range(300, 313))
CHUNKS = [IDS[:7], IDS[7:8], IDS[8:]]
CALLS = {
    Can.TOKENIZE: lambda runner: runner.tokenize(["All human beings"]),
    Can.LOGITS: lambda runner: runner.logits(CHUNKS),
    Can.SIMULATE: lambda runner: list(runner.simulate([IDS], None)),
    Can.TRACE: lambda runner: runner.trace(IDS),
    Can.WALK: lambda runner: runner.walk(IDS, set(), Rounding(0), print),
    Can.GRAPH: lambda runner: runner.graph(IDS, len(IDS), True),
    Can.COMPLETE: lambda runner: runner.complete(IDS),
}


class Wrapped(nn.Module):
    """No model of transformers, as far as a runner can tell."""

    def __init__(self, model):
        super().__init__()
        self.inner = model

    def forward(self, ids):
        return self.inner(ids, use_cache=False).logits


@pytest.fixture(scope="module")
def source():
    return checkpoints.random_model("llama3")


@pytest.fixture(scope="module")
def expected(source):
    with torch.no_grad():
        return source(torch.tensor([IDS])).logits[0]


@pytest.fixture(scope="module", params=RUNNERS, ids=lambda kind: kind.__name__)
def runner(request, source, expected, tmp_path_factory):
    """A runner that has no line here fails with a KeyError."""
    folder, kind = tmp_path_factory.mktemp("runner"), request.param
    path = checkpoints.write(folder / "m.gguf", "llama3", source)
    np.save(folder / "answers.npy", expected)
    expected[-1].numpy().tofile(folder / "llamacpp-m.bin")
    with ExitStack() as stack:
        given = {
            "Own": lambda: path,
            "Checkpoint": lambda: source,
            "TorchModule": lambda: Wrapped(source),
            "LlamaCpp": lambda: wb.llama_cpp(path, peer("llama/lib/libllama.so").parents[1]),
            "SavedTrace": lambda: {"logits": expected, "ids": IDS},
            "SavedLogits": lambda: folder / "llamacpp-m.bin",
            "Log": wb.notebook.example_log,
            "Server": lambda: stack.enter_context(serve(server(wb.load(path)))),
            "Function": lambda: open_runner(source).logits,
            "Answers": lambda: folder / "answers.npy",
        }[kind.__name__]()
        assert runner_for(given) is kind
        opened = open_runner(given)
        opened.expect([CHUNKS], len(expected[0]), dict)
        yield opened


def agrees(logits, expected):
    """In log-probabilities, wherever the runner gives one."""
    given = logits.isfinite()
    whole = logits.log_softmax(1) if given.all() else logits
    return given.any(1).all() and (whole - expected.log_softmax(1))[given].abs().max() < 1e-2


def test_it_says_what_it_is_and_refuses_what_it_cannot_do(runner):
    assert runner.name and runner.takes and open_runner(runner) is runner
    for ability, call in CALLS.items():
        overridden = getattr(type(runner), ability.name.lower()) is not getattr(Runner, ability.name.lower())
        assert overridden == (ability in runner.can)
        if not overridden:
            with pytest.raises(wb.WorkbenchError, match=r"has no|cannot"):
                call(runner)


def test_what_it_can_do_gives_the_models_numbers(runner, expected):
    results = []
    if Can.LOGITS in runner.can:
        logits = runner.logits(CHUNKS)
        results.append(agrees(logits, expected if len(logits) == len(IDS) else expected[[6, 7, 12]]))
        assert logits.isfinite().all() != (Can.TOP_K_ONLY in runner.can)
    if Can.SIMULATE in runner.can:
        exact, rounded = (torch.cat([x[:] for x in runner.simulate([IDS], kind)]) for kind in (None, "bfloat16"))
        results += [agrees(exact, expected), 1e-4 < (rounded - exact).norm() / exact.norm() < 0.1]
    if Can.TRACE in runner.can:
        taps = runner.trace(IDS)
        results.append(agrees(taps["logits"][:], expected[-taps["logits"].shape[0] :]))
        assert all(len(x.shape) == 2 and x.shape[0] == len(IDS) for tap, x in taps.items() if tap != "logits")
    if Can.WALK in runner.can:
        stages = []
        runner.walk(IDS, {64}, Rounding(1e-3), stages.append)
        results += [[stage.layer for stage in stages] == [-1, 0, 1, None], agrees(stages[-1].values[-1].rows, expected)]
    if Can.GRAPH in runner.can:
        ids = runner.ids if isinstance(runner, Log) else IDS
        with runner.graph(ids, len(ids), True) as graph:
            results.append(graph.whole and {0, 1} <= {node.layer for node in graph.nodes})
            results += [agrees(graph.nodes[-1].rows(), expected)] if isinstance(runner, LlamaCpp) else []
    if Can.COMPLETE in runner.can:
        results.append(runner.complete(IDS).tokens[0].id == int(expected[-1].argmax()))
    assert results and all(results)


def test_its_tokens_are_the_files_or_it_says_that_it_has_none(runner, gemma2):
    if runner.file:
        assert runner.tokenize(["All human beings"]) == [gemma2.encode("All human beings")]
    else:
        with pytest.raises(wb.WorkbenchError, match="has no tokenizer"):
            runner.tokenize(["All"])


def test_a_new_runner_needs_only_its_line_in_the_opener(gemma2, monkeypatch):
    class Scaled(Runner):
        takes, name, precision, can = "a number", "scaled", "float32", Can.TRACE | Can.LOGITS | Can.LIVE

        def __init__(self, given, options):
            self.own = open_runner(gemma2.on("reference").with_fault(*[f"attention_scale:{given}"] * (given != 1)))

        recognizes = staticmethod(lambda given: isinstance(given, float))

        def logits(self, chunks):
            return self.own.logits(chunks)

        def trace(self, ids):
            return self.own.trace(ids)

    monkeypatch.setattr(opening, "RUNNERS", [*RUNNERS, Scaled])
    assert wb.compare(gemma2.on("reference"), 1.0, IDS).ok and wb.compare(gemma2, 0.8, IDS).layer == 0
    assert wb.check(gemma2, 0.8, context=20).faults == ["attention_scale:0.8"]


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("specimen:gemma2", "Own"),
        ("owner/repo:Q4_K_M", "Own"),
        ("https://huggingface.co/owner/repo", "Own"),
        ("hf:gpt2", "Checkpoint"),
        ("http://localhost:8080/v1", "Server"),
        ("localhost:8080", "Server"),
        ("engines.mine:run", "Function"),
        ("engines/mine.py:run", "Function"),
        ("missing/samples.jsonl", None),
        ("missing.gguf", None),
        (__file__, None),
        (3, None),
    ],
)
def test_what_is_typed_is_told_apart_with_nothing_opened(given, name):
    assert getattr(runner_for(given), "__name__", None) == name


def test_two_ggufs_can_be_checked_against_each_other(tmp_path):
    scaled = edited(tmp_path / "m.gguf", tensors={"blk.1.post_ffw_norm.weight": lambda w: 2 * w})
    assert wb.check("specimen:gemma2", scaled, context=20).stage == "single_token"
    assert wb.check("specimen:gemma2", "specimen:gemma2", context=20).ok
