"""Unpacks the wheels and PEX files among the PATHs into a scratch folder."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from pathlib import Path

from torchld.sources import is_pex, pex, wheels
from torchld.sources.install import Install


def unpack(
    packed: Sequence[Path],
    scratch: Path,
    platform: str | None,
    *,
    keeps_all: bool,
    known: dict[Hashable, str] | None = None,
) -> Install:
    """Unpack wheels and PEX files, each wheel into an import root of its own.

    If a PEX has wheels for several platforms, `platform` chooses among them. See `wheels.Installer`
    for `keeps_all` and `known`.
    """
    wheels.reject_duplicate_projects(packed)
    files = [file for path in packed for file in (path, *path.glob(".deps/*")) if file.is_file()]
    progress = wheels.Progress(sum(file.stat().st_size for file in files))
    installer = wheels.Installer(scratch, progress, keeps_all=keeps_all, known=known)
    install = Install(unpacked=(str(scratch),))
    try:
        for path in packed:
            if is_pex(path):
                install += pex.unpack(path, installer, platform)
                install += pex.read_launch_info(path)
            else:
                install += Install(roots=(installer.unpack_wheel(path),))
    finally:
        progress.clear()
    # A wheel in `known` may have been unpacked earlier, into another scratch folder.
    for root in install.roots:
        if root in installer.origins and not Path(root).is_relative_to(scratch):
            install += Install(unpacked=(os.path.dirname(root) + os.sep,))
    # A wheel inside a PEX is copied to the top of the scratch folder before it is unpacked. The
    # last pair below strips that folder, so that a message shows only the wheel's file name.
    return install + Install(scratch_names=(*installer.origins.items(), (f"{scratch}{os.sep}", "")))
