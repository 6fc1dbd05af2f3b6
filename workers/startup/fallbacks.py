"""The fast paths that a replica has given up, and the test of a result that decides it."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from shardline.models.errors import one_line

log = logging.getLogger(__name__)

TOLERANCES = {torch.float32: 1e-3, torch.float16: 5e-2, torch.bfloat16: 5e-2}
"""The largest error in a row, as a share of its largest value. Rounding stays well below, and faults go far above."""
CAUSE_CHARACTERS = 300

Exchange = Callable[[dict[str, str]], list[dict[str, str]]]


class Disagreement(Exception):
    """A fast path gave another result than its plain form."""


class GivenUp(Exception):
    """A fast path failed on some rank, so no rank may use it."""


class Fallbacks:
    """Every rank of a replica holds the same, because ranks that round differently could sample different tokens."""

    def __init__(self, exchange: Exchange) -> None:
        """`exchange` returns every rank's value on every rank."""
        self.causes: dict[str, str] = {}
        """Why each fast path was given up, by its name."""
        self._exchange = exchange

    def share(self, failures: Mapping[str, Exception]) -> set[str]:
        """Give up the fast paths that failed on any rank, and return their names. Every rank calls this at once."""
        for fast_path, error in failures.items():
            log.warning("The check of %s failed.", fast_path, exc_info=error)
        found: dict[str, str] = {}
        for rank, theirs in enumerate(self._exchange({name: _describe(error) for name, error in failures.items()})):
            for fast_path, cause in theirs.items():
                found.setdefault(fast_path, f"on rank {rank} {cause}")
        self.causes |= found
        return set(found)

    @contextmanager
    def trying(self, fast_path: str) -> Iterator[None]:
        """Run a block on every rank at once, and raise GivenUp on all of them if it raises on any."""
        failures = {}
        try:
            yield
        except Exception as error:
            failures[fast_path] = error
        if self.share(failures):
            raise GivenUp

    def sentences(self) -> tuple[str, ...]:
        """Describe each fallback, for the log and for `status`."""
        return tuple(f"Running without {fast_path}: {cause}." for fast_path, cause in self.causes.items())


def require_agreement(fast: Tensor, plain: Tensor) -> None:
    """Raise Disagreement unless a fast path's result is the plain one, apart from rounding."""
    if (fast.shape, fast.dtype) != (plain.shape, plain.dtype):
        raise Disagreement(f"it gave {fast.dtype} {tuple(fast.shape)} for {plain.dtype} {tuple(plain.shape)}")
    if not plain.is_floating_point():
        if wrong := int((fast != plain).sum()):
            raise Disagreement(f"it differed from the plain form in {wrong} of {plain.numel()} results")
        return
    # Where the made-up inputs overflow the plain form too, there is nothing to compare with.
    is_number = plain.isfinite()
    errors = (fast.float() - plain.float()).abs().where(is_number, 0).amax(-1)
    sizes = plain.float().abs().where(is_number, 0).amax(-1)
    worst = float((errors / (sizes + sizes.mean()).clamp(min=1e-30)).max())
    if not worst <= TOLERANCES[plain.dtype]:
        raise Disagreement(f"it differed from the plain form by {worst:.1%} at shape {tuple(plain.shape)}")


def _describe(error: Exception) -> str:
    cause = one_line(error)[:CAUSE_CHARACTERS].rstrip(".")
    return cause if isinstance(error, Disagreement) else f"it raised {type(error).__name__}: {cause}"
