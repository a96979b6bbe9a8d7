"""Finds the program among the files of an archive, or in a folder of an image."""

from __future__ import annotations

import os
from collections.abc import Iterator
from pathlib import Path

from torchld.errors import InputError
from torchld.runtime.disk import listdir
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model.folders import has_distributions, is_prefix
from torchld.sources import archive_names, bootstraps, runfiles_trees
from torchld.sources.install import is_interpreter, sites_of


def paths_in(top: Path) -> list[Path]:
    """The PATHs that a user would name, who knew what is there."""
    programs, interpreters, wheels, libraries, scripts = [], [], [], [], []
    for path in _walk(top):
        if _is_program(path):
            programs.append(path)
        elif path.is_dir():
            interpreters += [path] if is_interpreter(path) and sites_of(path) else []
        elif path.suffix == ".whl":
            wheels.append(path)
        elif is_library_name(path.name):
            libraries.append(path)
        elif path.suffix != ".py" and bootstraps.is_script(path):
            scripts.append(path)
    # A program that is one file needs nothing from the runfiles that Bazel gives it.
    programs = [p for p in programs if p.suffix != ".runfiles" or p.with_suffix("") not in programs]
    if len(programs) > 1:
        names = ", ".join(str(each).removesuffix(".runfiles") for each in programs)
        raise InputError(f"{top} has several programs. Name one as the PATH: {names}")
    if scripts and not programs:
        raise runfiles_trees.lacks_runfiles(scripts[0])
    if programs and not is_prefix(str(programs[0])):
        return programs
    if programs or wheels:
        return [*(programs or wheels), *libraries]
    return [top, *(site for each in interpreters for site in sites_of(each))]


def _is_program(path: Path) -> bool:
    if path.is_dir():
        is_pex = (path / "PEX-INFO").exists()
        return is_pex or is_prefix(str(path)) or runfiles_trees.is_tree(path)
    return path.suffix == ".pex" or archive_names.is_runnable_zip(path)


def _walk(top: Path) -> Iterator[Path]:
    """Each file and folder that is not inside a program, an interpreter or an import root."""
    pending = [top]
    for path in pending:
        yield path
        if path.is_dir() and not (
            _is_program(path) or is_interpreter(path) or has_distributions(str(path))
        ):
            below = (path / name for name in listdir(str(path)))
            pending += (each for each in below if not os.path.islink(each))
