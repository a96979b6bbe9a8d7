"""Turns the PATHs that a user names into import roots."""

from __future__ import annotations

import contextlib
import json
import os
import re
import shutil
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from torchld.errors import InputError
from torchld.runtime import roots as runtime_roots
from torchld.runtime.disk import listdir
from torchld.runtime.owners import dist_infos
from torchld.runtime.roots import Roots, has_distributions, is_library_name, is_prefix
from torchld.runtime.runfiles import Runfiles

# Unpacks wheels and PEX files.
Unpack = Callable[[Sequence[Path]], "Install"]

_ASK_INTERPRETER = """
import sys
del sys.path[: sys.path[:1] == [""]]
import json, os, sysconfig
answer = [sys.path, os.path.dirname(os.__file__), sysconfig.get_config_var("EXT_SUFFIX")]
print("\\n" + json.dumps(answer))
"""


@dataclass(frozen=True)
class Install:
    """Everything that one program could import or load."""

    roots: tuple[str, ...] = ()  # Searched for libraries, and all their native files are judged.
    other_roots: tuple[str, ...] = ()  # Only searched.
    files: tuple[str, ...] = ()  # Further native files to judge.
    conda_prefixes: tuple[str, ...] = ()
    unpacked: tuple[str, ...] = ()  # The scratch folders of wheel files.
    python: str | None = None
    python_abi: str | None = None  # As in "311" or "313t".

    def __add__(self, other: Install) -> Install:
        return Install(
            self.roots + other.roots,
            self.other_roots + other.other_roots,
            self.files + other.files,
            self.conda_prefixes + other.conda_prefixes,
            self.unpacked + other.unpacked,
            self.python or other.python,
            self.python_abi or other.python_abi,
        )

    def all_roots(self) -> Roots:
        return Roots(self.roots + self.other_roots)


def resolve(
    paths: Sequence[str], python: str | None, unpack: Unpack | None = None, *, deep: bool = False
) -> Install:
    """With no paths, the `sys.path` of `python`, or else of this interpreter.

    A folder brings in the roots right below it, and if `deep` also those further down.
    """
    if not paths:
        return of_interpreter(python) if python else _of_this_process()
    install = Install()
    if python:
        asked = of_interpreter(python)
        install = Install(python=asked.python, python_abi=asked.python_abi)
    packed: list[Path] = []
    for text in paths:
        path = Path(os.path.abspath(text))
        if not (text and os.path.exists(path)):
            cause = "it is a broken symlink" if os.path.islink(path) else "no such file or folder"
            raise InputError(f"{text or repr(text)}: {cause}")
        if not os.access(path, os.R_OK):
            raise InputError(f"{text}: permission denied")
        found = [path] if is_pex(path) else _wheels_at(path)
        packed += found
        if not found or (path not in found and _has_code(path)):
            install += _of_folder(path, deep=deep) if path.is_dir() else _of_file(path)
        elif unpack is None:
            raise InputError(f"{text}: a wheel or PEX must be installed before it can be used")
    return install + unpack(list(dict.fromkeys(packed))) if unpack and packed else install


def is_packed(text: str) -> bool:
    path = Path(text)
    return os.access(text, os.R_OK) and (is_pex(path) or bool(_wheels_at(path)))


def is_pex(path: Path) -> bool:
    if path.is_dir():
        return (path / "PEX-INFO").exists() and not is_prefix(str(path))
    if path.suffix.lower() == ".whl" or not path.is_file():
        return False
    if path.suffix.lower() == ".pex":
        return True
    import zipfile  # Here, to keep it out of every `torchld run`.

    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        return "PEX-INFO" in archive.namelist()
    return False


def of_interpreter(python: str) -> Install:
    import subprocess  # Here, to keep it out of every `torchld run`.

    executable = shutil.which(python)
    if executable is None:
        raise InputError(f"{python}: no such program")
    try:
        asked = subprocess.run(
            [executable, "-c", _ASK_INTERPRETER],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=True,
            timeout=120,
        )
        sys_path, standard_library, abi = json.loads(asked.stdout.splitlines()[-1])
    except (OSError, subprocess.SubprocessError, ValueError, IndexError, TypeError) as error:
        raise InputError(f"{python}: it does not answer as a Python interpreter") from error
    return _of_sys_path(runtime_roots.importable(sys_path, standard_library), executable, abi)


def of_runfiles(runfiles: Runfiles, imports: Sequence[str], files: Sequence[str]) -> Install:
    """A Bazel program, from its import folders and its files, all named from the tree's top."""
    locate = runfiles.locate
    repositories = {path.partition("/")[0] for path in files}
    interpreters = tuple(f"{n}/" for n in repositories if _is_interpreter(Path(locate(n))))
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
        for file in (Roots([]).native_files(path) if os.path.isdir(path) else [path])
        if is_library_name(os.path.basename(file))
    ]
    others = dict.fromkeys([*imports, *(path.partition("/")[0] for path in own)])
    return Install(
        tuple(map(locate, wheels)),
        tuple(map(locate, others)),
        tuple(libraries),
    )


def _is_wheel_repository(folder: str) -> bool:
    return folder.partition("/")[2] == "site-packages"


def _of_this_process() -> Install:
    folders = runtime_roots.of_this_process().folders
    return _of_sys_path(folders, sys.executable, EXTENSION_SUFFIXES[0])


