"""What IFEval's scorer needs in order to run, and to give the same score twice."""

from collections.abc import Iterator
from contextlib import contextmanager
from unittest.mock import patch

import langdetect
import nltk

NEED_SENTENCES = frozenset({"length_constraints:number_sentences", "change_case:capital_word_frequency"})
SENTENCE_DATA = "tokenizers/punkt_tab/english/"


def has_sentence_data() -> bool:
    try:
        nltk.data.find(SENTENCE_DATA)
    except LookupError:
        return False
    return True


def uncheckable(*, download: bool) -> frozenset[str]:
    """The instruction types that cannot be checked, for lack of NLTK's sentence data."""
    if download and not has_sentence_data():
        nltk.download("punkt_tab", quiet=True)
    return frozenset() if has_sentence_data() else NEED_SENTENCES


@contextmanager
def importing() -> Iterator[None]:
    """The scorer's import would download the sentence data, even for a run that is meant to be offline."""
    langdetect.DetectorFactory.seed = 0
    with patch.object(nltk, "download"):
        yield
