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
