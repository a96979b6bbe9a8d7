"""Starts the launcher in a PEX. `_torchld_pex` calls this while the PEX sets up its path."""

from __future__ import annotations

import os
import sys

from torchld import launcher
from torchld.launcher import cuda_home, restart

STRATEGY, TOOLKIT = "TORCHLD_STRATEGY", "TORCHLD_TOOLKIT"


class _Watcher:
    """Applies the strategy, and the choice of toolkit, at the program's first import.

    Until then the wheels are not all on `sys.path`. The variable tells when that is, because a PEX
    sets its injected variables just before it runs the entry point.
    """

    toolkit: str | None = None

    @staticmethod
    def find_spec(*_: object) -> None:
        if STRATEGY in os.environ:
            # Popped, so that children, which inherit LD_LIBRARY_PATH, do not start twice too.
            restart.apply("main", os.environ.pop(STRATEGY))
        if (toolkit := os.environ.get(TOOLKIT)) != _Watcher.toolkit:
            _Watcher.toolkit = toolkit
            cuda_home.offer(sys.path)


def start() -> None:
    calls = {(f.f_globals.get("__name__"), f.f_code.co_name): f for f in restart.stack()}
    # Outside a venv, PEX is still adding the wheels to `sys.path`. It has their list at hand.
    adding = calls.get(("pex.environment", "_activate"))
    wheels = [each.location for each in adding.f_locals.get("resolved", ())] if adding else []
    # Not if a running program is importing the PEX: a restart would run that program again.
    if restart.is_starting() or ("pex.pex", "execute") in calls:
        restart.apply("main", more_roots=wheels)
    if launcher.start("torchld check YOUR.pex", wheels) and _Watcher not in sys.meta_path:
        _Watcher.toolkit = os.environ.get(TOOLKIT)
        sys.meta_path.insert(0, _Watcher)  # type: ignore[arg-type, unused-ignore]
