"""Mistakes that a user can mend. Each message is one sentence that names the cause."""


class InputError(ValueError):
    """A request cannot be answered as it was sent."""


class SetupError(RuntimeError):
    """A model cannot be served as it was configured."""


def one_line(error: BaseException) -> str:
    """Return an error's message with its line breaks removed, to quote it inside a sentence."""
    return " ".join(str(error).split())
