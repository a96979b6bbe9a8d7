"""Defines the subcommands of `torchld` with their options, and parses the command line."""

from __future__ import annotations

from argparse import REMAINDER, ArgumentParser, Namespace

from torchld import __version__
from torchld.front_ends import check_options
from torchld.runtime.model.settings import STRATEGIES

_PATH_HELP = (
    "an import root, a venv or conda prefix, a .whl, a folder of wheels, a PEX, a runfiles"
    " tree, a program's .tar, .zip or .pyz, a shared library, a lock, or your own .py file"
    " (default: the sys.path of --python, or the environment in --image)"
)


def parse(arguments: list[str]) -> Namespace:
    """Parse the command line. The result also has `subcommand`, and the original `arguments`."""
    parser = ArgumentParser(
        prog="torchld",
        description="Launch a program with its locked native libraries, or check that they load.",
    )
    parser.add_argument("--version", action="version", version=f"torchld {__version__}")
    parser.set_defaults(arguments=arguments)
    subparsers = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    # Defining all the subcommands takes several milliseconds, so do that only if none is named.
    named = [name for name in arguments[:1] if name in _SUBCOMMANDS]
    for name in named or _SUBCOMMANDS:
        summary, add_arguments = _SUBCOMMANDS[name]
        sub = subparsers.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        sub.add_argument(
            "--settings", metavar="FILE", help="default: the nearest torchld.toml or pyproject.toml"
        )
        add_arguments(sub)

    # argparse accepts the PATHs only if they are adjacent, but people put options between them.
    options, rest = parser.parse_known_args(arguments)
    has_unknown_option = any(word.startswith("-") and word != "-" for word in rest)
    if rest and ("paths" not in options or has_unknown_option):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.paths += rest
    return options


def _add_strategy(parser: ArgumentParser) -> None:
    parser.add_argument("--strategy", choices=STRATEGIES, help="default: preload")


def _add_paths(parser: ArgumentParser, help_text: str = _PATH_HELP) -> None:
    parser.add_argument("paths", nargs="*", metavar="PATH", help=help_text)


def _define_run(parser: ArgumentParser) -> None:
    parser.usage = "torchld run [options] -- PYTHON [ARGS ...]"
    parser.add_argument(
        "--path", action="append", default=[], help="an import root or venv to add; repeatable"
    )
    parser.add_argument(
        "--watch", action="store_true", help="run again after each edit, with the wheels imported"
    )
    parser.add_argument("command", nargs=REMAINDER, help="Python, or a command that starts it")
    _add_strategy(parser)


def _define_env_or_toolkit(parser: ArgumentParser) -> None:
    _add_paths(parser)
    parser.add_argument("--python", metavar="EXE", help="an interpreter")


def _define_check(parser: ArgumentParser) -> None:
    _add_strategy(parser)
    _add_paths(parser)
    check_options.add_check_options(parser, ("text", "json"))


def _define_fix(parser: ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FILE", help="write the fixed lock as requirements")
    parser.add_argument(
        "--tries", type=int, default=12, help="the most sets of releases to check (default: 12)"
    )
    _define_check(parser)


def _define_layers(parser: ArgumentParser) -> None:
    parser.add_argument("--output", metavar="FOLDER", required=True, help="where the tars go")
    parser.add_argument(
        "--exclude",
        action="append",
        default=[],
        metavar="WHEEL_OR_GLOB",
        help="a wheel or files to leave out, such as triton or '*.a'; repeatable",
    )
    _add_strategy(parser)
    _add_paths(parser, "a venv or a built Bazel program")
    check_options.add_check_options(parser, ("text", "json"))


def _define_diff(parser: ArgumentParser) -> None:
    parser.add_argument("old", metavar="OLD", help="any one PATH that `check` takes")
    parser.add_argument("new", metavar="NEW", help="the same, or one of another kind")
    _add_strategy(parser)
    check_options.add_check_options(parser, ("text", "markdown", "json"))


def _define_why(parser: ArgumentParser) -> None:
    parser.add_argument(
        "question",
        metavar="NAME_OR_MESSAGE",
        help="such as cudnn, libcudnn.so.9, ncclCommResume or a whole traceback; - reads stdin",
    )
    _add_paths(parser)
    check_options.add_install_options(parser)


def _define_graph(parser: ArgumentParser) -> None:
    _add_paths(parser)
    check_options.add_install_options(parser)
    parser.add_argument("--format", choices=("dot", "mermaid"), default="dot")


# For each subcommand, its summary and the function that adds its arguments.
_SUBCOMMANDS = {
    "run": ("run a command with the locked libraries", _define_run),
    "env": (
        "print LD_LIBRARY_PATH, or on Windows PATH, for the locked libraries",
        _define_env_or_toolkit,
    ),
    "toolkit": ("print a CUDA_HOME that is made of the locked wheels", _define_env_or_toolkit),
    "check": ("check, with no GPU, that every required library will load", _define_check),
    "fix": ("find the smallest change of a lock's pins that passes the check", _define_fix),
    "layers": ("pack a venv or a Bazel program as an image's layers", _define_layers),
    "diff": ("show what a new lock, venv or program changes for its hosts", _define_diff),
    "why": ("explain a library, a symbol, or an error message", _define_why),
    "graph": ("draw the distributions and their libraries", _define_graph),
}
