"""Writes and weighs the layers that `rules/private/image_layers.bzl` declares."""

from __future__ import annotations

import os
import tarfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchld.graph.build import Graph
from torchld.layers import exclusion, plan, runfiles, tars, weight
from torchld.layers.entries import TOP, Part


def write_code(output: Path, listing: str, script: str) -> int:
    files = list(_listed(listing))
    own = {each.name.partition("/")[0] for each in files}
    entries = runfiles.placed(os.path.basename(script), script, files, own)
    tars.write(output, sorted(entries, key=lambda each: each.name))
    return 0


def write_dependencies(links: Path, listing: str, program: str, outputs: str, *exclude: str) -> int:
    """The `outputs` lie beside `links`. Bazel wants each of them, even with nothing in it."""
    entries = exclusion.applied(runfiles.placed(program, None, list(_listed(listing)), ()), exclude)
    entries = [x._replace(part=Part.LINKS) if x.part is Part.CODE else x for x in entries]
    layers = {x.number: x.entries for x in plan.layers(entries, outputs.count("-wheel.tar"))}
    for name in outputs.split(","):
        tars.write(links.with_name(name), layers.pop(int(name[:2]), ()))
    assert not layers, "the rule has declared an output for each layer"
    return 0


def _listed(listing: str) -> Iterator[runfiles.Runfile]:
    """Each file has three lines: its name, its path, and whether Bazel has generated it."""
    lines = os.fsdecode(Path(listing).read_bytes()).split("\n")
    for name, path, kind in zip(lines[::3], lines[1::3], lines[2::3]):
        if kind == "empty":
            yield runfiles.Runfile(name)
        else:
            yield from runfiles.found_at(name, path, may_be_link=kind == "generated")


def weights(files: Sequence[str], graph: Graph) -> str:
    sizes, items = {}, []
    for file in files:
        is_code = os.path.basename(file) == plan.CODE_FILE
        with tarfile.open(file, "r:") as tar:
            own = [weight.Item(x.name, x.size, _project(x.name), is_code) for x in tar]
        name, wheels = os.path.basename(file), {each.wheel for each in own} - {""}
        sizes[f"{name} ({wheels.pop()})" if "-wheel.tar" in name and wheels else name] = (
            os.path.getsize(file)
        )
        items += own
    return weight.render(sizes, items, graph)


def _project(name: str) -> str:
    top, _, inner = name.partition(f"{TOP}/wheels/")
    return "" if top else inner.partition("/")[0].rpartition("-")[0]
