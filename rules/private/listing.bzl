"""Describes the targets of a check, for `torchld.front_ends.bazel.listing`."""

load(":files.bzl", "runfiles_path")
load(":platform_tag.bzl", "PlatformTagInfo")
load(":providers.bzl", "LayersInfo")
load(":shipped_files.bzl", "ShippedInfo")

LISTING_ATTRS = {"_platform_tag": attr.label(default = ":platform_tag")}

def _line(file):
    return "file " + file.short_path

def _are_tars(files):
    return files and all([file.extension in ("tar", "tgz") or file.basename.rpartition(".")[0].endswith(".tar") for file in files])

def write_listing(ctx, name, targets, options = {}):
    """Writes that description.

    Args:
      ctx: That of a rule or an aspect that has `LISTING_ATTRS`.
      name: The listing's file name.
      targets: Tars, and Python targets to which `shipped_files` was applied.
      options: Those of a test.

    Returns:
      The listing, and a depset of the files that it names.
    """
    lines = ctx.actions.args().set_param_file_format("multiline")
    lines.add("workspace " + ctx.workspace_name)
    lines.add("platform " + ctx.attr._platform_tag[PlatformTagInfo].tag)
    lines.add("options " + json.encode(options))
    stored, files = [], []
    for target in targets:
        lines.add("target " + str(target.label).lstrip("@"))
        if ShippedInfo in target and target[ShippedInfo].imports != None:
            shipped = target[ShippedInfo]
            files.append(shipped.files)
            launch = shipped.launch
            lines.add_all(["program"] if shipped.is_program else [])
            lines.add_all(shipped.imports, format_each = "import %s")
        elif _are_tars(target[DefaultInfo].files.to_list()):
            files.append(target[DefaultInfo].files)
            launch = target[LayersInfo].launch if LayersInfo in target else None
            lines.add("tars layers" if LayersInfo in target else "tars")
        else:
            fail("targets: {} is no Python binary, test or library, and no tar".format(target.label))
        if launch:
            stored += [launch.stored] if launch.stored else []
            path = runfiles_path(ctx, launch.stored) if launch.stored else ""
            lines.add("launch " + json.encode({"attributes": launch.attributes, "stored": path}))
        lines.add_all(files[-1], map_each = _line, expand_directories = False)
    listing = ctx.actions.declare_file(name)
    ctx.actions.write(listing, lines)
    return listing, depset(stored, transitive = files)
