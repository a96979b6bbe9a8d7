"""Plans one load: which files it will bring in, and what the launcher must do first."""

from __future__ import annotations

import os

from torchld.runtime.model import siblings
from torchld.runtime.model.links import Link
from torchld.runtime.model.policy import Framework
from torchld.runtime.model.preloads import Preloads
from torchld.runtime.model.replay import Replay
from torchld.runtime.model.search import Search
from torchld.runtime.model.walk import soname, walk
from torchld.runtime.stdlib import Record

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container, Iterable, Iterator, Mapping
    from typing import Literal

    from torchld.runtime.model.walk import Loaded

    # The kind of process that does the load: a Python with the launcher, a helper program that such
    # a Python starts, or a Python without the launcher.
    ProcessKind = Literal["launcher", "helper", "plain"]


class ProcessState(Record):
    """What has already happened in the process before a load."""

    loaded: Loaded = lambda name: None
    prepared: Container[str] = ()  # The `LoadPlan.package` of each earlier plan.
    # Only for a Python without the launcher. Returns whether the program's own code opens a
    # dependency's locked file before the loader searches for it.
    opens_first: Callable[[Link], bool] = lambda link: False


class PlannedDependency(Record):
    """A dependency, and the file that will provide it."""

    link: Link
    provider: str | None  # None if the library is missing, or is left to the host.


class LoadPlan(Record):
    """The outcome of loading one file, and the repairs that the launcher makes before the load."""

    file: str  # The file that is being loaded.
    # The outcome. First come the dependencies that the loader searches for, and then those that
    # the files ask for by name.
    dependencies: tuple[PlannedDependency, ...]
    added: Mapping[str, str]  # The files that the load adds to the process, by each of their names.

    # The repairs. A preload with no `wanted_path` is the host's library, and is opened by its name.
    preloads: tuple[Link, ...] = ()
    # Libraries that another file hides, and that cannot be preloaded. They are loaded together
    # with `file`, through RPATH stubs.
    stubs: tuple[Link, ...] = ()
    folders: tuple[str, ...] = ()  # The folders to add to the loader's search.

    # What is not repaired, in this load or in the loads that it may lead to.
    unreachable: tuple[Link, ...] = ()  # These are locked, but the loader will still miss them.
    unlocked: tuple[Link, ...] = ()  # No wheel has these, and not every host supplies them.

    # The folder of the package whose other libraries this plan also prepares for.
    package: str | None = None

    @property
    def linked(self) -> dict[str, Link]:
        """The dependencies without which the load fails, by their names."""
        return {link.name: link for link, _ in self.dependencies if not link.by_name}


def plan_load(
    search: Search,
    root: str,
    process: ProcessState,
    process_kind: ProcessKind,
    *,
    exact: bool = False,
) -> LoadPlan:
    """Plan a `dlopen` of the file `root`, or the start of a helper program.

    Here `root` is the file at the top of the tree of dependencies, and not an import root. Of the
    kinds of process that may load it, only a "launcher" can preload. A "helper" gets folders for
    its search path, and a "plain" Python gets no repairs.

    With `exact`, the outcome leaves out each guessed `dlopen` whose name does not occur in the
    calling file. That takes longer, and does not change the repairs.
    """
    if process_kind != "launcher":
        outcome = _predict_outcome(search, root, process, process_kind, {}, exact)
        links = (need.link for need in outcome.dependencies if need.link.needs_repair)
        return outcome._replace(
            folders=locked_folders_of(links) if process_kind == "helper" else ()
        )
    preloads = Preloads(search, process.loaded)
    preloads.add_load(root)
    package = _package_to_prepare(search, root, process)
    if package:
        for path in siblings.libraries(search, package):
            is_certain = siblings.is_known_to_matter(search, path)
            for link in siblings.dependencies(search, path, preloads.loaded, thorough=is_certain):
                preloads.add_late(link, is_certain=is_certain or link.by_name)
    replay = Replay(search, process.loaded, preloads)
    if search.can_add_folders:
        replay.kept += preloads.order
    elif preloads.order or preloads.unreachable:
        replay.run(root)
    outcome = _predict_outcome(search, root, process, process_kind, replay.taken, exact)
    return outcome._replace(
        preloads=tuple(replay.kept),
        stubs=tuple(replay.stubs),
        folders=locked_folders_of(preloads.unreachable) if search.can_add_folders else (),
        unreachable=replay.unreachable({need.link.name for need in outcome.dependencies}),
        unlocked=tuple(preloads.unlocked),
        package=package,
    )


