"""Describes projects that look like real ones, each with an old lock and one way to break it.

The cases come from a seed. `old_lock_trials` locks them, breaks them and tries `torchld fix`.
"""

import inspect
import json
import random
from collections import defaultdict
from dataclasses import dataclass

from packaging.requirements import Requirement
from packaging.version import Version

from harness import tools, wheel
from harness.index import TAG

SEED = 1
NEWEST_NUMPY = "2.4.6"  # It is the last for Python 3.11.
# These are built with gcc, and served on loopback.
OWN = "oldlocks-"
FRAME, VISION, RUNTIME = f"{OWN}frame", f"{OWN}vision", f"{OWN}cuda-runtime"
CODEC, LIBS = f"{OWN}codec", f"{OWN}codec-libs"
VARIANTS = ("cpu", "cu128")
NO_WHEEL = "no-wheel"

_DATES = ("2025-02-01", "2025-10-01")
_CAPS = ("pydantic<2", "click==8.0.4", "urllib3<2", "protobuf<5", "attrs<24", "packaging~=23.2")
_ORDINARY = (
    *("aiohttp", "cryptography", "fsspec", "httpx", "jinja2", "jsonschema", "msgpack", "orjson"),
    *("pillow", "psutil", "pydantic", "python-dotenv", "pyyaml", "pyzmq", "regex", "requests"),
    *("rich", "structlog", "tenacity", "tqdm"),
)
_USERS_OF_NUMPY = ("bottleneck", "contourpy", "numexpr", "tifffile")
_MARKERS = ("sys_platform == 'linux'", "python_version < '3.13'", "platform_machine == 'x86_64'")


@dataclass(frozen=True)
class Break:
    """A lock that has the releases in `good` works. It fails once `moved` goes to `bad`.

    The first project in `good` is the one that then fails. `parent` is a project that requires it.
    """

    kind: str
    good: dict
    moved: str
    bad: str
    parent: str | None = None

    @property
    def victim(self):
        return next(iter(self.good))


