"""Unpacks the image that the user has named, or finds it already unpacked in the store."""

from __future__ import annotations

import hashlib
import itertools
import os
import re
import shutil
import sys
import tarfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import NamedTuple

from torchld.errors import InputError
from torchld.runtime import disk
from torchld.sources.images import formats, streams
from torchld.sources.images.layers import Layers, apply_layers
from torchld.sources.store import Store
from torchld.sources.unpacker import Unpacker

# Some tools leave out a layer's last padding and its end marker, and container runtimes accept such
# a layer. So these zeros are appended to every layer.
_TAR_END = bytes(3 * tarfile.BLOCKSIZE)
_CREDENTIALS = re.compile(
    r"^/etc/(g?shadow-?|ssh/.*|ssl/private/.*|apt/auth\.conf.*)$|/run/secrets/|/(pip\.conf|uv\.toml)$"
)
_PROGRAM_FILES = re.compile(r"/(bin|lib|lib64|[^/]*-packages)/|/pyvenv\.cfg$")


class UnpackedImage(NamedTuple):
    """Where an image's files have been unpacked, and the image's configuration."""

    # The folder into which it was unpacked.
    root: str
    config: formats.ImageConfig
    # If the user has named a root file system's folder, this is that folder. It has all the files,
    # whereas `root` has only the parts that a check reads.
    whole_root: str = ""


def unpack(
    image_name: str,
    store: Store,
    machine: Callable[[], str],
    *,
    with_python: bool,
    names_to_keep: Sequence[str] = (),
    to_run: bool = False,
) -> UnpackedImage:
    """Unpack the image `PATH` or `PATH:TAG`, keeping only what a check reads.

    `machine` is called to choose among images for several machines. `with_python` also keeps Python
    sources and metadata. Files whose base name is in `names_to_keep` are kept unchanged.

    `to_run` says that programs will run in the image. Then every file is kept unchanged, unless it
    may hold a secret. That is not needed for a plain folder, which already has all the files.
    """
    path, tag = _split_path_and_tag(image_name)
    if sys.platform == "win32":
        raise InputError(f"{image_name}: an image cannot be read on Windows; check it from Linux")
    with wrap_errors(f"{image_name}: not a readable image"), ExitStack() as stack:
        layout = formats.open_layout(path, store.scratch, stack)
        image = formats.choose_image(layout, tag, machine) if layout else None
        is_folder = path.is_dir() and not image
        keeps_all = to_run and not is_folder

        def is_kept_whole(name: str) -> bool:
            return (keeps_all and not may_be_secret(name)) or os.path.basename(
                name
            ) in names_to_keep

        def make_unpacker() -> Unpacker:
            return Unpacker(is_kept_whole, is_image=True, with_python=with_python)

        def add(layers: Layers) -> None:
            if layout and image:
                for layer in image.layers:
                    with wrap_errors(f"{image_name}: cannot read its layer {layer.name}"):
                        _add_layer(layers, layout, layer)
            elif path.is_dir():
                layers.add_folder(path)
            else:
                with path.open("rb") as file:
                    layers.add_tar(streams.read_members(file, formats.file_size(file)))

        def fill(folder: Path) -> None:
            apply_layers(folder / "contents", make_unpacker, add).write(folder / "root")
            shutil.rmtree(folder / "contents")

        if image:
            identity: object = [(layer.digest, layer.diff_id) for layer in image.layers]
        elif path.is_dir():
            # A folder is never stored. Only reading all of it could show that it is unchanged.
            identity = None
            store = Store(None, store.scratch)
        else:
            identity = disk.file_signature(str(path))
        key = hashlib.sha256(
            repr((identity, with_python, keeps_all or names_to_keep)).encode()
        ).hexdigest()
        root = store.find_or_create(f"image-{key[:32]}", fill) / "root"
        config = image.config if image else formats.ImageConfig({})
        return UnpackedImage(str(root), config, os.path.realpath(path) if is_folder else "")


def may_be_secret(path: str) -> bool:
    """Return whether a file must stay out of the cache, as credentials and hidden files must.

    A hidden folder may also hold programs, as `.venv` does. Those are not secret.
    """
    is_hidden = "/." in path and not _PROGRAM_FILES.search(path)
    return is_hidden or bool(_CREDENTIALS.search(path)) or os.path.basename(path).startswith(".env")


def _add_layer(layers: Layers, layout: formats.Layout, layer: formats.LayerBlob) -> None:
    with layout.open(layer.name) as file:
        chunks = streams.read_chunks(file, formats.file_size(file), layer.digest, layer.diff_id)
        layers.add_tar(streams.read_streamed_members(itertools.chain(chunks, [_TAR_END])))


def _split_path_and_tag(text: str) -> tuple[Path, str]:
    """Split `PATH[:TAG]`. Both parts may contain colons, so find a PATH that exists."""
    ends = [len(text), *(index for index, character in enumerate(text) if character == ":")]
    for end in ends:
        if os.path.isdir(text[:end]) or os.path.isfile(text[:end]):
            return Path(text[:end]), text[end + 1 :]
    if os.path.exists(text):
        raise InputError(f"{text}: an image must be a regular file or a folder")
    raise InputError(
        f"{text}: no such file or folder. No registry is asked, so first save the image, as"
        " `docker save -o image.tar NAME` does"
    )


@contextmanager
def wrap_errors(subject: str) -> Iterator[None]:
    """Turn any error from reading damaged input into an `InputError` that starts with `subject`."""
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"{subject} ({error.strerror or error})") from error
    except (ValueError, EOFError, OverflowError, tarfile.TarError, zlib.error) as error:
        raise InputError(f"{subject} ({error})") from error
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{subject} (its description is damaged: {error!r})") from error
