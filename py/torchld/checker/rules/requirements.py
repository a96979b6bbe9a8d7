"""Reads the wheels' own metadata for what should have been locked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld import platforms
from torchld.checker import knowledge
from torchld.checker.findings import Finding
from torchld.checker.inventory import Inventory
from torchld.inputs.distributions import Distribution, pin_of


def of(inventory: Inventory, distribution: Distribution) -> list[Requirement]:
    """With markers judged for the target, so that the result is the same on every machine."""
    abi = (inventory.python_abi or "311").rstrip("t")
    machine = inventory.baseline.machine
    markers = {
        "implementation_name": "cpython",
        "os_name": "posix",
        "platform_machine": platforms.machine_name(machine) if machine else "x86_64",
        "platform_python_implementation": "CPython",
        "platform_system": "Linux",
        "python_full_version": f"{abi[0]}.{abi[1:]}.99",
        "python_version": f"{abi[0]}.{abi[1:]}",
        "sys_platform": "linux",
    }
    if inventory.is_windows:
        name = markers["platform_machine"].removeprefix("win_").upper().replace("WIN32", "x86")
        markers.update(
            os_name="nt", platform_machine=name, platform_system="Windows", sys_platform="win32"
        )
    return inventory.catalog.requirements(distribution, markers)


def for_library(
    inventory: Inventory, library: str, needer: Distribution | None, cuda: int | None
) -> tuple[Requirement, Distribution] | None:
    """The requirement that would bring in a library, and whose it is. The tightest wins."""
    shipper = knowledge.shipper(library)
    stem = knowledge.stem(library).replace("_", "-")

    def ships(requirement: Requirement, asker: Distribution) -> bool:
        name = canonicalize_name(requirement.name)
        if library in inventory.policy.torch:
            return name == "torch"
        if shipper:
            if shipper.extra in requirement.extras:  # As of cuda-toolkit, if that is absent too.
                return inventory.catalog.named(name) is None
            # Another wheel may ask for this library of another CUDA release.
            return shipper.is_named(name, None if asker == needer else cuda)
        is_family = stem.startswith(f"{name}-")  # As mkl_core is of mkl.
        return is_family or f"-{stem}-" in f"-{name}-" or f"-lib{stem}-" in f"-{name}-"

    first = [each for each in (needer, inventory.catalog.named("torch")) if each]
    candidates = [
        (requirement, distribution)
        for distribution in (first + list(inventory.catalog) if shipper else [needer])
        if distribution
        for requirement in of(inventory, distribution)
        if ships(requirement, distribution)
    ]
    return min(candidates, key=lambda each: "==" not in str(each[0].specifier), default=None)


def absent(inventory: Inventory, distribution: Distribution) -> list[Requirement]:
    return [each for each in of(inventory, distribution) if not inventory.catalog.named(each.name)]


def broken_by(
    inventory: Inventory, installed: Distribution
) -> tuple[Requirement, Distribution] | None:
    """A requirement that this release does not satisfy, and whose it is."""
    for other in inventory.catalog:
        for requirement in of(inventory, other):
            is_about = canonicalize_name(requirement.name) == installed.name
            if is_about and not installed.satisfies(requirement):
                return requirement, other
    return None


def add(requirement: Requirement | str) -> str:
    pin = requirement if isinstance(requirement, str) else pin_of(requirement)
    return f"Add `{pin}` to your requirements and lock again."


def repin(requirement: Requirement) -> str:
    return f"Pin `{pin_of(requirement)}` and lock again."


def unmet(inventory: Inventory, said: Sequence[Finding]) -> Iterator[Finding]:
    """Requirements of wheels with native files that are not met, although no link shows it."""
    fixes = "".join(f"{each.fix}" for each in said if each.severity != "note")
    for distribution in inventory.catalog:
        # Conda solves by its own metadata, which may differ from what the wheel asked for.
        if not inventory.files_of(distribution) or distribution.installer == "conda":
            continue
        faults = {}
        for requirement in of(inventory, distribution):
            other, pin = inventory.catalog.named(requirement.name), pin_of(requirement)
            if f"`{pin}`" not in fixes and not (other and other.satisfies(requirement)):
                faults[pin] = f"{pin} ({f'you have {other.version}' if other else 'absent'})"
        if faults:
            yield Finding(
                "unmet-requirement",
                "warning",
                f"{distribution} requires {', '.join(faults.values())}.",
                f"Lock again with {', '.join(f'`{pin}`' for pin in faults)}.",
                distribution=distribution.name,
            )
