"""What bytecode from the build saves, on real torch with one folder for each wheel."""

import shutil
import time

from benchmarks.builds import torch_workspace
from benchmarks.measure import compare, process
from harness import bazel, tools

_BUILD = """
load("@rules_python//python:defs.bzl", "py_binary", "py_test")
load("@rules_pytorch//rules:defs.bzl", "py_torch_binary", "py_torch_test")

[rule(name = name, srcs = [main], main = main, deps = ["//wheels:" + kind])
 for rule, name, main, kind in [
    (py_test, "peer_test", "step.py", "whole"),
    (py_torch_test, "our_test", "step.py", "whole"),
    (py_torch_test, "empty_test", "empty.py", "whole"),
    (py_torch_test, "headerless_test", "empty.py", "headerless"),
    (py_binary, "peer", "example.py", "whole"),
    (py_torch_binary, "ours", "example.py", "whole"),
]]
"""


def example_text():
    """Without its report, since a peer has no torchld to make it."""
    text = (tools.REPOSITORY / "examples/bazel/train.py").read_text()
    return text.replace("import torchld", "#").replace("sys.exit(report())", "")


def bytecode(scratch):
    tools.system_packages({"bwrap": "bubblewrap"})
    folder = torch_workspace(scratch)
    (folder / "BUILD.bazel").write_text(_BUILD)
    (folder / "example.py").write_text(example_text())
    (folder / "empty.py").touch()
    shutil.copy(tools.REPOSITORY / "examples/variants/train.py", folder / "step.py")
    with bazel.Workspace(folder, scratch, scratch / "output", is_timed=True) as workspace:

        def timed(*arguments, clean=False):
            def once():
                if clean:
                    workspace.must("clean")
                started = time.perf_counter()
                workspace.must(*arguments)
                return time.perf_counter() - started, 0

            return once

        ours, peer = (timed("build", name, clean=True) for name in ("our_test", "peer_test"))
        workspace.must("build", "peer_test")
        options = {"memory": False, "warm_up": False, "pairs": 2}
        yield compare("the first build of a `py_torch_test`", ours, "`py_test`", peer, **options)
        ours, peer, whole, cut = (
            timed("test", "--nocache_test_results", f"{name}_test")
            for name in ("our", "peer", "empty", "headerless")
        )
        options = {"memory": False, "pairs": 5}
        yield compare("`bazel test` of one training step", ours, "`py_test`", peer, **options)
        what = "`bazel test` of an empty test, with no headers"
        yield compare(what, cut, "with them", whole, memory=False, pairs=9)
        workspace.must("build", "ours", "peer")

    walls = ("--bind", "/", "/", "--dev", "/dev")
    built = (folder / "bazel-bin").resolve()
    ours = process("bwrap", *walls, "--remount-ro", "/", "--tmpfs", "/tmp", built / "ours")
    peer = process("bwrap", *walls, built / "peer")
    what = "the README's example, read-only"
    yield compare(what, ours, "`py_binary` that keeps its bytecode", peer, pairs=7)
