"""Tells a tape, while one records, of the work that PyTorch's dispatcher does not see."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from typing import TYPE_CHECKING, ParamSpec

from torch import Tensor

if TYPE_CHECKING:
    from shardline.models.kernels.cpu.tape import Tape

P = ParamSpec("P")

current_tape: "ContextVar[Tape | None]" = ContextVar("current_tape", default=None)


def replayed_whole(function: Callable[P, Tensor]) -> Callable[P, Tensor]:
    """For a function that does more than tensor operations, so that a replay calls it again."""

    @wraps(function)
    def recorded(*args: P.args, **kwargs: P.kwargs) -> Tensor:
        tape = current_tape.get()
        return tape.add_call(function, args, kwargs) if tape else function(*args, **kwargs)

    return recorded
