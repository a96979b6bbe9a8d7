"""Reads which GPUs and which release of CUDA each distribution was built for.

A distribution is judged as a whole, since it may have one library for each kind of GPU.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

from torchld.formats import gpu_code
from torchld.graph import knowledge
from torchld.nvidia import drivers, gpus
from torchld.runtime.formats.file import Unloadable, parse
from torchld.runtime.formats.names import folded
from torchld.runtime.model.search import Search
from torchld.sources.catalog import Catalog, NamedFile
from torchld.sources.native_files import NativeFiles
from torchld.targets.target import Target

# A library often has a few kernels for just one GPU, and a few that were built with other options.
# It runs on a GPU if this share of its fat binaries does.
_ENOUGH = 0.1
_CUDA_IN_NAME = re.compile(r"-cu(?:da)?(\d\d)x?\b")


def _runs_on(code: gpu_code.Code, gpu: int) -> bool:
    """PTX also needs a driver that knows its version."""
    if code.suffix == "a":
        return gpu == code.architecture
    is_portable = bool(code.isa) and not code.suffix
    return gpu >= code.architecture and (
        is_portable or gpus.shares_machine_code(code.architecture, gpu)
    )


@dataclass(frozen=True)
class GpuFile:
    file: NamedFile
    code: gpu_code.GpuCode

    def driver_on(self, gpu: int) -> int | None:
        """The oldest driver with which it runs there: 0 if it has machine code, None if none."""
        needs = sorted(
            (min(usable), count)
            for codes, count in self.code.items()
            if (usable := [drivers.for_ptx(each.isa) for each in codes if _runs_on(each, gpu)])
        )
        enough = _ENOUGH * sum(self.code.values())
        totals = accumulate(count for _, count in needs)
        return next((driver for (driver, _), n in zip(needs, totals) if n >= enough), None)

    def may_run_on(self, gpu: gpus.Gpu) -> bool:
        """Tell whether it has machine code that runs on this Jetson with some JetPack releases."""
        built_for = {code.architecture for code in self.usual_code if not code.isa}
        return not built_for.isdisjoint(gpu.architecture.may_run)

    def needs_zstd(self, gpu: int | None) -> bool:
        """Whether it runs there, or with None anywhere, only if the driver unpacks zstd."""
        usable = [
            (all(each.is_zstd for each in fitting), count)
            for codes, count in self.code.items()
            if (fitting := [each for each in codes if gpu is None or _runs_on(each, gpu)])
        ]
        plain = sum(count for is_zstd, count in usable if not is_zstd)
        return plain < _ENOUGH * sum(self.code.values()) <= sum(count for _, count in usable)

    @property
    def is_specialised(self) -> bool:
        return all(code.suffix for code in self.usual_code)

    @cached_property
    def usual_code(self) -> set[gpu_code.Code]:
        enough = _ENOUGH * sum(self.code.values())
        return {
            code
            for code in frozenset().union(*self.code)
            if sum(count for codes, count in self.code.items() if code in codes) >= enough
        }


@dataclass(frozen=True)
class GpuBuild:
    file: NamedFile  # The one that speaks for it.
    files: Sequence[GpuFile]  # Those that have GPU code.
    cuda: int | None
    is_toolkit: bool  # Its libraries keep code outside their fat binaries too, so none is read.

    @property
    def name(self) -> str:
        return str(self.file.owner or self.file.name)

    @property
    def project(self) -> str:
        return self.file.owner.name if self.file.owner else self.file.name

    def driver_on(self, gpu: int) -> int | None:
        """The oldest driver with which any of its code runs there."""
        needs = [each.driver_on(gpu) for each in self.files] or [0]
        return min((each for each in needs if each is not None), default=None)

    def has_stand_in(self, file: GpuFile, gpu: int) -> bool:
        """Whether a library beside this one was built for just that kind of GPU."""
        return any(
            os.path.dirname(each.file.name) == os.path.dirname(file.file.name)
            and each.is_specialised
            and each.driver_on(gpu) == 0
            for each in self.files
        )

    def driver_for_all_on(self, gpu: int) -> int:
        """The oldest driver that compiles all of the PTX that it would use there."""
        needs = ((each, each.driver_on(gpu)) for each in self.files)
        return max((n for each, n in needs if n and not self.has_stand_in(each, gpu)), default=0)


def judged_by_release(builds: Sequence[GpuBuild]) -> list[GpuBuild]:
    """NVIDIA's own libraries count only if nothing else shows which CUDA is in use."""
    known = sorted((each for each in builds if each.cuda), key=_size, reverse=True)
    return [each for each in known if not each.is_toolkit] or known


