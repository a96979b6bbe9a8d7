"""`torchld run`, `env` and `toolkit`: starts a command, or says how to start one."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from torchld import commands, disk, inputs
from torchld.errors import InputError
from torchld.inputs import interpreters
from torchld.launcher import children, cuda_home, process, restart, switches
from torchld.loader import folders
from torchld.loader.roots import Roots
from torchld.loader.windows import dll_folders
from torchld.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import NoReturn


def run(command: Sequence[str], paths: Sequence[str], settings: Settings) -> NoReturn:
    """Become the command, so that its signals, streams and exit status are its own."""
    program = shutil.which(command[0])
    python = commands.python_of(program, command[1:]) if program else None
    if switches.enabled() and (not python or python.isolation_flag):
        # No launcher will start in that program. It may even be the locked nvcc.
        children.set_settings(settings.for_launcher())
        cuda_home.offer(_roots_of(python, paths))
        program = shutil.which(command[0])
    if program is None:
        raise InputError(f"{command[0]}: no such program")
    if paths:
        if python and python.executable == program and python.isolation_flag in ("-E", "-I"):
            flag = python.isolation_flag
            raise InputError(f"--path cannot reach a Python that is started with {flag}")
        _export_paths(inputs.resolve(paths, None).all_roots().folders)
    if switches.enabled():
        _export_launcher(python, paths, settings)
        if not python and commands.loses_python_path(program, command[1:]):
            switches.tell(
                f"{command[0]} replaces PYTHONPATH, so only a Python that has torchld installed"
                " gets the launcher. Keep the old value, as in PYTHONPATH=$PYTHONPATH:more."
            )
    try:
        _become(program, list(command))
    except OSError as error:
        raise InputError(f"{program}: {error.strerror}") from error


def _roots_of(python: commands.Python | None, paths: Sequence[str]) -> Sequence[str]:
    install = (
        interpreters.of_interpreter(python.executable) if python else inputs.resolve(paths, None)
    )
    return install.all_roots().folders


def _export_paths(roots: Sequence[str]) -> None:
    children.prepend_python_path(list(roots))
    prefixes = ((root, folders.data_base(root)) for root in roots)
    sites = [root for root, prefix in prefixes if prefix and folders.is_prefix(prefix)]
    if sites:  # Our `sitecustomize` runs their .pth files, even with the launcher switched off.
        os.environ["_TORCHLD_SITES"] = os.pathsep.join(sites)
        children.set_python_hook(True)


def _export_launcher(
    python: commands.Python | None, paths: Sequence[str], settings: Settings
) -> None:
    children.drop_parents_library_path()
    children.set_settings(settings.for_launcher())
    # A native program on Windows has only PATH to go by.
    if settings.strategy == "env" or (python.isolation_flag if python else os.name == "nt"):
        if python:
            install = interpreters.of_interpreter(python.executable)
        else:
            install = inputs.resolve(paths, None)
            os.environ.update({} if os.name == "nt" else {"_TORCHLD_STRATEGY": "env"})
        children.prepend_library_path(_folders(install, settings))
    elif python and sys.platform == "linux":
        _export_search_path(python.executable)
    children.set_python_hook(True)


def _export_search_path(python: str) -> None:
    """This spares that Python a restart, unless it has wheels in some third place."""
    entries = filter(os.path.isabs, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    prefix = Path(disk.absolute(python)).parent.parent
    sites = interpreters.sites_of(prefix)[:1] if os.path.exists(prefix / "pyvenv.cfg") else []
    venv = list(map(str, sites))
    with contextlib.suppress(children.Inexpressible):
        os.environ.update(restart.variables_for(Roots([*entries, *venv]), "run", *venv))


def _become(program: str, command: list[str]) -> NoReturn:
    if sys.platform == "win32":
        import subprocess

        # Windows has no exec. The console sends Ctrl-C to the child too, so this only waits.
        for number in (signal.SIGINT, signal.SIGBREAK):
            signal.signal(number, lambda *_: None)
        status = subprocess.call([program, *command[1:]], close_fds=False)
        sys.exit(status - (1 << 32) if status >> 31 else status)  # Python wants it signed.
    # Undo what our own interpreter did to itself, since both outlast an exec: it ignores these two
    # signals, and in the C locale it sets LC_CTYPE.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    environment = {name: value for name, value in os.environ.items() if name != "LC_CTYPE"}
    if (locale := children.starting_environment().get("LC_CTYPE")) is not None:
        environment["LC_CTYPE"] = locale
    os.execve(program, command, environment)


def shell_exports(install: inputs.Install, settings: Settings) -> str:
    """A line for `eval`, or for a batch file, that keeps whatever the variable holds by then."""
    found = _folders(install, settings)
    if not found:
        return ""
    children.require_library_path_can_hold(found)
    if sys.platform == "win32":
        return f'set "PATH={";".join(found).replace("%", "%%")};%PATH%"\n'
    rest = '"${LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}"'
    return f"export LD_LIBRARY_PATH={shlex.quote(':'.join(found))}{rest}\n"


def toolkit_folder(install: inputs.Install) -> str:
    from torchld.toolkit import home, parts

    if sys.platform != "linux":
        raise InputError("a toolkit can be made from wheels only on Linux")
    if (toolkit := parts.find(roots := install.all_roots())) is None:
        raise InputError(str(parts.absence(roots)))
    for problem in parts.problems(toolkit, roots):
        switches.tell(str(problem))
    try:
        return home.of(toolkit, roots)
    except OSError as error:
        raise InputError(f"the toolkit cannot be made: {error}") from error


def _folders(install: inputs.Install, settings: Settings) -> list[str]:
    allowed = dll_folders.of_host(settings.dll_folders) if os.name == "nt" else []
    return [*process.library_folders(install.all_roots(), settings.policy()), *allowed]
