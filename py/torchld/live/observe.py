"""Starts the program, chooses a Python, and has that Python import the wheels."""

from __future__ import annotations

import os
import platform
import sys
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from torchld.formats import platforms
from torchld.graph.build import Graph, with_started_main
from torchld.graph.observed import (
    Observed,
    StartResult,
)
from torchld.live import sandbox
from torchld.live.importer import PythonFailed
from torchld.live.interpreter import CannotImport, SandboxInterpreter, choose_python
from torchld.live.modules import choose_modules
from torchld.live.session import ImportSession
from torchld.live.setup import SandboxSetup, find_roots_to_merge, find_wheel_roots
from torchld.live.start import try_start_commands
from torchld.runtime.model.settings import LaunchSettings
from torchld.sources.install import StartCommand


def observe(graph: Graph, launch: LaunchSettings, seconds: float) -> Observed:
    """Start the program and import its wheels, and return what happened.

    This runs in the sandbox if there can be one, and otherwise in an ordinary child process. If a
    start command leads to a Python with the wheels, that Python imports them. Otherwise the check
    chooses one. Each import may take `seconds`.
    """
    is_sandboxed = not sandbox.why_unavailable()
    starts: list[StartResult] = []
    with tempfile.TemporaryDirectory(prefix="torchld-") as scratch:

        def make_setup(
            runner: SandboxInterpreter | StartCommand,
            merged: Sequence[str] = (),
            *,
            ignores_image: bool = False,
        ) -> SandboxSetup:
            return SandboxSetup(
                graph,
                runner,
                launch,
                Path(os.path.realpath(tempfile.mkdtemp(dir=scratch))),
                merged=merged,
                is_sandboxed=is_sandboxed,
                ignores_image=ignores_image,
            )

        try:
            _require_runnable(graph)
            if is_sandboxed:
                for start, setup in try_start_commands(graph, make_setup, seconds):
                    starts.append(start)
                    if start.has_wheels:
                        session = ImportSession(with_started_main(graph, starts), setup, seconds)
                        session.import_all()
                        session.retry_outside_image(make_setup)
                        return replace(session.collect_results(), starts=starts)
            return replace(_import_with_chosen_python(graph, make_setup, seconds), starts=starts)
        except PythonFailed as error:
            host = graph.target.host
            is_in_image = bool(host and host.root)
            if is_in_image and not any(start.error for start in starts):
                starts.append(StartResult(StartCommand("the image's Python"), error.output))
            return Observed(str(error), starts=starts, has_broken_python=not is_in_image)
        except CannotImport as error:
            return Observed(str(error), starts=starts)


def _import_with_chosen_python(
    graph: Graph, make_setup: Callable[..., SandboxSetup], seconds: float
) -> Observed:
    """Import the wheels with a Python that the check chooses."""
    if not choose_modules(graph):
        return Observed()
    python = choose_python(graph)
    merged = find_roots_to_merge(graph)
    roots = find_wheel_roots(graph)
    session = ImportSession(graph, make_setup(python, merged), seconds)
    session.import_all()
    is_split = len(roots) > 1 and merged != roots
    if is_split and not (sandbox.why_unavailable() or python.environment):
        session.retry_merged(lambda: make_setup(python, roots))
    session.retry_outside_image(make_setup)
    return session.collect_results()


def _require_runnable(graph: Graph) -> None:
    """Raise CannotImport unless this machine can run the target's wheels."""
    target = graph.target
    if sys.platform != "linux" or target.system.platform != "linux":
        raise CannotImport("importing takes Linux wheels and a Linux machine")
    if target.machine and target.machine != platforms.MACHINES.get(platform.machine()):
        name = platforms.machine_name(target.machine)
        raise CannotImport(f"the wheels are for {name}, and this machine is {platform.machine()}")
