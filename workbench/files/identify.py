"""What a file is, when it is not the GGUF that it was taken for."""

import re

NOT_GGUF = {
    rb"version https://git-lfs": "a Git LFS pointer, not the model. Run `git lfs pull`, or download the file itself.",
    rb"(\.\./)*\.git/annex/|/annex/objects/": "a git-annex pointer, not the model. Run `git annex get`.",
    rb"(\xef\xbb\xbf)?\s*<(?i:!doctype|html|head|\?xml|!--)": (
        "a web page (HTML), not the model. On the Hub, download from the /resolve/ link, not the /blob/ one."
    ),
    rb"lmgg|fmgg|tjgg|algg": "in an old GGML format that came before GGUF. Download or convert a GGUF of the model.",
    rb".{4}\0\0\0\0\{": "a safetensors checkpoint. Convert it with llama.cpp's convert_hf_to_gguf.py.",
    rb"PK\x03\x04": "a zip archive or a PyTorch checkpoint. Unpack or convert it first.",
    rb"\x1f\x8b|\x28\xb5\x2f\xfd|\xfd7zXZ": "a compressed archive. Unpack it first.",
    rb"\s*\{\s*\"": "JSON text, perhaps a server's error reply or a manifest. Download the model file itself.",
    rb"\0{16}": "zeros at the start, where the magic should be: a download that never finished. Download it again.",
}


def describe_stranger(start: bytes) -> str:
    """Completes the sentence "It is ..." for a file that begins with these bytes."""
    for pattern, description in NOT_GGUF.items():
        if re.match(pattern, start, re.DOTALL):
            return description
    return f"of an unknown kind: its magic is {start[:4]!r}, not b'GGUF'. Check the path and the download."
