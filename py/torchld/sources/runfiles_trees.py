"""The import roots and first-party libraries of a Bazel program."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from torchld.errors import InputError
from torchld.runtime.disk import listdir
from torchld.runtime.formats.names import is_library_name
from torchld.runtime.launcher.entry.runfiles import Runfiles, read_manifest
from torchld.runtime.model.folders import has_distributions, walk
from torchld.sources import bootstraps, venv_links
from torchld.sources.install import Install, Unreachable, descend, is_interpreter, sites_of


def of_files(runfiles: Runfiles, imports: Sequence[str], files: Sequence[str]) -> Install:
    """A Bazel program, from its import folders and its files, all named from the tree's top."""
    locate = runfiles.locate
    repositories = {path.partition("/")[0] for path in files}
    interpreters = tuple(f"{n}/" for n in repositories if is_interpreter(Path(locate(n))))
    # A venv that rules_python builds only links to what the repositories hold.
    files = [path for path in files if not path.startswith(interpreters) and ".venv/" not in path]
    installed = [path.rsplit("/", 2)[0] for path in files if path.endswith(".dist-info/METADATA")]
    # aspect's rules_py installs each wheel into a folder that is laid out as a prefix.
    prefixes = {path: sites_of(Path(locate(path))) for path in files if os.path.isdir(locate(path))}
    sites = [
        f"{path}/{site.relative_to(locate(path)).as_posix()}"
        for path, found in prefixes.items()
        for site in found
    ]
    # Under `venvs_site_packages`, a library's `imports` are named from its own package.
    ends = tuple(f"/{each}" for each in imports)
    installed = [x for x in installed if _is_wheel_repository(x) or x.endswith(ends)]
    wheels = [
        folder
        for folder in dict.fromkeys([*imports, *installed, *sites])
        if _is_wheel_repository(folder) or has_distributions(locate(folder))
    ]
    theirs = tuple(
        f"{w.removesuffix('/site-packages') if _is_wheel_repository(w) else w}/" for w in wheels
    )
    own = [path for path in files if not (path.startswith(theirs) or prefixes.get(path))]
    libraries = [
        file
        for path in map(locate, own)
        for file in (walk(path).files if os.path.isdir(path) else [path])
        if is_library_name(os.path.basename(file))
    ]
    others = dict.fromkeys([*imports, *(path.partition("/")[0] for path in own)])
    return Install(
        tuple(map(locate, wheels)),
        tuple(map(locate, others)),
        tuple(libraries),
    )


def source_roots(runfiles: Runfiles, imports: Sequence[str]) -> tuple[str, ...]:
    """Return the folders from which a program can import modules that belong to no wheel.

    Besides its `imports`, a bootstrap may put each repository and the top of the tree on the path.
    """
    tops = {name.partition("/")[0] for name in runfiles.listed} or listdir(runfiles.tree)
    names = [x for x in (*imports, *sorted(tops), "") if not _is_wheel_repository(x)]
    if runfiles.listed:
        # With only a manifest, a folder's sources and its generated files are in different places.
        starts = [f"{name}/".lstrip("/") for name in names]
        found = [
            path.removesuffix(name[len(start) :])
            for name, path in runfiles.listed.items()
            if not _is_wheel_repository("/".join(name.split("/", 2)[:2]))
            for start in starts
            if name.startswith(start) and path.endswith(f"/{name[len(start) :]}")
        ]
    else:
        found = list(map(runfiles.locate, names))
    folders = dict.fromkeys(map(os.path.normpath, found))
    return tuple(x for x in folders if os.path.isdir(x) and not has_distributions(x))


def is_tree(folder: Path) -> bool:
    is_of_a_zip = folder.name == "runfiles" and os.path.exists(folder.with_name("__main__.py"))
    return folder.suffix == ".runfiles" or is_of_a_zip or os.path.exists(folder / "_repo_mapping")


def lacks_runfiles(script: Path) -> InputError:
    return InputError(
        f"{script}: this Bazel program cannot start, since {script.name}.runfiles is not beside it."
        " With pkg_tar, set `include_runfiles = True`"
    )


