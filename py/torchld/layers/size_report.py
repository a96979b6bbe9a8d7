"""Reports the sizes of a program's layers and wheels, and suggests what could be left out."""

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

_MIN_SAVING_BYTES = 100_000  # Static archives and headers are suggested only above this size.
_LARGE_CODE_FILE_BYTES = 1_000_000
_MAX_LARGE_FILES_SHOWN = 10
_INDENT = " " * 14  # It lines a text up with the second column of `_format_row`.


class PackedFile(NamedTuple):
    """A file of a layer."""

    name: str  # Its path in the image.
    size: int
    project: str = ""  # The name of the project whose wheel it belongs to, if any.
    is_code: bool = False  # It is in the layer of the user's code.


class _Saving(NamedTuple):
    """Something that the user could leave out of the image."""

    size: int
    description: str
    patterns: Sequence[str]  # The values for `exclude` that leave it out.
    loss: str  # Completes the sentence "You would lose ...".


def render(
    layer_sizes: Mapping[str, int],
    files: Sequence[PackedFile],
    graph: Graph,
    answers: dict[str, bool] | None = None,
) -> str:
    """Return the text of the report.

    `answers` caches whether a wheel mentions a library by name, and gets each new answer. Without
    it, the search for unused libraries is slow.
    """
    wheel_sizes: Counter[str] = Counter()
    for file in files:
        if file.project and file.size:
            wheel_sizes[file.project] += file.size
    lines = [f"Layers, {_format_megabytes(sum(layer_sizes.values()))} in all:"]
    lines += (_format_row(size, name) for name, size in layer_sizes.items())
    lines += ["", "Wheels:"]
    lines += (_format_row(size, name) for name, size in wheel_sizes.most_common())
    lines += _describe_large_code_files(files)
    if answers is None:
        answers = {}
    savings = sorted(_find_savings(files, wheel_sizes, graph, answers), reverse=True)
    if savings:
        lines += ["", "What could go:"]
    for saving in savings:
        lines.append(_format_row(saving.size, saving.description))
        lines.append(wrap(printable(f"You would lose {saving.loss}."), _INDENT))
        if saving.patterns:
            lines.append(_INDENT + printable(f"exclude: {shlex.join(saving.patterns)}"))
    return "\n".join([*lines, "", ""])


def _describe_large_code_files(files: Sequence[PackedFile]) -> list[str]:
    """Return the lines that name the large files which each edit of the code would send again."""
    large = [file for file in files if file.is_code and file.size >= _LARGE_CODE_FILE_BYTES]
    if not large:
        return []
    large.sort(key=lambda file: (-file.size, file.name))
    lines = ["", "Large files in the code's layer, which every edit of the code sends again:"]
    lines += (_format_row(file.size, f"/{file.name}") for file in large[:_MAX_LARGE_FILES_SHOWN])
    if others := large[_MAX_LARGE_FILES_SHOWN:]:
        lines.append(_format_row(sum(file.size for file in others), f"and {len(others)} more"))
    if any(".runfiles/" in file.name for file in large):
        advice = "Name their targets in `data_layers` of `torch_image_layers`."
    else:
        advice = "Install them as a wheel of their own, or add them to the image yourself."
    return [*lines, _INDENT + advice]


def _format_megabytes(size: int) -> str:
    return f"{size / 1e6:,.1f} MB"


def _format_row(size: int, text: str) -> str:
    return f"{_format_megabytes(size):>12}  {printable(text)}"


def _find_savings(
    files: Sequence[PackedFile], wheel_sizes: Counter[str], graph: Graph, answers: dict[str, bool]
) -> Iterator[_Saving]:
    """Yield each wheel, and each group of files, that the program could probably do without."""
    dispensable = knowledge.dispensable_wheels()
    for name, loss in dispensable.items():
        if name in wheel_sizes:
            yield _Saving(wheel_sizes[name], name, [name], loss)

    # A wheel that could go as a whole is not counted again below.
    files = [file for file in files if file.project and file.project not in dispensable]
    archive_bytes = sum(file.size for file in files if file.name.endswith(".a"))
    if archive_bytes > _MIN_SAVING_BYTES:
        yield _Saving(archive_bytes, "static archives", ["*.a"], "linking new code against them")
    header_bytes = sum(file.size for file in files if "/include/" in file.name)
    if header_bytes > _MIN_SAVING_BYTES:
        loss = "code that compiles as it runs, such as cpp_extension or torch.compile on a CPU"
        yield _Saving(header_bytes, "headers", ["*/include/*"], loss)

    others = list(spare_files.find_builds_for_other_releases(graph))
    unused = [
        path
        for path in spare_files.find_unreferenced_libraries(graph, answers)
        if path not in others
    ]
    for paths, description, loss in (
        (others, "builds for another torch or CUDA", "nothing, as they do not load with this lock"),
        (unused, "libraries that nothing links or names", "any use that works out such a name"),
    ):
        sizes = {}
        for path in paths:
            owner = graph.catalog.find_owner(path)
            if owner and owner.name not in dispensable:
                sizes[_exclude_pattern(graph, path)] = os.path.getsize(path)
        if sizes:
            yield _Saving(sum(sizes.values()), description, sorted(sizes), loss)

    if cuda_bytes := spare_files.measure_unused_image_cuda(graph):
        loss = "nothing, as the launcher never uses it. Take a base image that has no CUDA"
        yield _Saving(cuda_bytes, "the base image's own CUDA", [], loss)


def _exclude_pattern(graph: Graph, path: str) -> str:
    """Return a pattern for one library: its file name if that is unique, and otherwise its path."""
    name = posixpath.basename(path)
    is_unique = len(graph.search.roots.libraries.get(name, ())) == 1
    return glob.escape(name if is_unique else graph.catalog.display_name(path))
