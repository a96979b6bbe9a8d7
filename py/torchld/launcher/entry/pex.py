"""Starts the launcher in a PEX. `torchld_pex.pth` calls this while the PEX sets up its path."""

from __future__ import annotations

import os
import sys

from torchld import launcher
from torchld.launcher import strategy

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
            strategy.apply(os.environ.pop(STRATEGY))


def start() -> None:
    if launcher.start("torchld check YOUR.pex") and _StrategyWatcher not in sys.meta_path:
        sys.meta_path.insert(0, _StrategyWatcher)  # type: ignore[arg-type, unused-ignore]
