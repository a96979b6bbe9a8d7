"""The module extension `torchld`, with which you can supply the checker's dependencies."""

load("//rules/private:checker_deps.bzl", "checker_deps")
load("//rules/private:main_validator.bzl", "main_validator_repository")

def _torchld_impl(module_ctx):
    tags = [tag for module in module_ctx.modules if module.is_root for tag in module.tags.checker]
    checker_deps(name = "torchld_checker_deps", deps = [str(dep) for tag in tags for dep in tag.deps])
    main_validator_repository(name = "torchld_main_validator")
    return module_ctx.extension_metadata(reproducible = True)

torchld = module_extension(
    implementation = _torchld_impl,
    tag_classes = {
        "checker": tag_class(
            doc = "Gives the checker your own libraries, so that it downloads none. Only the root module's counts.",
            attrs = {
                "deps": attr.label_list(
                    doc = "The Python libraries `packaging` and, before Python 3.11, `tomli`.",
                    mandatory = True,
                ),
            },
        ),
    },
)
