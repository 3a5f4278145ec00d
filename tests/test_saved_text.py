"""Text files as people's tools save them give the same result as plain UTF-8."""

import codecs
import json

import pytest
from support import edited

import workbench as wb
from workbench.cli import app
from workbench.diagnostics.probes import probe

ENCODINGS = ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"]
TEXT = f"{probe('rights')}\nÇa coûte 5 € à 東京 🙂\n"
SAMPLE = {"prompt": "Everyone has the right to", "output": " freedom of movement"}
COMMANDS = {
    "judge {}": TEXT,
    "perplexity specimen:gemma2 {} --context 16": TEXT,
    "compare specimen:gemma2 specimen:gemma2 --text-file {}": TEXT,
    "quants specimen:gemma2 specimen:gemma2 --context 16 --text {}": TEXT,
    "blame specimen:gemma2 {}": json.dumps(SAMPLE) + "\n",
}


def printed(command, path, capsys):
    status = app([*command.format(path).split(), "--json"], standalone_mode=False)
    return status, json.loads(capsys.readouterr().out)["summary"]


@pytest.mark.parametrize("command", COMMANDS)
def test_a_byte_order_mark_changes_nothing(tmp_path, capsys, command):
    (path := tmp_path / "saved.txt").write_bytes(COMMANDS[command].encode())
    plain = printed(command, path, capsys)
    for encoding in ENCODINGS if command.startswith("judge") else ["utf-16-le"]:
        path.write_bytes(("\ufeff" + COMMANDS[command].replace("\n", "\r\n")).encode(encoding))
        assert printed(command, path, capsys) == plain


def test_a_log_that_powershell_saved(tmp_path):
    shifted = edited(tmp_path / "m.gguf", tensors={"blk.2.ffn_norm.weight": lambda w: w + 1})
    (log := tmp_path / "run.log").write_bytes(
        codecs.BOM_UTF16_LE + wb.notebook.example_log().read_text().encode("utf-16-le")
    )
    assert wb.compare(shifted, log).ok and wb.compare("specimen:gemma2", log).layer == 2


def test_text_that_was_copied_with_no_break_spaces(gemma2):
    assert wb.judge(TEXT.replace(" ", "\xa0"))
    copied = {name: text.replace(" ", "\xa0") for name, text in SAMPLE.items()}
    for sample in copied, SAMPLE | {"prompt": copied["prompt"]}:
        result = wb.blame(gemma2, [sample, SAMPLE])
        assert result and "no-break spaces" in result.notes[0]
