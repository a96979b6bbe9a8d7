"""Whether NVIDIA's container toolkit starts the image on the declared hosts, with their driver."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from torchld.graph.build import Graph
from torchld.nvidia import container_toolkit
from torchld.rules.faults import Fault
from torchld.rules.fixes import Advice

_DO_WITHOUT = Advice(
    "Take a base image with no CUDA, since the wheels bring theirs, or set"
    " NVIDIA_DISABLE_REQUIRE=1 in the image."
)
_REWRITE = Advice("Write it on cuda, driver, arch or brand, as in cuda>=12.4 or brand=tesla.")


def faults(graph: Graph) -> Iterator[Fault]:
    target, variables = graph.target, _variables(graph)
    if not container_toolkit.mounts_libcuda(variables):
        fix = Advice("Set NVIDIA_DRIVER_CAPABILITIES=compute,utility in the image.")
        yield Fault("container-toolkit/capabilities", (fix,))
    for name, requirement in container_toolkit.requirements(variables):
        for gpu in target.gpus or [None]:
            if unmet := container_toolkit.unmet_condition(requirement, gpu, target.driver):
                parts = (gpu, target.driver and f"driver {target.driver}")
                facts = {"name": name, "condition": unmet[:80]}
                facts["host"] = " and ".join(map(str, filter(None, parts)))
                if container_toolkit.is_readable(unmet):
                    yield Fault("container-toolkit", (_DO_WITHOUT,), facts=facts, group=name)
                else:
                    kind = "container-toolkit/unreadable"
                    yield Fault(kind, (_REWRITE,), facts=facts, group=name)


def unsettled(graph: Graph) -> Iterator[str]:
    """The variables that a declared host is neither sure to meet, nor sure to fail."""
    gpus, driver = graph.target.gpus or [None], graph.target.driver
    for name, requirement in container_toolkit.requirements(_variables(graph)):
        is_unmet = any(container_toolkit.unmet_condition(requirement, x, driver) for x in gpus)
        is_met = all(container_toolkit.is_surely_met(requirement, x, driver) for x in gpus)
        if not (is_unmet or is_met):
            yield name


def _variables(graph: Graph) -> Mapping[str, str]:
    """They matter only in an image that is to run on GPUs."""
    target, host = graph.target, graph.target.host
    return host.variables if host and host.root and (target.gpus or target.driver) else {}
