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
from torchld.formats import scripts
from torchld.layers.entries import Entry, LayerKind
from torchld.runtime.formats import elf
from torchld.runtime.formats.file import Header, Unloadable, parse_binary
from torchld.runtime.formats.names import is_so_name

# A match must not be the end of a longer path, so `./venv` is no mention of `/venv`. There are two
# exceptions. A path may follow a compiler's option, as in `-L/opt`. A path of several parts may
# follow a quote and a dot, since Python's build writes its prefix in that way too.
_BEFORE_A_PATH = rb"(?:(?<![\w.-])|(?<=-[A-Z])|(?<='\.)(?=/[^/']+/[^/']+/))"
_AFTER_A_PATH = rb"(?![\w.+~\x80-\xff-])"
# The path of a Python in a `#!` line, which may contain spaces, and that Python's options.
_PYTHON_AND_OPTIONS = re.compile(r" *(/.*/bin/python[\d.t]*)( .*)?", re.ASCII)
# A trampoline is a shell command that starts a script's Python. See `scripts.Shebang`.
_TRAMPOLINE_END = b"\n' '''\n"
# With `uv venv --relocatable`, a trampoline looks for Python in the script's own folder.
_SCRIPT_FOLDER = re.compile(r'"\$\(dirname -- .*\)"/')
_SYSTEM_BIN_FOLDERS = ("/bin/", "/usr/bin/", "/usr/local/bin/")


class PathMapping(NamedTuple):
    """Maps the path of a folder on this machine to the folder's path in the image."""

    old: str
    new: str
    is_conda: bool = False  # The folder is a conda prefix, in which any file may have the old path.


def find_spellings(folder: str, lines: Iterable[str]) -> list[str]:
    """Return the folder's real path, and every other path in the lines that leads to the folder.

    Tools write a path as they were given it, which may be through a link such as `/home`.
    """
    paths = {folder, os.path.realpath(folder)}
    for line in set(lines):
        starts = [match.start() for match in re.finditer(r"(?<![\w./-])/", line)]
        ends = [match.start() for match in re.finditer(r"(?<=[^/])([/:'\"]|$)", line)]
        candidates = (line[start:end] for start in starts for end in ends if start < end)
        for candidate in candidates:
            with suppress(OSError, ValueError):
                if os.path.samefile(candidate, folder):
                    paths.add(candidate)
    return sorted(paths)


def relocate_text(text: bytes, mappings: Sequence[PathMapping]) -> bytes:
    """Return the text with each old path replaced."""
    new_paths = {os.fsencode(mapping.old): os.fsencode(mapping.new) for mapping in mappings}
    if not any(old in text for old in new_paths):
        return text
    return _compile_pattern(new_paths).sub(lambda match: new_paths[match[0]], text)


def relocate_script(
    text: bytes, venv: str, venv_in_image: str, mappings: Sequence[PathMapping]
) -> bytes:
    """Return a script with each old path replaced, and a plain `#!` line for the venv's Python.

    That also repairs a script of a venv that was renamed, whose `#!` line leads nowhere.
    """
    if parsed := _parse_python_script(text, venv):
        (python, *options), body = parsed
        if _is_python_of_venv(python, venv):
            name = os.path.basename(python)
            if not os.path.lexists(f"{venv}/bin/{name}"):
                name = "python"
            first_line = " ".join([f"#!{venv_in_image}/bin/{name}", *options]) + "\n"
            return os.fsencode(first_line) + relocate_text(body, mappings)
    return relocate_text(text, mappings)


def _parse_python_script(text: bytes, venv: str) -> tuple[list[str], bytes] | None:
    """Split a script into the command that runs it, and the text after its `#!` line or trampoline.

    Return None if the script does not start in a way that an installer would write.
    """
    shebang = scripts.read_shebang(text)
    if not shebang:
        return None
    if shebang.trampoline and shebang.rest.startswith(_TRAMPOLINE_END):
        command = shebang.trampoline
        if script_folder := _SCRIPT_FOLDER.match(command):
            command = shlex.quote(f"{venv}/bin/") + command[script_folder.end() :]
        try:
            words = shlex.split(command)
        except ValueError:
            return None
        return (words, shebang.rest.removeprefix(_TRAMPOLINE_END)) if words else None
    match = _PYTHON_AND_OPTIONS.fullmatch(shebang.line)
    if match and shebang.rest.startswith(b"\n"):
        python, options = match.groups(default="")
        return [python, *options.split()], shebang.rest.removeprefix(b"\n")
    return None


