"""Every file, need, symbol and import of one start of a program. `build` has the `Graph`."""
