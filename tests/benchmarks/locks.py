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


def cold_locks(scratch):
    return _every_lock(scratch, is_cold=True, pairs=(3, 1, 1))


def warm_locks(scratch):
    return _every_lock(scratch, is_cold=False, pairs=(9, 5, 3))


def _every_lock(scratch, *, is_cold, pairs):
    torchld = installed_torchld(scratch)
    sets = {"60 wheels": _SIXTY, "torch": ["torch==2.16.0"], "vLLM": ["vllm==0.35.0"]}
    for (what, requirements), count in zip(sets.items(), pairs):
        yield from _rows(what, requirements, torchld, scratch, is_cold, count)


def extras(scratch):
    torchld = installed_torchld(scratch)
    many = "".join(f"e{number} = {json.dumps(_SIXTY)}\n" for number in range(200))
    locks = []
    for name, lines in (("many", many), ("one", many.partition("\n")[0])):
        (folder := scratch / name).mkdir()
        text = f"{_PROJECT.format([])}[project.optional-dependencies]\n{lines}"
        (folder / "pyproject.toml").write_text(text)
        tools.run(_uv(), "lock", cwd=folder, env=os.environ | _variables(scratch))
        locks.append(
            process(torchld, "check", "--no-live", folder / "uv.lock", env=_variables(scratch))
        )
    yield compare("200 extras with the same 60 wheels", locks[0], "one extra", locks[1], pairs=5)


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


def _rows(what, requirements, torchld, scratch, is_cold, pairs):
    folder, venv, env = scratch / what, scratch / "installed", _variables(scratch)

    def prepared(run):
        def once():
            for each in (venv, scratch / ("cache" if is_cold else "cache/torchld")):
                tools.remove(each)
            tools.run(_uv(), "venv", "--no-cache", "--python", tools.python(), venv)
            os.sync()
            return run()

        return once

    for name in _write_locks(folder, requirements, env):
        # uv installs neither Poetry's lock nor pex's, so it gets the same files another way.
        has_urls = name not in ("requirements.txt", "poetry.lock")
        given = folder / ("pylock.toml" if has_urls else "requirements.txt")
        script = '"$0" pip install --no-deps --python "$1" -r "$2" && "$3" check --no-live "$1"'
        peer = prepared(process("sh", "-c", script, _uv(), venv, given, torchld, env=env))
        ours = prepared(
            process(torchld, "check", "--no-live", folder / name, "--python=3.11", env=env)
        )
        row = f"{what}, `{name}`, {'empty caches' if is_cold else 'wheels in the cache of uv'}"
        against = "`uv pip install` and a check"
        yield compare(row, ours, against, peer, pairs=pairs, warm_up=not is_cold)
