"""Findings about needs that no file meets, or that only the launcher meets."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

from torchld import platforms
from torchld.checker import knowledge
from torchld.checker.diagnosis import requirements, torch_builds
from torchld.checker.distributions import Distribution, pin_of
from torchld.checker.findings import Finding, worst
from torchld.checker.inventory import Inventory
from torchld.checker.scopes import Need, Scope
from torchld.runtime.search import Link

_VENDOR_HASH = re.compile(r"[-.][0-9a-f]{8}(?=[-.])")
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
        owner = inventory.catalog.owner(link.needer)
        verb = "opened by name, at first use, by" if link.by_name else "needed by"
        needers = [
            inventory.name(path) for each, _ in cases for path in _needers(inventory, each, name)
        ]
        yield Finding(
            "missing-library",
            severity,
            f"{name} is {verb} {inventory.describe(link.needer)}, but{cause}",
            fix,
            library=name,
            needed_by=inventory.name(link.needer),
            distribution=owner.name if owner else None,
            also_needed_by=tuple(
                n for n in dict.fromkeys(needers) if n != inventory.name(link.needer)
            ),
            searched=searched(inventory, link),
        )


def pruned(
    inventory: Inventory, scopes: Sequence[Scope], said: Sequence[Finding]
) -> Iterator[Finding]:
    """Files that nothing links, so that only their wheel's RECORD shows them to be gone."""
    done = {finding.library for finding in said}
    required = (path for scope in scopes if scope.severity == "error" for path in scope.new)
    openers = {
        glob: path for path in required for glob in inventory.policy.opened_by(inventory.name(path))
    }
    for owner in inventory.catalog:
        for path in owner.pruned if owner.installer != "conda" else ():
            name = os.path.basename(path)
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
    steps = inventory.search.glibc_steps(link.chain, link.name)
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
    if namesake := _for_another_machine(inventory, link):
        return f" {namesake}.", f"Lock the wheels for {inventory.baseline}."
    if owner and (name in map(os.path.basename, owner.pruned) or _VENDOR_HASH.search(name)):
        return f"{text} {owner} should have shipped it.", _reinstall(owner)
    is_torchs = name in inventory.policy.torch
    if scope.after_torch and (is_torchs or name in inventory.policy.cuda):
        other_build = torch_builds.cuda_mismatch(inventory, link.needer, name)
        if other_build or is_torchs:
            other_build += torch_builds.built_for(inventory, owner)
        if other_build:
            return text + other_build, torch_builds.fix(inventory, owner)
    text += _lookalike(inventory, name)
    if owner and owner.is_conda:
        if package := knowledge.conda_shipper(name):
            return f"{text} It comes with {package}.", f"Run `conda install {package}`."
        return text, f"Install the conda package that has it, or solve again for {owner.name}."
    more, fix = _from_metadata(inventory, link)
    return text + more, fix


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
    if project:
        installed = inventory.catalog.named(project)
        if installed is None:
            return f" It comes with {project}.", requirements.add(project)
        if any(_stem(path) == _stem(name) for path in inventory.files_of(installed)):
            needer = owner.name if owner else inventory.name(link.needer)
            return "", f"Take releases of {needer} and {project} that were built for each other."
        return f" {installed} should have shipped it.", _reinstall(installed)
    allow = f'If every host has it, add "{name}" to `host-libraries` in the settings.'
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


def _stem(library: str) -> str:
    return os.path.basename(library).lower().partition(".so")[0]


def _lookalike(inventory: Inventory, name: str) -> str:
    libraries = inventory.roots.libraries
    if private := libraries.get(name):
        return f" {inventory.describe(private[0])} is that package's private copy."
    near = [other for other in libraries if _stem(other) == _stem(name)]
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
            owner = inventory.catalog.owner(link.needer)
            yield Finding(
                "cannot-preload",
                scope.severity,
                f"{inventory.describe(link.needer)} does not find"
                f" {inventory.describe(str(link.meant))}, and preloading cannot help: {why}.",
                'Set `strategy = "env"`.',
                library=link.name,
                needed_by=inventory.name(link.needer),
                distribution=owner.name if owner else None,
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
            yield Finding(
                "no-variant-loads",
                "warning",
                f"{owner or os.path.dirname(name)} loads one of {len(variants)} variants, but each"
                f" lacks a library. {name} lacks {', '.join(lacking[-1])}.",
                "Install those on the host and list them under `host-libraries` in the settings.",
                library=lacking[-1][0],
                needed_by=name,
                distribution=owner.name if owner else None,
            )


def repaired(inventory: Inventory, scopes: Sequence[Scope]) -> Iterator[Finding]:
    seen = set()
    for scope in scopes if inventory.launcher else ():
        for link in (need.link for need in scope.needs if scope.severity != "note"):
            if link.astray and link.name not in seen and link not in scope.beyond_repair:
                seen.add(link.name)
                owner = inventory.catalog.owner(link.needer)
                yield Finding(
                    "repaired",
                    "note",
                    f"The launcher gives {inventory.describe(str(link.meant))} to"
                    f" {inventory.name(link.needer)}, which would not find it.",
                    None,
                    library=link.name,
                    needed_by=inventory.name(link.needer),
                    distribution=owner.name if owner else None,
                )
