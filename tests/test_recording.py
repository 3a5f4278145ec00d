"""A replayed decoding step gives the very logits of one that runs its Python."""

import threading

import pytest
import torch

import workbench as wb
from workbench.kernels.cpu import backend
from workbench.kernels.cpu.backend import CpuBackend

DENSE = ["gemma2", "gemma3", "gemma4-shared-kv", "llama3", "mistral3", "phi3", "qwen2", "qwen35"]
WITH_EXPERTS = ["qwen3moe", "qwen35moe", "gemma4-experts", "gpt-oss"]


def decode(decoder, sequences=1, steps=70):  # the cache grows at 64
    step = decoder.stepper(*(decoder.new_cache() for _ in range(sequences)))
    return torch.cat([step(*range(token, token + sequences)) for token in range(20, 20 + steps)])


def assert_replay_is_eager(model, monkeypatch, sequences=1, steps=70):
    decoder = model.decoder.decoding
    found = decode(decoder, sequences, steps)
    monkeypatch.setattr(decoder, "capturable", False)
    torch.testing.assert_close(found, decode(decoder, sequences, steps), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("sequences", [1, 3])
@pytest.mark.parametrize("case", DENSE + WITH_EXPERTS)
def test_each_family(shared, monkeypatch, case, sequences):
    model = wb.load(shared / f"cases/parity/{case}.gguf", "cpu")
    assert model.decoder.capturable
    assert_replay_is_eager(model, monkeypatch, sequences, steps=min(70, model.config.context_length))


def test_each_fault_and_the_precise_twin(gemma2, monkeypatch):
    for fault in wb.FAULTS.values():
        if not fault.why_not(gemma2.parts):
            assert_replay_is_eager(gemma2.with_fault(fault), monkeypatch, steps=5)
    assert_replay_is_eager(gemma2.precise(), monkeypatch, steps=5)


def test_python_runs_once_for_each_size_of_the_cache(gemma2, monkeypatch):
    runs, forward = [], gemma2.decoder.forward
    monkeypatch.setattr(gemma2.decoder, "forward", lambda *arguments: runs.append(1) or forward(*arguments))
    decode(gemma2.decoder)
    assert len(runs) == 2


def test_a_subclass_is_called_at_every_step():
    class Counting(CpuBackend):
        calls = 0

        def embed(self, table, ids):
            self.calls += 1
            return super().embed(table, ids)

    decode(wb.load("specimen:gemma2", counting := Counting()).decoder, steps=5)
    assert counting.calls == 5


def test_another_threads_calls_are_not_recorded():
    strays = []

    def step():
        (thread := threading.Thread(target=backend.call, args=[lambda: strays.append(1)])).start()
        thread.join()
        return torch.zeros(1)

    replay = backend.recorded(step)
    replay(), replay()
    assert strays == [1]
