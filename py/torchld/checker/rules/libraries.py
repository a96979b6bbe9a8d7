"""Findings about needs that no file meets, or that only the launcher meets."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torchld import platforms
from torchld.checker import knowledge
from torchld.checker.findings import Finding, worst
from torchld.checker.inventory import Inventory
from torchld.checker.rules import requirements, torch_builds, windows
from torchld.checker.scopes import Need, Scope
from torchld.inputs.distributions import Distribution, pin_of
from torchld.loader.roots import folded, is_dll_name
from torchld.loader.search import Link

_VENDOR_HASH = re.compile(r"[-.][0-9a-f]{8}([0-9a-f]{24})?(?=[-.])")
_FIRST_CUDA_IN_WHEELS = 11
_USE_LAUNCHER = "Start the program with `torchld run`, or make it a `py_torch_binary`."


def is_missing(inventory: Inventory, need: Need) -> bool:
    return need.provider is None and not inventory.is_from_host(need.link.name)


def missing(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    by_name: dict[str, list[tuple[Scope, Need]]] = {}
    for scope in scopes:
        for need in scope.needs:
            if is_missing(inventory, need):
                by_name.setdefault(need.link.name, []).append((scope, need))
    for name, cases in by_name.items():
        severity = worst(*(need.severity for _, need in cases))
        scope, need = next(case for case in cases if case[1].severity == severity)
        link = need.link
        cause, fix = _cause(inventory, scope, link)
        symbols = inventory.dll_symbols(link.needer)
        spelling = symbols.spelling(name) if symbols else name
        verb = "opened by name, at first use, by" if link.by_name else "needed by"
        needers = [
            inventory.name(path) for each, _ in cases for path in _needers(inventory, each, name)
        ]
        yield inventory.finding(
            "missing-library",
            severity,
            f"{spelling} is {verb} {inventory.describe(link.needer)}, but{cause}",
            fix,
            library=spelling,
            needer=link.needer,
            also_needed_by=tuple(
                n for n in dict.fromkeys(needers) if n != inventory.name(link.needer)
            ),
            searched=searched(inventory, link),
        )


def pruned(
    inventory: Inventory, scopes: Sequence[Scope], said: Sequence[Finding]
) -> Iterator[Finding]:
    """Files that nothing links, so that only their wheel's RECORD shows them to be gone."""
    done = {folded(finding.library or "") for finding in said}
    required = (path for scope in scopes if scope.severity == "error" for path in scope.new)
    openers = {
        glob: path for path in required for glob in inventory.policy.opened_by(inventory.name(path))
    }
    for owner in inventory.catalog:
        for path in owner.pruned if owner.installer != "conda" else ():
            name = folded(os.path.basename(path))
            opener = next((file for glob, file in openers.items() if fnmatchcase(name, glob)), None)
            is_needed = opener or path in inventory.policy.required or path in inventory.required
            if is_needed and not inventory.is_dispensable(path) and name not in done:
                use = (
                    f"is opened by name by {inventory.describe(opener)}"
                    if opener
                    else "is required"
                )
                yield Finding(
                    "missing-library",
                    "error",
                    f"{path} {use}, but is not there. {owner} should have shipped it.",
                    _reinstall(owner),
                    library=name,
                    needed_by=inventory.name(opener) if opener else None,
                    distribution=owner.name,
                )


def searched(inventory: Inventory, link: Link) -> tuple[str, ...]:
    steps = inventory.search.steps(link.chain, link.name)
    if not inventory.launcher:
        return tuple(dict.fromkeys(step.folder for step in steps))
    folders = [inventory.folder_name(step.folder) for step in steps]
    return (
        *dict.fromkeys(filter(None, folders)),
        f"all {len(inventory.roots.folders)} import roots",
        f"the {inventory.baseline} baseline",
    )


def _needers(inventory: Inventory, scope: Scope, name: str) -> Iterator[str]:
    for path in scope.new:
        if (header := inventory.search.header(path)) and name in header.needed:
            yield path


def _cause(inventory: Inventory, scope: Scope, link: Link) -> tuple[str, str]:
    """The rest of the message, and the fix. The most specific explanation comes first."""
    name, owner = link.name, inventory.catalog.owner(link.needer)
    if link.meant:
        return f" plain Python does not find {inventory.describe(link.meant)}.", _USE_LAUNCHER
    text = " nothing that is locked has it."
    for path, folder in inventory.search.passed_over.items():
        if folded(os.path.basename(path)) == name:
            text = f" the launcher passes over {inventory.describe(path)}: other users can write"
            return f"{text} {folder}.", "Give that folder the program's owner, and `chmod go-w` it."
    if namesake := _for_another_machine(inventory, link):
        return f" {namesake}.", f"Lock the wheels for {inventory.baseline}."
    gone = [folded(os.path.basename(path)) for path in (owner.pruned if owner else ())]
    if owner and (name in gone or _VENDOR_HASH.search(name)):
        return f"{text} {owner} should have shipped it.", _reinstall(owner)
    if known := knowledge.never_shipped(name):
        return f"{text} {known[0]}", known[1].format(owner.name if owner else "it")
    is_torchs = name in inventory.policy.torch
    if scope.after_torch and (is_torchs or name in inventory.policy.cuda):
        other_build = torch_builds.cuda_mismatch(inventory, link.needer, name)
        if other_build or is_torchs:
            other_build += torch_builds.built_for(inventory, owner)
        if other_build:
            return text + other_build, torch_builds.fix(inventory, owner)
    text += _lookalike(inventory, name)
    hint = windows.on_path(inventory, link) if inventory.is_windows else ""
    is_conda = (owner and owner.is_conda) or (hint and inventory.install.conda_prefixes)
    if is_conda and (package := knowledge.conda_shipper(name)):
        return f"{text} It comes with {package}.{hint}", f"Run `conda install {package}`."
    if owner and owner.is_conda:
        fix = f"Install the conda package that has it, or solve again for {owner.name}."
        return text + hint, fix
    more, fix = _from_metadata(inventory, link)
    return text + more + hint, fix


