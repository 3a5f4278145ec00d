import os

import pytest
from support import SHARED

import workbench as wb

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
pytest_plugins = ["skips"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("benchmark") or item.get_closest_marker("kernels"):
            item.add_marker("slow")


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


@pytest.fixture(scope="session")
def instruct(tmp_path_factory):
    """The path of a model that predicts text only in its own turn. Training it takes 8 s."""
    from instruct import write_instruct  # which imports transformers

    return write_instruct(tmp_path_factory.mktemp("instruct") / "instruct.gguf")
