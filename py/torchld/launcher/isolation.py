"""Gives the launcher to the workers of a Python that ignores PYTHONPATH, as rules_py's does.

`multiprocessing` and its forks hand the flag `-I` or `-E` down, so such a worker would miss our
`sitecustomize`. Its command, which they pass with `-c`, is made to start the launcher instead.
"""

from __future__ import annotations

import _posixsubprocess
import os

from torchld.launcher import restart

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_HOME = os.path.abspath(os.path.join(__file__, os.pardir, os.pardir, os.pardir))
_START = (
    f"import sys; sys.path.insert(0, {_HOME!a}); import torchld; del sys.path[0], torchld; "
    "__import__('torchld.launcher.entry.worker', fromlist=['start']).start(); "
)


def serve_workers() -> None:
    real: Any = _posixsubprocess.fork_exec

    def fork_exec(command: Any, *rest: Any) -> Any:
        words = list(map(os.fsencode, command or ()))
        for at in range(1, len(words)):
            if words[at - 1] == b"-c" and restart.starts_worker(words[at]):
                command = [*words[:at], _START.encode() + words[at], *words[at + 1 :]]
        return real(command, *rest)

    _posixsubprocess.fork_exec = fork_exec
