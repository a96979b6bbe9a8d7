"""Runs the subcommands of `torchld`.

Each subcommand imports only the modules that it uses, so that it starts quickly.
"""

from __future__ import annotations

import argparse
import atexit
import gc
import io
import os
import sys
from collections.abc import Callable, Sequence

from torchld import settings as settings_files
from torchld import sources
from torchld.errors import InputError, report_error, run_main
from torchld.formats import text_files
from torchld.front_ends import check_options, command_line
from torchld.settings import Settings

TYPE_CHECKING = False
if TYPE_CHECKING:
    from torchld.report.report import Report

# Each of these options overrides the setting of the same name.
_SETTING_OPTIONS = ("strategy", "strict", "image", "gpus", "driver")


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command with these arguments, or else with `sys.argv`. Return the exit status."""
    options = command_line.parse(sys.argv[1:] if arguments is None else list(arguments))
    if options.subcommand != "run":  # The program of `run` must inherit our streams and signals.
        sys.stdout = sys.stdout or open(os.devnull, "w")  # noqa: SIM115
        _exit_on_signals()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # `env` and `toolkit` print paths for a shell, which needs their exact bytes. The other
        # subcommands print reports, which must be printable in any locale.
        prints_paths = options.subcommand in ("env", "toolkit")
        sys.stdout.reconfigure(errors="surrogateescape" if prints_paths else "backslashreplace")
    return run_main(lambda: _dispatch(options))


def _dispatch(options: argparse.Namespace) -> int:
    """Load the settings, call the subcommand's handler, and return its exit status."""
    try:
        if options.subcommand == "run":
            _run(options)
        settings = settings_files.load(options.settings).with_overrides(
            **{name: getattr(options, name, None) for name in _SETTING_OPTIONS}
        )
        status = _HANDLERS[options.subcommand](options, settings)
        sys.stdout.flush()
        return status
    except BrokenPipeError:
        # Python flushes stdout as it exits, and that must not fail a second time.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141  # The status of a process that SIGPIPE has killed.
    except OSError as error:
        return report_error(f"{error.filename or 'cannot go on'}: {error.strerror}")


def _exit_on_signals() -> None:
    """Turn SIGTERM and SIGHUP into `SystemExit`, unless they are ignored or already handled.

    Scratch folders are then removed and child processes are stopped, as they are on Ctrl-C.
    """
    import signal

    for number in (signal.SIGTERM, getattr(signal, "SIGHUP", None)):  # Windows has no SIGHUP.
        if number and signal.getsignal(number) == signal.SIG_DFL:
            signal.signal(number, lambda received, _: sys.exit(128 + received))


def _disable_garbage_collection() -> None:
    """Switch off the collector of reference cycles, also for the interpreter's shutdown.

    A check makes millions of objects, and those in cycles are in use until the process ends. The
    collector would spend its time on them and free nothing.
    """
    gc.disable()
    atexit.register(gc.freeze)


def _print_report(report: Report, options: argparse.Namespace, hint: str = "") -> int:
    """Print a report in the format that the user asked for, and return its exit status."""
    from torchld.report import structured, text

    if options.format == "json":
        sys.stdout.write(structured.render(report))
    else:
        colour = text.wants_colour(sys.stdout)
        sys.stdout.write(text.render(report, colour=colour, verbose=options.verbose, hint=hint))
    return report.status


def _run(options: argparse.Namespace) -> None:
    """Handle `torchld run`. Unlike the other handlers, this one never returns."""
    from torchld.front_ends import launch

    command = options.command[1:] if options.command[:1] == ["--"] else options.command
    if not command:
        raise InputError(
            "nothing to run; write the command after --, as in: run -- python train.py"
        )
    start = launch.watch if options.watch else launch.run
    start(command, options.path, options.settings, options.strategy)


