"""Finds the native files of an install, and indexes them for the rules."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchld.runtime import disk
from torchld.runtime.formats.file import Header
from torchld.runtime.formats.names import is_library_name, library_stem
from torchld.runtime.model.roots import Roots
from torchld.runtime.model.search import Search
from torchld.runtime.model.system import System
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution
from torchld.sources.install import Install

_ABI_TAG = r"\.cp(?:ython-)?(\d+t?)"
_HWCAPS_FOLDER = re.compile(r"/glibc-hwcaps/[^/]+(?=/[^/]+$)")


@dataclass(frozen=True)
class NativeFiles:
    """The libraries, extension modules and programs of an install."""

    # Each file that is named like a library of the target's system, and each program.
    paths: Sequence[str]
    headers: Mapping[str, Header]  # By path, for the files that have a readable header.
    by_owner: Mapping[Distribution | None, Sequence[str]]
    # By path, the Python ABIs that a file is built for. Empty if it is not tied to any.
    python_abis: Mapping[str, frozenset[str]]
    foreign: Sequence[str]  # The files that are named like a library of another system.
    # For a library, its copies below glibc-hwcaps, which glibc prefers on newer processors.
    hwcaps_copies: Mapping[str, Sequence[str]]
    # The names of all libraries in the import roots, by the name without its version.
    by_stem: Mapping[str, Sequence[str]]

    def find_other_versions(self, name: str) -> list[str]:
        """Return the names of locked libraries that differ from this one only in their version."""
        return [other for other in self.by_stem.get(library_stem(name), ()) if other != name]

    def owned_by(self, distribution: Distribution | None) -> Sequence[str]:
        """Return the native files of a distribution, or nothing if `distribution` is None."""
        return self.by_owner.get(distribution, ()) if distribution else ()


def find_candidates(install: Install, roots: Roots, catalog: Catalog) -> list[str]:
    """Return the files of an install that may be native, for any system."""
    folders = dict.fromkeys(map(os.path.abspath, install.roots))
    paths = [path for folder in folders for path in roots.listing(folder).files]
    data = catalog.data_libraries.items()
    paths += sorted(path for path, owner in data if os.path.dirname(owner.location) in folders)
    # Bazel's C++ rules link the wheels' libraries into a folder of their own. Skip those links.
    known = set(map(disk.file_identity, paths)) if install.files else set()
    further = (path for path in install.files if disk.file_identity(path) not in known)
    return list(dict.fromkeys([*paths, *further]))


def select(paths: Sequence[str], system: System, search: Search, catalog: Catalog) -> NativeFiles:
    """Pick out the files among `paths` that are native to a system, and index them."""
    native = []
    foreign = []
    by_owner: dict[Distribution | None, list[str]] = {}
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        folder, name = os.path.split(path)
        is_native = system.is_library_name(name) or _is_program(path, search)
        if not (is_native or is_library_name(name)) or catalog.is_shadowed(
            catalog.find_owner(path)
        ):
            continue
        if is_native:
            native.append(path)
            by_owner.setdefault(catalog.find_owner(path), []).append(path)
            by_folder.setdefault(folder, []).append(name)
        else:
            foreign.append(path)
    abis = {
        path: _find_python_abis(path, by_folder, search.needed(path), catalog.find_owner(path))
        for path in native
    }
    headers = {path: header for path in native if (header := search.header(path))}
    tuned_copies: dict[str, list[str]] = {}
    for path in native:
        plain_path = _HWCAPS_FOLDER.sub("", path)
        if plain_path != path:
            tuned_copies.setdefault(plain_path, []).append(path)
    by_stem: dict[str, list[str]] = {}
    for name in filter(system.is_library_name, search.roots.libraries):
        by_stem.setdefault(library_stem(name), []).append(name)
    return NativeFiles(native, headers, by_owner, abis, foreign, tuned_copies, by_stem)


def _is_program(path: str, search: Search) -> bool:
    header = search.header(path)
    return bool(header and header.is_program)


def _find_python_abis(
    path: str,
    by_folder: Mapping[str, list[str]],
    needed: Sequence[str],
    owner: Distribution | None,
) -> frozenset[str]:
    """Return the Python ABIs that a file is for, or an empty set if it is not tied to any.

    The first of these that gives an answer decides: the tag in the file's name, the `python3X.dll`
    among the libraries that it needs, and the tags of its wheel.
    """
    folder, name = os.path.split(path)
    if re.search(_ABI_TAG, name):  # A folder may hold one build of a module for each release.
        module = name.partition(".")[0]
        builds = (other for other in by_folder[folder] if other.partition(".")[0] == module)
        matches = (re.match(_ABI_TAG, build[len(module) :]) for build in builds)
        return frozenset(match[1] for match in matches if match)
    if linked := re.findall(r"\bpython(3\d+t?)\.dll", " ".join(needed)):
        return frozenset(linked)
    if owner is None:
        return frozenset()
    abis = set()
    for _, abi_tag, _ in owner.tags:
        match = re.fullmatch(r"cp(\d+t?)[mu]*", abi_tag)
        if not match:
            return frozenset()  # A tag such as `abi3` or `none` fits many releases.
        abis.add(match[1])
    return frozenset(abis)
