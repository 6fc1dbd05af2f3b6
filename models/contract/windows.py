"""Tokenizes a long text a window at a time, since a tokenizer needs some 200 bytes of memory for each character."""

from collections.abc import Callable, Iterator

Encode = Callable[[str], list[int]]

WINDOW = 2**15
OVERLAP = 2**11
SHIFTS = 128
"""Where text repeats itself, its tokens depend on where a window begins. So this many beginnings are tried."""
FEWEST_SHARED = 4


def encode_in_windows(encode: Encode, text: str) -> Iterator[list[int]]:
    """Yield the tokens of `encode(text)` in consecutive runs.

    Tokens near a window's edges may be wrong. So windows overlap, and are joined at a token in the middle of the
    overlap on which both agree. Where they agree on none, the first window grows instead. Only in one
    word that is longer than the overlap can a tokenizer's choice between equal splits come out differently.
    """
    start, end = 0, WINDOW
    ids, yielded = encode(text[:end]), 0
    while end < len(text):
        if seam := _next_window(encode, text, end, ids[yielded:]):
            start, next_ids, skipped, replaced = seam
            yield ids[yielded:-replaced]
            ids, yielded, end = next_ids, skipped, end + WINDOW
        else:
            end += end - start
            ids = encode(text[start:end])
    yield ids[yielded:]


def _next_window(encode: Encode, text: str, end: int, ids: list[int]) -> tuple[int, list[int], int, int] | None:
    """The window after the one whose `ids` reach `end`.

    Returns its start, its tokens, how many of those come before the seam, and how many of `ids` come after it.
    """
    for start in range(end - OVERLAP, end - OVERLAP + SHIFTS):
        overlap = encode(text[start:end])
        middle = len(overlap) // 2
        shared = overlap[middle:]
        if len(shared) >= FEWEST_SHARED and ids[-len(shared) :] == shared:
            following = encode(text[start : end + WINDOW])
            agrees = following[: middle + 2] == overlap[: middle + 2]
            return (start, following, middle, len(shared)) if agrees else None
    return None
