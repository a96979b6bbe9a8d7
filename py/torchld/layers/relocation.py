"""Replaces this machine's paths of a venv and its interpreter with their paths in the image."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from torchld.errors import InputError
from torchld.layers.entries import Entry, Part
from torchld.runtime.formats import elf
from torchld.runtime.formats.file import Header, Unloadable, parse
from torchld.runtime.formats.names import is_so_name

# A path must not be the end of a longer one. It may follow a compiler's option, as in `-L/opt`.
# Python's build also puts a dot before its prefix, but `./venv` is no mention of `/venv`.
_BEFORE_A_PATH = rb"(?:(?<![\w.-])|(?<=-[A-Z])|(?<='\.)(?=/[^/']+/[^/']+/))"
_AFTER_A_PATH = rb"(?![\w.+~\x80-\xff-])"
# Installers write this instead of a plain `#!` line if the path is long or has a space in it.
_TRAMPOLINE = re.compile(rb"""#!/bin/sh\n'''exec' (.*) "\$0" "\$@"\n' '''\n""")
_FIRST_LINE = re.compile(rb"#! *(/.*/bin/python[\d.t]*)( .*)?\n")
_BESIDE_THE_SCRIPT = re.compile(rb"""^"\$\(dirname -- .*\)"/""")  # From `uv venv --relocatable`.
_OF_THE_SYSTEM = ("/bin/", "/usr/bin/", "/usr/local/bin/")


class Move(NamedTuple):
    """A folder of this machine, and where it lies in the image."""

    old: str
    new: str
    is_conda: bool = False


def spellings(folder: str, lines: Iterable[str]) -> list[str]:
    """Return the folder's real path, and every other path in the lines that leads to the folder.

    Tools write a path as they were given it, which may be through a link such as `/home`.
    """
    found = {folder, os.path.realpath(folder)}
    for line in set(lines):
        starts = [each.start() for each in re.finditer(r"(?<![\w./-])/", line)]
        ends = [each.start() for each in re.finditer(r"(?<=[^/])([/:'\"]|$)", line)]
        for path in (line[start:end] for start in starts for end in ends if start < end):
            with suppress(OSError, ValueError):
                if os.path.samefile(path, folder):
                    found.add(path)
    return sorted(found)


def in_text(text: bytes, moves: Sequence[Move]) -> bytes:
    """Return the text with each old path replaced."""
    new = {os.fsencode(each.old): os.fsencode(each.new) for each in moves}
    if not any(old in text for old in new):
        return text
    return _pattern(new).sub(lambda match: new[match[0]], text)


def in_script(text: bytes, venv: str, place: str, moves: Sequence[Move]) -> bytes:
    """Return a script with each old path replaced, and a plain `#!` line for the venv's Python.

    That also repairs a script of a venv that was renamed. `place` is the venv's path in the image.
    """
    first_line, rest = _split_script(text, venv, place)
    return first_line + in_text(rest, moves)


def _split_script(text: bytes, venv: str, place: str) -> tuple[bytes, bytes]:
    """Return a script's new `#!` line, and the rest. A script for another Python gets none."""
    if match := _TRAMPOLINE.match(text):
        command = os.fsdecode(match[1])
        if beside := _BESIDE_THE_SCRIPT.match(match[1]):
            command = shlex.quote(f"{venv}/bin/") + os.fsdecode(match[1][beside.end() :])
        try:
            python, *options = shlex.split(command)
        except ValueError:
            return b"", text
    elif match := _FIRST_LINE.match(text):
        python, options = os.fsdecode(match[1]), os.fsdecode(match[2] or b"").split()
    else:
        return b"", text
    folder, name = os.path.split(python)
    is_own = os.path.realpath(folder) == os.path.realpath(f"{venv}/bin")
    is_gone = not (python.startswith(_OF_THE_SYSTEM) or os.path.exists(python))
    if not (name.startswith("python") and (is_own or is_gone)):
        return b"", text
    name = name if os.path.lexists(f"{venv}/bin/{name}") else "python"
    return os.fsencode(" ".join([f"#!{place}/bin/{name}", *options]) + "\n"), text[match.end() :]


def in_layer(layer: Sequence[Entry], moves: Sequence[Move], scratch: str) -> Iterator[Entry]:
    """Yield the entries, with a changed copy in `scratch` for each file that has an old path.

    Any file of the interpreter or of a conda package may have one. Of a wheel's files, only a
    library that was built on this machine can, in its RPATH. So wheels are not searched in full.
    """
    for number, entry in enumerate(layer):
        if entry.source and (own := _moves_for(entry, moves)):
            old = Path(entry.source).read_bytes()
            new = _in_binary(old, own, entry.source) if b"\0" in old else in_text(old, own)
            if new != old:
                (copy := Path(scratch, f"0.{number}")).write_bytes(new)
                entry = entry._replace(source=str(copy), size=len(new))
        yield entry


def with_content(entry: Entry, content: bytes) -> Entry:
    """Return the entry of a file with this content instead of its source's."""
    return entry._replace(source="", content=content, size=len(content))


def header_of(file: str) -> Header | None:
    """Return the header of an ELF file, or None for any other file."""
    try:
        return parse(file, elf.read)
    except Unloadable:
        return None


def _moves_for(entry: Entry, moves: Sequence[Move]) -> Sequence[Move]:
    """Return the moves whose old paths a file may have. An interpreter knows nothing of a venv."""
    own = [each for each in moves if f"/{entry.name}".startswith(f"{each.new}/")]
    if entry.part is Part.PYTHON or any(each.is_conda for each in own):
        return own
    may_be_elf = entry.is_executable or is_so_name(entry.name.rpartition("/")[2])
    if not (moves and may_be_elf and (header := header_of(entry.source))):
        return ()
    paths = os.fsencode(":".join((*header.rpath, *header.runpath, *header.needed)))
    return moves if in_text(paths, moves) != paths else ()


def _in_binary(data: bytes, moves: Sequence[Move], file: str) -> bytes:
    """Return the data with each old path replaced by one of the same length.

    The padding is slashes, as in `/app/python/////lib`. A linker stores a string such as `lib` in
    the end of a longer one, so the rest of a path must stay where it is.
    """
    by_path = {os.fsencode(each.old): each for each in moves if os.fsencode(each.old) in data}

    def replace(match: re.Match[bytes]) -> bytes:
        old, move = match[0], by_path[match[0]]
        new, last = os.fsencode(move.new), os.path.basename(old)
        if not move.is_conda and data.startswith(b"\0", match.end()):
            # The folder's own name may be a string too, as `3.11.7` is Python's version. Python
            # needs this compiled-in prefix only if it finds no standard library beside itself.
            return (
                new.ljust(len(old) - len(last), b"\0") + last if len(new + last) < len(old) else old
            )
        if len(new) > len(old):
            raise InputError(
                f"{file}: it has the path {move.old} compiled in, and has no room for {move.new}."
                f" Install it again in a folder whose path has at least {len(new)} characters"
            )
        return new.ljust(len(old), b"/")

    return _pattern(by_path).sub(replace, data) if by_path else data


def _pattern(paths: Iterable[bytes]) -> re.Pattern[bytes]:
    """Return a pattern for the paths. The longest wins, since a venv may lie in a conda prefix."""
    either = b"|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return re.compile(b"(?=/)%s(?:%s)%s" % (_BEFORE_A_PATH, either, _AFTER_A_PATH))
