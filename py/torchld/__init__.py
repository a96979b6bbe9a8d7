"""Launch a program with exactly its locked native libraries, and check that they will load.

Only the names in `__all__` are public. Each imports its code when called, because this module
is loaded at the start of every launched process.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os

    from torchld.checker.findings import Report
    from torchld.loader.owners import LoadedLibrary

__all__ = ["activate", "check", "loaded"]
__version__ = "0.1.0"


def activate() -> None:
    """Serve locked libraries in this interpreter and its children from now on.

    Call it before importing torch. It is idempotent and thread-safe. If the host's copy of a
    locked CUDA library is already mapped, it gives a `RuntimeWarning`.
    """
    from torchld.launcher import hook

    hook.activate()


def loaded() -> list[LoadedLibrary]:
    """Return the shared libraries that are mapped now, each with the distribution it came from."""
    import sys

    from torchld.loader import owners

    if sys.platform == "win32":
        from torchld.launcher import windows as linker
    elif sys.platform == "linux":
        from torchld.launcher import glibc as linker
    else:
        return []
    return owners.describe(linker.mapped_libraries())


def check(
    *paths: str | os.PathLike[str],
    launcher: bool = True,
    live: bool = False,
    strict: bool = False,
    platform: str | None = None,
    settings: str | os.PathLike[str] | None = None,
) -> Report:
    """Check the paths, or this interpreter's `sys.path`, as `torchld check` does.

    The report is true if it has no errors, so `assert torchld.check()` is a whole test.
    Raises `ValueError` if a path or a setting cannot be used.
    """
    import os

    from torchld.checker import pipeline
    from torchld.settings import load

    chosen = load(os.fspath(settings) if settings else None)
    chosen = chosen.overridden(strict=strict, platform=platform)
    with pipeline.open_inventory(
        [os.fspath(path) for path in paths], None, chosen, launcher=launcher, whole_wheels=live
    ) as inventory:
        return pipeline.report(inventory, live_seconds=pipeline.LIVE_SECONDS if live else None)
