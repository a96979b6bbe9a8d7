"""Works out the `Target` from the settings and the install.

The target is an image, this machine, or the baseline that the check assumes of any host.
"""

from __future__ import annotations

import glob
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Sequence

from torchld.errors import InputError
from torchld.formats import platforms
from torchld.nvidia import drivers, gpus
from torchld.runtime import disk
from torchld.runtime.formats.file import Machine, Unloadable, parse_binary
from torchld.runtime.formats.names import is_dll_name, is_extension_name, is_library_name
from torchld.runtime.model import glibc, windows
from torchld.runtime.model.glibc import host as glibc_host
from torchld.runtime.model.links import Host
from torchld.runtime.model.policy import HostLibraries, Policy
from torchld.runtime.model.search import Search
from torchld.runtime.model.system import System
from torchld.runtime.model.windows import dll_folders
from torchld.settings import Settings
from torchld.sources.catalog import Catalog
from torchld.sources.distributions import Distribution
from torchld.sources.install import Install
from torchld.sources.native_files import NativeFiles
from torchld.targets.real_hosts import RealHost
from torchld.targets.target import Target

_FIRST_GLIBC_TO_REFUSE_EXECUTABLE_STACKS = (2, 41)


def choose_system(
    install: Install, platform: str | None, catalog: Catalog, policy: Policy, paths: Iterable[str]
) -> System:
    """Decide whether the install is for Linux or for Windows.

    The first of these that gives an answer decides: the platform in the settings, the platform of a
    cross build, the tags of a framework's wheel, the tags of all wheels, the interpreter, and the
    names of the files in `paths`.
    """
    for distribution in catalog:
        tags = [tag[2] for tag in distribution.tags]
        if tags and all(tag.startswith("macosx") for tag in tags):
            raise InputError(f"{distribution} is for {tags[0]}, which cannot be checked")
    if platform := platform or install.built_for:
        return system_for_machine(platforms.parse_or_raise(platform).machine)
    frameworks = filter(
        None, (catalog.find_distribution(framework.package) for framework in policy.frameworks)
    )
    for distributions in (frameworks, catalog):
        votes = list(filter(None, map(system_for_wheel, distributions)))
        if votes:
            return _choose_by_majority(vote is windows.SYSTEM for vote in votes)
    if install.python:
        return windows.SYSTEM if install.python.lower().endswith(".exe") else glibc.SYSTEM
    names = list(filter(is_library_name, map(os.path.basename, paths)))
    # A wheel for any system may carry a DLL. So file names count only if there is a Windows
    # extension module, or a native file that is not part of a wheel.
    if install.files or any(name.lower().endswith(".pyd") for name in names):
        return _choose_by_majority(map(is_dll_name, names))
    return glibc.SYSTEM


def system_for_wheel(distribution: Distribution) -> System | None:
    """Return the system that a wheel's tags name, or None if they name neither system or both."""
    systems = [system_for_machine(tag.machine) for tag in distribution.platforms]
    if systems and all(other is systems[0] for other in systems):
        return systems[0]
    return None


def system_for_machine(machine: Machine) -> System:
    """Return the system that a machine's binaries are for: Windows, or Linux with glibc."""
    return windows.SYSTEM if machine.is_windows else glibc.SYSTEM


def _choose_by_majority(for_windows: Iterable[bool]) -> System:
    """Return Windows if most of the votes are for it, and otherwise Linux."""
    votes = Counter(for_windows)
    return windows.SYSTEM if votes[True] > votes[False] else glibc.SYSTEM


def build_host(
    system: System,
    install: Install,
    policy: Policy,
    real: RealHost | None,
    *,
    inspects_host_files: bool,
) -> Host:
    """Return the part of the target that the model of the loader may search for libraries.

    `real` is the image or this machine, if the user has asked for one. `inspects_host_files` says
    that the host's own libraries are looked up as files. That is so if there is a `real` host, and
    also for a program that runs without the launcher, which is checked against this machine.
    Otherwise the result is a sealed host, on which only locked files can be found.
    """
    # A conda prefix's interpreter is locked too, and its RPATH serves every library.
    conda_python = None
    if install.conda_prefixes:
        conda_python = disk.realpath(os.path.join(install.conda_prefixes[0], system.conda_python))
    python = conda_python or install.python
    is_this_system = sys.platform == system.platform
    if real:
        # An image is always for Linux.
        is_right_system = system is glibc.SYSTEM if real.root else is_this_system
        if not is_right_system:
            raise InputError(f"the wheels are for {system.name}, and {real.name} is not")
    if real and real.root:
        found = real.as_search_host(python)
    elif is_this_system and inspects_host_files:
        found = system.host(os.environ.get(system.library_path, ""), python)
    elif inspects_host_files and system is glibc.SYSTEM:
        raise InputError("--no-launcher needs a Linux host for Linux wheels")
    else:
        return _with_tars(Host(interpreter=conda_python, is_sealed=True), install.tars)
    is_assumed = _make_is_assumed(system, policy, real)
    return _with_tars(
        found._replace(follows_library=lambda name: not is_assumed(name)), install.tars
    )


def _with_tars(host: Host, tars: Sequence[str]) -> Host:
    """Return a host on which an absolute RPATH can lead into the program's own tars.

    An example is `/app/python/lib`, in a program whose tars will be layers of an image.
    """
    if not tars:
        return host
    expand_on_host = host.expand_rpath or glibc_host.expand_origin

    def expand(entry: str, origin: str) -> str:
        path = expand_on_host(entry, origin)
        if not entry.startswith("/") or (host.expand_rpath and disk.exists(path)):
            return path
        for tar in tars:
            path_in_tar = RealHost("", tar, {}).locate(entry)
            if disk.exists(path_in_tar):
                return path_in_tar
        return path

    return host._replace(expand_rpath=expand)


