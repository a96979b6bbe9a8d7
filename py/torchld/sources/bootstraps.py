"""Reads a Bazel program's import path from the scripts with which rules_python starts it."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path

from torchld.runtime import disk
from torchld.runtime.stdlib import Record
from torchld.sources.install import Command, sites_of

_SITE_INIT = "_bazel_site_init.py"
# The first is in that file. The second is in the program's own script, in older releases.
_IMPORTS = re.compile(r"""(?m)^ *(?:_IMPORTS_STR|python_imports) = (["'])(.*)\1\r?$""")
_SECOND_STAGE = re.compile(r"""(?m)^\w*STAGE2_BOOTSTRAP *= *["']""")
_PYTHON = re.compile(r"""(?m)^PYTHON_BINARY(?:_ACTUAL)? *= *(["'])([^%\n]+)\1\r?$""")


class Bootstrap(Record):
    imports: tuple[str, ...]  # Named from the top of the tree.
    site: Path | None = None  # The `site-packages` of its venv, which comes before those.


def is_script(file: Path) -> bool:
    """Whether it starts a Bazel program, and so needs a runfiles tree."""
    text = _text(file)
    return text.startswith("#!") and bool(_IMPORTS.search(text) or _SECOND_STAGE.search(text))


def read(tree: Path, venvs: Sequence[Path]) -> list[Bootstrap]:
    """A tree also has the venv of each program in its `data`. With no clue, all are returned."""
    script = _text(tree.with_suffix("") if tree.suffix else tree.with_name("__main__.py"))
    if imports := _imports(script):
        return [Bootstrap(imports)]
    named = [each for each in venvs if f"{each.relative_to(tree).as_posix()}/" in script]
    named = named or [each for each in venvs if each.stem.lstrip("_") == tree.stem.lstrip("_")]
    # For Windows, the links of a venv are made only as the program starts.
    sites = (
        site for each in named or venvs for site in sites_of(each) if site.parent.name != "Lib"
    )
    found = ((_imports(_text(site / _SITE_INIT)), site) for site in sites)
    return [Bootstrap(imports, site) for imports, site in found if imports is not None]


def commands(tree: Path) -> tuple[Command, ...]:
    """The script beside a tree, and the interpreter that it names."""
    script = tree.with_suffix("")
    if not (tree.suffix and (text := _text(script)).startswith("#!")):
        return ()
    found = [Command(script.name, str(script))]
    for _, python in _PYTHON.findall(text)[-1:]:
        own = "" if python.startswith("/") or "/" not in python else os.path.normpath(tree / python)
        # A toolchain that takes Python from PATH has a script in its place.
        is_wrapper = own.endswith(".sh")
        found.append(Command(python, own, is_python=not is_wrapper))
        found += [Command("python3", is_python=True)] * is_wrapper
    return tuple(found)


def _imports(text: str) -> tuple[str, ...] | None:
    if not (match := _IMPORTS.search(text)):
        return None
    folders = (each.rstrip("/") for each in match[2].split(":"))
    return tuple(f for f in folders if f and f[0] != "/" and ".." not in f.split("/"))


def _text(file: Path) -> str:
    return disk.text_or_nothing(str(file.parent), file.name)
