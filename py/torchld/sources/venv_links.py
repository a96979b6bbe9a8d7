"""Compares a venv of rules_python with the wheels that it links to.

With `venvs_site_packages=yes`, a program imports only through those links. Bazel makes them in two
ways, and some tools that pack a program keep only one kind.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from torchld.runtime.disk import listdir, same_file
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model import dist_info


def has_wheel(site: Path, wheel: Path) -> bool:
    infos = map(os.path.basename, dist_info.folders_in(str(wheel)))
    return any(os.path.lexists(site / name) for name in infos)


def absent_wheels(site: Path) -> list[str]:
    """The links to wheels that are not in the tree."""
    return [info for info in dist_info.folders_in(str(site)) if not os.path.exists(info)]


def unlinked(site: Path, wheel: Path) -> Iterator[str]:
    """The libraries and modules of a wheel's repository that the venv does not lead to."""
    pending = [(str(wheel), str(site)), (str(wheel.parent / "data/lib"), str(site.parents[1]))]
    for theirs, ours in pending:
        for name in listdir(theirs):
            path, link = os.path.join(theirs, name), os.path.join(ours, name)
            if is_library_name(name) or name.endswith(".py"):
                # An `__init__.py` that is empty only marks a folder that wheels share.
                is_lost = not os.path.exists(link) and os.path.isfile(path)
                yield from [path] if is_lost and os.path.getsize(path) else ()
            elif os.path.isdir(path) and not (os.path.islink(path) or same_file(path, link)):
                pending.append((path, link))
