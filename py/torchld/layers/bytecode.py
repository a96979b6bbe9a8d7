"""Has the program's own interpreter compile a layer's Python. None of that code is run."""

from __future__ import annotations

import json
import os
import posixpath
import subprocess
from collections.abc import Sequence
from pathlib import Path

from torchld.errors import InputError
from torchld.layers import entries
from torchld.layers.entries import Entry

# A hash, and not a date, tells Python that the bytecode is still that of its source.
_COMPILE = """
import json, py_compile, sys
mode = py_compile.PycInvalidationMode.CHECKED_HASH
for source, result, name in json.load(sys.stdin):
    py_compile.compile(source, result, name, optimize=0, invalidation_mode=mode, quiet=2)
print(sys.implementation.cache_tag)
"""


def can_run(python: str) -> bool:
    try:
        return not _run(python, [], None).returncode
    except OSError:
        return False


def added(python: str, layer: Sequence[Entry], scratch: str) -> list[Entry]:
    """One process for each layer, so that no other layer has a part in its bytes."""
    sources = [each for each in layer if each.name.endswith(".py") and each.source]
    jobs = [
        (os.path.abspath(x.source), f"{scratch}/{n}", f"/{x.name}") for n, x in enumerate(sources)
    ]
    if (done := _run(python, jobs, scratch)).returncode:
        cause = done.stderr.strip().rpartition("\n")[2]
        raise InputError(f"{python} could not compile the program's Python: {cause}")
    found = {each.name: each for each in layer}
    for source, (_, result, _) in zip(sources, jobs):
        folder, file = posixpath.split(source.name)
        name = f"{folder}/__pycache__/{Path(file).stem}.{done.stdout.split()[-1]}.pyc"
        if os.path.exists(result):  # A file that does not parse is passed over.
            found[name] = entries.of_file(name, source.part, result)._replace(is_executable=False)
    return sorted(found.values(), key=lambda each: each.name)


def _run(
    python: str, jobs: Sequence[tuple[str, str, str]], folder: str | None
) -> subprocess.CompletedProcess[str]:
    variables = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
    return subprocess.run(
        [python, "-S", "-B", "-W", "ignore", "-c", _COMPILE],
        input=json.dumps(jobs),
        capture_output=True,
        text=True,
        errors="replace",
        cwd=folder or "/",
        env={**variables, "PYTHONHASHSEED": "0"},  # Before Python 3.11, it orders the sets.
    )
