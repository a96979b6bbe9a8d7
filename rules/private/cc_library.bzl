"""The rule behind `torch_cc_library`."""

load("@rules_cc//cc:find_cc_toolchain.bzl", "find_cc_toolchain", "use_cc_toolchain")
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load(":tool.bzl", "TOOL_ATTRS", "run_tool")
load(":wheel_folders.bzl", "linked_from")

def _libraries(files):
    """By file name. Of namesakes the least deep wins, since a deeper one is some tool's copy."""
    found = [
        file
        for file in files
        if file.dirname.endswith("/lib") and file.basename.startswith("lib") and
           ".so" in file.basename and not file.basename.rpartition(".so")[2].strip(".0123456789")
    ]
    return {file.basename: file for file in sorted(found, key = lambda f: -f.short_path.count("/"))}

def _abi_header(ctx, files):
    # A define would have to be known during analysis, when no file can be read. So an action reads
    # the wheel, and writes a header that comes before the one that all of libstdc++ starts with.
    abi = ctx.actions.declare_file(ctx.label.name + ".abi/bits/c++config.h")
    run_tool(ctx, "abi", ["libc10.so"] + [file.path for file in files], files, abi)
    return abi

def _providers(abi, headers, folders, linked, runfiles):
    """The first of the `folders` of headers is torch's."""
    return [
        DefaultInfo(runfiles = runfiles),
        CcInfo(
            compilation_context = cc_common.create_compilation_context(
                headers = depset(headers + [abi]),
                includes = depset([abi.dirname.removesuffix("/bits")]),
                system_includes = depset([folders[0] + "/torch/csrc/api/include"] + folders),
            ),
            linking_context = cc_common.create_linking_context(linker_inputs = depset([linked])),
        ),
    ]

def _of_folders(ctx, folders):
    headers = ctx.actions.declare_directory(ctx.label.name + ".torchld-include")
    run_tool(ctx, "headers", [each.path for each in folders], folders, headers)
    linked, files = linked_from(ctx, folders, ctx.attr.libraries)
    return _providers(_abi_header(ctx, folders), [headers], [headers.path], linked, ctx.runfiles(files))

def _torch_cc_library_impl(ctx):
    files = ctx.attr.torch[DefaultInfo].default_runfiles.files.to_list()
    libraries, folders = _libraries(files), [file for file in files if file.is_directory]
    if folders and "libc10.so" not in libraries:
        return _of_folders(ctx, folders)
    if "libc10.so" not in libraries:
        fail("torch: {} is no Linux torch wheel: it has no libc10.so".format(ctx.attr.torch.label))
    torch = libraries["libc10.so"].dirname.removesuffix("lib")
    beside = {file.dirname.removesuffix("lib") + "include/": None for file in libraries.values()}
    headers = [file for file in files if file.path.startswith(tuple(beside))]

    # All the libraries go into one folder, where each finds the others through its $ORIGIN.
    toolchain = find_cc_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    gathered = {
        name: cc_common.create_library_to_link(
            actions = ctx.actions,
            cc_toolchain = toolchain,
            feature_configuration = features,
            dynamic_library = file,
            dynamic_library_symlink_path = "_torch_{}/{}".format(hash(str(ctx.label)), name),
        )
        for name, file in libraries.items()
    }
    linked = cc_common.create_linker_input(
        owner = ctx.label,
        libraries = depset([_named(gathered, name) for name in ctx.attr.libraries]),
        user_link_flags = ["-Wl,--allow-shlib-undefined"],
    )
    runfiles = ctx.runfiles([each.dynamic_library for each in gathered.values()])
    includes = [torch + "include"] + [each[:-1] for each in beside]
    return _providers(_abi_header(ctx, [libraries["libc10.so"]]), headers, includes, linked, runfiles)

def _named(gathered, name):
    for file_name, library in gathered.items():
        if file_name.partition(".so")[0] == "lib" + name:
            return library
    fail("libraries: neither torch nor the wheels that it requires have lib{}.so".format(name))

torch_cc_library = rule(
    implementation = _torch_cc_library_impl,
    attrs = TOOL_ATTRS | {
        "libraries": attr.string_list(),
        "torch": attr.label(mandatory = True),
    },
    fragments = ["cpp"],
    provides = [CcInfo],
    toolchains = use_cc_toolchain(),
)
