"""The main of Pants' `torch_check_test`. It runs in a sandbox that holds the packaged binaries."""

from __future__ import annotations

import argparse
import os
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from torchld import errors, settings, sources
from torchld.checking import checks
from torchld.checking.request import Request
from torchld.errors import InputError, run_main
from torchld.front_ends import build_tools
from torchld.report import text, wording
from torchld.rules import fixes
from torchld.sources import pex

_RELOCK = "and run `pants generate-lockfiles`."
_FIX_WORDING: wording.FixWording = {
    **build_tools.FIX_WORDING,
    fixes.AddModule: lambda fix: (
        f"Add the project that has `{fix.module}` to the resolve, {_RELOCK} If the resolve has it"
        " already, name that module in the requirement's `modules`, so that Pants can infer it."
    ),
    fixes.AddRequirements: lambda fix: (
        f"Add {wording.quote_pins(fix.pins)} to the resolve, {_RELOCK}"
    ),
    fixes.ChangePins: lambda fix: f"Pin {wording.quote_pins(fix.pins)}, {_RELOCK}",
    fixes.UseEnvStrategy: lambda fix: 'Set `strategy="env"` on the `torch_pex_binary`.',
}


def main() -> int:
    """Run the check with the options that `torchld_pants.check_test` puts on the command line."""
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
        return run_main(lambda: _check_binaries(parser.parse_args(), Path(store)))


def _check_binaries(options: argparse.Namespace, store: Path) -> int:
    """Check each PEX in the sandbox on its own, print the reports, and return the exit status."""
    inputs = list(_list_inputs(Path()))
    binaries = [path for path in inputs if sources.is_pex(path) and not _is_scie(path)]
    if not binaries:
        raise InputError("`binaries` must name torch_pex_binary or pex_binary targets")
    check_settings = _load_settings(options, inputs, binaries)
    statuses = []
    for binary in binaries:
        request = Request(
            [str(binary)],
            check_settings,
            live=options.live,
            import_seconds=build_tools.import_timeout(options.timeout),
            is_test=True,
            is_from_build_tool=True,
            wording=_FIX_WORDING,
            store=store,
        )
        report = checks.check(request)
        print(f"{binary}\n{text.render(report)}")
        statuses.append(report.status)
    return errors.worst_status(statuses)


def _load_settings(
    options: argparse.Namespace, inputs: list[Path], binaries: list[Path]
) -> settings.Settings:
    """Return the settings from the test's settings file, overridden by the test's own fields."""
    from_file = settings.Settings()
    if options.has_settings:
        files = [path for path in inputs if path.name in settings.FILE_NAMES]
        if not files:
            raise InputError(
                f"`settings` must be a file target for {' or '.join(settings.FILE_NAMES)}"
            )
        from_file = settings.load(str(min(files, key=lambda path: len(path.parts))))
    for binary in binaries:
        if from_file.opens and not pex.read_settings(binary).opens:
            raise InputError(
                f"{binary} would not get the `opens` of the check. Give it `settings` too"
            )
    if from_file.image and not options.has_image:
        raise InputError(
            "Pants cannot see the `image` of the settings. Name it in the field `image` too"
        )
    return from_file.with_overrides(
        image=_find_image(inputs) if options.has_image else None,
        strict=options.strict,
        platform=options.platform,
        gpus=options.gpus,
        driver=options.driver,
    )


def _is_scie(path: Path) -> bool:
    """Return whether a path is a scie, which is a native program that holds a copy of a PEX.

    For a binary with the field `scie`, Pants packages such a program beside the PEX itself.
    """
    if path.is_dir():
        return False
    with path.open("rb") as file:
        return file.read(4) == b"\x7fELF"


def _find_image(inputs: list[Path]) -> str:
    """Return the path of the one OCI layout, or else of the one tar, among the test's inputs."""
    images = [path.parent for path in inputs if path.name == "oci-layout"]
    if not images:
        images = [path for path in inputs if {".tar", ".tgz"} & set(path.suffixes)]
    if len(images) != 1:
        raise InputError("`image` must give one tar, or the files of one OCI layout")
    return str(images[0])


def _list_inputs(folder: Path) -> Iterator[Path]:
    """Yield the files and PEX folders that the test depends on.

    The checker's own PEX is left out, and so are the files that Pants puts in every sandbox.
    """
    for name in sorted(os.listdir(folder)):
        path = folder / name
        if name.startswith((".", "_runnable_dependency_")):
            continue
        if not path.is_dir() or sources.is_pex(path):
            yield path
        elif not path.is_symlink():
            yield from _list_inputs(path)


if __name__ == "__main__":
    sys.exit(main())
