"""Chooses which files of a venv, and of its interpreter, belong in the image.

A venv's folder may hold anything, such as a token in `bin/activate` or a whole repository. So a
file is packed only if there is a reason to pack it, and the user is told of all the others.
"""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from torchld.errors import InputError
from torchld.layers import entries
from torchld.layers.unlisted import Unlisted
from torchld.runtime import disk
from torchld.runtime.formats.names import is_library_name
from torchld.sources import pth

INSTALL_AS_A_COPY = "Install it as a copy, as `uv sync --no-editable` and `pip install .` do"
_OF_AN_INTERPRETER = re.compile(
    r"(bin|include)/python|lib64$|lib(64)?/(?!python3[^/]*/site-packages(/|$))|ssl/"
)
# virtualenv and uv put these in every venv, and Python runs them as it starts.
_VIRTUALENV_PATCH = re.compile(r"/site-packages/_virtualenv\.(py|pth)$")
# An installer notes here how it got a wheel: from which URL, and with which variables it built it.
_ORIGIN = re.compile(r"\.dist-info/(direct_url|provenance_url|uv_\w+)\.json$")
_ACTIVATION = re.compile(r"(pre|post)?(de)?activate(\.\w+|_this\.py)?", re.IGNORECASE)
_PYTHON_SUFFIXES = (".py", ".pyc", ".pth", ".start")


class Selection(NamedTuple):
    """Each path is relative to the top of the venv or of the interpreter."""

    files: list[str]
    links: dict[str, str]  # Each link, with the packed file or folder that it leads to.


def select_in_interpreter(prefix: str, python: str, unlisted: Unlisted) -> Selection:
    """Choose the interpreter's program, libraries, headers and certificates, but no packages."""

    def should_enter(folder: str) -> bool:
        is_its_own = folder in ("bin", "include") or _OF_AN_INTERPRETER.match(f"{folder}/")
        return bool(is_its_own) and not (_is_hidden(folder) or os.path.islink(f"{prefix}/{folder}"))

    # If it was installed under a strict umask, the modes of its files say nothing about them.
    is_all_private = _is_private(python)
    paths = list(filter(_OF_AN_INTERPRETER.match, _walk(prefix, should_enter)))
    files = [
        path
        for path in paths
        if _is_plain_file(f"{prefix}/{path}")
        and not _is_hidden(path)
        and (is_all_private or not _is_private(f"{prefix}/{path}"))
    ]
    links = _links_to_packed_files(prefix, paths, files)
    unlisted.leave_out(set(paths).difference(files, links), [*files, *links], f"{prefix}/")
    return Selection(files, links)


def select_in_venv(
    venv: str, sites: Sequence[str], installed: Collection[str], unlisted: Unlisted
) -> Selection:
    """Choose the `installed` files, what Python needs to start, and loose code with its data.

    `installed` has the paths that the wheels' RECORD files list. Only these are read through a link
    that leaves the venv, because an installer may link to its cache instead of copying.
    """
    rules = _VenvRules(venv, sites, installed)
    paths = list(_walk(venv, rules.should_enter))
    folders = {path for path in paths if _is_plain_folder(f"{venv}/{path}")}
    candidates = [path for path in paths if path not in folders and not _ORIGIN.search(path)]
    listed = [path for path in candidates if path in installed or _is_needed_to_start(venv, path)]
    loose = list(filter(rules.is_wanted, set(candidates).difference(listed)))
    loose += rules.package_data(set(candidates).difference(listed, loose), [*listed, *loose])
    links = _links_to_packed_files(venv, candidates, [*listed, *loose])
    links = {path: end for path, end in links.items() if not is_interpreter(venv, path)}
    files = sorted({*listed, *loose}.difference(links))
    left_out = set(paths).difference(files, links)
    for path in sorted(left_out):
        rules.refuse_linked_code(path)
    unlisted.packed.update(rules.folder_without_record(path) or path for path in loose)
    unlisted.packed.update(set(links).difference(listed, ["lib64"]))  # Every venv has that one.
    unlisted.private.update(path for path in loose if _is_private(f"{venv}/{path}"))
    unlisted.leave_out((f"{x}/" if x in folders else x for x in left_out), [*files, *links])
    return Selection(files, links)


