"""Reads a command line for the Python that it starts, and for what would hide the launcher."""

from __future__ import annotations

import os
import re

from torchld.runtime.stdlib import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence

_SCRIPT_BYTES = 1 << 16
# They read the memory of a Python that they start, and lose track of it if it restarts.
_SAMPLERS = ("py-spy", "austin")
# How installers start a script whose interpreter has a path too long for the first line.
_TRAMPOLINE = r"""#!/bin/sh\n'''exec' ("[^"$]+"|'[^']+'|[^\s"']+) ("\$0" "\$@")"""
_LOSES_PYTHONPATH = (
    r"(?m)^(?!.*\$\{?PYTHONPATH)[^#\n]*?(?<![\w-])"
    r"(PYTHONPATH=|(unset|-u) +PYTHONPATH|env +(-i|--ignore-environment)\b)"
)


class Python(Record):
    executable: str
    isolation_flag: str | None  # -I, -E or -S: each keeps our `sitecustomize` from running.


def which(name: str) -> str | None:
    """Importing `shutil` takes as long as planning a start, so it is left to Windows."""
    if os.name == "nt":
        import shutil

        return shutil.which(name)
    paths = [name] if "/" in name else [os.path.join(each, name) for each in os.get_exec_path()]
    return next((x for x in paths if os.path.isfile(x) and os.access(x, os.X_OK)), None)


def python_of(program: str, arguments: Sequence[str]) -> Python | None:
    """The program itself, the interpreter that its first line names, or a sampler's subject."""
    if os.path.basename(program) in _SAMPLERS:
        at = next((n for n, word in enumerate(arguments) if _is_python(word)), None)
        return None if at is None else python_of(arguments[at], arguments[at + 1 :])
    words = [program, *arguments] if _is_python(program) else _interpreter_line(program)
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if word != "-S"]
    executable = which(words[0]) if words and _is_python(words[0]) else None
    return Python(executable, _isolation_flag(words[1:])) if executable else None


def loses_python_path(program: str, arguments: Sequence[str]) -> bool:
    """Whether a shell script or command line replaces PYTHONPATH, as far as its text shows."""
    is_shell = os.path.basename(program) in ("sh", "bash", "dash", "zsh")
    files = [word for word in arguments if os.path.isfile(word)][:1] if is_shell else []
    texts = [" ".join([os.path.basename(program), *arguments]), *map(_start_of, files)]
    texts += [text] if (text := _start_of(program)).startswith("#!") else []
    return any(re.search(_LOSES_PYTHONPATH, text) for text in texts)


def _is_python(path: str) -> bool:
    name = os.path.basename(path).lower().removesuffix(".exe")
    return re.fullmatch(r"(python|pypy)[\d.]*[a-z]?", name) is not None


def _interpreter_line(script: str) -> list[str]:
    text = _start_of(script)
    if match := re.match(_TRAMPOLINE, text):
        import shlex

        return shlex.split(match[1])
    return text[2:].partition("\n")[0].split() if text.startswith("#!") else []


def _start_of(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(_SCRIPT_BYTES)) if os.name != "nt" else ""
    except OSError:
        return ""


def _isolation_flag(arguments: Sequence[str]) -> str | None:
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
