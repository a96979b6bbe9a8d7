"""Picks, from all that a Python target ships, the few hundred files that a check reads.

It is an aspect so that each wheel's 20,000 files are gone through once, however many programs
use it. Being applied to the built target, it sees the wheels of that target's `python_version`.
"""

load("@rules_python//python:py_info.bzl", "PyInfo")
load(":common.bzl", "LaunchInfo", "TOOL_ATTRS", "run_tool", "runfiles_path", "write_places")

ShippedInfo = provider(
    "What a check needs to know of a target.",
    fields = {"files": "A depset.", "launch": "Its LaunchInfo, or None if it has no launcher."},
)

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
    infos = [file.dirname for file in files if file.path.endswith(".dist-info/METADATA")]
    roots = tuple([info[:info.rfind("/") + 1] for info in infos])
    sources = [file for file in files if file.extension in ("pth", "py", "pyx") and file.path.startswith(roots)]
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

def _shipped_files_impl(target, ctx):
    # A C++ graph is deep, so only its top is looked at, by the target above it.
    if ctx.rule.kind.startswith("cc_") or LaunchInfo in target:
        return []
    data = getattr(ctx.rule.attr, "data", [])
    data = [each for each in data if type(each) == "Target"] if type(data) == "list" else []
    launches = [each[LaunchInfo] for each in data if LaunchInfo in each]
    own, below = [], []
    if ctx.rule.kind in ("py_binary", "py_library", "py_test"):
        own += ctx.rule.files.srcs
        for each in ctx.rule.attr.deps + data:
            if ShippedInfo in each:
                below.append(each[ShippedInfo].files)
            elif LaunchInfo not in each:
                own += _all_files(each)
    else:
        own = _all_files(target)
    files = depset(_of_interest(own) + _packed_sources(ctx, own), transitive = below)
    return [ShippedInfo(files = files, launch = launches[0] if launches else None)]

shipped_files = aspect(implementation = _shipped_files_impl, attr_aspects = ["data", "deps"], attrs = TOOL_ATTRS)

def _line(file):
    return "file " + file.short_path

def write_listing(ctx, name, targets):
    """Describes some targets for `torchld.adapters.bazel.listing`.

    Args:
      ctx: That of a rule or an aspect.
      name: The listing's file name.
      targets: Python targets to which `shipped_files` was applied.

    Returns:
      The listing, and a depset of the files that it names.
    """
    lines = ctx.actions.args().set_param_file_format("multiline")
    lines.add("workspace " + ctx.workspace_name)
    stored = []
    for target in targets:
        lines.add("target " + str(target.label).lstrip("@"))
        launch = target[ShippedInfo].launch
        if launch:
            stored += [launch.stored] if launch.stored else []
            path = runfiles_path(ctx, launch.stored) if launch.stored else ""
            lines.add("launch " + json.encode({"attributes": launch.attributes, "stored": path}))
        lines.add_all(target[PyInfo].imports, format_each = "import %s")
        lines.add_all(target[ShippedInfo].files, map_each = _line, expand_directories = False)
    listing = ctx.actions.declare_file(name)
    ctx.actions.write(listing, lines)
    return listing, depset(stored, transitive = [each[ShippedInfo].files for each in targets])
