"""Starts the launcher in a PEX. `torchld_pex.pth` calls this while the PEX sets up its path."""

from __future__ import annotations

import os
import sys

from torchld.launcher import hook
from torchld.launcher.entry import bazel as program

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
            program.apply_strategy(os.environ.pop(STRATEGY))


def start() -> None:
    if hook.install() and _StrategyWatcher not in sys.meta_path:
        hook.check_command = "torchld check YOUR.pex"
        sys.meta_path.insert(0, _StrategyWatcher)  # type: ignore[arg-type, unused-ignore]
