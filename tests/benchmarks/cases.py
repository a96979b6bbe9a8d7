"""The benchmarks. Each group takes a scratch folder and yields table rows."""

import shutil

from benchmarks.builds import builds, small_builds, unlinked_builds
from benchmarks.bytecode import bytecode
from benchmarks.diff import diff
from benchmarks.imports import imports
from benchmarks.jobs import example, idle, jax, tensorflow, vllm
from benchmarks.layers import layers
from benchmarks.locks import cold_locks, extras, warm_locks
from benchmarks.measure import compare, installed_torchld, process
from benchmarks.watch import watch
from harness import images, mini, stacks, tools, wheel

_NO_CACHE = {"TORCHLD_CACHE": 0}


def check(scratch):
    torchld = installed_torchld(scratch)
    for name, stack in (("torch", stacks.newest), ("vLLM", stacks.vllm)):
        yield from _check(f"check of {name}", torchld, list(stack().values()), scratch)


def _check(what, torchld, roots, scratch):
    libraries = [path for root in roots for glob in ("*.so", "*.so.*") for path in root.rglob(glob)]
    ldd = process("ldd", "-r", *libraries, may_fail=True)
    env = {"XDG_CACHE_HOME": scratch / "cache"}
    reading = process(torchld, "check", "--no-live", *roots, env=env)

    def first():
        tools.remove(scratch / "cache")
        return reading()

    against = f"`ldd -r`, {len(libraries)} files"
    yield compare(f"{what} with `--no-live`, empty cache", first, against, ldd, pairs=7)
    again = process(torchld, "check", *roots, env=env)
    yield compare(f"{what}, nothing changed", again, "the same", ldd, pairs=7)


def gpus(scratch):
    command = (installed_torchld(scratch), "check", "--no-live", *stacks.newest().values())
    ours = process(*command, "--gpu=A100", "--gpu=H100", "--driver=580", env=_NO_CACHE)
    peer = process(*command, env=_NO_CACHE)
    yield compare("check of torch with `--gpu` and `--driver`", ours, "without", peer, pairs=11)


def image(scratch):
    """Debian with Python, and a layer with the torch stack. The wheel that is checked is tiny."""
    tools.system_packages({"zstd": "zstd"})
    torchld, app = installed_torchld(scratch), wheel.Wheel(scratch / "app", "app", "1.0")
    app.extension("app")
    stacks.merge(stacks.newest().values(), scratch / "top/opt/site-packages", bytecode=False)
    tools.run("tar", "-cf", scratch / "torch.tar", "-C", scratch / "top", "opt")
    base = images.debian("trixie", "python3", "libgl1")
    for name, tars in (("Debian", [base]), ("Debian and torch", [base, scratch / "torch.tar"])):
        layout, _ = images.built_with_umoci(scratch / name, *tars)
        images.converted(layout, f"oci:{scratch / name}/zstd:app", "--dest-compress-format=zstd")
        for kind, folder in (("gzip", layout), ("zstd", scratch / name / "zstd")):
            blobs = sorted(folder.glob("blobs/*/*"), key=lambda path: path.stat().st_size)
            tar = process("sh", "-c", 'for x; do tar -tf "$x"; done', "", *blobs[-len(tars) :])
            again = process(
                torchld,
                "check",
                "--no-live",
                app.root,
                "--image",
                folder,
                env={"XDG_CACHE_HOME": scratch / "cache"},
            )

            def first(again=again):
                tools.remove(scratch / "cache")
                return again()

            yield compare(f"check in an image of {name}, {kind}", first, "`tar -t`", tar, pairs=3)
    yield compare("the last of those, cached", again, "the same", tar, pairs=3)


def wheels(scratch):
    tools.system_packages({"unzip": "unzip"})
    files = stacks.wheel_files(stacks.newest().values(), scratch / "wheels")
    ours = process(installed_torchld(scratch), "check", "--no-live", files)
    unzip = process("unzip", "-tq", files / "*.whl")
    yield compare("check of the `.whl` files", ours, "`unzip -tq`", unzip, pairs=2)


