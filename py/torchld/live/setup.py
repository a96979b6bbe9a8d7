"""Sets up the command that imports: its interpreter, its variables and the files that it sees."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from torchld.graph.build import Graph
from torchld.live import interpreter, sandbox, system_files
from torchld.live.file_view import FileView
from torchld.runtime import disk
from torchld.runtime.model import folders
from torchld.runtime.model.settings import LaunchSettings
from torchld.targets.real_hosts import USUAL_PATH

_LOADER_VARIABLES = ("LD_LIBRARY_PATH", "LD_PRELOAD", "GLIBC_TUNABLES")
_PACKAGE = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))
_PROBE = os.path.join(_PACKAGE, "live", "probe.py")
# The parts of a venv or a conda prefix that are shown. It may have the user's own files too.
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "share", "ssl", "pyvenv.cfg")


def wheel_roots(graph: Graph) -> list[str]:
    """Return the import roots that hold installed projects. The others have the user's own code."""
    return [root for root in graph.search.roots.folders if folders.has_distributions(root)]


def roots_to_merge(graph: Graph) -> list[str]:
    """Return the roots of wheels that an installer will put into one `site-packages`."""
    install = graph.install
    if install.is_merged:
        return wheel_roots(graph)
    if install.pex_settings is not None:
        return []
    return [root for root in wheel_roots(graph) if root.startswith(install.unpacked)]


