"""Reads the pins of a requirements file.

pip is not used for this, because it would evaluate the markers for this machine, and not for the
target environment.
"""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from torchld.sources.locks import indexes, secrets
from torchld.sources.locks.indexes import Indexes
from torchld.sources.locks.lock_file import LockFile, Restriction
from torchld.sources.locks.pins import InstallSelection, Pin, PinSet
from torchld.sources.locks.requirement_lines import RequirementLine, line_error, read_lines
from torchld.sources.locks.target_environment import (
    LockedFile,
    TargetEnvironment,
    extract_file_name,
)

# The start of a line that is just a path or a URL, with no `name @` before it.
_BARE_PATH_OR_URL = re.compile(r"[./\\]|[\w+]+:[/\\]|[^\s@;=]*(/|\.whl\b|\.tar\.gz\b|\.zip\b)")
_WHEEL_NAME = re.compile(r"(?P<project>[^/\\-]+)-[^/\\]*\.whl($|[#?\[])")


class RequirementsFile(LockFile):
    """A requirements file in which every line is pinned, with the files that it includes."""

    format_name = "requirements file"
    is_merged = False  # Bazel's locks have this format, and Bazel gives each wheel its own folder.

    def _parse(self) -> None:
        self._lines = read_lines(self.name, self.folder, self.text)
        self._index_options: list[tuple[str, ...]] = []
        for line in self._lines:
            if not line.requirement:
                self._index_options += _list_index_options(line)
        found = (override for line in self._lines for override in line.file_overrides)
        self.overrides = tuple(dict.fromkeys(found))
        self.restrictions = list(_list_constraints(self._lines))

    def _read_install(self, selection: InstallSelection, environment: TargetEnvironment) -> PinSet:
        pins = []
        constraint_pins: dict[str, Pin] = {}  # These can pin a line that has no version itself.
        constraints_first = sorted(self._lines, key=lambda line: not line.is_constraint)
        for line in constraints_first:
            try:
                pin = _parse_pin(line, environment)
                if pin is None:
                    continue
                if line.is_constraint:
                    if pin.version:
                        constraint_pins[pin.name] = pin
                elif pin.version or pin.source:
                    pins.append(pin)
                elif pin.name in constraint_pins:
                    pins.append(constraint_pins[pin.name])
                else:
                    raise _not_pinned_error(line)
            except (ValueError, LookupError, RecursionError) as error:
                raise line_error(line.location, line.text, error) from None
        is_built = _read_binary_options(self._lines)
        for position, pin in enumerate(pins):
            if is_built.get(pin.name, is_built.get(":all:")):
                pins[position] = pin._replace(needs_build=True)
        return PinSet(pins)

    def read_indexes(self) -> Indexes:
        return indexes.read_pip_indexes(self.folder, self._index_options)

    def list_paths(self) -> list[str]:
        return [self.name, *(line.location.rpartition(":")[0] for line in self._lines)]

    def text_with_includes(self) -> str:
        return "\n".join(line.text for line in self._lines)

    def rewrite(self, new_pins: Mapping[str, str], environment: TargetEnvironment) -> list[str]:
        """Return the lines of a copy of this file in which some projects have new pins.

        `new_pins` maps each changed project to `==VERSION --hash=...`, or to "" to remove it. The
        copy stands alone: included files are written into it, and local paths are made absolute.
        """
        result = []
        unwritten = dict(new_pins)
        installed = {pin.name for pin in self._read_install(InstallSelection(), environment).pins}
        for line in self._lines:
            pin = _parse_pin(line, environment)
            if line.options.requirement or line.options.constraint:
                continue  # The included file's own lines come next.
            if line.is_constraint and line.requirement and not (pin and pin.name in installed):
                continue  # In the copy, this constraint would become a requirement.
            if pin and pin.name in new_pins:
                if new_pin := unwritten.pop(pin.name, ""):
                    result.append(_replace_pin(line, new_pin))
            elif pin and os.path.exists(pin.source) and not line.options.editable:
                hash_options = (f"--hash={digest}" for digest in pin.allowed_hashes)
                result.append(" ".join([pin.source, *hash_options]))
            elif line.options.find_links and "://" not in secrets.expand_variables(line.text):
                result += map(shlex.join, _list_index_options(line))
            elif not pin or pin.version or pin.is_direct:
                result.append(" ".join(line.text.split()))
        result += (f"{project}{new_pin}" for project, new_pin in unwritten.items() if new_pin)
        return result


def _replace_pin(line: RequirementLine, new_pin: str) -> str:
    """Return a line with the version and hashes of `new_pin`. Its extras and its marker stay."""
    version, _, hash_options = new_pin.partition(" ")
    name_and_extras = re.split(r"[=<>!~;]", line.requirement)[0].strip()
    marker = line.requirement.partition(";")[2].strip()
    if marker:
        return f"{name_and_extras}{version} ; {marker} {hash_options}"
    return f"{name_and_extras}{version} {hash_options}"