# Each row has a release that was built for NumPy 1, one that was built for NumPy 2, and a parent.
_BUILT_FOR_NUMPY = (
    ("pandas", "2.0.3", "2.2.3", "seaborn"),
    ("shapely", "2.0.2", "2.0.7", "topojson"),
    ("h5py", "3.10.0", "3.12.1", "h5netcdf"),
    ("scikit-learn", "1.3.0", "1.6.1", "kmodes"),
    ("numexpr", "2.8.7", "2.10.2", None),
    ("pyarrow", "14.0.2", "19.0.0", None),
    ("cftime", "1.6.3", "1.6.4.post1", "netcdf4"),
    ("opencv-python-headless", "4.9.0.80", "4.11.0.86", None),
    ("bottleneck", "1.3.7", "1.4.2", None),
    ("pywavelets", "1.4.1", "1.8.0", "imagehash"),
    ("pyerfa", "2.0.1.1", "2.0.1.5", None),
    ("ml-dtypes", "0.3.2", "0.5.1", None),
    ("netcdf4", "1.6.5", "1.7.2", None),
)
# Each row has a release with no wheel for Python 3.11, one that has a wheel, and a parent.
_TOO_OLD = (
    ("pyyaml", "5.4.1", "6.0.2", "pre-commit"),
    ("markupsafe", "2.0.1", "3.0.2", "jinja2"),
    ("lxml", "4.8.0", "5.3.0", "python-docx"),
    ("psycopg2-binary", "2.9.3", "2.9.10", None),
    ("msgpack", "1.0.3", "1.1.0", "cachecontrol"),
    ("ujson", "5.1.0", "5.10.0", None),
    ("regex", "2022.3.15", "2024.11.6", "nltk"),
    ("pillow", "9.0.1", "11.1.0", "pdf2image"),
)
NUMPY_MOVES_UP = [
    Break("numpy-moved-up", {name: old, "numpy": "1.26.4"}, "numpy", numpy, parent)
    for numpy in (NEWEST_NUMPY, "2.2.6")
    for name, old, _, parent in _BUILT_FOR_NUMPY
]
WHEEL_MOVES_DOWN = [
    Break("wheel-for-numpy-1", {name: new, "numpy": "2.2.6"}, name, old, parent)
    for name, old, new, parent in _BUILT_FOR_NUMPY
]
WHEEL_IS_MISSING = [
    Break(NO_WHEEL, {name: new}, name, old, parent) for name, old, new, parent in _TOO_OLD
]
REAL_COMPANIONS = [
    Break("qt-mismatch", {"pyqt6": "6.6.1", "pyqt6-qt6": "6.6.3"}, "pyqt6-qt6", "6.7.3"),
    Break("libxml2-mismatch", {"xmlsec": "1.3.14", "lxml": "5.3.0"}, "lxml", "6.0.2"),
]
IN_SECOND_INDEX = [
    Break("new-soname", {CODEC: "1.1.0", LIBS: "1.1.0"}, LIBS, "2.0.0"),
    Break("bad-patch", {CODEC: "1.1.0", LIBS: "1.1.0"}, CODEC, "1.1.1"),
    Break("library-not-locked", {CODEC: "1.1.2"}, CODEC, "1.2.0"),
    Break("library-too-old", {CODEC: "1.2.1", LIBS: "1.0.0"}, CODEC, "1.3.0"),
    Break("glibc-too-old", {CODEC: "1.3.0", LIBS: "1.1.0"}, CODEC, "1.4.0"),
]
IN_FRAMEWORK = [
    Break("framework-mismatch", {VISION: "0.1.0", FRAME: "2.1.0"}, VISION, "0.3.0"),
    Break("framework-mismatch", {VISION: "0.1.0", FRAME: "2.1.0"}, FRAME, "2.3.0"),
    Break("bad-patch", {FRAME: "2.2.0", VISION: "0.2.0"}, FRAME, "2.2.1"),
    Break("library-not-locked", {FRAME: "2.1.0", VISION: "0.1.0"}, FRAME, "2.1.1"),
    Break(NO_WHEEL, {FRAME: "2.3.0", VISION: "0.3.0"}, FRAME, "2.3.1"),
]
# Each row has a tool, a layout, the breaks that are taken in turn, and the number of cases.
_MIX = (
    ("uv", "plain", NUMPY_MOVES_UP, 20),
    ("uv", "plain", WHEEL_MOVES_DOWN, 10),
    ("uv", "plain", WHEEL_IS_MISSING, 10),
    ("uv", "plain", REAL_COMPANIONS, 3),
    ("uv", "workspace", NUMPY_MOVES_UP, 9),
    ("uv", "workspace", WHEEL_MOVES_DOWN, 4),
    ("uv", "workspace", WHEEL_IS_MISSING, 4),
    ("uv", "index", IN_SECOND_INDEX, 15),
    ("uv", "index", NUMPY_MOVES_UP, 4),
    ("uv", "variants", IN_FRAMEWORK, 15),
    ("uv", "variants", NUMPY_MOVES_UP, 6),
    ("uv", "variants", WHEEL_MOVES_DOWN, 2),
    ("uv", "variants", WHEEL_IS_MISSING, 2),
    ("poetry", "plain", NUMPY_MOVES_UP, 8),
    ("poetry", "plain", WHEEL_MOVES_DOWN, 3),
    ("poetry", "plain", WHEEL_IS_MISSING, 4),
    ("poetry", "plain", REAL_COMPANIONS, 1),
    ("poetry", "index", IN_SECOND_INDEX, 6),
    ("poetry", "index", NUMPY_MOVES_UP, 2),
)


@dataclass(frozen=True)
class Declared:
    """One requirement of the project.

    `place` is main, extra:NAME, group:NAME or member:NAME. `bound` is a specifier, or else "floor"
    or "pin", which take their release from the lock.
    """

    name: str
    place: str = "main"
    bound: str = ""
    marker: str = ""
    source: str = ""


@dataclass(frozen=True)
class Case:
    name: str
    tool: str
    layout: str
    fault: Break
    declared: tuple
    held: dict  # These releases are locked whatever the date.
    date: str
    python: str
    has_poetry_tables: bool  # It has [tool.poetry.dependencies] in place of [project].

    @property
    def indexes(self):
        return {"index": ("company",), "variants": ("company", *VARIANTS)}.get(self.layout, ())

    @property
    def lock(self):
        return f"{self.tool}.lock"


