"""What the macros add to the time that Bazel takes to build 50 binaries and 450 tests."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks.measure import compare
from harness import bazel, mini, stacks

_COUNT, _BATCH, _BINARIES = 500, 50, 50
_MIX = f"{_BINARIES} binaries and {_COUNT - _BINARIES} tests"
_PROGRAMS = """
load("@rules_python//python:defs.bzl", "py_binary", "py_test")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "py_torch_test")

[({rules}_test if number % {step} else {rules}_binary)(
    name = "t%d" % number, srcs = ["job.py"], main = "job.py", deps = ["//wheels:whole"],
) for number in range({count})]
"""
_WHEELS = """
load("@rules_python//python:defs.bzl", "py_library")

WHEELS = {wheels}
KINDS = {{"whole": [], "headerless": ["**/include/**"]}}

[py_library(
    name = kind + "_" + name,
    data = glob([name + "/**"], exclude = ["**/__pycache__/**"] + exclude),
    imports = [name],
) for name in WHEELS for kind, exclude in KINDS.items()]

[py_library(
    name = kind,
    deps = [kind + "_" + name for name in WHEELS],
    visibility = ["//visibility:public"],
) for kind in KINDS]
"""
_SMALL_WHEELS = """
load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "whole",
    data = glob(["*/**"]),
    imports = glob(["*"], exclude = ["BUILD.bazel"], exclude_directories = 0),
    visibility = ["//visibility:public"],
)
"""


def torch_workspace(scratch):
    """With real torch as `//wheels:whole`, and as `//wheels:headerless`."""
    (wheels := scratch / "workspace/wheels").mkdir(parents=True)
    for name, root in (roots := stacks.newest()).items():
        (wheels / name).symlink_to(root)
    (wheels / "BUILD.bazel").write_text(_WHEELS.format(wheels=sorted(roots)))
    (wheels.parent / ".bazelrc").write_text("build --incompatible_default_to_explicit_init_py")
    (wheels.parent / "requirements_lock.txt").touch()
    return wheels.parent


def _with_programs(folder, scratch):
    (folder / "BUILD.bazel").touch()
    for package, rules in {"peer": "py", "ours": "py_torch"}.items():
        (folder / package).mkdir()
        text = _PROGRAMS.format(count=_COUNT, step=_COUNT // _BINARIES, rules=rules)
        (folder / package / "BUILD.bazel").write_text(text)
        (folder / package / "job.py").touch()
    return bazel.Workspace(folder, scratch, scratch / "output", is_timed=True)


def _timed(workspace, *arguments):
    os.sync()
    started = time.perf_counter()
    workspace.must("build", *arguments)
    return time.perf_counter() - started


def builds(scratch):
    """On real torch. The runfiles trees would take 80 GB, so each batch's are deleted."""
    seconds = {"peer": 0, "ours": 0}
    with _with_programs(torch_workspace(scratch), scratch) as workspace:
        workspace.must("build", "//wheels:whole")
        built = workspace.folder / "bazel-bin"
        for start in range(0, _COUNT, _BATCH):
            for package in sorted(seconds, reverse=bool(start // _BATCH % 2)):
                names = [f"//{package}:t{number}" for number in range(start, start + _BATCH)]
                checks = [f"{name}.check" for name in names if package == "ours"]
                seconds[package] += _timed(workspace, *names, *checks)
                with ThreadPoolExecutor(16) as pool:  # Deleting mostly waits for the disk.
                    list(pool.map(shutil.rmtree, (built / package).glob("*.runfiles")))
    ours, peer = (lambda: (seconds["ours"], 0)), (lambda: (seconds["peer"], 0))
    what = f"{_MIX} of torch, a check each"
    yield compare(what, ours, "plain rules", peer, pairs=1, warm_up=False, memory=False)


def unlinked_builds(scratch):
    """The same build with `--nobuild_runfile_links`, which makes no runfiles trees."""
    with _with_programs(torch_workspace(scratch), scratch) as workspace:

        def build(package):
            workspace.must("clean")
            workspace.must("build", "--nobuild_runfile_links", "//wheels:whole")
            return _timed(workspace, "--nobuild_runfile_links", f"//{package}:all"), 0

        what = f"{_MIX} of torch, a check each, with `--nobuild_runfile_links`"
        ours, peer = (lambda: build("ours")), (lambda: build("peer"))
        yield compare(what, ours, "plain rules", peer, pairs=3, warm_up=False, memory=False)


def small_builds(scratch):
    """With a twentieth of torch's files, so that the cost of each target stands out."""
    stack = mini.build(folder := scratch / "workspace")
    for number in range(1000):
        (stack["torch"] / f"torch/m{number % 50}").mkdir(exist_ok=True)
        (stack["torch"] / f"torch/m{number % 50}/f{number}.py").touch()
    (folder / "wheels/BUILD.bazel").write_text(_SMALL_WHEELS)
    (folder / "requirements_lock.txt").touch()
    with _with_programs(folder, scratch) as workspace:

        def build(package):
            workspace.must("clean")
            return _timed(workspace, f"//{package}:all"), 0

        what = f"{_MIX} of 1,000 files, a check each"
        ours, peer = (lambda: build("ours")), (lambda: build("peer"))
        yield compare(what, ours, "plain rules", peer, pairs=5, memory=False)
