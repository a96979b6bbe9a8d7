"""The files of a package that its native code may use, with no Python in between."""

from __future__ import annotations

import os

from torchld.runtime.formats.names import is_extension_name, is_library_name
from torchld.runtime.model.links import Link
from torchld.runtime.model.search import Search
from torchld.runtime.model.sharing import same_package

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from torchld.runtime.model.walk import Loaded


def libraries(search: Search, package_folder: str) -> list[str]:
    if package_folder not in search.siblings:
        search.siblings[package_folder] = list(filter(_is_library, _files(search, package_folder)))
    return search.siblings[package_folder]


def programs(search: Search, package_folder: str) -> list[str]:
    others = (path for path in _files(search, package_folder) if not _is_library(path))
    return [path for path in others if (header := search.header(path)) and header.is_program]


def is_certain(search: Search, path: str) -> bool:
    """Whether the file is known to matter, as the check would report it as an error."""
    policy = search.policy
    return policy.is_required(search.roots.relative(path)) or any(
        map(policy.framework_shipping, search.needed(path))
    )


def needs(search: Search, path: str, loaded: Loaded, *, thorough: bool) -> Iterator[Link]:
    """What a library links or opens, less what its package is trusted to see to by itself."""
    known = search.sibling_needs
    for name in (each for each in search.needed(path) if each not in search.policy.host):
        if (key := (path, name, thorough)) not in known and not loaded(name):
            known[key] = _need(search, *key)
        if (link := known.get(key)) and not loaded(name):
            yield link
    yield from search.opened_links((path,))


def _need(search: Search, path: str, name: str, thorough: bool) -> Link | None:
    policy, relative = search.policy, search.roots.relative(path)
    if policy.framework_shipping(name) not in (None, policy.framework_holding(relative)):
        return None
    link = search.link((path,), name, thorough=thorough)
    is_own = link.locked_path and same_package(search.roots, link.locked_path, path)
    return link if not is_own or (link.taken_path and link.needs_preload) else None


def _files(search: Search, package_folder: str) -> Iterator[str]:
    for path in search.roots.listing(package_folder).files:
        is_optional = search.policy.is_optional(search.roots.relative(path))
        if not (is_optional or is_extension_name(os.path.basename(path))):
            yield path


def _is_library(path: str) -> bool:
    return is_library_name(os.path.basename(path))
