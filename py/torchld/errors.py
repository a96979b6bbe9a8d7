"""The one error that the command turns into a single line and exit status 2."""


class InputError(ValueError):
    """A path, option or setting cannot be used. The message names it and says why."""