def _read_binary_options(lines: list[RequirementLine]) -> dict[str, bool]:
    """Map each name in `--no-binary` or `--only-binary` to whether it is built from source.

    As in pip, `:all:` stands for every project that is not named later, and `:none:` cancels the
    earlier uses of the same option.
    """
    result: dict[str, bool] = {}
    for line in lines:
        if line.requirement:
            continue
        for values, is_built in ((line.options.no_binary, True), (line.options.only_binary, False)):
            for name in ",".join(values).split(","):
                if not name:
                    continue
                if name == ":all:":
                    result.clear()
                if name == ":none:":
                    result = {key: value for key, value in result.items() if value != is_built}
                result[canonicalize_name(name)] = is_built
    return result


def _list_constraints(lines: list[RequirementLine]) -> Iterator[Restriction]:
    """Yield the version constraints in the files that `-c` includes."""
    for line in lines:
        if not line.is_constraint:
            continue
        try:
            requirement = Requirement(line.requirement)
        except InvalidRequirement:
            continue
        if not requirement.url:
            yield Restriction("constraint", requirement)


def _list_index_options(line: RequirementLine) -> Iterator[tuple[str, ...]]:
    """Yield a line's options that say where packages come from, such as `("--index-url", URL)`."""
    if line.options.no_index:
        yield ("--no-index",)
    for url in line.options.index_url:
        yield "--index-url", url
    for url in line.options.extra_index_url:
        yield "--extra-index-url", url
    for source in line.options.find_links:
        yield "--find-links", _resolve_path(line.folder, source)
    for host in line.options.trusted_host:
        yield "--trusted-host", host


def _parse_pin(line: RequirementLine, environment: TargetEnvironment) -> Pin | None:
    """Return a line's pin, or None if the line has only options or its marker does not apply.

    If the line is not pinned, as in `numpy>=2`, the result has no version and no source.
    """
    if line.options.editable:
        source = line.options.editable[0]
        egg = re.search(r"[#&]egg=([\w.-]+)", source)
        name = canonicalize_name(egg[1]) if egg else ""
        return Pin(line.location, name, source=source, is_direct=True, needs_build=True)
    text = line.requirement
    if not text:
        return None
    hashes = tuple(digest.lower() for digest in line.options.hash)
    for digest in hashes:
        if not re.fullmatch(r"sha(256|384|512):[0-9a-f]+", digest):
            raise ValueError(f"{digest!r} is not a hash, such as sha256:...")
    pin = Pin(line.location, name="", allowed_hashes=hashes)
    # A URL may have a semicolon of its own, so there a marker starts only at "; ".
    before_marker, _, marker = text.partition("; " if "://" in text else ";")
    if _BARE_PATH_OR_URL.match(text):
        if not environment.marker_applies(marker.strip()):
            return None
        return _add_direct_source(pin, before_marker.strip(), line.folder, environment)
    try:
        requirement = Requirement(before_marker)
    except InvalidRequirement as error:
        raise ValueError(f"{text!r} is not a requirement") from error
    if not all(map(environment.marker_applies, (marker.strip(), requirement.marker))):
        return None
    pin = pin._replace(name=canonicalize_name(requirement.name))
    if requirement.url:
        return _add_direct_source(pin, requirement.url, line.folder, environment)
    for specifier in requirement.specifier:
        if specifier.operator in ("==", "===") and "*" not in specifier.version:
            return pin._replace(version=specifier.version)
    return pin


def _add_direct_source(pin: Pin, source: str, folder: Path, environment: TargetEnvironment) -> Pin:
    """Return the pin of a URL or a path. A wheel's file name also gives the name and version."""
    wheel_name = _WHEEL_NAME.search(source)
    source = _resolve_path(folder, re.sub(r"(?<=\.whl)\[.*\]$", "", source))  # Without `[extras]`.
    pin = pin._replace(source=source, is_direct=True)
    if not wheel_name:
        return pin._replace(needs_build=True)
    file_name = extract_file_name(source)
    name_parts = file_name.split("-")
    pin = pin._replace(
        name=pin.name or canonicalize_name(wheel_name["project"]),
        version=name_parts[1] if len(name_parts) > 1 else "",
    )
    return environment.choose_wheel(pin, [LockedFile(file_name, source)])


def _not_pinned_error(line: RequirementLine) -> ValueError:
    return ValueError(
        f"{line.requirement.partition(';')[0].strip()} is not pinned to one version. Check the lock"
        " that `pip-compile` or `uv pip compile` makes of this file"
    )


def _resolve_path(folder: Path, source: str) -> str:
    """Make a path absolute, trying the folder of the file that names it and then the current one.

    A URL, or a path that exists in neither folder, is returned as it is.
    """
    for candidate in (folder / source, source):
        path = os.path.abspath(candidate)
        if os.path.exists(path):
            return path
    return source
