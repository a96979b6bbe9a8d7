"""What the planner needs to know of this process: its system, import roots and policy."""

from __future__ import annotations

import os
import sys

from torchld import disk
from torchld.launcher import children, switches
from torchld.loader import folders
from torchld.loader import policy as policies
from torchld.loader.roots import Roots
from torchld.standins import cache

if sys.platform == "win32":
    from torchld.loader.windows import SYSTEM
else:
    from torchld.loader.glibc import SYSTEM

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

__all__ = ["SYSTEM", "import_path_key", "library_folders", "policy", "roots"]

_seen: tuple[list[str], list[str]] = [], []  # The last `sys.path`, and its relative entries.


def import_path_key() -> list[str]:
    """It changes if `sys.path` does, or the meaning of one of its relative entries."""
    global _seen
    if _seen[0] != sys.path:
        relative = [e for e in sys.path if isinstance(e, str) and not os.path.isabs(e)]
        _seen = list(sys.path), relative
    return [*_seen[0], *map(_resolved, _seen[1])]


def _resolved(entry: str) -> str:
    # A finder keeps the folder that its entry stood for when it was first used.
    return disk.absolute(getattr(sys.path_importer_cache.get(entry), "path", entry))


def roots(more: Iterable[str] = ()) -> Roots:
    """The folders on the import path, less the working or script folder that Python adds."""
    entries = [e if os.path.isabs(e) else _resolved(e) for e in sys.path if isinstance(e, str)]
    implicit = {disk.realpath(os.curdir)}
    if script := getattr(sys.modules.get("__main__"), "__file__", None):
        implicit.add(os.path.dirname(disk.realpath(script)))
    implicit.difference_update(os.environ.get("PYTHONPATH", "").split(os.pathsep))
    return Roots(
        entry
        for entry in folders.importable([*entries, *more], os.path.dirname(os.__file__))
        if entry not in implicit or ".runfiles" in entry or folders.has_distributions(entry)
    )


def policy() -> policies.Policy:
    return _policy(children.settings_text())


@cache
def _policy(text: str) -> policies.Policy:
    given = children.settings()
    return policies.default().with_settings(given["opens"], given["required"], given["optional"])


def library_folders(roots: Roots, policy: policies.Policy) -> list[str]:
    """What the `env` strategy puts on the library path, on this machine."""
    host = SYSTEM.host(children.users_library_path(), None)
    found, distrusted = SYSTEM.folders(SYSTEM.search(roots, policy, host))
    for path, folder in distrusted.items():
        switches.tell(f"{path} is left out, because other users can write {folder}.")
    return found
