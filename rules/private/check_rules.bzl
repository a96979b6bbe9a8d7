"""The two forms of a check. Both have the same listing and files, and run the same code.

`torchld_check_test` runs the checker of the execution platform, so any machine can check any
target. `check_main` generates the main of a `py_test`, for a check that needs what only that rule has.
"""

load("@bazel_skylib//lib:shell.bzl", "shell")
load(":files.bzl", "image_file", "image_files", "runfiles_path")
load(":generated_main.bzl", "MAIN_ATTRS", "write_main")
load(":launch_attributes.bzl", "LAUNCH_ATTRS", "launch_attributes")
load(":listing.bzl", "LISTING_ATTRS", "write_listing")
load(":providers.bzl", "CheckerInfo")
load(":shipped_files.bzl", "shipped_files")
load(":tool.bzl", "PYTHON_FLAGS")

# From rules_python 2.2, it chooses the hub behind `@pypi`. A transition that names it fails before
# that release, so each form of a check has a second rule for it.
_HUB_FLAG = "@rules_python//python/config_settings:venv"
_to_hub = transition(implementation = lambda _, attr: {_HUB_FLAG: attr.hub}, inputs = [], outputs = [_HUB_FLAG])
_IN_HUB = {"targets": attr.label_list(aspects = [shipped_files], allow_empty = False, allow_files = True, cfg = _to_hub)}

_ATTRS = LAUNCH_ATTRS | LISTING_ATTRS | {
    "driver": attr.string(),
    "gpus": attr.string_list(),
    "hub": attr.string(),
    "image": attr.label(default = "//rules:image", allow_files = True),
    "is_live_set": attr.bool(doc = "If not, the check imports where it can, and elsewhere only reads."),
    "live": attr.bool(default = True),
    "platform": attr.string(),
    "settings": attr.label(default = "//rules:settings", allow_files = True),
    "strict": attr.bool(),
    "targets": attr.label_list(aspects = [shipped_files], allow_empty = False, allow_files = True),
}

def _inputs(ctx, checker = None):
    """The listing's place in the runfiles, and those runfiles with the folder of any `checker`."""
    settings = ctx.files.settings[:1]
    image = image_file(ctx.attr.image)
    options = {
        "declared": {name: getattr(ctx.attr, name) for name in ("driver", "gpus", "platform", "strict")},
        "image": runfiles_path(ctx, image) if image else "",
        "launch": launch_attributes(ctx),
        "live": ctx.attr.live if ctx.attr.is_live_set else None,
        "settings": runfiles_path(ctx, settings[0]) if settings else "",
    }
    listing, files = write_listing(ctx, ctx.label.name + ".listing", ctx.attr.targets, options, may_import = ctx.attr.live, checker = checker)
    more = [checker.folder] if checker else []
    runfiles = ctx.runfiles([listing] + settings + more + image_files(ctx.attr.image), transitive_files = files)
    if image:  # Its layers may be links to other outputs.
        runfiles = runfiles.merge(ctx.attr.image[DefaultInfo].default_runfiles)
    return runfiles_path(ctx, listing), runfiles

def _batch_quote(text):
    return '"{}"'.format(text.replace("%", "%%"))

def _torchld_check_test_impl(ctx):
    checker = ctx.attr._checker[CheckerInfo]
    listing, runfiles = _inputs(ctx, checker)
    if checker.is_windows:
        template, suffix, quote, own = ctx.file._batch, ".bat", _batch_quote, '"%checker%/{}"'
    else:
        template, suffix, quote, own = ctx.file._shell, "", shell.quote, '"$checker/{}"'
    python = own.format(checker.own_python) if checker.own_python else quote(checker.host_python)
    script = ctx.actions.declare_file(ctx.label.name + suffix)
    ctx.actions.expand_template(
        template = template,
        output = script,
        substitutions = {
            "{checker}": runfiles_path(ctx, checker.folder),
            "{python}": " ".join([python] + PYTHON_FLAGS),
        } | {"{listing}": quote(listing)},  # Last, so that nothing in it is replaced.
        is_executable = True,
    )
    return [DefaultInfo(executable = script, runfiles = runfiles)]

def _test_rule(more_attrs):
    return rule(
        implementation = _torchld_check_test_impl,
        attrs = _ATTRS | more_attrs | {
            "_batch": attr.label(default = ":check.bat.tpl", allow_single_file = True),
            "_checker": attr.label(default = ":checker", cfg = config.exec("test")),
            "_shell": attr.label(default = ":check.sh.tpl", allow_single_file = True),
        },
        # Bazel's own group for tests would want a machine of the target platform.
        exec_groups = {"test": exec_group()},
        test = True,
    )

torchld_check_test = _test_rule({})
torchld_hub_check_test = _test_rule(_IN_HUB)

def _check_main_impl(ctx):
    listing, runfiles = _inputs(ctx)
    write_main(ctx, "torchld.front_ends.bazel.check_test", listing = listing)
    torchld = [each[DefaultInfo].default_runfiles for each in (ctx.attr._runtime, ctx.attr._rest)]
    return [DefaultInfo(runfiles = runfiles.merge_all(torchld))]

_MAIN_ATTRS = _ATTRS | MAIN_ATTRS | {"_rest": attr.label(default = "//:_checker")}

check_main = rule(implementation = _check_main_impl, attrs = _MAIN_ATTRS)
hub_check_main = rule(implementation = _check_main_impl, attrs = _MAIN_ATTRS | _IN_HUB)
