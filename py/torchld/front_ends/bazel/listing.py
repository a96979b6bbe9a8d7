"""Reads a listing, in which `rules/private/listing.bzl` describes targets, and checks them."""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import sysconfig
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any

import torchld
from torchld.checking import checks
from torchld.checking.request import Request
from torchld.errors import InputError
from torchld.front_ends import build_tools
from torchld.front_ends.bazel import layers
from torchld.graph.build import Graph
from torchld.report import text, wording
from torchld.report.report import Report
from torchld.rules import fixes
from torchld.runtime.launcher.entry.bazel import settings_text
from torchld.runtime.launcher.entry.runfiles import Runfiles
from torchld.runtime.model import settings as launch_settings
from torchld.settings import Settings
from torchld.sources import Install, interpreters, runfiles_trees

_FIX_WORDING: wording.FixWording = {
    **build_tools.FIX_WORDING,
    fixes.AddModule: lambda fix: (
        f"Add the target that has `{fix.module}` to the `deps` of the target that imports it."
        " For a wheel, that is `@pypi//PROJECT`."
    ),
    fixes.AddRequirements: lambda fix: (
        f"{wording.DEFAULT_FIX_WORDING[fixes.AddRequirements](fix)}"
        " If the lock has it already, add it to `deps`,"
        " or lock with `--no-strip-extras`: rules_python follows cuda-toolkit[...] only if the lock"
        " names the extras."
    ),
    fixes.UseEnvStrategy: lambda fix: 'Set `strategy = "env"` on the target.',
}


@dataclass
class ListedTarget:
    """One target to check: a Python binary, test or library, or the tars of a program.

    Its files and folders are named by their paths in a runfiles tree.
    """

    label: str
    # Its launcher's settings, as the arguments of `settings_text`. None if it has no launcher.
    launch: dict[str, str] | None = None
    # True for a binary or a test. A library is checked as if its program will have the launcher.
    is_program: bool = False
    import_roots: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    # The folders of its first-party data. A check needs the folders, but reads no file in them.
    folders: list[str] = field(default_factory=list)
    main_files: list[str] = field(default_factory=list)
    main_module: str = ""
    bytecode: str = ""  # The file that names the archives of its wheels' bytecode.
    python: str = ""  # The path of its interpreter on disk, if the check may import.
    uses_host_python: bool = False  # Its toolchain has no interpreter, and names the host's.
    is_tars: bool = False  # Its files are tars.
    is_image_layers: bool = False  # It is a `torch_image_layers`, which also gets a size report.
    size_report: str = ""  # That report's text, once `check_targets` has made it.


@dataclass
class ParsedListing:
    """The contents of a listing: the targets to check, and the options of the check."""

    workspace: str = ""
    platform: str = ""  # The wheel tag of Bazel's target platform, if it has one.
    options: dict[str, Any] = field(default_factory=dict)  # The attributes of the check's test.
    targets: list[ListedTarget] = field(default_factory=list)

    def runfiles_path(self, short_path: str) -> str:
        """Convert the `short_path` of a Bazel file to its path from the top of a runfiles tree."""
        return posixpath.normpath(f"{self.workspace}/{short_path}")

    @property
    def files(self) -> set[str]:
        """The files of all the targets, and the settings files of their launchers."""
        files: set[str] = set()
        for target in self.targets:
            files.update(target.files)
            if target.launch and target.launch["stored"]:
                files.add(target.launch["stored"])
        return files


def read_listing(path: str, locate: Callable[[str], str] = str) -> ParsedListing:
    """Parse a listing. `locate` finds an interpreter among the runfiles of a test.

    Each line has a keyword and a value, as in `file app/train.py`. The lines after a `target` line
    describe that target.
    """
    listing = ParsedListing()
    for line in os.fsdecode(Path(path).read_bytes()).split("\n")[:-1]:
        keyword, _, value = line.partition(" ")
        if keyword == "workspace":
            listing.workspace = value
        elif keyword == "platform":
            listing.platform = value
        elif keyword == "options":
            listing.options = json.loads(value)
        elif keyword == "target":
            listing.targets.append(ListedTarget(value))
        else:
            _read_target_line(listing, keyword, value, locate)
    return listing


def _read_target_line(
    listing: ParsedListing, keyword: str, value: str, locate: Callable[[str], str]
) -> None:
    """Add what one line of a listing says to the manifest's last target."""
    target = listing.targets[-1]
    if keyword == "launch":
        target.launch = json.loads(value)
    elif keyword == "program":
        target.is_program = True
    elif keyword == "tars":
        target.is_tars = True
        target.is_image_layers = value == "layers"
    elif keyword == "import":
        target.import_roots.append(value)
    elif keyword == "folder":
        target.folders.append(listing.runfiles_path(value))
    elif keyword == "main":
        target.main_files.append(listing.runfiles_path(value))
    elif keyword == "module":
        target.main_module = value
    elif keyword == "bytecode":
        target.bytecode = listing.runfiles_path(value)
    elif keyword == "python":
        # The interpreter is a path on the host, or a runfile, or a path below a runfile's folder.
        location = json.loads(value)
        parts = [locate(location["runfile"])] if location["runfile"] else []
        if location["path"]:
            parts.append(location["path"])
        target.python = os.path.join(*parts)
        target.uses_host_python = not location["runfile"]
    else:
        target.files.append(listing.runfiles_path(value))


