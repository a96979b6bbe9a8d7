"""`torchld run` and `torchld env`: starts a command, or says how to start one."""

from __future__ import annotations

import json
import os
import re
import shlex
import shutil
import signal
from collections.abc import Sequence
from typing import NoReturn

from torchld import inputs
from torchld.errors import InputError
from torchld.runtime import children, library_path, policy, switches
from torchld.settings import Settings


def run(command: Sequence[str], paths: Sequence[str], settings: Settings) -> NoReturn:
    """Become the command, so that its signals, streams and exit status are its own."""
    program = shutil.which(command[0])
    if program is None:
        raise InputError(f"{command[0]}: no such program")
    is_python = re.fullmatch(r"(python|pypy)[\d.]*[a-z]?", os.path.basename(program)) is not None
    deaf_flag = _deaf_flag(command[1:]) if is_python else None
    if paths:
        if deaf_flag in ("-E", "-I"):
            raise InputError(f"--path cannot reach a Python that is started with {deaf_flag}")
        children.prepend_python_path(list(inputs.resolve(paths, None).all_roots().folders))
    if switches.enabled():
        children.drop_parents_library_path()
        children.set_opens(json.dumps(settings.opens))
        if settings.strategy == "env" or deaf_flag:
            install = inputs.of_interpreter(program) if is_python else inputs.resolve(paths, None)
            children.prepend_library_path(_folders(install, settings))
        children.set_python_hook(True)
    # Python ignores these two, and an ignored signal stays ignored across exec.
    for name in ("SIGPIPE", "SIGXFSZ"):
        signal.signal(getattr(signal, name), signal.SIG_DFL)
    try:
        os.execv(program, list(command))
    except OSError as error:
        raise InputError(f"{program}: {error.strerror}") from error


def shell_exports(install: inputs.Install, settings: Settings) -> str:
    """A line for `eval` that keeps whatever `LD_LIBRARY_PATH` holds by then."""
    folders = _folders(install, settings)
    if not folders:
        return ""
    children.require_library_path_can_hold(folders)
    rest = '"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'
    return f"export LD_LIBRARY_PATH={shlex.quote(':'.join(folders))}{rest}\n"


def _folders(install: inputs.Install, settings: Settings) -> list[str]:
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
