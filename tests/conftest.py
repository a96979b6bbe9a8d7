import shutil

import pytest

pytest.register_assert_rewrite("harness.commands")

from harness import mini  # noqa: E402


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def pristine_stack(tmp_path_factory):
    return mini.build(tmp_path_factory.mktemp("mini"))


@pytest.fixture
def stack(pristine_stack, tmp_path):
    """This test's own copy of the miniature torch stack."""
    return mini.Stack(shutil.copytree(pristine_stack.folder, tmp_path / "stack"))


@pytest.fixture(params=["preload", "env"])
def strategy(request):
    return request.param
