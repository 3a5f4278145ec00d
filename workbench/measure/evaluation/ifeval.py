"""What IFEval's scorer needs in order to run, and to give the same score twice."""

import os
from importlib import import_module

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


def import_scorer() -> None:
    """Its import downloads the sentence data, even for an offline run, in any process whose LOCAL_RANK is 0."""
    langdetect.DetectorFactory.seed = 0
    rank = os.environ.get("LOCAL_RANK")
    os.environ["LOCAL_RANK"] = "1"
    try:
        import_module("lm_eval.tasks.ifeval.instructions_util")
    finally:
        del os.environ["LOCAL_RANK"]
        if rank is not None:
            os.environ["LOCAL_RANK"] = rank
