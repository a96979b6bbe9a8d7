"""The `torchld` command. Each subcommand imports only what it uses."""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from torchld import __version__, settings, sources
from torchld.errors import InputError, exit_status, refuse
from torchld.runtime.model.settings import STRATEGIES
from torchld.sources import interpreters

_PATH_HELP = (
    "an import root, a venv or conda prefix, a .whl, a folder of wheels, a PEX, a runfiles"
    " tree, a program's .tar, .zip or .pyz, a shared library, a pinned requirements.txt or a"
    " pylock.toml (default: the sys.path of --python, or the environment in --image)"
)
_PYTHON_HELP = "an interpreter, or a version such as 3.12 (default: the image's, or PATH's)"
_OVERRIDES = ("strategy", "platform", "strict", "image", "gpus", "driver")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parse(sys.argv[1:] if arguments is None else list(arguments))
    if options.action is not _run:
        sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
        _exit_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A shell needs a folder's exact bytes. A report must print in any locale.
        sys.stdout.reconfigure(
            errors="surrogateescape" if options.action in (_env, _toolkit) else "backslashreplace"
        )
    return exit_status(lambda: _act(options))


def _act(options: argparse.Namespace) -> int:
    try:
        if options.action is _run:
            _run(options)
        chosen = settings.load(options.settings).overridden(
            **{key: getattr(options, key, None) for key in _OVERRIDES}
        )
        status: int = options.action(options, chosen)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        return refuse(f"{error.filename or 'cannot go on'}: {error.strerror}")


def _exit_on_signals() -> None:
    """So that scratch folders are removed, and children are stopped, as they are on Ctrl-C."""
    import signal

    for number in filter(None, (signal.SIGTERM, getattr(signal, "SIGHUP", None))):
        if signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _run(options: argparse.Namespace) -> None:
    from torchld.front_ends import launch

    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise InputError(
            "nothing to run; write the command after --, as in: run -- python train.py"
        )
    launch.run(command, options.path, options.settings, options.strategy)


def _env(options: argparse.Namespace, chosen: settings.Settings) -> int:
    from torchld.front_ends import launch

    install = sources.resolve(options.paths, options.python)
    sys.stdout.write(launch.shell_exports(install, chosen.for_launcher()))
    return 0


def _toolkit(options: argparse.Namespace, chosen: settings.Settings) -> int:
    from torchld.front_ends import launch

    print(launch.toolkit_folder(sources.resolve(options.paths, options.python, deep=True)))
    return 0


def _check(options: argparse.Namespace, chosen: settings.Settings) -> int:
    from torchld.front_ends import checks
    from torchld.front_ends.request import Request
    from torchld.report import structured, text

    if options.timeout is not None and not 0 < options.timeout < 1e6:
        raise InputError(f"--timeout {options.timeout:g}: expected a number of seconds above 0")
    # A check makes millions of objects, and those in cycles live until the process ends.
    gc.disable()
    atexit.register(gc.freeze)
    seconds = (options.timeout or checks.LIVE_SECONDS) if options.live else None
    if options.host and not (options.gpus and options.driver):
        from torchld.targets import nvidia_smi

        gpus, driver = nvidia_smi.ask()
        chosen = chosen.overridden(gpus=options.gpus or gpus, driver=options.driver or driver)
    request = Request(
        options.paths,
        chosen,
        _python(options, chosen),
        options.launcher,
        seconds,
        on_this_host=options.host,
        strategy=options.strategy,
    )
    report = checks.check(request, use_cache=True)
    if options.format == "json":
        sys.stdout.write(structured.render(report))
    else:
        colour = text.wants_colour(sys.stdout)
        sys.stdout.write(text.render(report, colour=colour, verbose=options.verbose))
    return report.status


