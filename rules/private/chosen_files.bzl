"""Chooses, from one target's own files, those that a check needs.

Each file in a test's runfiles costs a link in every build, and torch's wheels have 19,000 files.
So the many small files of a wheel go into archives, which all checks share and unpack as they run.
Libraries are always linked, since a copy of them would take gigabytes.
"""

load(":files.bzl", "wheel_sources", "write_places")
load(":tool.bzl", "run_tool")

# Bazel does not know a file's size before the build. But a wheel has only a few large files, so
# files are taken to be small if the wheel has at least this many with their extension.
_MANY = 20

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

def _packed(ctx, kind, files):
    if not files:
        return []
    archive = ctx.actions.declare_file("{}.{}.torchld.zip".format(ctx.label.name, kind))
    places = write_places(ctx, archive.basename + ".places", files)
    run_tool(ctx, "archive", [places.path], [places] + files, archive)
    return [archive]

def _linked_or_packed(ctx, files):
    by_extension = {}
    for file in files:
        by_extension.setdefault(file.extension, []).append(file)
    few, many = [], []
    for group in by_extension.values():
        (many if len(group) >= _MANY else few).extend(group)
    return few + _packed(ctx, "data", many)

def choose_files(ctx, own, data):
    """Chooses the files, and declares the actions that pack some of them.

    Args:
      ctx: That of an aspect with `TOOL_ATTRS`.
      own: The target's own files.
      data: The files of its `data`, where a wheel may have more of its files.

    Returns:
      A struct of lists. `to_read` has what every check needs, and `to_import` has the rest of a
      wheel. `first_party` has those Python files of `to_read` that belong to no wheel. `folders`
      names the folders of other first-party files, since Python can import a folder of data too.
    """
    linked, sources = _of_interest(own), wheel_sources(own)
    taken = {file: None for file in sources}
    first_party = [file for file in own if file.extension == "py" and file not in taken]
    rest, folders = [], {}
    if any([file.path.endswith(".dist-info/METADATA") for file in own + data]):
        taken |= {file: None for file in linked + first_party}
        rest = [file for file in depset(own + data).to_list() if not (file in taken or file.is_directory or _is_library(file))]
    else:
        folders = {file.short_path.rpartition("/")[0]: None for file in own if file.extension != "py"}
    return struct(
        to_read = linked + first_party + _packed(ctx, "sources", sources),
        to_import = _linked_or_packed(ctx, rest),
        first_party = first_party,
        folders = folders.keys(),
    )
