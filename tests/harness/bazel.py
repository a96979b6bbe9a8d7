"""Real, sandboxed Bazel with no registry: Bazel from conda-forge, its modules from Debian.

Those have rules_python 0.22.1, which works with Bazel 7 only. Users with the internet need none
of this. `RULES_PYTORCH_BAZEL` and `RULES_PYTORCH_BAZELRC` name another Bazel and its rc file, with
which the workspaces use current rules_python.
"""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from harness import stacks, tools

AUDIT = ("--aspects=@rules_pytorch//rules:defs.bzl%torch_audit", "--output_groups=torch_audit")

OTHER = os.environ.get("RULES_PYTORCH_BAZEL")
HUB_FLAG = "--@rules_python//python/config_settings:venv"

# A test's Bazel server ends before Java's optimising compiler could pay for itself.
_SHORT_LIVED_JAVA = ("-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Xms512m")
# Without that compiler, Java's SHA-256 takes most of a minute on torch. BLAKE3 is native code.
_FAST_HASH = "--digest_function=blake3"

_DEBIAN_SUITE = "forky"
_GENUINE = {
    "platforms": ("bazel-platforms", "tools/platforms"),
    "bazel_skylib": ("bazel-skylib", "tools/skylib"),
    "rules_cc": ("bazel-rules-cc", "rules/cc"),
    "rules_license": ("bazel-rules-license", "rules/license"),
    "rules_python": ("bazel-rules-python", "rules/python"),
}
# In the module graph, but never loaded.
_EMPTY = ("apple_support", "buildozer", "protobuf", "rules_java", "rules_proto", "zlib")

_MODULE = """\
module(name = "example")

bazel_dep(name = "platforms", version = "0.0.10")
bazel_dep(name = "rules_cc", version = "0.0.11")
bazel_dep(name = "rules_python", version = "{version}")
bazel_dep(name = "rules_pytorch", version = "0.1.0")

register_toolchains("//toolchain")

pip = use_extension("@rules_python//python/extensions:pip.bzl", "pip")
""".format(version="2.3.2" if OTHER else "0.22.1")
# With no index, rules_python leaves the wheels to pip. It strips the slash, and ignores "".
_MODULE += 'pip.default(index_url = "/")\n' if OTHER else ""
_HUB = """\
pip.parse(
    {naming},
    extra_pip_args = ["--no-index", "--find-links={wheels}"],
    python_interpreter = "{python}",
    requirements_lock = "//:{lock}",
)
"""
_NAMING = (
    'hub_name = "{}", python_version = "3.11"'
    if OTHER
    else 'name = "{}", incompatible_generate_aliases = True'
)
# rules_python 0.22.1 has no `@pypi` that follows this flag, so `_unified_hub` stands in for it.
_FLAG = """
load("@bazel_skylib//rules:common_settings.bzl", hub_flag = "string_flag")

hub_flag(name = "venv", build_setting_default = "auto", visibility = ["//visibility:public"])
"""
_TOOLCHAIN = """\
load("@rules_python//python:defs.bzl", "py_runtime", "py_runtime_pair")

py_runtime(name = "runtime", interpreter_path = "{python}", python_version = "PY3")

py_runtime_pair(name = "pair", py3_runtime = ":runtime")

toolchain(
    name = "toolchain",
    toolchain = ":pair",
    toolchain_type = "@bazel_tools//tools/python:toolchain_type",
)
"""


def installation():
    return tools.conda("bazel", "350 MB", "bazel=7.7.1", "buildifier=8.5.1", "actionlint=1.7.12")


def modules():
    key = str((_GENUINE, _EMPTY, _FLAG, _our_pins()))
    return tools.cached("bazel-modules", _fetch_modules, key=key)


def pytest_wheels():
    """The wheel files of pytest, xdist, pytest-cov and coverage, and of all that they require."""
    pins = ("pytest==9.2.0", "pytest-xdist==3.9.0", "pytest-cov==7.0.0", "coverage==7.18.0")
    return locked_wheels("pytest", *pins)


