"""A recorded step outlives its sequences. The cpu back end's recordings stand in for graphs: both hold addresses."""

from dataclasses import replace

import pytest

import workbench as wb
from workbench.engine.generation import decode_many
from workbench.engine.stems import Stems
from workbench.kernels.cpu.backend import CpuBackend


@pytest.fixture
def recordings(monkeypatch):
    """Gains an item for each step that is recorded."""
    made, capture = [], CpuBackend.capture
    monkeypatch.setattr(CpuBackend, "capture", lambda *arguments: made.append(1) or capture(*arguments))
    return made


def keeping(model):
    twin = replace(model, backend=CpuBackend())
    twin.backend.on_gpu = True
    return twin


def test_generating_again_records_nothing(gemma3, recordings):
    prompts = ["Everyone has the right to life, liberty and", "All", "No one shall be"]
    expected, model = [gemma3.generate(prompt, 12).ids for prompt in prompts], keeping(gemma3)
    recordings.clear()
    assert [model.generate(prompt, 12).ids for prompt in prompts] == expected and len(recordings) == 1


def test_two_streams_at_once_do_not_share_a_cache(gemma3):
    model, prompts = keeping(gemma3), ["Everyone", "No one"]
    model.generate("All", 4)
    together = zip(*zip(*(model.stream(prompt, 8) for prompt in prompts), strict=False), strict=True)
    assert all(gemma3.generate(p, 8).text.startswith("".join(each)) for p, each in zip(prompts, together, strict=True))


def rolling_batch(model, stem):
    sequences = [model.begin([*stem, *range(300 + i, 320 + i)], 3 + i % 11 * 3) for i in range(24)]
    assert len(list(decode_many(Stems(model.decoder), sequences))) == 24
    return [sequence.ids for sequence in sequences]


@pytest.mark.parametrize("stem", [(), range(280, 290)])
def test_a_batch_is_recorded_again_only_when_it_has_halved(gemma3, recordings, stem):
    expected, before = rolling_batch(gemma3, stem), len(recordings)
    assert rolling_batch(keeping(gemma3), stem) == expected
    assert len(recordings) - before <= 5 < before


@pytest.mark.slow
@pytest.mark.parametrize("case", ["qwen35", "phi3"])  # a recurrent state, and LongRoPE
def test_nothing_of_one_sequence_reaches_the_next(tmp_path, case):
    pytest.importorskip("transformers", "5", reason="needs the compare extra")
    import checkpoints

    model = wb.load(checkpoints.write(tmp_path / "m.gguf", case, checkpoints.random_model(case)), "cpu")
    kept, long = keeping(model), model.config.rope.long_after or 20
    for tokens, new in (long, 12), (3, 4), (long, 12):
        ids = list(range(300, 300 + tokens))
        assert kept.generate(ids, new).ids == model.generate(ids, new).ids
    assert rolling_batch(kept, range(280, 290)) == rolling_batch(model, range(280, 290))
