"""Unpacks `.whl` files into a scratch folder, one import root each."""

from __future__ import annotations

import os
import shutil
import sys
import zipfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from torchld.checker import symbols
from torchld.errors import InputError
from torchld.runtime.roots import is_library_name

_WORTH_THINNING = 4 << 20
_BAR_WIDTH = 30


def unpack(wheels: Sequence[Path], scratch: Path, *, whole: bool) -> list[str]:
    """Unless `whole`, keep only what a static check reads, so that 5 GB take about 100 MB."""
    wheels = list(dict.fromkeys(wheels))
    _reject_rivals(wheels)
    roots = []
    progress = _Progress(sum(os.path.getsize(wheel) for wheel in wheels if wheel.exists()))
    try:
        for number, wheel in enumerate(wheels):
            root = scratch / f"{number}-{wheel.name}" / "site-packages"
            root.mkdir(parents=True)
            try:
                _unpack_one(wheel, root, whole, progress)
            except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
                raise InputError(f"{wheel}: not a readable wheel ({error})") from error
            except OSError as error:
                raise InputError(f"{wheel}: cannot unpack it ({error.strerror})") from error
            roots.append(str(root))
    finally:
        progress.clear()
    return roots


def _reject_rivals(wheels: Sequence[Path]) -> None:
    seen: dict[str, Path] = {}
    for wheel in wheels:
        try:
            name = parse_wheel_filename(wheel.name.lower())[0]
        except InvalidWheelFilename:
            continue
        if seen.setdefault(name, wheel) != wheel:
            raise InputError(f"{seen[name]} and {wheel} are both {name}; name just one of them")


def _unpack_one(wheel: Path, root: Path, whole: bool, progress: _Progress) -> None:
    with zipfile.ZipFile(wheel) as archive:
        members = [member for member in archive.infolist() if not member.is_dir()]
        if not any(member.filename.endswith(".dist-info/METADATA") for member in members):
            raise InputError(f"{wheel}: not a wheel (it has no .dist-info/METADATA)")
        paths = {member: _destination(wheel, member.filename, root) for member in members}
        wanted = {member for member, path in paths.items() if whole or _is_read(path)}
        above_native = {folder for member in wanted for folder in paths[member].parents}
        for member, path in paths.items():
            progress.advance(member.compress_size, wheel.name)
            if member in wanted:
                path.parent.mkdir(parents=True, exist_ok=True)
                with archive.open(member) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target, 1 << 20)
                if not whole and member.file_size > _WORTH_THINNING:
                    _thin(path)
            elif path.suffix == ".py" and path.parent in above_native:
                # Modules beside a library tell the search that it is a package's private copy.
                path.parent.mkdir(parents=True, exist_ok=True)
                path.touch()


def _is_read(path: Path) -> bool:
    return is_library_name(path.name) or "." not in path.name


def _destination(wheel: Path, name: str, root: Path) -> Path:
    parts = PurePosixPath(name).parts
    if not parts or name.startswith("/") or ".." in parts:
        raise InputError(f"{wheel}: its member {name!r} lies outside the wheel")
    if len(parts) > 2 and parts[0].endswith(".data"):
        base = root if parts[1] in ("purelib", "platlib") else root.parent / parts[1]
        return base.joinpath(*parts[2:])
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


class _Progress:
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
