"""Starts the launcher in a Bazel program, then runs its main as if it had been run directly."""

from __future__ import annotations

import os
import sys

from torchld.runtime import launcher
from torchld.runtime.launcher import environment, switches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any

    from torchld.runtime.launcher.entry.runfiles import Runfiles


def main(
    namespace: dict[str, Any],
    runfiles: Runfiles,
    *,
    script: str,
    module: str,
    launch: dict[str, str],
    check_command: str,
    bytecode: str,
    gpus: list[int],
) -> None:
    """What the generated main of a Bazel program calls, with its globals."""
    if switches.enabled():
        text = settings_text(runfiles, **launch)
        environment.set_settings(text)
        environment.set_bytecode(bytecode and os.path.abspath(runfiles.locate(bytecode)))
        strategy = "preload"
        if text:
            launcher.hide_frames()
            from torchld.runtime.model import settings

            strategy = settings.parse(text).strategy
        launcher.start("program", strategy, check_command)
    if gpus:
        from torchld.runtime.launcher.gpus import reserve

        reserve(*gpus)
    _run(namespace, script and runfiles.locate(script), module)


def settings_text(runfiles: Runfiles, *, stored: str, attributes: str) -> str:
    """What is `stored` of a target's settings file, and then its attributes."""
    if not stored:
        return attributes
    with open(runfiles.locate(stored), encoding="utf-8") as file:
        return file.read() + attributes


def _run(namespace: dict[str, Any], path: str, module: str) -> None:
    """Turn `namespace`, the generated main's globals, into the file `path` or the `module`."""
    generated = namespace["__file__"]
    for name in [name for name in namespace if not name.startswith("__")]:
        del namespace[name]
    _replace_script_folder(generated, path)
    try:
        if module:
            import runpy

            runpy.run_module(module, run_name="__main__", alter_sys=True)
            return
        sys.argv[0] = namespace["__file__"] = path
        if loader := namespace.get("__loader__"):
            namespace["__loader__"] = type(loader)("__main__", path)
        with open(path, "rb") as file:
            source = file.read()
        exec(compile(source, path, "exec", dont_inherit=True), namespace)
    except SystemExit:
        raise
    except BaseException:
        _hide_frames(generated)
        raise


def _replace_script_folder(generated: str, path: str) -> None:
    # Python itself follows symlinks to a script's folder. The bootstraps of rules_python do not.
    if getattr(sys.flags, "safe_path", False) or sys.flags.isolated:
        return
    for resolve in (os.fspath, os.path.realpath):
        if sys.path[:1] == [os.path.dirname(resolve(generated))]:
            sys.path[:1] = [os.path.dirname(resolve(path))] if path else []
            return


def _hide_frames(generated: str) -> None:
    """Keep the generated main and this file out of the traceback that is about to be printed."""
    programs_hook = sys.excepthook

    def excepthook(kind: Any, error: BaseException, traceback: TracebackType | None) -> None:
        sys.excepthook = programs_hook
        kept = []
        while traceback:
            if traceback.tb_frame.f_code.co_filename not in (generated, __file__):
                kept.append(traceback)
            traceback = traceback.tb_next
        for entry in reversed(kept):
            entry.tb_next, traceback = traceback, entry
        programs_hook(kind, error.with_traceback(traceback), traceback)

    sys.excepthook = excepthook
