"""Unpacks the wheels and PEX files among the PATHs into a scratch folder."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from torchld.sources import is_pex, pex, wheels
from torchld.sources.install import Install


def unpack(packed: Sequence[Path], scratch: Path, platform: str | None, *, whole: bool) -> Install:
    wheels.reject_rivals(packed)
    files = [file for path in packed for file in (path, *path.glob(".deps/*")) if file.is_file()]
    progress = wheels.Progress(sum(file.stat().st_size for file in files))
    installer = wheels.Installer(scratch, progress, whole=whole)
    install = Install(unpacked=(str(scratch),))
    try:
        for path in packed:
            if is_pex(path):
                install += pex.unpack(path, installer, platform)
                install += pex.launch(path)
            else:
                install += Install((installer.wheel(path),))
    finally:
        progress.clear()
    # A wheel inside a PEX passes through the scratch folder itself.
    return install + Install(names=(*installer.origins.items(), (f"{scratch}{os.sep}", "")))
