"""`torchld run` and `torchld env`: starts a command, or says how to start one."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from typing import NoReturn

from torchld import inputs
from torchld.errors import InputError
from torchld.inputs import interpreters
from torchld.launcher import children, switches
from torchld.settings import Settings


def run(command: Sequence[str], paths: Sequence[str], settings: Settings) -> NoReturn:
    """Become the command, so that its signals, streams and exit status are its own."""
    program = shutil.which(command[0])
    if program is None:
        raise InputError(f"{command[0]}: no such program")
    name = os.path.basename(program).lower().removesuffix(".exe")
    is_python = re.fullmatch(r"(python|pypy)[\d.]*[a-z]?", name) is not None
    deaf_flag = _deaf_flag(command[1:]) if is_python else None
    if paths:
        if deaf_flag in ("-E", "-I"):
            raise InputError(f"--path cannot reach a Python that is started with {deaf_flag}")
        children.prepend_python_path(list(inputs.resolve(paths, None).all_roots().folders))
    if switches.enabled():
        children.drop_parents_library_path()
        children.set_opens(json.dumps(settings.opens))
        children.add_dll_folders(settings.dll_folders)
        # A native program on Windows has only PATH to go by.
        is_native = sys.platform == "win32" and not is_python
        if settings.strategy == "env" or deaf_flag or is_native:
            install = (
                interpreters.of_interpreter(program) if is_python else inputs.resolve(paths, None)
            )
            children.prepend_library_path(_folders(install, settings))
        children.set_python_hook(True)
    try:
        _become(program, list(command))
    except OSError as error:
        raise InputError(f"{program}: {error.strerror}") from error


def _become(program: str, command: list[str]) -> NoReturn:
    if sys.platform == "win32":
        import subprocess

        # Windows has no exec. The console sends Ctrl-C to the child too, so this only waits.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        status = subprocess.call([program, *command[1:]], close_fds=False)
        sys.exit(status - (1 << 32) if status >> 31 else status)  # Python wants it signed.
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    os.execv(program, command)


def shell_exports(install: inputs.Install, settings: Settings) -> str:
    """A line for `eval`, or for a batch file, that keeps whatever the variable holds by then."""
    folders = _folders(install, settings)
    if not folders:
        return ""
    children.require_library_path_can_hold(folders)
    if sys.platform == "win32":
        return f'set "PATH={";".join(folders).replace("%", "%%")};%PATH%"\n'
    rest = '"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'
    return f"export LD_LIBRARY_PATH={shlex.quote(':'.join(folders))}{rest}\n"


def _folders(install: inputs.Install, settings: Settings) -> list[str]:
    from torchld.loader import policy
    from torchld.loader.glibc import library_path
    from torchld.loader.windows import dll_folders

    if sys.platform == "win32":
        allowed = dll_folders.of_host(settings.dll_folders)
        return [*dll_folders.of_wheels(install.all_roots()), *allowed]
    extended = policy.default().also_opening(settings.opens)
    return library_path.for_everything(install.all_roots(), extended)


def _deaf_flag(arguments: Sequence[str]) -> str | None:
    """The interpreter flag, if any, that keeps our `sitecustomize` from running."""
    flags = ""
    remaining = iter(arguments)
    for argument in remaining:
        match = re.fullmatch(r"-([^-cmWX]*)([cmWX]?)(.*)", argument, re.DOTALL)
        if not match or argument in ("-", "--"):
            break
        flags += match[1]
        if match[2] in ("c", "m"):
            break
        if match[2] and not match[3]:
            next(remaining, None)
    return next((f"-{flag}" for flag in "IES" if flag in flags), None)
