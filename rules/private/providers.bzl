"""What one rule tells another."""

CheckerInfo = provider(
    "How to run the checker.",
    fields = {
        "folder": "The folder that Python runs.",
        "host_python": "The path of the interpreter, if the toolchain takes it from the host.",
        "is_windows": "Whether it runs on Windows.",
        "own_python": "Otherwise, the path of the interpreter below the folder.",
    },
)

LaunchInfo = provider(
    "How a program is launched.",
    fields = {
        "attributes": "The result of `launch_attributes`.",
        "stored": "The file of a `launch_settings` target, or None.",
    },
)

LayersInfo = provider("The tars of `torch_image_layers`.", fields = {"launch": "Their program's LaunchInfo, or None."})
