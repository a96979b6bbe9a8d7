"""Compiles a wheel's Python into one file, which `runtime/launcher/bytecode.py` reads.

It runs as a script and imports nothing of torchld, so that an upgrade compiles nothing again.
"""

from __future__ import annotations

import marshal
import os
import sys
import warnings
from importlib.util import MAGIC_NUMBER, source_hash

_UNCHECKED_HASH = (1).to_bytes(4, "little")  # The flags of such a `.pyc` file, by PEP 552.


def main(output: str, list_file: str) -> None:
    warnings.simplefilter("ignore")
    with open(list_file, "rb") as file:
        paths = file.read().splitlines()
    index: dict[bytes, tuple[int, int]] = {}
    with open(output, "wb") as archive:
        for path in paths:
            with open(os.fsdecode(path), "rb") as file:
                source = file.read()
            if (key := source_hash(source)) not in index and (code := _compiled(source)):
                start = archive.tell()
                index[key] = start, archive.write(MAGIC_NUMBER + _UNCHECKED_HASH + key + code)
        size = archive.write(marshal.dumps(index))
        archive.write(size.to_bytes(4, "little") + MAGIC_NUMBER)


def _compiled(source: bytes) -> bytes:
    """Empty for a file that this Python does not take. The import gives the code its file name."""
    try:
        return marshal.dumps(compile(source, "", "exec", dont_inherit=True, optimize=0))
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return b""


if __name__ == "__main__":
    main(*sys.argv[1:])
