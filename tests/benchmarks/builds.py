"""What the macros add to the time that Bazel takes to build 500 targets."""

import os
import time

from benchmarks.measure import compare
from harness import bazel, mini, stacks, tools

_COUNT, _BATCH = 500, 50
_PROGRAMS = """
load("@rules_python//python:defs.bzl", "py_binary")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary")

[{rule}(name = "t%d" % number, srcs = ["job.py"], main = "job.py", deps = ["//wheels:whole"])
 for number in range({count})]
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


def torch_workspace(scratch):
    """With real torch as `//wheels:whole`, and as `//wheels:headerless`."""
    (wheels := scratch / "workspace/wheels").mkdir(parents=True)
    for name, root in stacks.newest().items():
        (wheels / name).symlink_to(root)
    return _declared(wheels.parent)


def _declared(folder):
    names = sorted(os.listdir(folder / "wheels"))
    (folder / "wheels/BUILD.bazel").write_text(_WHEELS.format(wheels=names))
    (folder / ".bazelrc").write_text("build --incompatible_default_to_explicit_init_py")
    (folder / "BUILD.bazel").touch()
    (folder / "requirements_lock.txt").touch()
    return folder


def _with_programs(folder, scratch):
    for package, rule in {"peer": "py_binary", "ours": "py_torch_binary"}.items():
        (folder / package).mkdir()
        (folder / package / "BUILD.bazel").write_text(_PROGRAMS.format(count=_COUNT, rule=rule))
        (folder / package / "job.py").touch()
    return bazel.Workspace(folder, scratch, scratch / "output")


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
        for start in range(0, _COUNT, _BATCH):
            for package in sorted(seconds, reverse=bool(start // _BATCH % 2)):
                names = [f"//{package}:t{number}" for number in range(start, start + _BATCH)]
                checks = [f"{name}.check" for name in names if package == "ours"]
                seconds[package] += _timed(workspace, *names, *checks)
                tools.remove(workspace.folder / "bazel-bin" / package)
    ours, peer = (lambda: (seconds["ours"], 0)), (lambda: (seconds["peer"], 0))
    what = f"{_COUNT} `py_torch_binary` of torch, a check each"
    yield compare(what, ours, "`py_binary`", peer, pairs=1, warm_up=False, memory=False)


def small_builds(scratch):
    """With a twentieth of torch's files, so that the cost of each target stands out."""
    stack = mini.build(folder := scratch / "workspace")
    for number in range(1000):
        (stack["torch"] / f"torch/m{number % 50}").mkdir(exist_ok=True)
        (stack["torch"] / f"torch/m{number % 50}/f{number}.py").touch()
    with _with_programs(_declared(folder), scratch) as workspace:

        def build(package):
            workspace.must("clean")
            return _timed(workspace, f"//{package}:all"), 0

        what = f"{_COUNT} `py_torch_binary` of 1,000 files, a check each"
        ours, peer = (lambda: build("ours")), (lambda: build("peer"))
        yield compare(what, ours, "`py_binary`", peer, pairs=5, memory=False)
