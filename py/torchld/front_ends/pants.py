"""The main of Pants' `torch_check_test`. It runs in a sandbox that holds the packaged binaries."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchld import settings, sources
from torchld.checking import checks
from torchld.checking.request import Request
from torchld.errors import InputError, exit_status
from torchld.front_ends import build_tools
from torchld.report import text, wording
from torchld.rules import fixes
from torchld.sources import pex

_RELOCK = "and run `pants generate-lockfiles`."
_WORDING: wording.FixWording = {
    **build_tools.WORDING,
    fixes.AddModule: lambda fix: (
        f"Add the project that has `{fix.module}` to the resolve, {_RELOCK} If the resolve has it"
        " already, name that module in the requirement's `modules`, so that Pants can infer it."
    ),
    fixes.AddRequirements: lambda fix: f"Add {wording.quoted(fix.pins)} to the resolve, {_RELOCK}",
    fixes.ChangePins: lambda fix: f"Pin {wording.quoted(fix.pins)}, {_RELOCK}",
    fixes.UseEnvStrategy: lambda fix: 'Set `strategy="env"` on the `torch_pex_binary`.',
}


def main() -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("--has-settings", action="store_true")
    parser.add_argument("--strict", action="store_true")
    parser.add_argument("--live", action=argparse.BooleanOptionalAction)
    parser.add_argument("--platform")
    parser.add_argument("--has-image", action="store_true")
    parser.add_argument("--gpu", dest="gpus", action="append")
    parser.add_argument("--driver")
    parser.add_argument("--timeout", type=float)
    with tempfile.TemporaryDirectory(prefix="torchld-") as store:
        return exit_status(lambda: _check(parser.parse_args(), Path(store)))


def _check(options: argparse.Namespace, store: Path) -> int:
    entries = list(_sandbox(Path()))
    binaries = [each for each in entries if sources.is_pex(each) and not _is_scie(each)]
    if not binaries:
        raise InputError("`binaries` must name torch_pex_binary or pex_binary targets")
    chosen = settings.Settings()
    if options.has_settings:
        files = [path for path in entries if path.name in settings.FILE_NAMES]
        if not files:
            raise InputError(
                f"`settings` must be a file target for {' or '.join(settings.FILE_NAMES)}"
            )
        chosen = settings.load(str(min(files, key=lambda path: len(path.parts))))
    for binary in (each for each in binaries if chosen.opens and not pex.settings(each).opens):
        raise InputError(f"{binary} would not get the `opens` of the check. Give it `settings` too")
    if chosen.image and not options.has_image:
        raise InputError(
            "Pants cannot see the `image` of the settings. Name it in the field `image` too"
        )
    declared = {key: getattr(options, key) for key in ("strict", "platform", "gpus", "driver")}
    chosen = chosen.overridden(image=options.has_image and _image(entries), **declared)
    status = 0
    for binary in binaries:
        request = Request(
            [str(binary)],
            chosen,
            live=options.live,
            import_seconds=build_tools.import_seconds(options.timeout),
            is_test=True,
            shares_settings=True,
            wording=_WORDING,
            store=store,
        )
        report = checks.check(request)
        print(f"{binary}\n{text.render(report)}")
        status = status or report.status
    return status


def _is_scie(path: Path) -> bool:
    """With `scie`, Pants also packages a native program that holds a copy of the PEX."""
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _image(entries: list[Path]) -> str:
    found = [path.parent for path in entries if path.name == "oci-layout"]
    found = found or [path for path in entries if {".tar", ".tgz"} & set(path.suffixes)]
    if len(found) != 1:
        raise InputError("`image` must give one tar, or the files of one OCI layout")
    return str(found[0])


def _sandbox(folder: Path) -> Iterator[Path]:
    """The files and PEX folders that the test depends on. Our own, and Pants', are left out."""
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith((".", "_runnable_dependency_")):
            continue
        if path.is_dir() and not sources.is_pex(path):
            yield from () if path.is_symlink() else _sandbox(path)
        else:
            yield path


if __name__ == "__main__":
    sys.exit(main())
