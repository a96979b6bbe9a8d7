"""Launch a program with exactly its locked native libraries, and check that they will load.

Only the names in `__all__` are public. Each imports its code when called, because this module
is loaded at the start of every launched process.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchld.runtime.owners import LoadedLibrary

__all__ = ["activate", "loaded"]
__version__ = "0.1.0"


def activate() -> None:
    """Serve locked libraries in this interpreter and its children from now on.

    Call it before importing torch. It is idempotent and thread-safe. If the host's copy of a
    locked CUDA library is already mapped, it gives a `RuntimeWarning`.
    """
    from torchld.runtime import hook

    hook.activate()


def loaded() -> list[LoadedLibrary]:
    """Return the shared libraries that are mapped now, each with the distribution it came from."""
    from torchld.runtime import owners

    return owners.loaded_libraries()
