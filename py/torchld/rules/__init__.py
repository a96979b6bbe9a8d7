"""Each module has one family of codes: a `Graph` goes in, and faults come out.

A rule states facts. It gives no severity, and sees no other rule's faults. `run` lists them.
"""
