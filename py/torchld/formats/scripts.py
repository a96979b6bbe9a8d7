"""What the start of a script says about its interpreter."""

from __future__ import annotations

import os
import re

FIRST_LINE_BYTES = 256  # All that Linux reads of a script.


def interpreters(start: bytes) -> list[str]:
    """That on its first line, and the program that `env` is to look for."""
    line = os.fsdecode(start[:FIRST_LINE_BYTES].partition(b"\n")[0])
    words = re.findall(r"[^ \t]+", line[2:]) if line.startswith("#!") else []
    rest = [x for x in words[1:] if not x.startswith("-") and "=" not in x]
    return words[:1] + rest[:1] if words and os.path.basename(words[0]) == "env" else words[:1]


def is_python(start: bytes) -> bool:
    """An installer names Python on the second line if its path is too long for the first."""
    return bool(re.match(rb"#!.*(\n'''exec' .*)?\bpython", start))