class Setup:
    """All that the processes of one check have in common. `scratch` must be an empty folder."""

    def __init__(
        self,
        graph: Graph,
        python: interpreter.Interpreter,
        launch: LaunchSettings,
        scratch: Path,
        *,
        merged: Sequence[str],
        is_sandboxed: bool,
    ) -> None:
        self._graph, self._python, self._scratch = graph, python, scratch
        host = graph.target.host
        self._image = host if host and host.root else None
        self._layers = [*graph.install.tars, self._image.root] if self._image else []
        self._venv = scratch / "venv"
        self._site = f"{self._venv}/lib/python{python.version}/site-packages"
        # Only mounts can merge wheels. Without a sandbox, the launcher stands in for that.
        self._launch = (
            launch if graph.target.has_launcher or (merged and not is_sandboxed) else None
        )
        self._merged = list(merged) if is_sandboxed else []
        self._job = scratch / "job"
        self._job.touch()
        self._make_venv()
        self._view = self._file_view() if is_sandboxed else None

    def command(self, modules: Sequence[str]) -> sandbox.Command:
        roots = wheel_roots(self._graph)
        places = [self._site if root in self._merged else self._inside(root) for root in roots]
        job = {
            "modules": list(modules),
            "roots": list(dict.fromkeys(places)),
            "sites": [x for root, x in zip(roots, places) if x == self._site or _is_site(root)],
            "torchld": os.path.dirname(_PACKAGE),
            "launcher": self._launch.text() if self._launch else None,
            "strategy": self._launch.strategy if self._launch else "",
        }
        self._job.write_text(ascii(job))
        python = self._inside(self._python.environment or str(self._venv / "bin/python"))
        arguments = [python, "-B", "-s", _PROBE, str(self._job)]
        return sandbox.Command(arguments, self._variables(python), self._home, self._view)

    def outside(self, path: str) -> str:
        """Return where a path that the command has reported is on this machine."""
        found = self._view.outside(path) if self._view else path
        if self._image and self._image.whole_root and found.startswith(self._image.whole_root):
            return self._image.root + found[len(self._image.whole_root) :]
        return found

    def is_temporary(self, path: str) -> bool:
        """Tell whether a path exists only for this check, or only in the sandbox."""
        return path.startswith((str(self._scratch), "/proc", "/dev", "/sys")) or path == "/tmp"

    def _inside(self, path: str) -> str:
        layer = next((each for each in self._layers if path.startswith(f"{each}/")), "")
        return path[len(layer) :]

    @property
    def _home(self) -> str:
        return str(self._scratch / "home")

    def _make_venv(self) -> None:
        """Make a venv with no packages, so that the interpreter's own cannot hide a lost wheel."""
        for folder in (self._home, self._site, self._venv / "bin"):
            os.makedirs(folder)
        base = self._inside(self._python.base)
        (self._venv / "bin/python").symlink_to(base)
        text = f"home = {os.path.dirname(base)}\ninclude-system-site-packages = false\n"
        (self._venv / "pyvenv.cfg").write_bytes(os.fsencode(text))

    def _variables(self, python: str) -> dict[str, str]:
        variables = {"PATH": f"{os.path.dirname(python)}:{USUAL_PATH}", "LANG": "C.UTF-8"}
        if self._image:
            theirs = self._image.variables.items()
            variables |= {name: value for name, value in theirs if not name.startswith("PYTHON")}
        elif self._graph.target.is_read:
            variables |= {x: os.environ[x] for x in _LOADER_VARIABLES if x in os.environ}
        variables |= {"HOME": self._home, "TMPDIR": "/tmp" if self._view else self._home}
        return variables

    def _file_view(self) -> FileView:
        view = FileView()
        if self._image:
            for layer in (self._image.whole_root or self._image.root, *self._graph.install.tars):
                view.merge(layer, "/", is_layer=True)
        sandbox.add_special_folders(view)
        if not self._image:
            for path in system_files.of_this_machine(self._graph, self._python):
                view.show(path)
        for path, may_have_links in self._program_files():
            if self._inside(path) == path:
                (view.show_with_link_targets if may_have_links else view.show)(path)
        view.show(str(self._scratch))
        view.add_scratch(self._home)
        for root in reversed(self._merged):
            self._merge(view, root)
        return view

    def _program_files(self) -> Iterator[tuple[str, bool]]:
        """Yield each path to show, and whether it is worth searching for links to other places."""
        for name in ("__init__.py", "runtime", "live/probe.py"):
            yield f"{_PACKAGE}/{name}", True
        for root in wheel_roots(self._graph):
            if not (root in self._merged and root.startswith(self._graph.install.unpacked)):
                yield root, True
                data = _data_of(root)
                yield from ((path, len(data) == 1) for path in data)
        for python in filter(None, (self._python.base, self._python.environment)):
            prefix = os.path.dirname(os.path.dirname(python))
            if not system_files.is_systems(prefix):
                is_linked = os.path.islink(f"{prefix}/lib/python{self._python.version}/os.py")
                yield python, False
                yield from ((f"{prefix}/{x}", is_linked) for x in ("lib", "lib64", "pyvenv.cfg"))

    def _merge(self, view: FileView, root: str) -> None:
        base = folders.data_base(root)
        if base and folders.is_prefix(base):
            for path in _data_of(root):
                name = os.path.basename(path)
                if disk.isdir(path) and not os.path.islink(path):
                    view.merge(path, f"{self._venv}/{name}")
            if root == f"{base}/lib/python{self._python.version}/site-packages":
                return
        elif base and disk.isdir(base):
            view.merge(base, str(self._venv))
        view.merge(root, self._site)


def _is_site(root: str) -> bool:
    """Tell whether Python runs the `.pth` files of this root when the program starts."""
    base = folders.data_base(root)
    return bool(base and folders.is_prefix(base)) or "/lib/python3" in root.replace("64/", "/")


def _data_of(root: str) -> list[str]:
    """Return the places outside an import root where its wheels have installed files."""
    base = folders.data_base(root)
    if not (base and folders.is_prefix(base)):
        return [base] if base else []
    records = (disk.text_or_nothing(root, name, "RECORD") for name in disk.listdir(root))
    rows = (re.findall(r"(?m)^(?:\.\./){3}([^./,][^/,]*)", x) for x in records if "../" in x)
    names = dict.fromkeys((*_PREFIX_PARTS, "conda-meta", *(name for row in rows for name in row)))
    return [os.path.join(base, name) for name in names]