def locked_wheels(name, *requirements):
    def download(folder):
        stacks.download(stacks.pins(*requirements), folder)

    return sorted(tools.cached(f"bazel-{name}", download, key=str(requirements)).glob("*.whl"))


def _our_pins():
    text = (tools.REPOSITORY / "rules/private/checker_deps.bzl").read_text()
    return _pins_in(text)


def _pins_in(text):
    return [f"{name}=={version}" for name, version in re.findall(r"/(\w+)-([\d.]+)-py", text)]


class Workspace:
    """A user's repository with a `requirements_lock.txt`, adapted to take wheels from a folder."""

    def __init__(self, folder, wheels, output_base, override="", hubs=None, *, is_timed=False):
        """Without an `override` for `MODULE.bazel`, it takes the rules from this checkout.

        `hubs` has a lock for each hub behind `@pypi`, the default one first. Each has its own
        folder in `wheels`. A benchmark passes `is_timed`, to get Bazel's own settings for Java.
        """
        self.folder, self.env, python = folder, dict(os.environ), tools.bare_python()
        module = _MODULE + "".join(
            _HUB.format(
                naming=_NAMING.format(name),
                wheels=wheels / name if hubs else wheels,
                python=python,
                lock=lock,
            )
            for name, lock in (hubs or {"locked": "requirements_lock.txt"}).items()
        )
        module += _unified_hub(folder, hubs) if hubs else 'use_repo(pip, pypi = "locked")\n'
        (folder / "MODULE.bazel").write_text(module + override)
        (folder / "toolchain").mkdir(exist_ok=True)
        (folder / "toolchain" / "BUILD.bazel").write_text(_TOOLCHAIN.format(python=python))
        options = [] if OTHER else _offline_options()
        options += [] if override else [f"--override_module=rules_pytorch={tools.REPOSITORY}"]
        (folder / "offline.bazelrc").write_text("".join(f"common '{each}'\n" for each in options))
        files = filter(None, (os.environ.get("RULES_PYTORCH_BAZELRC"), folder / "offline.bazelrc"))
        self._command = [Path(OTHER)] if OTHER else _own_command()
        self._command += [f"--output_base={output_base}", "--nosystem_rc", "--nohome_rc"]
        self._command += (f"--bazelrc={each}" for each in files)
        if not is_timed:
            self._command += (f"--host_jvm_args={each}" for each in _SHORT_LIVED_JAVA)
            self._command.append(_FAST_HASH)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.bazel("shutdown")

    def logged(self, *arguments):
        """The exit status, and all that was printed."""
        done = self.bazel(*arguments, capture_output=True, text=True, stdin=subprocess.DEVNULL)
        return done.returncode, done.stdout + done.stderr

    def test(self, *arguments):
        return self.logged("test", "--test_output=all", "--spawn_strategy=sandboxed", *arguments)

    def must(self, *arguments):
        status, log = self.logged(*arguments)
        if status:
            raise tools.SetupError(f"bazel {arguments[0]} failed:\n{log}")

    def bazel(self, *arguments, **options):
        env = {**self.env, "PATH": self._path()}
        return subprocess.run([*self._command, *arguments], cwd=self.folder, env=env, **options)

    def write_script(self, file):
        """Write a program that stands for `bazel` in the commands of a manual."""
        command = shlex.join(["env", f"PATH={self._path()}", *map(str, self._command)])
        file.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        file.chmod(0o755)

    def _path(self):
        """conda's Bazel looks for its `zipper` on PATH."""
        return f"{self.env['PATH']}:{self._command[0].parent}"


def _own_command():
    """Not conda's `bazel` wrapper, which does not quote."""
    home = installation()
    return [
        home / "bin" / "bazel-real",
        # With another user root, Bazel's helper programs lose their libraries.
        f"--output_user_root={home / 'share' / 'bazel'}",
        f"--server_javabase={home / 'lib' / 'jvm'}",
    ]


