"""Turns a stream of tokens into text that never splits a character or shows part of a stop string."""

from collections.abc import Callable, Sequence

INCOMPLETE = "\ufffd"
LONGEST_HOLD = 16
"""In tokens. No character takes this many, so by then the bytes are simply invalid."""


class TextStream:
    def __init__(self, decode: Callable[[list[int]], str], stops: Sequence[str] = ()) -> None:
        self.has_stopped = False
        self._decode, self._stops = decode, stops
        # How a token decodes depends on the one before, so the last tokens that gave text stay in the window.
        self._window: list[int] = []
        self._shown_tokens = self._shown_length = 0
        self._held = ""

    def push(self, token: int | None, is_last: bool = False) -> str:
        """The text that is safe to send now."""
        if token is not None:
            self._window.append(token)
        self._held += self._new_text(is_last)
        if found := [at for stop in self._stops if (at := self._held.find(stop)) >= 0]:
            self.has_stopped = True
            return self._held[: min(found)]
        safe = len(self._held) if is_last else self._safe_length()
        text, self._held = self._held[:safe], self._held[safe:]
        return text

    def _new_text(self, is_last: bool) -> str:
        text = self._decode(self._window)
        may_complete = text.endswith(INCOMPLETE) and len(self._window) - self._shown_tokens < LONGEST_HOLD
        if len(text) <= self._shown_length or (may_complete and not is_last):
            return ""
        new = text[self._shown_length :]
        self._window = self._window[self._shown_tokens :]
        self._shown_tokens, self._shown_length = len(self._window), len(self._decode(self._window))
        return new

    def _safe_length(self) -> int:
        """Up to the first place where a stop string may have begun."""
        held = self._held
        if not self._stops:
            return len(held)
        return next(at for at in range(len(held) + 1) if any(stop.startswith(held[at:]) for stop in self._stops))
