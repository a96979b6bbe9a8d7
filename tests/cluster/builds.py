"""Bazel workspaces, from the folders in `workspaces/`."""

import contextlib
import shutil
from pathlib import Path

from harness import bazel, tools

WORKSPACES = Path(__file__).with_name("workspaces")


@contextlib.contextmanager
def workspace(name, roots, scratch):
    """Its `:wheels` has these import roots, by project name. All it built is deleted afterwards."""
    folder = shutil.copytree(WORKSPACES / name, scratch / "workspace")
    shutil.copy(WORKSPACES / "wheels.bzl", folder)
    (folder / "BUILD.in").rename(folder / "BUILD.bazel")
    (folder / "requirements_lock.txt").touch()
    (folder / "wheels").mkdir()
    for project, root in roots.items():
        (folder / "wheels" / project).symlink_to(root)
    try:
        with bazel.Workspace(folder, folder, scratch / "output") as made:
            yield made
    finally:
        tools.remove(scratch / "output")


@contextlib.contextmanager
def binaries(name, roots, scratch, *targets):
    """The `bazel-bin` of that workspace, with these targets built."""
    with workspace(name, roots, scratch) as made:
        made.must("build", *targets)
        made.bazel("shutdown")
        yield (made.folder / "bazel-bin").resolve()
