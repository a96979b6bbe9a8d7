"""Describes the targets of a check, for `torchld.front_ends.bazel.listing`."""

load(":common.bzl", "runfiles_path")
load(":platform_tag.bzl", "PlatformTagInfo")
load(":shipped_files.bzl", "ShippedInfo")

LISTING_ATTRS = {"_platform_tag": attr.label(default = ":platform_tag")}

def _line(file):
    return "file " + file.short_path

def write_listing(ctx, name, targets, options = {}):
    """Writes that description.

    Args:
      ctx: That of a rule or an aspect that has `LISTING_ATTRS`.
      name: The listing's file name.
      targets: Python targets to which `shipped_files` was applied.
      options: Those of a test.

    Returns:
      The listing, and a depset of the files that it names.
    """
    lines = ctx.actions.args().set_param_file_format("multiline")
    lines.add("workspace " + ctx.workspace_name)
    lines.add("platform " + ctx.attr._platform_tag[PlatformTagInfo].tag)
    lines.add("options " + json.encode(options))
    stored = []
    for target in targets:
        if ShippedInfo not in target or target[ShippedInfo].imports == None:
            fail("targets: {} is no Python binary, test or library".format(target.label))
        shipped = target[ShippedInfo]
        lines.add("target " + str(target.label).lstrip("@"))
        if shipped.is_program:
            lines.add("program")
        launch = shipped.launch
        if launch:
            stored += [launch.stored] if launch.stored else []
            path = runfiles_path(ctx, launch.stored) if launch.stored else ""
            lines.add("launch " + json.encode({"attributes": launch.attributes, "stored": path}))
        lines.add_all(shipped.imports, format_each = "import %s")
        lines.add_all(shipped.files, map_each = _line, expand_directories = False)
    listing = ctx.actions.declare_file(name)
    ctx.actions.write(listing, lines)
    return listing, depset(stored, transitive = [each[ShippedInfo].files for each in targets])