class _VenvRules:
    """Answers questions about a path in a venv. Each path is relative to the venv."""

    def __init__(self, venv: str, sites: Sequence[str], installed: Collection[str]) -> None:
        self._venv = venv
        self._sites = [f"{os.path.relpath(site, venv)}/" for site in sites]
        added = (folder for site in sites for folder in pth.folders(site))
        roots = [os.path.relpath(each, venv) for each in (*sites, *added)]
        self._import_roots = tuple("" if root == "." else f"{root}/" for root in roots)
        self._above_roots = {"bin", *entries.with_folders(roots)}
        self._installed_folders = set(entries.with_folders(map(posixpath.dirname, installed)))
        folders = (folder for site in sites for folder in _folders_without_record(site))
        self._without_record = [f"{os.path.relpath(each, venv)}/" for each in folders]

    def should_enter(self, folder: str) -> bool:
        if folder in self._installed_folders:
            return True
        may_hold_code = folder in self._above_roots or self._is_importable(folder)
        return may_hold_code and not os.path.islink(f"{self._venv}/{folder}")

    def is_wanted(self, path: str) -> bool:
        """Whether to pack a file that no RECORD lists: a module, a library or a script."""
        whole, (folder, name) = f"{self._venv}/{path}", posixpath.split(path)
        if not self._is_own_file(path):
            return False
        if folder == "bin":
            is_script = name.endswith(".py") or os.stat(whole).st_mode & 0o100
            return bool(is_script) and not (_is_hidden(name) or _ACTIVATION.fullmatch(name))
        if self._is_importable(path):
            return _is_code(name) or bool(self.folder_without_record(path))
        return folder in ("lib", "lib64") and is_library_name(name)

    def package_data(self, paths: Iterable[str], packed: Iterable[str]) -> list[str]:
        """Return the paths that lie in a package with `packed` files, unless hidden or private.

        The package probably reads such a file, which may be a template or a downloaded model.
        """
        packages = set(map(self._package_of, packed)) - {None}
        return [
            path
            for path in paths
            if self._package_of(path) in packages
            and self._is_importable(path)
            and self._is_own_file(path)
            and not _is_private(f"{self._venv}/{path}")
        ]

    def folder_without_record(self, path: str) -> str | None:
        """Return the folder that holds the path, if it is of a distribution that has no RECORD."""
        return next(filter(path.startswith, self._without_record), None)

    def refuse_linked_code(self, path: str) -> None:
        """Raise an error if a path that is left out is a link to code that Python would import.

        That is an editable install by other means, and the image would not work without the code.
        """
        whole = f"{self._venv}/{path}"
        if not self._is_importable(path) or resolve_inside(self._venv, path) == path:
            return
        names = entries.names_in(whole) if os.path.isdir(whole) else [posixpath.basename(path)]
        if os.path.exists(whole) and any(map(_is_code, names)):
            raise InputError(
                f"{whole}: it leads to {os.path.realpath(whole)}, so its code is not installed in"
                f" the venv. {INSTALL_AS_A_COPY}"
            )

    def _is_own_file(self, path: str) -> bool:
        """Whether it is a regular file, and no link leads to it."""
        return resolve_inside(self._venv, path) == path and os.path.isfile(f"{self._venv}/{path}")

    def _package_of(self, path: str) -> str | None:
        """Return the folder right below `site-packages` that holds the path, if there is one."""
        for site in filter(path.startswith, self._sites):
            package, slash, _ = path[len(site) :].partition("/")
            return site + package if slash else None
        return None

    def _is_importable(self, path: str) -> bool:
        roots = filter(path.startswith, self._import_roots)
        return any(not _is_hidden(path[len(root) :]) for root in roots)


def is_interpreter(venv: str, path: str) -> bool:
    """Whether the path is one of the names of the venv's Python, such as `bin/python3`."""
    if not path.startswith("bin/"):
        return False
    is_same = os.path.realpath(f"{venv}/{path}") == os.path.realpath(f"{venv}/bin/python")
    return is_same or bool(re.fullmatch(r"bin/python[\d.t]*", path))


def resolve_inside(top: str, path: str) -> str | None:
    """Resolve the links in a path that is relative to `top`. Return None if it leads outside."""
    real = os.path.relpath(os.path.realpath(os.path.join(top, path)), os.path.realpath(top))
    return None if real.partition("/")[0] == ".." else real


def _walk(top: str, should_enter: Callable[[str], bool], folder: str = "") -> Iterator[str]:
    """Yield each file and link, and each folder that is not entered. Bytecode is passed over."""
    for name in entries.names_in(os.path.join(top, folder).rstrip("/")):
        path = posixpath.join(folder, name)
        if name == "__pycache__":
            continue
        if os.path.isdir(f"{top}/{path}") and should_enter(path):
            yield from _walk(top, should_enter, path)
        else:
            yield path


def _links_to_packed_files(top: str, paths: Iterable[str], files: Iterable[str]) -> dict[str, str]:
    """Return the links among the paths that lead to one of the files, or to a folder of theirs."""
    packed = set(entries.with_folders(files))
    ends = {x: resolve_inside(top, x) for x in paths if os.path.islink(f"{top}/{x}")}
    return {path: end for path, end in ends.items() if end and end in packed}


def _folders_without_record(site: str) -> Iterator[str]:
    """Yield the metadata folder and the packages of each distribution that has no RECORD."""
    for name in os.listdir(site):
        folder = f"{site}/{name}"
        is_metadata = name.endswith((".dist-info", ".egg-info", ".egg"))
        if is_metadata and not disk.text_or_nothing(folder, "RECORD"):
            project = name.rpartition(".")[0].partition("-")[0]
            packages = disk.text_or_nothing(folder, "top_level.txt").split()
            yield folder
            yield from (f"{site}/{each}" for each in packages or (project, project.lower()))


def _is_needed_to_start(venv: str, path: str) -> bool:
    is_patch = bool(_VIRTUALENV_PATCH.search(path))
    return path == "pyvenv.cfg" or is_patch or is_interpreter(venv, path)


def _is_code(name: str) -> bool:
    return name.endswith(_PYTHON_SUFFIXES) or is_library_name(name)


def _is_hidden(path: str) -> bool:
    """Whether a part of the path starts with a dot. Old wheels keep their libraries in `.libs`."""
    return any(part.startswith(".") and not part.startswith(".libs") for part in path.split("/"))


def _is_private(file: str) -> bool:
    return not os.stat(file).st_mode & 0o004


def _is_plain_file(path: str) -> bool:
    return os.path.isfile(path) and not os.path.islink(path)


def _is_plain_folder(path: str) -> bool:
    return os.path.isdir(path) and not os.path.islink(path)
