"""Assembles the folder of `rules/private/checker.bzl`.

It runs as a script, before the rest of torchld can be imported.
"""

from __future__ import annotations

import os
import shutil
import sys
from importlib.machinery import PathFinder
from pathlib import Path

_MAIN = """\
import os
import sys

sys.path[:1] = [os.path.join(sys.path[0], root) for root in {!a}]
from torchld.front_ends.bazel import actions

sys.exit(actions.main(*sys.argv[1:]))
"""


def main(output: str, places_file: str, *roots: str) -> str | None:
    """Copy each file to its place in a runfiles tree. The result says what is lacking."""
    if sys.version_info < (3, 9):  # noqa: UP036
        return "torchld: the checker needs a Python toolchain of 3.9 or later."
    workspace, *lines = os.fsdecode(Path(places_file).read_bytes()).split("\n")[:-1]
    copies: dict[str, str] = {}
    for short_path, path in zip(lines[::2], lines[1::2]):
        place = os.path.normpath(os.path.join(output, workspace, short_path))
        os.makedirs(os.path.dirname(place), exist_ok=True)
        if os.path.isdir(path):
            shutil.copytree(path, place, dirs_exist_ok=True)
        elif (first := copies.setdefault(os.path.realpath(path), place)) != place:
            os.link(first, place)  # An interpreter has several names.
        else:
            shutil.copy(path, place)
    Path(output, "__main__.py").write_text(_MAIN.format(roots))
    folders = [os.path.join(output, root) for root in roots]
    for name in ["packaging"] if sys.version_info >= (3, 11) else ["packaging", "tomli"]:
        if not PathFinder.find_spec(name, folders):
            return f"torchld: MODULE.bazel: the `deps` of `torchld.checker` lack {name}."
    return None


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