def _python(options: argparse.Namespace, chosen: settings.Settings) -> str | None:
    """For no PATH or for a lock, the user's shell decides, wherever torchld itself is installed."""
    from torchld.sources.locks import is_lock

    is_in_image = chosen.image and not options.host
    is_named = os.path.basename(sys.argv[0]) == "__main__.py"  # As in `python -m torchld`.
    has_own = options.paths and not any(map(is_lock, options.paths))
    if options.python or has_own or is_in_image or is_named:
        return options.python or None
    return interpreters.of_the_shell()


def _explain(options: argparse.Namespace, chosen: settings.Settings) -> int:
    from torchld.front_ends import checks
    from torchld.front_ends.request import Request

    request = Request(
        options.paths, chosen, _python(options, chosen), options.launcher, on_this_host=options.host
    )
    if options.subcommand == "why":
        sys.stdout.write(checks.why(request, options.library))
    else:
        sys.stdout.write(checks.drawing(request, options.format))
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="torchld",
        description="Launch a program with its locked native libraries, or check that they load.",
    )
    parser.add_argument("--version", action="version", version=f"torchld {__version__}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)

    def command(name: str, action: object, summary: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(action=action)
        sub.add_argument(
            "--settings", metavar="FILE", help="default: the nearest torchld.toml or pyproject.toml"
        )
        return sub

    run = command("run", _run, "run a command with the locked libraries")
    run.usage = "torchld run [options] -- PYTHON [ARGS ...]"
    run.add_argument(
        "--path", action="append", default=[], help="an import root or venv to add; repeatable"
    )
    run.add_argument(
        "command", nargs=argparse.REMAINDER, help="Python, or a command that starts it"
    )
    env = command(
        "env", _env, "print LD_LIBRARY_PATH, or on Windows PATH, for the locked libraries"
    )
    toolkit = command("toolkit", _toolkit, "print a CUDA_HOME that is made of the locked wheels")
    check = command("check", _check, "check, with no GPU, that every required library will load")
    why = command("why", _explain, "show who needs a library, and where it is looked for")
    why.add_argument("library", metavar="LIBRARY", help="such as libcudnn.so.9, or cudnn")
    graph = command("graph", _explain, "draw the distributions and their libraries")

    for sub in (run, check):
        sub.add_argument("--strategy", choices=STRATEGIES, help="default: preload")
    for sub in (env, toolkit, check, why, graph):
        sub.add_argument("paths", nargs="*", metavar="PATH", help=_PATH_HELP)
        sub.add_argument("--python", metavar="EXE", help=_PYTHON_HELP)
    for sub in (check, why, graph):
        where = sub.add_mutually_exclusive_group()
        where.add_argument(
            "--image",
            help="where it will run: an OCI layout, a `docker save` archive or a root folder",
        )
        where.add_argument("--host", action="store_true", help="it will run on this machine")
        sub.add_argument(
            "--no-launcher",
            dest="launcher",
            action="store_false",
            help="judge it as plain Python would load it, in the image or else on this host",
        )
        sub.add_argument(
            "--platform", metavar="TAG", help="such as win_amd64 (default: the wheels' highest tag)"
        )
    check.add_argument(
        "--gpu",
        dest="gpus",
        action="append",
        metavar="GPU",
        help="a GPU that it must run on, such as H100 or sm_90; repeatable",
    )
    check.add_argument("--driver", metavar="VERSION", help="the oldest NVIDIA driver that you have")
    check.add_argument(
        "--live", action="store_true", help="also load each file, in a child process"
    )
    check.add_argument(
        "--timeout", type=float, metavar="SECONDS", help="how long each live load may take"
    )
    check.add_argument("--strict", action="store_true", default=None, help="make warnings errors")
    check.add_argument("--verbose", "-v", action="store_true", help="show notes too")
    check.add_argument("--format", choices=("text", "json"), default="text")
    graph.add_argument("--format", choices=("dot", "mermaid"), default="dot")

    # argparse takes PATHs only in one run; people put options between them.
    options, rest = parser.parse_known_args(arguments)
    if rest and (options.subcommand == "run" or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.paths += rest
    return options