def check_targets(
    listing: ParsedListing,
    runfiles: Runfiles,
    settings: Settings,
    image: str,
    launch_overrides: str = "",
    *,
    live: bool | None,
) -> Iterator[tuple[ListedTarget, Report]]:
    """Check each target of the manifest on its own, and yield the target with its report.

    `launch_overrides` has the check's own attributes, such as `strategy`, in the launcher's format.
    They are applied on top of each target's launcher settings.
    """
    if settings.image and not image:
        raise InputError(
            "Bazel cannot see the `image` of the settings. Name it as a label too, with the"
            " attribute `image` or with --@rules_pytorch//rules:image"
        )
    settings = settings._replace(image=image.removesuffix("/index.json") or None)
    is_cross_build = listing.platform not in ("", sysconfig.get_platform().replace("-", "_"))
    cross_platform = listing.platform if is_cross_build else None

    def build_request(target: ListedTarget) -> Request:
        if target.launch:  # The check must use the settings that this target's launcher will use.
            launch_text = settings_text(runfiles, **target.launch)
        else:
            launch_text = settings.for_launcher().to_text()
        launch = launch_settings.parse(launch_text + launch_overrides)
        if target.is_tars:
            given: list[str] | Install = [runfiles.locate(name) for name in target.files]
        else:
            given = _build_install(target, runfiles, cross_platform, has_image=bool(image))
        return Request(
            given,
            _with_launch_settings(settings, launch),
            live=live,
            import_seconds=build_tools.import_timeout(float(os.environ.get("TEST_TIMEOUT", 0))),
            is_test=True,
            is_from_build_tool=True,
            wording=_FIX_WORDING,
            store=Path(store),
            launch=launch,
        )

    with tempfile.TemporaryDirectory(prefix="torchld-") as store:
        plain_reports = checks.check_each(
            build_request(target) for target in listing.targets if not target.is_image_layers
        )
        for target in listing.targets:
            if target.is_image_layers:
                yield _check_image_layers(target, build_request(target))
            else:
                yield target, next(plain_reports)


def _with_launch_settings(settings: Settings, launch: launch_settings.LaunchSettings) -> Settings:
    """Return the check's settings, with the values that say how a program is launched replaced."""
    keys = ("strategy", "opens", "dll_folders", "toolkit")
    values = {key: getattr(launch, key) for key in keys}
    values["toolkit"] = launch.toolkit or None
    return settings._replace(**values).validated()


def _build_install(
    target: ListedTarget, runfiles: Runfiles, cross_platform: str | None, *, has_image: bool
) -> Install:
    """Describe a Python target's files and interpreter for the checker.

    `cross_platform` is the tag of Bazel's target platform, if that is not this machine's.
    """
    # In an image, a program that uses the host's Python gets the image's Python, and not ours.
    gets_python_of_image = has_image and target.uses_host_python
    if target.python and not cross_platform and not gets_python_of_image:
        python = _inspect_interpreter(target.python)
    else:
        python = Install()
    mains = [runfiles.locate(name) for name in target.main_files]
    if target.main_module:
        mains.append(target.main_module)
    source_roots = runfiles_trees.find_source_roots(runfiles, target.import_roots)
    if target.launch:  # The program can import torchld, which is not among the listed files.
        source_roots += (str(Path(torchld.__file__).parents[1]),)
    files = runfiles_trees.from_files(runfiles, target.import_roots, target.files)
    return python + files._replace(
        has_launcher=bool(target.launch) if target.is_program else None,
        built_for=cross_platform,
        # The report shows paths from the top of the runfiles tree, without the temporary folder.
        scratch_names=((os.path.join(runfiles.tree, ""), ""),),
        mains=tuple(mains),
        bytecode=runfiles.locate(target.bytecode) if target.bytecode else "",
        source_roots=source_roots,
    )


@cache
def _inspect_interpreter(python: str) -> Install:
    """Return an install that has only this Python, or an empty one if it does not run here."""
    with contextlib.suppress(InputError):
        return interpreters.without_packages(python)
    return Install()


def _check_image_layers(target: ListedTarget, request: Request) -> tuple[ListedTarget, Report]:
    """Check a `torch_image_layers`. Return the target with its size report, and the report."""

    def build_reports(graph: Graph) -> tuple[ListedTarget, Report]:
        assert isinstance(request.inputs, list)
        size_report = layers.render_size_report(request.inputs, graph)
        return replace(target, size_report=size_report), checks.report_with_causes(graph, request)[
            0
        ]

    return checks.with_graph(request, build_reports)


def render_report(target: ListedTarget, report: Report, *, verbose: bool = False) -> str:
    """Return the text for one target: its label, any size report, and the report of its check."""
    return f"{target.label}\n{target.size_report}{text.render(report, verbose=verbose)}"
