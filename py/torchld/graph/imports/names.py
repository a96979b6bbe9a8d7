"""Tells which native files a piece of text in a module can stand for."""

from __future__ import annotations

import ast
import os
import re
from collections.abc import Iterable
from fnmatch import fnmatchcase

_SUFFIX = re.compile(r"(\.(cpython-[\w-]+|cp\d+t?-\w+|abi3))?\.(so[\d.*]*|dll|pyd|dylib|\*)$")
_COMPUTED_VERSION = re.compile(r"\*(\.\*)+$")
_PLACEHOLDER = re.compile(r"\{[^{}]*\}|%[sd]")
_SHORTEST_CLUE = 3
_LONGEST_NAME = 200


def stem(text: str) -> str:
    """`foo` for `lib/libfoo.so.1`, `foo.dll` and `pkg.foo`. A version's dots stay."""
    name = _SUFFIX.sub("", re.split(r"[/\\]", text.lower())[-1])
    name = _COMPUTED_VERSION.sub("*", name)
    return re.split(r"\.(?!\d)", name)[-1].removeprefix("lib")


def clue(path: str, neighbours: Iterable[str]) -> str:
    """Text that any module has which loads this file, even as one of several builds."""
    own = stem(path)
    common = (os.path.commonprefix([own, stem(each)]) for each in neighbours)  # noqa: RUF071
    starts = (each.rstrip("_-.0123456789") for each in common)
    return min((each for each in starts if len(each) >= _SHORTEST_CLUE), key=len, default=own)


def template(node: ast.expr) -> str:
    """The text that an expression builds, with `*` for each part that is computed."""
    if isinstance(node, ast.Constant) and isinstance(node.value, str):
        return _PLACEHOLDER.sub("*", node.value) if len(node.value) < _LONGEST_NAME else " "
    if isinstance(node, ast.JoinedStr):
        return "".join(map(template, node.values))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add):
        return template(node.left) + template(node.right)
    return "*"


def matching(text: str, by_stem: dict[str, list[str]]) -> list[str]:
    if " " in text:
        return []
    glob = stem(text)
    if "*" not in glob:
        return by_stem.get(glob, [])
    if len(glob.replace("*", "").removeprefix("lib")) < _SHORTEST_CLUE - 1:
        return []
    globs = (glob.replace("[", "?"), glob.lstrip("*").removeprefix("lib"))
    stems = (name for name in by_stem if any(fnmatchcase(name, each) for each in globs))
    return [path for name in stems for path in by_stem[name]]
