"""Writes what SmolLM2 prints, sound and with faults, as JSON lines for fitting and measuring the judge.

    python data/judge_outputs.py PART MODELS BENCHMARKS > PART.jsonl

PART is training, development or test. MODELS holds smol-Q8_0.gguf and smol-Q4_0.gguf, and BENCHMARKS the folders mmlu,
ifeval and humaneval. No two parts share a prompt, and the test has faults of its own. For the part llama.cpp, the
llama-completion on the PATH answers the test's prompts from a file that has 1 added to every norm.
"""

import csv
import gzip
import io
import json
import random
import shutil
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf

import workbench as wb
from workbench.engine.generation import decode_many
from workbench.engine.stems import Stems
from workbench.model import Model

FITTED = [
    "norm_plus_one", "norm_minus_one", "embedding_not_loaded", "rope_pairing", "gate_up_swapped", "weights_transposed",
    "nibble_order", "norm_plus_one@blk.0", "norm_plus_one@blk.2", "norm_plus_one@blk.11", "norm_plus_one@decode",
    "norm_minus_one@blk.11", "norm_minus_one@blk.28", "gate_up_swapped@blk.0", "gate_up_swapped@blk.2",
    "weights_transposed@blk.1", "weights_transposed@blk.29", "nibble_order@blk.0", "nibble_order@blk.11",
    "attention_scale:0.02", "rope_base:50",
]  # fmt: skip
UNSEEN = [
    "kv_heads_tiled", "qk_row_order", "shard_repeated", "embedding_bytes_as_floats", "nibble_sign", "norm_epsilon:1",
]  # fmt: skip
PARTS = {  # the faults, the outputs of each, and the outputs of the sound model
    "training": (FITTED, 48, 384),
    "development": (FITTED, 16, 96),
    "test": (FITTED[:7] + UNSEEN, 40, 240),
}
SAMPLERS: list[dict[str, Any]] = [{}, {}, {"temperature": 0.8, "top_k": 40, "top_p": 0.95}, {"temperature": 0.7}]
LENGTHS, BATCH = [32, 32, 48, 64, 64, 128], 48
UNLIKELY = 5.0  # nats a token to the sound model. Its own samples mostly cost under 3, and blind guessing 10.8.
LOOPING = 0.5  # of the runs of three tokens are repeats


def prompts(part: str, benchmarks: Path) -> list[tuple[str, bool]]:
    """Each with whether it is a chat."""
    with tarfile.open(benchmarks / "mmlu/mmlu.tar.gz") as archive:
        files = [archive.extractfile(name) for name in sorted(archive.getnames()) if name.endswith("_dev.csv")]
        questions = [row[0] for file in files if file for row in csv.reader(io.TextIOWrapper(file, "utf-8"))]
    requests = [json.loads(line)["prompt"] for line in (benchmarks / "ifeval/input_data.jsonl").open()]
    with gzip.open(benchmarks / "humaneval/HumanEval.jsonl.gz") as lines:
        problems = [json.loads(line)["prompt"] for line in lines]
    own = slice(list(PARTS).index(part), None, len(PARTS))
    return [
        *((" ".join(text.split()[:9]), False) for text in 2 * questions[own]),
        *((text[: text.index(":\n") + 1].strip(), False) for text in problems[own] if ":\n" in text),
        *((text, True) for text in questions[own] + requests[own] if len(text) < 200),
    ]


def measures(sound: Model, before: list[int], ids: list[int]) -> dict[str, Any]:
    """Whether an output is really broken is settled here, without the judge."""
    triples = list(zip(ids, ids[1:], ids[2:], strict=False))
    repeats = 1 - len(set(triples)) / len(triples) if triples else 0.0
    loss = float(sound.losses(before + ids, len(before)).mean()) if ids else 0.0
    return {"ids": ids, "loss": loss, "repeats": repeats, "broken": loss > UNLIKELY or repeats > LOOPING}


def outputs(part: str, models: Path, benchmarks: Path) -> Iterator[dict[str, Any]]:
    (faults, each, healthy), draw, asked = PARTS[part], random.Random(part), prompts(part, benchmarks)
    sound, nibbles = (wb.load(models / f"smol-{quant}.gguf", "cpu") for quant in ("Q8_0", "Q4_0"))
    for fault, count in [*((fault, each) for fault in faults), *[(None, BATCH)] * (healthy // BATCH)]:
        engine = (nibbles if "nibble" in fault else sound).with_fault(fault) if fault else sound
        cases = [(*case, draw.choice(SAMPLERS)) for case in draw.sample(asked, count)]
        sequences = [
            engine.begin(prompt, draw.choice(LENGTHS), chat=chat, seed=draw.getrandbits(32), **sampler)
            for prompt, chat, sampler in cases
        ]
        for _ in decode_many(Stems(engine.decoder), sequences):
            pass
        for (prompt, *_), sequence in zip(cases, sequences, strict=True):
            made = sequence.result(engine.backend.name)
            yield {"fault": fault, "prompt": prompt, "output": made.text} | measures(sound, made.prompt_ids, made.ids)


def from_llama_cpp(models: Path, benchmarks: Path) -> Iterator[dict[str, Any]]:
    draw, sound = random.Random(0), wb.load(models / "smol-Q8_0.gguf", "cpu")
    with tempfile.NamedTemporaryFile() as damaged:
        shutil.copyfile(models / "smol-Q8_0.gguf", damaged.name)
        for tensor in gguf.GGUFReader(damaged.name, "r+").tensors:
            if tensor.name.endswith("norm.weight"):
                tensor.data[:] += 1
        for seed, (prompt, chat) in enumerate(draw.sample(prompts("test", benchmarks), BATCH)):
            before = sound.encode(prompt, chat)
            command = ["llama-completion", "-m", damaged.name, "-p", sound.tokenizer.decode(before, special=True)]
            length, temperature = draw.choice(LENGTHS), 0.8 * (seed % 2)
            command += f"-no-cnv --no-display-prompt -c 512 -t 1 -s {seed} -n {length} --temp {temperature}".split()
            text = subprocess.run(command, capture_output=True, check=True).stdout.decode(errors="replace")
            ids = sound.tokenizer.encode(text, add_bos=False)
            yield {"fault": "llama.cpp", "prompt": prompt, "output": text} | measures(sound, before, ids)


if __name__ == "__main__":
    part, folders = sys.argv[1], map(Path, sys.argv[2:])
    for row in from_llama_cpp(*folders) if part == "llama.cpp" else outputs(part, *folders):
        print(json.dumps(row), flush=True)
