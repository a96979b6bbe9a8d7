"""Works out why a library is missing, and which fix will bring it.

The result completes a message such as "libcudnn.so.9 is needed by app/core.so, but ...".
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from packaging.requirements import Requirement

from torchld.formats import platforms
from torchld.graph import cuda_plugins, knowledge
from torchld.graph.build import Graph
from torchld.graph.requirements import format_requirement
from torchld.rules import blame
from torchld.rules.faults import Blame
from torchld.rules.fixes import (
    AddRequirements,
    Advice,
    AllowHostLibrary,
    ChangePins,
    Fix,
    LockChange,
    Restore,
    Retarget,
    UseLauncher,
    fix_for_framework_mismatch,
    project_names,
)
from torchld.runtime.formats.names import is_dll_name, library_stem
from torchld.runtime.model.links import Link
from torchld.runtime.model.policy import Framework
from torchld.sources.distributions import Distribution
from torchld.targets import known_hosts
from torchld.targets.real_hosts import RealHost

_FIRST_CUDA_IN_WHEELS = 11
_NOT_LOCKED = "nothing that is locked has it."


class LibraryCause(NamedTuple):
    """Why a library is missing, and what to do about it."""

    # The end of the message, after "but". In the result of a function named `_hint_*`, it is only
    # the sentences to append to that, each with a space before it.
    text: str
    fixes: tuple[Fix, ...]


def explain_missing_library(graph: Graph, link: Link, framework: Framework | None) -> LibraryCause:
    """Explain why a link does not get its library.

    `framework` is the framework that has been imported before the file is loaded, if there is one.
    """
    host = None if is_dll_name(link.name) else graph.target.host
    if host and link.name in graph.search.policy.host and not link.locked_path:
        cause = LibraryCause("", (AllowHostLibrary(link.name),))
    else:
        cause = _explain_from_lock(graph, link, framework)
    *better_fixes, last_fix = cause.fixes
    if not (host and isinstance(last_fix, AllowHostLibrary)):
        return cause
    # The check has read the host and has not found the library, so allowing it would not help.
    text, install = explain_missing_on_host(
        host, link.name, graph.catalog.find_owner(link.needed_by)
    )
    if better_fixes:
        return LibraryCause(cause.text, (*better_fixes, install))
    return LibraryCause(text, (install,))


def group_for_library(library: str, fixes: Sequence[Fix], blamed: Blame) -> Hashable:
    """Return the `group` for the fault of a missing library.

    If a wheel is lost, out of reach or of another release, all its libraries have the same fix.
    Grouping them by that fix makes them one finding. Any other library is a finding of its own.
    """
    best_fix = fixes[0]
    is_about_a_wheel = blamed is Blame.PROMISE or isinstance(best_fix, (LockChange, UseLauncher))
    if is_about_a_wheel and not isinstance(best_fix, Restore):
        return best_fix
    return library


def explain_missing_on_host(
    host: RealHost, library: str, needed_by: Distribution | None
) -> tuple[str, Advice]:
    """Return the end of a message, and the fix, for a library that a real host does not supply."""
    if found := host.find_unsearched_folder(library):
        folder, is_configured = found
        text = f"{host.noun} has it only in {folder}, "
        if is_configured:
            fix = f"Run `ldconfig` in {host.noun}, after the library is installed."
            return text + "and its ld.so.cache does not list it.", Advice(fix)
        fix = f"Add {folder} to LD_LIBRARY_PATH, or to ld.so.conf and run `ldconfig`."
        return text + "where the loader does not look.", Advice(fix)
    command = known_hosts.install_command(library, host.os_release_names)
    fix = f"run `{command}` in {host.noun}" if command else f"install it in {host.noun}"
    if needed_by and (headless := known_hosts.find_headless_variant(needed_by.name, library)):
        fix = f"take `{headless}` in place of {needed_by.name}, or {fix}"
    return f"{host.noun} does not have it.", Advice(f"{fix[0].upper()}{fix[1:]}.")


def _explain_from_lock(graph: Graph, link: Link, framework: Framework | None) -> LibraryCause:
    """Explain a missing library from the locked files. The most specific explanation wins."""
    library = link.name
    owner = graph.catalog.find_owner(link.needed_by)
    if cause := _explain_unreachable_copy(graph, link):
        return cause

    incomplete_wheel = blame.find_pruned_wheel(graph, link)
    if not incomplete_wheel and blame.is_vendored(library):
        incomplete_wheel = owner
    if incomplete_wheel:
        text = f"{_NOT_LOCKED} {incomplete_wheel} should have shipped it."
        if other := blame.find_wheel_with_same_copy(graph, link):
            text = (
                f"{incomplete_wheel} does not have it. The copy in {other} is used only if"
                " that wheel has loaded it first."
            )
        return LibraryCause(text, (Restore((incomplete_wheel.pin,)),))

    if known := knowledge.describe_never_shipped(library):
        advice = Advice(known[1].format(owner.name if owner else "it"))
        return LibraryCause(f"{_NOT_LOCKED} {known[0]}", (advice,))

    if framework and (library in framework.libraries or library in graph.search.policy.cuda):
        mismatch = graph.frameworks.describe_cuda_mismatch(framework, link.needed_by, library)
        if mismatch or library in framework.libraries:
            mismatch += graph.frameworks.describe_release_mismatch(framework, owner)
        if mismatch:
            fix = fix_for_framework_mismatch(graph.frameworks.find_matching_pins(framework, owner))
            return LibraryCause(_NOT_LOCKED + mismatch, (fix,))

    hint = _hint_from_conda(graph, link, is_dll=is_dll_name(library))
    if hint is None:
        hint = _hint_from_metadata(graph, link)
    about_host_copy = graph.binding.advice_on_host_copy(link)
    text = _NOT_LOCKED + _describe_similar_file(graph, library) + hint.text + about_host_copy
    return LibraryCause(text, hint.fixes)


def _explain_unreachable_copy(graph: Graph, link: Link) -> LibraryCause | None:
    """Explain a library that is locked but will not be used. Return None for any other."""
    catalog = graph.catalog
    if link.locked_path:
        text = f"plain Python does not find {catalog.named_file(link.locked_path)}."
        return LibraryCause(text, (UseLauncher(),))
    if link.untrusted:
        path, folder = link.untrusted
        text = f"the launcher ignores {catalog.named_file(path)}: other users can write {folder}."
        fix = Advice("Give that folder the program's owner, and `chmod go-w` it.")
        return LibraryCause(text, (fix,))
    for path in graph.search.roots.libraries.get(link.name, ()):
        header = graph.search.header(path)
        if header and header.machine != graph.target.machine:
            text = f"{catalog.named_file(path)} is for {platforms.machine_name(header.machine)}."
            return LibraryCause(text, (Retarget(graph.target.platform),))
    return None


def _hint_from_conda(graph: Graph, link: Link, *, is_dll: bool) -> LibraryCause | None:
    """Point to a conda package. Return None if the library is not expected to come from conda."""
    owner = graph.catalog.find_owner(link.needed_by)
    package = knowledge.find_conda_package_shipping(link.name)
    owner_is_conda = bool(owner and owner.is_conda)
    if package and (owner_is_conda or (is_dll and graph.catalog.has_conda)):
        fix = Advice(f"Run `conda install {package}`.")
        return LibraryCause(f" It comes with {package}.", (fix,))
    if owner and owner_is_conda:
        fix = Advice(f"Install the conda package that has it, or solve again for {owner.name}.")
        return LibraryCause("", (fix,))
    return None


def _cuda_release(graph: Graph, link: Link) -> int | None:
    """Return the major release of CUDA that a file was built for, if anything shows it."""
    owner = graph.catalog.find_owner(link.needed_by)
    headers = map(graph.search.header, (link.needed_by, *graph.files.owned_by(owner)))
    if cuda := knowledge.cuda_release(link.name) or knowledge.linked_cuda_release(headers):
        return cuda
    return cuda_plugins.cuda_release_in_name(owner) if owner else None


def _hint_from_metadata(graph: Graph, link: Link) -> LibraryCause:
    """Point to the project that ships a library, as the requirements and the policy files show."""
    library = link.name
    owner = graph.catalog.find_owner(link.needed_by)
    shipper = knowledge.find_project_shipping(library)
    framework = graph.search.policy.framework_shipping(library)
    cuda = _cuda_release(graph, link) if shipper else None
    project = framework.package if framework else None
    if shipper:
        release = cuda or knowledge.newest_cuda_release(graph.search.roots.standalone_libraries)
        project = shipper.pin(library, release or knowledge.USUAL_CUDA)

    if found := blame.find_requirement_for_library(graph, link, cuda):
        requirement, requirer = found
        if shipper and not shipper.allows_library(library, requirement):
            return _hint_at_conflict(graph, link, str(project), requirer)
        project = requirement.name
        pin = format_requirement(requirement)
        installed = graph.catalog.find_distribution(project)
        if installed is None:
            text = f" {requirer} requires {pin}, which is not locked."
            return LibraryCause(text, (AddRequirements((pin,)),))
        if not installed.satisfies(requirement):
            text = f" {requirer} requires {pin}, but you have {installed.version}."
            return LibraryCause(text, (ChangePins((pin,)),))

    allow = AllowHostLibrary(library)
    if shipper and cuda and cuda < _FIRST_CUDA_IN_WHEELS:
        text = f" It comes with the CUDA {cuda} toolkit, older than {shipper.project} wheels."
        fix = Advice(
            f"Take a release of {owner.name if owner else 'it'} that ships it.",
            newer=project_names(owner),
        )
        return LibraryCause(text, (fix, allow))
    if (
        shipper
        and owner
        and (extra := graph.requirements.find_extra_providing(library, owner, cuda))
    ):
        hint = _hint_at_project(graph, link, str(project))
        if isinstance(hint.fixes[0], AddRequirements):
            # The wheel's own extra brings the right release of the project.
            return LibraryCause(hint.text, (AddRequirements((extra.pin,)),))
        return hint

    provider = blame.find_wheel_with_other_version(graph, link)
    if not project and provider:
        project = provider.name
    if project:
        return _hint_at_project(graph, link, project)
    if owner is None:
        fix = Advice("Add what ships it to the program's dependencies.")
        return LibraryCause("", (fix, allow))
    return _hint_for_unknown_library(graph, link, owner)


def _hint_for_unknown_library(graph: Graph, link: Link, owner: Distribution) -> LibraryCause:
    """Guess where a library comes from that no project is known to ship.

    A lost requirement may have it. If no host is likely to have it, it may also come with another
    release of a requirement, or with an extra.
    """
    library = link.name
    allow = AllowHostLibrary(library)
    requirer, lost = blame.find_lost_requirements_for_library(graph, link)
    if lost:
        pins = tuple(dict.fromkeys(map(format_requirement, lost)))
        text = f" {requirer} requires {' and '.join(pins)}, which the lock does not have."
        return LibraryCause(text, (AddRequirements(pins), allow))
    if not known_hosts.is_commonly_packaged(library):
        for requirement, installed in graph.requirements.mismatched(owner):
            pin = format_requirement(requirement)
            text = f" {owner} requires {pin}, but you have {installed.version}."
            return LibraryCause(text, (ChangePins((pin,)), allow))
        if extra := graph.requirements.find_extra_providing(library, owner, None):
            text = f" It may come with {extra.project}."
            return LibraryCause(text, (AddRequirements((extra.pin,)), allow))
    if blame.belongs_in_own_wheel(graph, link):
        return LibraryCause(f" {owner} should have shipped it.", (Restore((owner.pin,)), allow))
    return LibraryCause(f" {owner} leaves it to the host.", (allow,))


def _hint_at_conflict(graph: Graph, link: Link, pin: str, requirer: Distribution) -> LibraryCause:
    """Explain a library that comes with `pin`, while `requirer` requires a release without it."""
    file = graph.catalog.named_file(link.needed_by)
    name = file.owner.name if file.owner else file.name
    fix = Advice(
        f"Take a newer {name}, or a release of {requirer.name} that accepts `{pin}`.",
        newer=project_names(file.owner, requirer),
    )
    return LibraryCause(f" It comes with {pin}, which {requirer} rules out.", (fix,))


def _hint_at_project(graph: Graph, link: Link, pin: str) -> LibraryCause:
    """Explain a library that is known to come with `pin`, a project's name or `NAME<VERSION`."""
    project = pin.partition("<")[0]
    installed = graph.catalog.find_distribution(project)
    if installed is None:
        return LibraryCause(f" It comes with {pin}.", (AddRequirements((pin,)),))
    if not installed.satisfies(Requirement(pin)):
        return LibraryCause(f" It comes with {pin}.", (ChangePins((pin,)),))
    if library_stem(link.name) in map(library_stem, graph.files.owned_by(installed)):
        # The project is locked, and has another version of the library.
        file = graph.catalog.named_file(link.needed_by)
        name = file.owner.name if file.owner else file.name
        fix = Advice(
            f"Take releases of {name} and {project} that were built for each other.",
            newer=project_names(file.owner, installed),
            older=project_names(installed, file.owner),
        )
        return LibraryCause("", (fix,))
    return LibraryCause(f" {installed} should have shipped it.", (Restore((installed.pin,)),))


def _describe_similar_file(graph: Graph, library: str) -> str:
    """Return a sentence about a locked file that the user may mistake for the library, or ""."""
    libraries = graph.search.roots.libraries
    if private_copies := libraries.get(library):
        return f" {graph.catalog.named_file(private_copies[0])} is that package's private copy."
    similar_names = graph.files.find_other_versions(library)
    if not similar_names:
        return ""
    # Prefer a soname (libx.so.1) to the development link (libx.so) and the file (libx.so.1.2.3).
    best = min(similar_names, key=lambda name: (name.endswith(".so"), len(name)))
    return f" The closest match is {graph.catalog.named_file(libraries[best][0])}."
