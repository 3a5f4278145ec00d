"""The files that the manual's examples name, all made from specimen:gemma2."""

import json
import runpy
import shutil
import sys

import gguf
import torch
import transformers as hf
from support import PEERS, ROOT, edited
from validation.validation_samples import write_data

import workbench as wb
from workbench.files.source import resolve

SPECIMEN, PROMPT = "specimen:gemma2", "All human beings are born"
ENGINE = """
import workbench as wb

model = wb.load("model.gguf", "reference")


def run(chunks):
    return model.logits(sum(chunks, []))
"""
PROGRAM = f"""#!{sys.executable}
import json, sys
from my_engine import run

for line in sys.stdin:
    sys.stdout.buffer.write(run(json.loads(line)).numpy().tobytes())
"""


def write_checkpoint(folder, model):
    checkpoint = runpy.run_path(str(ROOT / "data/train.py"))["build"]("gemma2")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.GEMMA2, checkpoint.config.num_hidden_layers)
    for name, weight in checkpoint.named_parameters():
        stored = model.tensors[names.get_name(name, try_suffixes=[".weight"])].values()
        weight.data = torch.tensor(stored - ("norm" in name))  # a GGUF holds the +1
    checkpoint.save_pretrained(folder)


def write_tokenizer(folder, model):
    """As transformers reads it from the GGUF."""
    path = model.file.paths[0]
    hf.AutoTokenizer.from_pretrained(path.parent, gguf_file=path.name).save_pretrained(folder)
    hf.GenerationConfig(eos_token_id=sorted(model.tokenizer.stop_ids)).save_pretrained(folder)


def write_all(folder):
    model, kernels = wb.load(SPECIMEN, "reference"), wb.kernels
    for name in "model.gguf", "Q4_0.gguf":
        shutil.copy(resolve(SPECIMEN), folder / name)
    matrices = {name: tensor.values() for name, tensor in model.tensors.items() if tensor.rows > 1}
    for name, quant in ("f16.gguf", kernels.Quant.F16), ("Q8_0.gguf", kernels.Quant.Q8_0):
        edited(folder / name, tensors={name: kernels.QuantizedTensor.of(x, quant) for name, x in matrices.items()})
    write_checkpoint(folder / "checkpoint", model)
    write_data(folder / "data-sets")

    output = model.generate(PROMPT, 24).text
    (folder / "output.txt").write_text(output)
    (folder / "samples.jsonl").write_text(json.dumps({"prompt": PROMPT, "output": output}))
    model.trace(PROMPT).save(folder / "mine.npz")
    shutil.copy(wb.notebook.example_log(), folder / "run.log")
    shutil.copy(ROOT / "data/udhr/eng.txt", folder / "wiki.test.raw")

    (folder / "my_engine.py").write_text(ENGINE)
    (folder / "my-engine").write_text(PROGRAM)
    (folder / "my-engine").chmod(0o755)
    (folder / "llama.cpp").symlink_to(PEERS / "llama")