def _env(options: argparse.Namespace, settings: Settings) -> int:
    """Handle `torchld env`."""
    from torchld.front_ends import launch

    install = sources.resolve(options.paths, options.python)
    sys.stdout.write(launch.render_shell_export(install, settings.for_launcher()))
    return 0


def _toolkit(options: argparse.Namespace, settings: Settings) -> int:
    """Handle `torchld toolkit`."""
    from torchld.front_ends import launch

    print(launch.make_cuda_home(sources.resolve(options.paths, options.python, deep=True)))
    return 0


def _check(options: argparse.Namespace, settings: Settings) -> int:
    """Handle `torchld check`."""
    from torchld.checking import installs

    _disable_garbage_collection()
    requests = check_options.build_requests(options, settings)
    report = installs.check(requests, use_cache=True)
    hint = _suggest_fix_command(options.arguments) if requests[0].lock and not report.ok else ""
    return _print_report(report, options, hint)


def _suggest_fix_command(arguments: Sequence[str]) -> str:
    """Return the hint to run `torchld fix` with the arguments of a check that has failed."""
    import shlex

    return f"To find pins that pass, run: torchld fix {shlex.join(arguments[1:])}"


def _layers(options: argparse.Namespace, settings: Settings) -> int:
    """Handle `torchld layers`."""
    from torchld.layers import command

    _disable_garbage_collection()
    programs = options.paths
    # The check is of the tars and not of the program. `command.run` fills in their real names.
    options.paths = [options.output + "/*.tar"]
    request, *others = check_options.build_requests(options, settings)
    if len(programs) != 1 or others:
        raise InputError("name one built Bazel program or venv, for one Python and platform")
    summary, report = command.run(programs[0], options.output, options.exclude, request)
    stream = sys.stderr if options.format == "json" else sys.stdout
    stream.write(summary)
    return _print_report(report, options)


def _fix(options: argparse.Namespace, settings: Settings) -> int:
    """Handle `torchld fix`."""
    from torchld.fix import command

    if options.tries < 1:
        raise InputError(f"--tries {options.tries}: expected a number above 0")
    requests = check_options.build_requests(options, settings)
    as_json = options.format == "json"
    return command.run(requests, tries=options.tries, output_path=options.output, as_json=as_json)


def _diff(options: argparse.Namespace, settings: Settings) -> int:
    """Handle `torchld diff`."""
    from torchld.diff import command

    _disable_garbage_collection()
    old, new = check_options.build_diff_requests(options, settings)
    names = (options.old, options.new)
    return command.run(names, old, new, style=options.format, verbose=options.verbose)


def _explain(options: argparse.Namespace, settings: Settings) -> int:
    """Handle `torchld why` and `torchld graph`."""
    from torchld.checking import checks

    question = _read_question(options) if options.subcommand == "why" else ""
    request, *others = check_options.build_requests(options, settings)
    if others:
        raise InputError(
            f"{options.subcommand} shows one install. Choose it with one --python and --platform,"
            " and with --package, --extra or --group"
        )
    if options.subcommand == "why":
        sys.stdout.write(checks.explain_cause(request, question))
    else:
        sys.stdout.write(checks.draw_graph(request, options.format))
    return 0


def _read_question(options: argparse.Namespace) -> str:
    """Return what `why` is asked about. A lone "-" stands for a message on stdin."""
    question: str = options.question
    if question == "-":
        if "-" in options.paths:
            raise InputError("stdin can hold the message or the lock, but not both")
        data = sys.stdin.buffer.read() if sys.stdin else b""
        question = text_files.decode(data)
    if not question.strip():
        raise InputError("name a library or a symbol, or paste an error message")
    return question


_HANDLERS: dict[str, Callable[[argparse.Namespace, Settings], int]] = {
    "env": _env,
    "toolkit": _toolkit,
    "check": _check,
    "fix": _fix,
    "layers": _layers,
    "diff": _diff,
    "why": _explain,
    "graph": _explain,
}