def _is_python_of_venv(python: str, venv: str) -> bool:
    """Return whether a script's interpreter is the venv's Python, or was before a rename."""
    folder, name = os.path.split(python)
    is_in_venv = os.path.realpath(folder) == os.path.realpath(f"{venv}/bin")
    is_gone = not (python.startswith(_SYSTEM_BIN_FOLDERS) or os.path.exists(python))
    return name.startswith("python") and (is_in_venv or is_gone)


def relocate_layer(
    layer: Sequence[Entry], mappings: Sequence[PathMapping], scratch: str
) -> Iterator[Entry]:
    """Yield the entries, with a changed copy in `scratch` for each file that has an old path.

    Any file of the interpreter or of a conda package may have one. Of a wheel's files, only a
    library that was built on this machine can, in its RPATH. So wheels are not searched in full.
    """
    for number, entry in enumerate(layer):
        if entry.source and (applicable := _find_applicable_mappings(entry, mappings)):
            old = Path(entry.source).read_bytes()
            if b"\0" in old:
                new = _relocate_binary(old, applicable, entry.source)
            else:
                new = relocate_text(old, applicable)
            if new != old:
                # The prefix keeps it apart from the numbered bytecode files in `scratch`.
                copy = Path(scratch, f"0.{number}")
                copy.write_bytes(new)
                entry = entry._replace(source=str(copy), size=len(new))
        yield entry


def with_content(entry: Entry, content: bytes) -> Entry:
    """Return a copy of a file's entry that has this content instead of its source's."""
    return entry._replace(source="", content=content, size=len(content))


def read_elf_header(file: str) -> Header | None:
    """Return the header of an ELF file, or None for any other file."""
    try:
        return parse_binary(file, elf.read_header)
    except Unloadable:
        return None


def _find_applicable_mappings(
    entry: Entry, mappings: Sequence[PathMapping]
) -> Sequence[PathMapping]:
    """Return the mappings whose old paths may occur in a file.

    A file of the interpreter can name only the interpreter's own folder, and never the venv.
    """
    enclosing = [mapping for mapping in mappings if f"/{entry.name}".startswith(f"{mapping.new}/")]
    if entry.layer_kind is LayerKind.PYTHON or any(mapping.is_conda for mapping in enclosing):
        return enclosing
    may_be_elf = entry.is_executable or is_so_name(entry.name.rpartition("/")[2])
    if not (mappings and may_be_elf):
        return ()
    header = read_elf_header(entry.source)
    if not header:
        return ()
    paths = os.fsencode(":".join((*header.rpath, *header.runpath, *header.needed)))
    return mappings if relocate_text(paths, mappings) != paths else ()


def _relocate_binary(data: bytes, mappings: Sequence[PathMapping], file: str) -> bytes:
    """Return the data with each old path replaced by a path of the same length.

    The new path is padded with slashes, as in `/app/python/////lib`, so that the rest of the string
    stays where it is. That matters because a linker may reuse the end of one string, such as `lib`,
    as another string. Outside conda, a path that ends its string is padded with zero bytes instead,
    or stays as it is if there is no room.
    """
    by_old_path = {os.fsencode(mapping.old): mapping for mapping in mappings}
    old_paths = [old for old in by_old_path if old in data]
    if not old_paths:
        return data

    def replace(match: re.Match[bytes]) -> bytes:
        old = match[0]
        mapping = by_old_path[old]
        new = os.fsencode(mapping.new)
        if not mapping.is_conda and data.startswith(b"\0", match.end()):
            # The string ends with the folder's own name, which must stay where it is. The linker
            # may use it as another string, as when the folder `3.11.7` is also Python's version.
            folder_name = os.path.basename(old)
            if len(new) + len(folder_name) < len(old):
                return new.ljust(len(old) - len(folder_name), b"\0") + folder_name
            # There is no room, so the old path stays. Python needs this compiled-in prefix only if
            # it finds no standard library beside itself.
            return old
        if len(new) > len(old):
            raise InputError(
                f"{file}: it has the path {mapping.old} compiled in, and has no room for"
                f" {mapping.new}. Install it again in a folder whose path has at least {len(new)}"
                " characters"
            )
        return new.ljust(len(old), b"/")

    return _compile_pattern(old_paths).sub(replace, data)


def _compile_pattern(paths: Iterable[bytes]) -> re.Pattern[bytes]:
    """Return a pattern for the paths. The longest wins, since a venv may be in a conda prefix."""
    alternatives = b"|".join(map(re.escape, sorted(paths, key=len, reverse=True)))
    return re.compile(b"(?=/)%s(?:%s)%s" % (_BEFORE_A_PATH, alternatives, _AFTER_A_PATH))
