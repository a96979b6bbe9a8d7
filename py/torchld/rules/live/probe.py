"""The child of a live check. It runs in the checked interpreter, with the standard library only.

Each load gets a process of its own, forked after the import of any framework that it links, so
that a crash or a hang costs one result.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import resource
import signal
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

assert sys.platform == "linux"


def _record(**result: Any) -> None:
    with open(sys.argv[2], "a") as file:
        file.write(json.dumps(result) + "\n")


def _text(error: BaseException) -> str:
    """The loader's own words, which a package may have wrapped in advice."""
    errors = [error]
    while (cause := errors[-1].__cause__ or errors[-1].__context__) and cause not in errors:
        errors.append(cause)
    first = next((x for x in reversed(errors) if ".so" in str(x)), error)
    return str(first).strip().partition("\n")[0] or repr(first)


def _in_child(work: Callable[[], None], **about: Any) -> None:
    child = os.fork()
    if child == 0:
        try:
            work()
        except BaseException as error:
            _record(error=_text(error), **about)
        os._exit(0)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status:
        _record(**({"signal": -status} if status < 0 else {"status": status}), **about)


def _load(load: dict[str, Any], seconds: float) -> None:
    signal.setitimer(signal.ITIMER_REAL, seconds)
    for path in load["global"]:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    for path in (*load["first"], load["path"]):
        ctypes.CDLL(path)
    with open("/proc/self/maps", errors="surrogateescape") as maps:
        paths = {line.rstrip("\n").split(maxsplit=5)[-1] for line in maps if ".so" in line}
    _record(path=load["path"], mapped=sorted(paths))


def _import_and_load(module: str, loads: list[dict[str, Any]], seconds: float) -> None:
    if module:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        importlib.import_module(module)
        signal.setitimer(signal.ITIMER_REAL, 0)
        if not loads[0]["path"]:
            _record(path="", in_import=module)
    for load in (each for each in loads if each["path"]):  # With none, the import is all.
        _in_child(partial(_load, load, seconds), path=load["path"])


def _main() -> None:
    with open(sys.argv[1]) as file:
        job = json.load(file)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    # Only the checked roots: the interpreter's own packages could hide a dropped wheel.
    sys.path[:] = job["roots"] + [entry for entry in sys.path if entry and "-packages" not in entry]
    for module in sorted({load["import"] for load in job["loads"]}):
        loads = [load for load in job["loads"] if load["import"] == module]
        work = partial(_import_and_load, module, loads, job["seconds"])
        _in_child(work, path=loads[0]["path"], in_import=module)


if __name__ == "__main__":
    _main()
