import os

import pytest

from harness.index import Index


@pytest.fixture(autouse=True)
def no_index_of_the_users(monkeypatch):
    for name in [each for each in os.environ if each.startswith(("UV_", "POETRY_"))]:
        monkeypatch.delenv(name)


@pytest.fixture
def index(tmp_path):
    """Its `app` links a library of its `dep`."""
    with Index(tmp_path) as index:
        index.app = index.add("app", needs=["libdep.so.1"], requires=["dep"])
        index.dep = index.add("dep")
        yield index


@pytest.fixture
def second(tmp_path):
    with Index(tmp_path, "second") as index:
        yield index
