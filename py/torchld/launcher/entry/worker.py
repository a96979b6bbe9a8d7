"""Starts the launcher in a worker whose command `isolation` has extended."""

from torchld import launcher
from torchld.launcher import restart


def start() -> None:
    launcher.hide_frames()
    restart.apply("site")
    launcher.start()