def _from_metadata(inventory: Inventory, link: Link) -> tuple[str, str]:
    name, owner = link.name, inventory.catalog.owner(link.needer)
    shipper = knowledge.shipper(name)
    cuda = inventory.cuda_release([link.needer, *(inventory.files_of(owner) if owner else ())])
    project = "torch" if name in inventory.policy.torch else shipper and shipper.name_for(cuda)
    if wanted := requirements.for_library(inventory, name, owner, cuda):
        requirement, asker = wanted
        project, asks = requirement.name, f" {asker} requires {pin_of(requirement)}"
        installed = inventory.catalog.named(project)
        if installed is None:
            return f"{asks}, which is not locked.", requirements.add(requirement)
        if not installed.satisfies(requirement):
            return f"{asks}, but you have {installed.version}.", requirements.repin(requirement)
    allow = f'If every host has it, add "{name}" to `host-libraries` in the settings'
    allow += ", and its folder to `dll-folders`." if inventory.is_windows else "."
    if shipper and cuda and cuda < _FIRST_CUDA_IN_WHEELS:
        fix = f"Take a release of {owner.name if owner else 'it'} that ships it. {allow}"
        return f" It comes with the CUDA {cuda} toolkit, older than {shipper.project} wheels.", fix
    if project:
        installed = inventory.catalog.named(project)
        if installed is None:
            return f" It comes with {project}.", requirements.add(project)
        if any(
            knowledge.stem(path) == knowledge.stem(name) for path in inventory.files_of(installed)
        ):
            needer = owner.name if owner else inventory.name(link.needer)
            return "", f"Take releases of {needer} and {project} that were built for each other."
        return f" {installed} should have shipped it.", _reinstall(installed)
    if owner is None:
        return "", f"Add what ships it to the program's dependencies. {allow}"
    if absent := requirements.absent(inventory, owner):
        pins = ", ".join(f"`{pin_of(each)}`" for each in absent)
        return f" {owner} has requirements that are not locked.", f"Add {pins} and lock again."
    return f" {owner} should have shipped it, or required a wheel that does.", allow


def _for_another_machine(inventory: Inventory, link: Link) -> str | None:
    for path in inventory.roots.libraries.get(link.name, ()):
        header = inventory.search.header(path)
        if header and header.machine != inventory.baseline.machine:
            return f"{inventory.describe(path)} is for {platforms.machine_name(header.machine)}"
    return None


def _reinstall(distribution: Distribution) -> str:
    return f"Reinstall `{distribution.pin}`, and check that nothing prunes its files."


def _lookalike(inventory: Inventory, name: str) -> str:
    libraries = inventory.roots.libraries
    if private := libraries.get(name):
        return f" {inventory.describe(private[0])} is that package's private copy."
    near = [other for other in libraries if knowledge.stem(other) == knowledge.stem(name)]
    near = [other for other in near if is_dll_name(other) == inventory.is_windows]
    if not near:
        return ""
    # The one that is a soname, not the development link or the fully versioned file.
    best = min(near, key=lambda other: (other.endswith(".so"), len(other)))
    return f" A near miss is {inventory.describe(libraries[best][0])}."


def beyond_repair(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    seen = set()
    for scope in scopes:
        for link in scope.beyond_repair:
            header = inventory.search.header(str(link.meant))
            if link.name in seen or not header:
                continue
            seen.add(link.name)
            why = "the two need each other"
            if header.soname != link.name:
                why = f"its SONAME is {header.soname or 'absent'}"
            yield cannot_preload(inventory, scope, link, why)


def cannot_preload(inventory: Inventory, scope: Scope, link: Link, why: str) -> Finding:
    return inventory.finding(
        "cannot-preload",
        scope.severity,
        f"{inventory.describe(link.needer)} does not find"
        f" {inventory.describe(str(link.meant))}, and preloading cannot help: {why}.",
        'Set `strategy = "env"`.',
        library=link.name,
        needer=link.needer,
    )


def no_variant_loads(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    for group in inventory.policy.variants:
        variants = [scope for scope in scopes if inventory.name(scope.root) in group]
        lacking = [
            [need.link.name for need in scope.needs if is_missing(inventory, need)]
            for scope in variants
        ]
        name = inventory.name(variants[-1].root) if variants else ""
        if variants and all(lacking) and name not in inventory.optional:
            owner = inventory.catalog.owner(variants[-1].root)
            yield inventory.finding(
                "no-variant-loads",
                "warning",
                f"{owner or os.path.dirname(name)} loads one of {len(variants)} variants, but each"
                f" lacks a library. {name} lacks {', '.join(lacking[-1])}.",
                "Install those on the host and list them under `host-libraries` in the settings.",
                library=lacking[-1][0],
                needer=variants[-1].root,
            )


def repaired(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    seen, owner_of = set(), inventory.catalog.owner
    for scope in scopes if inventory.launcher else ():
        for link in (need.link for need in scope.needs if scope.severity != "note"):
            if inventory.is_windows and owner_of(str(link.meant)) == owner_of(link.needer):
                continue  # Packages add their own folders, which no header shows.
            if link.astray and link.name not in seen and link not in scope.beyond_repair:
                seen.add(link.name)
                yield inventory.finding(
                    "repaired",
                    "note",
                    f"The launcher gives {inventory.describe(str(link.meant))} to"
                    f" {inventory.name(link.needer)}, which would not find it.",
                    None,
                    library=link.name,
                    needer=link.needer,
                )
