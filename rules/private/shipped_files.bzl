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

# These two lists cover both rules_python and Aspect's rules_py.
_DEP_ATTRS = ["deps", "resolutions", "venv"]

# A target of these rules ships only its own `srcs` and what its dependencies ship. So the aspect
# can reuse the dependencies' results, and need not list the target's whole runfiles.
_PYTHON_RULES = [
    "py_binary",
    "py_library",
    "py_test",
    "py_venv_exec",
    "py_venv_exec_test",
    "_py_venv",
    "_py_venv_lib",
]

def _all_files(target):
    """Returns a list of a target's default outputs and runfiles."""
    info = target[DefaultInfo]
    runfiles = [info.default_runfiles.files] if info.default_runfiles else []
    return depset(transitive = [info.files] + runfiles).to_list()

def _targets_in(ctx, *names):
    """Returns the targets in the attributes with these names. Each may be a label, a list of labels or a dict with labels as keys."""
    targets = []
    for name in names:
        value = getattr(ctx.rule.attr, name, None)
        items = value if type(value) in ("dict", "list") else [value]
        targets += [item for item in items if type(item) == "Target"]
    return targets

def _first_provider(targets, wanted):
    """Returns the provider `wanted` of the first target that has it, or None."""
    for target in targets:
        if wanted in target:
            return target[wanted]
    return None

def _import_roots(target, ctx, deps):
    """Returns a depset of a target's import roots, or None if it is not a Python target."""
    if PyInfo in target:
        return target[PyInfo].imports
    if ctx.rule.kind not in _PYTHON_RULES:
        return None

    # rules_py 2 has a provider of its own, which cannot be loaded where that module is absent. So the
    # roots are worked out from the attribute `imports`.
    package = paths.join(target.label.workspace_name or ctx.workspace_name, target.label.package)
    own_roots = [paths.normalize(paths.join(package, folder)) for folder in getattr(ctx.rule.attr, "imports", [])]
    dep_roots = [dep[ShippedInfo].imports for dep in deps if ShippedInfo in dep]
    return depset(own_roots, transitive = [roots for roots in dep_roots if roots])

def _main_files(ctx, launch, is_program, first_party):
    """Returns a binary's main, or all the sources of a test or a library."""
    if not is_program or ctx.rule.kind.endswith("_test"):
        srcs = {file: None for file in getattr(ctx.rule.files, "srcs", [])}
        return [file for file in first_party if file in srcs and not file.basename.endswith(".torchld.py")]
    if launch:
        return [launch.main] if launch.main else []
    if getattr(ctx.rule.attr, "main_module", ""):
        return []
    declared = getattr(ctx.rule.files, "main", [])
    if len(declared) == 1 and declared[0] in first_party:
        return declared
    matches = sources_named(first_party, declared[0].owner.name if declared else ctx.label.name + ".py")
    return matches if len(matches) == 1 else []

def _shipped_files_impl(target, ctx):
    # A C++ graph is deep, so the aspect skips C++ targets. The Python target that depends on one
    # takes all its files at once. The helper targets of our own macros are skipped too.
    if ctx.rule.kind.startswith("cc_") or LaunchInfo in target or BytecodeInfo in target:
        return []
    deps = _targets_in(ctx, *_DEP_ATTRS)
    data = _targets_in(ctx, "data")
    launch = _first_provider(data, LaunchInfo)
    own_files = []
    data_files = []
    dep_infos = []
    if ctx.rule.kind in _PYTHON_RULES:
        own_files += ctx.rule.files.srcs
        data_files = getattr(ctx.rule.files, "data", [])
        for dep in deps + data:
            if ShippedInfo in dep:
                dep_infos.append(dep[ShippedInfo])
            elif LaunchInfo not in dep and BytecodeInfo not in dep:
                own_files += _all_files(dep)
    else:
        own_files = _all_files(target)
    chosen = choose_files(ctx, own_files, data_files)
    is_program = bool(target[DefaultInfo].files_to_run.executable) and "library" not in ctx.rule.kind
    main_files = _main_files(ctx, launch, is_program, chosen.first_party)
    return [ShippedInfo(
        bytecode = _first_provider(deps, BytecodeInfo),
        files = depset(chosen.to_read + main_files, transitive = [info.files for info in dep_infos]),
        files_to_import = depset(chosen.to_import, transitive = [info.files_to_import for info in dep_infos]),
        folders = depset(chosen.folders, transitive = [info.folders for info in dep_infos]),
        imports = _import_roots(target, ctx, deps),
        is_program = is_program,
        launch = launch,
        main_files = main_files,
        main_module = launch.main_module if launch else getattr(ctx.rule.attr, "main_module", ""),
        runtime = ctx.attr._python[PythonInfo].runtime,
    )]

shipped_files = aspect(
    implementation = _shipped_files_impl,
    attr_aspects = _DEP_ATTRS + ["data"],
    attrs = TOOL_ATTRS | {"_python": attr.label(default = ":python")},
)
