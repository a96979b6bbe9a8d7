"""Real CUDA wheels. None of these tests needs a GPU."""

import pytest

from harness import stacks

_GB_FOR_TWO_STACKS = 15


@pytest.fixture(autouse=True)
def room(request):
    """The other tests share a few stacks, which Bazel workspaces link to, so those must stay."""
    if request.node.get_closest_marker("exhaustive"):
        stacks.make_room(_GB_FOR_TWO_STACKS)


def pytest_itemcollected(item):
    item.add_marker(pytest.mark.real)
