"""What headers cannot tell. The entries, each with its reason, are in `policy.json`."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from typing import NamedTuple

from torchld.runtime import children


def is_pattern(text: str) -> bool:
    return "*" in text or "?" in text or "[" in text


class Patterns:
    """Globs. One with a slash matches the path below the import root, any other the file name."""

    def __init__(self, globs: Iterable[str]) -> None:
        self.globs = tuple(globs)
        # Comparing the literal start first spares compiling most of the globs at launch.
        self._starts = [
            glob.replace("?", "*").replace("[", "*").split("*")[0] for glob in self.globs
        ]

    def __contains__(self, path: str) -> bool:
        name = path.rpartition("/")[2]
        for glob, start in zip(self.globs, self._starts):
            text = path if "/" in glob else name
            if text.startswith(start) and (text == glob or fnmatchcase(text, glob)):
                return True
        return False


class Policy(NamedTuple):
    host: Patterns  # Libraries that every host supplies.
    cuda: Patterns
    torch: Patterns
    private: Patterns  # Files that are never offered to another package.
    required: Patterns
    optional: Patterns
    variants: tuple[Patterns, ...]  # Groups of files of which a package loads one.
    opens: tuple[tuple[Patterns, tuple[str, ...]], ...]

    def opened_by(self, path: str) -> list[str]:
        """The names that a file gives to `dlopen`. A glob means: whichever of these exist."""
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
