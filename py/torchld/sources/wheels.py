"""Installs wheels into a scratch folder, one import root each."""

from __future__ import annotations

import io
import itertools
import os
import re
import sys
import zipfile
import zlib
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath, PureWindowsPath

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from torchld.errors import InputError
from torchld.runtime import disk
from torchld.sources import limits, pex_layout
from torchld.sources.hashing import hash_file
from torchld.sources.pex_layout import PexLayout
from torchld.sources.unpacker import Unpacker

_BAR_WIDTH = 30
# A wheel may name `site-packages` by its place in a prefix. Installers then put the files there.
_DATA_IN_SITE = re.compile(r"data/(?:lib/python3\.\d+t?|Lib)/site-packages/(.+)")
_ZIP_ERRORS = (zipfile.BadZipFile, zipfile.LargeZipFile, zlib.error)


class _BoundedReader(io.BufferedReader):
    """A file that refuses a huge read, and so a zip with a huge listing.

    `zipfile` reads an archive's listing in one piece, and builds an object for each entry.
    """

    def read(self, size: int | None = -1) -> bytes:
        if size and size > limits.ZIP_LISTING_BYTES:
            raise zipfile.LargeZipFile(f"its listing is over {limits.ZIP_LISTING_BYTES >> 20} MiB")
        return super().read(size)


@contextmanager
def open_zip(path: Path, kind: str) -> Iterator[zipfile.ZipFile]:
    """Open a zip, and turn any error from reading it into an `InputError` that names the file.

    `kind` is what the message calls the file, such as "wheel".
    """
    try:
        if path.exists() and not path.is_file():
            raise zipfile.BadZipFile("it is not a regular file")
        with _BoundedReader(io.FileIO(path)) as file, zipfile.ZipFile(file) as archive:
            _check_limits(archive.infolist(), path.stat().st_size)
            yield archive
    except InputError:
        raise
    except (*_ZIP_ERRORS, EOFError, RuntimeError, ValueError, OverflowError) as error:
        raise InputError(f"{path}: not a readable {kind} ({error})") from error
    except OSError as error:
        raise InputError(f"{path}: cannot unpack it ({error.strerror or error})") from error


def _check_limits(members: Sequence[zipfile.ZipInfo], packed_size: int) -> None:
    """Raise an error if a zip of `packed_size` bytes would be too costly to unpack."""
    size = sum(member.file_size for member in members)
    if size > limits.ZIP_BYTES or size > max(limits.RATIO_APPLIES_FROM, limits.RATIO * packed_size):
        raise zipfile.LargeZipFile(f"it would unpack to {size >> 20} MiB, from {packed_size >> 20}")
    for member in members:
        # Published wheels use no other method, and `zipfile` would unpack those without a limit.
        if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise zipfile.BadZipFile(f"{member.filename} is neither stored nor deflated")
        if member.filename.count("/") > limits.DEPTH:
            raise zipfile.LargeZipFile(f"a member is over {limits.DEPTH} folders deep")


class Installer:
    """Unpacks each wheel into a new import root below a scratch folder."""

    def __init__(
        self,
        scratch: Path,
        progress: Progress | None,
        *,
        keeps_all: bool,
        known: dict[Hashable, str] | None = None,
    ) -> None:
        """Prepare to unpack wheels below `scratch`.

        With `keeps_all`, every file is kept unchanged. Without it, only what a static check reads
        is kept, so that gigabytes of wheels take little room.

        `known` has the import roots of the wheel files that are already unpacked, and gets the new
        ones. Installers that are given the same dict unpack each wheel only once between them.
        """
        self.scratch = scratch
        self._progress = progress
        self._keeps_all = keeps_all
        self._known = known
        self._numbers = itertools.count()
        self._unpacker = Unpacker(lambda name: keeps_all)
        self.origins: dict[str, str] = {}  # What each new folder was unpacked from.

    def unpack_wheel(self, path: Path) -> str:
        """Unpack a wheel file, and return its import root."""
        with open_zip(path, "wheel") as archive:
            if self._known is None:
                return self.unpack_wheel_folder(path, archive, "")
            key = (_sha256(path), self._keeps_all)
            if key not in self._known:
                self._known[key] = self.unpack_wheel_folder(path, archive, "")
        root = self._known[key]
        self._record_origin(root, path)
        return root

    def unpack_wheel_folder(self, path: Path, archive: zipfile.ZipFile, folder: str) -> str:
        """Unpack a wheel that is a folder in an archive, and return its import root."""
        members = {
            member.filename.removeprefix(folder): member
            for member in archive.infolist()
            if member.filename.startswith(folder)
        }
        if not any(name.endswith(".dist-info/METADATA") for name in members):
            raise InputError(f"{path / folder}: not a wheel (it has no .dist-info/METADATA)")
        root = self._unpack(path, archive, members)
        self._record_origin(root, path / folder)
        return root

    def unpack_own_code(self, path: Path, archive: zipfile.ZipFile) -> str:
        """Unpack all of a PEX that is not in a hidden folder, and return its import root."""
        members = {
            member.filename: member
            for member in archive.infolist()
            if not member.filename.startswith(".")
        }
        return self._unpack(path, archive, members)

    def new_root(self, origin: Path) -> Path:
        """Create an empty import root for the wheel at `origin`."""
        root = self.scratch / f"{next(self._numbers)}-{origin.name}" / "site-packages"
        root.mkdir(parents=True)
        self._record_origin(str(root), origin)
        return root

    def _record_origin(self, root: str, origin: Path) -> None:
        """Record the origin of an import root, and of its parent, which has the wheel's data."""
        self.origins[root] = str(origin)
        self.origins[os.path.dirname(root)] = str(origin)

    def _unpack(
        self, origin: Path, archive: zipfile.ZipFile, members: Mapping[str, zipfile.ZipInfo]
    ) -> str:
        """Unpack members, given by their names within the wheel, and return the new import root."""
        root = self.new_root(origin)
        layout_text = b""
        if pex_layout.FILE in members:
            layout_text = archive.open(members[pex_layout.FILE]).read(disk.MAX_TEXT_BYTES)
        layout = PexLayout.parse(origin, layout_text)
        paths = {
            member: install_path(origin, name, root, layout)
            for name, member in members.items()
            if not member.is_dir()
        }
        folders: set[Path] = set()
        for parent in {path.parent for path in paths.values()}:
            folders.update((parent, *parent.parents))
        for member, path in paths.items():
            if path in folders:
                raise InputError(f"{origin}: cannot unpack it ({member.filename} is also a folder)")
            if self._progress:
                self._progress.advance(member.compress_size, origin.name)
            self._write_member(archive, member, path)
        update_record(origin, root, layout)
        return str(root)

    def _write_member(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path) -> None:
        name = member.filename
        size = member.file_size
        self._unpacker.count(name, size)
        if not self._unpacker.write(f"/{name}", size, lambda: archive.open(member), path):
            # Nothing was kept. Read the member anyway, so that its checksum is verified.
            with archive.open(member) as source:
                while source.read(1 << 20):
                    pass


