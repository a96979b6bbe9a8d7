"""Works out why a library is missing, and so what will bring it."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from torchld import platforms
from torchld.binaries.names import folded
from torchld.checker import knowledge
from torchld.checker.fixes import (
    AddRequirements,
    Advice,
    AllowHostLibrary,
    ChangePins,
    Fix,
    Restore,
    Retarget,
    UseLauncher,
)
from torchld.checker.framework_builds import FrameworkBuilds
from torchld.checker.requirements import Requirements, pin_of
from torchld.checker.systems.interface import SystemRules
from torchld.inputs.catalog import Catalog
from torchld.inputs.native_files import NativeFiles
from torchld.loader.policy import Framework
from torchld.loader.search import Link, Search
from torchld.targets.target import Target

_VENDOR_HASH = re.compile(r"[-.][0-9a-f]{8}([0-9a-f]{24})?(?=[-.])")
_FIRST_CUDA_IN_WHEELS = 11
_NOT_LOCKED = "nothing that is locked has it."

Cause = tuple[str, tuple[Fix, ...]]  # The evidence, as the end of a sentence, and the fixes.


@dataclass(frozen=True)
class Causes:
    search: Search
    catalog: Catalog
    files: NativeFiles
    requirements: Requirements
    frameworks: FrameworkBuilds
    target: Target
    system: SystemRules

    def of(self, link: Link, framework: Framework | None) -> Cause:
        """The most specific explanation comes first. `framework` is the one that is imported."""
        name, owner = link.name, self.catalog.owner(link.needer)
        if cause := self._out_of_reach(link):
            return cause
        gone = [folded(os.path.basename(path)) for path in (owner.pruned if owner else ())]
        if owner and (name in gone or _VENDOR_HASH.search(name)):
            return f"{_NOT_LOCKED} {owner} should have shipped it.", (Restore((owner.pin,)),)
        if known := knowledge.never_shipped(name):
            advice = Advice(known[1].format(owner.name if owner else "it"))
            return f"{_NOT_LOCKED} {known[0]}", (advice,)
        if framework and (name in framework.libraries or name in self.search.policy.cuda):
            other_build = self.frameworks.cuda_mismatch(framework, link.needer, name)
            if other_build or name in framework.libraries:
                other_build += self.frameworks.release_mismatch(framework, owner)
            if other_build:
                return _NOT_LOCKED + other_build, (self.frameworks.fix(framework, owner),)
        hint = self.system.advice_on_host_copy(link)
        more, fixes = self._from_conda(link, is_dll=bool(hint)) or self._from_metadata(link)
        return _NOT_LOCKED + self._lookalike(name) + more + hint, fixes

    def _out_of_reach(self, link: Link) -> Cause | None:
        """A file of that name is locked, but will not be used."""
        file = self.catalog.file
        if link.locked_path:
            return f"plain Python does not find {file(link.locked_path)}.", (UseLauncher(),)
        if link.distrusted:
            path, folder = link.distrusted
            fix = Advice("Give that folder the program's owner, and `chmod go-w` it.")
            return f"the launcher passes over {file(path)}: other users can write {folder}.", (fix,)
        for path in self.search.roots.libraries.get(link.name, ()):
            if (header := self.search.header(path)) and header.machine != self.target.machine:
                machine = platforms.machine_name(header.machine)
                return f"{file(path)} is for {machine}.", (Retarget(self.target.platform),)
        return None

    def _from_conda(self, link: Link, *, is_dll: bool) -> Cause | None:
        owner, package = self.catalog.owner(link.needer), knowledge.conda_shipper(link.name)
        is_condas = bool(owner and owner.is_conda)
        if package and (is_condas or (is_dll and self.catalog.has_conda)):
            return f" It comes with {package}.", (Advice(f"Run `conda install {package}`."),)
        if owner and is_condas:
            fix = f"Install the conda package that has it, or solve again for {owner.name}."
            return "", (Advice(fix),)
        return None

    def _from_metadata(self, link: Link) -> Cause:
        name, owner, policy = link.name, self.catalog.owner(link.needer), self.search.policy
        shipper, framework = knowledge.shipper(name), policy.framework_offering(name)
        headers = map(self.search.header, (link.needer, *self.files.of(owner)))
        cuda = knowledge.cuda_release_of(headers)
        project = framework.package if framework else shipper and shipper.name_for(cuda)
        if wanted := self.requirements.for_library(name, owner, cuda, policy):
            requirement, asker = wanted
            project, pin = requirement.name, pin_of(requirement)
            if (installed := self.catalog.named(project)) is None:
                return f" {asker} requires {pin}, which is not locked.", (AddRequirements((pin,)),)
            if not installed.satisfies(requirement):
                text = f" {asker} requires {pin}, but you have {installed.version}."
                return text, (ChangePins((pin,)),)
        allow = AllowHostLibrary(name)
        if shipper and cuda and cuda < _FIRST_CUDA_IN_WHEELS:
            text = f" It comes with the CUDA {cuda} toolkit, older than {shipper.project} wheels."
            fix = Advice(f"Take a release of {owner.name if owner else 'it'} that ships it.")
            return text, (fix, allow)
        if project:
            return self._from_project(link, project)
        if owner is None:
            return "", (Advice("Add what ships it to the program's dependencies."), allow)
        if absent := tuple(dict.fromkeys(map(pin_of, self.requirements.absent(owner)))):
            return f" {owner} has requirements that are not locked.", (AddRequirements(absent),)
        return f" {owner} should have shipped it, or required a wheel that does.", (allow,)

    def _from_project(self, link: Link, project: str) -> Cause:
        installed, needer = self.catalog.named(project), self.catalog.file(link.needer)
        if installed is None:
            return f" It comes with {project}.", (AddRequirements((project,)),)
        if knowledge.stem(link.name) in map(knowledge.stem, self.files.of(installed)):
            both = f"{needer.owner.name if needer.owner else needer.name} and {project}"
            return "", (Advice(f"Take releases of {both} that were built for each other."),)
        return f" {installed} should have shipped it.", (Restore((installed.pin,)),)

    def _lookalike(self, name: str) -> str:
        libraries, stem = self.search.roots.libraries, knowledge.stem(name)
        if private := libraries.get(name):
            return f" {self.catalog.file(private[0])} is that package's private copy."
        similar = (other for other in libraries if stem in other.lower())
        near = [other for other in similar if knowledge.stem(other) == stem]
        if not (near := list(filter(self.target.system.is_library_name, near))):
            return ""
        # The one that is a soname, not the development link or the fully versioned file.
        best = min(near, key=lambda other: (other.endswith(".so"), len(other)))
        return f" A near miss is {self.catalog.file(libraries[best][0])}."
