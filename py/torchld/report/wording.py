"""Puts faults and their fixes into words. A front end may word some fixes in its own way."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from torchld import finding_table
from torchld.report.findings import OPTIONAL, Finding
from torchld.rules import fixes
from torchld.runtime.formats.names import is_dll_name

if TYPE_CHECKING:
    from torchld.report.grade import Graded
    from torchld.rules.faults import Fault

FixWording = Mapping[type[fixes.Fix], Callable[[Any], str]]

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
    template = finding_table.KINDS[fault.kind].message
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
