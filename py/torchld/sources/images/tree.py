"""An image's file system in memory, as its layers change it. Paths are tuples of names."""

from __future__ import annotations

import copy
import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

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


class Tree:
    def __init__(self) -> None:
        self._root, self._size = Node(), 0
        self.layer = 0

    def put(self, path: Sequence[str], node: Node | None) -> None:
        """None stands for a file that is not kept. It still replaces what was there."""
        found = self._walk(path[:-1], create=True)
        if not found:
            return  # Below a link that leads nowhere.
        folder, name = found[-1][1], path[-1]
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
        for path, node in self._leaves(self._root, ()):
            if node.link and not self._walk(path):
                yield "/".join(path), node.link

    def write(self, root: Path, broken: Container[str]) -> None:
        """Each link is written as a relative path straight to its end.

        A link with no end is left out, unless its path is among the `broken`.
        """
        root.mkdir()
        made = {root}
        for path, node in self._leaves(self._root, ()):
            end = self._walk(path) if node.link else None
            if node.link and not end and "/".join(path) not in broken:
                continue
            file, target = root.joinpath(*path), root.joinpath(*(name for name, _ in end or ()))
            for folder in {file.parent, target if end and end[-1][1].is_folder else root} - made:
                folder.mkdir(parents=True, exist_ok=True)
                made.add(folder)
            if node.link:
                file.symlink_to(os.path.relpath(target, file.parent) if end else _NOWHERE)
            elif node.is_folder:
                file.mkdir(exist_ok=True)
            else:
                os.link(node.content, file)
        permissions.write(root, dict(self._permissions(self._root, "/")))

    def _permissions(self, folder: Node, above: str) -> Iterator[tuple[str, Permission]]:
        if folder.permission:
            yield above, folder.permission
        for name, node in folder.children.items():
            if node.is_folder:
                yield from self._permissions(node, f"{above}{name}/")
            elif node.permission and not node.permission.is_open:
                yield above + name, node.permission

    def _leaves(self, folder: Node, above: tuple[str, ...]) -> Iterator[tuple[Sequence[str], Node]]:
        """Yield each file, link and empty folder."""
        for name, node in folder.children.items():
            path, is_leaf = (*above, name), not node.children
            yield from (
                self._leaves(node, path) if node.is_folder and not is_leaf else [(path, node)]
            )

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
