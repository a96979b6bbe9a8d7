"""Puts the launcher in front of the two ways in which Python loads native code.

These are the creation of an extension module and `ctypes`. An import finder would also fire on
mere probes, and an audit hook would tax every `id()` for the life of the process.
"""

from __future__ import annotations

import _imp
import os
import sys
from _thread import allocate_lock

from torchld.runtime import children, switches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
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
    real_create, real_dlopen = _imp.create_dynamic, _ctypes.dlopen

    def create_dynamic(spec: ModuleSpec, *arguments: Any) -> Any:
        path = spec.origin
        if not path or os.path.basename(os.path.dirname(path)) == "lib-dynload":
            return real_create(spec, *arguments)
        return _load(ImportError, path, lambda _: real_create(spec, *arguments))

    def dlopen(name: Any, *mode: int) -> Any:
        is_probe = any(flags & os.RTLD_NOLOAD for flags in mode)
        if is_probe or not (name and isinstance(name, (str, bytes, os.PathLike))):
            return real_dlopen(name, *mode)
        return _load(OSError, os.fsdecode(name), lambda path: real_dlopen(path, *mode))

    vars(_imp)["create_dynamic"] = create_dynamic
    vars(_ctypes)["dlopen"] = dlopen
    if "ctypes" in sys.modules:
        vars(sys.modules["ctypes"])["_dlopen"] = dlopen


def _load(failure: type[Exception], name: str, load: Callable[[str], Any]) -> Any:
    path = _guarded(failure, "before_load", name) or name
    try:
        return load(path)
    except failure as error:
        _guarded(failure, "explain", path, error, check_command)
        raise


def _guarded(failure: type[Exception], function: str, *arguments: Any) -> Any:
    """Call the launcher. Its own faults must not stop a program that might work without it."""
    try:
        from torchld.runtime import launcher

        return getattr(launcher, function)(*arguments)
    except Refused as refusal:
        raise failure(str(refusal)) from None
    except Warning:  # The program has asked for warnings to be errors.
        raise
    except Exception as error:
        switches.log(f"{function}{arguments} failed, going on without it: {error!r}")
        return None
