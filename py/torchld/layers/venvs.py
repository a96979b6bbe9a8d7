"""Gives each file of a venv its place in the image, below `/app/venv`."""

from __future__ import annotations

import os
import posixpath
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path

from torchld.errors import InputError
from torchld.layers import entries, selection
from torchld.layers.entries import TOP, Entry, Part, Wheel
from torchld.layers.unlisted import Unlisted
from torchld.runtime import disk
from torchld.runtime.model import dist_info
from torchld.sources import interpreters, pth
from torchld.sources.distributions import Distribution
from torchld.sources.install import sites_of

_Owners = dict[str, list[tuple[Wheel, Part]]]

VENV, _PYTHON = f"{TOP}/venv", f"{TOP}/python"
_OF_THE_SYSTEM = ("/", "/usr", "/usr/local")
# What an installer writes, and so differs from one venv to the next.
_OF_THE_INSTALLER = re.compile(r"\.dist-info/(RECORD|INSTALLER|REQUESTED|\w+\.json)$")
_MOST_SCRIPT_BYTES = 1 << 20
# It stands in for the venv's own script, to which people add their tokens.
_ACTIVATE = f'export VIRTUAL_ENV=/{VENV}\nexport PATH="$VIRTUAL_ENV/bin:$PATH"\nunset PYTHONHOME\n'
# A `direct_url.json` that says only that a project came from a folder, and so is the user's code.
_FROM_A_FOLDER = b'{"url": "file:///", "dir_info": {}}'


def placed(venv: str, unlisted: Unlisted) -> list[Entry]:
    """Return the entries of a venv and its interpreter. `unlisted` gets what the user must know."""
    folders, home = sites_of(Path(venv)), interpreters.home_of(venv)
    if not (home and folders and folders[0].parent.name != "Lib"):
        raise InputError(f"{venv}: not a venv for Linux, nor a built Bazel program")
    sites, release = list(map(str, folders)), folders[0].parent.name
    for site in sites:
        _require_whole(venv, site)
    python = os.path.realpath(os.path.join(home, release))
    prefix = os.path.dirname(os.path.dirname(python))
    found: list[Entry] = []
    if prefix not in _OF_THE_SYSTEM:  # No base image has it.
        if not os.path.isfile(python):
            raise InputError(f"{venv}: its interpreter {python} is not there")
        found += _interpreter_entries(prefix, python, unlisted)
        home = f"/{_PYTHON}/bin"
    owners = _owners(venv, sites)
    files, links = selection.select_in_venv(venv, sites, owners, unlisted)
    for path in files:
        name, source = f"{VENV}/{path}", f"{venv}/{path}"
        if path == "pyvenv.cfg":
            found.append(_configuration(venv, home, release))
        elif os.path.islink(source) and selection.is_interpreter(venv, path):
            found.append(Entry(name, Part.LINKS, link=f"{home}/{release}"))
        else:
            entry = _relocated(entries.of_file(name, Part.LINKS, source), venv)
            found.append(_assigned(entry, owners.get(path, [])))
    for path, end in links.items():
        entry = entries.link_to(f"{VENV}/{path}", Part.LINKS, f"{VENV}/{end}")
        found.append(_assigned(entry, owners.get(path, [])))
    return [*found, *_stand_ins(venv, sites, owners, unlisted)]


def _interpreter_entries(prefix: str, python: str, unlisted: Unlisted) -> Iterator[Entry]:
    files, links = selection.select_in_interpreter(prefix, python, unlisted)
    for path in files:
        yield entries.of_file(f"{_PYTHON}/{path}", Part.PYTHON, f"{prefix}/{path}")
    for path, end in links.items():
        yield entries.link_to(f"{_PYTHON}/{path}", Part.PYTHON, f"{_PYTHON}/{end}")


