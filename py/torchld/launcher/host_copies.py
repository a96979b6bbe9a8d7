"""Refuses, or tells of, a host's library that is used in place of a locked one."""

from __future__ import annotations

import _warnings
import os

from torchld.launcher import switches
from torchld.launcher.linker import linker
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
    if link.locked_path and link.loader_path and not search.roots.holds(link.loader_path):
        reject_host_cuda(search, [link.loader_path])
        _warned.add(link.loader_path)
        switches.tell(f"{link.locked_path} {why}, so the host's {link.loader_path} is used.")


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
    cuda = (path for path in paths if path and os.path.basename(path) in search.policy.cuda)
    return [path for path in cuda if not (search.roots.holds(path) or linker.is_allowed(path))]
