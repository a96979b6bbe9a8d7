"""Requirements that the lock does not meet, and whether an import fails for want of one."""

from __future__ import annotations

import re
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from torchld.graph import cuda_plugins, knowledge
from torchld.graph.build import Graph
from torchld.graph.requirements import pin_of
from torchld.graph.roles import Role
from torchld.rules.faults import Blame, Fault
from torchld.rules.fixes import AddRequirements, MeetRequirements, Waive
from torchld.runtime.formats.names import library_stem
from torchld.sources.catalog import NamedFile
from torchld.sources.distributions import Distribution


def faults(graph: Graph) -> Iterator[Fault]:
    # Conda solves by its own metadata, which may differ from what the wheel asked for.
    owners = [each for each in graph.catalog if each.installer != "conda"]
    for owner in owners:
        lost = graph.requirements.absent(owner)
        failed = list(_failed_imports(graph, owner, lost)) if lost else []
        yield from failed or _failed_loads(graph, owner, lost)
    yield from _without_numpy(graph)
    for owner in filter(graph.files.of, owners):
        yield from _doubtful_imports(graph, owner)
        yield from _unmet(graph, owner)


def _projects(*requirements: Requirement) -> tuple[str, ...]:
    return tuple(canonicalize_name(each.name) for each in requirements)


def _unmet(graph: Graph, owner: Distribution) -> Iterator[Fault]:
    for requirement in graph.requirements.of(owner):
        other, pin = graph.catalog.named(requirement.name), pin_of(requirement)
        if not (other and other.satisfies(requirement)):
            yield Fault(
                "unmet-requirement",
                (MeetRequirements((pin,)),),
                NamedFile("", owner),
                facts={"unmet": f"{pin} ({f'you have {other.version}' if other else 'absent'})"},
                group=(project := _projects(requirement)),
                costs=Role.USED,
                repeats=project,
            )


def _failed_imports(graph: Graph, owner: Distribution, lost: list[Requirement]) -> Iterator[Fault]:
    for module, path in _absent_imports(graph, owner, lost):
        # A project need not be named like its module, so any absent one may have it.
        alike = [each for each in lost if _is_alike(each.name, module)] or lost
        pins = tuple(dict.fromkeys(map(pin_of, alike)))
        yield Fault(
            "unmet-requirement/import",
            (AddRequirements(pins),),
            NamedFile(graph.catalog.name(path), owner),
            "",
            {"module": module, "unmet": " and ".join(pins)},
            group=(projects := _projects(*alike)),
            costs=Role.IMPORTED,
            repeats=projects,
        )


def _absent_imports(
    graph: Graph, owner: Distribution, lost: list[Requirement]
) -> Iterator[tuple[str, str]]:
    """Each module that the import cannot do without, with the file that asks for it."""
    for name, asker in graph.packages.absent_modules(owner):
        if not knowledge.is_standard_module(name.partition(".")[0]):
            yield name, str(asker.file)
    for name in map(_module_of, lost):
        for path in graph.files.of(owner) if not graph.packages.modules.find(name) else ():
            is_asker = graph.binding.is_extension(path) and (
                graph.strings.imports(path, name)
                or (
                    graph.strings.hides_imports(path)
                    and _is_left_to_native_code(graph, owner, name)
                )
            )
            if is_asker and graph.usages.of([path]).role <= Role.IMPORTED:
                yield name, path
                break


def _is_left_to_native_code(graph: Graph, owner: Distribution, name: str) -> bool:
    """None of its Python has a use for the requirement. A longer name may be no module's at all."""
    return "_" not in name and not graph.packages.mentions(owner, name)