def _stand_ins(
    venv: str, sites: Sequence[str], owners: _Owners, unlisted: Unlisted
) -> Iterator[Entry]:
    """Yield a harmless file in place of each that was left out, but that an image has a use for."""
    contents = {"bin/activate": _ACTIVATE.encode()}
    for distribution in (each for site in sites for each in _distributions(site)):
        if distribution.is_from_a_folder:
            info = os.path.relpath(distribution.location, venv)
            contents[f"{info}/direct_url.json"] = _FROM_A_FOLDER
    for path in unlisted.left_out.intersection(contents):
        unlisted.left_out.remove(path)
        unlisted.left_out.add(f"{path} (the image has a plain one in its place)")
        entry = entries.of_content(f"{VENV}/{path}", Part.LINKS, contents[path])
        yield _assigned(entry, owners.get(path, []))


def _distributions(site: str) -> list[Distribution]:
    return [Distribution(*dist_info.name_and_version(x), x) for x in dist_info.folders_in(site)]


def _require_whole(venv: str, site: str) -> None:
    """An editable project's folder may hold anything, so it is not taken in."""
    outside = [x for x in pth.folders(site) if not Path(x).is_relative_to(venv)]
    outside += (each.location for each in _distributions(site) if each.is_editable)
    if outside:
        raise InputError(
            f"{venv}: {outside[0]} is installed as editable, so its code is not in the venv."
            f" {selection.INSTALL_AS_A_COPY}"
        )


def _configuration(venv: str, home: str, release: str) -> Entry:
    text = f"home = {home}\nversion_info = {release.removeprefix('python')}\n"
    text += f"include-system-site-packages = {str(interpreters.sees_the_system(venv)).lower()}\n"
    return entries.of_content(f"{VENV}/pyvenv.cfg", Part.LINKS, text.encode())


def _relocated(entry: Entry, venv: str) -> Entry:
    """An installer writes the venv's own path into the scripts that it makes."""
    if not (entry.source and entry.name.startswith(f"{VENV}/bin/")):
        return entry
    text = Path(entry.source).read_bytes() if entry.size <= _MOST_SCRIPT_BYTES else b""
    paths = sorted({venv, os.path.realpath(venv)}, key=len, reverse=True)
    old = b"|".join(re.escape(os.fsencode(each)) for each in paths)
    if b"\0" in text or (new := re.sub(rb"(%s)\b" % old, f"/{VENV}".encode(), text)) == text:
        return entry
    return entry._replace(source="", content=new, size=len(new))


def _owners(venv: str, sites: Sequence[str]) -> _Owners:
    """Return the wheels that list each path in the venv, and the part that the file belongs to.

    A project that was installed from a folder is the user's code.
    """

    @cache
    def real_folder(folder: str) -> str:  # A RECORD may name `lib64`, which is a link to `lib`.
        return selection.resolve_inside(venv, folder) or folder

    owners: _Owners = {}
    for distribution in (each for site in sites for each in _distributions(site)):
        site, info = os.path.split(distribution.location)
        root = os.path.relpath(site, venv)
        wheel = Wheel(distribution.name, distribution.version, f"{VENV}/{root}/{info}")
        part = Part.CODE if distribution.is_from_a_folder else Part.WHEEL
        folders = Counter(map(posixpath.dirname, distribution.recorded))
        for name in distribution.recorded:
            # Wheels that share a namespace each have an `__init__.py` for it, and nothing else.
            folder, file = posixpath.split(name)
            is_marker = file == "__init__.py" and folders[folder] == 1 and _is_empty(site, name)
            is_others = part is Part.WHEEL and (is_marker or _OF_THE_INSTALLER.search(name))
            folder = real_folder(posixpath.normpath(posixpath.join(root, folder)))
            path = posixpath.normpath(f"{folder}/{file}")
            owners.setdefault(path, []).append((wheel, Part.LINKS if is_others else part))
    return owners


def _is_empty(site: str, name: str) -> bool:
    return not disk.text_or_nothing(site, name)


def _assigned(entry: Entry, owners: list[tuple[Wheel, Part]]) -> Entry:
    if len(owners) == 1:
        wheel, part = owners[0]
        is_rewritten = entry.content is not None and part is Part.WHEEL
        return entry._replace(part=Part.LINKS if is_rewritten else part, wheel=wheel)
    is_loose = re.search(r"/site-packages/(?!_virtualenv\.)", entry.name) and not owners
    return entry._replace(part=Part.CODE) if is_loose else entry
