"""Offers the locked CUDA toolkit to the program and its children.

It loads at every start, so it imports the rest only if the wheels have a compiler.
"""

from __future__ import annotations

import os
import sys

from torchld.launcher import children, switches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_VARIABLES = ("CUDA_HOME", "CUDA_PATH")  # Each tool reads one of them first.
_OURS = "_TORCHLD_TOOLKIT"  # The folder that a launcher has offered, as opposed to the user's.


def offer(folders: Iterable[object]) -> None:
    """`folders` are the import roots."""
    if sys.platform != "linux":
        return
    mode = switches.toolkit() or children.setting("toolkit") or "auto"
    ours = os.environ.get(_OURS)
    is_users = any(os.environ.get(name) not in (None, "", ours) for name in _VARIABLES)
    if mode == "host" or (mode == "auto" and is_users):
        _withdraw()
        return
    entries = [each for each in folders if isinstance(each, str) and os.path.isabs(each)]
    # With no compiler of its own, a child keeps its parent's. It may get its wheels only later.
    if any(map(_has_compiler, entries)):
        try:
            _offer(entries, is_forced=mode == "locked")
        except OSError as error:
            switches.tell(f"the locked CUDA toolkit is not offered: {error}")


def _has_compiler(entry: str) -> bool:
    try:
        names = os.listdir(top := os.path.join(entry, "nvidia"))
    except (OSError, ValueError):
        return False
    return any(os.path.exists(os.path.join(top, name, "bin", "nvcc")) for name in names)


def _offer(entries: list[str], *, is_forced: bool) -> None:
    from torchld.loader.roots import Roots
    from torchld.toolkit import home, parts

    _withdraw()
    if (toolkit := parts.find(roots := Roots(entries))) is None:
        return
    if not is_forced and (problem := next(parts.problems(toolkit, roots), None)):
        switches.log(f"not offering the locked CUDA toolkit. {problem}")
        return
    folder = home.of(toolkit, roots)
    os.environ["PATH"] = f"{folder}/bin:{os.environ.get('PATH', os.defpath)}"
    os.environ.update(dict.fromkeys((*_VARIABLES, _OURS), folder))
    switches.log(f"CUDA_HOME={folder}")


def _withdraw() -> None:
    if folder := os.environ.pop(_OURS, None):
        for name in (each for each in _VARIABLES if os.environ.get(each) == folder):
            del os.environ[name]
        entries = os.environ.get("PATH", os.defpath).split(":")
        os.environ["PATH"] = ":".join(each for each in entries if each != f"{folder}/bin")
