"""Runs the probe on each scope, and judges what came of it."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from torchld.errors import InputError
from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.graph.scopes import Scope
from torchld.graph.systems.glibc import GlibcBinding
from torchld.rules.faults import Blame, Fault
from torchld.rules.fixes import Advice
from torchld.runtime.launcher import environment, handover, process, search_path
from torchld.runtime.model.search import Search
from torchld.settings import Settings
from torchld.sources.catalog import Catalog, NamedFile
from torchld.sources.distributions import Distribution
from torchld.targets.target import Target

_PROBE = Path(__file__).with_name("probe.py")
_LACKS_THE_DRIVER = re.compile(r"lib(cuda\.so|nvidia-)\S*: cannot open shared object file")


def faults(graph: Graph, settings: Settings, seconds: float) -> list[Fault]:
    """Where a file fails or a wheel is lost, a real import of its package shows what that costs."""
    search, catalog, target = graph.search, graph.catalog, graph.target
    if not isinstance(binding := graph.binding, GlibcBinding) or sys.platform != "linux":
        raise InputError("--live needs Linux wheels and a Linux host")
    scopes = {
        scope.root: scope
        for scope in graph.scopes
        if (header := search.header(scope.root)) and not header.is_program
        if scope.root not in scope.host_files
        and not search.policy.is_optional(catalog.name(scope.root))
    }

    def probe(loads: list[dict[str, Any]]) -> list[dict[str, Any]]:
        job = {"roots": search.roots.folders, "loads": loads, "seconds": seconds}
        python = graph.install.python or sys.executable
        return _probe(python, job, _environment(search, settings, target)) if loads else []

    found: list[Fault] = []
    for result in probe([_load(scope, search, target, binding) for scope in scopes.values()]):
        scope = scopes[result["path"]]
        module = result.get("in_import")
        file = catalog.file(scope.root)
        file = NamedFile(file.name, catalog.named(module)) if module else file
        for fault in _failure(file, result, seconds):
            known: tuple[object, ...] = (
                *scope.members,
                *(x.link.name for x in scope.needs if x.is_missing),
            )
            known += tuple(filter(None, [module and file.owner]))
            found.append(replace(fault, strikes=(scope.root,), repeats=known))
        found += _mismatches(scope, search, catalog, target, result.get("mapped", ()))
    modules = {
        x: each for each in _suspects(graph, found) for x in graph.packages.modules.top_level(each)
    }
    for result in probe([{"path": "", "import": module} for module in modules]):
        owner = modules[result["in_import"]]
        causes = (owner, *graph.requirements.closure(owner))
        found += (
            replace(x, repeats=causes) for x in _failure(NamedFile("", owner), result, seconds)
        )
    return found


def _suspects(graph: Graph, failures: Sequence[Fault]) -> Iterator[Distribution]:
    struck = graph.usages.with_users(path for fault in failures for path in fault.strikes)
    owners = set(map(graph.catalog.owner, struck))
    for owner in filter(graph.files.of, graph.catalog):
        required = (owner, *graph.requirements.closure(owner))
        if owner in owners or any(x.pruned or graph.requirements.absent(x) for x in required):
            yield owner


def _load(scope: Scope, search: Search, target: Target, binding: GlibcBinding) -> dict[str, Any]:
    package = scope.framework and scope.framework.package
    # What the package, or the library that opens the root by name, would have loaded by then.
    first = [scope.opened_by.chain[-1]] if scope.opened_by and not package else []
    for link, provider, _, _ in () if target.has_launcher else reversed(scope.needs):
        first += [provider] if provider and not (link.loader_path or link.by_name) else []
    is_there = package and any(map(os.path.isdir, search.roots.merged(package)))
    module, shared = package if is_there else "", binding.assumed_global(scope)
    return {"path": scope.root, "import": module, "global": shared, "first": first}


def _probe(python: str, job: dict[str, Any], environment: dict[str, str]) -> list[dict[str, Any]]:
    with tempfile.TemporaryDirectory(prefix="torchld-") as scratch:
        question, results = Path(scratch, "job.json"), Path(scratch, "results.jsonl")
        question.write_text(json.dumps(job))
        # The probe limits each load itself. Fed through -c, its folder stays off sys.path.
        child = subprocess.run(
            [python, "-B", "-c", _PROBE.read_text("utf-8"), str(question), str(results)],
            env=environment,
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        if child.returncode or not results.exists():
            raise InputError(f"{python}: the live check could not run (status {child.returncode})")
        return [json.loads(line) for line in results.read_text().splitlines()]


def _environment(search: Search, settings: Settings, target: Target) -> dict[str, str]:
    saved, has_launcher = dict(os.environ), target.has_launcher
    own_settings = environment.settings_text
    try:
        os.environ.pop("PYTHONPATH", None)
        os.environ.pop("TORCHLD_DISABLE", None)
        environment.set_python_hook(has_launcher)
        environment.set_settings(settings.for_launcher().text())
        if has_launcher:
            host = process.SYSTEM.host(os.environ.get("LD_LIBRARY_PATH", ""), None)
            plan = process.SYSTEM.plan_start(search.on(host), settings.strategy)
            environment.export_library_path(plan.exported)
            private = search_path.private_folders(plan)
            given = handover.of_plan(search.roots, plan, settings.strategy, private)
            # The probe gets its roots only later, so it must not plan for its interpreter's own.
            os.environ.update(given._replace(restarts="1").variables())
        return dict(os.environ)
    finally:
        environment.set_settings(own_settings)
        os.environ.clear()
        os.environ.update(saved)


def _failure(file: NamedFile, result: dict[str, Any], seconds: float) -> Iterator[Fault]:
    module = result.get("in_import")

    def fault(code: str, blame: Blame, fix: str, cause: object) -> Fault:
        facts = {"subject": f"`import {module}`" if module else file, "cause": cause}
        return Fault(code, (Advice(fix),), file, None, facts, blame=blame)

    if result.get("signal") == signal.SIGALRM:
        yield fault("live-timeout", Blame.DAMAGE, "Raise `--timeout`.", f"{seconds:g}")
    elif "signal" in result or "status" in result:
        how = f"exit status {result['status']}" if "status" in result else None
        fix = "If this host has no NVIDIA driver, try one that has. Else report it upstream."
        yield fault("live-crash", Blame.DAMAGE, fix, how or signal.strsignal(result["signal"]))
    elif error := result.get("error"):
        if _LACKS_THE_DRIVER.search(error) and not (module and result["path"]):
            lacking = fault("live-failure", Blame.NOBODY, "Install the NVIDIA driver.", error)
            yield replace(lacking, costs=Role.OPTIONAL)
        else:
            yield fault("live-failure", Blame.NOBODY, "Run again with TORCHLD_LOG=1 set.", error)


def _mismatches(
    scope: Scope, search: Search, catalog: Catalog, target: Target, mapped: Sequence[str]
) -> Iterator[Fault]:
    predicted = set(map(os.path.realpath, scope.loaded.values()))
    fix = Advice("Check LD_PRELOAD, and anything that loads it before the launcher starts.")
    for path in (each for each in mapped if each not in predicted and not search.roots.holds(each)):
        header = search.header(path)
        locked = scope.loaded.get(header.soname) if header and header.soname else None
        if not locked or target.supplies(os.path.basename(locked)):
            continue
        if os.path.realpath(locked) not in mapped:
            facts = {"path": path, "locked": catalog.file(locked)}
            file = NamedFile(catalog.name(locked), catalog.owner(scope.root))
            group, struck = (path, locked), (scope.root,)
            yield Fault("live-mismatch", (fix,), file, None, facts, group, strikes=struck)
