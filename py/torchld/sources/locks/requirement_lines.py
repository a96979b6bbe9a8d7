"""Splits a requirements file into lines and options as pip does, and follows `-r` and `-c`."""

from __future__ import annotations

import argparse
import base64
import os
import re
import shlex
from collections.abc import Iterator
from http.client import HTTPException
from pathlib import Path
from textwrap import shorten
from typing import NamedTuple, NoReturn
from urllib.parse import unquote, urljoin, urlsplit
from urllib.request import Request, url2pathname, urlopen

from torchld.errors import InputError
from torchld.formats import text_files
from torchld.sources import overrides
from torchld.sources.install import Override
from torchld.sources.locks import indexes, secrets
from torchld.sources.locks.files import MAX_BYTES, read_text

# The options of pip that take a value. Each string lists all the names of one option.
_OPTIONS = (
    "--index-url -i --pypi-url",
    "--extra-index-url",
    "--find-links -f",
    "--trusted-host",
    "--requirement -r",
    "--constraint -c",
    "--editable -e",
    "--hash",
    "--no-binary",
    "--only-binary",
    # The rest are accepted and ignored, since they do not change which wheel a pin gets.
    "--use-feature",
    "--config-settings -C",
    "--global-option",
    "--all-releases",
    "--only-final",
)
_FLAGS = ("--no-index", "--pre", "--prefer-binary", "--require-hashes", "--no-require-hashes")
_MAX_ERROR_LENGTH = 300


class RequirementLine(NamedTuple):
    """One logical line of a requirements file: a requirement, some options, or both."""

    location: str  # As in "requirements.txt:12".
    folder: Path  # The line's relative paths start here.
    requirement: str  # The text before the options, with its variables expanded. It may be empty.
    options: argparse.Namespace  # For an option that takes a value, it has the list of values.
    is_constraint: bool  # The line is in a file that was included through `-c`.
    text: str  # The whole line as it is written, with each `${NAME}` still in it.
    file_overrides: tuple[Override, ...]  # The projects that the line's file leaves out on purpose.


class _OptionParser(argparse.ArgumentParser):
    """Parses a line's options. Like pip, it accepts any unambiguous start of an option's name."""

    def __init__(self) -> None:
        super().__init__(add_help=False)
        for names in _OPTIONS:
            self.add_argument(*names.split(), action="append", default=[])
        for name in _FLAGS:
            self.add_argument(name, action="store_true")

    def error(self, message: str) -> NoReturn:
        raise ValueError(message)

    def parse(self, text: str) -> argparse.Namespace:
        """Return the options in a text. Raise `ValueError` for an unknown or malformed one."""
        options, unknown_words = self.parse_known_args(shlex.split(text))
        for word in unknown_words:
            if word.startswith("-"):
                raise ValueError(f"{word} is not an option of a requirements file")
        return options


def read_lines(name: str, folder: Path, text: str) -> list[RequirementLine]:
    """Return a file's lines. The lines of an included file follow the line that includes it."""
    return list(_read_file(_OptionParser(), name, folder, text, (), is_constraint=False))


def line_error(location: str, line_text: str, error: Exception) -> InputError:
    """Return the error to show for a line that cannot be read.

    If the line has variables, `error` is not shown, because it may quote their values.
    """
    if secrets.expand_variables(line_text) != line_text:
        reason = f"{line_text!r} is not valid once its variables are filled in"
    else:
        reason = str(error)
    first_line = secrets.redact(reason).splitlines()[0]
    return InputError(f"{location}: {shorten(first_line, _MAX_ERROR_LENGTH)}")


def _read_file(
    parser: _OptionParser,
    name: str,
    folder: Path,
    text: str,
    includers: tuple[str, ...],
    *,
    is_constraint: bool,
) -> Iterator[RequirementLine]:
    """Yield the lines of one file and its includes. `includers` are the files that led to it."""
    real_name = name if "://" in name else os.path.realpath(name)
    if real_name in includers:
        raise InputError(f"{name}: it includes itself")
    file_overrides = () if is_constraint else tuple(overrides.from_requirements(text))
    for number, line_text in _join_continued_lines(text):
        location = f"{secrets.redact(name)}:{number}"
        # The options start at the first word that begins with a dash.
        expanded = secrets.expand_variables(line_text)
        requirement, *option_text = re.split(r"(?:^|\s)(?=-)", expanded, maxsplit=1)
        try:
            options = parser.parse("".join(option_text))
        except ValueError as error:
            raise line_error(location, line_text, error) from None
        yield RequirementLine(
            location, folder, requirement.strip(), options, is_constraint, line_text, file_overrides
        )
        for path in (*options.requirement, *options.constraint):
            yield from _read_file(
                parser,
                *_open_included_file(name, folder, path),
                (*includers, real_name),
                is_constraint=is_constraint or path in options.constraint,
            )


def _join_continued_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yield the number and the text of each logical line that is not blank.

    Comments are removed, and a line that ends in a backslash is joined with the next one.
    """
    joined = ""
    first_number = 0
    for number, line in enumerate([*text.split("\n"), ""], 1):
        line = re.sub(r"(^|\s)#.*", "", line).rstrip()
        if not joined:
            first_number = number
        joined += line.removesuffix("\\")
        if not line.endswith("\\"):
            if joined.strip():
                yield first_number, joined.strip()
            joined = ""


def _open_included_file(includer: str, folder: Path, path: str) -> tuple[str, Path, str]:
    """Return the name, the folder and the text of a file that `-r` or `-c` names."""
    if "://" in includer:
        path = urljoin(includer, path)
    if path.startswith(("http://", "https://")):
        return path, folder, _download_text(path)
    if path.startswith("file:"):
        path = url2pathname(urlsplit(path).path)
    file = folder / path
    return str(file), file.parent, read_text(file)


def _download_text(url: str) -> str:
    """Download an included file. Only the login in its own URL is sent, and not on a redirect."""
    indexes.validate_url(url, "the URL of an included file")
    login = urlsplit(url).netloc.rpartition("@")[0]
    request = Request(url.replace(f"//{login}@", "//", 1))
    if login:
        encoded = base64.b64encode(unquote(login).encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {encoded}")
    try:
        with urlopen(request, timeout=60) as response:
            content = response.read(MAX_BYTES + 1)
    except (OSError, HTTPException) as error:
        # The text of an HTTPException may quote a part of the URL.
        reason = error if isinstance(error, OSError) else type(error).__name__
        raise InputError(f"{url}: cannot fetch it ({reason})") from error
    if len(content) > MAX_BYTES:
        raise InputError(f"{url}: it is larger than {MAX_BYTES >> 20} MiB")
    return text_files.decode(content)
