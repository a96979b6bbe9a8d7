"""Works out the folders that let glibc find, by name, what the wheels offer to everyone.

With these on its search path, a library costs nothing until it is asked for, and it does not
matter who asks, or how the name was put together.
"""

from __future__ import annotations

import os

from torchld import disk
from torchld.binaries.names import is_extension_name, is_so_name
from torchld.loader import folders, trust
from torchld.loader.glibc import host
from torchld.loader.policy import Policy
from torchld.loader.roots import Roots
from torchld.standins import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Iterator

    from torchld.loader.search import Search

_MOST = 40  # Of folders. glibc tries each one for every library that it looks for.


class SearchPath(Record):
    folders: list[str]  # Those whose libraries are all offered. There a library keeps its $ORIGIN.
    links: dict[str, str]  # The offered libraries of other folders, by name, for a folder of links.
    distrusted: dict[str, str]  # A library that is left out, and the folder that others can write.


def search_path(roots: Roots, policy: Policy) -> SearchPath:
    installed = [root for root in roots.folders if folders.has_wheels(roots.names_in(root))]
    # Whoever can replace the code of every one of the wheels gains nothing by a library.
    peer = next((root for root in installed if not disk.stat(root).st_mode & 0o002), None)
    needer = os.path.join(peer or "".join(installed[:1]), "_")
    result = SearchPath([], {}, {})
    found = _by_folder(_candidates(roots, installed))
    # If there are too many, those that are named `lib` are the ones to keep.
    kept = set(sorted(found, key=lambda folder: not folder.endswith(("lib", "lib64")))[:_MOST])
    for folder, paths in found.items():
        offered = [path for path in paths if _is_offered(roots, policy, path)]
        if not any(os.path.basename(path).startswith("lib") for path in offered):
            continue
        if exposed := trust.exposed_folder(roots, offered[0], needer):
            result.distrusted.update(dict.fromkeys(offered, exposed))
        elif offered == paths and folder in kept and _can_be_listed(roots, folder, paths[0]):
            result.folders.append(folder)
        else:
            for path in offered:
                result.links.setdefault(os.path.basename(path), path)
    for name in index(result.folders) if result.links else ():
        result.links.pop(name, None)
    return result


def index(search_folders: Iterable[str]) -> dict[str, str]:
    """The file that each name leads to."""
    found: dict[str, str] = {}
    for folder in search_folders:
        for name in filter(is_so_name, disk.listdir(folder)):
            found.setdefault(name, os.path.join(folder, name))
    return found


def on_paper(search: Search) -> dict[str, str]:
    """The index of a search path whose folder of links has not been made."""
    made = search_path(search.roots, search.policy)
    return {**{name: os.path.join(os.devnull, name) for name in made.links}, **index(made.folders)}


def strays(locked: Iterable[str], policy: Policy, library_path: str) -> list[str]:
    """The host's names for parts of a locked library that the locked release does not have.

    A library tries a part with its own major version, and with none.
    """
    parts = [_stem_and_major(name) for name in locked if name in policy.families]
    if not parts:
        return []
    stems, majors = {stem for stem, _ in parts}, {"", *(major for _, major in parts)}
    names = {*host.cached_names(), *index(host.this_machine(library_path, None).library_path)}
    others = ((name, *_stem_and_major(name)) for name in names if name in policy.families)
    return sorted(name for name, stem, major in others if stem not in stems and major in majors)


def _stem_and_major(name: str) -> tuple[str, str]:
    stem, _, version = name.partition(".so")
    return stem, version[1:].partition(".")[0]


def _candidates(roots: Roots, installed: list[str]) -> Iterator[str]:
    for root in installed:
        yield from roots.bare_listing(root).files
    for folder, root in roots.data_folders.items():
        if folder != folders.shared_library_folder(root):
            yield from (os.path.join(folder, name) for name in roots.names_in(folder))
    yield from roots.shared_data


def _by_folder(paths: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for path in paths:
        folder, name = os.path.split(path)
        if is_so_name(name) and not is_extension_name(name):
            found.setdefault(folder, []).append(path)
    return found


def _is_offered(roots: Roots, policy: Policy, path: str) -> bool:
    name, place = os.path.basename(path), roots.enclosing(path)
    is_private = place and place.relative in policy.private
    return not (is_private or name in policy.host or name in policy.interpreter)


def _can_be_listed(roots: Roots, folder: str, library: str) -> bool:
    """Not if it may hold more than was seen, or if the variable cannot hold its name."""
    is_shared = folder in roots.folders or library in roots.shared_data
    return not is_shared and not any(character in folder for character in ":;$")
