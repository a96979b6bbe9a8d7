"""The report of what a program's layers weigh, and of what could be left out."""

from __future__ import annotations

import glob
import os
import posixpath
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from torchld.graph import knowledge, spare_files
from torchld.graph.build import Graph
from torchld.report.text import printable, wrap

_WORTH_NAMING = 100_000  # Bytes.
_LARGE_FOR_CODE = 1_000_000
_MOST_LARGE_FILES = 10


class Item(NamedTuple):
    """A file of a layer."""

    name: str  # Its path in the image.
    size: int
    wheel: str = ""  # The name of its project.
    is_code: bool = False  # It is in the code's layer.


class _Saving(NamedTuple):
    size: int
    what: str
    patterns: Sequence[str]
    loss: str


def render(
    layers: Mapping[str, int],
    items: Sequence[Item],
    graph: Graph,
    answers: dict[str, bool] | None = None,
) -> str:
    """Return the report. `answers` is for `spare_files.never_named`, which is slow without them."""
    wheels: Counter[str] = Counter()
    for item in (each for each in items if each.wheel and each.size):
        wheels[item.wheel] += item.size
    lines = [f"Layers, {_megabytes(sum(layers.values()))} in all:"]
    lines += (_row(size, name) for name, size in layers.items())
    lines += ["", "Wheels:", *(_row(size, name) for name, size in wheels.most_common())]
    lines += _large_files_in_code(items)
    savings = sorted(
        _savings(items, wheels, graph, {} if answers is None else answers), reverse=True
    )
    lines += ["", "What could go:"] if savings else []
    for size, what, patterns, loss in savings:
        lines += [_row(size, what), wrap(printable(f"You would lose {loss}."), " " * 14)]
        if patterns:
            lines.append(" " * 14 + printable(f"exclude: {shlex.join(patterns)}"))
    return "\n".join([*lines, "", ""])


def _large_files_in_code(items: Sequence[Item]) -> list[str]:
    """Return the lines that name the large files which each edit of the code would send again."""
    large = [each for each in items if each.is_code and each.size >= _LARGE_FOR_CODE]
    if not large:
        return []
    large.sort(key=lambda each: (-each.size, each.name))
    lines = ["", "Large files in the code's layer, which every edit of the code sends again:"]
    lines += (_row(each.size, f"/{each.name}") for each in large[:_MOST_LARGE_FILES])
    if others := large[_MOST_LARGE_FILES:]:
        lines.append(_row(sum(each.size for each in others), f"and {len(others)} more"))
    if any(".runfiles/" in each.name for each in large):
        advice = "Name their targets in `data_layers` of `torch_image_layers`."
    else:
        advice = "Install them as a wheel of their own, or add them to the image yourself."
    return [*lines, " " * 14 + advice]


def _megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _row(size: int, text: str) -> str:
    return f"{_megabytes(size):>12}  {printable(text)}"


def _savings(
    items: Sequence[Item], wheels: Counter[str], graph: Graph, answers: dict[str, bool]
) -> Iterator[_Saving]:
    dispensable = knowledge.dispensable_wheels()
    for name, loss in dispensable.items():
        yield from [_Saving(wheels[name], name, [name], loss)] if name in wheels else ()
    items = [x for x in items if x.wheel and x.wheel not in dispensable]
    if (size := sum(each.size for each in items if each.name.endswith(".a"))) > _WORTH_NAMING:
        yield _Saving(size, "static archives", ["*.a"], "linking new code against them")
    if (size := sum(each.size for each in items if "/include/" in each.name)) > _WORTH_NAMING:
        loss = "cpp_extension, torch.compile on a CPU, and other code that compiles as it runs"
        yield _Saving(size, "headers", ["*/include/*"], loss)
    others = list(spare_files.for_other_releases(graph))
    unused = [path for path in spare_files.never_named(graph, answers) if path not in others]
    for paths, what, loss in (
        (others, "builds for another torch or CUDA", "nothing, as they do not load with this lock"),
        (unused, "libraries that nothing links or names", "any use that works out such a name"),
    ):
        owners = ((path, graph.catalog.owner(path)) for path in paths)
        paths = [x for x, owner in owners if owner and owner.name not in dispensable]
        if sizes := {_pattern(graph, path): os.path.getsize(path) for path in paths}:
            yield _Saving(sum(sizes.values()), what, sorted(sizes), loss)
    if size := spare_files.cuda_of_the_image(graph):
        loss = "nothing, as the launcher never uses it. Take a base image that has no CUDA"
        yield _Saving(size, "the base image's own CUDA", [], loss)


def _pattern(graph: Graph, path: str) -> str:
    name = posixpath.basename(path)
    is_alone = len(graph.search.roots.libraries.get(name, ())) == 1
    return glob.escape(name if is_alone else graph.catalog.name(path))
