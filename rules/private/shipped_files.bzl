"""Picks, from all that a Python target ships, the few hundred files that a check reads.

It is an aspect so that each wheel's 20,000 files are gone through once, however many programs
use it. Being applied to the built target, it sees the wheels of that target's `python_version`.
"""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@rules_python//python:py_info.bzl", "PyInfo")
load(":files.bzl", "wheel_sources", "write_places")
load(":providers.bzl", "LaunchInfo")
load(":tool.bzl", "TOOL_ATTRS", "run_tool")

ShippedInfo = provider(
    "What a check needs to know of a target.",
    fields = {
        "files": "A depset.",
        "imports": "A depset of its import roots, or None if it is no Python target.",
        "is_program": "Whether it is a binary or a test.",
        "launch": "Its LaunchInfo, or None if it has no launcher.",
    },
)

# Besides those of rules_python, these are the attributes and rules of aspect's rules_py.
_DEPS = ["deps", "resolutions", "venv"]
_SUMS_OF_THEIR_PARTS = [
    "py_binary",
    "py_library",
    "py_test",
    "py_venv_exec",
    "py_venv_exec_test",
    "_py_venv",
    "_py_venv_lib",
]

def _is_library(file):
    name = file.basename
    return name.endswith(".so") or ".so." in name or file.extension.lower() in ("dll", "pyd")

def _of_interest(files):
    libraries = [file for file in files if file.is_directory or _is_library(file)]

    # Metadata, programs, and the header that says which compilers nvcc takes.
    bare = [file for file in files if "." not in file.basename or file.basename == "host_config.h"]
    if not any([file.basename == "METADATA" for file in bare]):
        bare = []

    # One module in each folder above a library shows that the library is its package's own.
    folders = {}
    for parts in [file.dirname.split("/") for file in libraries]:
        folders |= {"/".join(parts[:end + 1]): None for end in range(len(parts))}
    for file in files if libraries else []:
        if file.dirname in folders and file.extension == "py" and file.basename[0] != "_":
            folders[file.dirname] = file
    return libraries + bare + [file for file in folders.values() if file]

def _packed_sources(ctx, files):
    """The wheels' Python tells how much each library matters. It travels as one archive."""
    sources = wheel_sources(files)
    if not sources:
        return []
    archive = ctx.actions.declare_file(ctx.label.name + ".torchld-sources.zip")
    places = write_places(ctx, archive.basename + ".places", sources)
    run_tool(ctx, "sources", [places.path], [places] + sources, archive)
    return [archive]

def _all_files(target):
    info = target[DefaultInfo]
    runfiles = [info.default_runfiles.files] if info.default_runfiles else []
    return depset(transitive = [info.files] + runfiles).to_list()

def _targets(ctx, *names):
    """Those in these attributes, whatever types the rule gives them."""
    values = [getattr(ctx.rule.attr, name, None) for name in names]
    lists = [value if type(value) in ("dict", "list") else [value] for value in values]
    return [each for value in lists for each in value if type(each) == "Target"]

def _imports(target, ctx, deps):
    if PyInfo in target:
        return target[PyInfo].imports
    if ctx.rule.kind not in _SUMS_OF_THEIR_PARTS:
        return None

    # rules_py 2 has a provider of its own, which cannot be loaded where that module is absent.
    package = paths.join(target.label.workspace_name or ctx.workspace_name, target.label.package)
    own = [paths.normalize(paths.join(package, each)) for each in getattr(ctx.rule.attr, "imports", [])]
    below = [each[ShippedInfo].imports for each in deps if ShippedInfo in each]
    return depset(own, transitive = [each for each in below if each])

def _shipped_files_impl(target, ctx):
    # A C++ graph is deep, so only its top is looked at, by the target above it.
    if ctx.rule.kind.startswith("cc_") or LaunchInfo in target:
        return []
    deps, data = _targets(ctx, *_DEPS), _targets(ctx, "data")
    launches = [each[LaunchInfo] for each in data if LaunchInfo in each]
    own, below = [], []
    if ctx.rule.kind in _SUMS_OF_THEIR_PARTS:
        own += ctx.rule.files.srcs
        for each in deps + data:
            if ShippedInfo in each:
                below.append(each[ShippedInfo].files)
            elif LaunchInfo not in each:
                own += _all_files(each)
    else:
        own = _all_files(target)
    return [ShippedInfo(
        files = depset(_of_interest(own) + _packed_sources(ctx, own), transitive = below),
        imports = _imports(target, ctx, deps),
        is_program = bool(target[DefaultInfo].files_to_run.executable) and "library" not in ctx.rule.kind,
        launch = launches[0] if launches else None,
    )]

shipped_files = aspect(implementation = _shipped_files_impl, attr_aspects = _DEPS + ["data"], attrs = TOOL_ATTRS)
