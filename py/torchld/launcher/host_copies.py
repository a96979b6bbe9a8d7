"""Refuses, or tells of, a host's library that is used in place of a locked one."""

from __future__ import annotations

import _warnings
import os

from torchld.binaries.names import folded
from torchld.launcher import switches
from torchld.launcher.linker import linker
from torchld.loader.plan import LoadPlan
from torchld.loader.search import Link, Search
from torchld.loader.walk import soname

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_warned: set[str] = set()


def reject_host_cuda(search: Search, paths: Iterable[str | None]) -> None:
    """In strict mode, refuse those of the files that are the host's CUDA libraries."""
    for path in _host_cuda(search, paths) if switches.strict() else ():
        raise switches.Refused(
            f"torchld: TORCHLD_STRICT refuses {path}: it is not from a locked wheel"
        )


def reject_loaded_cuda(search: Search, paths: list[str] | list[str | None]) -> None:
    """The same for files that are already loaded. Outside strict mode they get a warning."""
    reject_host_cuda(search, paths)
    for path in _host_cuda(search, paths):
        locked = path not in _warned and search.offers.copies(soname(search, path) or "")
        _warned.add(path)
        if locked:
            _warnings.warn(
                f"torchld was too late: {path} is already loaded, so {locked[0]} will not be used."
                " Start the launcher before anything loads CUDA, and check LD_PRELOAD.",
                RuntimeWarning,
            )


def stand_aside(search: Search, link: Link, why: str) -> None:
    """A locked library will not be loaded. If the host has none either, the load will say so."""
    is_hosts = link.loader_path and not (link.offered_path or search.roots.holds(link.loader_path))
    if link.locked_path and link.loader_path and is_hosts:
        reject_host_cuda(search, [link.loader_path])
        _warned.add(link.loader_path)
        switches.tell(f"{link.locked_path} {why}, so the host's {link.loader_path} is used.")


def reject_strays(search: Search, made: LoadPlan) -> None:
    """A part that only the host's release of a library has must not join the locked parts."""
    files = (made.root, *(need.provider for need in made.needs))
    parts = [path for path in files if path and path in search.policy.families]
    strays = linker.strays(search, list(filter(search.roots.holds, parts))) if parts else []
    reject_host_cuda(search, strays)
    for path in strays:
        switches.tell(
            f"the locked library may open the host's {path}, which is of another release."
        )


def tell_of_distrusted(links: Iterable[Link]) -> None:
    for link in links:
        if link.distrusted:
            path, folder = link.distrusted
            message = f"{path} is passed over, because other users can write {folder}"
            switches.log(message)
            if link.loader_path:
                _warned.add(link.loader_path)
                switches.tell(f"{message}. The host's {link.loader_path} is used.")


def _host_cuda(search: Search, paths: Iterable[str | None]) -> list[str]:
    others = (p for p in paths if p and os.path.basename(p) not in search.policy.host)
    hosts = (p for p in others if not (search.roots.holds(p) or _is_link_to_locked(search, p)))
    return [path for path in hosts if _is_cuda(search, path) and not linker.is_allowed(path)]


def _is_link_to_locked(search: Search, path: str) -> bool:
    return search.host.offered.get(os.path.basename(path)) == path


def _is_cuda(search: Search, path: str) -> bool:
    """By the policy; or, in strict mode, because one of NVIDIA's locked wheels has such a file."""
    name = os.path.basename(path)
    if name in search.policy.cuda or not switches.strict():
        return name in search.policy.cuda
    stem = folded(name).partition(".")[0]
    return any(
        place.package.startswith("nvidia")
        for other, copies in search.roots.bare_libraries.items()
        if other.partition(".")[0] == stem
        for place in filter(None, map(search.roots.locate, copies))
    )
