"""`tiny`: what it reads, what it keeps, and where it writes."""

import hashlib
import json
import os
import re
import subprocess
import sys

import checkpoints
import gguf
import numpy as np
import pytest
import torch
from large_models import CONFIGS, GLOBAL, LOCAL, model, write_config
from safetensors.torch import load_file
from servers import serve
from support import edited, peer, run

import workbench as wb
from workbench.files.container import open_gguf
from workbench.files.header import parse_header
from workbench.files.source import resolve
from workbench.runners.checkpoint import open_checkpoint
from workbench.shrink import plan, weights

SPECIMEN = resolve("specimen:gemma3")
SMALL = model("llama", "LlamaForCausalLM", 32, 4096, 14336, (32, 8), 512, 4096)
slow = pytest.mark.slow


def header_of(path):
    data = path.read_bytes()
    return data[: parse_header(data).data_start]


def large_header(path, architecture="llama", vocabulary=512, experts=0, extra=None, **keys):
    """Only the header, of 61 layers whose 64 heads add up to their width."""
    writer, width, inner = gguf.GGUFWriter(path, architecture), 8192, 2048
    keys = {
        "block_count": 61, "context_length": 4096, "embedding_length": width, "feed_forward_length": inner,
        "attention.head_count": 64, "attention.head_count_kv": 8, "rope.dimension_count": 128,
        **({"expert_count": experts, "expert_used_count": 8} if experts else {}), **keys,
    }  # fmt: skip
    for key, value in keys.items():
        writer.add_uint32(f"{architecture}.{key}", value)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("llama")
    writer.add_token_list([f"w{id}" for id in range(vocabulary)])
    stack, suffix = ((experts,), "_exps") if experts else ((), "")
    layer = {
        "attn_norm": (width,), "attn_q": (width, width), "attn_k": (1024, width), "attn_v": (1024, width),
        "attn_output": (width, width), "ffn_norm": (width,), f"ffn_gate{suffix}": (*stack, inner, width),
        f"ffn_up{suffix}": (*stack, inner, width), f"ffn_down{suffix}": (*stack, width, inner),
        **({"ffn_gate_inp": (experts, width)} if experts else {}), **(extra or {}),
    }  # fmt: skip
    shapes = {"token_embd": (vocabulary, width), "output": (vocabulary, width), "output_norm": (width,)}
    for index in range(61):
        shapes |= {f"blk.{index}.{kind}": shape for kind, shape in layer.items()}
    for name, shape in shapes.items():
        writer.add_tensor_info(f"{name}.weight", shape, np.dtype(np.float16), 2 * int(np.prod(shape)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize("name", ["gemma2", "gemma3", "gemma4"])
def test_a_specimens_stand_in_has_its_layers_and_its_tokenizer(tmp_path, name):
    source, made = wb.load(f"specimen:{name}"), wb.load(wb.tiny(f"specimen:{name}", tmp_path / "t.gguf"))
    kinds = [[(spec.mixer.window, spec.mixer.head_dim) for spec in each.config.layer_specs] for each in (source, made)]
    assert kinds[0] == kinds[1] and made.tokenizer.encode("All human") == source.tokenizer.encode("All human")
    assert 2 < made.logits("All human beings are born free").std() < 4


def test_parts_of_characters_are_not_drawn(tmp_path):
    assert weights.fragments({"Ġ": 0, "Ã": 1, "Ã©": 2, "<｜end｜>": 3}) == [1]
    made = wb.load(wb.tiny(SPECIMEN, tmp_path / "t.gguf"))
    leaders = made.logits(list(range(300, 400))).topk(20).indices.unique().tolist()
    assert b"".join(map(made.tokenizer.piece, leaders)).decode()


def test_the_header_alone_gives_the_same_bytes(tmp_path):
    (tmp_path / "start").write_bytes(header_of(SPECIMEN))
    wb.tiny(SPECIMEN, tmp_path / "a.gguf"), wb.tiny(tmp_path / "start", tmp_path / "b.gguf")
    assert (tmp_path / "a.gguf").read_bytes() == (tmp_path / "b.gguf").read_bytes()
    (tmp_path / "start").write_bytes(header_of(SPECIMEN)[:-100])
    with pytest.raises(wb.WorkbenchError, match="start: The file is cut off"):
        wb.tiny(tmp_path / "start", tmp_path / "c.gguf")


def test_heads_keep_their_size_and_grouping(tmp_path):
    made = wb.tiny(large_header(tmp_path / "h.gguf", nextn_predict_layers=1), tmp_path / "t.gguf")
    attention = wb.load(made).config.attention[0]
    assert (attention.head_dim, attention.num_heads, attention.num_kv_heads) == (128, 16, 2)
    assert made.shrunk["llama.block_count"] == (61, 8) and made.shrunk["llama.nextn_predict_layers"] == (1, 0)
    assert "llama.embedding_length" in made.summary and "draft further tokens" in repr(made)


@slow
def test_the_largest_vocabulary_and_384_experts_fit(tmp_path):
    made = wb.tiny(large_header(tmp_path / "h.gguf", vocabulary=262144, experts=384), tmp_path / "t.gguf")
    config = wb.load(made).config
    assert made.size < 200e6 and (config.vocab_size, config.layer_specs[0].experts.count) == (262144, 384)


def test_an_unknown_architecture_with_an_unknown_tensor_keeps_all_its_heads(tmp_path):
    keys = {"attention.key_length": 128, "novel_setting": 7}
    header = large_header(tmp_path / "h.gguf", "novel", extra={"head_mixer": (64, 8192)}, **keys)
    made = wb.tiny(header, tmp_path / "t.gguf")
    file = open_gguf(made)
    assert file.tensors["blk.0.attn_q.weight"].shape == (8192, 128) and file.metadata["novel.novel_setting"] == 7
    assert file.tensors["blk.0.head_mixer.weight"].shape == (64, 128) and "head_mixer" in made.not_checked[-1]


@slow
def test_where_the_width_is_the_sum_of_the_heads_it_stays_so_and_a_lost_grouping_is_told(tmp_path):
    made = wb.tiny(large_header(tmp_path / "h.gguf", "qwen2", vocabulary=152064), tmp_path / "t.gguf")
    config = wb.load(made).config
    assert (config.hidden_size, config.attention[0].num_heads, config.attention[0].head_dim) == (256, 2, 128)
    assert "groups of 8 heads" in repr(made)


def test_ropes_divisors_are_copied_if_they_are_there(tmp_path):
    source = open_gguf("specimen:gemma4")
    divisors = source.tensors["rope_freqs.weight"].values() * 2
    changed = edited(tmp_path / "m.gguf", "specimen:gemma4", tensors={"rope_freqs.weight": lambda x: 2 * x})
    made = wb.tiny(changed, tmp_path / "t.gguf")
    assert np.array_equal(open_gguf(made).tensors["rope_freqs.weight"].values(), divisors) and "made up" not in repr(
        made
    )
    changed.write_bytes(header_of(changed))
    assert "made up" in repr(wb.tiny(changed, tmp_path / "t.gguf"))


@slow
@pytest.mark.parametrize("case", checkpoints.CASES)
def test_the_workbench_runs_the_stand_in_of_each_family(tmp_path, case):
    source = checkpoints.write(tmp_path / "m.gguf", case, checkpoints.random_model(case))
    assert 1.5 < wb.load(wb.tiny(source, tmp_path / "t.gguf")).logits(list(range(40))).std() < 4.5


@slow
def test_a_split_needs_the_start_of_every_part(tmp_path):
    split = [peer("llama/bin/llama-gguf-split"), "--split-max-tensors", "30", SPECIMEN, tmp_path / "m"]
    subprocess.run(split, check=True, capture_output=True)
    parts = sorted(tmp_path.glob("m-*"))
    for part in parts:
        part.write_bytes(header_of(part))
    made, whole = open_gguf(wb.tiny(parts[1], tmp_path / "t.gguf")), open_gguf(wb.tiny(SPECIMEN, tmp_path / "w.gguf"))
    assert len(parts) > 2 and made.sha256() == whole.sha256()
    parts[-1].unlink()
    with pytest.raises(wb.WorkbenchError, match="the start of every part"):
        wb.tiny(parts[0], tmp_path / "t.gguf")


@pytest.mark.parametrize(
    ("settings", "kept"),
    [
        ({"layer_types": ([LOCAL] * 5 + [GLOBAL]) * 10}, {"layer_types": ([LOCAL] * 5 + [GLOBAL]) * 2}),
        ({"full_attn_idxs": [2, 5, 8, 57]}, {"num_hidden_layers": 7, "full_attn_idxs": [2, 5]}),
        ({"a.full_attn_layers": [4, 8, 12, 60]}, {"num_hidden_layers": 8, "a.full_attn_layers": [4, 8]}),
        ({"hybrid_override_pattern": "ME*" * 20}, {"hybrid_override_pattern": "ME*ME*"}),
        ({"num_kv_shared_layers": 50}, {"num_hidden_layers": 12, "num_kv_shared_layers": 2}),
    ],
)
def test_two_layers_of_each_kind_are_kept(settings, kept):
    settings = {"num_hidden_layers": 60} | settings
    depth = plan.layers_to_keep(plan.layer_kinds(settings, [None] * 60), 2, 4)
    assert dict(plan.shallower(settings, depth)).items() >= kept.items()


@slow
def test_a_checkpoint_keeps_the_publishers_keys_names_and_tokenizer(tmp_path):
    published = CONFIGS["Kimi-K2"] | {"vocab_size": 512, "n_routed_experts": 16, "a_remark": [1, 2]}
    source = write_config(tmp_path / "source", published)
    for name in "tokenizer_config.json", "modeling_deepseek.py", "model.safetensors.index.json":
        (source / name).write_text("{}")
    state = torch.get_rng_state()
    made = wb.tiny(source / "config.json", tmp_path / "a")
    config = json.loads((tmp_path / "a/config.json").read_text())
    assert {key for key in published | config if published.get(key) != config.get(key)} == made.shrunk.keys() == {
        "model_type", "num_hidden_layers", "hidden_size", "intermediate_size", "moe_intermediate_size", "q_lora_rank",
        "num_attention_heads", "num_key_value_heads", "quantization_config", "auto_map",
    }  # fmt: skip
    files = {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()}
    assert sorted(files) == ["config.json", "model.safetensors", "tiny.json", "tokenizer_config.json"]
    assert "model.layers.3.mlp.experts.15.up_proj.weight" in load_file(tmp_path / "a/model.safetensors")
    assert torch.equal(state, torch.get_rng_state()) and open_checkpoint(made.path)
    wb.tiny(source, tmp_path / "a")
    assert {path.name: path.read_bytes() for path in (tmp_path / "a").iterdir()} == files


@slow
def test_what_transformers_would_not_save_as_published_is(tmp_path):
    hybrid = write_config(tmp_path / "a", CONFIGS["Qwen3-Next-80B-A3B"], vocab_size=512, num_experts=16)
    names = load_file(f"{wb.tiny(hybrid, tmp_path / 'b').path}/model.safetensors")
    assert {"mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight"} <= set(names)
    text = CONFIGS["Qwen3-235B-A22B"] | {"model_type": "qwen3_vl_moe_text", "vocab_size": 512, "num_experts": 16}
    made = wb.tiny(write_config(tmp_path / "c", {"model_type": "qwen3_vl_moe", "text_config": text}), tmp_path / "d")
    name = "model.language_model.layers.0.mlp.experts.gate_up_proj"
    stored = load_file(tmp_path / "d/model.safetensors")[name]
    assert torch.equal(stored.mT.float(), open_checkpoint(made.path).state_dict()[name])


@slow
@pytest.mark.parametrize(
    ("config", "said"),
    [
        ({"model_type": "novel", "auto_map": {"AutoConfig": "its.Own"}}, "transformers lacks .* 'novel'.*GGUF"),
        ({"hidden_size": 4}, "names no model_type"),
        (SMALL | {"hidden_size": "wide"}, "transformers cannot build"),
        (SMALL | {"vocab_size": 10**8}, "The smallest stand-in .* would take"),
    ],
)
def test_a_config_that_cannot_be_shrunk_is_refused_and_leaves_nothing(tmp_path, config, said):
    with pytest.raises(wb.WorkbenchError, match=said):
        wb.tiny(write_config(tmp_path / "source", config), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["source"]


def test_only_an_earlier_stand_in_is_replaced(tmp_path):
    mine, source = edited(tmp_path / "mine.gguf"), write_config(tmp_path / "source", SMALL)
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes/config.json").write_text("{}")
    made = wb.tiny(mine, tmp_path / "t.gguf")
    assert wb.tiny(mine, tmp_path / "t.gguf") == made
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for given, out, said in [
        (SPECIMEN, mine, "not a GGUF that `tiny` wrote"),
        (made, made, "is an input"),
        (SPECIMEN, source, "it is a folder"),
        (source, source, "is an input"),
        (source, mine, "must be a folder"),
        (source, tmp_path / "notes", "holds config.json"),
        (source, tmp_path / "absent/out", "No such file"),
        (tmp_path / "notes/config.json", tmp_path / "out", "names no model_type"),
    ]:
        with pytest.raises(wb.WorkbenchError, match=said):
            wb.tiny(given, out)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


@slow
def test_the_command(tmp_path):
    done = run("tiny", large_header(tmp_path / "h.gguf"), "-o", tmp_path / "t.gguf", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["shrunk"]["llama.embedding_length"] == [8192, 128]


FROM_THE_HUB = """
import sys, workbench as wb
for number, source in enumerate(sys.argv[1:]):
    try:
        print(wb.tiny(source, str(number)).architecture)
    except wb.WorkbenchError as error:
        print(error)
"""


@slow
def test_from_the_hub_no_weights_are_fetched(tmp_path):
    header = large_header(tmp_path / "h.gguf", vocabulary=100000).read_bytes()
    files = {"m-Q8_0.gguf": header + bytes(20 << 20), "config.json": json.dumps(SMALL).encode()}
    files |= {"tokenizer.json": b"{}", "model.safetensors": b"weights"}
    sent = dict.fromkeys(files, 0)

    def hub(request):
        if "/tree/" in request.path:
            tree = [{"type": "file", "path": name, "size": len(data), "oid": "b" * 40} for name, data in files.items()]
            return 200, json.dumps(tree).encode(), {}
        if request.path.startswith("/api/"):
            siblings = [{"rfilename": name} for name in files]
            return 200, json.dumps({"id": "o/r", "sha": "a" * 40, "siblings": siblings}).encode(), {}
        if "/gated/" in request.path:
            return 401, b"{}", {"X-Error-Code": "GatedRepo"}
        name = request.path.rpartition("/")[2]
        status, data = 200, files[name]
        if asked := re.fullmatch(r"bytes=(\d+)-(\d+)", request.headers.get("Range", "")):
            status, data = 206, data[int(asked[1]) : int(asked[2]) + 1]
        sent[name] += len(data)
        return status, data, {"X-Repo-Commit": "a" * 40, "ETag": f'"{hashlib.sha256(files[name]).hexdigest()}"'}

    with serve(hub) as url:
        kept = {key: value for key, value in os.environ.items() if not re.search("^HF_|(?i:proxy)", key)}
        done = subprocess.run(
            [sys.executable, "-c", FROM_THE_HUB, "o/r:Q8_0", "hf:o/r", "o/gated:Q8_0"], cwd=tmp_path, text=True,
            env=kept | {"HF_ENDPOINT": url, "HF_HOME": str(tmp_path / "cache")}, capture_output=True,
        )  # fmt: skip
    *architectures, gated = done.stdout.splitlines() or [done.stderr]
    assert architectures == ["llama", "llama"] and "is gated" in gated, done.stderr
    assert sent["m-Q8_0.gguf"] <= len(header) + (1 << 20) and sent["model.safetensors"] == 0
    assert (tmp_path / "1/tokenizer.json").exists()
