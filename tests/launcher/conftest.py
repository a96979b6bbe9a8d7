import pytest

from harness.small import Wheels


@pytest.fixture
def wheels(tmp_path):
    return Wheels(tmp_path)
