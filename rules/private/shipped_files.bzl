"""Gathers what a check needs of a Python target: its files, its mains and its interpreter.

It is an aspect so that each wheel's 20,000 files are gone through once, however many programs
use it. Being applied to the built target, it sees the wheels of that target's `python_version`.
"""

load("@bazel_skylib//lib:paths.bzl", "paths")
load("@rules_python//python:py_info.bzl", "PyInfo")
load(":chosen_files.bzl", "choose_files")
load(":files.bzl", "sources_named")
load(":providers.bzl", "BytecodeInfo", "LaunchInfo", "PythonInfo")
load(":tool.bzl", "TOOL_ATTRS")

ShippedInfo = provider(
    "What a check needs to know of a target.",
    fields = {
        "bytecode": "Its BytecodeInfo, or None.",
        "files": "A depset of the files that every check reads.",
        "files_to_import": "A depset of the further files that an import of its wheels may read.",
        "folders": "A depset of the short paths of its folders of first-party data.",
        "imports": "A depset of its import roots, or None if it is no Python target.",
        "is_program": "Whether it is a binary or a test.",
        "launch": "Its LaunchInfo, or None if it has no launcher.",
        "main_files": "The Python files in which its own code starts.",
        "main_module": "The module in which it starts, or an empty string.",
        "runtime": "The runtime of its Python toolchain, or None.",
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

def _main_files(ctx, launch, is_program, first_party):
    """Returns a binary's main, or all the sources of a test or a library."""
    if not is_program or ctx.rule.kind.endswith("_test"):
        srcs = {file: None for file in getattr(ctx.rule.files, "srcs", [])}
        return [file for file in first_party if file in srcs and not file.basename.endswith(".torchld.py")]
    if launch:
        return [launch.main] if launch.main else []
    if getattr(ctx.rule.attr, "main_module", ""):
        return []
    given = getattr(ctx.rule.files, "main", [])
    if len(given) == 1 and given[0] in first_party:
        return given
    matches = sources_named(first_party, given[0].owner.name if given else ctx.label.name + ".py")
    return matches if len(matches) == 1 else []

def _shipped_files_impl(target, ctx):
    # A C++ graph is deep, so only its top is looked at, by the target above it.
    if ctx.rule.kind.startswith("cc_") or LaunchInfo in target or BytecodeInfo in target:
        return []
    deps, data = _targets(ctx, *_DEPS), _targets(ctx, "data")
    launches = [each[LaunchInfo] for each in data if LaunchInfo in each]
    launch = launches[0] if launches else None
    own, below, data_files = [], [], []
    if ctx.rule.kind in _SUMS_OF_THEIR_PARTS:
        own += ctx.rule.files.srcs
        data_files = getattr(ctx.rule.files, "data", [])
        for each in deps + data:
            if ShippedInfo in each:
                below.append(each[ShippedInfo])
            elif LaunchInfo not in each and BytecodeInfo not in each:
                own += _all_files(each)
    else:
        own = _all_files(target)
    chosen = choose_files(ctx, own, data_files)
    is_program = bool(target[DefaultInfo].files_to_run.executable) and "library" not in ctx.rule.kind
    main_files = _main_files(ctx, launch, is_program, chosen.first_party)
    return [ShippedInfo(
        bytecode = ([each[BytecodeInfo] for each in deps if BytecodeInfo in each] + [None])[0],
        files = depset(chosen.to_read + main_files, transitive = [each.files for each in below]),
        files_to_import = depset(chosen.to_import, transitive = [each.files_to_import for each in below]),
        folders = depset(chosen.folders, transitive = [each.folders for each in below]),
        imports = _imports(target, ctx, deps),
        is_program = is_program,
        launch = launch,
        main_files = main_files,
        main_module = launch.main_module if launch else getattr(ctx.rule.attr, "main_module", ""),
        runtime = ctx.attr._python[PythonInfo].runtime,
    )]

shipped_files = aspect(
    implementation = _shipped_files_impl,
    attr_aspects = _DEPS + ["data"],
    attrs = TOOL_ATTRS | {"_python": attr.label(default = ":python")},
)