def _make_is_assumed(
    system: System, policy: Policy, real: RealHost | None
) -> Callable[[str], bool]:
    """Return a function that says whether a library counts as present without being found."""
    if real is None or system is windows.SYSTEM:
        return policy.host.__contains__
    # On a real host, only three kinds of library are assumed. The driver is mounted when a
    # container starts, an interpreter finds its own libpython, and the loader is in the process
    # before any search.
    return lambda name: (
        name in policy.driver or name.startswith(("libpython3", "ld-linux", "ld64."))
    )


def build_target(
    system: System,
    install: Install,
    settings: Settings,
    catalog: Catalog,
    files: NativeFiles,
    search: Search,
    real: RealHost | None,
    *,
    has_launcher: bool,
    inspects_host_files: bool,
) -> Target:
    """Build the `Target`. What the user has not declared is inferred from the wheels.

    `real` and `inspects_host_files` are as for `build_host`.
    """
    policy = settings.policy()
    framework_files = [
        path for path in files.paths if policy.framework_holding(catalog.display_name(path))
    ]
    declared = platforms.parse(settings.platform or "")
    if real and system is glibc.SYSTEM:
        declared = platforms.Platform(real.libc.machine, real.libc.version)
    built = platforms.parse(install.built_for or "")
    if built and declared and built.machine != declared.machine:
        given = real.name if real else f"the platform {settings.platform}"
        raise InputError(
            f"the program is built for {install.built_for}, but is to be checked for {given}."
            " Choose that by platform with a `select()`, or build for it"
        )
    # The wheels' highest manylinux tag. A host with an older glibc could not install them all.
    promised_glibc = max(filter(None, (wheel.promised_glibc for wheel in catalog)), default=None)
    host_glibc = declared.glibc if declared else None
    if not host_glibc and inspects_host_files and sys.platform == "linux":
        host_glibc = glibc_host.version()

    users_libraries = [] if real else list(settings.host_libraries)
    if has_launcher:
        for folder in dll_folders.expand_host_folders(settings.dll_folders):
            users_libraries += (glob.escape(name.lower()) for name in disk.listdir(folder))

    machine: Machine | None
    if platform := declared or built:
        machine = platform.machine
    else:
        machine = _read_interpreter_machine(install.python, system)
        machine = machine or _most_common_machine(system, files, framework_files)

    return Target(
        system,
        machine,
        python_abi=install.python_abi or _most_common_abi(files, framework_files),
        glibc=declared.glibc if declared else promised_glibc,
        is_declared=bool(declared),
        has_launcher=has_launcher,
        inspects_host_files=inspects_host_files,
        host=real,
        is_assumed=_make_is_assumed(system, policy, real),
        declared_libraries=HostLibraries(users_libraries),
        refuses_executable_stacks=_refuses_executable_stacks(host_glibc, real),
        gpus=gpus.parse_all(settings.gpus),
        driver=drivers.parse_branch(settings.driver) if settings.driver else 0,
        toolkit=settings.toolkit or "auto",
        preloads=_find_preloads(search, real)
        if inspects_host_files and system is glibc.SYSTEM
        else (),
    )


def _refuses_executable_stacks(host_glibc: tuple[int, ...] | None, real: RealHost | None) -> bool:
    """Return whether the host's glibc refuses to load a library that needs an executable stack."""
    if real and "glibc.rtld.execstack=2" in real.variables.get("GLIBC_TUNABLES", ""):
        return False
    return host_glibc is not None and host_glibc >= _FIRST_GLIBC_TO_REFUSE_EXECUTABLE_STACKS


def _most_common_abi(files: NativeFiles, framework_files: list[str]) -> str | None:
    """Return the Python ABI of most of a framework's modules, or else of most native files."""
    paths = list(filter(is_extension_name, framework_files)) or files.paths
    abis = Counter(abi for path in paths for abi in sorted(files.python_abis[path]))
    return abis.most_common(1)[0][0] if abis else None


def _find_preloads(search: Search, real: RealHost | None) -> tuple[str, ...]:
    """Return the files in LD_PRELOAD. Like the loader, skip those that cannot be loaded."""
    variables = real.variables if real else os.environ
    found = []
    for entry in variables.get("LD_PRELOAD", "").replace(":", " ").split():
        if "/" not in entry:
            steps = search.steps((search.host.interpreter or "",), entry)
            paths = [search.path_in(step.folder, entry) for step in steps]
        else:
            paths = [real.locate(entry) if real and real.root else os.path.abspath(entry)]
        loadable = [path for path in paths if search.header(path)]
        if loadable:
            found.append(loadable[0])
    return tuple(found)


def _read_interpreter_machine(python: str | None, system: System) -> Machine | None:
    """Return the machine that the interpreter is built for, if that can be read.

    Return None if the interpreter is a script, or if it is for another system and was named only to
    give the version of Python.
    """
    try:
        return parse_binary(python, system.search.read_header).machine if python else None
    except Unloadable:
        return None


def _most_common_machine(
    system: System, files: NativeFiles, framework_files: list[str]
) -> Machine | None:
    """Return the machine that most of the native files are built for.

    The first of these groups that is not empty decides: a framework's libraries, the extension
    modules, all libraries, and the programs.
    """
    libraries = [path for path in files.paths if is_library_name(os.path.basename(path))]
    deciding = (
        [path for path in libraries if path in framework_files]
        or list(filter(is_extension_name, libraries))
        or libraries
        or files.paths
    )
    machines = Counter(files.headers[path].machine for path in deciding if path in files.headers)
    if machines:
        return machines.most_common(1)[0][0]
    return platforms.parse_or_raise("win_amd64").machine if system is windows.SYSTEM else None
