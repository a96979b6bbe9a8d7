"""Puts faults and their fixes into words. A front end may word some fixes in its own way."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from torchld.report.findings import OPTIONAL, Finding
from torchld.rules import fixes
from torchld.runtime.formats.names import is_dll_name

if TYPE_CHECKING:
    from torchld.report.grade import Graded
    from torchld.rules.faults import Fault

FixWording = Mapping[type[fixes.Fix], Callable[[Any], str]]

_COMPAT = (
    "NVIDIA driver {driver} is older than cuda-compat {compat} in {host}, whose libcuda is loaded"
    " in place of the driver's. "
)
_LEGACY_MODE = (
    " Legacy mode is the default before toolkit 1.18, and for `docker run --gpus` before Docker"
    " 29.2."
)
_NOT_FOUND = "{file} does not find {locked}, and preloading cannot help: "
_TOO_LONG = (
    "The path of {file} has {length} characters %s, and Windows loads no DLL beyond {limit}."
)
_OTHER_BUILD = "{file} is for {built_for}, not {wanted}."

# By the fault's kind. Each may name its facts, and `file`, `library` and `symbols`.
MESSAGES = {
    "badly-packed/absent": "The program was built with {file}, which is not in its runfiles.",
    "badly-packed/excluded": "{module} was left out, but {importer} needs it to be imported.",
    "badly-packed/venv": "{file} is in the runfiles, but the program's venv has lost its link to"
    " it. The program imports only through that venv.",
    "badly-packed/zip": "{file} cannot be loaded, since Python runs this zip without unpacking it.",
    "cannot-install": "{why}.",
    "cannot-preload/cycle": _NOT_FOUND + "the two need each other.",
    "cannot-preload/soname": _NOT_FOUND + "its SONAME is {soname}.",
    "cannot-preload/underlinked": _NOT_FOUND + "{by} takes {symbol} from a file it does not link.",
    "cannot-start": "To start, {needer} needs {name}, but {cause}",
    "cannot-start/observed": "The check has run {command}, and it did not get to the program's"
    " code. The error is: {error}",
    "cannot-start/python": "The program's main imports {module}, but {command} runs it with"
    " {python}, which does not have the packages of the checked environment.",
    "cannot-start/permission": "The program needs {needed}, but the image's user {user} may not use"
    " {path} (mode {mode:03o}, owner {owner}, group {group}).",
    "cannot-start/user": "The image's USER is {user}, but it has no user or group {name}.",
    "container-toolkit": "In legacy mode, NVIDIA's container toolkit does not start the image on a"
    " host with {host}, because the image's {name} asks for {condition}." + _LEGACY_MODE,
    "container-toolkit/capabilities": "In legacy mode, NVIDIA's container toolkit gives the"
    " container no libcuda, because the image's NVIDIA_DRIVER_CAPABILITIES leaves out `compute`."
    + _LEGACY_MODE,
    "damaged-library": "{file} cannot be loaded: {cause}.",
    "damaged-metadata": "{path} cannot be used: {cause}.",
    "driver-too-new": "NVIDIA driver {driver} does not support {gpu}. Driver {dropped} dropped it.",
    "driver-too-old": "{build} was built for CUDA {cuda}, which needs NVIDIA driver {needs} or"
    " later, not {driver}.",
    "driver-too-old/compat-driver": _COMPAT + "That cuda-compat does not support driver {driver},"
    " so CUDA may fail with error 803.",
    "driver-too-old/compat-geforce": _COMPAT + "{gpu} cannot use cuda-compat, and CUDA then fails"
    " with error 804.",
    "driver-too-old/compat-gpu": _COMPAT + "Few GPUs outside data centres can use cuda-compat, so"
    " on {gpu} CUDA may fail with error 804.",
    "driver-too-old/function": "{file} needs {symbols} that NVIDIA driver {driver} does not have."
    " It takes driver {needs} or later.",
    "driver-too-old/gpu": "{gpu} needs NVIDIA driver {needs} or later, not {driver}.",
    "driver-too-old/ptx": "{file} has only PTX for {gpu}. To compile it takes NVIDIA driver"
    " {needs} or later, not {driver}.",
    "driver-too-old/toolkit": "To compile the PTX that the locked nvcc {nvcc} writes takes NVIDIA"
    " driver {needs} or later, not {driver}.",
    "driver-too-old/zstd": "The GPU code of {file} is compressed with zstd. To unpack it takes"
    " NVIDIA driver {needs} or later, not {driver}.",
    "duplicate-distribution": "Both {file.owner} and {other} are on the import path. Python takes"
    " whichever comes first, which here is {file.owner}.",
    "duplicate-library": "{file.owner} and {other} both ship {library}."
    " The copy of {file.owner.name} wins.",
    "duplicate-library/dll": "{file.owner} and {other} have different DLLs named {library}."
    " The one that loads first serves both.",
    "executable-stack": "{file} asks for an executable stack, which glibc refuses from 2.41 on.",
    "host-library": "{file} takes {route}, not {locked}.",
    "host-library/unlocked": "{file} takes {route}; no wheel has it.",
    "host-too-old": "{file} needs {versions}, which a {platform} host does not have.",
    "host-too-old/read": "{file} needs {versions}, which the {library} of {host} does not have.",
    "import-order/global": "{first} is loaded with global symbols. If that happens first, {file}"
    " takes {symbols} from it, in place of its own.",
    "import-order/name": "{first} answers to the name {library}. If it is loaded first, {file}"
    " needs {symbols} that it does not have.",
    "import-order/observed": "{second} can be imported alone, but not after {first}.{order}{copies}"
    " The error is: {error}",
    "import-order/runtime": "{first} is version {has}. If it is loaded first, it also serves"
    " {file}, which needs {needs}.",
    "import-order/zlib": "{first} has a zlib of its own. If it is loaded first, {file} gets a mix"
    " of that and the host's, and may crash.",
    "live-crash": "`import {module}` ends the process: {error}",
    "live-failure": "`import {module}` fails, because a native file does not load: {error}",
    "live-failure/initialiser": "`import {module}` fails, because {file} raises an error as it"
    " starts: {error}",
    "live-failure/interpreter": "No wheel could be imported, because {why}.",
    "live-failure/python": "`import {module}` could not be checked, because it raises {error}",
    "live-mismatch": "{file} got the host's {path} when it was imported, and not {locked}.",
    "live-timeout": "`import {module}` was stopped, because {error}.",
    "missing-library": "{library} is needed by {file}, but {cause}",
    "missing-library/imported": "`import {module}` needs {library}, but {cause} The error is:"
    " {error}",
    "missing-library/opened": "{library} is opened by name, at first use, by {file}, but {cause}",
    "missing-library/pruned": "{path} is listed in RECORD, but is not there. {file.owner} should"
    " have shipped it.",
    "missing-library/standard": "The module {module} of {needer} needs {name}, but {cause}",
    "missing-module": "{importer} imports {module}, but none of its dependencies has that module.",
    "missing-module/of-wheel": "`import {module}` fails, because {file} imports {absent}, which is"
    " not there.",
    "missing-symbol": "{file} needs {symbols} that {provider} does not have.{cause}",
    "missing-symbol/anywhere": "{file} needs {symbols} that nothing in its scope defines.",
    "no-gpu-code": "{build} has no code that runs on {gpu}. It has code for {has}.",
    "no-gpu-code/cpu": "{file.owner} was built without CUDA, so it cannot use {gpu}.",
    "no-gpu-code/cuda": "{build} was built for CUDA {cuda}, which does not support {gpu}.",
    "no-gpu-code/dropped": "{file.owner} does not support {gpu}. Release {release} dropped it.",
    "no-gpu-code/jetson": "{build} may not run on {gpu}. It has code for {has}, but none for that"
    " Jetson. Before CUDA 13.2, a Jetson does not always accept the code of other GPUs.",
    "no-gpu-code/part": "{file} has no code that runs on {gpu}, though other files of that"
    " distribution have. It has code for {has}.",
    "no-variant-loads": "{package} loads one of {count} variants, but each lacks a library."
    " {file.name} lacks {lacking}.",
    "no-variant-loads/cuda": "{package} has builds for CUDA {releases}, and none of them fits the"
    " locked CUDA {locked}.",
    "no-variant-loads/release": "{file.owner} has builds for {locked.name} {releases}, and none for"
    " {locked}.",
    "not-checked": "{why}. It was not checked, since a check builds nothing.",
    "numpy-abi": "{file} was built for NumPy {built_for}, and cannot use {numpy}.",
    "overwritten-file": "{file.owner} overwrote {file.name}, which {other} also owns.",
    "path-too-long": _TOO_LONG % "here",
    "path-too-long/anywhere": _TOO_LONG % "or more",
    "python-abi": _OTHER_BUILD,
    "python-abi/symbols": "{file} needs {symbols} that this Python does not have.",
    "repaired": "The launcher gives {locked} to {file.name}, which would not find it.",
    "split-package": "The package {package} is spread over several wheels. Python looks only in"
    " the folder of {first}, so it does not find {module} of {file.owner}.",
    "split-package/observed": "`import {module}` works only if its wheels are installed into one"
    " folder. With a folder for each wheel, the error is: {error}",
    "split-package/data": "{file.owner} has {package} among its data, in {folder}. Python does not"
    " look there while each wheel has a folder of its own.",
    "split-package/plugins": "The package {package} is spread over several wheels. Its code looks"
    " for plugins in the folder of {first}, so it misses those of {file.owner}, such as {plugin}.",
    "split-package/pth": "{package} can be imported only through {pth} of {file.owner}. Python"
    " does not read that file while each wheel has a folder of its own.",
    "unmet-requirement": "{file.owner} requires {unmet}.",
    "unmet-requirement/import": "{file} imports {module}, which is not there. {file.owner.name}"
    " requires {unmet}, which is not locked.",
    "unmet-requirement/observed": "{file.owner} requires {unmet}, which the lock does not meet, and"
    " `import {module}` fails: {error}",
    "unmet-requirement/lost": "{file.owner} requires {unmet}, which is not locked.{more}",
    "unreadable-folder": "The folder {library} was not checked: {cause}.",
    "unreadable-folder/token": "glibc cannot open {path}: it replaces the {token} in that path.",
    "unusable-toolkit": "{problem}",
    "unused-setting": 'The entry "{glob}" under `{key}` matches no native file.',
    "unused-waiver": "The waiver of {waiver} matches no finding.",
    "wrong-architecture": _OTHER_BUILD,
    "wrong-interpreter": "The interpreter {path} is {has}, but its packages are for {wanted}.",
    "wrong-interpreter/absent": "The interpreter {path} is not there, or is a broken link.",
}
# Each framework has a code of its own, such as torch-mismatch.
_FRAMEWORK_MISMATCH = "{file} needs {symbols} that {framework} does not have.{cause}"
# A doubt has the code of its cause, and follows that cause's sentence.
_DOUBT = (
    " No {noun} of {file.owner} loads, and only an import can tell whether it works without one."
)


def quoted(pins: Iterable[str]) -> str:
    return ", ".join(f"`{pin}`" for pin in pins)


def _match_framework(fix: fixes.MatchFramework) -> str:
    text = f"Take a build of {fix.project} for {fix.framework}"
    if fix.pin:
        text = f"Pin `{fix.pin}`, which goes with {fix.framework}"
    return f"{text}, or pin `{fix.framework_pin}`." if fix.framework_pin else f"{text}."


def _remove(fix: fixes.RemoveRequirement) -> str:
    then = f", then reinstall `{fix.then_reinstall}`" if fix.then_reinstall else ""
    return f"Remove {fix.project} from your requirements{then}."


def _use_launcher(fix: fixes.UseLauncher) -> str:
    if fix.or_drop_folder:
        drop = f"Take {fix.or_drop_folder} off LD_LIBRARY_PATH"
        return f"{drop}, or start the program with `torchld run`."
    return "Start it with `torchld run`, make it a `py_torch_binary`, or put torchld in its PEX."


def _allow(fix: fixes.AllowHostLibrary) -> str:
    folder = ", with its folder under `dll-folders`" if is_dll_name(fix.library) else ""
    line = f"host-libraries = [{json.dumps(fix.library)}]"
    return f"If every host has it, add this to the settings{folder}: {line}"


def _waive(fix: fixes.Waive) -> str:
    keys = {"code": fix.code, "distribution": fix.distribution or "*", "reason": fix.condition}
    table = ", ".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
    return f"If {fix.condition}, add this to the settings: waivers = [{{ {table} }}]"


def _merge(fix: fixes.MergeWheels) -> str:
    text = f"Install {', '.join(fix.projects)} into one folder, as `pip install --target` does"
    if fix.then_add:
        return f"{text}, and add {fix.then_add} below it to the import path."
    return f"{text}."


FIXES: FixWording = {
    fixes.AddModule: lambda fix: f"Add the project that has `{fix.module}` to your requirements.",
    fixes.AddRequirements: lambda fix: (
        f"Add {quoted(fix.pins)} to your requirements and lock again."
    ),
    fixes.Advice: lambda fix: fix.text,
    fixes.AllowHostLibrary: _allow,
    fixes.ChangePins: lambda fix: f"Pin {quoted(fix.pins)} and lock again.",
    fixes.MatchFramework: _match_framework,
    fixes.MeetRequirements: lambda fix: f"Lock again with {quoted(fix.pins)}.",
    fixes.MergeWheels: _merge,
    fixes.Reinstall: lambda fix: f"Reinstall {quoted(fix.pins)}.",
    fixes.RemoveRequirement: _remove,
    fixes.Restore: lambda fix: (
        f"Reinstall {quoted(fix.pins)}, and check that nothing prunes its files."
    ),
    fixes.Retarget: lambda fix: f"Lock or build it for {fix.target}.",
    fixes.UseEnvStrategy: lambda fix: 'Set `strategy = "env"`.',
    fixes.UseLauncher: _use_launcher,
    fixes.Waive: _waive,
}


def subject(origins: Sequence[str]) -> str:
    more = f" and {len(origins) - 1} more paths" if len(origins) > 2 else ""
    return " and ".join(origins[: 1 if more else 2]) + more or "the target"


def _message(fault: Fault) -> str:
    if fault.is_doubt:
        return _message(cast("Fault", fault.facts["cause"])) + _DOUBT.format(
            file=fault.file, **fault.facts
        )
    count, first = len(fault.symbols), "".join(fault.symbols[:1])
    symbols = first if count == 1 else f"{count} symbols, such as {first},"
    template = _FRAMEWORK_MISMATCH if fault.kind.endswith("/framework") else MESSAGES[fault.kind]
    return template.format(file=fault.file, library=fault.library, symbols=symbols, **fault.facts)


def finding(graded: Graded, own_wording: FixWording) -> Finding:
    fault = graded.fault
    wording, message = {**FIXES, **own_wording}, _message(fault)
    fix = " ".join(wording[type(fix)](fix) for fix in fault.fixes)
    if graded.why_optional:
        message += OPTIONAL + graded.why_optional
        fix = fix and f"Nothing, unless you use it. {fix}"
    return Finding(
        fault.code,
        graded.severity,
        message,
        fix or None,
        fault.library,
        fault.needed_by,
        fault.distribution,
        fault.also_needed_by,
        fault.symbols,
        fault.searched,
        graded.waived,
        graded.also_missing,
    )
