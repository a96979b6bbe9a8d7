"""Random graphs of small libraries, in split import roots, for the real loader to judge."""

import os
import random
import subprocess
from pathlib import Path
from typing import NamedTuple

# `shared` is a namespace package that two roots have a part of, as `nvidia` is.
_LOCKED = ["r0/app", "r0/app/lib", "r1/shared/a", "r2/shared/b", "r2/other/lib"]
_HOST = ["host0", "host1"]


class Graph(NamedTuple):
    top: Path
    second: Path  # In another package, to be loaded after the top.
    can_open: bool  # Whether either calls `dlopen`, and so might load its package's other files.
    roots: list
    library_path: str
    needs: dict  # The names that each real file needs.
    locked: set  # The real files that are in the roots.
    recipe: list  # What was built, to show when a test fails.


def build(folder, seed):
    return _Builder(Path(folder), random.Random(seed)).graph()


class _Builder:
    def __init__(self, folder, chance):
        self.folder, self.chance, self.recipe, self.needs = folder, chance, [], {}
        self.locked = set()
        self.names = [f"lib{letter}.so" for letter in "abdef"[: chance.randint(2, 5)]]
        self.is_versioned = {name: self.odds(0.3) for name in self.names}

    def odds(self, probability):
        return self.chance.random() < probability

    def graph(self):
        chance, folder = self.chance, self.folder
        for name in (*_LOCKED, *_HOST, "store", "build"):
            if name in _LOCKED[1:] and self.odds(0.08):  # A folder that is a symlink.
                (target := folder / "store" / name.replace("/", "-") / "in").mkdir(parents=True)
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).symlink_to(target)
            (folder / name).mkdir(parents=True, exist_ok=True)
        self.places = {
            name: chance.sample(_LOCKED, chance.choice([0, *[1] * 12, 2, 2]))
            + chance.sample(_HOST, chance.choice([0, 0, 1]))
            for name in self.names
        }
        for name, places in self.places.items():
            for place in places:
                self.library(place, name)
        self.can_open = self.odds(0.4)
        top, second = self.library("r0/app", "top.so"), self.library("r2/other", "second.so")
        if self.odds(0.6):
            self.library("r0/app/lib", "unused.so")
        for root, package in enumerate(("app", "shared", "other")):
            self.wheel(f"r{root}", package)
        library_path = ":".join(str(folder / host) for host in _HOST if self.odds(0.6))
        roots = [folder / f"r{n}" for n in range(3)]
        files = (self.needs, self.locked, self.recipe)
        return Graph(top, second, self.can_open, roots, library_path, *files)

    def wheel(self, root, package):
        """The libraries of a package with code are its own, but for the wheels that require it."""
        has_code, requires = self.odds(0.5), "other" * self.odds(0.5)
        self.recipe.append(f"{root}/{package}: {has_code=} {requires=}")
        (info := self.folder / root / f"{package}-1.dist-info").mkdir()
        lines = [f"Name: {package}", "Version: 1", *[f"Requires-Dist: {requires}"] * bool(requires)]
        (info / "METADATA").write_text("\n".join(lines))
        if has_code:
            (self.folder / root / package / "api.py").touch()

    def library(self, place, name):
        chance, is_top = self.chance, name not in self.names
        later = self.names if is_top else self.names[self.names.index(name) + 1 :]
        others = [each for each in self.names if each != name]
        pool = others if self.odds(0.15) else later  # Now and then a cycle.
        needs = chance.sample(pool, chance.randint(is_top, min(3, len(pool))))
        uses = [(each, self.odds(0.15)) for each in needs if self.odds(0.8)]
        uses += [(chance.choice(others), self.odds(0.3))] * self.odds(0.06)  # Underlinked.
        uses = list(dict(uses).items())
        soname = name if self.odds(0.92) else chance.choice([None, chance.choice(self.names)])
        soname = name if soname in needs else soname  # No library needs itself.
        options = ["-soname", soname] if soname and not is_top else []
        if self.odds(0.8):
            wanted = [chance.choice(self.places[each] or _LOCKED) for each in needs]
            targets = [each for each in wanted if self.odds(0.85)] + chance.sample(_LOCKED, 1)
            entries = ":".join(self.entry(place, each) for each in targets)
            options += [f"--{chance.choice(['en', 'dis'])}able-new-dtags", "-rpath", entries]
        options += ["-znow"] * self.odds(0.2)
        defines = [] if is_top or self.odds(0.05) else [name]
        version = chance.choice(["V1"] * 9 + ["V0", None]) if self.is_versioned.get(name) else None
        is_narrow, is_data = not is_top and self.odds(0.04), self.odds(0.3)
        path = self.folder / place / name
        real = self.folder / "store" / f"{len(self.recipe)}-{name}" if self.odds(0.15) else path
        self.recipe.append(
            f"{place}/{name}: needs={needs} uses={uses} defines={defines} version={version}"
            f" 32-bit={is_narrow} data={is_data} symlink={real != path} {' '.join(options)}"
        )
        if is_narrow:
            self.link(real, [], defines, None, [], is_narrow=True)
        else:
            stubs = [self.stub(each) for each in needs]
            kinds = {"is_data": is_data, "can_open": is_top and self.can_open}
            self.link(real, uses, defines, version, [*options, *stubs], **kinds)
        self.needs[os.path.realpath(real)] = needs
        self.locked.update([] if place in _HOST else [os.path.realpath(real)])
        if real != path:
            path.symlink_to(real)
        return path

    def entry(self, place, target):
        if target in _HOST or self.odds(0.1):
            return str(self.folder / target)
        if place in _LOCKED and self.odds(0.6):  # As if the roots were one.
            place, target = place[3:], target[3:]
        return f"$ORIGIN/{os.path.relpath(target, place)}"

    def stub(self, name):
        path = self.folder / "build" / name
        if not path.exists():
            self.link(
                path, [], [name], "V1" if self.is_versioned[name] else None, ["-soname", name]
            )
        return path

    def link(
        self,
        path,
        uses,
        defines,
        version,
        options,
        *,
        is_narrow=False,
        is_data=False,
        can_open=False,
    ):
        """`libx.so` defines the function `x`. Others call it from `run`, or hold it as data."""
        lines = [".section .note.GNU-stack", ".text"]
        lines += [f".globl {n[3]}; .type {n[3]}, @function; {n[3]}: ret" for n in defines]
        for name, is_weak in uses:
            lines.append(f".{'weak' if is_weak else 'globl'} {name[3]}")
            lines += [f".data; .quad {name[3]}; .text"] if is_data or is_weak else []
        calls = [f"{name[3]}" for name, is_weak in uses if not (is_data or is_weak)]
        calls += [] if is_narrow else ["getpid"]  # Real libraries all use libc.
        lines += [
            ".globl run; .type run, @function; run:",
            *(f"call {n}@PLT" for n in calls),
            "ret",
            "call dlopen@PLT" * can_open,
        ]
        code, script = self.folder / "build/code.o", self.folder / "build/versions"
        source = "\n".join([*lines, ""]).encode()
        subprocess.run(
            ["as", "--32" if is_narrow else "--64", "-o", code], input=source, check=True
        )
        if version:
            script.write_text(f"{version} {{ global: *; }};")
            options = [*options, "--version-script", script]
        options = [*options, *(["-melf_i386"] if is_narrow else ["-l:libc.so.6"])]
        subprocess.run(["ld", "-shared", "-o", path, code, *options], check=True)
