"""The native files of an install."""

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
_TUNED_FOLDER = re.compile(r"/glibc-hwcaps/[^/]+(?=/[^/]+$)")


@dataclass(frozen=True)
class NativeFiles:
    paths: Sequence[str]  # Each file that is named like a library of the system, and each program.
    headers: Mapping[str, Header]  # Of those that have one.
    by_owner: Mapping[Distribution | None, Sequence[str]]
    python_abis: Mapping[str, frozenset[str]]  # The releases that a file is for, if it is tied.
    foreign: Sequence[str]  # The files that are named like a library of another system.
    # For a library, its copies below glibc-hwcaps, which glibc prefers on newer processors.
    tuned_copies: Mapping[str, Sequence[str]]
    by_stem: Mapping[str, Sequence[str]]  # The names of all libraries in the import roots.

    def lookalikes(self, name: str) -> list[str]:
        """The names of locked libraries that differ from this one only in their version."""
        return [each for each in self.by_stem.get(library_stem(name), ()) if each != name]

    def of(self, distribution: Distribution | None) -> Sequence[str]:
        return self.by_owner.get(distribution, ()) if distribution else ()


def candidates(install: Install, roots: Roots, catalog: Catalog) -> list[str]:
    """The files that may be native, for whichever system."""
    folders = dict.fromkeys(map(os.path.abspath, install.roots))
    paths = [path for folder in folders for path in roots.listing(folder).files]
    data = catalog.data_libraries.items()
    paths += sorted(path for path, owner in data if os.path.dirname(owner.location) in folders)
    # Bazel's C++ rules link the wheels' libraries into a folder of their own.
    known = set(map(disk.identity, paths)) if install.files else set()
    own = (path for path in install.files if disk.identity(path) not in known)
    return list(dict.fromkeys([*paths, *own]))


def select(paths: Sequence[str], system: System, search: Search, catalog: Catalog) -> NativeFiles:
    own, foreign = [], []
    by_owner: dict[Distribution | None, list[str]] = {}
    by_folder: dict[str, list[str]] = {}
    for path in paths:
        folder, name = os.path.split(path)
        is_own = system.is_library_name(name) or ((h := search.header(path)) and h.is_program)
        if not (is_own or is_library_name(name)) or catalog.is_shadowed(catalog.owner(path)):
            continue
        if is_own:
            own.append(path)
            by_owner.setdefault(catalog.owner(path), []).append(path)
            by_folder.setdefault(folder, []).append(name)
        else:
            foreign.append(path)
    abis = {
        path: _python_abis(path, by_folder, search.needed(path), catalog.owner(path))
        for path in own
    }
    headers = {path: header for path in own if (header := search.header(path))}
    tuned: dict[str, list[str]] = {}
    for path in own:
        if (plain := _TUNED_FOLDER.sub("", path)) != path:
            tuned.setdefault(plain, []).append(path)
    by_stem: dict[str, list[str]] = {}
    for name in filter(system.is_library_name, search.roots.libraries):
        by_stem.setdefault(library_stem(name), []).append(name)
    return NativeFiles(own, headers, by_owner, abis, foreign, tuned, by_stem)


def _python_abis(
    path: str,
    by_folder: Mapping[str, list[str]],
    needed: Sequence[str],
    owner: Distribution | None,
) -> frozenset[str]:
    folder, name = os.path.split(path)
    if re.search(_ABI_TAG, name):  # A folder may hold one build of a module for each release.
        module = name.partition(".")[0]
        builds = (each for each in by_folder[folder] if each.partition(".")[0] == module)
        return frozenset(m[1] for each in builds if (m := re.match(_ABI_TAG, each[len(module) :])))
    if linked := re.findall(r"\bpython(3\d+t?)\.dll", " ".join(needed)):
        return frozenset(linked)
    tags = [re.fullmatch(r"cp(\d+t?)[mu]*", tag[1]) for tag in owner.tags] if owner else []
    return frozenset(match[1] for match in tags if match and all(tags))
