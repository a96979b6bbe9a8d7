"""The launcher. It runs in the user's process, so it imports only the standard library.

    roots -> headers -> search -> plan -> launcher <- hook

`hook`, `switches`, `children` and `program` load at every start and must stay cheap to import.
The rest loads when the first native file outside the standard library does.
"""
