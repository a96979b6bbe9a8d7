"""Tells whether a package was built for another torch than the locked one, and what to pin."""

from __future__ import annotations

import re
from collections.abc import Iterable

from packaging.utils import canonicalize_name

from torchld.binaries.elf_symbols import Symbols
from torchld.checker import knowledge
from torchld.checker.inventory import Inventory
from torchld.checker.rules import requirements
from torchld.inputs.distributions import Distribution, pin_of

_TORCH_SYMBOL = re.compile(
    rb"_Z(T[VIS]|GV)?N?[KRO]*(2at|3c10|5torch|6caffe2)\d|aoti_torch_|TH[A-Z]"
)


def is_torch_symbol(name: bytes) -> bool:
    return _TORCH_SYMBOL.match(name) is not None


def cxx11_abi(libraries: Iterable[Symbols]) -> int:
    """The `_GLIBCXX_USE_CXX11_ABI` that torch's libraries were built with."""
    names = (name for library in libraries for name in library.definitions)
    return int(any(b"cxx11" in name and is_torch_symbol(name) for name in names))


def built_for(inventory: Inventory, package: Distribution | None) -> str:
    """A sentence on the torch that a package asks for, if that is not the locked one."""
    torch = inventory.catalog.named("torch")
    for requirement in requirements.of(inventory, package) if package else ():
        if (
            torch
            and canonicalize_name(requirement.name) == "torch"
            and not torch.satisfies(requirement)
        ):
            wanted = str(requirement.specifier).removeprefix("==")
            return f" {package} was built for torch {wanted}; you have {torch.version}."
    return ""


def fix(inventory: Inventory, package: Distribution | None) -> str:
    torch = inventory.catalog.named("torch")
    locked = f"torch {torch.version}" if torch else "the locked torch"
    if package is None:
        return f"Rebuild it against {locked}."
    version = knowledge.companion_version(package.name, torch.version) if torch else None
    if version == package.version.partition("+")[0]:
        return f"Take {package.name} and torch from the same index, so that their builds match."
    ways = [
        f"Pin `{package.name}=={version}`, which goes with {locked}"
        if version
        else f"Take a build of {package.name} for {locked}"
    ]
    if built_for(inventory, package):
        wanted = [r for r in requirements.of(inventory, package) if r.name.lower() == "torch"]
        ways.append(f"or pin `{pin_of(wanted[0])}`")
    return ", ".join(ways) + "."


def cuda_mismatch(inventory: Inventory, path: str, library: str) -> str:
    """A sentence on why a file that links torch needs a CUDA library that torch does not bring."""
    torch, owner = inventory.catalog.named("torch"), inventory.catalog.owner(path)
    torch_files = [each for each in inventory.files if inventory.name(each).startswith("torch/")]
    if not torch_files or path in torch_files:
        return ""
    package, locked = owner or inventory.name(path), torch or "torch"
    theirs = inventory.cuda_release([path, *(inventory.files_of(owner) if owner else ())])
    ours = inventory.cuda_release(torch_files)
    if theirs and ours and theirs != ours:
        return f" {package} was built for CUDA {theirs}, but {locked} uses CUDA {ours}."
    if "cuda" in library and not any("cuda" in each.rpartition("/")[2] for each in torch_files):
        return f" {package} was built for CUDA, but {locked} is a build without it."
    return ""
