"""`--live`: has the real loader open each file, and compares that with the static verdict."""

from __future__ import annotations

import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from torchld.checker.findings import Finding, Severity, worst
from torchld.checker.inventory import Inventory
from torchld.checker.rules.libraries import is_missing
from torchld.checker.rules.symbols import assumed_global
from torchld.checker.scopes import Scope
from torchld.errors import InputError
from torchld.launcher import children
from torchld.loader.glibc import library_path

_PROBE = Path(__file__).with_name("live_probe.py")


def findings(
    inventory: Inventory, scopes: Sequence[Scope], said: Sequence[Finding], seconds: float
) -> list[Finding]:
    if inventory.is_windows or sys.platform != "linux":
        raise InputError("--live needs Linux wheels and a Linux host")
    faulted = {
        name
        for finding in said
        if finding.code in ("missing-symbol", "torch-mismatch", "cannot-preload")
        for name in (finding.needed_by, *finding.also_needed_by)
    }
    worth_loading = {
        scope.root: scope
        for scope in scopes
        if _is_library(inventory, scope.root)
        and not any(is_missing(inventory, need) for need in scope.needs if not need.link.by_name)
        and not any(inventory.name(path) in faulted for path in scope.members)
        and not inventory.is_dispensable(inventory.name(scope.root))
    }
    found: dict[str, Finding] = {}
    for result in _probe(inventory, list(worth_loading.values()), seconds):
        for finding in _judge(inventory, worth_loading[result["path"]], result, seconds):
            found.setdefault(finding.message, finding)
    return list(found.values())


def _is_library(inventory: Inventory, path: str) -> bool:
    header = inventory.search.header(path)
    return bool(header and not header.is_program and inventory.is_judged(path))


def _probe(inventory: Inventory, scopes: Sequence[Scope], seconds: float) -> list[dict[str, Any]]:
    if not scopes:
        return []
    python = inventory.install.python or sys.executable
    has_torch = any(os.path.isdir(folder) for folder in inventory.roots.merged("torch"))
    loads = [
        {
            "path": scope.root,
            "torch": scope.after_torch and has_torch,
            "global": assumed_global(inventory, scope),
            "first": _opened_first(inventory, scope),
        }
        for scope in scopes
    ]
    with tempfile.TemporaryDirectory(prefix="torchld-") as scratch:
        job, results = Path(scratch, "job.json"), Path(scratch, "results.jsonl")
        job.write_text(
            json.dumps({"roots": inventory.roots.folders, "loads": loads, "seconds": seconds})
        )
        # The probe limits each load itself. Fed through -c, its folder stays off sys.path.
        child = subprocess.run(
            [python, "-B", "-c", _PROBE.read_text("utf-8"), str(job), str(results)],
            env=_environment(inventory),
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        if child.returncode or not results.exists():
            raise InputError(f"{python}: the live check could not run (status {child.returncode})")
        return [json.loads(line) for line in results.read_text().splitlines()]


def _opened_first(inventory: Inventory, scope: Scope) -> list[str]:
    """What the package, or the library that opens the root by name, would have loaded by then."""
    first = [scope.opened_by.chain[-1]] if scope.opened_by and not scope.after_torch else []
    if not inventory.launcher:
        by_path = [n for n in scope.needs if n.provider and not (n.link.found or n.link.by_name)]
        first += [str(need.provider) for need in reversed(by_path)]
    return first


def _environment(inventory: Inventory) -> dict[str, str]:
    saved = dict(os.environ)
    try:
        os.environ.pop("PYTHONPATH", None)
        os.environ.pop("TORCHLD_DISABLE", None)
        children.set_python_hook(inventory.launcher)
        children.set_opens(json.dumps(inventory.settings.opens))
        if inventory.launcher and inventory.settings.strategy == "env":
            children.prepend_library_path(
                library_path.for_everything(inventory.roots, inventory.policy)
            )
        return dict(os.environ)
    finally:
        os.environ.clear()
        os.environ.update(saved)


def _judge(
    inventory: Inventory, scope: Scope, result: dict[str, Any], seconds: float
) -> Iterator[Finding]:
    owner = inventory.catalog.owner(scope.root)
    subject = "`import torch`" if result.get("in_torch") else inventory.describe(scope.root)
    at_least_warning = worst(scope.severity, "warning")

    def finding(code: str, severity: Severity, text: str, fix: str, library: str) -> Finding:
        distribution = "torch" if result.get("in_torch") else owner.name if owner else None
        return Finding(code, severity, text, fix, os.path.basename(library), None, distribution)

    if result.get("signal") == signal.SIGALRM:
        text = f"{subject} did not load within {seconds:g} seconds."
        yield finding("live-timeout", at_least_warning, text, "Raise `--timeout`.", scope.root)
    elif "signal" in result or "status" in result:
        how = (
            signal.strsignal(result["signal"])
            if "signal" in result
            else f"exit status {result['status']}"
        )
        fix = "If this host has no NVIDIA driver, try one that has. Else report it upstream."
        text = f"{subject} crashed the process as it loaded ({how})."
        yield finding("live-crash", at_least_warning, text, fix, scope.root)
    elif error := result.get("error"):
        lacking = error.partition(": cannot open shared object file")[0].rpartition(" ")[2]
        is_driver = lacking.startswith(("libcuda.so", "libnvidia-")) and not result.get("in_torch")
        text = f"{subject} did not load on this host: {error}"
        fix = "Install the NVIDIA driver." if is_driver else "Run again with TORCHLD_LOG=1 set."
        yield finding(
            "live-failure", "note" if is_driver else scope.severity, text, fix, scope.root
        )
    predicted = {os.path.realpath(path) for path in scope.loaded.values()}
    for path in result.get("mapped", ()):
        if path in predicted or inventory.roots.holds(path):
            continue
        header = inventory.search.header(path)
        locked = scope.loaded.get(header.soname) if header and header.soname else None
        if (
            locked
            and not inventory.is_from_host(os.path.basename(locked))
            and os.path.realpath(locked) not in result["mapped"]
        ):
            text = f"The host's {path} was mapped, not {inventory.describe(locked)}."
            fix = "Check LD_PRELOAD, and anything that loads it before the launcher starts."
            yield finding("live-mismatch", scope.severity, text, fix, locked)
