"""The library uses other packages through their interfaces. A patch would break unseen when they change."""

import ast
from pathlib import Path

import pytest

import workbench

READING = ("sys.modules.get", "sys.modules.keys", "sys.modules.values", "sys.modules.items")
RELOADS = ("runners", "function.py")  # it forgets a user's own modules, and never an installed package's


def patches(source):
    """The lines that import unittest, or that use sys.modules for more than a look-up."""
    for parent in ast.walk(ast.parse(source)):
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.alias):
                name = f"{parent.module}.{node.name}" if isinstance(parent, ast.ImportFrom) else node.name
                if name.startswith(("unittest", "sys.modules")):
                    yield node.lineno
            elif isinstance(node, ast.Attribute) and ast.unparse(node) == "sys.modules":
                indexed = isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Load)
                if not (indexed or isinstance(parent, ast.Compare) or ast.unparse(parent) in READING):
                    yield node.lineno


def test_the_library_neither_mocks_nor_swaps_modules():
    files = [file for file in Path(workbench.__file__).parent.rglob("*.py") if file.parts[-2:] != RELOADS]
    assert files and not [f"{file}:{line}" for file in files for line in patches(file.read_text("utf-8"))]


@pytest.mark.parametrize(
    "source",
    [
        "import unittest.mock",
        "from unittest import mock",
        "from unittest.mock import patch",
        "from sys import modules",
        "sys.modules['a'] = b",
        "del sys.modules['a']",
        "sys.modules.update(a=b)",
    ],
)
def test_a_patch_is_noticed(source):
    assert list(patches(source)) == [1]


def test_a_look_up_is_no_patch():
    assert not list(patches("'a' in sys.modules and sys.modules['a'] is sys.modules.get('a')"))
