"""A card that is not there. It tests the code around the kernels, and says nothing of the kernels themselves."""

from types import SimpleNamespace

import pytest
import torch

from workbench.kernels import select
from workbench.kernels.quantized import FLOATS, Quant
from workbench.kernels.reference import Backend


@pytest.fixture
def card(monkeypatch):
    """PyTorch now finds a sound NVIDIA card. `card.spoil[kernel]` is a function that changes that kernel's input."""
    card = SimpleNamespace(capability=(9, 0), free=80e9, spoil={}, packs=0, most_packs=None)

    class StandIn(Backend):
        """Chooses between kernels, and rounds, as TritonBackend does."""

        name, on_gpu = "triton", True
        precision = blocks_only = "bfloat16"
        tuned = frozenset(Quant)

        def __init__(self, device, threads):
            super().__init__("cpu", threads)

        def pack(self, tensor):
            card.packs += 1
            if card.most_packs is not None and card.packs > card.most_packs:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            return torch.from_numpy(tensor.values()).view(tensor.rows, -1)

        def linear(self, x, *matrices):
            kernel = "matvec" if len(x) <= 4 else "matmul"
            if kernel == "matmul" and not self.is_precise and matrices[0].tensor.quant not in FLOATS:
                x = x.bfloat16().float()
            return [card.spoil.get(kernel, torch.clone)(x) @ matrix.packed.T for matrix in matrices]

        def attend(self, q, *rest):
            return super().attend(card.spoil.get("decode" if len(q) == 1 else "prefill", torch.clone)(q), *rest)

    real_class, empty = select.backend_class, torch.empty
    monkeypatch.delenv("WORKBENCH_BACKEND", raising=False)
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(select, "why_unavailable", lambda name: None)
    monkeypatch.setattr(select, "backend_class", lambda name: StandIn if name == "triton" else real_class(name))
    monkeypatch.setattr("workbench.model.backend_class", select.backend_class)
    monkeypatch.setattr(torch, "empty", lambda *shape, device=None, **more: empty(*shape, **more))
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: card.capability)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device=None: (card.free, 80e9))
    return card


def last_octet_lost(x):
    return x * (torch.arange(x.shape[1]) < x.shape[1] - 8)
