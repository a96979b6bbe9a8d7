"""The part of a check that depends on the system. `interface` has what each one must have."""
