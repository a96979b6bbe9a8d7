"""Whether NVIDIA's container toolkit starts the image on the declared hosts, with their driver."""

from __future__ import annotations

from collections.abc import Iterator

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
    target, host = graph.target, graph.target.host
    if not (host and host.root and (target.gpus or target.driver)):
        return
    if not container_toolkit.mounts_libcuda(host.variables):
        fix = Advice("Set NVIDIA_DRIVER_CAPABILITIES=compute,utility in the image.")
        yield Fault("container-toolkit/capabilities", (fix,))
    for name, requirement in container_toolkit.requirements(host.variables):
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
