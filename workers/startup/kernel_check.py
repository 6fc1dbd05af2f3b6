"""Checks each Triton kernel against its plain form, on the calls that the model itself makes."""

from collections.abc import Hashable
from functools import partial
from typing import Any

from torch import Tensor

from shardline.models import kernels
from shardline.models.kernels import PLAIN, Kernel
from shardline.models.kernels.layout import Paging, Rotation
from shardline.workers.startup.fallbacks import Fallbacks, require_agreement
from shardline.workers.startup.progress import Progress
from shardline.workers.startup.rehearsal import Rehearsal

WRITTEN_ARGUMENT = {"rotate": 0, "rotate_and_store": 2}
"""For the kernels that leave a result in an argument, that argument's index."""


def choose_kernels(rehearsal: Rehearsal, fallbacks: Fallbacks, progress: Progress) -> set[str]:
    """Put to use the Triton kernels that work on every rank, and return their names. This also compiles them."""
    from shardline.models.kernels.gpu import TRITON  # Importing Triton is slow, and CPU ranks do without.

    check = _Check(progress)
    kernels.use_on_gpu({name: partial(check.call, name, fast) for name, fast in TRITON.items()})
    rehearsal.run_every_kernel()
    failed = fallbacks.share({_title(name): error for name, error in check.failures.items()})
    working = {name: fast for name, fast in TRITON.items() if _title(name) not in failed}
    kernels.use_on_gpu(working)
    return set(working)


class _Check:
    """Runs both forms on the first call of each shape. A step goes on past a failure with the plain form's result, so
    that the ranks' collectives stay in step and the kernels after it get sound inputs."""

    def __init__(self, progress: Progress) -> None:
        self.failures: dict[str, Exception] = {}
        self._passed: set[Hashable] = set()
        self._progress = progress

    def call(self, name: str, fast: Kernel, *arguments: Any, **options: Any) -> Any:
        if name in self.failures:
            return PLAIN[name](*arguments, **options)
        signature = name, *map(_shape_of, (*arguments, *options.values()))
        if signature in self._passed:
            return fast(*arguments, **options)
        self._progress.tick()

        written = WRITTEN_ARGUMENT.get(name)
        copies = arguments if written is None else tuple(_copy_of(each) for each in arguments)
        expected = PLAIN[name](*copies, **options)
        try:
            result = fast(*arguments, **options)
            for ours, plain in zip(_tensors_in(result), _tensors_in(expected), strict=True):
                require_agreement(ours, plain)
            if written is not None:
                require_agreement(arguments[written], copies[written])
        except Exception as error:
            self.failures[name] = error
            if written is not None:
                arguments[written].copy_(copies[written])
            return expected
        self._passed.add(signature)
        return result


def _title(name: str) -> str:
    return f"the Triton kernel {name}"


def _shape_of(argument: Any) -> Hashable:
    """Reduce an argument to what decides how a kernel is launched."""
    if isinstance(argument, Tensor):
        return argument.shape, argument.stride(), argument.dtype
    if isinstance(argument, Rotation):
        return argument.cos.shape, argument.interleaved
    if isinstance(argument, Paging):
        return argument.slots.shape, argument.tables.shape
    return repr(argument)


def _copy_of(argument: Any) -> Any:
    return argument.clone() if isinstance(argument, Tensor) else argument


def _tensors_in(result: Tensor | tuple[Tensor, ...] | None) -> tuple[Tensor, ...]:
    if result is None:
        return ()
    return result if isinstance(result, tuple) else (result,)
