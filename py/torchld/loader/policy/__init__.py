"""What headers cannot tell. The entries, each with its reason, are in `policy.json`."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torchld.launcher import children
from torchld.loader.roots import is_dll_name


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


class Patterns:
    """Globs. One with a slash matches the path below the import root, any other the file name."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._globs = tuple(globs)
        self._answers: dict[str, bool] = {}
        self._starts = tuple(
            glob.lower().replace("?", "*").replace("[", "*").partition("*")[0]
            for glob in self._globs
        )

    def __contains__(self, path: str) -> bool:
        if path not in self._answers:
            self._answers[path] = self._match(path.replace(os.sep, "/"))
        return self._answers[path]

    def _match(self, path: str) -> bool:
        lower = path.lower()
        if not (
            lower.startswith(self._starts) or lower.rpartition("/")[2].startswith(self._starts)
        ):
            return False
        globs: Iterable[str] = self._globs
        if is_dll_name(path):
            path, globs = lower, map(str.lower, globs)
        name = path.rpartition("/")[2]
        return any(matches(path if "/" in glob else name, glob) for glob in globs)


def matches(text: str, glob: str) -> bool:
    """Globs with no wildcard but `*` are not compiled: that would be most of a launch's cost."""
    if "?" in glob or "[" in glob:
        return text == glob or fnmatchcase(text, glob)
    if "*" not in glob:
        return text == glob
    first, *middle, last = glob.split("*")
    if not text.startswith(first):
        return False
    rest = text[len(first) :]
    for part in middle:
        if part not in rest:
            return False
        rest = rest[rest.index(part) + len(part) :]
    return rest.endswith(last)


class Policy(NamedTuple):
    host: Patterns  # Libraries that every host supplies.
    known_dlls: Patterns  # Those of them for which Windows searches no folder.
    cuda: Patterns
    torch: Patterns
    private: Patterns  # Files that are never offered to another package.
    required: Patterns
    optional: Patterns
    variants: tuple[Patterns, ...]  # Groups of files of which a package loads one.
    opens: tuple[tuple[Patterns, tuple[str, ...]], ...]

    def opened_by(self, path: str) -> list[str]:
        """The names that a file opens as it runs. A glob means: whichever of these exist."""
        return [name for files, names in self.opens if path in files for name in names]

    def is_dispensable(self, path: str) -> bool:
        return path in self.optional or any(path in group for group in self.variants)

    def also_opening(self, opens: Mapping[str, Sequence[str]]) -> Policy:
        more = tuple((Patterns([glob]), tuple(names)) for glob, names in opens.items())
        return self._replace(opens=self.opens + more)


@functools.cache
def default() -> Policy:
    with open(os.path.join(os.path.dirname(__file__), "policy.json"), encoding="utf-8") as file:
        data = json.load(file)
    variants, opens = data.pop("variants"), data.pop("opens")
    data["host"] += data["known_dlls"]
    return Policy(
        variants=tuple(Patterns(entry["match"]) for entry in variants),
        opens=tuple((Patterns(entry["match"]), tuple(entry["names"])) for entry in opens),
        **{
            section: Patterns(glob for entry in entries for glob in entry["match"])
            for section, entries in data.items()
        },
    )


def of_this_process() -> Policy:
    return default().also_opening(json.loads(os.environ.get(children.OPENS, "{}")))
