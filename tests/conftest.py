import shutil
import tempfile
from collections import Counter
from pathlib import Path

import pytest

pytest.register_assert_rewrite("harness.commands", "harness.snapshots", "harness.watching")

from cluster import builds  # noqa: E402
from harness import mini, small, stacks, tools  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--part", default="1/1", help="run only one of several parts, such as 2/8")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    """Select the part of the tests to run, and decide which tests share a process."""
    number, count = map(int, config.getoption("part").split("/"))
    items[:] = items[(number - 1) * len(items) // count : number * len(items) // count]
    items.sort(key=lambda item: not item.get_closest_marker("first"))
    is_one_file = len({item.path for item in items}) == 1
    has_exhaustive = "not exhaustive" not in config.getoption("markexpr")
    for item in items:
        if group := _choose_group(item, is_one_file, has_exhaustive):
            item.add_marker(pytest.mark.xdist_group(group))


def _choose_group(item, is_one_file, has_exhaustive):
    """Name the group of tests that run one after another, in one process, with this test."""
    folder = item.path.parent.name
    if folder == "windows" or item.path.match("real/test_windows.py"):
        # These tests share Wine's server. With `--all` they must not run beside the tests on real
        # wheels, which may then delete the downloaded wheels to make room.
        return "wheels" if has_exhaustive else "wine"
    if item.get_closest_marker("real"):
        return "wheels"
    if folder == "bazel":
        return "bazel"  # They share a Bazel server.
    # A file's tests share a process, so that its fixtures are built once. If only one file is
    # selected, its tests use all processes, unless they are those of Pants, which is slow to start.
    return None if is_one_file and folder != "pants" else f"{folder}-{item.path.stem}"


def pytest_terminal_summary(terminalreporter):
    """The corpus table of docs/tested.md."""
    kinds = ("passed", "failed", "xfailed")
    reports = (report for kind in kinds for report in terminalreporter.getreports(kind))
    properties = (pair for report in reports for pair in report.user_properties)
    counts = Counter(value for key, value in properties if key == "corpus")
    for outcome in sorted(counts):
        terminalreporter.line(f"| {outcome} | {counts[outcome]} |")


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(folder := tmp_path_factory.mktemp("cache")))
        yield folder


@pytest.fixture(scope="module", autouse=True)
def module_folder(tmp_path_factory, private_cache):
    """Makes folders that go when the module's tests end. So do the caches, to save disk."""
    made = [private_cache / "torchld", private_cache / "uv"]

    def make(name):
        made.append(tmp_path_factory.mktemp(name))
        return made[-1]

    yield make
    for folder in made:
        tools.remove(folder)


@pytest.fixture(scope="session")
def pristine_stack(tmp_path_factory):
    return mini.build(tmp_path_factory.mktemp("mini"))


@pytest.fixture(scope="session")
def training_programs(tmp_path_factory):
    """The folder of the Bazel binaries `job` and `torchrun`, which are built on real torch."""
    scratch = tmp_path_factory.mktemp("training")
    with builds.binaries("training", stacks.newest(), scratch, "//:job", "//:torchrun") as folder:
        yield folder


@pytest.fixture
def stack(pristine_stack, tmp_path):
    """This test's own copy of the miniature torch stack."""
    return mini.Stack(shutil.copytree(pristine_stack.folder, tmp_path / "stack"))


@pytest.fixture
def wheels(tmp_path):
    return small.Wheels(tmp_path)


@pytest.fixture
def open_folder():
    """Unlike `tmp_path`, any user can get to it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        Path(folder).chmod(0o755)
        yield Path(folder)


@pytest.fixture(params=["preload", "env"])
def strategy(request):
    return request.param