def of_tree(tree: Path) -> Install:
    """What the tree's program will import. If its bootstrap does not say, all that is there."""
    has_tree = any((tree / name).is_dir() for name in listdir(str(tree)))
    for manifest in () if has_tree else (tree / "MANIFEST", Path(f"{tree}_manifest")):
        if manifest.is_file():
            runfiles = Runfiles(str(tree), read_manifest(str(manifest)))
            listed = list(runfiles.listed)
            imports = bootstraps.listed_imports(runfiles)
            install = of_files(runfiles, imports or [], listed)
            if imports is not None:
                install += _own_code(runfiles, imports)
            return install + _launcher(tree, map(os.path.basename, listed))
    wheels: list[str] = []
    files: list[str] = []
    venvs: list[Path] = []
    seen: list[str] = []
    for folder, names, is_root in descend(tree):
        relative = Path(folder).relative_to(tree).as_posix()
        seen += names
        if is_root or _is_wheel_repository(relative):
            wheels.append(relative)
        else:
            files += [f"{relative}/{name}" for name in names if is_library_name(name)]
            venvs += (Path(folder, name) for name in listdir(folder) if name.endswith(".venv"))
    repositories = list(filter(_is_wheel_repository, wheels))
    starts = bootstraps.read(tree, venvs)
    lost = [each for start in starts for each in _unreachable(tree, start, repositories)]
    if len(starts) == 1:
        wheels = _import_path(tree, starts[0], wheels, is_whole=not lost)
        unused = tuple(f"{x.partition('/')[0]}/" for x in repositories if x not in wheels)
        files = [name for name in files if not name.startswith(unused)]
    runfiles = Runfiles(str(tree), {})
    install = of_files(runfiles, wheels, files)
    if len(starts) == 1:
        site = [starts[0].site.relative_to(tree).as_posix()] if starts[0].site else []
        install += _own_code(runfiles, [*site, *starts[0].imports])
    install += Install(unreachable=tuple(dict.fromkeys(lost)), start=bootstraps.commands(tree))
    install += Install(python=bootstraps.own_python(tree))
    return install + _launcher(tree, seen)


def _own_code(runfiles: Runfiles, imports: Sequence[str]) -> Install:
    return Install(mains=bootstraps.mains(runfiles), source_roots=source_roots(runfiles, imports))


def _launcher(tree: Path, names: Iterable[str]) -> Install:
    """The rules generate a main for each program. One in the `data` of another does not count."""
    names, program = set(names), tree.stem.removesuffix(".exe")
    suffix = bootstraps.GENERATED_MAIN
    mains = [name.removesuffix(suffix) for name in names if name.endswith(suffix)]
    return Install(has_launcher=program in mains or (bool(mains) and tree.stem not in names))


def as_started(install: Install) -> Install:
    """With the roots that lie in a runfiles tree replaced by what its program will import."""
    trees = {root: next(filter(is_tree, Path(root).parents), None) for root in install.roots}
    rest = install._replace(roots=tuple(root for root, tree in trees.items() if not tree))
    return sum(map(of_tree, dict.fromkeys(filter(None, trees.values()))), Install()) + rest


def _import_path(
    tree: Path, start: bootstraps.Bootstrap, roots: Sequence[str], *, is_whole: bool
) -> list[str]:
    """Where a venv has lost links, the wheels stand in for it, so that the loss is one finding."""
    linked = _linked(tree, start, roots)
    if start.site and linked and is_whole:
        linked = [start.site.relative_to(tree).as_posix()]
    imports = (name for name in start.imports if os.path.isdir(tree / name))
    # The program itself may put these on its import path.
    vendored = (name for name in roots if not _is_wheel_repository(name))
    return list(dict.fromkeys([*linked, *imports, *vendored]))


def _linked(tree: Path, start: bootstraps.Bootstrap, roots: Sequence[str]) -> list[str]:
    return [x for x in roots if start.site and venv_links.has_wheel(start.site, tree / x)]


def _unreachable(
    tree: Path, start: bootstraps.Bootstrap, repositories: Sequence[str]
) -> Iterator[Unreachable]:
    for name in filter(_is_wheel_repository, start.imports):
        yield from () if os.path.isdir(tree / name) else [Unreachable("absent", name)]
    if start.site:
        for link in venv_links.absent_wheels(start.site):
            yield Unreachable("absent", os.path.basename(link))
        for name in _linked(tree, start, repositories):
            yield from (
                Unreachable("venv", x) for x in venv_links.unlinked(start.site, tree / name)
            )


def _is_wheel_repository(folder: str) -> bool:
    return folder.partition("/")[2] == "site-packages"