def _sha256(path: Path) -> bytes:
    return hash_file(str(path), ["sha256"])["sha256"]


def reject_duplicate_projects(wheels: Sequence[Path]) -> None:
    """Raise `InputError` if two of the wheel files are releases of the same project."""
    seen: dict[str, Path] = {}
    for wheel in wheels:
        try:
            name = parse_wheel_filename(wheel.name.lower())[0]
        except InvalidWheelFilename:
            continue
        if seen.setdefault(name, wheel) != wheel:
            raise InputError(f"{seen[name]} and {wheel} are both {name}; name just one of them")


def install_path(wheel: Path, name: str, root: Path, layout: PexLayout) -> Path:
    """Return where a wheel's member is installed, given the wheel's import root.

    Files that belong outside `site-packages` go to folders beside the root, such as `data` and
    `scripts`. Raise `InputError` if the member's name leads out of the wheel.
    """
    parts = PurePosixPath(name).parts
    on_windows = PureWindowsPath(name)
    if (
        not parts
        or on_windows.anchor
        or ".." in on_windows.parts
        or (os.name == "nt" and ":" in name)
    ):
        raise InputError(f"{wheel}: its member {name!r} lies outside the wheel")
    if len(parts) > 2 and parts[0].endswith(".data"):
        if in_site := _DATA_IN_SITE.fullmatch("/".join(parts[1:])):
            return root / in_site[1]
        base = root if parts[1] in ("purelib", "platlib") else root.parent / parts[1]
        return base.joinpath(*parts[2:])
    for entry in layout.extra_roots:
        if parts[: len(entry)] == entry and len(parts) > len(entry):
            return root.joinpath(*parts[len(entry) :])
    if parts[0] == layout.stash:
        below_stash = parts[2:] if parts[1:2] == ("data",) else parts[1:]
        return root.parent.joinpath("data", *below_stash)
    return root.joinpath(*parts)


def update_record(wheel: Path, root: Path, layout: PexLayout) -> None:
    """Rewrite RECORD so that it names the files that have moved by their new paths.

    Real installers do the same.
    """

    def moved(row: re.Match[str]) -> str:
        return Path(os.path.relpath(install_path(wheel, row[0], root, layout), root)).as_posix()

    pattern = re.compile(rf"(?m)^([^/,\n]+\.data|{re.escape(layout.stash)})/[^,\n]+")
    for record in root.glob("*.dist-info/RECORD"):
        text = disk.read_text_or_empty(str(record.parent), record.name)
        if pattern.search(text):
            record.unlink()  # It may be a link.
            record.write_text(pattern.sub(moved, text), "utf-8")


class Progress:
    """A progress bar on stderr. It shows nothing unless stderr is a terminal."""

    def __init__(self, total: int) -> None:
        self._total = max(total, 1)
        self._done = 0
        self._shown = ""
        self._is_terminal = sys.stderr.isatty()

    def advance(self, size: int, name: str) -> None:
        """Show that work on `name` is going on, and count `size` more bytes as done."""
        self.show(min(self._done / self._total, 1), ascii(name)[1:-1][:40])
        self._done += size

    def show(self, share: float, label: str) -> None:
        """Draw the bar, filled to a share between 0 and 1."""
        if self._is_terminal:
            bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
            self._show(f"[{bar}] {share:4.0%} {label}")

    def clear(self) -> None:
        """Erase the bar."""
        self._show("")

    def _show(self, line: str) -> None:
        if line != self._shown:
            print(f"\r{line.ljust(len(self._shown))}\r", end="", file=sys.stderr, flush=True)
            self._shown = line
