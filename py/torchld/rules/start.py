"""A program that does not get as far as its first import in an image."""

from __future__ import annotations

import os
from collections.abc import Iterator

from torchld.graph import knowledge
from torchld.graph.build import Graph
from torchld.graph.roles import Role
from torchld.graph.start import Gap
from torchld.rules import host_packages
from torchld.rules.faults import Fault
from torchld.rules.fixes import Advice
from torchld.targets.real_hosts import RealHost


def faults(graph: Graph) -> Iterator[Fault]:
    """Each module of a Python that does not start would fail for the same cause."""
    host, gaps = graph.target.host, [each for each in graph.start_gaps if not each.barrier]
    fatal = {gap.name for gap in gaps if not (gap.module or gap.is_default)}
    for gap in gaps:
        if host and not (gap.module and gap.name in fatal):
            cause, fix = _cause(host, gap)
            yield Fault(
                "missing-library/standard" if gap.module else "cannot-start",
                (fix,),
                needs=gap.name if gap.kind == "library" else None,
                facts={
                    "name": gap.name,
                    "needer": gap.needer,
                    "module": gap.module,
                    "cause": cause,
                },
                group=("start", gap.name),
                costs=costs(graph, gap),
            )


def _cause(host: RealHost, gap: Gap) -> tuple[str, Advice]:
    """The end of a sentence, and the fix."""
    if gap.kind == "library":
        return host_packages.cause(host, gap.name, None)
    if gap.kind == "mode":
        fix = Advice("Run `chmod +x` on it, and pack it with a tool that keeps the modes of files.")
        return "that file is not executable.", fix
    fixes = {
        "entry": "Put it on the image's PATH, or give its whole path. A script must start with #!.",
        "program": f"Install {os.path.basename(gap.name)} in the image, where it is looked for.",
        "loader": "Install glibc's loader at that path, or mend the link that should lead to it.",
        "version": "Take a newer base image, or a Python that was built for this one.",
        "package": "Install the whole of Python in the image, and not its minimal package.",
    }
    lack = "has no such program" if gap.kind == "entry" else "does not have it"
    return f"the image {lack}.", Advice(fixes[gap.kind])


def costs(graph: Graph, gap: Gap) -> Role:
    """A module of the standard library matters as much as the imports that get to it."""
    if not (module := gap.module):
        return Role.USED if gap.is_default else Role.REQUIRED
    kind = knowledge.kind_of_native_module(module)
    public = module if kind == "replaceable" else module.lstrip("_")
    if kind == "basic" or (public == "ctypes" and graph.target.has_launcher):
        return Role.IMPORTED
    if any(graph.packages.surely_imports(each, public) for each in graph.catalog):
        return Role.IMPORTED
    return Role.OPTIONAL if kind else Role.USED
