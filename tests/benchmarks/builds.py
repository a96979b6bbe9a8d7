"""What the macros add to the time that Bazel takes."""

import time

from benchmarks.measure import compare
from harness import bazel, mini

_MANY = """
load("@rules_python//python:defs.bzl", "py_binary")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "torch_check_test")

NAMES = ["t%d" % number for number in range({count})]

[{rule}(name = name, srcs = ["job.py"], main = "job.py", deps = ["//:wheels"], {more})
 for name in NAMES]
"""
_WHEELS = """
load("@rules_python//python:defs.bzl", "py_library")

py_library(
    name = "wheels",
    data = glob(["wheels/**"]),
    imports = glob(["wheels/*"], exclude_directories = 0),
    visibility = ["//visibility:public"],
)
"""


def many(scratch):
    """With a twentieth of torch's files: 500 real runfiles trees would take 40 GB."""
    return _rows(scratch, 500, 1000, {"shared": "one shared check", "each": "a check each"})


def large(scratch):
    return _rows(scratch, 20, 20_000, {"each": "a check each"})


def _rows(scratch, count, files, variants):
    folder = scratch / "workspace"
    stack = mini.build(folder)
    for number in range(files):
        (stack["torch"] / f"torch/m{number % 50}").mkdir(exist_ok=True)
        (stack["torch"] / f"torch/m{number % 50}/f{number}.py").touch()
    (folder / "BUILD.bazel").write_text(_WHEELS)
    (folder / "requirements_lock.txt").touch()
    packages = {
        "plain": _MANY.format(count=count, rule="py_binary", more=""),
        "each": _MANY.format(count=count, rule="py_torch_binary", more=""),
        "shared": _MANY.format(count=count, rule="py_torch_binary", more="check = False")
        + 'torch_check_test(name = "check", targets = NAMES)',
    }
    for name, text in packages.items():
        (folder / name).mkdir()
        (folder / name / "BUILD.bazel").write_text(text)
        (folder / name / "job.py").touch()
    with bazel.Workspace(folder, scratch, scratch / "output") as workspace:

        def build(package, *flags):
            def once():
                workspace.must("clean")
                started = time.perf_counter()
                workspace.must("build", *flags, f"//{package}:all")
                return time.perf_counter() - started, 0

            return once

        # The analyses come first, and warm the server up for the builds.
        for phase, flags in (("analysis", ["--nobuild"]), ("analysis and build", [])):
            for name, what in variants.items():
                ours, peer = build(name, *flags), build("plain", *flags)
                title = f"{phase} of {count} `py_torch_binary` of {files:,} files, {what}"
                options = {"pairs": 5, "warm_up": bool(flags), "memory": False}
                yield compare(title, ours, "`py_binary`", peer, **options)
