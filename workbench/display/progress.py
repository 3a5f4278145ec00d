"""Progress bars, for a terminal or a notebook. They appear only once a step has proved long, and leave no trace."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm.auto import tqdm

T = TypeVar("T")


def progress(items: Iterable[T], doing: str, total: int | None = None) -> Iterable[T]:
    return tqdm(items, doing, total, leave=False, delay=1, disable=None)
