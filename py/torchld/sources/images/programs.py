"""Unpacks the tars and zips among the PATHs as layers, and finds the program that they hold."""

from __future__ import annotations

import os
import re
import shutil
import tempfile
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path

from torchld import sources
from torchld.errors import InputError
from torchld.runtime import disk
from torchld.sources import archive_names, archives, wheels
from torchld.sources.images import formats, kept_layers, streams, unpacking
from torchld.sources.images.layers import Layers, apply_layers
from torchld.sources.images.unpacking import wrap_errors
from torchld.sources.install import Install, Unreachable
from torchld.sources.store import Store
from torchld.sources.unpacker import Unpacker

_UNPACKS_ITSELF = re.compile(r"extract|unpack")


@dataclass(frozen=True)
class Archives:
    """Unpacks the archives that the user has named, and turns them into an `Install`."""

    scratch: Path
    platform: str | None
    # Whether to keep every byte of every file, so that the program can be imported.
    keeps_all: bool
    # Opens the store. It is called only when the store is needed.
    store: Callable[[], Store]
    depth: int = 0  # How many other archives these archives lie inside.

    def unpack(self, packed: Sequence[Path]) -> Install:
        """Unpack wheels, PEX files, tars and zips. A path may also lead into a tar or a zip.

        All tars are applied on top of each other, because one program is often split into several
        layers. Each zip is a program of its own.
        """
        # For each program, its archives and the paths that were named inside each. The key is the
        # zip, or None for the program that all the tars make up.
        programs: dict[Path | None, dict[Path, list[Path]]] = {}
        others = []
        for path in packed:
            file = archive_names.find_enclosing_archive(path)
            if file is None or sources.is_pex(path):
                others.append(path)
                continue
            key = None if archive_names.is_tar(file.name) else file
            paths_inside = programs.setdefault(key, {}).setdefault(file, [])
            if path != file:
                paths_inside.append(path.relative_to(file))
        install = Install()
        for paths_by_file in programs.values():
            inside = [path for paths in paths_by_file.values() for path in paths]
            install += self._unpack_program(list(paths_by_file), inside)
        if others:
            install += archives.unpack(
                others, self._new_folder(), self.platform, keeps_all=self.keeps_all
            )
        return install

    def unpack_image(
        self,
        image: str,
        paths: Sequence[str],
        store: Store,
        machine: Callable[[], str],
        *,
        with_python: bool,
    ) -> tuple[unpacking.UnpackedImage, Install]:
        """Unpack an image. Return it, and the `Install` of the program at `paths` inside it."""
        names = [os.path.basename(os.path.normpath(path)) for path in paths]
        if any(
            archive_names.is_archive_name(name) or name.endswith((".pex", ".whl")) for name in names
        ):
            # A PATH names an archive inside the image, which must be kept whole. That takes
            # gigabytes and changes with each build, so unpack to scratch and not into the store.
            store = Store(None, self._new_folder())
        unpacked = unpacking.unpack(
            image,
            store,
            machine,
            with_python=with_python,
            names_to_keep=names,
            to_run=self.keeps_all,
        )
        if not paths:
            return unpacked, Install()
        places = tuple(unpacked.root + os.path.normpath(path) for path in paths)
        base = Install(
            scratch_names=((f"{unpacked.root}/", "/"), (unpacked.root, "/")), in_image=places
        )
        for path, place in zip(paths, places):
            if not os.path.exists(place):
                raise InputError(
                    f"{path}: no such file or folder on this machine, and no program at that path"
                    f" in {image}"
                )
        return unpacked, self._resolve(places, Path(unpacked.root), base)

    def _resolve(self, paths: Sequence[str], top: Path, base: Install) -> Install:
        """Resolve paths in the unpacked folder `top`, and add `base` to the result.

        An error names each file as the user knows it, and not by its scratch path.
        """
        try:
            return sources.resolve(paths, None, self.unpack, deep=True, top=top) + base
        except InputError as error:
            raise InputError(base.restore_given_names(str(error))) from error

    def _unpack_program(self, files: Sequence[Path], inside: Sequence[Path]) -> Install:
        """Unpack the archives of one program. `inside` has the paths that were named in them."""
        if self.depth > 1:
            raise InputError(f"{files[0]}: it is inside two other archives; unpack the outer one")
        top, layers = self._update_stored_copy(files) or self._unpack_to_scratch(files)
        links = tuple((f"/{path}", target) for path, target in layers.tree.broken_links())
        name = "+".join(file.name for file in files) if len(files) < 3 else "layers"
        base = Install(scratch_names=((str(top), name),))
        paths = [str(top / path) for path in inside] or [str(top)]
        if _is_run_in_place(files[0], top):
            base += Install(unreachable=(Unreachable("zip", str(top)),))
        install = replace(self, depth=self.depth + 1)._resolve(paths, top, base)
        if archive_names.is_tar(files[0].name):
            install += Install(tars=(str(top),), outer_links=links)
        else:  # A zip is started by its own `#!` line, or by a Python that it is given to.
            install = install._replace(start=())
        # An archive of wheel files is not yet a program, so it may still get a launcher. Any other
        # archive has none, unless `_resolve` has found one, in which case `+` keeps that answer.
        return install if install.unpacked else install + Install(has_launcher=False)

    def _update_stored_copy(self, files: Sequence[Path]) -> tuple[Path, Layers] | None:
        """Use the store for layers that torchld wrote. Return None if the store does not apply.

        The store holds whole files, which only a check that imports needs.
        """
        if self.depth or not (self.keeps_all and archive_names.is_tar(files[0].name)):
            return None
        with _wrap_unpack_errors(files):
            return kept_layers.unpack(files, self.store())

    def _unpack_to_scratch(self, files: Sequence[Path]) -> tuple[Path, Layers]:
        """Unpack the files into a scratch folder. Return that folder, and their tree."""

        def add(layers: Layers) -> None:
            for file in files:
                if archive_names.is_tar(file.name):
                    with wrap_errors(f"{file}: not a readable tar"), file.open("rb") as source:
                        layers.add_tar(streams.read_members(source, formats.file_size(source)))
                else:
                    with wheels.open_zip(file, "zip") as archive:
                        layers.add_zip(archive)

        top = self._new_folder() / "files"
        contents = top.with_name("contents")
        with _wrap_unpack_errors(files):
            layers = apply_layers(contents, lambda: Unpacker(self._is_kept_whole), add)
            layers.write(top)
        shutil.rmtree(contents)
        top_names = set(os.listdir(top))
        if not top_names or top_names & {"manifest.json", "oci-layout"}:
            with files[0].open("rb") as source:
                if archive_names.is_tar(files[0].name) and formats.starts_as_an_image(source):
                    raise InputError(f"{files[0]}: it is an image, so give it with --image")
        return top, layers

    def _is_kept_whole(self, path: str) -> bool:
        """Return whether to keep all of a file. A nested archive is always kept, to be unpacked."""
        return self.keeps_all or path.endswith((".whl", ".pex", ".pyz"))

    def _new_folder(self) -> Path:
        return Path(os.path.realpath(tempfile.mkdtemp(dir=self.scratch)))


def _wrap_unpack_errors(files: Sequence[Path]) -> AbstractContextManager[None]:
    return wrap_errors(f"{' and '.join(map(str, files))}: cannot unpack it")


def _is_run_in_place(file: Path, top: Path) -> bool:
    """Return whether Python imports straight from a zip, as from one that `zipapp` has made.

    The zips of Bazel and shiv do not count, because they first unpack themselves to a folder.
    """
    if not ((top / "__main__.py").is_file() and archive_names.is_runnable_zip(file)):
        return False
    is_from_shiv = (top / "_bootstrap").is_dir()
    return not (
        is_from_shiv or _UNPACKS_ITSELF.search(disk.read_text_or_empty(str(top), "__main__.py"))
    )
