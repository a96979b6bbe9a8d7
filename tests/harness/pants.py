"""Real Pants that needs only a package index: 2.17.1, the last release that is on one."""

import functools
import hashlib
import os
import shutil
import subprocess
import tempfile

from harness import commands, tools

PEX_VERSION = "2.1.137"
NEWEST_PEX = "2.105.2"
PEX_MODES = {
    "zipapp": [],
    "packed": ["--layout=packed"],
    "loose": ["--layout=loose"],
    "venv-symlinks": ["--venv=prepend"],
    "venv-copies": ["--venv=prepend", "--venv-site-packages-copies"],
}
# PEX takes wheels from folders only. A constraints file in pip's configuration would break that.
NO_PIP_CONFIG = {"XDG_CONFIG_DIRS": "/nonexistent", "PIP_CONFIG_FILE": os.devnull}

_CONFIG = """\
[GLOBAL]
pythonpath = ["{repository}/py"]
pantsd = false
pantsrc = false
local_store_dir = "{state}/store"
named_caches_dir = "{state}/named"
local_execution_root_dir = "{state}"

[anonymous-telemetry]
enabled = false

[pex-cli]
version = "v{version}"
url_template = "{pex}"
known_versions = ["v{version}|linux_x86_64|{sha256}|{size}"]

[python-bootstrap]
search_path = ["{python}"]

[python-repos]
indexes = []
find_links = {find_links}

[python-infer]
use_rust_parser = true

[subprocess-environment]
env_vars.add = {pip_variables}
"""


def installation():
    """The `pants` command, with PEX and the wheels that PEX bootstraps pip from beside it."""

    def build(folder):
        tools.say("Installing Pants (100 MB to download)")
        tools.run(tools.python("3.9"), "-m", "venv", folder)
        pip, pex = folder / "bin/pip", f"pex=={PEX_VERSION}"
        tools.run(pip, "install", "pantsbuild.pants==2.17.1")
        bootstrap = ("pip==23.1.2", "setuptools==67.7.2", "wheel==0.40.0")
        tools.run(pip, "download", "--no-deps", "--dest", folder / "wheels", pex, *bootstrap)
        tools.run(
            *(folder / "bin/pex", "--no-index", "-f", folder / "wheels", pex, "-c", "pex"),
            *("--no-strip-pex-env", "--python-shebang=/usr/bin/env python", "-o", folder / "pex"),
            env={**os.environ, "PEX_ROOT": str(folder / "pex-root")},
        )

    return tools.cached("pants", build, key=PEX_VERSION) / "bin" / "pants"


def torchld_wheels(folder):
    """Put this checkout's wheel into a folder, with its dependencies."""
    shutil.copytree(_build_torchld_once().name, folder, dirs_exist_ok=True)
    return next(folder.glob("torchld-*.whl"))


@functools.cache
def _build_torchld_once():
    folder = tempfile.TemporaryDirectory()
    tools.run(tools.venv("pip"), "-m", "pip", "wheel", "--wheel-dir", folder.name, tools.REPOSITORY)
    return folder


def build_pex(version, *arguments):
    """Run that release of `pex`, with no index. Its cache is shared, so it sets pip up once."""
    pex = tools.venv(f"pex-{version}", f"pex=={version}").with_name("pex")
    env = {"PEX_ROOT": tools.CACHE / f"pex-{version}-root", **NO_PIP_CONFIG}
    commands.output(commands.run(pex, "--no-index", *arguments, env=env))


class Repository:
    """A user's repository, adapted to take wheels from folders and to keep its state apart."""

    def __init__(self, folder, state, *wheel_folders):
        self.folder = folder
        self._command, self._config = installation(), state / "offline.toml"
        home = self._command.parents[1]
        state.mkdir(parents=True, exist_ok=True)
        self._env = {
            "NO_SCIE_WARNING": "1",
            "PEX_ROOT": str(state / "pex-root"),
            "TORCHLD_URL": torchld_wheels(state / "torchld").as_uri(),
        }
        pex = (home / "pex").read_bytes()
        folders = (*wheel_folders, state / "torchld", home / "wheels")
        self._config.write_text(
            _CONFIG.format(
                repository=tools.REPOSITORY,
                state=state,
                version=PEX_VERSION,
                pex=(home / "pex").as_uri(),
                sha256=hashlib.sha256(pex).hexdigest(),
                size=len(pex),
                python=tools.python(),
                pip_variables=[f"{name}={value}" for name, value in NO_PIP_CONFIG.items()],
                find_links=[each.as_uri() for each in folders],
            )
        )

    def pants(self, *arguments, env=None, **options):
        command = [self._command, f"--pants-config-files=+['{self._config}']", *arguments]
        path = f"{tools.python().parent}:{os.environ['PATH']}"
        env = {**os.environ, **self._env, "PATH": path, **(env or {})}
        return subprocess.run(command, cwd=self.folder, env=env, **options)
