"""The table of all findings: their messages, and how the report treats each of them.

A rule gives each fault a *kind*, which is a key of `KINDS`. A kind is the code that users see, such
as `missing-library`. If a code has several messages, a `/` and a word choose among them, as in
`missing-library/opened`. `docs/findings.md` explains each code to users.

The order of the rows matters. If two faults have one cause, the report keeps the one whose row
comes first. It also lists the findings of each severity in this order.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

from torchld.runtime.model import policy


class FindingKind(NamedTuple):
    """One row of the table."""

    # A template for `str.format`. It may use each key of the fault's `facts`, and also `{file}`,
    # `{library}` and `{symbols}`. The last reads "the symbol foo" or "3 symbols, such as foo".
    message: str
    # The highest severity that the grader may give it. The user's settings can still raise it.
    max_severity: Literal["error", "warning", "note"] = "error"
    # The fault's `affected_files` cannot be loaded at all.
    prevents_loading: bool = True
    # The fault is about a missing library. If a host may have that library, the report's verdict
    # names it as one that the host is assumed to supply.
    is_about_missing_library: bool = False
    # The files in `also_needed_by` have the same fault, rather than need the same library. The text
    # report lists them after "the same goes for" in place of "also needed by".
    other_files_share_fault: bool = False
    # The finding is about the settings. If several installs are checked, it is reported only if
    # all of them have it.
    is_about_settings: bool = False
    # The finding reports no problem. It only says what the launcher will do.
    is_repair: bool = False
    # Another check of the same files may not find it, so a cached report that has it is not reused.
    may_be_flaky: bool = False
    # If the finding means that something was left unchecked, the key under which the report's
    # `not_checked` counts that thing.
    not_checked_as: str = ""


_COMPAT = (
    "NVIDIA driver {driver} is older than cuda-compat {compat} in {host}, whose libcuda is loaded"
    " in place of the driver's. "
)
_LEGACY_MODE = (
    " Legacy mode is the default before toolkit 1.18, and for `docker run --gpus` before Docker"
    " 29.2."
)
_CANNOT_PRELOAD = (
    "{file} does not find {locked} by itself, and the launcher cannot preload that library, "
)
_PATH_LIMIT = " Windows cannot load a DLL whose path has more than {limit} characters."
_OTHER_BUILD = "{file} is for {built_for}, not {wanted}."
# Each framework has a code of its own, such as torch-mismatch.
_FRAMEWORK_MISMATCHES = {
    f"{framework.package}-mismatch/framework": FindingKind(
        "{file} needs {symbols}, which {framework} does not have.{cause}"
    )
    for framework in policy.default().frameworks
}

KINDS = {
    # The program does not start, or its lock cannot be installed.
    "wrong-interpreter/absent": FindingKind(
        "The interpreter {path} is not there, or is a broken link."
    ),
    "wrong-interpreter": FindingKind(
        "The interpreter {path} is {has}, but its packages are for {wanted}."
    ),
    "cannot-start": FindingKind("To start, {needer} needs {name}, but {cause}"),
    "cannot-start/observed": FindingKind(
        "The check has run {command}, and it did not get to the program's code. The error is:"
        " {error}"
    ),
    "cannot-start/python": FindingKind(
        "The program's main imports {module}, but {command} runs it with {python}, which does"
        " not have the packages of the checked environment."
    ),
    "missing-library/standard": FindingKind(
        "The module {module} of {needer} needs {name}, but {cause}", is_about_missing_library=True
    ),
    "cannot-start/user": FindingKind(
        "The image's USER is {user}, but it has no user or group {name}."
    ),
    "cannot-start/permission": FindingKind(
        "The program needs {needed}, but the image's user {user} may not use {path} (mode"
        " {mode:03o}, owner {owner}, group {group})."
    ),
    "cannot-install": FindingKind("{why}.", not_checked_as="projects"),
    # A native file does not load.
    "missing-library": FindingKind(
        "{library} is needed by {file}, but {cause}", is_about_missing_library=True
    ),
    "missing-library/opened": FindingKind(
        "{library} is opened by name, at first use, by {file}, but {cause}",
        prevents_loading=False,
        is_about_missing_library=True,
    ),
    **_FRAMEWORK_MISMATCHES,
    "missing-symbol": FindingKind("{file} needs {symbols}, which {provider} does not have.{cause}"),
    "missing-symbol/anywhere": FindingKind(
        "{file} needs {symbols}, which none of the libraries that are loaded with it defines."
    ),
    "python-abi/symbols": FindingKind("{file} needs {symbols}, which this Python does not have."),
    "damaged-library": FindingKind("{file} cannot be loaded: {cause}."),
    "wrong-architecture": FindingKind(_OTHER_BUILD),
    "python-abi": FindingKind(_OTHER_BUILD),
    "numpy-abi": FindingKind("{file} was built for NumPy {built_for}, and cannot use {numpy}."),
    "host-too-old": FindingKind("{file} needs {versions}, which a {platform} host does not have."),
    "host-too-old/inspected": FindingKind(
        "{file} needs {versions}, which the {library} of {host} does not have."
    ),
    "executable-stack": FindingKind(
        "{file} asks for an executable stack, which glibc refuses from 2.41 on."
    ),
    "unreadable-folder/token": FindingKind(
        "glibc cannot open {path}, because it treats {token} as a variable and replaces it."
    ),
    "cannot-preload/cycle": FindingKind(_CANNOT_PRELOAD + "because the two need each other."),
    "cannot-preload/soname": FindingKind(
        _CANNOT_PRELOAD + "because its SONAME is {soname}. Only a library whose SONAME is"
        " {library} can be preloaded under that name."
    ),
    "cannot-preload/underlinked": FindingKind(
        _CANNOT_PRELOAD + "because {by} takes {symbol} from a file that it does not link."
    ),
    "path-too-long": FindingKind("The path of {file} has {length} characters here." + _PATH_LIMIT),
    "path-too-long/anywhere": FindingKind(
        "The path of {file} has {length} characters or more, wherever it is installed."
        + _PATH_LIMIT
    ),
    "no-variant-loads": FindingKind(
        "{package} ships {count} builds of a library and loads one of them, but each build lacks"
        " another library. {file.name} lacks {lacking}.",
        is_about_missing_library=True,
    ),
    "no-variant-loads/cuda": FindingKind(
        "{package} has builds for CUDA {releases}, and none of them fits the locked CUDA {locked}.",
        is_about_missing_library=True,
    ),
    "no-variant-loads/release": FindingKind(
        "{file.owner} has builds for {locked.name} {releases}, and none for {locked}.",
        is_about_missing_library=True,
    ),
    "missing-library/pruned": FindingKind(
        "{path} is listed in RECORD, but is not there. {file.owner} should have shipped it.",
        prevents_loading=False,
        is_about_missing_library=True,
    ),
    # The lock holds too much or too little, or the program was packed wrongly.
    "overwritten-file": FindingKind(
        "{file.owner} overwrote {file.name}, which {other} also owns.", max_severity="warning"
    ),
    "duplicate-library": FindingKind(
        "{file.owner} and {other} both ship {library}. The copy of {file.owner.name} wins.",
        max_severity="warning",
    ),
    "duplicate-library/dll": FindingKind(
        "{file.owner} and {other} have different DLLs named {library}. The one that loads first"
        " serves both.",
        max_severity="warning",
    ),
    "duplicate-distribution": FindingKind(
        "Both {file.owner} and {other} are on the import path. Python takes whichever comes"
        " first, which here is {file.owner}."
    ),
    "host-library": FindingKind("{file} takes {route}, not {locked}."),
    "host-library/unlocked": FindingKind("{file} takes {route}; no wheel has it."),
    "unmet-requirement/import": FindingKind(
        "{file} imports {module}, which is not there. {file.owner.name} requires {unmet}, which"
        " is not locked."
    ),
    "unmet-requirement/lost": FindingKind(
        "{file.owner} requires {unmet}, which is not locked.{more}"
    ),
    "unmet-requirement": FindingKind("{file.owner} requires {unmet}.", max_severity="warning"),
    "import-order/name": FindingKind(
        "{file} links {library}, and {first} has that name too. If that copy is loaded first, it is"
        " used instead, and it lacks {symbols}.",
        max_severity="warning",
    ),
    "import-order/global": FindingKind(
        "{first} makes its symbols global as it is loaded. If it is loaded first, {file} gets the"
        " wrong definition of {symbols}.",
        max_severity="warning",
    ),
    "import-order/runtime": FindingKind(
        "{first} is version {has}. If it is loaded first, it also serves {file}, which needs"
        " {needs}.",
        max_severity="warning",
    ),
    "badly-packed/absent": FindingKind(
        "The program was built with {file}, which is not in its runfiles.",
        other_files_share_fault=True,
    ),
    "badly-packed/excluded": FindingKind(
        "{module} was left out, but {importer} needs it to be imported.",
        other_files_share_fault=True,
    ),
    "badly-packed/venv": FindingKind(
        "{file} is in the runfiles, but the program's venv has lost its link to it. The program"
        " imports only through that venv.",
        other_files_share_fault=True,
    ),
    "badly-packed/zip": FindingKind(
        "{file} cannot be loaded, since Python runs this zip without unpacking it.",
        other_files_share_fault=True,
    ),
    # The GPUs, the driver or the CUDA toolkit do not fit.
    "driver-too-old": FindingKind(
        "{build} was built for CUDA {cuda}, which needs NVIDIA driver {needs} or later, not"
        " {driver}.",
        other_files_share_fault=True,
    ),
    "driver-too-old/compat-driver": FindingKind(
        _COMPAT + "That cuda-compat does not support driver {driver},"
        " so CUDA may fail with error 803.",
        other_files_share_fault=True,
    ),
    "driver-too-old/compat-geforce": FindingKind(
        _COMPAT + "{gpu} cannot use cuda-compat, and CUDA then fails with error 804.",
        other_files_share_fault=True,
    ),
    "driver-too-old/compat-gpu": FindingKind(
        _COMPAT + "Few GPUs outside data centres can use cuda-compat, so"
        " on {gpu} CUDA may fail with error 804.",
        other_files_share_fault=True,
    ),
    "driver-too-old/function": FindingKind(
        "{file} needs {symbols}, which NVIDIA driver {driver} does not have. The file needs driver"
        " {needs} or later.",
        other_files_share_fault=True,
    ),
    "driver-too-old/gpu": FindingKind(
        "{gpu} needs NVIDIA driver {needs} or later, not {driver}.", other_files_share_fault=True
    ),
    "driver-too-old/ptx": FindingKind(
        "{file} has only PTX for {gpu}. Compiling that PTX needs NVIDIA driver {needs} or later,"
        " not {driver}.",
        other_files_share_fault=True,
    ),
    "driver-too-old/toolkit": FindingKind(
        "Compiling the PTX that the locked nvcc {nvcc} writes needs NVIDIA driver {needs} or"
        " later, not {driver}.",
        other_files_share_fault=True,
    ),
    "driver-too-old/zstd": FindingKind(
        "The GPU code of {file} is compressed with zstd. Unpacking it needs NVIDIA driver"
        " {needs} or later, not {driver}.",
        other_files_share_fault=True,
    ),
    "driver-too-new": FindingKind(
        "NVIDIA driver {driver} does not support {gpu}. "
        "NVIDIA dropped that GPU in driver {dropped}."
    ),
    "no-gpu-code": FindingKind(
        "{build} has no code that runs on {gpu}. It has code for {has}.",
        other_files_share_fault=True,
    ),
    "no-gpu-code/cpu": FindingKind(
        "{file.owner} was built without CUDA, so it cannot use {gpu}.", other_files_share_fault=True
    ),
    "no-gpu-code/cuda": FindingKind(
        "{build} was built for CUDA {cuda}, which does not support {gpu}.",
        other_files_share_fault=True,
    ),
    "no-gpu-code/dropped": FindingKind(
        "{file.owner} does not support {gpu}. Release {release} dropped it.",
        other_files_share_fault=True,
    ),
    "no-gpu-code/jetson": FindingKind(
        "{build} may not run on {gpu}. It has code for {has}, but none for that Jetson. Before"
        " CUDA 13.2, a Jetson does not always accept the code of other GPUs.",
        other_files_share_fault=True,
        max_severity="warning",
    ),
    "no-gpu-code/part": FindingKind(
        "{file} has no code that runs on {gpu}, though other files of that distribution have."
        " It has code for {has}.",
        other_files_share_fault=True,
        max_severity="warning",
    ),
    "container-toolkit": FindingKind(
        "In legacy mode, NVIDIA's container toolkit does not start the image on a"
        " host with {host}, because the image's {name} asks for {condition}." + _LEGACY_MODE,
        max_severity="warning",
    ),
    "container-toolkit/capabilities": FindingKind(
        "In legacy mode, NVIDIA's container toolkit gives the"
        " container no libcuda, because the image's NVIDIA_DRIVER_CAPABILITIES"
        " leaves out `compute`." + _LEGACY_MODE,
        max_severity="warning",
    ),
    "unusable-toolkit": FindingKind("{problem}"),
    "unusable-toolkit/headers": FindingKind("{problem}", max_severity="warning"),
    # Wheels work only if they are installed into one folder.
    "split-package/pth": FindingKind(
        "{package} can be imported only through {pth} of {file.owner}. Python does not read"
        " that file while each wheel has a folder of its own."
    ),
    "split-package/data": FindingKind(
        "{file.owner} has {package} among its data, in {folder}. Python does not look there"
        " while each wheel has a folder of its own."
    ),
    "split-package": FindingKind(
        "The package {package} is spread over several wheels. Python looks only in the folder"
        " of {first}, so it does not find {module} of {file.owner}."
    ),
    "split-package/plugins": FindingKind(
        "The package {package} is spread over several wheels. Its code looks for plugins in the"
        " folder of {first}, so it misses those of {file.owner}, such as {plugin}.",
        max_severity="warning",
    ),
    # Something could not be checked.
    "not-checked": FindingKind(
        "{why}. It was not checked, since a check builds nothing.",
        not_checked_as="projects",
        max_severity="warning",
    ),
    "damaged-metadata": FindingKind("{path} cannot be used: {cause}.", max_severity="warning"),
    "unreadable-folder": FindingKind(
        "The folder {library} was not checked: {cause}.",
        not_checked_as="folders",
        max_severity="warning",
    ),
    # An import has failed. These are shown only if no row above names the cause.
    "missing-module": FindingKind(
        "{importer} imports {module}, but none of its dependencies has that module."
    ),
    "missing-module/of-wheel": FindingKind(
        "`import {module}` fails, because {file} imports {absent}, which is not there."
    ),
    "missing-library/imported": FindingKind(
        "`import {module}` needs {library}, but {cause} The error is: {error}",
        is_about_missing_library=True,
    ),
    "unmet-requirement/observed": FindingKind(
        "{file.owner} requires {unmet}, which the lock does not meet, and `import {module}`"
        " fails: {error}"
    ),
    "import-order/observed": FindingKind(
        "{second} can be imported alone, but not after {first}.{order}{copies} The error is:"
        " {error}"
    ),
    "split-package/observed": FindingKind(
        "`import {module}` works only if its wheels are installed into one folder. With a"
        " folder for each wheel, the error is: {error}"
    ),
    "live-crash": FindingKind("`import {module}` ends the process: {error}"),
    "live-failure": FindingKind(
        "`import {module}` fails, because a native file does not load: {error}"
    ),
    "live-failure/image": FindingKind(
        "`import {module}` works on this machine but fails in the image, so the image lacks"
        " something that it needs. The error is: {error}"
    ),
    "live-failure/initialiser": FindingKind(
        "`import {module}` fails, because {file} raises an error as it starts: {error}"
    ),
    "live-failure/interpreter": FindingKind(
        "No wheel could be imported, because {why}.", max_severity="warning"
    ),
    "live-failure/python": FindingKind(
        "`import {module}` could not be checked, because it raises {error}", max_severity="warning"
    ),
    "live-mismatch": FindingKind(
        "{file} got the host's {path} when it was imported, and not {locked}.",
        max_severity="warning",
    ),
    "live-timeout": FindingKind(
        "`import {module}` was stopped, because {error}.",
        may_be_flaky=True,
        max_severity="warning",
    ),
    # These say nothing against the wheels.
    "repaired": FindingKind(
        "The launcher gives {locked} to {file.name}, which would not find it.",
        is_repair=True,
        max_severity="note",
    ),
    "unused-setting": FindingKind(
        'The entry "{glob}" under `{key}` matches no native file.',
        is_about_settings=True,
        max_severity="warning",
    ),
    "unused-waiver": FindingKind(
        "The waiver of {waiver} matches no finding.", is_about_settings=True, max_severity="warning"
    ),
}
_POSITIONS = {kind: position for position, kind in enumerate(KINDS)}


def codes() -> list[str]:
    """Return the codes that users see, in the order of the table."""
    return list(dict.fromkeys(kind.partition("/")[0] for kind in KINDS))


def look_up(kind: str) -> FindingKind:
    """Return the row for a kind or a code.

    Not every argument has a row of its own: a finding knows only its code, and the grader adds
    faults of the kind `CODE/doubt`. For those, return the row whose key is the bare code, or else
    the code's first row.
    """
    if kind in KINDS:
        return KINDS[kind]
    code = kind.partition("/")[0]
    if code in KINDS:
        return KINDS[code]
    return next(row for name, row in KINDS.items() if name.partition("/")[0] == code)


def precedence(kind: str) -> int:
    """Return the position of a kind's row in the table. A lower one names a more basic cause."""
    return _POSITIONS[kind]
