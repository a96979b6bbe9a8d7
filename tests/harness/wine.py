"""Real Windows CPython, from conda-forge, under Debian's Wine."""

import atexit
import functools
import shutil
import subprocess
from pathlib import Path

from harness import commands, tools

_WINE, _SERVER = "/usr/lib/wine/wine64", "/usr/lib/wine/wineserver"


def windows_path(path):
    return "Z:" + str(path).replace("/", "\\")


@functools.cache
def python_home():
    home = tools.conda("windows-python", "40 MB", "python=3.11", platform="win-64")
    # On Linux the installer puts pip and its like here, where Wine would take them for `Lib`.
    shutil.rmtree(home / "lib", ignore_errors=True)
    return home


@functools.cache
def environment():
    # Without the preloader, Linux now and then puts a process's heap at an address that Windows
    # programs need, and Wine exits with 1 before the program starts.
    tools.system_packages(
        {_WINE: "wine64", f"{_WINE}-preloader": "wine64-preloader", "wine": "wine"}
    )
    variables = {
        "WINEPREFIX": tools.CACHE / "wine",
        "WINEARCH": "win64",
        "WINEDEBUG": "-all,err+virtual",  # Silent, unless it cannot lay out a process.
        # No downloads, menus or debugger, and the real C runtime.
        "WINEDLLOVERRIDES": "mscoree,mshtml=;winemenubuilder.exe,winedbg.exe=d;ucrtbase=n,b",
        "KMP_AFFINITY": "disabled",  # Intel's OpenMP asks Wine for more than it knows.
    }

    def build(folder):
        tools.say("Setting up Wine")
        folder.mkdir()
        for step in (["wineboot", "-i"], ["winecfg", "-v", "win10"]):
            commands.output(commands.run(_WINE, *step, env=variables))

    tools.cached("wine", build)
    # Kept running, or each command would start Wine's services, and wait for them to end.
    quiet = {"capture_output": False, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    commands.run(_SERVER, "-k", env=variables)
    commands.run(_SERVER, "-w", env=variables)
    commands.run(_SERVER, "-p", env=variables, **quiet)
    commands.run(_WINE, "wineboot", env=variables, **quiet)
    atexit.register(commands.run, _SERVER, "-k", env=variables)
    return variables


def run(*command, env=None, **options):
    """Each `Path` among the arguments is given as Windows names it."""
    words = [windows_path(word) if isinstance(word, Path) else word for word in command]
    # Wine's Python cannot start with a closed stdin, or one that is a file.
    return commands.run(_WINE, *words, env={**environment(), **(env or {})}, input="", **options)


def plain(roots, *arguments, env=None, **options):
    env = {"PYTHONPATH": ";".join(map(windows_path, roots)), **(env or {})}
    return run(python_home() / "python.exe", *arguments, env=env, **options)


def torchld(*arguments, **options):
    """The command itself, on Windows, with nothing of it on the import path of what it runs."""

    def install(folder):
        tools.run(tools.venv("pip"), "-m", "pip", "install", "--target", folder, "packaging")

    folders = [windows_path(tools.REPOSITORY / "py"), windows_path(tools.cached("pure", install))]
    main = f"import runpy, sys; sys.path += {folders}; runpy.run_module('torchld')"
    return plain([], "-c", main, *arguments, **options)


def launched(roots, *arguments, settings=(), **options):
    paths = [f"--path={windows_path(root)}" for root in roots]
    python = python_home() / "python.exe"
    return torchld("run", *settings, *paths, "--", python, *arguments, **options)
