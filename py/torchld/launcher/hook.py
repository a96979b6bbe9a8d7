"""Puts the launcher in front of the two ways in which Python loads native code.

These are the creation of an extension module and `ctypes`. An import finder would also fire on
mere probes, and an audit hook would tax every `id()` for the life of the process.
"""

from __future__ import annotations

import _imp
import os
import sys
from _thread import allocate_lock

from torchld.launcher import children, switches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import TracebackType
    from typing import Any

# What a failed load tells the user to run.
check_command = "torchld check"

_installed = False
_installing = allocate_lock()


class Refused(Exception):
    """Strict mode will not let a load go ahead."""


def install() -> bool:
    """Start serving this process and its children. False if the launcher is switched off."""
    global _installed
    if not switches.enabled():
        return False
    with _installing:
        if not _installed:
            _installed = True
            _wrap_loaders()
            children.set_python_hook(switches.exporting())
            if sys.platform == "win32":
                _guarded(RuntimeError, "expose_dll_folders")
            switches.log("active")
    return True


def activate() -> None:
    """Install, and make up as far as possible for what was loaded before."""
    if install():
        _guarded(RuntimeError, "catch_up")


def _wrap_loaders() -> None:
    try:
        import _ctypes
    except ImportError:
        switches.log("this Python has no ctypes, so nothing can be preloaded")
        return
    if sys.platform == "win32":
        __import__("ctypes")  # It loads a DLL as it is imported, and the launcher needs it.
    loader, probing = ("LoadLibrary", 0) if sys.platform == "win32" else ("dlopen", os.RTLD_NOLOAD)
    real_create, real_open = _imp.create_dynamic, getattr(_ctypes, loader)

    def create_dynamic(spec: ModuleSpec, *arguments: Any) -> Any:
        path = spec.origin
        if not path or os.path.basename(os.path.dirname(path)) in ("lib-dynload", "DLLs"):
            return real_create(spec, *arguments)
        with _Load(ImportError, path):
            return real_create(spec, *arguments)

    def open_library(name: Any, *mode: int) -> Any:
        is_probe = any(flags & probing for flags in mode)
        if is_probe or not (name and isinstance(name, (str, bytes, os.PathLike))):
            return real_open(name, *mode)
        with _Load(OSError, os.fsdecode(name)) as path:
            return real_open(path, *mode)

    vars(_imp)["create_dynamic"] = create_dynamic
    for module in filter(None, (_ctypes, sys.modules.get("ctypes"))):
        names = [name for name, value in vars(module).items() if value is real_open]
        vars(module).update(dict.fromkeys(names, open_library))


class _Load:
    """Prepares a load on entry, and explains its `failure` on exit."""

    def __init__(self, failure: type[Exception], name: str) -> None:
        self._failure, self._name = failure, name

    def __enter__(self) -> str:
        self._name = _guarded(self._failure, "before_load", self._name) or self._name
        return self._name

    def __exit__(
        self, _: object, error: BaseException | None, frames: TracebackType | None
    ) -> None:
        if isinstance(error, self._failure):
            _guarded(self._failure, "explain", self._name, error, check_command)
        if error is not None and frames:
            error.__traceback__ = frames.tb_next  # Leave the wrapper out.


def _guarded(failure: type[Exception], function: str, *arguments: Any) -> Any:
    """Call the launcher. Its own faults must not stop a program that might work without it."""
    try:
        from torchld.launcher import serve as launcher

        return getattr(launcher, function)(*arguments)
    except Refused as refusal:
        raise failure(str(refusal)) from None
    except Warning:  # The program has asked for warnings to be errors.
        raise
    except Exception as error:
        switches.log(f"{function}{arguments} failed, going on without it: {error!r}")
        return None