def _of_sys_path(folders: Sequence[str], python: str, suffix: str | None) -> Install:
    abi = re.match(r"\.cp(?:ython-)?(\d+t?)", suffix or "")
    install = Install(python=python, python_abi=abi and abi[1])
    for folder in map(Path, folders):
        if folder.suffix == ".runfiles" or _is_interpreter(folder):
            continue  # Bazel puts both on sys.path.
        install += _of_root(folder)
    return install


def _wheels_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path] if path.suffix.lower() == ".whl" else []
    names = listdir(str(path))
    if has_distributions(str(path)) or is_prefix(str(path)):
        return []
    return [path / name for name in names if name.lower().endswith(".whl")]


def _of_file(path: Path) -> Install:
    tree = Path(f"{str(path).removesuffix('.runfiles_manifest')}.runfiles")
    if tree.is_dir() or Path(f"{tree}_manifest").is_file():
        return _of_runfiles_tree(tree)
    if is_library_name(path.name):
        return Install(files=(str(path),))
    raise InputError(f"{path}: not a wheel, a PEX, a shared library or a built Bazel program")


def _of_folder(path: Path, *, deep: bool) -> Install:
    if is_prefix(str(path)):
        return _of_prefix(path)
    if path.suffix == ".runfiles" or (path / "_repo_mapping").exists():
        return _of_runfiles_tree(path)
    if has_distributions(str(path)):
        return _of_root(path)
    if deep:
        below = [_of_root(Path(folder)) for folder, _, is_root in _descend(path) if is_root]
    else:
        below = [_of_root(path / n) for n in listdir(str(path)) if dist_infos(str(path / n))]
    if not (below or _has_code(path)):
        raise InputError(f"{path}: nothing of Python there")
    return sum(below, Install()) + _of_root(path)


def _descend(top: Path) -> Iterator[tuple[str, list[str], bool]]:
    """Each folder down to the import roots, with its files and whether it is such a root."""
    pending = [str(top)]
    while pending:  # Before Python 3.12, `os.walk` recurses.
        folder, subfolders, names = next(os.walk(pending[-1]), (pending[-1], [], []))
        pending.pop()
        is_root = any(name.endswith(".dist-info") for name in subfolders)
        yield folder, sorted(names), is_root
        for path in [] if is_root else [Path(folder, name) for name in sorted(subfolders)][::-1]:
            # A link to an import root is followed only that far. Bazel 7 repeats every repository
            # below `external`, and the venvs of rules_python only link to them.
            if path.is_symlink():
                pending += [str(path)] if dist_infos(str(path)) else []
            elif not (
                path.name.startswith(".")
                or path.name.endswith(".venv")
                or (path.name == "external" and path.parent.parent == top)
                or _is_interpreter(path)
            ):
                pending.append(str(path))


def _has_code(folder: Path) -> bool:
    names = (name for _, names, _ in _descend(folder) for name in names)
    return any(name.endswith((".py", ".pyc")) for name in names) or any(
        is_library_name(os.path.basename(path)) for path in Roots([]).native_files(str(folder))
    )


def _of_root(path: Path) -> Install:
    base = runtime_roots.data_base(str(path))
    is_conda = base and Path(base, "conda-meta").is_dir()
    return Install((str(path),), conda_prefixes=(str(base),) if is_conda else ())


def _is_interpreter(folder: Path) -> bool:
    homes = ["Lib", *(f"lib/{name}" for name in listdir(str(folder / "lib")) if "python3" in name)]
    return any(os.path.exists(folder / home / "os.py") for home in homes)


def _of_prefix(prefix: Path) -> Install:
    # conda links python3.1 to python3.11, and a venv links lib64 to lib.
    sites = [
        site
        for glob in ("Lib/site-packages", "lib*/python3*/site-packages")
        for site in sorted(prefix.glob(glob))
        if not (site.parent.is_symlink() or site.parent.parent.is_symlink())
    ]
    if not sites:
        raise InputError(f"{prefix}: it has no lib/python3.*/site-packages or Lib/site-packages")
    pythons = (prefix / name for name in ("bin/python", "python.exe", "Scripts/python.exe"))
    names = [sites[0].parent.name, *(dll.stem for dll in sorted(prefix.glob("python3*.dll")))]
    abi = re.search(r"python3\.?(\d+t?)", " ".join(names))
    install = Install(
        python=next((str(python) for python in pythons if python.exists()), None),
        python_abi=abi and f"3{abi[1]}",
    )
    for site in sites:
        install += _of_root(site) + Install(tuple(_pth_folders(site)))
    return install


def _pth_folders(site: Path) -> list[str]:
    lines = [
        line.strip()
        for file in sorted(site.glob("*.pth"))
        if os.access(file, os.R_OK) and file.is_file()
        for line in file.read_text("utf-8-sig", errors="replace").splitlines()
    ]
    folders = (os.path.normpath(site / line) for line in lines if line and line[0] != "#")
    return list(filter(os.path.isdir, folders))


def _of_runfiles_tree(tree: Path) -> Install:
    has_tree = any((tree / name).is_dir() for name in listdir(str(tree)))
    for manifest in () if has_tree else (tree / "MANIFEST", Path(f"{tree}_manifest")):
        if manifest.is_file():
            runfiles = Runfiles(str(tree), str(manifest))
            return of_runfiles(runfiles, [], list(runfiles.listed))
    wheels: list[str] = []
    files: list[str] = []
    for folder, names, is_root in _descend(tree):
        relative = Path(folder).relative_to(tree).as_posix()
        if is_root or _is_wheel_repository(relative):
            wheels.append(relative)
        else:
            files += [f"{relative}/{name}" for name in names if is_library_name(name)]
    return of_runfiles(Runfiles(str(tree)), wheels, files)