def find_linked_frameworks(
    search: Search, root: str, loaded: Loaded
) -> Iterator[tuple[Framework, Link]]:
    """Yield each dependency of a load that is a framework's library, with that framework.

    Such a framework must be imported before the load.
    """
    policy = search.policy

    def loaded_or_from_host(name: str) -> str | None:
        # The host's libraries never link a framework, so count them as loaded and skip the search.
        return name if name in policy.host else loaded(name)

    for link in walk(search, root, loaded_or_from_host, thorough=False):
        if framework := policy.framework_shipping(link.name):
            yield framework, link


def locked_folders_of(links: Iterable[Link]) -> tuple[str, ...]:
    """Return the folders of these dependencies' locked files, in order and without repeats."""
    return tuple(
        dict.fromkeys(os.path.dirname(link.locked_path) for link in links if link.locked_path)
    )


def _package_to_prepare(search: Search, root: str, process: ProcessState) -> str | None:
    """Return the folder of the package of `root`, if its other libraries must be prepared now.

    They must be as soon as the load brings in code that calls `dlopen`, since such code can open
    them without the launcher seeing it. A package that has no such libraries is returned at once,
    so that it counts as prepared and is not examined again.
    """
    place = search.roots.locate(root)
    if place is None or place.package_folder in process.prepared:
        return None
    if not siblings.libraries(search, place.package_folder):
        return place.package_folder

    def files() -> Iterator[str | None]:
        yield root
        names = [name for name in search.needed(root) if name not in search.policy.host]
        yield from map(process.loaded, names)
        for link in walk(search, root, process.loaded):
            if link.name not in search.policy.host:
                yield link.locked_path or link.loader_path

    can_open = any(search.may_open_siblings(path) for path in files() if path)
    return place.package_folder if can_open else None


def _predict_outcome(
    search: Search,
    root: str,
    process: ProcessState,
    process_kind: ProcessKind,
    taken: Mapping[str, str],
    exact: bool,
) -> LoadPlan:
    """Return a plan with no repairs, which says what file provides each dependency.

    `taken` has the files that the replay of the preloads has already chosen, by library name.
    """
    loaded = process.loaded

    def provider(link: Link) -> str | None:
        if process_kind == "plain":
            return _provider_without_launcher(search, link, process)
        return taken.get(link.name) or search.provider(link)

    needs = [
        PlannedDependency(link, provider(link)) for link in walk(search, root, loaded, provider)
    ]
    added = {link.name: path for link, path in needs if path}
    chains = [(root,), *((path, *link.chain) for link, path in needs if path)]
    for path, *_ in chains:
        if (name := soname(search, path)) and not loaded(name):
            added.setdefault(name, taken.get(name, path))
    for chain in chains:
        for link in search.opened_links(chain):
            is_new = link.name not in added and not loaded(link.name)
            if is_new and (not exact or search.is_asked_for(link)):
                needs.append(PlannedDependency(link, provider(link)))
    return LoadPlan(root, tuple(needs), added)


def _provider_without_launcher(search: Search, link: Link, process: ProcessState) -> str | None:
    """Return the file that provides a dependency in a Python that has no launcher."""
    if search.can_add_folders and link.name in search.policy.host:
        return link.locked_path  # The policy vouches for Windows' own DLLs, so no file is needed.
    if link.loader_path or not link.locked_path:
        return link.loader_path
    return link.locked_path if process.opens_first(link) else None