def _size(build: GpuBuild) -> int:
    return sum(sum(each.code.values()) for each in build.files)


def read(
    search: Search, catalog: Catalog, files: NativeFiles, target: Target
) -> tuple[list[GpuBuild], list[str]]:
    """Return the builds, and the paths of the files whose GPU code cannot be read."""
    policy = search.policy
    # Projects that differ only in their CUDA, as x-cu12 and x-cu13 do, stand in for each other.
    families: dict[str, list[str]] = {}
    for path, header in files.headers.items():
        owner, name = catalog.owner(path), search.roots.relative(path)
        is_wanted = not policy.is_optional(name) or knowledge.cuda_release_of([header])
        if is_wanted and header.machine == target.machine and name not in policy.optional_by_user:
            families.setdefault(_CUDA_IN_NAME.sub("", owner.name) if owner else path, []).append(
                path
            )
    locked = set(map(knowledge.cuda_release, search.roots.libraries)) - {None}
    unreadable: list[str] = []
    builds = [
        x for paths in families.values() for x in _of(paths, locked, search, catalog, unreadable)
    ]
    return builds, unreadable


def _of(
    paths: Sequence[str],
    locked: set[int | None],
    search: Search,
    catalog: Catalog,
    unreadable: list[str],
) -> Iterator[GpuBuild]:
    releases = {path: _release(path, search, catalog) for path in paths}
    if locked.intersection(releases.values()):
        paths = [path for path in paths if releases[path] is None or releases[path] in locked]
    else:  # A package that has a build for each CUDA then takes none of them.
        paths = [p for p in paths if not search.policy.is_optional(search.roots.relative(p))]
    own = [path for path in paths if os.path.basename(path) not in search.policy.cuda]
    with_code = [
        GpuFile(catalog.file(path), code) for path in own if (code := _code(path, unreadable))
    ]
    with_code.sort(key=lambda each: sum(each.code.values()), reverse=True)
    linking = min(filter(releases.get, paths), key=lambda p: releases[p] or 0, default=None)
    if with_code or linking:
        isas = (code.isa for each in with_code for code in each.usual_code if code.isa)
        by_ptx = min((isa[0] + drivers.PTX_BEHIND_CUDA for isa in isas), default=None)
        file = with_code[0].file if with_code else catalog.file(str(linking))
        is_toolkit = not with_code and len(own) < len(paths)
        yield GpuBuild(file, with_code, releases[linking] if linking else by_ptx, is_toolkit)


def _release(path: str, search: Search, catalog: Catalog) -> int | None:
    owner = catalog.owner(path)
    in_name = owner and _CUDA_IN_NAME.search(owner.name)
    return (
        knowledge.cuda_release(folded(os.path.basename(path)))
        or knowledge.cuda_release_of([search.header(path)])
        or (int(in_name[1]) if in_name else None)
    )


def _code(path: str, unreadable: list[str]) -> gpu_code.GpuCode | None:
    try:
        return parse(path, gpu_code.read)
    except gpu_code.Unreadable:
        unreadable.append(path)
        return None
    except Unloadable:
        return None  # The loader reads no section headers, so the file may well load.
