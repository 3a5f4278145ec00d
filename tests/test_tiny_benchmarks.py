"""Stand-ins for ten large published models: other programs run them, and bugs show in them."""

import copy
import json
import os
from functools import cache
from pathlib import Path

import converting
import pytest
import torch
import wrong_engines
from large_models import CONFIGS, write_config
from support import peer

import workbench as wb
from workbench.runners.checkpoint import open_checkpoint
from workbench.shrink.checkpoint import built
from workbench.shrink.config import flattened, loadable, put

pytestmark = pytest.mark.benchmark
IDS = torch.randint(2048, (1100,), generator=torch.Generator().manual_seed(0)).tolist()  # past the longest window
EXPERT_COUNTS = ("n_routed_experts", "num_experts", "num_local_experts")
# llama.cpp takes these to have their defaults, whatever the checkpoint says, and a stand-in shows that.
IGNORED = {"Kimi-K2": {"beta_fast": 32.0}, "gpt-oss-120b": {"truncate": True}}
TURNS = 1 if os.environ.get("WORKBENCH_ALL_BUGS") else 4  # each model takes every fourth bug, to save minutes
SAME = 0.002  # the median relative error that float16 leaves
SHOWS = 0.01  # ten times that of an engine in float16


def error(logits, expected):
    return (logits - expected).norm(dim=1) / expected.norm(dim=1)


def in_llama_cpp(path):
    return torch.cat(list(wb.llama_cpp(path, peer("llama")).simulate([IDS[:40]], None)))


@torch.no_grad()
def logits_of(model, ids):
    return model.eval()(input_ids=torch.tensor([ids])).logits[0].float()


def with_settings(model, config, changes):
    config = copy.deepcopy(config)
    for name, value in changes.items():
        put(config, name, value)
    changed = built(config, "cpu")
    changed.load_state_dict(model.state_dict())
    return changed


def test_they_load_convert_and_run_in_llama_cpp_as_in_transformers(tmp_path):
    made = [wb.tiny(write_config(tmp_path / "source", config), tmp_path / name) for name, config in CONFIGS.items()]
    for name, stand_in, path in zip(CONFIGS, made, converting.convert(*made), strict=True):
        assert max(stand_in.size, path.stat().st_size) < 200e6, name
        model, theirs = open_checkpoint(stand_in.path), in_llama_cpp(path)
        if name in IGNORED:
            assert error(theirs, logits_of(model, IDS[:40])).median() > SAME, name
            changes = {f"rope_scaling.{key}": value for key, value in IGNORED[name].items()}
            model = with_settings(model, json.loads((tmp_path / name / "config.json").read_text()), changes)
        assert error(theirs, logits_of(model, IDS[:40])).median() < SAME, name


def test_those_of_their_ggufs_headers_run_in_llama_cpp(tmp_path):
    """The converter writes each header at the full size, but for the number of experts, which would take it minutes."""
    folders = []
    for name, published in CONFIGS.items():
        config = loadable(name, copy.deepcopy(published)) | {key: 16 for key in EXPERT_COUNTS if key in published}
        folders.append(converting.write_hollow(write_config(tmp_path / name, config), built(config, "meta")))
    for header in converting.convert(*folders):
        (header.with_suffix("") / "model.safetensors").unlink()
        stand_in = wb.tiny(header, tmp_path / "tiny.gguf")
        assert stand_in.size < 200e6 and 2 < in_llama_cpp(stand_in.path).std() < 4, header.name


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """With a small vocabulary, since the head would otherwise take nearly all of the time."""
    folder = tmp_path_factory.mktemp("stand-ins")
    sources = {name: write_config(folder / "of" / name, config, vocab_size=2048) for name, config in CONFIGS.items()}
    return {name: wb.tiny(source, folder / name).path for name, source in sources.items()}


def test_check_finds_the_bugs_that_are_in_no_table(stand_ins, tmp_path):
    missed, tried = [], 0
    for index, (name, path) in enumerate(stand_ins.items()):
        model = open_checkpoint(path)
        with wrong_engines.sound(model) as engine:
            twin = wb.check(path, engine, context=720)  # just past the last of the bugs
        assert twin.ok, (name, twin.summary)
        twin.save_baseline(tmp_path / f"{name}.npz")
        bugs = wrong_engines.applying(model)[index % TURNS :: TURNS]
        missed += [(name, bug) for bug in wrong_engines.missed(model, tmp_path / f"{name}.npz", bugs)]
        tried += len(bugs)
    assert len(missed) <= 0.04 * tried, missed


def mistakes(config):
    """Yields, for each mechanism that the config has, the setting with which an engine would leave it out."""
    for name, value in flattened(config).items():
        wrong = {
            "rope_theta": 1e3, "sliding_window": 4096, "routed_scaling_factor": 1.0, "norm_topk_prob": False,
            "num_experts_per_tok": 2, "topk_group": config.get("n_group"), "final_logit_softcapping": None,
            "factor": 1.0, "query_pre_attn_scalar": 128, "rms_norm_eps": 1e-4,
        }.get(name.rpartition(".")[2], value)  # fmt: skip
        if wrong != value:
            yield name, wrong


@pytest.mark.parametrize("name", CONFIGS)
def test_each_mechanism_moves_the_logits(stand_ins, name):
    config = json.loads(Path(stand_ins[name], "config.json").read_text())
    model = open_checkpoint(stand_ins[name])

    @cache
    def expected(length):
        return logits_of(model, IDS[:length])

    def effect(changed, length=200):
        """The least by which 16 of the positions move."""
        return float(error(logits_of(changed, IDS[:length]), expected(length)).topk(16).values.min())

    effects = {}
    for key, wrong in mistakes(config):
        length = flattened(config)[key] + 64 if "window" in key else 200
        effects[key] = effect(with_settings(model, config, {key: wrong}), length)
    for kind in "sinks", "correction_bias", "proj.bias", "proj_bias", "q_norm", "A_log", "shared_expert":
        if tensors := [each for key, each in model.state_dict().items() if kind in key and "vision" not in key]:
            kept = [each.clone() for each in tensors]
            for each in tensors:
                each.fill_(each.mean() if kind == "q_norm" else -30 if kind == "sinks" else 0)
            effects[kind] = effect(model)
            for each, values in zip(tensors, kept, strict=True):
                each.copy_(values)
    print(name, {key: round(value, 3) for key, value in effects.items()})
    assert len(effects) >= 3 and min(effects.values()) > SHOWS, effects
