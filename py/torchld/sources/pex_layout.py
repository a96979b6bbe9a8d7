"""Reads the file in which PEX says where it has put the parts of a wheel."""

from __future__ import annotations

import json
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from torchld.errors import InputError

FILE = ".layout.json"


class PexLayout(NamedTuple):
    stash: str = ".prefix"  # The folder for what is not below `site-packages`.
    more_roots: tuple[tuple[str, ...], ...] = ()  # Its other folders on the import path.

    @classmethod
    def parse(cls, wheel: Path, text: str | bytes) -> PexLayout:
        try:
            layout = json.loads(text or "{}")
            entries = (PurePosixPath(each).parts for each in layout.get("sys_path_entries", ()))
            return cls(str(layout.get("stash_dir", ".prefix")), tuple(filter(None, entries)))
        except (ValueError, TypeError, AttributeError, RecursionError) as error:
            raise InputError(f"{wheel}: its {FILE} is damaged ({error})") from error
