"""Reads the text files that people write, as their editors and shells save them."""

from __future__ import annotations

import codecs
import sys
from pathlib import Path

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def read(file: Path, max_bytes: int) -> str:
    """Raises `OSError` or `ValueError`."""
    if file.is_fifo() and not str(file).startswith("/dev/"):
        raise ValueError("it is not a regular file")
    with file.open("rb") as stream:
        data = stream.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"it is over {max_bytes >> 20} MiB")
    is_utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def parse_toml(text: str) -> dict[str, Any]:
    # Imported here, to keep it out of a `torchld run` that has no settings.
    if sys.version_info >= (3, 11):
        import tomllib
    else:
        import tomli as tomllib
    return tomllib.loads(text)