def _doubtful_imports(graph: Graph, owner: Distribution) -> Iterator[Fault]:
    """Native code may import a module as it starts, or only on use. Its texts are the same."""
    for requirement in graph.requirements.absent(owner):
        name, pin = _module_of(requirement), pin_of(requirement)
        for path in graph.files.of(owner) if not graph.packages.modules.find(name) else ():
            may_import = graph.binding.is_extension(path) and graph.strings.may_import(path, name)
            if may_import and graph.usages.of([path]).role <= Role.USED:
                waive = Waive("unmet-requirement", owner.name, "the import works without it")
                yield Fault(
                    "unmet-requirement/doubt",
                    (AddRequirements((pin,)), waive),
                    NamedFile(graph.catalog.name(path), owner),
                    "",
                    {"unmet": pin},
                    group=(project := _projects(requirement)),
                    costs=Role.USED,
                    repeats=project,
                )
                break


def _module_of(requirement: Requirement) -> str:
    return requirement.name.lower().replace("-", "_")


def _without_numpy(graph: Graph) -> Iterator[Fault]:
    """A module that uses NumPy's C interface does not start without it, whatever its wheel says."""
    paths = (path for scope in graph.scopes for path in scope.new_locked)
    for path in () if graph.packages.modules.find("numpy") else paths:
        is_module = graph.binding.is_extension(path) and graph.binding.imports_modules(path)
        if is_module and graph.strings.numpy(path) and graph.strings.imports(path, "numpy"):
            file = graph.catalog.file(path)
            lost = graph.requirements.absent(file.owner) if file.owner else []
            pins = tuple(pin_of(each) for each in lost if _projects(each) == ("numpy",))
            is_plugin = file.owner and cuda_plugins.is_plugin(file.owner)
            if is_plugin and not pins and graph.usages.own(path).role == Role.REQUIRED:
                continue  # No import gets to it. The framework that loads it brings NumPy.
            yield Fault(
                "unmet-requirement/numpy",
                (AddRequirements(pins[:1] or ("numpy",)),),
                file,
                "",
                group=("numpy",),
                blame=Blame.PROMISE if pins else Blame.NOBODY,
                strikes=(path,),
            )


def _failed_loads(graph: Graph, owner: Distribution, lost: list[Requirement]) -> Iterator[Fault]:
    """Its Python opens, by name, the library of an absent project."""
    wanted = dict(_undeclared_cuda(graph, owner)) | {_library_of(x.name): x for x in lost}
    absent = [x for x in wanted if not (graph.files.has_any(x) or graph.target.supplies(x))]
    for name in graph.packages.certain_loads(owner, absent):
        pin, project = pin_of(wanted[name]), _projects(wanted[name])
        fixes, file, facts = (AddRequirements((pin,)),), NamedFile("", owner), {"unmet": pin}
        kind, role = "unmet-requirement/load", Role.IMPORTED
        yield Fault(kind, fixes, file, name, facts, project, costs=role, repeats=project)


def _undeclared_cuda(graph: Graph, owner: Distribution) -> Iterator[tuple[str, Requirement]]:
    """A plugin may open any of NVIDIA's libraries, and count on a host that has the toolkit."""
    if not (cuda_plugins.is_plugin(owner) and graph.target.system.is_library_name("libcuda.so")):
        return
    hosts = graph.search.host_names if graph.target.is_read else ()
    stems = set(map(library_stem, (*hosts, *graph.target.users_libraries.globs)))
    headers = map(graph.search.header, graph.files.of(owner))
    cuda = cuda_plugins.release(owner) or knowledge.cuda_release_of(headers) or knowledge.USUAL_CUDA
    for name in (f"{glob.lower().rstrip('.*')}.so" for glob in graph.search.policy.shippers):
        shipper = knowledge.shipper(name)
        if shipper and not (
            library_stem(name) in stems or graph.catalog.named(shipper.name_for(cuda))
        ):
            yield name, Requirement(shipper.pin(name, cuda))


def _library_of(project: str) -> str:
    """`libcufile.so` for nvidia-cufile-cu12."""
    name = re.sub(r"^(nvidia-)?(cuda-)?(lib)?|-cu\d+$", "", canonicalize_name(project))
    return f"lib{name.replace('-', '_')}.so"


def _is_alike(project: str, module: str) -> bool:
    letters = [re.sub(r"[\W_]", "", text.lower()) for text in (project, module)]
    return letters[0] in letters[1] or letters[1] in letters[0]
