"""Mends each install of a lock, and prints the result."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from torchld.errors import InputError
from torchld.front_ends import checks
from torchld.front_ends.fix import attempts, output, search
from torchld.front_ends.request import Request


def run(requests: Sequence[Request], *, tries: int, to: str | None, as_json: bool) -> int:
    if (file := requests[0].lock) is None:
        raise InputError("name the lock to mend, such as uv.lock or requirements.txt")
    if to and os.path.realpath(to) == os.path.realpath(file.name):
        raise InputError(f"{to}: fix changes none of your files. Give --output another name")
    requests = [each._replace(shares_settings=len(requests) > 1) for each in requests]
    every = [(request, attempts.attempt(request)) for request in requests]
    starts = [each for each in every if not checks.is_empty(each[1].report)]
    if not starts:
        raise checks.nothing_checked(every[0][1].report)
    if to and len(starts) > 1:
        raise InputError(
            f"{file.name}: --output takes one install. Choose it with --extra, --group, --python"
            " and --platform"
        )
    outcomes = [search.mend(request, start, tries) for request, start in starts]
    if to and (mended := outcomes[0].mended):
        Path(to).write_text(output.as_requirements(file, mended.attempt.lock), "utf-8")
    texts = (output.as_text(file, each) for each in outcomes)
    sys.stdout.write(output.as_json(file, outcomes) if as_json else "\n".join(texts))
    return int(not all(each.mended for each in outcomes))
