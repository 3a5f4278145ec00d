"""What IFEval's scorer needs in order to run, and to give the same score twice."""

import atexit
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import langdetect
import nltk
from nltk.tokenize import punkt

NEED_SENTENCES = frozenset({"length_constraints:number_sentences", "change_case:capital_word_frequency"})
SENTENCE_DATA = "tokenizers/punkt_tab/english/"
OLDER_SENTENCE_DATA = "tokenizers/punkt/PY3/english.pickle"


def installed(resource: str) -> Any:
    with suppress(LookupError):
        return nltk.data.find(resource)


def convert_older_data() -> None:
    """conda-forge's nltk_data has the same parameters as a pickle, which NLTK can still read safely and rewrite."""
    if (older := installed(OLDER_SENTENCE_DATA)) is not None and hasattr(punkt, "punkt_pickle_load"):
        root = tempfile.mkdtemp(prefix="workbench-nltk-")
        atexit.register(shutil.rmtree, root, ignore_errors=True)
        nltk.data.path.append(root)
        Path(root, SENTENCE_DATA).mkdir(mode=0o700, parents=True)
        with older.open() as stream:
            punkt.save_punkt_params(punkt.punkt_pickle_load(stream)._params, str(Path(root, SENTENCE_DATA)))


def uncheckable(*, download: bool) -> frozenset[str]:
    """The instruction types that cannot be checked, once every way of getting the sentence data has been tried."""
    if installed(SENTENCE_DATA) is None:
        convert_older_data()
    if installed(SENTENCE_DATA) is None and download:
        nltk.download("punkt_tab", quiet=True)
    return NEED_SENTENCES if installed(SENTENCE_DATA) is None else frozenset()


@contextmanager
def importing() -> Iterator[None]:
    """The scorer's import would download the sentence data, even for a run that is meant to be offline."""
    langdetect.DetectorFactory.seed = 0
    with patch.object(nltk, "download"):
        yield
