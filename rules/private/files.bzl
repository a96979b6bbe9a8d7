"""Names and picks the files of targets."""

def runfiles_path(ctx, file):
    path = file.short_path
    return path[len("../"):] if path.startswith("../") else ctx.workspace_name + "/" + path

def sources_named(srcs, name):
    """Returns the sources that `py_binary` would take for a `main` of this name."""
    return [src for src in srcs if ("/" + src.short_path).endswith("/" + name)]

def wheel_sources(files):
    """Those of a target's own files that are the Python of a wheel.

    Args:
      files: A list, which has the wheel's `METADATA` too.

    Returns:
      The files.
    """
    infos = [file.dirname for file in files if file.path.endswith(".dist-info/METADATA")]
    roots = tuple([info[:info.rfind("/") + 1] for info in infos])
    return [file for file in files if file.extension in ("pth", "py", "pyx") and file.path.startswith(roots)]

def image_files(target):
    """Returns the files that hold an image.

    Args:
      target: The image.

    Returns:
      A list. The default files of rules_img's images lack the layers, so for those it has the archive.
    """
    groups = target[OutputGroupInfo] if OutputGroupInfo in target else None
    return getattr(groups, "oci_tarball", target[DefaultInfo].files).to_list()

def image_file(target):
    """The archive or folder of an image, or the index of a layout that is given file by file.

    Args:
      target: The image.

    Returns:
      The file, or None if the target has none.
    """
    files = image_files(target)
    if len(files) == 1 and files[0].dirname.endswith("/blobs/sha256"):
        fail((
            "{} has only an image's manifest. With rules_img, pull it with `layer_handling = \"eager\"`, and " +
            "give an `image_manifest` that has it as its `base`. That has the output group `oci_tarball`."
        ).format(target.label))
    if len(files) > 1:
        files = [file for file in files if file.basename == "index.json"]
        if len(files) != 1:
            fail("{} must be one archive, one folder, or the files of one OCI layout".format(target.label))
    return files[0] if files else None

def _place(file):
    return [file.short_path, file.path]

def write_places(ctx, name, files):
    """An action has no runfiles tree, so this file tells it where each of `files` belongs in one.

    Args:
      ctx: That of a rule or an aspect.
      name: The file's name.
      files: A list or a depset.

    Returns:
      The file.
    """
    lines = ctx.actions.args().set_param_file_format("multiline").add(ctx.workspace_name)
    places = ctx.actions.declare_file(name)
    ctx.actions.write(places, lines.add_all(files, map_each = _place, expand_directories = False))
    return places
