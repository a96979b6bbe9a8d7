"""The file beside an unpacked image or tar that lists who may use its folders and files.

The unpacked files themselves belong to whoever runs the check.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

READ, EXECUTE = 4, 1
_FILE = "permissions.json"


class Permission(NamedTuple):
    owner: int
    group: int
    mode: int

    @property
    def is_open(self) -> bool:
        """Whether every user may use a file that has it. Such a file need not be listed."""
        wanted = 0o555 if self.mode & 0o111 else 0o444
        return self.mode & wanted == wanted


def write(root: Path, listed: Mapping[str, Permission]) -> None:
    """Each path starts with a slash, which stands for the root. That of a folder ends with one."""
    root.with_name(_FILE).write_text(json.dumps(listed), "utf-8")


def read(roots: Sequence[str]) -> dict[str, Permission]:
    """By the paths on this machine. The roots share their folders, and an earlier one wins."""
    return {
        top + path.removesuffix("/"): Permission(*each)
        for root in reversed(roots)
        for path, each in json.loads(Path(root).with_name(_FILE).read_bytes()).items()
        for top in (roots if path.endswith("/") else [root])
    }
