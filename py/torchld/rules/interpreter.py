"""An environment whose interpreter is gone, or does not fit its wheels."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from torchld.graph.build import Graph
from torchld.rules.faults import Fault
from torchld.rules.fixes import Advice
from torchld.runtime import disk

_MAKE_AGAIN = "Make the environment again, with {}."


def faults(graph: Graph) -> Iterator[Fault]:
    """Its machine is the target's, so wheels for another one have a fault of their own."""
    install = graph.install
    abi = install.python_abi
    wanted = f"Python {abi[0]}.{abi[1:]}" if abi else "Python"
    if install.lost_python:
        fix = Advice(f"Install {wanted} there, or make the environment again.")
        yield Fault("wrong-interpreter/absent", (fix,), facts={"path": install.lost_python})
    if not (install.python and (header := graph.search.header(disk.realpath(install.python)))):
        return
    names = (*header.needed, os.path.basename(disk.realpath(install.python)))
    matches = (re.match(r"(?:lib)?python3\.(\d+t?)", name) for name in names)
    release = next((match[1] for match in matches if match), None)
    if abi and release and release.rstrip("t") != abi[1:].rstrip("t"):
        facts = {"path": install.python, "has": f"Python 3.{release}", "wanted": wanted}
        yield Fault("wrong-interpreter", (Advice(_MAKE_AGAIN.format(wanted)),), facts=facts)
    is_musl = any(name == "libc.so" or "musl" in name for name in header.needed)
    if is_musl and any(each.promised_glibc for each in graph.catalog):
        facts = {"path": install.python, "has": "built for musl", "wanted": "glibc"}
        fix = Advice(_MAKE_AGAIN.format("a Python that is built for glibc"))
        yield Fault("wrong-interpreter", (fix,), facts=facts)
