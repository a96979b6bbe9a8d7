"""`torchld fix` looks for the smallest change of a lock that passes the check.

    finding -> moves -> edits -> a relocker makes the new lock -> the check judges it

`search` drives that loop. The relockers for uv, Poetry and pex run the very commands that `fix`
will print, on a copy of the project. Where no command can be run, `resolver` works out the pins.
"""
