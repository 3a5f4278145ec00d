"""Runs llama.cpp's converter on checkpoints with no tokenizer, and on some with no weights. Each gives FOLDER.gguf."""

import json
import math
import os
import subprocess
import sys
from pathlib import Path

HOLLOW = "hollow"  # a file of this name says that the weights are holes, and that only a header is wanted


def write_hollow(folder, model):
    """Saves a model that was made on the meta device: a sparse file has its shapes, and takes no room."""
    from transformers.core_model_loading import revert_weight_conversion

    from workbench.shrink.modules import transposed

    for stack in transposed(model):
        stack.data = stack.data.mT
    tensors, header, end = model.state_dict(), {}, 0
    for name in model.all_tied_weights_keys:
        del tensors[name]
    for name, tensor in revert_weight_conversion(model, tensors).items():
        start, end = end, end + 2 * math.prod(tensor.shape)
        header[name] = {"dtype": "BF16", "shape": list(tensor.shape), "data_offsets": [start, end]}
    text = json.dumps(header).encode()
    with (folder / "model.safetensors").open("wb") as stream:
        stream.write(len(text).to_bytes(8, "little") + text)
        stream.truncate(8 + len(text) + end)
    (folder / HOLLOW).touch()
    return folder


def convert(*folders):
    """In a process of its own, since the converter needs the gguf package that it comes with."""
    from support import peer

    source = peer("src/*/vendor/llama.cpp")
    environment = os.environ | {"PYTHONPATH": f"{source}{os.pathsep}{source / 'gguf-py'}"}
    done = subprocess.run([sys.executable, __file__, *folders], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return [Path(f"{os.fspath(folder)}.gguf") for folder in folders]


def set_plain_vocabulary(self):
    """The converter takes only the tokenizers that it knows."""
    self.gguf_writer.add_tokenizer_model("llama")
    self.gguf_writer.add_token_list([f"w{id}" for id in range(self.hparams["vocab_size"])])


def convert_here(folder):
    import gguf
    from conversion import get_model_class

    config, hollow = json.loads((folder / "config.json").read_text()), (folder / HOLLOW).exists()
    kind, out = get_model_class(config["architectures"][0]), Path(f"{folder}.gguf")
    kind.no_mtp = True  # an older llama.cpp cannot load some of the draft heads
    model = kind(folder, gguf.LlamaFileType.MOSTLY_F16, out)
    type(getattr(model, "impl", model)).set_vocab = set_plain_vocabulary
    counted = folder / "tokenizer.json"  # to find the embedding's spare rows
    counted.write_text(json.dumps({"model": {"vocab": [0] * model.hparams["vocab_size"]}, "added_tokens": []}))
    if hollow:
        model.gguf_writer.write_tensors_to_file = lambda **_: model.gguf_writer.write_ti_data_to_file()
    model.write()
    counted.unlink()


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        convert_here(Path(argument))
