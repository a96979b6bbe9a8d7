"""Installs the programs that the tests and the example need, once, into one cache folder."""

import ast
import contextlib
import fcntl
import functools
import os
import re
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

REPOSITORY = Path(__file__).resolve().parents[2]
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rules_pytorch"


class SetupError(Exception):
    pass


def say(message):
    print(f"==> {message}", file=sys.stderr, flush=True)


def run(*command, **options):
    """Run a set-up step. Its output is shown only if it fails."""
    command = list(map(str, command))
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        raise SetupError(f"{' '.join(command)} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


@contextlib.contextmanager
def exclusive(name):
    """Keep the other test processes from setting up the same thing at the same time."""
    (lock := CACHE / f"{name}.lock").parent.mkdir(parents=True, exist_ok=True)
    with lock.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def cached(name, build, *, key=""):
    """A folder in the cache, built again only if `key` differs or the last try broke off."""
    folder, stamp = CACHE / name, CACHE / f"{name}.done"
    with exclusive(name):
        if not (folder.is_dir() and stamp.exists() and stamp.read_text() == key):
            stamp.unlink(missing_ok=True)
            remove(folder)
            build(folder)
            stamp.write_text(key)
    return folder


def remove(folder):
    shutil.rmtree(folder, ignore_errors=True)
    # Whatever is left is in read-only folders, such as those that Bazel makes.
    for parent, _, _ in os.walk(folder):
        with contextlib.suppress(OSError):
            os.chmod(parent, 0o700)
    shutil.rmtree(folder, ignore_errors=True)


def conda(name, size, *packages, platform=None):
    def build(folder):
        manager = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
        if manager is None:
            raise SetupError(f"{packages[0]} comes from conda-forge: put micromamba on PATH")
        say(f"Installing {' '.join(packages)} from conda-forge ({size} to download)")
        downloads = CACHE / "conda-downloads"
        channel = ["--override-channels", "-c", "conda-forge"]
        channel += ["--platform", platform] if platform else []
        environment = {**os.environ, "CONDA_PKGS_DIRS": str(downloads)}
        with exclusive(downloads.name):
            run(manager, "create", "-y", "-p", folder, *channel, *packages, env=environment)
            remove(downloads)

    return cached(name, build, key=" ".join(packages))


def system_packages(programs):
    """Install the Debian package of each file that is not there, or program not on PATH."""
    is_there = {name: os.path.isabs(name) and os.path.exists(name) for name in programs}
    missing = [
        each for name, each in programs.items() if not (is_there[name] or shutil.which(name))
    ]
    if missing:
        if os.geteuid() or not shutil.which("apt-get"):
            raise SetupError(f"install these packages first: {' '.join(missing)}")
        say(f"Installing {' '.join(missing)} with apt-get")
        with exclusive("apt"):
            run("apt-get", "update")
            run("apt-get", "install", "-y", "--no-install-recommends", *missing)


def debian_mirror():
    listed = run("apt-get", "update", "--print-uris") if shutil.which("apt-get") else ""
    match = re.search(r"'(\S+)/dists/(bookworm|trixie|forky|sid|stable|testing)/InRelease'", listed)
    if not match:
        raise SetupError(
            "Bazel's modules and the images come from a Debian mirror, and apt has none. For the"
            " Bazel example, put a Bazel that reaches its registry on PATH."
        )
    return match[1]


@functools.cache
def python(version="3.11"):
    """A CPython with pip, venv and headers. The real wheels that are used are those for 3.11.

    The system's own comes first. It is built with optimisations, so it is faster than one that
    pyenv has built.
    """
    probe = (
        "import ensurepip, os, sys, sysconfig;"
        f"assert sys.version.startswith('{version}.');"
        "assert os.path.exists(sysconfig.get_path('include') + '/Python.h');"
        "print(os.path.realpath(sys.executable))"
    )
    name = f"python{version}"
    for candidate in filter(None, (f"/usr/bin/{name}", sys.executable, shutil.which(name))):
        with contextlib.suppress(SetupError, OSError):
            return Path(run(candidate, "-c", probe).strip())
    return conda(f"python-{version}", "60 MB", f"python={version}") / "bin" / "python"


def bare_python(version="3.11"):
    """An interpreter with nothing installed, so that only the wheels under test supply packages."""

    def build(folder):
        run(python(version), "-m", "venv", "--without-pip", folder)

    return cached(f"bare-{version}", build, key=str(python(version))) / "bin" / "python"


def venv(name, *requirements, key=""):
    """A virtual environment's interpreter. pip takes the index from the user's configuration."""

    def build(folder):
        run(python(), "-m", "venv", folder)
        if requirements:
            run(folder / "bin" / "python", "-m", "pip", "install", *requirements)

    return cached(name, build, key=f"{python()} {requirements} {key}") / "bin" / "python"


@functools.cache
def development_python():
    """The environment that the tests run in, with this checkout installed."""
    requirements = REPOSITORY / "tests" / "requirements.txt"
    key = requirements.read_text() + (REPOSITORY / "pyproject.toml").read_text()
    name = f"venv-{zlib.crc32(bytes(REPOSITORY)):08x}"  # Two checkouts must not share one.
    return venv(name, "-r", str(requirements), "-e", str(REPOSITORY), key=key)


@functools.cache
def pip_index_options():
    """The user's pip configuration, as options for uv, which does not read it."""
    lines = run(venv("pip"), "-m", "pip", "config", "list").splitlines()
    rows = [(*key.rsplit(".", 1), value) for key, _, value in (x.partition("=") for x in lines)]
    values = {
        option: ast.literal_eval(value)
        for wanted in ("global", "install", ":env:")
        for section, option, value in rows
        if section == wanted
    }
    options = ["--index-strategy=unsafe-best-match"]
    for option in ("index-url", "extra-index-url", "find-links"):
        options += [f"--{option}={each}" for each in values.get(option, "").split()]
    return options
