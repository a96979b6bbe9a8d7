"""Real CUDA wheels. None of these tests needs a GPU."""

import shutil

import pytest

from harness import stacks

_ROOM_FOR_TWO_STACKS = 15 << 30


@pytest.fixture(autouse=True)
def room(tmp_path):
    """Start the cache afresh when the disk is about to run out."""
    if shutil.disk_usage(tmp_path).free < _ROOM_FOR_TWO_STACKS:
        stacks.forget()


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.real)
