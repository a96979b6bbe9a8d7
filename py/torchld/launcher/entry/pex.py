"""Starts the launcher in a PEX. `torchld_pex.pth` calls this while the PEX sets up its path."""

from __future__ import annotations

import os
import sys

from torchld import launcher
from torchld.launcher import restart

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

STRATEGY = "TORCHLD_STRATEGY"
_ACTIVATION = ("_activate", "pex.environment")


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


def _coming_roots() -> list[str]:
    """Outside a venv, PEX is still adding the wheels to `sys.path`. It has the list at hand."""
    frame: FrameType | None = sys._getframe()
    while frame and (frame.f_code.co_name, frame.f_globals.get("__name__")) != _ACTIVATION:
        frame = frame.f_back
    return [each.location for each in frame.f_locals.get("resolved", ())] if frame else []


def start() -> None:
    restart.apply("main", more_roots=_coming_roots())
    if launcher.start("torchld check YOUR.pex") and _StrategyWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _StrategyWatcher)  # type: ignore[arg-type, unused-ignore]