def _case(number, tool, layout, fault):
    dice = random.Random(f"{SEED} {tool} {number}")
    place = dice.choice(["main", "main", "extra:analysis", "group:research"])
    if layout == "workspace":
        place = dice.choice(["member:core", "member:core", "member:worker", place])
    style = dice.choice(["loose", "loose", "pinned", "marker"])
    if fault.parent and dice.random() < 0.5:
        style = "transitive"
    marker = dice.choice(_MARKERS) if style == "marker" else ""
    bound = "pin" if style == "pinned" else dice.choice(["", "floor"])
    declared, held = [], dict(fault.good)

    if layout == "variants":
        is_at_fault = fault in IN_FRAMEWORK
        held = {FRAME: "2.1.0", VISION: "0.1.0", RUNTIME: "12.8.0"} | held
        how = (bound, marker) if is_at_fault else ("floor", "")
        declared += [
            Declared(name, f"extra:{variant}", *how, source=variant)
            for variant in VARIANTS
            for name in (FRAME, VISION)
        ]
        place = "extra:variants" if is_at_fault else place
    if layout == "index":
        held = {CODEC: "1.1.0", LIBS: "1.1.0"} | held
        # An explicit index gives only what is declared, so it cannot leave a library unlocked.
        is_explicit = fault.kind != "library-not-locked" and dice.random() < 0.6
        source = "company" if is_explicit else ""
        how = (place, bound, marker) if fault.victim == CODEC else ("main", "floor", "")
        declared.append(Declared(CODEC, *how, source))
        declared += [Declared(LIBS, how[0], "", how[2], source)] * is_explicit
    if not fault.victim.startswith(OWN):
        name = fault.parent if style == "transitive" else fault.victim
        declared.append(Declared(name, place, bound, marker))
    if "numpy" in held:
        bounds = [None, None, "", "floor", "pin"] + [">=2"] * (style != "pinned")
        if (numpy := dice.choice(bounds)) is not None:
            declared.append(Declared("numpy", dice.choice(["main", place]), numpy))
        if (user := dice.choice(_USERS_OF_NUMPY)) not in held and dice.random() < 0.5:
            declared.append(Declared(user, bound="floor"))

    places = ["main"] * 5 + ["extra:server", "group:dev"]
    places += ["member:core", "member:worker"] * 2 * (layout == "workspace")
    for text in (*dice.sample(_CAPS, 3), *dice.sample(_ORDINARY, 8)):
        other = Requirement(text)
        if other.name not in {*held, *(each.name for each in declared)}:
            loose = dice.choice(["", "floor", "floor"])
            declared.append(
                Declared(other.name, dice.choice(places), str(other.specifier) or loose)
            )
    declared.append(Declared("pytest", "group:dev", "floor"))
    if layout == "workspace":
        declared += [Declared("six", "member:core"), Declared("idna", "member:worker")]

    has_poetry_tables = tool == "poetry" and number % 2 == 0
    words = (fault.kind, fault.victim.removeprefix(OWN), style, place.partition(":")[0])
    name = "-".join((f"{tool}{number:03}", layout, *words)).replace("-", "_")
    # Poetry refuses a range with no end as soon as one wheel says `<4`.
    widest = ">=3.11" if tool == "uv" else ">=3.11,<4.0"
    python = dice.choice([widest, ">=3.11,<3.13", ">=3.11,<3.12"])
    date = dice.choice(_DATES)
    return Case(name, tool, layout, fault, tuple(declared), held, date, python, has_poetry_tables)


def _cases():
    numbers, turns = defaultdict(int), defaultdict(int)
    for tool, layout, breaks, count in _MIX:
        for _ in range(count):
            numbers[tool] += 1
            yield _case(numbers[tool], tool, layout, breaks[turns[id(breaks)] % len(breaks)])
            turns[id(breaks)] += 1


CASES = list(_cases())


def _toml(value):
    if isinstance(value, dict):
        return "{ " + ", ".join(f"{key} = {_toml(each)}" for key, each in value.items()) + " }"
    if isinstance(value, list):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value)


def _write(path, tables):
    """A table whose value is a list is written as an array of tables."""
    lines = []
    for name, value in tables.items():
        for table in value if isinstance(value, list) else [value]:
            lines.append(f"[[{name}]]" if isinstance(value, list) else f"[{name}]")
            lines += [*(f"{key} = {_toml(each)}" for key, each in table.items()), ""]
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines))