def toolkit(scratch):
    paths = [f"--path={root}" for root in stacks.newest_with_toolkit().values()]
    command = (installed_torchld(scratch), "run", *paths, "--", tools.bare_python())
    for what, code, pairs in (("torch", "import torch", 15), ("nothing", "", 51)):
        ours, peer = (
            process(*command, "-c", code, env={"TORCHLD_TOOLKIT": mode})
            for mode in ("locked", "host")
        )
        yield compare(
            f"`torchld run` with a toolkit, importing {what}", ours, "without", peer, pairs=pairs
        )


def _monorepo(stack, folder, size):
    """`size` times 50 import roots, 20,000 files and 120 libraries, beside the small torch."""
    library = wheel.compile_elf(folder / "model.so", needs=["libcudart.so.12"], soname=False)
    for number in range(50 * size):
        made = wheel.Wheel(folder / f"p{number}", f"p{number}", "1.0")
        package = made.root / f"p{number}"
        for file in range(400):
            (package / f"m{file % 20}").mkdir(parents=True, exist_ok=True)
            (package / f"m{file % 20}/f{file}.py").touch()
        (package / "api.py").touch()
        for copy in range(2 + (number % 5 < 2)):
            shutil.copy(library, package / f"_e{copy}.abi3.so")
        made.record(package / "api.py")
    return [*stack.roots, *folder.glob("p*")]


def scale(scratch):
    stack, torchld = mini.build(scratch / "mini"), installed_torchld(scratch)
    small, large = (_monorepo(stack, scratch / str(size), size) for size in (1, 10))
    ours, peer = (
        process(torchld, "check", "--no-live", *roots, env=_NO_CACHE) for roots in (large, small)
    )
    what = "check of 500 roots, 200,000 files, 1,200 libraries"
    yield compare(what, ours, "a tenth of that", peer, pairs=5)
    sites = (stacks.merge(roots, scratch / str(len(roots))) for roots in (large, small))
    ours, peer = (process(torchld, "check", "--no-live", site, env=_NO_CACHE) for site in sites)
    yield compare("the same in one `site-packages`", ours, "a tenth of that", peer, pairs=5)


_EACH = """
import ctypes, sys
for number, library in enumerate(sys.argv[2:]):
    if sys.argv[1] == "by hand":
        ctypes.CDLL(library)
    __import__(f"p{number}.core")
"""


def _linked_roots(folder, count):
    """Each root has a module, and the library that the module of the root before it links."""
    library = wheel.compile_elf(folder / "library.so", soname="libd0000.so", defines=["work"])
    links = {"needs": [library], "calls": ["work"], "runpath": "$ORIGIN/../d0000"}
    module = wheel.Wheel(folder / "model", "model", "1.0").extension("model.core", **links)
    roots, libraries = [folder / f"r{number}" for number in range(count)], []
    for number, root in enumerate(roots):
        wheel.Wheel(root, f"p{number}", "1.0").text(f"p{number}/__init__.py")
        name = f"d{number:04}"
        libraries.append(roots[(number + 1) % count] / name / f"lib{name}.so")
        for model, copy in ((library, libraries[-1]), (module, root / f"p{number}" / module.name)):
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(model.read_bytes().replace(b"d0000", name.encode()))
    return roots, libraries


def roots(scratch):
    torchld, python = installed_torchld(scratch), tools.bare_python()
    for count in (100, 400, 1000):
        folders, libraries = _linked_roots(scratch / str(count), count)
        env = {"PYTHONPATH": ":".join(map(str, folders))}
        ours = process(torchld, "run", "--", python, "-c", _EACH, "", *libraries, env=env)
        peer = process(python, "-c", _EACH, "by hand", *libraries, env=env)
        what = f"`torchld run`, one module from each of {count:,} roots"
        yield compare(what, ours, "preloading by hand", peer, pairs=15)


_OF_THE_CHECK = (imports, check, gpus, image, wheels, layers, scale, cold_locks, warm_locks, extras)
_OF_THE_LAUNCHER = (example, tensorflow, jax, vllm, idle, toolkit, roots, watch)
_OF_BAZEL = (bytecode, builds, unlinked_builds, small_builds)
GROUPS = {each.__name__: each for each in (*_OF_THE_CHECK, diff, *_OF_THE_LAUNCHER, *_OF_BAZEL)}
