"""Starts the launcher in a PEX. `torchld_pex.pth` calls this while the PEX sets up its path."""

from __future__ import annotations

import os
import sys

from torchld import launcher
from torchld.launcher import restart

STRATEGY = "TORCHLD_STRATEGY"


class _StrategyWatcher:
    """Applies the strategy at the program's first import.

    Until then the wheels are not all on `sys.path`. The variable tells when that is, because a PEX
    sets its injected variables just before it runs the entry point.
    """

    @staticmethod
    def find_spec(*_: object) -> None:
        if STRATEGY in os.environ:
            # Popped, so that children, which inherit LD_LIBRARY_PATH, do not start twice too.
            restart.apply("main", os.environ.pop(STRATEGY))


def _set_search_path() -> None:
    """Not if a running program is importing the PEX: a restart would run that program again."""
    calls = {(f.f_globals.get("__name__"), f.f_code.co_name): f for f in restart.stack()}
    if restart.is_starting() or ("pex.pex", "execute") in calls:
        # Outside a venv, PEX is still adding the wheels to `sys.path`. It has their list at hand.
        adding = calls.get(("pex.environment", "_activate"))
        wheels = adding.f_locals.get("resolved", ()) if adding else ()
        restart.apply("main", more_roots=[each.location for each in wheels])


def start() -> None:
    _set_search_path()
    if launcher.start("torchld check YOUR.pex") and _StrategyWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _StrategyWatcher)  # type: ignore[arg-type, unused-ignore]