def _specifier(case, declared, releases, is_broken):
    fault, release = case.fault, releases[declared.name]
    is_moved = declared.name == fault.moved
    if declared.bound == "pin":
        return f"=={fault.bad if is_moved and is_broken else release}"
    if declared.bound == "floor" and is_moved:
        return f">={min(release, fault.bad, key=Version)}"
    if declared.bound == "floor":
        return f"{'^' if case.has_poetry_tables else '>='}{release}"
    return "" if is_moved and not is_broken else declared.bound


def _requirement(declared, specifier):
    return f"{declared.name}{specifier}" + f"; {declared.marker}" * bool(declared.marker)


def _add_requirement(tables, declared, specifier):
    kind, _, name = declared.place.partition(":")
    table = {"extra": "project.optional-dependencies", "group": "dependency-groups"}.get(kind)
    listed = tables[table].setdefault(name, []) if table else tables["project"]["dependencies"]
    listed.append(_requirement(declared, specifier))


def _project(name, python):
    project = {"name": name, "version": "0.1.0", "requires-python": python, "dependencies": []}
    return defaultdict(dict, project=project)


def _write_for_uv(case, folder, specifiers, urls, pins):
    root, members = _project("service", case.python), {}
    for declared, specifier in specifiers.items():
        kind, _, name = declared.place.partition(":")
        tables = members.setdefault(name, _project(name, case.python)) if kind == "member" else root
        _add_requirement(tables, declared, specifier)
        if declared.source in VARIANTS:
            source = {"index": declared.source, "extra": declared.source}
            root["tool.uv.sources"].setdefault(declared.name, []).append(source)
        elif declared.source:
            root["tool.uv.sources"][declared.name] = {"index": declared.source}
    if case.layout == "variants":
        root["tool.uv"]["conflicts"] = [[{"extra": variant} for variant in VARIANTS]]
    if pins:
        root["tool.uv"]["constraint-dependencies"] = [f"{x.name}{x.specifier}" for x in pins]
    sources = {each.source for each in case.declared}
    root["tool.uv.index"] = [
        {"name": name, "url": url} | ({"explicit": True} if name in sources else {})
        for name, url in urls.items()
    ]
    if members:
        # The root depends on one member, which is a package. The other stands on its own.
        root["tool.uv.workspace"] = {"members": ["packages/*"]}
        root["project"]["dependencies"].append("core")
        root["tool.uv.sources"]["core"] = {"workspace": True}
        members["core"]["build-system"] = {"requires": ["uv_build"], "build-backend": "uv_build"}
        (folder / "packages/core/src/core").mkdir(parents=True, exist_ok=True)
        (folder / "packages/core/src/core/__init__.py").touch()
    for name, tables in members.items():
        _write(folder / "packages" / name / "pyproject.toml", tables)
    _write(folder / "pyproject.toml", root)


def _write_for_poetry(case, folder, specifiers, urls, pins):
    if case.has_poetry_tables:
        tables = defaultdict(dict)
        tables["tool.poetry"] = {"name": "service", "version": "0.1.0"}
        tables["tool.poetry.dependencies"]["python"] = case.python
    else:
        tables = _project("service", case.python)
    tables["tool.poetry"]["package-mode"] = False
    for declared, specifier in specifiers.items():
        kind, _, name = declared.place.partition(":")
        entry = {"version": specifier.removeprefix("==") or "*", "markers": declared.marker}
        entry |= {"source": declared.source, "optional": kind == "extra"}
        entry = {key: value for key, value in entry.items() if value}
        entry = entry if len(entry) > 1 else entry["version"]
        if kind == "group":
            tables[f"tool.poetry.group.{name}.dependencies"][declared.name] = entry
        elif case.has_poetry_tables:
            tables["tool.poetry.dependencies"][declared.name] = entry
            if kind == "extra":
                tables["tool.poetry.extras"].setdefault(name, []).append(declared.name)
        else:
            _add_requirement(tables, declared, specifier)
            if declared.source:
                tables["tool.poetry.dependencies"][declared.name] = {"source": declared.source}
    sources = {each.name: each.source for each in case.declared if each.source}
    for pin in pins:
        entry = {"version": str(pin.specifier), "markers": str(pin.marker or "")}
        entry["source"] = sources.get(pin.name)
        entry = {key: value for key, value in entry.items() if value}
        tables["tool.poetry.group.temporary.dependencies"][pin.name] = entry
    if urls:
        company = {"name": "company", "url": urls["company"]}
        tables["tool.poetry.source"] = (
            [company | {"priority": "explicit"}]
            if sources
            else [company | {"priority": "primary"}, {"name": "PyPI", "priority": "supplemental"}]
        )
    _write(folder / "pyproject.toml", tables)


