"""Starts the real servers that `make test-servers` installs: on loopback, with one thread, and reporting to nobody."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from servers import free_port, program, running
from support import peer

HOST = "--host", "127.0.0.1"
CONTEXT = 2048
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1", "OMP_NUM_THREADS": "1"}
VLLM = {
    "TORCHDYNAMO_DISABLE": "1",  # or the first request compiles for minutes
    "VLLM_CPU_KVCACHE_SPACE": "1",  # GiB
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}
# SmolLM2's own, in Go's syntax.
SMOL_TEMPLATE = '''TEMPLATE """{{ range $i, $m := .Messages }}
{{- if and (eq $i 0) (ne $m.Role "system") }}<|im_start|>system
You are a helpful AI assistant named SmolLM, trained by Hugging Face<|im_end|>
{{ end }}<|im_start|>{{ $m.Role }}
{{ $m.Content }}<|im_end|>
{{ end }}<|im_start|>assistant
"""
'''


def llama_server(model, *options, threads=1):
    command = [peer("llama/bin/llama-server"), "-m", model, *HOST, "-t", threads, "--parallel", 4, "-c", 4 * CONTEXT]
    return program([*command, *options], "/health")


def vllm(model, *options, **variables):
    command = [peer("vllm/bin/vllm"), "serve", model, *HOST, "--enforce-eager", "--max-model-len", CONTEXT]
    return program([*command, *options], "/health", env=os.environ | OFFLINE | VLLM | variables)


def vllm_with_bugs(model, switch, *options):
    """It has the bug of vllm_bugs.py whose name the file `switch` holds."""
    switch.write_text("")
    extension = "--worker-extension-cls", "vllm_bugs.Extension"
    return vllm(model, *extension, *options, PLANTED=str(switch), PYTHONPATH=str(Path(__file__).parent))


def mlx(model, folder):
    command = [peer("mlx/bin/mlx_lm.server"), "--model", model, *HOST]
    own = {
        "HF_HUB_CACHE": str(folder),  # or it lists every model that was ever downloaded as its own
        "LD_PRELOAD": str(peer("llama/lib/libmkl_rt.so")),  # in place of the reference BLAS that it comes with
        "MKL_THREADING_LAYER": "sequential",
    }
    return program(command, "/health", env=os.environ | OFFLINE | own)


@contextmanager
def ollama(model, folder, *lines):
    """`lines` are those of the Modelfile."""
    command, address = peer("ollama/bin/ollama"), f"127.0.0.1:{free_port()}"
    (folder / "Modelfile").write_text("\n".join([f"FROM {model}", "PARAMETER num_thread 1", *lines]))
    own = {"HOME": str(folder), "OLLAMA_HOST": address, "OLLAMA_NO_CLOUD": "1", "OLLAMA_NUM_PARALLEL": "4"}
    with running([command, "serve"], f"http://{address}/api/version", env=os.environ | own):
        subprocess.run([command, "create", "smol"], cwd=folder, env=os.environ | own, check=True, capture_output=True)
        yield f"http://{address}"
