import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from workbench import WorkbenchError
from workbench.measure.evaluation.journal import Item, Journal, holds_results

KEY = {"sha256": "ab", "faults": (), "task": "mmlu", "settings": {"shots": None}}


def item(index):
    return Item(f"mmlu/{index}", "digest", "¿Qué?\u2028\n", ["réponse"], {"acc": 1.0})


@pytest.fixture
def journal(tmp_path):
    journal = Journal(tmp_path / "results.jsonl", KEY)
    journal.append(item(0))
    journal.append(item(1))
    return journal


def test_a_file_cut_at_any_byte_resumes_and_is_whole_again(journal):
    whole = journal.path.read_bytes()
    first = whole.index(b"\n")
    for size in range(len(whole)):
        journal.path.write_bytes(whole[:size])
        kept = [item(index) for index in range((size >= first) + (size == len(whole) - 1))]
        assert list(journal.read().values()) == kept
        journal.append(item(2))
        ids = [json.loads(line)["id"] for line in journal.path.read_bytes().splitlines()]
        assert ids == [*(each.id for each in kept), "mmlu/2"]


def test_a_file_saved_by_an_editor_reads_the_same(journal):
    before = journal.read()
    journal.path.write_bytes(b"\xef\xbb\xbf" + journal.path.read_bytes().replace(b"\n", b"\r\n \r\n"))
    assert journal.read() == before


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le"])
def test_a_file_saved_with_a_byte_order_mark_goes_on_in_its_encoding(journal, encoding):
    journal.path.write_bytes(f"\ufeff{journal.path.read_text().strip()}".encode(encoding))
    journal.append(item(2))
    assert holds_results(journal.path) and list(journal.read().values()) == [item(0), item(1), item(2)]
    assert journal.path.read_text(encoding).count("gguf-workbench-results") == 3


@pytest.mark.parametrize("change", [{"sha256": "cd"}, {"faults": ["x"]}, {"task": "y"}, {"settings": {"shots": 5}}])
def test_another_key_sees_nothing(journal, change):
    assert Journal(journal.path, KEY | change).read() == {}


@pytest.mark.parametrize("text", ["my notes", '{"prompt": "Hi"}\n', "GGUF\x03\0\0\0"])
def test_somebody_elses_file_is_refused_and_left_alone(journal, text):
    journal.path.write_text(text)
    with pytest.raises(WorkbenchError, match="line 1: this is not a result"):
        journal.read()
    assert journal.path.read_text() == text


def test_a_later_version_is_refused(journal):
    journal.path.write_text(journal.path.read_text().replace('"version": 1', '"version": 2'))
    with pytest.raises(WorkbenchError, match="its version is 2"):
        journal.read()


def test_writers_can_share_a_file(journal):
    long = [Item(str(index), "digest", "x" * 20_000, [], {}) for index in range(100)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(journal.append, long))
    assert len(journal.read()) == 102
