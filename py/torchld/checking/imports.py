"""Decides whether a check can import the wheels, and adds the result of doing so to the graph."""

from __future__ import annotations

import os
import sys
from typing import TYPE_CHECKING

from torchld.checking.request import Request
from torchld.errors import InputError

if TYPE_CHECKING:
    from torchld.graph.build import Graph
    from torchld.runtime.model.settings import LaunchSettings

# Each of these completes "Nothing was imported, because".
_NO_SANDBOX = "this machine forbids the user namespaces that the sandbox needs"
_ONLY_READS = "the check was told only to read"
_NOT_LINUX = "importing takes Linux wheels and a Linux machine"


def can_import(request: Request) -> bool:
    """Tell, before any wheel is read, whether the check may go on to import the wheels.

    If so, archives must be unpacked whole. Otherwise the parts that the check reads are enough.
    """
    if sys.platform != "linux":
        return False
    tag = request.settings.platform
    is_for_this_machine = not tag or ("linux" in tag and tag.endswith(os.uname().machine))
    return is_for_this_machine and not _find_skip_reason(request)


def skip_reason_still_holds(reason: str, request: Request) -> bool:
    """Tell whether the reason why an earlier check imported nothing is sure to hold now too."""
    if reason.startswith(_NO_SANDBOX):
        return not can_import(request)
    return reason.startswith((_ONLY_READS, _NOT_LINUX, "the wheels are for"))


def _find_skip_reason(request: Request) -> str:
    """Return why a request allows no import on this machine, or "" if it does allow one."""
    if request.live is False:
        return _ONLY_READS
    if sys.platform != "linux":
        return _NOT_LINUX
    if sys.platform == "linux" and not os.path.exists("/proc/self/maps"):
        return "/proc is not mounted, and only it shows which files an import has loaded"
    from torchld.live import sandbox

    try:
        problem = sandbox.why_unavailable()
    except OSError as error:
        return _describe_setup_error(error)
    if not problem:
        return ""
    if request.lock or (request.settings.image and not request.on_this_host):
        return f"{_NO_SANDBOX} ({problem}). Allow them, to import a lock or inside an image"
    if request.live or request.is_test:
        return ""  # The import may run without a sandbox.
    return f"{_NO_SANDBOX} ({problem}). Allow them, or give --live to import with no sandbox"


def _describe_setup_error(error: OSError) -> str:
    return f"the sandbox could not be prepared ({error.strerror or error})"


def import_wheels(graph: Graph, request: Request, launch: LaunchSettings) -> Graph:
    """Import the wheels if that is possible, and return the graph with what was observed.

    Raise InputError if the request demands an import, and there can be none.
    """
    from torchld.graph.build import with_observed
    from torchld.graph.observed import Observed

    observed = Observed(_find_skip_reason(request))
    if not observed.skip_reason:
        from torchld.live import observe

        try:
            observed = observe.observe(graph, launch, request.import_seconds)
        except OSError as error:
            observed = Observed(_describe_setup_error(error))
    # If the program's start has failed, the report explains that better than this error would.
    if request.live and observed.skip_reason and not any(start.error for start in observed.starts):
        text = f"nothing can be imported, because {observed.skip_reason}"
        raise InputError(graph.install.restore_given_names(text))
    return with_observed(graph, observed)
