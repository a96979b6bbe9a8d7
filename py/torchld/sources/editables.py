"""The native files of projects that are installed as editable, through a finder."""

from __future__ import annotations

import ast
import os
import re

from torchld.runtime import disk
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model.folders import walk
from torchld.sources.distributions import Distribution
from torchld.sources.install import Install

_FINDER = re.compile(r"__editable___\w+_finder\.py")
_MAPPING = re.compile(r"(?m)^MAPPING\b[^=\n]*= *(\{.*\})$")


def added_to(install: Install) -> Install:
    for root in install.roots:
        for finder in filter(_FINDER.fullmatch, disk.listdir(root)):
            for path in _mapped(disk.text_or_nothing(root, finder)):
                folder, name = os.path.split(path)  # Of a package, or of a module less its suffix.
                modules = (each for each in disk.listdir(folder) if each.startswith(f"{name}."))
                files = [*walk(path).files, *(os.path.join(folder, each) for each in modules)]
                natives = (each for each in files if is_library_name(os.path.basename(each)))
                install += Install(other_roots=(folder,), files=tuple(natives))
    return install


def is_unread(distribution: Distribution) -> bool:
    """Whether it is a native project that only another tool's finder leads to, as meson's does."""
    if not (distribution.platforms and distribution.is_editable):
        return False
    root, names = os.path.dirname(distribution.location), distribution.recorded
    lines = (x for name in names if name.endswith(".pth") for x in _lines(root, name))
    is_found = any(_FINDER.fullmatch(x) or is_library_name(os.path.basename(x)) for x in names)
    return not (is_found or any(map(os.path.isabs, lines)))


def _lines(root: str, name: str) -> list[str]:
    return disk.text_or_nothing(root, name).splitlines()


def _mapped(text: str) -> list[str]:
    match = _MAPPING.search(text)
    try:
        paths = ast.literal_eval(match[1]).values() if match else ()
        return list(filter(os.path.isabs, paths))
    except (SyntaxError, ValueError, TypeError, AttributeError, RecursionError, MemoryError):
        return []  # Then Python cannot run it either.
