"""Launch a program with exactly its locked native libraries, and check that they will load.

Only the names in `__all__` are public. Each imports its code when called, because this module
is loaded at the start of every launched process.
"""

from __future__ import annotations

TYPE_CHECKING = False
if TYPE_CHECKING:
    import os
    from collections.abc import Iterable

    from torchld.report.report import Report
    from torchld.runtime.launcher.mapped import LoadedLibrary

__all__ = ["activate", "check", "loaded"]
__version__ = "0.1.0"


def activate() -> None:
    """Serve locked libraries in this interpreter and its children from now on.

    Call it before importing torch. It is idempotent and thread-safe. If the host's copy of a
    locked CUDA library is already mapped, it gives a `RuntimeWarning`, and a load that needs that
    library fails.
    """
    from torchld.runtime import launcher

    if launcher.start("running"):
        from torchld.runtime.launcher import hook

        hook.call(RuntimeError, "catch_up")


def loaded() -> list[LoadedLibrary]:
    """Return the shared libraries that are mapped now, each with the distribution it came from."""
    from torchld.runtime.launcher import mapped

    return mapped.libraries()


def check(
    *paths: str | os.PathLike[str],
    launcher: bool = True,
    live: bool | None = None,
    strict: bool | None = None,
    platform: str | None = None,
    settings: str | os.PathLike[str] | None = None,
    image: str | os.PathLike[str] | None = None,
    gpus: str | Iterable[str] | None = None,
    driver: str | int | None = None,
    imports: str | Iterable[str] = (),
) -> Report:
    """Check the paths, or this interpreter's `sys.path`, as `torchld check` does.

    The report is true if it has no errors, so `assert torchld.check()` is a whole test.
    Raises `ValueError` if a path or a setting cannot be used.
    """
    import os

    from torchld.runtime.launcher.lock import lock

    with lock:  # Another thread's first load may be importing the loader too.
        from torchld.runtime.launcher import process  # noqa: F401
    from torchld.checking import installs
    from torchld.checking.request import Request
    from torchld.settings import load

    chosen = load(os.fspath(settings) if settings else None)
    chosen = chosen if strict is None else chosen._replace(strict=strict)
    chosen = chosen.overridden(
        platform=platform,
        image=image and os.fspath(image),
        gpus=(gpus,) if isinstance(gpus, str) else tuple(map(str, gpus or ())),
        driver=driver and str(driver),
        imports=(*chosen.imports, *([imports] if isinstance(imports, str) else imports)),
    )
    request = Request([], chosen, launcher=launcher, live=live)
    return installs.check(installs.requests(request, [os.fspath(path) for path in paths]))
