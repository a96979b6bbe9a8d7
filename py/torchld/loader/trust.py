"""Keeps the launcher from loading what another user of the machine could have put in place."""

from __future__ import annotations

import os
import stat
import sys

from torchld import disk
from torchld.loader.folders import data_base, is_prefix
from torchld.loader.roots import Roots


def exposed_folder(roots: Roots, library: str, needer: str | None) -> str | None:
    """The folder, from the library's up to its import root, that others can write.

    Whoever owns the import root, or can replace the needer or the venv, runs code here already.
    So an install that is one other user's, or all writable, is no worse for the launcher.
    """
    if sys.platform == "win32":
        return None
    try:
        place, folder = roots.enclosing(library), os.path.dirname(library)
        root = place.root if place else roots.data_root(library)
        peers = [disk.stat(os.path.dirname(needer))] if needer else []
        if place and (prefix := data_base(place.root)) and is_prefix(prefix):
            peers.append(disk.stat(prefix))
        if any(peer.st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH for peer in peers):
            return None
        peers += [disk.stat(root)] if root else []
        users = {0, os.geteuid(), *(peer.st_uid for peer in peers)}
        groups = {0, os.getegid(), *(peer.st_gid for peer in peers)}
        depth = place.relative.count("/") if place else 0
        for level in range(depth + 1):
            status = disk.stat(folder)
            is_shared = status.st_mode & stat.S_IWOTH or (
                status.st_mode & stat.S_IWGRP and status.st_gid not in groups
            )
            # In a sticky folder others can add entries, but not replace the one that was judged.
            is_guarded = level and status.st_mode & stat.S_ISVTX
            if status.st_uid not in users or (is_shared and not is_guarded):
                return folder
            folder = os.path.dirname(folder)
    except OSError:
        return None
    return None


def temporary_folders() -> list[str]:
    """The places for this user's folders of links, the best first."""
    base = os.environ.get("TMPDIR", "")
    is_usable = os.path.isabs(base) and not any(character in base for character in ":;$")
    bases = [base, "/tmp"] if is_usable else ["/tmp"]
    return [os.path.join(each, f"torchld-links-{os.geteuid()}") for each in bases]


def private_folder(path: str) -> str:
    """Makes it if need be. Raises `OSError` if another user could change or replace it."""
    os.makedirs(path, 0o700, exist_ok=True)
    status = os.lstat(path)
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.geteuid() or status.st_mode & 0o022:
        raise PermissionError(f"other users can write {path}")
    above = os.path.realpath(path)
    while above != (above := os.path.dirname(above)):
        if os.stat(above).st_mode & (stat.S_IWOTH | stat.S_ISVTX) == stat.S_IWOTH:
            raise PermissionError(f"other users can write {above}")
    return path


def digest(content: object) -> str:
    """A name for a private folder. `hashlib` would load OpenSSL into the user's process."""
    return f"{int.from_bytes(os.fsencode(repr(content)), 'big') % ((1 << 128) - 159):x}"
