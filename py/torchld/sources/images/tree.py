"""An image's file system in memory, as its layers change it. Paths are tuples of names."""

from __future__ import annotations

import copy
import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from torchld.formats import permissions
from torchld.formats.permissions import Permission
from torchld.sources import limits

_WHITEOUT, _OPAQUE = ".wh.", ".wh..wh..opq"
_NOWHERE = f"{_WHITEOUT}nowhere"  # No file can have this name.
_MOST_LINKS = 40  # In one path, as in Linux.


class Node:
    """A folder, unless it has a `link` or a `content`."""

    __slots__ = ("children", "content", "layer", "link", "permission")

    def __init__(self, *, link: str = "", content: str = "") -> None:
        self.link, self.content = link, content  # The second is a file on this machine.
        self.children: dict[str, Node] = {}
        self.layer = 0  # The last that has touched it.
        self.permission: Permission | None = None  # If a tar has given it.

    @property
    def is_folder(self) -> bool:
        return not (self.link or self.content)


class Leaf(NamedTuple):
    """What is written at a path. It is a folder, unless it has a `content` or a `link`."""

    content: str = ""
    link: str = ""


class Tree:
    def __init__(self) -> None:
        self._root, self._size = Node(), 0
        self.layer = 0
        self._last: tuple[int, Sequence[str], Node] | None = None  # See `_folder_for`.

    def put(self, path: Sequence[str], node: Node | None) -> None:
        """None stands for a file that is not kept. It still replaces what was there."""
        folder, name = self._folder_for(path[:-1]), path[-1]
        if not folder:
            return  # Below a link that leads nowhere.
        if name.startswith(_WHITEOUT):
            self._hide(
                folder, list(folder.children) if name == _OPAQUE else [name[len(_WHITEOUT) :]]
            )
        elif node is None:
            folder.children.pop(name, None)
        elif node.is_folder and (old := folder.children.get(name)) and old.is_folder:
            old.layer, old.permission = self.layer, node.permission
        else:
            self._add(folder, name, node)

    def copy_of(self, path: Sequence[str]) -> Node | None:
        """For a hard link."""
        found = self._walk(path[:-1])
        node = found[-1][1].children.get(path[-1]) if found and path else None
        return copy.copy(node) if node and not node.is_folder else None

    def broken_links(self) -> Iterator[tuple[str, str]]:
        """The path and text of each link that leads to nothing that is kept."""
        for path, node in self._leaves():
            if node.link and not self._walk(path.split("/")):
                yield path, node.link

    def leaves(self, broken: Container[str]) -> Iterator[tuple[str, Leaf]]:
        """Yield each file, link and empty folder. A link is a relative path straight to its end.

        A link with no end is left out, unless its path is among the `broken`.
        """
        for path, node in self._leaves():
            if not node.link:
                yield path, Leaf(node.content)
            elif end := self._walk(path.split("/")):
                target = "/".join(name for name, _ in end) or "/"
                yield path, Leaf(link=os.path.relpath(target, os.path.dirname(f"/{path}")))
                if end[-1][1].is_folder and len(end) > 1:  # All that is in it may be left out.
                    yield target[1:], Leaf()
            elif path in broken:
                yield path, Leaf(link=_NOWHERE)

    def write_permissions(self, root: Path) -> None:
        """Note beside the written tree who may use its folders and files."""
        permissions.write(root, dict(self._permissions(self._root, "/")))

    def _permissions(self, folder: Node, above: str) -> Iterator[tuple[str, Permission]]:
        if folder.permission:
            yield above, folder.permission
        for name, node in folder.children.items():
            if node.is_folder:
                yield from self._permissions(node, f"{above}{name}/")
            elif node.permission and not node.permission.is_open:
                yield above + name, node.permission

    def _leaves(self) -> Iterator[tuple[str, Node]]:
        """Yield each file, link and empty folder, with its path."""
        pending = [("", self._root)]
        for above, folder in pending:
            for name, node in folder.children.items():
                if node.children:
                    pending.append((f"{above}{name}/", node))
                else:
                    yield above + name, node

    def _folder_for(self, path: Sequence[str]) -> Node | None:
        """Return the folder that a path leads to, which is made if need be.

        Most members lie beside the one before. A member cannot change the way to its own folder,
        unless that way has a link, so the folder is then not looked up again.
        """
        if self._last and self._last[:2] == (self.layer, path):
            return self._last[2]
        self._last, found = None, self._walk(path, create=True)
        if found and [name for name, _ in found[1:]] == list(path):
            self._last = (self.layer, path, found[-1][1])
        return found[-1][1] if found else None

    def _add(self, folder: Node, name: str, node: Node) -> Node:
        self._size += 1
        if self._size > limits.MEMBERS:
            raise ValueError(f"it has over {limits.MEMBERS} members")
        node.layer, folder.children[name] = self.layer, node
        return node

    def _hide(self, folder: Node, names: Sequence[str]) -> None:
        """A whiteout hides only what earlier layers have made."""
        for name in filter(folder.children.__contains__, names):
            node = folder.children[name]
            if node.layer < self.layer:
                del folder.children[name]
            else:
                self._hide(node, list(node.children))

    def _walk(self, path: Sequence[str], *, create: bool = False) -> list[tuple[str, Node]] | None:
        """The names and nodes from the root to where a path leads, through any links."""
        trail, pending, links = [("", self._root)], list(reversed(path)), 0
        while pending:
            name, folder = pending.pop(), trail[-1][1]
            if name in ("", ".", ".."):
                del trail[max(len(trail) - (name == ".."), 1) :]
                continue
            node = folder.children.get(name)
            if create and (node is None or node.content):
                node = self._add(folder, name, Node())
            if node is None or (links := links + bool(node.link)) > _MOST_LINKS:
                return None
            if node.link:
                del trail[1 if node.link.startswith("/") else len(trail) :]
                pending += reversed(node.link.split("/"))
                continue
            node.layer = self.layer if create else node.layer
            trail.append((name, node))
            if len(trail) > limits.DEPTH:
                raise ValueError(f"a member is over {limits.DEPTH} folders deep")
        return trail
