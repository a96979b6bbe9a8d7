"""What one rule tells another."""

BytecodeInfo = provider(
    "The bytecode of a program's wheels.",
    fields = {"archives": "A depset.", "listing": "The file that names them for the launcher."},
)

CheckerInfo = provider(
    "How to run the checker.",
    fields = {
        "folder": "The folder that Python runs.",
        "host_python": "The path of the interpreter, if the toolchain takes it from the host.",
        "interpreter": "The toolchain's interpreter, of which the folder has a copy, or None.",
        "is_windows": "Whether it runs on Windows.",
        "own_python": "The path of that copy below the folder.",
    },
)

LaunchInfo = provider(
    "How a program is launched.",
    fields = {
        "attributes": "The result of `launch_attributes`.",
        "main": "The user's own main file, or None.",
        "main_module": "Otherwise, the user's main module.",
        "stored": "The file of a `launch_settings` target, or None.",
    },
)

LayersInfo = provider("The tars of `torch_image_layers`.", fields = {"launch": "Their program's LaunchInfo, or None."})

PythonInfo = provider("A Python toolchain.", fields = {"runtime": "None if the platform has none."})
