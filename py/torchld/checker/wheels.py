"""Unpacks wheels into a scratch folder, one import root each."""

from __future__ import annotations

import itertools
import os
import shutil
import sys
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from torchld.checker import symbols
from torchld.errors import InputError
from torchld.runtime.roots import is_library_name

_WORTH_THINNING = 4 << 20
_BAR_WIDTH = 30


@contextmanager
def opened(path: Path, kind: str) -> Iterator[zipfile.ZipFile]:
    """An archive. Whatever goes wrong while it is read becomes an error that names it."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield archive
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
        raise InputError(f"{path}: not a readable {kind} ({error})") from error
    except OSError as error:
        raise InputError(f"{path}: cannot unpack it ({error.strerror})") from error


class Unpacker:
    """Unless `whole`, it keeps only what a static check reads, so that gigabytes take little room.

    Each method returns a new import root.
    """

    def __init__(self, scratch: Path, progress: Progress, *, whole: bool) -> None:
        self.scratch, self._progress, self._whole = scratch, progress, whole
        self._numbers = itertools.count()

    def wheel(self, path: Path) -> str:
        with opened(path, "wheel") as archive:
            return self.folder(path, archive, "")

    def folder(self, path: Path, archive: zipfile.ZipFile, folder: str) -> str:
        """A wheel that is stored below a folder of an archive."""
        members = {
            member.filename.removeprefix(folder): member
            for member in archive.infolist()
            if member.filename.startswith(folder)
        }
        if not any(name.endswith(".dist-info/METADATA") for name in members):
            raise InputError(f"{path / folder}: not a wheel (it has no .dist-info/METADATA)")
        return self._unpack(path / folder, archive, members)

    def own_code(self, path: Path, archive: zipfile.ZipFile) -> str:
        """All that is not in a hidden folder."""
        members = {each.filename: each for each in archive.infolist() if each.filename[:1] != "."}
        return self._unpack(path, archive, members)

    def _unpack(
        self, origin: Path, archive: zipfile.ZipFile, members: Mapping[str, zipfile.ZipInfo]
    ) -> str:
        root = self.scratch / f"{next(self._numbers)}-{origin.name}" / "site-packages"
        root.mkdir(parents=True)
        paths = {
            m: _destination(origin, name, root) for name, m in members.items() if not m.is_dir()
        }
        wanted = {member for member, path in paths.items() if self._whole or _is_read(path)}
        above_native = {folder for member in wanted for folder in paths[member].parents}
        for member, path in paths.items():
            self._progress.advance(member.compress_size, origin.name)
            if member in wanted:
                path.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target, 1 << 20)
                if not self._whole and member.file_size > _WORTH_THINNING:
                    _thin(path)
            elif path.suffix == ".py" and path.parent in above_native:
                # Modules beside a library tell the search that it is a package's private copy.
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()
        return str(root)


def reject_rivals(wheels: Sequence[Path]) -> None:
    seen: dict[str, Path] = {}
    for wheel in wheels:
        try:
            name = parse_wheel_filename(wheel.name.lower())[0]
        except InvalidWheelFilename:
            continue
        if seen.setdefault(name, wheel) != wheel:
            raise InputError(f"{seen[name]} and {wheel} are both {name}; name just one of them")


def _is_read(path: Path) -> bool:
    return is_library_name(path.name) or "." not in path.name


def _destination(wheel: Path, name: str, root: Path) -> Path:
    parts = PurePosixPath(name).parts
    if not parts or name.startswith("/") or ".." in parts:
        raise InputError(f"{wheel}: its member {name!r} lies outside the wheel")
    if len(parts) > 2 and parts[0].endswith(".data"):
        base = root if parts[1] in ("purelib", "platlib") else root.parent / parts[1]
        return base.joinpath(*parts[2:])
    if parts[0] == ".prefix":  # Where PEX pre-installs a wheel's data.
        return root.parent.joinpath("data", *parts[1:])
    return root.joinpath(*parts)


def _thin(path: Path) -> None:
    """Replace a library by a sparse file that keeps only its headers and symbol tables."""
    ranges = symbols.ranges_read(str(path))
    if not ranges:
        return
    with path.open("rb") as source:
        path.unlink()
        with path.open("wb") as target:
            target.truncate(os.fstat(source.fileno()).st_size)
            for start, size in ranges:
                source.seek(start)
                target.seek(start)
                target.write(source.read(size))


class Progress:
    """A bar on stderr, if that is a terminal."""

    def __init__(self, total: int) -> None:
        self._total, self._done, self._shown = max(total, 1), 0, ""
        self._is_terminal = sys.stderr.isatty()

    def advance(self, size: int, name: str) -> None:
        if self._is_terminal:
            share = min(self._done / self._total, 1)
            bar = ("#" * round(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
            self._show(f"[{bar}] {share:4.0%} {ascii(name)[1:-1][:40]}")
        self._done += size

    def clear(self) -> None:
        self._show("")

    def _show(self, line: str) -> None:
        if line != self._shown:
            print(f"\r{line.ljust(len(self._shown))}\r", end="", file=sys.stderr, flush=True)
            self._shown = line
