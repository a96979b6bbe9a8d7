"""Reads a binary's `env` and `args`, and expands them for the binary's place in an image.

Bazel applies them only in `bazel run`, and no provider has `args`, so this is an aspect. A container
may start in any folder, so a path that Bazel would give from the working folder becomes absolute.
"""

load(":files.bzl", "runfiles_path")

RunDefaultsInfo = provider(
    "A binary's `env` and `args`, with their paths and make variables expanded.",
    fields = {"args": "A list, whose items are not yet split into words.", "env": "A dict."},
)

_PATH_FUNCTIONS = ("execpath", "location", "rlocationpath", "rootpath")

def _words(text):
    """Splits what `expand_location` returns, in which a path with a space is in single quotes."""
    words = []
    for piece in text.split(" "):
        if words and words[-1].count("'") % 2:
            words[-1] += " " + piece
        else:
            words.append(piece)
    return words

def _paths(ctx, tree, function, label):
    data = {each.label: each for each in getattr(ctx.rule.attr, "data", [])}.values()
    paths = _words(ctx.expand_location("$(rlocationpaths {})".format(label), data))
    if len(paths) > 1 and not function.endswith("s"):  # A binary stands for its executable.
        programs = [each[DefaultInfo].files_to_run.executable for each in data]
        paths = [runfiles_path(ctx, x) for x in programs if x and runfiles_path(ctx, x) in paths][:1]
    return " ".join([x if function.startswith("rlocationpath") else tree + x for x in paths])

def _expanded(ctx, tree, attribute, text):
    variables = {}
    for each in getattr(ctx.rule.attr, "toolchains", []):
        if platform_common.TemplateVariableInfo in each:
            variables |= each[platform_common.TemplateVariableInfo].variables
    parts = []
    for part in text.split("$$"):
        pieces = part.split("$(")
        result = pieces[0]
        for piece in pieces[1:]:
            call, _, rest = piece.partition(")")
            function, _, label = call.partition(" ")
            if label and function.removesuffix("s") in _PATH_FUNCTIONS:
                result += _paths(ctx, tree, function, label.strip()).replace("$", "$$") + rest
            else:
                result += "$(" + piece
        parts.append(result)
    return ctx.expand_make_variables(attribute, "$$".join(parts), variables)

def _run_defaults_impl(target, ctx):
    program = target[DefaultInfo].files_to_run.executable
    if not program:
        return []
    tree = "/app/{}.runfiles/".format(program.basename)
    args, env = getattr(ctx.rule.attr, "args", []), getattr(ctx.rule.attr, "env", {})
    return [RunDefaultsInfo(
        args = [_expanded(ctx, tree, "args", each) for each in args],
        env = {name: _expanded(ctx, tree, "env", value) for name, value in env.items()},
    )]

run_defaults = aspect(implementation = _run_defaults_impl)
