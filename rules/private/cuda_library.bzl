"""The rule behind `torch_cuda_library`."""

load("@rules_cc//cc:action_names.bzl", "ACTION_NAMES")
load("@rules_cc//cc:find_cc_toolchain.bzl", "find_cc_toolchain", "use_cc_toolchain")
load("@rules_cc//cc/common:cc_common.bzl", "cc_common")
load("@rules_cc//cc/common:cc_info.bzl", "CcInfo")
load(":tool.bzl", "TOOL_ATTRS", "run_tool")
load(":wheel_folders.bzl", "linked_from")

def _flags(ctx, context):
    flags = ["-I" + path for path in context.quote_includes.to_list() + context.includes.to_list()]
    flags += ["-isystem=" + path for path in context.system_includes.to_list()]
    flags += ["-D" + define for define in context.defines.to_list()]
    return flags + ctx.attr.copts

def _torch_cuda_library_impl(ctx):
    toolchain = find_cc_toolchain(ctx)
    features = cc_common.configure_features(ctx = ctx, cc_toolchain = toolchain)
    tools = {"actions": ctx.actions, "cc_toolchain": toolchain, "feature_configuration": features}
    deps = cc_common.merge_cc_infos(cc_infos = [dep[CcInfo] for dep in ctx.attr.deps])
    context, _ = cc_common.compile(
        name = ctx.label.name,
        public_hdrs = ctx.files.hdrs,
        compilation_contexts = [deps.compilation_context],
        **tools
    )
    shipped = depset(transitive = [each[DefaultInfo].default_runfiles.files for each in ctx.attr.toolkit])
    wheels = [f for f in shipped.to_list() if "/nvidia/cu" in f.path or f.basename == "METADATA" or f.is_directory]
    folders = [file for file in wheels if file.is_directory]
    action = {"action_name": ACTION_NAMES.cpp_compile, "feature_configuration": features}
    variables = cc_common.create_compile_variables(cc_toolchain = toolchain, feature_configuration = features)
    job = {
        "compiler": cc_common.get_tool_for_action(**action),
        "flags": _flags(ctx, context),
        "folders": [each.path for each in folders],
        "gpus": ctx.attr.gpus,
        "host_flags": cc_common.get_memory_inefficient_command_line(variables = variables, **action),
        "label": str(ctx.label).lstrip("@"),
        "roots": {f.path.rpartition("/nvidia/cu")[0]: None for f in wheels if "/nvidia/cu" in f.path}.keys(),
        "settings": "".join([file.path for file in ctx.files._settings[:1] if not ctx.attr.gpus]),
    }
    own = wheels + ctx.files.srcs + ([] if ctx.attr.gpus else ctx.files._settings)
    inputs = depset(own, transitive = [context.headers, toolchain.all_files])
    objects = []
    for source in [file for file in ctx.files.srcs if file.extension == "cu"]:
        name = "_objs/{}/{}/{}.pic.o".format(ctx.label.name, len(objects), source.basename)
        objects.append(ctx.actions.declare_file(name))
        run_tool(ctx, "nvcc", [json.encode(job | {"source": source.path})], inputs, objects[-1])
    runtime = [
        cc_common.create_library_to_link(
            dynamic_library = file,
            dynamic_library_symlink_path = "_cuda_{}/{}".format(hash(str(ctx.label)), file.basename),
            **tools
        )
        for file in wheels
        if file.basename.startswith("libcudart.so.")
    ]
    linked, needed = cc_common.create_linker_input(owner = ctx.label, libraries = depset(runtime[:1])), []
    if folders and not runtime:
        linked, needed = linked_from(ctx, folders, ["cudart"])
    linking, _ = cc_common.create_linking_context_from_compilation_outputs(
        name = ctx.label.name,
        compilation_outputs = cc_common.create_compilation_outputs(objects = depset(objects), pic_objects = depset(objects)),
        linking_contexts = [deps.linking_context, cc_common.create_linking_context(linker_inputs = depset([linked]))],
        alwayslink = ctx.attr.alwayslink,
        disallow_dynamic_library = True,
        **tools
    )
    runfiles = ctx.runfiles(needed).merge_all([dep[DefaultInfo].default_runfiles for dep in ctx.attr.deps])
    return [
        DefaultInfo(files = depset(objects), runfiles = runfiles),
        CcInfo(compilation_context = context, linking_context = linking),
    ]

torch_cuda_library = rule(
    implementation = _torch_cuda_library_impl,
    attrs = TOOL_ATTRS | {
        "alwayslink": attr.bool(),
        "copts": attr.string_list(),
        "deps": attr.label_list(providers = [CcInfo]),
        "gpus": attr.string_list(),
        "hdrs": attr.label_list(allow_files = True),
        "srcs": attr.label_list(allow_files = [".cu", ".cuh", ".h", ".hpp"], allow_empty = False),
        "toolkit": attr.label_list(allow_empty = False),
        "_settings": attr.label(default = "//rules:settings", allow_files = True),
    },
    fragments = ["cpp"],
    provides = [CcInfo],
    toolchains = use_cc_toolchain(),
)
