"""Mistakes that a user can mend. Each message is one sentence that names the cause."""


class InputError(ValueError):
    """A request cannot be answered as it was sent."""


class SetupError(RuntimeError):
    """A model cannot be served as it was configured."""
