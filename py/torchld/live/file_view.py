"""Describes the file system that a command sees in the sandbox, as a tree of mounts and links."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Union

_MOST_LINKS = 40  # In one path, as in Linux.


class Mount(NamedTuple):
    """One step of building the file system. `confine.py` carries them out in order."""

    kind: str  # "folder", "file", "link", or "scratch" for an empty folder that can be written.
    path: str  # In the sandbox.
    source: str = ""  # The file or folder of this machine to show there, or the text of a link.


class _Shown(NamedTuple):
    """A file or folder of this machine, with all that is below it."""

    source: str
    is_layer: bool = False  # It is part of an image, so its links lead to places in the sandbox.


class _Link(NamedTuple):
    text: str
    source: str = ""  # The link on this machine that it stands for, if any.


@dataclass
class _Folder:
    children: dict[str, _Node] = field(default_factory=dict)
    source: str = ""  # The folder on this machine whose entries it started with, if any.
    is_scratch: bool = False


_Node = Union[_Shown, _Link, _Folder]


class FileView:
    """It starts empty. Nothing in it can be written, other than its scratch folders."""

    def __init__(self) -> None:
        self._root = _Folder()
        self._seen: set[str] = set()

    def show(self, path: str) -> None:
        """Show a path of this machine at the same path, with each link on the way to it."""
        pending, place, links = path.split("/")[::-1], "/", 0
        while pending and links <= _MOST_LINKS:
            place = os.path.normpath(os.path.join(place, pending.pop()))
            if os.path.islink(place):
                text, links = os.readlink(place), links + 1
                self._put(place, _Link(text, place))
                place = "/" if text.startswith("/") else os.path.dirname(place)
                pending += text.split("/")[::-1]
        if place != "/" and os.path.exists(place):
            self._put(place, _Shown(place))

    def show_with_link_targets(self, folder: str) -> None:
        """Show a folder, and whatever the links below it lead to. Bazel links every file."""
        pending = [folder]
        for path in pending:
            if path not in self._seen:
                self._seen.add(path)
                self.show(path)
                pending += _link_targets(os.path.realpath(path))

    def merge(self, source: str, path: str, *, is_layer: bool = False) -> None:
        """Add the content of a folder to what is at `path`. Of two files, the new one wins."""
        pending = [(self._folder_at(path), _Shown(source, is_layer))]
        for folder, shown in pending:
            folder.source = folder.source or shown.source
            for name, node in _entries(shown).items():
                if not (_is_folder(node) and name in folder.children):
                    folder.children[name] = node
                    continue
                assert isinstance(node, _Shown)
                below = os.path.join(path, os.path.relpath(node.source, source))
                pending.append((self._folder_at(below), node))

    def add_scratch(self, path: str) -> None:
        """Make a folder writable. What the view has in it stays there, and stays read-only."""
        self._folder_at(path).is_scratch = True

    def add_folder(self, path: str) -> None:
        if not os.path.isdir(self.outside(path)) or self.outside(path) == path:
            self._folder_at(path)

    def add_link(self, path: str, text: str) -> None:
        self._put(path, _Link(text))

    def remove(self, path: str) -> None:
        folder, name = os.path.split(path)
        self._folder_at(folder).children.pop(name, None)

    def mounts(self) -> list[Mount]:
        return list(_mounts(self._root, ""))

    def outside(self, path: str) -> str:
        """Return where a path of the sandbox is on this machine. An unknown path is unchanged."""
        node: _Node = self._root
        names = os.path.normpath(path).split("/")[1:] if path.startswith("/") else []
        while names and isinstance(node, _Folder) and names[0] in node.children:
            node = node.children[names.pop(0)]
        return os.path.join(node.source, *names) if node.source and path[:1] == "/" else path

    def _put(self, path: str, node: _Node) -> None:
        if not isinstance(node, _Folder) and node.source and self._shows(path, node.source):
            return
        folder, name = os.path.split(path)
        self._folder_at(folder).children[name] = node

    def _shows(self, path: str, source: str) -> bool:
        node: _Node | None = self._root
        names = path.split("/")[1:]
        while names and isinstance(node, _Folder):
            node = node.children.get(names.pop(0))
        return bool(node and node.source and os.path.join(node.source, *names) == source)

    def _folder_at(self, path: str) -> _Folder:
        """Return the folder at a path, to add entries to it. It is made if it is not there.

        A mount cannot get a new entry, since it is read-only. So a mounted folder on the way is
        replaced by a folder that has one mount for each of its entries.
        """
        trail, pending, links = [self._root], path.split("/")[::-1], 0
        while pending:
            name = pending.pop()
            if name == ".." and len(trail) > 1:
                trail.pop()
            if name in ("", ".", ".."):
                continue
            node = trail[-1].children.get(name)
            if isinstance(node, _Link) and (links := links + 1) <= _MOST_LINKS:
                del trail[1 if node.text.startswith("/") else len(trail) :]
                pending += node.text.split("/")[::-1]
                continue
            if isinstance(node, _Shown) and _is_folder(node):
                node = _Folder(_entries(node), node.source)
            elif not isinstance(node, _Folder):
                node = _Folder()
            trail[-1].children[name] = node
            trail.append(node)
        return trail[-1]


def _is_folder(node: _Node) -> bool:
    return isinstance(node, _Shown) and os.path.isdir(node.source)


def _entries(folder: _Shown) -> dict[str, _Node]:
    entries: dict[str, _Node] = {}
    for name in sorted(os.listdir(folder.source)):
        path = os.path.join(folder.source, name)
        if not os.path.islink(path):
            entries[name] = _Shown(path, folder.is_layer)
        elif folder.is_layer:
            entries[name] = _Link(os.readlink(path), path)
        else:  # The link may be moved to another folder, and must still lead to the same file.
            entries[name] = _Link(os.path.join(folder.source, os.readlink(path)), path)
    return entries


def _mounts(folder: _Folder, above: str) -> Iterator[Mount]:
    for name, node in folder.children.items():
        path = f"{above}/{name}"
        if isinstance(node, _Link):
            yield Mount("link", path, node.text)
        elif isinstance(node, _Shown):
            yield Mount("folder" if _is_folder(node) else "file", path, node.source)
        else:
            yield Mount("scratch" if node.is_scratch else "folder", path)
            yield from _mounts(node, path)


def _link_targets(top: str) -> list[str]:
    """Return what the links below a folder lead to, other than places in that folder.

    If `top/a/b` leads to `other/a/b`, the result has `other/a`. So a package takes one mount.
    """
    targets: dict[str, None] = {}
    pending = [top]
    for folder in pending:
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if entry.is_symlink():
                    target = os.path.join(folder, os.readlink(entry))
                    is_mirrored = target.endswith(relative := entry.path[len(top) :])
                    if is_mirrored and relative.count("/") > 1:
                        target = f"{target.removesuffix(relative)}/{relative.split('/')[1]}"
                    targets[os.path.normpath(target) if "/../" in target else target] = None
                elif entry.is_dir() and entry.name != "__pycache__":
                    pending.append(entry.path)
    return [each for each in targets if not each.startswith(f"{top}/")]
