"""Imports a program's wheels in a sandbox, and records what happens.

Where there can be no sandbox, a test or `--live` imports them in an ordinary child process.

    observe -> session -> importer -> sandbox -> confine.py -> probe.py

- `observe` is the entry point. `modules` decides what to import.
- `session` decides in which process each module is imported, and retries those that fail.
- `importer` runs one such process, and `diagnosis` works out the cause of a failed import.
- `setup` makes the command for the process. `interpreter` chooses its Python, and `system_files`
  and `file_view` describe the files that it sees.
- `sandbox` starts the script `confine.py`, which creates the sandbox. The script `probe.py` then
  does the imports inside it.
- `start` and `first_python` run an image's own command, up to the first Python that it starts.

The result goes into the graph as facts, and the rules explain it.
"""
