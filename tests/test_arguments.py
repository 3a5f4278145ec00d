"""Whatever a public function is given, it gives a result or a WorkbenchError."""

import inspect
import math
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import workbench as wb
from workbench.measure.evaluation.validate import validate

TEXT = "All human beings are born free and equal in dignity and rights."
ODD = [
    None, True, -1, 0, 3, 2.5, math.nan, math.inf, -(10**400), "", "no", "a\0b", "\ud800", "~nobody/x", "x" * 5000,
    Path(), [], [[]], [None], ["a", 1], [1.5], [-1], [10**30], [[1, 2]], {}, {"a": 1}, {1: 2}, [{}], [{"role": 1}],
    [{"role": "user", "content": object()}], [{"prompt": [None], "output": "a"}], {"embed": "x"}, object(), len,
    np.int64(2), np.float32(0.5), np.array([[1]]), torch.tensor(2), torch.tensor([0.5]), b"x",
]  # fmt: skip
SAMPLING = {"top_k": 2, "top_p": 0.5, "seed": 1, "stop": ["x"], "reasoning_format": "none", "temperature": 0.5}
SCORING = {"data": None, "results": None, "allow_code": False, "chat": None, "shots": 0, "max_tokens": 1}


@pytest.fixture(scope="module")
def calls(gemma2):
    """Each function, with arguments that are right and quick."""
    source, quick = "specimen:gemma2", {"text": TEXT, "context": 8}
    return [
        (wb.load, {"source": source}),
        (wb.load_tokenizer, {"source": source}),
        (wb.inspect, {"source": source}),
        (wb.judge, {"text": TEXT, "model": None}),
        (wb.doctor, {"source": source, "probe": False}),
        (wb.doctor(source, probe=False).repair, {"out_path": "out.gguf"}),
        (wb.compare, {"a": gemma2, "b": gemma2, "text": "All"}),
        (wb.blame, {"model": gemma2, "samples": []}),
        (wb.perplexity, {"model": gemma2, **quick}),
        (wb.benchmark, {"model": "absent.gguf", "prompt_tokens": 1, "new_tokens": 1, "repeats": 1}),
        (wb.evaluate, {"model": gemma2, "tasks": [], **SCORING}),
        (wb.sweep, {"files": source, "jobs": "perplexity", "scheduler": None, **quick, **SCORING}),
        (validate, {"baseline": "absent.gguf", **quick, **SCORING}),
        (wb.Fault, {"name": "a", "mistake": "b", "apply": lambda parts: parts}),
        (gemma2.tokenizer.encode, {"text": TEXT}),
        (gemma2.tokenizer.decode, {"ids": [5]}),
        (gemma2.logits, {"ids": [5]}),
        (gemma2.trace, {"text_or_ids": [5]}),
        (gemma2.trace([5]).save, {"path": "t.npz"}),
        (lambda fault, **more: gemma2.with_fault(fault, **more), {"fault": "rope_base:5"}),
        (gemma2.generate, {"prompt": "All", "max_tokens": 2, **SAMPLING}),
        (gemma2.generate_many, {"prompts": ["All"], "max_tokens": 2, **SAMPLING}),
        (lambda **given: list(gemma2.stream(**given)), {"prompt": "All", "max_tokens": 2, "chat": False, **SAMPLING}),
    ]


def names(function, right):
    """All but those for which a string is an address to connect to, or a task that lm-eval is slow to look for."""
    parameters = inspect.signature(function).parameters.values()
    found = {*right, *(each.name for each in parameters if each.kind != each.VAR_KEYWORD), "misspelt"}
    return sorted(found - {"scheduler", "tasks", "jobs"})


@pytest.mark.filterwarnings("ignore")
def test_each_argument_takes_each_odd_value(calls, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    raw = []
    for function, right in calls:
        for name in names(function, right):
            for value in ODD:
                try:
                    repr(function(**right | {name: value}))
                except wb.WorkbenchError:
                    pass
                except Exception as error:
                    raw.append(f"{function.__name__}({name}={value!r:.30}): {error!r:.90}")
    assert not raw, "\n".join(raw)


LEAVES = st.none() | st.booleans() | st.integers(-3, 9) | st.floats() | st.text("ab:,.@\0é\n", max_size=4)
KEYS = st.sampled_from(["role", "content", "type", "text", "prompt", "output", "ids", "logprobs", "embed", "logits"])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3))


@pytest.mark.filterwarnings("ignore")
@settings(derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck), max_examples=500)
@given(data=st.data())
def test_random_arguments(calls, tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    function, right = data.draw(st.sampled_from(calls))
    wrong = data.draw(st.dictionaries(st.sampled_from(names(function, right)), VALUES, min_size=1, max_size=2))
    with suppress(wb.WorkbenchError):
        assert repr(function(**right | wrong))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: wb.evaluate(model, "humaneval", allow_code="no"), "allow_code must be True or False, not 'no'"),
        (lambda model: wb.evaluate(model, 5), "tasks must be a string or a path or a list"),
        (lambda model: wb.sweep("m.gguf", scheduler=8786), "scheduler must be a string"),
        (lambda model: model.generate("a", chat="false"), "chat must be True or False"),
        (lambda model: model.generate("a", max_token=3), "Did you mean max_tokens"),
        (lambda model: model.generate("a", top_p=2), "top_p must be a number, from 0 to 1, not 2"),
        (lambda model: wb.judge(model.generate("a", 1)), r"text must be a string, not .*\(Generation\)"),
    ],
)
def test_the_error_names_the_argument(gemma2, call, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        call(gemma2)


def test_numpy_and_torch_values_are_as_good_as_pythons(gemma2):
    ids, options = gemma2.encode("All human"), {"top_k": np.int32(3), "seed": np.uint8(1), "chat": np.False_}
    plain = gemma2.generate(ids, 4, 0.5, top_k=3, seed=1).ids
    assert gemma2.generate(np.array(ids), np.int64(4), np.float32(0.5), **options).ids == plain
    assert gemma2.generate(torch.tensor(ids), torch.tensor(4), 0.5, **options).ids == plain
    assert wb.perplexity(gemma2, TEXT, np.int64(8), chunks=np.int64(1)).to_dict()["chunks"] == 1
