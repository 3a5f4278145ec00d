"""Hub sources, against a server on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys

import pytest
from servers import serve

import workbench as wb
from workbench.files.hub import cached_files, choose
from workbench.files.source import resolve

DATA = resolve("specimen:gemma2").read_bytes()
FILES = ["README.md", "m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "m-IQ4_XS.gguf", "mmproj-m-F16.gguf", "m-BF16.gguf"]
COMMIT = "a" * 40
ATTEMPT = """
import sys, workbench as wb
for source in sys.argv[1:]:
    try:
        print(wb.inspect(source).file)
    except wb.WorkbenchError as error:
        print(error)
"""


def hub(request):
    if "/absent" in request.path:
        return 404, b"{}", {"X-Error-Code": "RepoNotFound"}
    if request.path.startswith("/api/models/"):
        return (
            200,
            json.dumps({"id": "o/r", "sha": COMMIT, "siblings": [{"rfilename": name} for name in FILES]}).encode(),
            {},
        )
    if "/gated/" in request.path and request.headers.get("Authorization") != "Bearer hf_right":
        return 401, b"{}", {"X-Error-Code": "GatedRepo"}
    return 200, DATA, {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(DATA).hexdigest()}"'}


def attempt(url, home, *sources, **more):
    """huggingface_hub reads its settings at import, so each case gets a process."""
    environment = {
        key: value for key, value in os.environ.items() if not key.startswith("HF_") and "proxy" not in key.lower()
    }
    environment |= {"HF_ENDPOINT": url, "HF_HOME": str(home), **more}
    done = subprocess.run(
        [sys.executable, "-c", ATTEMPT, *sources], env=environment, capture_output=True, text=True, timeout=200
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.splitlines()


def test_download_errors_token_and_offline(tmp_path):
    with serve(hub) as url:
        sources = ["o/open:q4_k_m", "o/open/m-BF16.gguf", "o/open:Q8_0", "o/gated:Q4_K_M", "o/absent:Q4_K_M"]
        by_quant, by_name, no_quant, gated, absent = attempt(url, tmp_path, *sources)
        assert (by_quant, by_name) == ("m-Q4_K_M.gguf", "m-BF16.gguf")
        assert no_quant.endswith("On offer: BF16, IQ4_XS, Q4_K_M, Q4_K_S.")
        assert "is gated" in gated and "not found" in absent
        assert attempt(url, tmp_path, "o/gated:Q4_K_M", HF_TOKEN="hf_right") == ["m-Q4_K_M.gguf"]
        sources = ["o/open:Q4_K_M", f"o/open@{COMMIT}:Q4_K_M", "o/open:Q4_K_S", "o/open@old:Q4_K_M"]
        cached, pinned, uncached, other = attempt(url, tmp_path, *sources, HF_HUB_OFFLINE="1")
        assert cached == pinned == "m-Q4_K_M.gguf" and "HF_HUB_OFFLINE" in uncached and other == uncached


def test_offline_another_branch_is_not_taken_for_the_main_one(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    for age, branch, commit, names in (2, "main", COMMIT, "a"), (1, "draft", "b" * 40, "ab"):
        (snapshot := tmp_path / "models--o--r/snapshots" / commit).mkdir(parents=True)
        (refs := tmp_path / "models--o--r/refs").mkdir(exist_ok=True)
        (refs / branch).write_text(commit)
        for name in names:
            (snapshot / name).write_text(branch)
            os.utime(snapshot / name, (1e9 - age,) * 2)
    assert {name: path.read_text() for name, path in cached_files("o/r", None).items()} == {"a": "main"}
    assert cached_files("o/r", "draft")["a"].read_text() == "draft"


def test_an_unreachable_hub(tmp_path):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        assert "cannot be reached" in attempt(f"http://127.0.0.1:{deaf.getsockname()[1]}", tmp_path, "o/r:Q4_0")[0]


def test_choosing_among_files():
    parts = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
    assert choose("o/r", [*parts, *FILES], "Q8_0", None) == parts
    with pytest.raises(wb.WorkbenchError, match="no F16"):
        choose("o/r", FILES, "F16", None)
    with pytest.raises(wb.WorkbenchError, match=r"ambiguous.*a-Q4_0.gguf.*b-Q4_0.gguf"):
        choose("o/r", ["a-Q4_0.gguf", "b-Q4_0.gguf"], "Q4_0", None)


@pytest.mark.parametrize(
    ("names", "tag", "chosen"),
    [
        (["m-Q8_0.gguf", "mtp-m-Q8_0.gguf", "eagle3-m-Q8_0.gguf", "x/dflash-m-Q8_0.gguf"], "Q8_0", "m-Q8_0.gguf"),
        (["m-MTP-Q8_0.gguf", "m.imatrix.gguf"], None, "m-MTP-Q8_0.gguf"),
        (["m-Q4_0-imatrix.gguf", "imatrix.gguf"], None, "m-Q4_0-imatrix.gguf"),
        (["m-NVFP4.gguf", "m-F8_E4M3.gguf"], "nvfp4", "m-NVFP4.gguf"),
        (["m-NVFP4.gguf", "m-F8_E4M3.gguf"], "F8_E4M3", "m-F8_E4M3.gguf"),
        (["m.i1-Q4_K_M.gguf", "m.Q4_K_M.gguf"], "i1-Q4_K_M", "m.i1-Q4_K_M.gguf"),
        (["m-UD-Q4_K_XL.gguf", "m-Q4_K_M.gguf"], "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        (FILES, None, "m-Q4_K_M.gguf"),
    ],
)
def test_the_file_that_llama_cpp_would_take(names, tag, chosen):
    assert choose("o/r", names, tag, None) == [chosen]


def test_a_draft_model_is_never_taken_for_the_model():
    with pytest.raises(wb.WorkbenchError, match="no Q8_0"):
        choose("o/r", ["m-Q4_0.gguf", "mtp-m-Q8_0.gguf"], "Q8_0", None)


@pytest.mark.parametrize(
    ("source", "parts"),
    [
        ("hf.co/o/r:Q4_0", (None, "Q4_0", None)),
        ("o/r@v1.0:Q4_0", ("v1.0", "Q4_0", None)),
        ("https://huggingface.co/o/r/", (None, None, None)),
        ("https://huggingface.co/o/r/blob/main/a%20b/m.gguf", ("main", None, "a b/m.gguf")),
        ("https://huggingface.co/o/r/resolve/refs%2Fpr%2F1/m.gguf?download=true", ("refs/pr/1", None, "m.gguf")),
    ],
)
def test_sources_as_people_paste_them(monkeypatch, source, parts):
    monkeypatch.setattr("workbench.files.hub.download", lambda *given: given)
    assert resolve(source) == ("o/r", *parts)


@pytest.mark.slow
def test_a_real_repository_with_no_gguf():
    with pytest.raises(wb.WorkbenchError) as refusal:
        wb.load("HuggingFaceTB/SmolLM2-135M-Instruct:Q4_K_M")
    if any(words in str(refusal.value) for words in ("Go online", "answered HTTP", "not found")):
        pytest.skip("the Hub does not serve this repository here")
    assert "holds no GGUF" in str(refusal.value)
