"""The check of a lock, against installing the same wheels with uv and checking the result."""

import json
import os
from urllib.parse import unquote

import tomllib

from benchmarks.measure import compare, installed_torchld, process
from harness import tools

_SIXTY = """
    pandas scikit-learn matplotlib fastapi uvicorn[standard] sqlalchemy aiohttp cryptography lxml
    requests orjson
""".split()  # noqa: SIM905
_PROJECT = """
[project]
name = "project"
version = "0"
requires-python = "==3.11.*"
dependencies = {}
[tool.uv]
environments = ["sys_platform == 'linux' and platform_machine == 'x86_64'"]
"""
_POETRY_METADATA = '[metadata]\nlock-version = "2.1"\ncontent-hash = "0"\n'


def small_lock(scratch):
    torchld = installed_torchld(scratch)
    yield from _rows("60 wheels", _SIXTY, torchld, scratch, pairs=(3, 9))
    extras = "".join(f"e{number} = {json.dumps(_SIXTY)}\n" for number in range(200))
    locks = []
    for name, lines in (("many", extras), ("one", extras.partition("\n")[0])):
        (folder := scratch / name).mkdir()
        text = f"{_PROJECT.format([])}[project.optional-dependencies]\n{lines}"
        (folder / "pyproject.toml").write_text(text)
        tools.run(_uv(), "lock", cwd=folder, env=os.environ | _variables(scratch))
        locks.append(process(torchld, "check", folder / "uv.lock", env=_variables(scratch)))
    yield compare("200 extras with the same 60 wheels", locks[0], "one extra", locks[1], pairs=5)


def torch_lock(scratch):
    yield from _rows("torch", ["torch==2.16.0"], installed_torchld(scratch), scratch, pairs=(1, 5))


def vllm_lock(scratch):
    yield from _rows("vLLM", ["vllm==0.35.0"], installed_torchld(scratch), scratch, pairs=(1, 3))


def _uv():
    return tools.development_python().with_name("uv")


def _variables(scratch):
    """pip's further indexes are left out, so that both sides take the same files from uv's."""
    return {
        "XDG_CACHE_HOME": str(scratch / "cache"),
        "UV_CACHE_DIR": str(scratch / "cache/uv"),
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_FIND_LINKS": "",
        "PATH": f"{_uv().parent}:{os.environ['PATH']}",
    }


def _write_locks(folder, requirements, env):
    """Write one set of releases as every kind of lock, and return the kinds' file names."""
    folder.mkdir()
    (folder / "pyproject.toml").write_text(_PROJECT.format(json.dumps(requirements)))
    options = {"cwd": folder, "env": os.environ | env}
    tools.run(_uv(), "lock", **options)
    tools.run(_uv(), "export", "--no-hashes", "-o", "requirements.txt", **options)
    tools.run(_uv(), "export", "-o", "pylock.toml", **options)
    # Poetry and pex would download gigabytes to lock, and might choose other releases.
    packages = tomllib.loads((folder / "pylock.toml").read_text())["packages"]
    (folder / "poetry.lock").write_text("".join(map(_for_poetry, packages)) + _POETRY_METADATA)
    table = {"requirements": [each["name"] for each in packages], "requires_python": []}
    table["locked_resolves"] = [{"locked_requirements": list(map(_for_pex, packages))}]
    (folder / "pex.lock").write_text(json.dumps(table))
    return ["uv.lock", "pylock.toml", "requirements.txt", "poetry.lock", "pex.lock"]


def _files(package):
    entries = filter(None, (*package.get("wheels", ()), package.get("sdist")))
    return [(each["url"], each["hashes"]["sha256"]) for each in entries]


def _for_poetry(package):
    names = ((unquote(url.rpartition("/")[2]), digest) for url, digest in _files(package))
    files = ", ".join(f'{{file = "{name}", hash = "sha256:{digest}"}}' for name, digest in names)
    head = f'[[package]]\nname = "{package["name"]}"\nversion = "{package["version"]}"\n'
    return f'{head}groups = ["main"]\nfiles = [{files}]\n'


def _for_pex(package):
    artifacts = [{"url": x, "algorithm": "sha256", "hash": digest} for x, digest in _files(package)]
    own = {"project_name": package["name"], "version": package["version"]}
    return {**own, "artifacts": artifacts, "requires_dists": []}


def _rows(what, requirements, torchld, scratch, *, pairs):
    """`pairs` has the number of pairs of runs with empty caches, and with the wheels in uv's."""
    folder, venv, env = scratch / "project", scratch / "installed", _variables(scratch)
    names = _write_locks(folder, requirements, env)
    for is_cold, count in zip((True, False), pairs):

        def prepared(run, is_cold=is_cold):
            def once():
                for each in (venv, scratch / ("cache" if is_cold else "cache/torchld")):
                    tools.remove(each)
                tools.run(_uv(), "venv", "--no-cache", "--python", tools.python(), venv)
                os.sync()
                return run()

            return once

        for name in names:
            # uv installs neither Poetry's lock nor pex's, so it gets the same files another way.
            has_urls = name not in ("requirements.txt", "poetry.lock")
            given = folder / ("pylock.toml" if has_urls else "requirements.txt")
            script = '"$0" pip install --no-deps --python "$1" -r "$2" && "$3" check "$1"'
            peer = process("sh", "-c", script, _uv(), venv, given, torchld, env=env)
            ours = process(torchld, "check", folder / name, "--python=3.11", env=env)
            row = f"{what}, `{name}`, {'empty caches' if is_cold else 'wheels in the cache of uv'}"
            against = "`uv pip install` and a check"
            yield compare(
                row, prepared(ours), against, prepared(peer), pairs=count, warm_up=not is_cold
            )
