import os

import pytest
from support import SHARED

import workbench as wb

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "cases").is_dir():
        pytest.skip("../shared, with the outside test data, is absent")
    return SHARED


@pytest.fixture(scope="session")
def gemma2():
    return wb.load("specimen:gemma2", "cpu")


@pytest.fixture(scope="session")
def gemma3():
    return wb.load("specimen:gemma3", "cpu")


@pytest.fixture(scope="session", params=["gemma2", "gemma3"])
def specimen(request):
    return request.getfixturevalue(request.param)
