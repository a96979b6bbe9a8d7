"""Turns the PATHs that a user names into an `Install`, which lists their import roots.

Throughout this package, "a PATH" is an argument of a command such as `torchld check`. It names a
venv, a wheel, a folder, an archive or the like. "On PATH" refers to the environment variable.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from torchld.errors import InputError
from torchld.runtime.disk import listdir
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.model import dist_info
from torchld.runtime.model.folders import find_native_files, has_distributions, is_prefix
from torchld.sources import archive_names, bootstraps, interpreters, programs, runfiles_trees
from torchld.sources.install import Install, StartCommand, from_import_root, walk_to_import_roots

__all__ = ["Install", "is_packed", "is_pex", "resolve"]

# A function that unpacks wheels, PEX files, and the tars and zips of programs.
Unpack = Callable[[Sequence[Path]], Install]


def resolve(
    paths: Sequence[str],
    python: str | None,
    unpack: Unpack | None = None,
    *,
    deep: bool = False,
    top: Path | None = None,
) -> Install:
    """Return everything that the given paths let a program import or load.

    With no paths, use the `sys.path` of `python`, or else of this interpreter. Without `unpack`, a
    wheel, PEX or archive among the paths is an error.

    A folder adds the import roots directly below it, and with `deep` also those further down. With
    `deep`, a project's folder that has a `.venv` stands for that venv.

    `top` is the unpacked archive or image that the paths are in, if any. In that case each folder
    is replaced by the program that `programs.find_program_paths` finds in it.
    """
    if not paths:
        return interpreters.from_interpreter(python) if python else interpreters.from_this_process()
    if deep and not top:
        paths = list(map(_prefer_project_venv, paths))
    install = interpreters.without_packages(python) if python else Install()
    packed: list[Path] = []
    if top:
        found: list[Path] = []
        for path in map(Path, paths):
            found += programs.find_program_paths(path) if path.is_dir() else [path]
        paths = list(map(str, found))
        for path in found:
            if path.is_file() and archive_names.is_runnable_zip(path):
                install += Install(start=(StartCommand(path.name, str(path), is_zip=True),))
    for text in paths:
        path = Path(os.path.abspath(text))
        if archive_names.find_enclosing_archive(path) and not is_pex(path):
            if unpack is None:
                raise InputError(f"{text}: an archive must be unpacked before it can be used")
            packed.append(path)
            continue
        install += Install(origins=(text,))
        if not (text and os.path.exists(path)):
            cause = "it is a broken symlink" if os.path.islink(path) else "no such file or folder"
            raise InputError(f"{text or repr(text)}: {cause}")
        if not os.access(path, os.R_OK):
            raise InputError(f"{text}: permission denied")
        packages = [path] if is_pex(path) else _find_wheels(path)
        packed += packages
        # A folder may hold code of its own beside its wheels.
        if not packages or (path not in packages and _has_code(path)):
            install += (
                _resolve_folder(path, top, deep=deep) if path.is_dir() else _resolve_file(path)
            )
        elif unpack is None:
            raise InputError(f"{text}: a wheel or PEX must be installed before it can be used")
    if unpack and packed:
        install += unpack(list(dict.fromkeys(packed)))
    return install


def is_packed(text: str) -> bool:
    """Return whether a PATH must be unpacked: an archive, a PEX, a wheel or a folder of wheels."""
    path = Path(os.path.abspath(text))
    if archive_names.find_enclosing_archive(path):
        return True
    return os.access(text, os.R_OK) and (is_pex(path) or bool(_find_wheels(path)))


def is_pex(path: Path) -> bool:
    """Return whether a path is a PEX in any layout. A zip with a PEX-INFO need not end in .pex."""
    if path.is_dir():
        return os.path.exists(f"{path}/PEX-INFO") and not is_prefix(str(path))
    if path.suffix.lower() == ".whl" or not path.is_file():
        return False
    if path.suffix.lower() == ".pex":
        return True
    import zipfile  # Imported here, so that `torchld run` does not always pay for it.

    if archive_names.is_tar(path.name):  # A tar that ends with a PEX would look like that zip.
        return False
    unreadable = (zipfile.BadZipFile, OSError, ValueError, NotImplementedError)
    with contextlib.suppress(*unreadable), zipfile.ZipFile(path) as archive:
        return "PEX-INFO" in archive.namelist()
    return False


def _prefer_project_venv(text: str) -> str:
    """Return the `.venv` of a project's folder. Return any other path unchanged."""
    venv = os.path.join(text, ".venv")
    return venv if text and is_prefix(venv) and not is_prefix(text) else text


def _find_wheels(path: Path) -> list[Path]:
    """Return the path if it is a wheel, or the wheels in it if it is a folder of wheel files."""
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".whl" else []
    wheels = [path / name for name in listdir(str(path)) if name.lower().endswith(".whl")]
    if wheels and (has_distributions(str(path)) or is_prefix(str(path))):
        return []
    return wheels


def _resolve_file(path: Path) -> Install:
    """Resolve a file that needs no unpacking: a built Bazel program, a library or a script."""
    tree = Path(f"{str(path).removesuffix('.runfiles_manifest')}.runfiles")
    if tree.is_dir() or Path(f"{tree}_manifest").is_file():
        return runfiles_trees.from_tree(tree)
    if is_library_name(path.name):
        return Install(files=(str(path),))
    if path.suffix.lower() == ".py":
        return Install(mains=(str(path),))
    if bootstraps.is_script(path):
        raise runfiles_trees.missing_runfiles_error(path)
    raise InputError(
        f"{path}: not a wheel, a PEX, a lock, a tar, a zip, a shared library, a Python file or a"
        " built Bazel program"
    )


def _resolve_folder(path: Path, top: Path | None, *, deep: bool) -> Install:
    """Resolve a venv, a conda prefix, a runfiles tree, an import root, or a folder above those."""
    if is_prefix(str(path)):
        return interpreters.from_prefix(path, top)
    if runfiles_trees.is_tree(path):
        return runfiles_trees.from_tree(path)
    if has_distributions(str(path)):
        return from_import_root(path)
    if deep:
        roots = [
            Path(folder)
            for folder, _, is_root in walk_to_import_roots(path, runfiles_trees.is_tree)
            if is_root
        ]
        below = [_resolve_folder(root, top, deep=deep) for root in roots]
        if trees := list(filter(runfiles_trees.is_tree, roots)):
            return sum(below, Install()) + _libraries_outside_trees(trees, path)
    else:
        children = (path / name for name in listdir(str(path)))
        below = [
            from_import_root(child) for child in children if dist_info.find_dist_infos(str(child))
        ]
    if not (below or _has_code(path)):
        raise InputError(f"{path}: nothing of Python there")
    return (
        sum(below, Install()) + from_import_root(path) + Install(mains=() if top else (str(path),))
    )


def _libraries_outside_trees(trees: Sequence[Path], folder: Path) -> Install:
    """Return an `Install` with the libraries that a folder has outside its runfiles trees."""
    files = find_native_files(str(folder), {str(folder), *map(str, trees)}).files
    libraries = tuple(file for file in files if is_library_name(os.path.basename(file)))
    return Install(other_roots=(str(folder),), files=libraries)


def _has_code(folder: Path) -> bool:
    """Return whether there is a Python file or a library anywhere below a folder."""
    names = (name for _, names, _ in walk_to_import_roots(folder) for name in names)
    if any(name.endswith((".py", ".pyc")) for name in names):
        return True
    return any(
        is_library_name(os.path.basename(path)) for path in find_native_files(str(folder)).files
    )
