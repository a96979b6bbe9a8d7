"""Imports a program's wheels in a sandbox, and records what happens.

    observe -> importer -> sandbox -> confine.py -> probe.py

`observe` decides what to import and in which process. `setup` chooses the interpreter and the files
that the sandbox shows. `start` and `first_python` run an image's own command. `diagnosis` works out
the cause of a failed import. The result goes into the graph as facts, and the rules explain it.
"""
