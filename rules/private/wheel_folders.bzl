"""Links wheels that are whole folders, as rules_py's are. Only an action can see their files."""

load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load(":tool.bzl", "run_tool")

_DEEPEST_PACKAGE = 16

def linked_from(ctx, folders, names):
    """Gathers the folders' libraries in one, where each finds the others through its $ORIGIN.

    Args:
      ctx: That of a rule with `TOOL_ATTRS`.
      folders: The wheels.
      names: The libraries to link, without `lib` and `.so`.

    Returns:
      The linker's input, and the files that a program needs to run.
    """
    gathered = ctx.actions.declare_directory(ctx.label.name + ".torchld-lib")
    run_tool(ctx, "libraries", [",".join(names)] + [each.path for each in folders], folders, gathered)

    # Bazel writes an RPATH only for a single file, and the program may be in any package.
    places = depset([gathered.short_path, gathered.path[len(gathered.root.path) + 1:]]).to_list()
    flags = ["-Wl,-rpath,$ORIGIN/" + "../" * depth + place for depth in range(_DEEPEST_PACKAGE) for place in places]
    flags += ["-L" + gathered.path, "-Wl,--allow-shlib-undefined"] + ["-l" + name for name in names]
    files = [gathered] + folders
    return cc_common.create_linker_input(owner = ctx.label, user_link_flags = flags, additional_inputs = depset(files)), files
