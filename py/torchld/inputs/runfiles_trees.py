"""The import roots and first-party libraries of a Bazel program."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from torchld.binaries.names import is_library_name
from torchld.disk import listdir
from torchld.inputs.install import Install, descend, is_interpreter
from torchld.launcher.entry.runfiles import Runfiles, read_manifest
from torchld.loader.folders import has_distributions, walk


def of_files(runfiles: Runfiles, imports: Sequence[str], files: Sequence[str]) -> Install:
    """A Bazel program, from its import folders and its files, all named from the tree's top."""
    locate = runfiles.locate
    repositories = {path.partition("/")[0] for path in files}
    interpreters = tuple(f"{n}/" for n in repositories if is_interpreter(Path(locate(n))))
    # A venv that rules_python builds only links to what the repositories hold.
    files = [path for path in files if not path.startswith(interpreters) and ".venv/" not in path]
    installed = [path.rsplit("/", 2)[0] for path in files if path.endswith(".dist-info/METADATA")]
    wheels = [
        folder
        for folder in dict.fromkeys([*imports, *filter(_is_wheel_repository, installed)])
        if _is_wheel_repository(folder) or has_distributions(locate(folder))
    ]
    theirs = tuple(
        f"{w.removesuffix('/site-packages') if _is_wheel_repository(w) else w}/" for w in wheels
    )
    own = [path for path in files if not path.startswith(theirs)]
    libraries = [
        file
        for path in map(locate, own)
        for file in (walk(path).files if os.path.isdir(path) else [path])
        if is_library_name(os.path.basename(file))
    ]
    others = dict.fromkeys([*imports, *(path.partition("/")[0] for path in own)])
    return Install(
        tuple(map(locate, wheels)),
        tuple(map(locate, others)),
        tuple(libraries),
    )


def of_tree(tree: Path) -> Install:
    has_tree = any((tree / name).is_dir() for name in listdir(str(tree)))
    for manifest in () if has_tree else (tree / "MANIFEST", Path(f"{tree}_manifest")):
        if manifest.is_file():
            runfiles = Runfiles(str(tree), read_manifest(str(manifest)))
            return of_files(runfiles, [], list(runfiles.listed))
    wheels: list[str] = []
    files: list[str] = []
    for folder, names, is_root in descend(tree):
        relative = Path(folder).relative_to(tree).as_posix()
        if is_root or _is_wheel_repository(relative):
            wheels.append(relative)
        else:
            files += [f"{relative}/{name}" for name in names if is_library_name(name)]
    return of_files(Runfiles(str(tree), {}), wheels, files)


def _is_wheel_repository(folder: str) -> bool:
    return folder.partition("/")[2] == "site-packages"
