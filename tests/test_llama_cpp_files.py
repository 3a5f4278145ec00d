"""What llama.cpp's tools leave behind, as a side; and a build that cannot be used."""

import gc
import json
import re
import weakref

import numpy as np
import pytest
import torch
import transformers as hf
from checkpoints import perturbed
from stand_ins import write_checkpoint
from support import edited

import workbench as wb
from workbench.runners.layers import Rounding
from workbench.runners.opening import open_runner

LOG = wb.notebook.example_log().read_text()
IDS = list(range(3, 19))


@pytest.fixture(scope="module")
def shifted(tmp_path_factory):
    """The file that the log is of."""
    path = tmp_path_factory.mktemp("log") / "m.gguf"
    return edited(path, tensors={"blk.2.ffn_norm.weight": lambda w: w + 1})


@pytest.fixture(scope="module")
def novel():
    """Of an architecture that the workbench does not run."""
    return perturbed(hf.GPT2Config(vocab_size=51, n_embd=32, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=1))


def stamped(prefix):
    return lambda text: "".join(prefix.format(n // 20 % 60) + line for n, line in enumerate(text.splitlines(True)))


def saved(tmp_path, text):
    (tmp_path / "run.log").write_bytes(text.encode())
    return tmp_path / "run.log"


@pytest.mark.parametrize("way", [1, -1])
def test_a_log_names_the_layer_and_the_tensor(way):
    found = wb.compare(*["specimen:gemma2", wb.notebook.example_log()][::way])
    assert (found.ok, found.layer, found.suspects[0]) == (False, 2, "blk.2.ffn_norm.weight")
    assert (found.first_differing.value, found.first_differing.node) == ("blk.2.ffn_norm", "ffn_norm-2")
    assert json.loads(json.dumps(found.to_dict()))["suspects"] == found.suspects


@pytest.mark.parametrize(
    "as_saved",
    [
        lambda text: text,
        lambda text: "\ufeff" + text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "  \n").rstrip(),
        lambda text: re.sub(r"(?m)^[\d.]+ I ", "\x1b[32m\\g<0>\x1b[0m", text),
        lambda text: text[text.index("common_debug") :] + text,  # after a warm-up
        stamped("2026-03-04T05:06:{:02}.1234567Z "),
        stamped("build\tRun the tests\t2026-03-04T05:06:{:02}.1234567Z "),
        stamped("2026-03-04T05:06:{:02}.123456Z 01O "),
        stamped("[2026-03-04T05:06:{:02}.123Z] "),
        stamped("Mar {:2} 05:06:07 "),
        stamped("[{:5}.25] "),
        stamped("llama-1  | "),
        lambda text: text.replace(" ", "\xa0"),
    ],
)
def test_a_log_passes_against_its_own_file(tmp_path, shifted, as_saved):
    found = wb.compare(shifted, saved(tmp_path, as_saved(LOG)))
    assert found.ok and found.taps[-1].tap == "logits"
    assert found.summary.startswith("No mismatch in 43 taps. Not checked: the values that the log leaves out")


@pytest.mark.parametrize("share", [0.1, 0.37, 0.62, 0.9, 0.999])
def test_a_log_that_is_cut_short_neither_passes_nor_accuses(tmp_path, shifted, share):
    found = wb.compare(shifted, saved(tmp_path, LOG[: int(share * len(LOG))]))
    assert found.undecided and found.layer is None and "what follows" in found.summary


def test_a_log_that_is_cut_after_the_fault_shows_it(tmp_path):
    assert wb.compare("specimen:gemma2", saved(tmp_path, LOG[: int(0.9 * len(LOG))])).layer == 2


def test_a_log_without_its_ids_needs_the_text(tmp_path, shifted):
    path = saved(tmp_path, LOG[LOG.index("common_debug") :])
    with pytest.raises(wb.WorkbenchError, match="does not list its token ids"):
        wb.compare(shifted, path)
    with pytest.raises(wb.WorkbenchError, match=r"is of \d+ tokens, and the prompt has"):
        wb.compare(shifted, path, "All")
    assert wb.compare(shifted, path, "All human beings are").ok


def test_a_log_without_its_values_says_so(tmp_path):
    with pytest.raises(wb.WorkbenchError, match="values are missing"):
        wb.compare("specimen:gemma2", saved(tmp_path, "\n".join(re.findall(".*cb_eval.*", LOG))))


def test_a_log_with_no_node_shows_its_end(tmp_path):
    with pytest.raises(wb.WorkbenchError, match=r"shows no node.*failed to load model"):
        wb.compare("specimen:gemma2", saved(tmp_path, "a" * 500_000 + "\nmain: failed to load model\n"))


def base_file(path, logits):
    """One chunk, as llama-perplexity writes it."""
    rows = logits[len(IDS) // 2 : -1]
    least = np.maximum(rows.min(1), rows.max(1) - 16)
    scales, totals = (rows.max(1) - least) / 65535, np.log(np.exp(rows).sum(1))
    parts = [b"_logits_", np.array([len(IDS), rows.shape[1], 1, *IDS], "<i4").tobytes()]
    for row, low, scale, total in zip(rows, least, scales, totals, strict=True):
        levels = np.pad(((row - low) / scale).round().clip(0), (0, len(row) % 2))
        parts += [np.array([scale, low - total], "<f4").tobytes(), levels.astype("<u2").tobytes()]
    path.write_bytes(b"".join(parts))
    return path


@pytest.mark.parametrize("right", [True, False])
def test_saved_logits_against_any_checkpoint(tmp_path, novel, right):
    with torch.no_grad():
        logits = novel(torch.tensor([IDS])).logits[0].numpy() * (1 if right else 2)
    logits[-1].tofile(tmp_path / "llamacpp-m.bin")
    np.array(IDS, "<i4").tofile(tmp_path / "llamacpp-m-tokens.bin")
    for side in tmp_path, tmp_path / "llamacpp-m-tokens.bin", base_file(tmp_path / "base", logits):
        found = wb.compare(novel, side)
        assert (found.ok, found.first_mismatch) == (right, None if right else "logits")


def test_one_layers_values_are_held_at_a_time(novel):
    earlier, layers = [], []

    def settle(stage):
        gc.collect()
        assert not any(value() for value in earlier) and all(len(value.rows) == 13 for value in stage.values)
        earlier.extend(map(weakref.ref, stage.values))
        layers.append(stage.layer)

    open_runner(novel).walk(IDS[:13], {32, 128}, Rounding(1e-3), settle)
    assert layers == [-1, 0, 1, None] and len(earlier) > 20


def test_a_base_file_that_is_cut_off(tmp_path, novel):
    path = base_file(tmp_path / "base", np.random.default_rng(0).normal(size=(len(IDS), 51)))
    for size in 300, 10:
        path.write_bytes(path.read_bytes()[:size])
        with pytest.raises(wb.WorkbenchError, match="cut off"):
            wb.compare(novel, path)


def test_an_architecture_that_one_side_lacks_says_what_to_do(tmp_path, novel):
    with pytest.raises(wb.WorkbenchError, match="different models"):
        wb.compare(novel, "specimen:gemma2")
    with pytest.raises(wb.WorkbenchError, match=r"'novel' cannot be run.*--llama-cpp"):
        wb.compare(novel, edited(tmp_path / "m.gguf", keys={"general.architecture": "novel"}))
    (tmp_path / "config.json").write_text('{"model_type": "novel"}')
    with pytest.raises(wb.WorkbenchError, match="Install a transformers that has this architecture"):
        wb.compare(tmp_path, "specimen:gemma2")


def test_a_build_that_cannot_be_used_says_what_to_do(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    for added, words in [
        ([], "There is no folder"),
        (["README"], "holds no libllama. Build it"),
        (["build/src/libllama.a"], "not its headers"),
        (["include/llama.h", "ggml/include/ggml.h"], "No C compiler: no-such-cc"),
    ]:
        for name in added:
            (tmp_path / "llama" / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / "llama" / name).touch()
        with pytest.raises(wb.WorkbenchError, match=words):
            wb.llama_cpp("specimen:gemma2", build=tmp_path / "llama")


def test_products_that_agree_only_within_a_logs_digits_do_not_show_float16(tmp_path, gemma2):
    write_checkpoint(tmp_path, gemma2)  # whose weights the log's file holds exactly, and multiplies in int8
    found = wb.compare(tmp_path, wb.notebook.example_log())
    assert found.undecided and "state the precision" in found.summary
    assert wb.compare(tmp_path, wb.notebook.example_log(), precision="int8").layer == 2