def _offline_options():
    return [
        f"--registry={(modules() / 'registry').as_uri()}",
        f"--distdir={modules() / 'distdir'}",
        "--repository_disable_download",
        "--repository_cache=",
        "--lockfile_mode=off",
        "--check_direct_dependencies=off",
        "--noenable_workspace",
        *(f"--override_module={name}={modules() / name}" for name in (*_GENUINE, *_EMPTY)),
    ]


def _unified_hub(folder, hubs):
    """The lines of `MODULE.bazel` for a `@pypi` that a flag switches."""
    default = next(iter(hubs))
    if OTHER:
        return f'pip.default(default_hub = "{default}")\nuse_repo(pip, "pypi")\n'
    top, flag = folder / "unified", HUB_FLAG.replace("--@rules_python", "@@rules_python~")
    for project in re.findall(r"(?m)^([\w.-]+)==", (folder / hubs[default]).read_text()):
        name = re.sub(r"[-.]", "_", project.lower())
        actual = {f"//:{hub}": f"@@rules_python~~pip~{hub}//{name}" for hub in hubs}
        actual["//conditions:default"] = actual[f"//:{default}"]
        (top / name).mkdir(parents=True, exist_ok=True)
        public = ["//visibility:public"]
        text = f"alias(name = {name!r}, actual = select({actual}), visibility = {public})"
        (top / name / "BUILD").write_text(text)
    settings = (f"config_setting(name = {x!r}, flag_values = { ({flag: x}) })\n" for x in hubs)
    (top / "BUILD").write_text("".join(settings))
    (top / "MODULE.bazel").write_text('module(name = "pypi")')
    (folder / ".bazelignore").write_text(top.name)
    lines = [f"use_repo(pip, {', '.join(map(repr, hubs))})", 'bazel_dep(name = "pypi")']
    return "\n".join([*lines, 'local_path_override(module_name = "pypi", path = "unified")', ""])


def _fetch_modules(folder):
    tools.say("Fetching Bazel modules from Debian (20 MB to download)")
    scratch = folder / "scratch"
    for path in ("lists/partial", "cache/archives/partial", "no-parts"):
        (scratch / path).mkdir(parents=True)
    (scratch / "status").touch()
    keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
    (scratch / "sources.list").write_text(
        f"deb [signed-by={keyring}] {tools.debian_mirror()} {_DEBIAN_SUITE} main\n"
    )
    private = {
        "Dir::Etc::SourceList": "sources.list",
        "Dir::Etc::SourceParts": "no-parts",
        "Dir::State::Lists": "lists",
        "Dir::State::status": "status",
        "Dir::Cache": "cache",
    }
    apt = ["apt-get", *(f"-o{key}={scratch / path}" for key, path in private.items())]
    tools.run(*apt, "update")
    tools.run(*apt, "download", *(package for package, _ in _GENUINE.values()), cwd=scratch)
    for package in scratch.glob("*.deb"):
        tools.run("dpkg-deb", "-x", package, scratch)
    for name, (_, path) in _GENUINE.items():
        shutil.copytree(scratch / "usr/share/bazel" / path, folder / name)
    shutil.rmtree(scratch)
    with (folder / "rules_python/python/config_settings/BUILD.bazel").open("a") as file:
        file.write(_FLAG)
    for name in _EMPTY:
        (folder / name).mkdir()
        (folder / name / "MODULE.bazel").write_text(f'module(name = "{name}")\n')
        (folder / name / "BUILD").touch()
    (folder / "registry").mkdir()
    (folder / "registry" / "bazel_registry.json").write_text("{}")
    pinned = Path(folder, "rules_python/python/pip_install/repositories.bzl").read_text()
    pip = [tools.venv("pip"), "-m", "pip", "download", "--no-deps", "--dest", folder / "distdir"]
    tools.run(*pip, *_pins_in(pinned))
    tools.run(*pip, "--platform=any", *_our_pins())
