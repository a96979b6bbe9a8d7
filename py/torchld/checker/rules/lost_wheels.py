"""Requirements that the lock does not meet, and whether an import fails for want of one."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.checker import knowledge
from torchld.checker.faults import Fault, Stake
from torchld.checker.fixes import AddRequirements, LockChange, MatchFramework, MeetRequirements
from torchld.checker.imports.packages import Packages
from torchld.checker.native_texts import NativeTexts
from torchld.checker.requirements import Requirements, pin_of
from torchld.checker.roles import Roles
from torchld.checker.rules.causes import Causes
from torchld.checker.severities import IN_THE_LOCK, SEVERITIES, Severity
from torchld.checker.systems.interface import SystemRules
from torchld.inputs.catalog import Catalog, NamedFile
from torchld.inputs.distributions import Distribution
from torchld.inputs.native_files import NativeFiles

# With more absent projects than this, the PATHs are a choice of wheels and not a whole lock.
_MOST_LOST = 2


@dataclass(frozen=True)
class LostWheels:
    catalog: Catalog
    files: NativeFiles
    requirements: Requirements
    packages: Packages
    texts: NativeTexts
    roles: Roles
    causes: Causes
    system: SystemRules

    def faults(self, known: Sequence[Fault]) -> list[Fault]:
        """Less those whose projects another fault's fix already names."""
        # Conda solves by its own metadata, which may differ from what the wheel asked for.
        owners = [each for each in self.catalog if each.installer != "conda"]
        absent = {owner: self.requirements.absent(owner) for owner in owners}
        projects = {canonicalize_name(each.name) for own in absent.values() for each in own}
        found: list[Fault] = []
        for owner in owners if len(projects) <= _MOST_LOST else ():
            named = _named([*known, *found], "error")
            lost = [each for each in absent[owner] if canonicalize_name(each.name) not in named]
            if lost:
                failures = list(self._failed_imports(owner, lost, absent[owner]))
                found += failures or self._failed_loads(owner, lost)
        named = _named([*known, *found], "warning")
        unmet = (self._unmet(owner, named) for owner in owners if self.files.of(owner))
        return [*found, *filter(None, unmet)]

    def _unmet(self, owner: Distribution, named: set[str]) -> Fault | None:
        unmet = {}
        for requirement in self.requirements.of(owner):
            other, pin = self.catalog.named(requirement.name), pin_of(requirement)
            is_met = other and other.satisfies(requirement)
            if not is_met and canonicalize_name(requirement.name) not in named:
                unmet[pin] = f"{pin} ({f'you have {other.version}' if other else 'absent'})"
        fixes, facts = (MeetRequirements(tuple(unmet)),), {"unmet": ", ".join(unmet.values())}
        fault = Fault("unmet-requirement", "warning", fixes, NamedFile("", owner), None, facts)
        return fault if unmet else None

    def _failed_imports(
        self, owner: Distribution, lost: list[Requirement], absent: list[Requirement]
    ) -> Iterator[Fault]:
        for module, path in self._absent_imports(owner, lost):
            # A project need not be named like its module, so any absent one may have it.
            alike = [each for each in absent if _is_alike(each.name, module)] or absent
            if pins := tuple(dict.fromkeys(pin_of(each) for each in alike if each in lost)):
                facts = {"module": module, "unmet": " and ".join(pins)}
                fixes, file = (AddRequirements(pins),), NamedFile(self.catalog.name(path), owner)
                yield Fault("unmet-requirement/import", "error", fixes, file, "", facts)
                lost = [each for each in lost if each not in alike]

    def _absent_imports(
        self, owner: Distribution, lost: list[Requirement]
    ) -> Iterator[tuple[str, str]]:
        """Each module that the import cannot do without, with the file that asks for it."""
        for name, asker in self.packages.absent_modules(owner):
            if not knowledge.is_standard_module(name.partition(".")[0]):
                yield name, str(asker.file)
        for name in (each.name.lower().replace("-", "_") for each in lost):
            for path in self.files.of(owner) if not self.packages.modules.find(name) else ():
                is_asker = self.system.is_extension(path) and self.texts.imports(path, name)
                if is_asker and self._fails_import(path):
                    yield name, path
                    break

    def _failed_loads(self, owner: Distribution, lost: list[Requirement]) -> Iterator[Fault]:
        """Its Python opens, by name, a library that is called like an absent project."""
        pins = {_library_of(each.name): pin_of(each) for each in lost}
        absent = [name for name in pins if not self.causes.lookalikes(name)]
        for name in self.packages.certain_loads(owner, absent):
            fixes, facts = (AddRequirements((pins[name],)),), {"unmet": pins[name]}
            yield Fault("unmet-requirement/load", "error", fixes, NamedFile("", owner), name, facts)

    def _fails_import(self, path: str) -> bool:
        stake = Stake(IN_THE_LOCK, (path,))
        return self.roles.graded(Fault("", "error", (), stake=stake)).severity == "error"


def _named(faults: Sequence[Fault], least: Severity) -> set[str]:
    """The projects in the fixes of the faults that are at least that severe."""
    wanted = SEVERITIES[: SEVERITIES.index(least) + 1]
    pins: list[str | None] = []
    for fix in (fix for fault in faults if fault.severity in wanted for fix in fault.fixes):
        pins += fix.pins if isinstance(fix, LockChange) else ()
        pins += (fix.pin, fix.framework_pin) if isinstance(fix, MatchFramework) else ()
    return {canonicalize_name(re.split(r"[^\w.-]", pin)[0]) for pin in pins if pin}


def _library_of(project: str) -> str:
    """`libcufile.so` for nvidia-cufile-cu12."""
    name = re.sub(r"^(nvidia-)?(cuda-)?(lib)?|-cu\d+$", "", canonicalize_name(project))
    return f"lib{name.replace('-', '_')}.so"


def _is_alike(project: str, module: str) -> bool:
    letters = [re.sub(r"[\W_]", "", text.lower()) for text in (project, module)]
    return letters[0] in letters[1] or letters[1] in letters[0]
