"""Takes over a program that is already starting, as if it had been started directly."""

from __future__ import annotations

import os
import sys

from torchld.launcher import children, hook, switches

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType
    from typing import Any

    from torchld.launcher.entry.runfiles import Runfiles

_RESTARTED = "_TORCHLD_RESTARTED"


def main(
    namespace: dict[str, Any],
    runfiles: Runfiles,
    *,
    script: str,
    module: str,
    launch: dict[str, Any],
    check_command: str,
) -> None:
    """What the generated main of a Bazel program calls, with its globals."""
    if switches.enabled():
        strategy, opens, dll_folders = options(runfiles, **launch)
        hook.check_command = check_command
        children.set_opens(opens)
        children.add_dll_folders(dll_folders)
        apply_strategy(strategy)
        hook.install()
    _run(namespace, script and runfiles.locate(script), module)


def options(
    runfiles: Runfiles, *, stored: str, strategy: str, opens: str, dll_folders: list[str]
) -> tuple[str, str, list[str]]:
    """A target's attributes, over what is `stored` of its settings file. `opens` is JSON."""
    if not stored:
        return strategy, opens, dll_folders
    import json

    with open(runfiles.locate(stored), encoding="utf-8") as file:
        base = json.load(file)
    opens = json.dumps({**base["opens"], **json.loads(opens)})
    return strategy or base["strategy"], opens, [*dll_folders, *base["dll_folders"]]


def apply_strategy(strategy: str) -> None:
    """Under `env` this starts the interpreter again, and returns in the new one."""
    if os.environ.pop(_RESTARTED, None) == str(os.getpid()):
        return
    children.drop_parents_library_path()
    if strategy == "env" and sys.platform == "linux":  # On Windows the two are the same.
        try:
            _restart_with_library_path()
        except Exception as error:
            sys.stderr.write(f"torchld: preloading, since strategy env failed: {error}\n")


def _restart_with_library_path() -> None:
    from torchld.loader import policy, roots
    from torchld.loader.glibc import host, library_path

    folders = library_path.for_everything(roots.of_this_process(), policy.of_this_process())
    if folders:
        children.prepend_library_path(folders)
        switches.log(f"starting again with LD_LIBRARY_PATH={os.environ['LD_LIBRARY_PATH']}")
        with open("/proc/self/cmdline", "rb") as file:
            arguments = file.read().split(b"\0")[:-1]
        # The environment as it was at the start: a bootstrap may since have removed its own part.
        environment = {**host.starting_environment(), **children.exported_library_path()}
        os.execve(sys.executable, arguments, {**environment, _RESTARTED: str(os.getpid())})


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
