"""Tokenizes a long text a window at a time, since a tokenizer needs some 200 bytes of memory for each character."""

from collections.abc import Callable
from typing import NamedTuple

Encode = Callable[[str], list[int]]

WINDOW = 2**15
OVERLAP = 2**11
SHIFTS = 128
"""Where text repeats itself, its tokens depend on where a window begins. So this many beginnings are tried."""
FEWEST_SHARED = 4


class Seam(NamedTuple):
    replaced: int
    """How many of the earlier window's tokens come after the seam."""
    following: list[int]
    """The later window's tokens from the seam on."""


def encode_in_windows(encode: Encode, text: str, check: Callable[[int], None]) -> list[int]:
    """The tokens of `encode(text)`. `check` hears how many there are so far, and may end the work by raising.

    Tokens near a window's edges may be wrong. So windows overlap, and are joined at a token in the middle of the
    overlap on which both agree. If they agree on none, the text is tokenized whole. Only inside one word that is longer
    than the overlap can a tokenizer's choice between splits come out differently.
    """
    ids = encode(text[:WINDOW])
    for end in range(WINDOW, len(text), WINDOW):
        seam = _find_seam(encode, text, end, ids)
        if not seam:
            return encode(text)
        check(len(ids) - seam.replaced)
        ids[-seam.replaced :] = seam.following
    return ids


def _find_seam(encode: Encode, text: str, end: int, ids: list[int]) -> Seam | None:
    """Where the tokens of `text[:end]` can be joined to those of the next window."""
    for start in range(end - OVERLAP, end - OVERLAP + SHIFTS):
        overlap = encode(text[start:end])
        middle = len(overlap) // 2
        shared = overlap[middle:]
        if len(shared) >= FEWEST_SHARED and ids[-len(shared) :] == shared:
            following = encode(text[start : end + WINDOW])
            agrees = following[: middle + 2] == overlap[: middle + 2]
            return Seam(len(shared), following[middle:]) if agrees else None
    return None
