"""The table of families is the only place that knows one from another."""

import ast
import dataclasses
import re

import checkpoints
import pytest
import torch
from support import ROOT, edited

import workbench as wb
from workbench.files import families
from workbench.files.container import open_gguf

STEMS = {re.match(r"gpt.oss|[a-z]+", name)[0] for each in families.TABLE for name in each.checkpoint_types}
OF_LLAMA_CPP = r"cpp|bench|batched|imatrix|perplexity|quantize|server|bpe|h$"
NAME = re.compile(rf"(?<![a-z])({'|'.join(STEMS).replace('_', '.?')})s?(?![a-z])(?!.?({OF_LLAMA_CPP}))", re.I)
PROSE = 4  # a string of so many words is a message, and no test of a name
KNOWING = ("workbench/files/families.py", "workbench/files/publishers.py")
# These name tokenizers, published scores, a built-in file and a kind of RoPE, which only share architectures' names.
NAMESAKES = ("PRE_TOKENIZERS", "TOKENIZER_MODELS", "PUBLISHED", "DEFAULT_SOURCE", "ROPE_TENSORS")
NAMESAKES += ("DEEPSEEK_", "FORMATS", "LEGACY_FORMAT")  # pre-tokenizers' patterns, and llama-server's reasoning formats


def names_in(source):
    """The identifiers and short strings that hold an architecture's name."""
    statements = [s for s in ast.parse(source).body if not ast.unparse(s).startswith(NAMESAKES)]
    fields = (value for s in statements for node in ast.walk(s) for _, value in ast.iter_fields(node))
    return [text for text in fields if isinstance(text, str) and len(text.split()) < PROSE and NAME.search(text)]


def test_no_other_code_knows_an_architecture_by_name():
    files = {
        str(path.relative_to(ROOT)): path for top in ("workbench", "kernels") for path in (ROOT / top).rglob("*.py")
    }
    found = {name: names_in(path.read_text()) for name, path in files.items() if name not in KNOWING}
    assert len(found) > 100 and {name: names for name, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        *(f"if config.architecture == {name!r}: pass" for name in families.FAMILIES),
        "x = name.startswith('qwen')", "GEMMAS = ()", "from families import GEMMA_TOKENIZER", "def is_gpt_oss(): pass",
        "match family.title:\n case 'Gemma 4': pass", "x = keys[f'phi3.{key}']",
    ],
)  # fmt: skip
def test_a_name_would_be_noticed(source):
    assert names_in(source)


@pytest.mark.parametrize("record", [families.Family, families.TokenizerDefaults, families.WindowRule])
def test_a_record_is_frozen_and_has_no_defaults(record):
    assert record.__dataclass_params__.frozen
    assert all(f.default is f.default_factory is dataclasses.MISSING for f in dataclasses.fields(record))


def test_the_engine_stays_small():
    assert sum(len(path.read_text().splitlines()) for path in (ROOT / "workbench/engine").glob("*.py")) <= 1900


def test_the_manuals_record_is_all_that_a_family_needs(tmp_path, monkeypatch):
    record, case = re.findall(r"```python\n(.*?)```", (ROOT / "docs/families.md").read_text(), re.S)[:2]
    monkeypatch.setitem(checkpoints.CASES, "new", eval(f"{{{case}}}", vars(checkpoints))["mistral3"])
    source = checkpoints.random_model("new")
    path, ids = checkpoints.write(tmp_path / "m.gguf", "new", source), list(range(300, 340))
    keys = {key.replace("mistral3", "new"): value for key, value in open_gguf(path).encoded.items()}
    keys = dict.fromkeys(open_gguf(path).encoded) | keys | {"general.architecture": "new"}
    new = eval(record.replace('"mistral3"', '"new"'), vars(families))
    monkeypatch.setitem(families.FAMILIES, "new", new)
    model = wb.load(edited(tmp_path / "new.gguf", path, keys))
    assert (model.logits(ids) - source(torch.tensor([ids])).logits[0]).abs().max() < 1e-3
    assert wb.compare(source, model, ids).ok and not wb.doctor(model, probe=False)._found
