"""What the planner needs to know of this process: its system, import roots and policy."""

from __future__ import annotations

import os
import sys

from torchld import disk
from torchld.launcher import children, switches
from torchld.loader import folders
from torchld.loader import policy as policies
from torchld.loader.roots import Roots

if sys.platform == "win32":
    from torchld.loader.windows import SYSTEM
else:
    from torchld.loader.glibc import SYSTEM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

__all__ = ["SYSTEM", "import_path", "library_folders", "policy", "roots"]


def import_path() -> list[str]:
    """`sys.path`, with each relative entry as the import system resolves it."""
    entries = (entry for entry in sys.path if isinstance(entry, str))
    return [entry if os.path.isabs(entry) else _resolved(entry) for entry in entries]


def _resolved(entry: str) -> str:
    # A finder keeps the folder that its entry stood for when it was first used.
    return disk.absolute(getattr(sys.path_importer_cache.get(entry), "path", entry))


def roots(more: Iterable[str] = ()) -> Roots:
    """The folders on the import path, less the working or script folder that Python adds."""
    implicit = {disk.realpath(os.curdir)}
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        implicit.add(os.path.dirname(disk.realpath(script)))
    implicit.difference_update(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return Roots(
        entry
        for entry in folders.importable([*import_path(), *more], os.path.dirname(os.__file__))
        if entry not in implicit or ".runfiles" in entry or folders.has_distributions(entry)
    )


def policy() -> policies.Policy:
    given = children.settings()
    return policies.default().with_settings(given["opens"], given["required"], given["optional"])


def library_folders(roots: Roots, policy: policies.Policy) -> list[str]:
    """What the `env` strategy puts on the library path, on this machine."""
    host = SYSTEM.host(children.users_library_path(), None)
    found, distrusted = SYSTEM.folders(SYSTEM.search(roots, policy, host))
    for path, folder in distrusted.items():
        switches.tell(f"{path} is left out, because other users can write {folder}.")
    return found
