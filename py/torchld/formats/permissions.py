"""The file beside an unpacked image or tar that lists what not every user may use.

The unpacked files themselves belong to whoever runs the check.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

READ, EXECUTE = 4, 1
_FILE = "permissions.json"


class Permission(NamedTuple):
    owner: int
    group: int
    mode: int

    def is_restricted(self, *, is_folder: bool) -> bool:
        wanted = 0o555 if is_folder or self.mode & 0o111 else 0o444
        return self.mode & wanted != wanted


def write(root: Path, restricted: Mapping[str, Permission]) -> None:
    """Each path starts with a slash, which stands for the root."""
    root.with_name(_FILE).write_text(json.dumps(restricted), "utf-8")


def read(root: str) -> dict[str, Permission]:
    """By the paths on this machine."""
    listed = json.loads(Path(root).with_name(_FILE).read_bytes())
    return {root + path: Permission(*each) for path, each in listed.items()}