def write_project(case, folder, releases, urls, *, is_broken=False, pins=()):
    """Write the pyproject.toml files. `pins` are temporary, and steer the tool to old releases."""
    specifiers = {each: _specifier(case, each, releases, is_broken) for each in case.declared}
    write = _write_for_uv if case.tool == "uv" else _write_for_poetry
    write(case, folder, specifiers, urls, pins)
    (folder / ".python-version").write_text("3.11\n")


def _build_indexes(folder):
    def package(name):
        return name.replace("-", "_")

    def publish(index, name, version, requires=(), *, libraries=None, tag=TAG, **links):
        """The wheel has these libraries, and an extension that looks in each wheel's `lib`."""
        built = wheel.Wheel(folder / "built" / f"{name}-{version}", name, version, requires, tag)
        for library, functions in (libraries or {}).items():
            built.library(f"{package(name)}/lib/{library}", defines=functions)
        built.text(f"{package(name)}/__init__.py", "from . import core\n" * bool(links))
        if links:
            others = links.pop("looks_in")
            runpath = ":".join(["$ORIGIN/lib", *(f"$ORIGIN/../{package(x)}/lib" for x in others)])
            built.extension(f"{package(name)}.core", ".abi3.so", runpath=runpath, **links)
        wheel.pack(built.root, folder / index / name)

    publish("company", RUNTIME, "12.8.0", libraries={"libgpurt.so.12": ["gpu_start"]})
    for variant in VARIANTS:
        is_cuda = variant != "cpu"
        for version in ("2.0.0", "2.1.0", "2.1.1", "2.2.0", "2.2.1", "2.2.2", "2.3.0", "2.3.1"):
            libraries = {"libframe.so": [f"frame_abi_{version[2]}"], "libkernels.so": ["kernel"]}
            needs = [*libraries, *["libgpurt.so.12"] * is_cuda]
            if version == "2.2.1":
                del libraries["libkernels.so"]
            # One CUDA build forgets its runtime, and one has no wheel for this platform.
            requires = [RUNTIME] * (is_cuda and version != "2.1.1")
            tag = TAG.replace("x86_64", "aarch64") if is_cuda and version == "2.3.1" else TAG
            options = {"libraries": libraries, "tag": tag, "needs": needs, "looks_in": [RUNTIME]}
            publish(variant, FRAME, f"{version}+{variant}", requires, **options)
        for minor in range(4):
            links = {"needs": ["libframe.so"], "calls": [f"frame_abi_{minor}"], "looks_in": [FRAME]}
            publish(variant, VISION, f"0.{minor}.0+{variant}", [f"{FRAME}>=2"], **links)

    publish("company", LIBS, "1.0.0", libraries={"libcodec.so.1": ["decode"]})
    publish("company", LIBS, "1.1.0", libraries={"libcodec.so.1": ["decode", "seek"]})
    publish("company", LIBS, "2.0.0", libraries={"libcodec.so.2": ["decode", "seek"]})
    future = folder / "built/libm.so.6"
    wheel.compile_elf(future, defines=["future_math"], version="GLIBC_2.99")
    for version in (
        "1.0.0",
        "1.1.0",
        "1.1.1",
        "1.1.2",
        "1.2.0",
        "1.2.1",
        "1.3.0",
        "1.4.0",
        "2.0.0",
    ):
        needs = [f"libcodec.so.{version[0]}", "libtables.so", *[future] * (version == "1.4.0")]
        calls = ["decode", *["seek"] * (version >= "1.3"), *["future_math"] * (version == "1.4.0")]
        libraries = {} if version == "1.1.1" else {"libtables.so": ["table"]}
        requires = [] if version == "1.2.0" else [f"{LIBS}>={version[0]}"]
        options = {"libraries": libraries, "needs": needs, "calls": calls, "looks_in": [LIBS]}
        publish("company", CODEC, version, requires, **options)
    tools.remove(folder / "built")


def own_indexes():
    """A folder for each loopback index. The locks hold its hashes, so it is built only once."""
    return tools.cached("old-locks/indexes", _build_indexes, key=inspect.getsource(_build_indexes))
